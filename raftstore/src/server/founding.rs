//! Founds a partition from any one node, in a way that is safe to repeat and to race.
//!
//! 1. The caller *claims* the id on every node. That finds a partition which exists, and keeps two callers
//!    with different founders from making one each. A silent node may hold the partition, so a new one
//!    is founded only if all have answered.
//! 2. One founder, the *origin*, picks a random fingerprint, and stores it with the first state. The
//!    partition's id picks the origin, so all callers with one list agree on it, and leaders spread evenly.
//! 3. The caller *invites* the other founders. They open with that fingerprint and no log, so they can vote
//!    but not campaign. The origin is elected, and fills them.
//!
//! A repeat after a crash finds the origin's replica in step 1, and goes on with step 3. Claims are held only
//! in memory. If one is lost at the wrong moment, the fingerprints still keep the two foundings apart.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use consensus::host::Operation;
use consensus::{Fingerprint, Header, Instant, NodeId, PartitionId, ReplicaId, Term};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::hosting::Hosting;
use crate::api::{Error, Start};
use crate::format::errand::{Errand, ErrandReply, Founding};
use crate::format::{group, state};
use crate::node::Node;
use crate::node::calls::Attempts;
use crate::node::request::Caller;

/// How many election timeouts a claim lasts if its caller never releases it.
const CLAIM_TIMEOUTS: u32 = 5;

/// One call of [`RaftServer::found`](crate::RaftServer::found).
pub(super) struct Founder {
    pub(super) node: Arc<Node>,
    pub(super) id: PartitionId,
    /// The founders, in order of id.
    pub(super) founders: Vec<NodeId>,
    pub(super) first_state: Option<Bytes>,
}

impl Founder {
    /// Returns once the partition exists and has a leader.
    pub(super) async fn run(&self) -> Result<(), Error> {
        let mut attempts = Attempts::within(self.node.config.request_timeout);
        loop {
            let error = match self.attempt().await {
                Ok(()) => return Ok(()),
                Err(error) => error,
            };
            // At a cluster's start, nodes link and begin to host at different moments.
            let may_pass = error.invites_retry()
                || matches!(
                    error,
                    Error::Unreachable(_)
                        | Error::SilentSeed(_)
                        | Error::NotHosting(_)
                        | Error::UnknownPartition(_)
                );
            if !(may_pass && attempts.pause().await) {
                return Err(error);
            }
        }
    }

    async fn attempt(&self) -> Result<(), Error> {
        let Self { node, id, .. } = self;
        if node.replica(*id).is_none_or(|replica| replica.view.lock().leader.is_none()) {
            let known = node.transport.nodes().into_iter().map(|(peer, _)| peer);
            let known = known.filter(|peer| !node.identity.has_lost(*peer));
            let asked: BTreeSet<_> =
                known.chain(self.founders.iter().copied()).chain([node.id()]).collect();
            let token = fastrand::u64(..);
            let founded = self.found(self.ask(&asked, Errand::Claim(token)).await).await;
            asked.iter().for_each(|&to| drop(node.ask(to, *id, Errand::Release(token))));
            founded?;
        }
        // A change of nothing is answered by a leader that a quorum has confirmed.
        let (nothing, wait) = (Operation::ChangeMembers(Vec::new()), node.config.election_timeout);
        match node
            .request(*id, nothing, wait.min(node.config.request_timeout), Caller::WantsNothing)
            .await
        {
            Err(Error::Busy) => Ok(()),
            result => result,
        }
    }

    /// Takes the steps that the replies to the claims show to be missing.
    async fn found(&self, claims: Vec<(NodeId, Option<ErrandReply>)>) -> Result<(), Error> {
        let replies = || claims.iter().filter_map(|(_, reply)| reply.as_ref());
        let begun = replies().find_map(|reply| match reply {
            ErrandReply::Founded(founding) => Some(founding.clone()),
            _ => None,
        });
        let mut held = replies().filter_map(|reply| match reply {
            ErrandReply::Holds(fingerprint) => Some(Fingerprint(*fingerprint)),
            _ => None,
        });
        let founding = match begun {
            // A founding that was cut short must not come to life beside a later one.
            Some(begun) => {
                held.all(|it| it == Fingerprint::NONE || it.0 == begun.fingerprint).then_some(begun)
            }
            None if held.next().is_some() => None,
            None => self.store(&claims).await?,
        };
        let Some(founding) = founding else { return Ok(()) };
        let others = founding.founders.iter().filter(|it| **it != founding.origin);
        let others = others.copied().map(NodeId).collect();
        let mut replies = self.ask(&others, Errand::Invite(founding)).await.into_iter();
        replies.try_for_each(|(from, reply)| self.check(from, reply).map(drop))
    }

    /// Has the origin store a new founding, if every node has granted its claim.
    async fn store(
        &self,
        claims: &[(NodeId, Option<ErrandReply>)],
    ) -> Result<Option<Founding>, Error> {
        // This comes first. A node that has dropped its replica may have moved it to a silent one.
        if let Some((silent, _)) = claims.iter().find(|(_, reply)| reply.is_none()) {
            return Err(Error::Unreachable(*silent));
        }
        let (mut is_established, mut seed) = (false, None);
        for (from, reply) in claims {
            let Some(ErrandReply::Granted { is_hosting, has_replicas, silent_seed }) = reply else {
                self.check(*from, reply.clone())?;
                continue;
            };
            if !is_hosting && self.founders.contains(from) {
                return Err(Error::NotHosting(*from));
            }
            (is_established, seed) =
                (is_established || *has_replicas, seed.or(silent_seed.as_ref()));
        }
        // New nodes may know only each other, while their cluster is behind a seed that is down.
        if let Some(seed) = seed.filter(|_| !is_established) {
            return Err(Error::SilentSeed(seed.clone()));
        }
        let origin = self.founders[(self.id.0 % self.founders.len() as u64) as usize];
        let founders = self.founders.iter().map(|founder| founder.0).collect();
        let errand = Errand::Found { founders, first_state: self.first_state.clone() };
        let (_, reply) = self.ask(&[origin].into(), errand).await.remove(0);
        self.check(origin, reply)
    }

    /// Turns a refusal into its error. Returns the founding, if the reply has one.
    fn check(&self, from: NodeId, reply: Option<ErrandReply>) -> Result<Option<Founding>, Error> {
        match reply.ok_or(Error::Unreachable(from))? {
            ErrandReply::Founded(founding) => Ok(Some(founding)),
            ErrandReply::Done
            | ErrandReply::Granted { .. }
            | ErrandReply::Holds(_)
            | ErrandReply::Digest(_) => Ok(None),
            ErrandReply::Busy => Err(Error::Busy),
            ErrandReply::Unmet(founder) => Err(Error::Unreachable(NodeId(founder))),
            ErrandReply::Dropped => Err(Error::IdUsed(self.id)),
            ErrandReply::NotHosting => Err(Error::NotHosting(from)),
            ErrandReply::Failed(cause) => {
                Err(Error::failed(format_args!("on node {from}: {cause}")))
            }
        }
    }

    /// Sends all these nodes the errand at once, and gives each the request timeout to reply.
    async fn ask(
        &self,
        nodes: &BTreeSet<NodeId>,
        errand: Errand,
    ) -> Vec<(NodeId, Option<ErrandReply>)> {
        let send = |&to| {
            (
                to,
                timeout(
                    self.node.config.request_timeout,
                    self.node.ask(to, self.id, errand.clone()).reply(),
                ),
            )
        };
        let (asked, mut replies) = (nodes.iter().map(send).collect::<Vec<_>>(), Vec::new());
        for (from, reply) in asked {
            replies.push((from, reply.await.ok().flatten()));
        }
        replies
    }
}

/// The ids that are claimed on this node, each with its attempt's token and the claim's end.
#[derive(Default)]
pub(super) struct Claims(Mutex<FxHashMap<PartitionId, (u64, Instant)>>);

impl Claims {
    /// Returns whether the attempt with this token now has the claim.
    pub(super) fn take(&self, node: &Node, id: PartitionId, token: u64) -> bool {
        let (mut claims, now) = (self.0.lock(), node.peers.now());
        if claims.len() == claims.capacity() {
            claims.retain(|_, (_, end)| *end > now);
        }
        let is_free = claims.get(&id).is_none_or(|(_, end)| *end <= now);
        if is_free {
            claims.insert(id, (token, now + node.config.election_timeout * CLAIM_TIMEOUTS));
        }
        is_free
    }

    pub(super) fn release(&self, id: PartitionId, token: u64) {
        let mut claims = self.0.lock();
        if claims.get(&id).is_some_and(|(holder, _)| *holder == token) {
            claims.remove(&id);
        }
    }
}

/// A founder's side of the errands.
impl Hosting {
    /// Says what this node has or has had of the partition, or returns `None` if it knows nothing of it.
    pub(super) async fn trace_of(&self, id: PartitionId) -> Result<Option<ErrandReply>, Error> {
        let node = &self.node;
        if !node.holds(id) {
            let was_dropped = node.tombstone(id).map_err(Error::failed)? != ReplicaId::NONE;
            return Ok(was_dropped.then_some(ErrandReply::Dropped));
        }
        if node.wal.group(group(id)).is_none_or(|info| info.last.0 <= 1) {
            // Nobody may hear of a fingerprint that a crash could still take back.
            let (report, synced) = oneshot::channel();
            node.wal.write(wal::Batch::default(), move || _ = report.send(()));
            synced.await.map_err(|_| Error::failed("the log has stopped"))?;
        }
        let Some(info) = node.wal.group(group(id)) else {
            return Ok(Some(ErrandReply::Holds(Fingerprint::NONE.0)));
        };
        let state = state::decode_state(&info.state).map_err(Error::failed)?;
        let is_origin = info.last.0 <= 1 && state.vote == Some(node.id());
        let founding = state.memberships.first().filter(|_| is_origin);
        Ok(Some(founding.map_or(ErrandReply::Holds(state.fingerprint.0), |(_, membership)| {
            ErrandReply::Founded(Founding {
                origin: node.id().0,
                founders: membership.members().iter().map(|member| member.node.0).collect(),
                fingerprint: state.fingerprint.0,
            })
        })))
    }

    /// Founds the partition here, as its origin.
    pub(super) async fn originate(
        &self,
        id: PartitionId,
        founders: Vec<u64>,
        first_state: Option<Bytes>,
    ) -> Result<ErrandReply, Error> {
        if let Some(refusal) = self.trace_of(id).await?.or_else(|| self.unmet(&founders)) {
            return Ok(refusal);
        }
        let founders = founders.into_iter().map(NodeId).collect();
        let fingerprint = Fingerprint::from_number(fastrand::u64(..));
        let opening = self.open(id, Start::Found { founders, fingerprint, first_state });
        opening.ok_or(Error::NotHosting(self.node.id()))?.await?;
        Ok(self.trace_of(id).await?.unwrap_or(ErrandReply::Busy))
    }

    /// Opens the replica of a founder that is not the origin.
    pub(super) async fn join_founding(
        &self,
        group: PartitionId,
        founding: Founding,
    ) -> Result<ErrandReply, Error> {
        if let Some(refusal) = self.unmet(&founding.founders) {
            return Ok(refusal);
        }
        let (fingerprint, founder) = (Fingerprint(founding.fingerprint), ReplicaId::FOUNDER);
        let header = Header { group, fingerprint, from: founder, to: founder, term: Term(0) };
        self.accept(NodeId(founding.origin), header).await.map(|()| ErrandReply::Done)
    }

    /// Refuses if some founder would not notice this node coming back with an empty disk, since this node
    /// could then vote twice.
    fn unmet(&self, founders: &[u64]) -> Option<ErrandReply> {
        let is_unmet = |it: &u64| *it != self.node.id().0 && !self.node.has_met(NodeId(*it));
        founders.iter().copied().find(is_unmet).map(ErrandReply::Unmet)
    }
}
