//! How a node with an empty data folder gets its identity: it founds a cluster, or asks to be
//! admitted to one. `service/admission.rs` is the cluster's side of this.
//!
//! A founder whose folder is empty cannot tell a first start from a lost disk. So it founds only
//! once every other founder has said that there is no cluster yet. No cluster can be founded until
//! all its founders have done so. Once there is a cluster, its nodes answer as members, and the
//! founder has to be admitted like any other node.

use std::time::Duration;

use futures_util::future::join_all;
use itertools::Itertools;
use raftstore_api::Address;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::node::peers::{Greeting, JOIN_ROUTE, JoinReply, JoinRequest, NodeIdentity, PeerClient};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The state of a node that is in no cluster, which it shares with its HTTP routes.
#[derive(Clone, Debug)]
pub(crate) struct JoinStatus {
    /// Why the node is not serving. `/readyz` and each refusal show this text.
    pub(crate) reason: String,
    /// The cluster that the node is waiting to found, or to be replaced in.
    cluster_id: Option<String>,
    is_founding: bool,
    /// A node of that cluster which has greeted this one. The joiner asks it too, since the other
    /// founders may all be gone.
    greeted_by: Option<Address>,
}

impl JoinStatus {
    pub(crate) fn waiting(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), cluster_id: None, is_founding: false, greeted_by: None }
    }

    /// Remembers the sender of a greeting, if it belongs to the cluster that this node is waiting for.
    pub(crate) fn hear(&mut self, greeting: Greeting) {
        if self.cluster_id == Some(greeting.cluster_id) {
            self.greeted_by = Some(greeting.from.address);
        }
    }

    /// Answers another node's join request. This node can admit nobody, but says if it is founding too.
    pub(crate) fn reply(&self) -> JoinReply {
        match self.cluster_id.clone().filter(|_| self.is_founding) {
            Some(cluster_id) => JoinReply::Founding { cluster_id },
            None => JoinReply::Refused("it is not serving a cluster".to_owned()),
        }
    }
}

/// Asks other nodes for this node's identity.
pub(crate) struct Joiner<'a> {
    pub(crate) request: JoinRequest,
    /// The other founders, or the nodes to join through.
    pub(crate) contacts: &'a [Address],
    /// The identity that the node takes as a founder, if there is no cluster yet. `None` forbids
    /// founding.
    pub(crate) founder: Option<NodeIdentity>,
    /// The identity that the node gives up, if its data cannot be trusted, and why that is.
    pub(crate) former: Option<(&'a NodeIdentity, &'a str)>,
    pub(crate) peer_client: &'a PeerClient,
    /// How often a cluster greets its silent nodes.
    pub(crate) greeting_interval: Duration,
}

impl Joiner<'_> {
    /// Asks the contacts again and again, until one admits the node or all agree to found the
    /// cluster. Meanwhile it keeps the reason for the wait in `join_status`.
    pub(crate) async fn apply(self, join_status: &watch::Sender<JoinStatus>) -> NodeIdentity {
        let founding = self.founder.as_ref().map(NodeIdentity::cluster_id);
        join_status.send_modify(|join_status| {
            let former = self.former.map(|(identity, _)| identity.cluster_id());
            join_status.cluster_id = former.or(founding.clone());
            join_status.is_founding = founding.is_some();
        });
        let situation = match self.former {
            Some((_, cause)) => format!("the node waits to be replaced, since {cause}"),
            None => "the node is not in a cluster yet".to_owned(),
        };
        if self.contacts.is_empty() {
            // A lone founder has nobody to ask. But if it has lost its disk, the nodes that had
            // joined it will greet it, so it waits for them before it founds a second cluster.
            let mut news = join_status.subscribe();
            _ = timeout(
                self.greeting_interval * 3 / 2,
                news.wait_for(|join_status| join_status.greeted_by.is_some()),
            )
            .await;
        }
        let mut pause = FIRST_PAUSE;
        loop {
            let greeted_by = join_status.borrow().greeted_by.clone();
            let contacts = self.contacts.iter().chain(&greeted_by).unique().collect_vec();
            let ask = |&contact| self.peer_client.exchange(contact, JOIN_ROUTE, &self.request);
            let replies = join_all(contacts.iter().map(ask)).await;
            let is_refused = replies.iter().any(|reply| match reply {
                Ok(reply) => matches!(reply, JoinReply::Refused(_)),
                Err(error) => !error.is::<raftstore_client::Miss>(),
            });
            let mut obstacles = Vec::new();
            for (contact, reply) in contacts.into_iter().zip(replies) {
                obstacles.push(match (reply, &founding) {
                    (Ok(JoinReply::Admitted(identity)), _) => return identity,
                    (Ok(JoinReply::Founding { cluster_id }), Some(ours)) if cluster_id == *ours => continue,
                    (Ok(JoinReply::Founding { cluster_id }), Some(ours)) => format!(
                        "{contact} is founding {cluster_id:?}, and this node {ours:?}: give them the same --peers and --cluster-name"
                    ),
                    (Ok(JoinReply::Founding { .. }), None) => format!("{contact} is still founding its cluster"),
                    (Ok(JoinReply::Refused(reason)), _) => {
                        format!("{contact} does not admit it: {}", reason.replace(char::is_control, " "))
                    }
                    (Err(_), _) if !self.contacts.contains(contact) => continue,
                    (Err(error), _) => format!("{contact} cannot be asked: {error}"),
                });
            }
            if let Some(identity) = self.founder.as_ref().filter(|_| obstacles.is_empty()) {
                return identity.clone();
            }
            if obstacles.is_empty() {
                obstacles.push("it knows no other node that could fill it".to_owned());
            }
            let reason = format!("{situation}; {}", obstacles.iter().join("; "));
            if join_status.borrow().reason != reason {
                if is_refused {
                    warn!("{reason}")
                } else {
                    info!("{reason}")
                }
                join_status.send_modify(|join_status| join_status.reason = reason);
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
