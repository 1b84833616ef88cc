//! Compares a partition's replicas. The verifier logs an entry at which each replica freezes its state,
//! and then asks each member for the digest of that state.

use std::collections::BTreeMap;
use std::sync::Arc;

use consensus::{Index, Membership, NodeId, PartitionId};
use tokio::time::timeout;

use crate::api::{Error, Pending, Verification};
use crate::format::archive;
use crate::format::directive::Directive;
use crate::format::errand::{Errand, ErrandReply};
use crate::format::stored::StoredMembership;
use crate::node::Node;
use crate::node::request::Caller;

/// Runs one verification, and tells the replicas that differ from most voters.
pub(super) async fn verify(node: Arc<Node>, id: PartitionId) -> Result<Verification, Error> {
    let (index, reply) = node.direct(id, Directive::Verify).await?;
    let stored = archive::decode::<StoredMembership>(&reply);
    let membership = stored.and_then(Membership::try_from).map_err(Error::failed)?;
    let members = membership.members().iter().filter(|member| member.gets_log());
    let asked: Vec<_> =
        members.map(|it| (it.node, node.ask(it.node, id, Errand::Digest(index.0)))).collect();
    let mut digests = Vec::new();
    for (member, asked) in asked {
        digests.push((
            member,
            match asked.reply().await {
                Some(ErrandReply::Digest(digest)) => Ok(digest),
                Some(ErrandReply::Failed(cause)) => Err(cause),
                _ => Err("its node does not answer".to_owned()),
            },
        ));
    }
    let verification = judge(index, &membership, digests);
    for &member in verification.differing.iter().filter(|_| verification.has_majority) {
        let told = node.ask(member, id, Errand::Differs(index.0)).reply();
        // A node that is not told now is told by the next verification.
        let _ = timeout(node.config.request_timeout, told).await;
    }
    Ok(verification)
}

fn judge(
    index: Index,
    membership: &Membership,
    digests: Vec<(NodeId, Result<u128, String>)>,
) -> Verification {
    let (mut camps, mut unchecked) = (BTreeMap::<u128, Vec<NodeId>>::new(), Vec::new());
    for (node, digest) in digests {
        match digest {
            Ok(digest) => camps.entry(digest).or_default().push(node),
            Err(reason) => unchecked.push((node, reason)),
        }
    }
    let is_majority = |camp: &[NodeId]| membership.is_quorum(|node| camp.contains(&node));
    let votes = |node: &&NodeId| membership.member(**node).is_some_and(|member| member.votes());
    let mut camps: Vec<_> = camps.into_values().collect();
    camps.sort_by_key(|camp| (is_majority(camp), camp.iter().filter(votes).count()));
    let agreeing = camps.pop().unwrap_or_default();
    let mut differing = camps.concat();
    differing.sort_unstable();
    Verification { index, has_majority: is_majority(&agreeing), agreeing, differing, unchecked }
}

/// A member's side: waits for its replica to reach `index`, and hashes the state that it froze there.
pub(super) async fn digest(
    node: &Arc<Node>,
    id: PartitionId,
    index: Index,
) -> Result<u128, String> {
    let replica =
        node.replica(id).filter(|it| it.is_running()).ok_or("its replica is not running")?;
    let reached = Pending::begin(|promise| replica.await_index(index, Caller::WantsIndex(promise)));
    let reached = timeout(node.config.request_timeout, reached).await;
    reached.map_err(|_| "its replica is too far behind")?.map_err(|error| error.to_string())?;
    node.digest(id, index).await.map_err(|error| error.to_string())
}
