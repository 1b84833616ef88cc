//! Asks the nodes what ails them, what they lead, how busy they are and how far a replica has come.
//!
//! The questions go over HTTP, straight to each node that is heard, so they need no quorum of anything.
//! Nothing here runs, or is kept, unless somebody asks.

mod gaps;
mod inquiry;
mod map;
mod replica;
mod tally;
mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use raftstore::NodeId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::deadline::Deadline;
use crate::format::Format;
use crate::node::Node;
pub(crate) use gaps::Gaps;
pub(crate) use inquiry::{Holding, Inquiry};
pub(crate) use map::Map;
pub(crate) use replica::{ReplicaQuestion, Role};
pub(crate) use tally::TallyQuestion;

/// How long all the nodes together have to answer.
const ANSWER_TIME: Duration = Duration::from_secs(3);
const CONCURRENT_CALLS: usize = 32;

/// What any node can answer about itself.
pub(crate) trait Question: Format + Serialize + Send + Sync {
    type Answer: Format + DeserializeOwned + Send;
    const ROUTE: &'static str;

    fn answer(&self, node: &Node) -> impl Future<Output = Self::Answer> + Send;
}

impl Node {
    /// The answers of those of `nodes` that give one in time.
    pub(crate) async fn canvass<Q: Question>(
        &self,
        nodes: Vec<NodeId>,
        question: Q,
    ) -> BTreeMap<NodeId, Q::Answer> {
        let (deadline, question) = (Deadline::after(ANSWER_TIME), &question);
        let ask = |node| async move {
            // Past the deadline, a call would still be made, for nobody.
            Some(deadline.leader_wait()).filter(|left| !left.is_zero())?;
            Some((node, deadline.limit(self.put(question, node)).await??))
        };
        let answers: Vec<_> =
            stream::iter(nodes).map(ask).buffer_unordered(CONCURRENT_CALLS).collect().await;
        answers.into_iter().flatten().collect()
    }

    async fn put<Q: Question>(&self, question: &Q, node: NodeId) -> Option<Q::Answer> {
        if node == self.id() {
            return Some(question.answer(self).await);
        }
        self.caller.exchange(&self.book.address_of(node)?, Q::ROUTE, question).await.ok()
    }
}
