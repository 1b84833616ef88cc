//! The other nodes: where they are, which of them this node hears, and how it calls them over HTTP.
//!
//! Raft's traffic uses the library's links. HTTP is for what must work without a link or a quorum:
//! joining a cluster, finding a node that has moved, and asking a node for its status.
//!
//! [`PeerClient`] fetches a [`Challenge`] from the other node, has the [`Signer`] sign a message of the
//! [`protocol`], and posts it. `http` holds the receiving side. A [`Greeting`] carries its sender's
//! [`MemberList`], and the [`AddressBook`] passes the latest such list on to the library.
//!
//! This folder uses the network and the monotonic clock, and stores nothing on disk itself.

mod address_book;
mod challenge;
mod client;
mod member_list;
pub(super) mod protocol;
mod signer;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use raftstore::{NodeId, RaftServer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::format::Format;
use crate::state::metadata::{View, majority};
use crate::state::planner::{Health, NodeInfo};
pub(crate) use address_book::AddressBook;
pub(crate) use challenge::Challenge;
pub(crate) use client::PeerClient;
pub(crate) use member_list::MemberList;
pub(crate) use protocol::{
    Contact, Directory, Greeting, GroupStatus, JoinReply, JoinRequest, NodeIdentity,
};
pub(crate) use signer::Signer;

pub(crate) const JOIN_ROUTE: &str = "/peer/join";
pub(crate) const GREET_ROUTE: &str = "/peer/greet";
pub(crate) const STATUS_ROUTE: &str = "/peer/status";
/// The largest message between nodes. It has room for the [`Directory`] of the largest cluster, with
/// the longest addresses.
pub(crate) const MAX_MESSAGE_BYTES: usize = 512 << 10;

/// This node's handle to the other nodes.
#[derive(Clone)]
pub(crate) struct Peers {
    pub(crate) server: RaftServer,
    pub(crate) book: Arc<AddressBook>,
    pub(crate) client: PeerClient,
    /// A peer that has been silent for this long counts as down.
    pub(crate) election_timeout: Duration,
}

impl Peers {
    pub(crate) fn own_id(&self) -> NodeId {
        self.server.node_id()
    }

    /// This node, and the peers that it has heard from within an election timeout.
    pub(crate) fn heard(&self) -> Vec<NodeId> {
        let is_recent = |silence| silence < self.election_timeout;
        let peers = self.server.status().peers.into_iter();
        let heard = peers.filter(|peer| peer.silent_for.is_some_and(is_recent));
        heard.map(|peer| peer.node).chain([self.own_id()]).collect()
    }

    /// The nodes that are [heard](Self::heard) and are members in `view`.
    pub(crate) fn live(&self, view: &View) -> Live {
        Live(self.heard().into_iter().filter(|&node| view.member(node).is_some()).collect())
    }

    /// Sends a message to another node, and returns its answer if it gives one.
    pub(crate) async fn ask<T: Format + DeserializeOwned>(
        &self,
        node: NodeId,
        route: &str,
        message: &(impl Format + Serialize),
    ) -> Option<T> {
        self.client.exchange(&self.book.address_of(node)?, route, message).await.ok()
    }
}

/// The members that this node hears, itself included. This is more up to date than the health that the
/// metadata records for them.
#[derive(PartialEq)]
pub(crate) struct Live(pub(crate) HashSet<NodeId>);

impl Live {
    pub(crate) fn has(&self, node: NodeId) -> bool {
        self.0.contains(&node)
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.0.iter().copied()
    }

    fn count(&self, nodes: &[NodeId]) -> usize {
        nodes.iter().filter(|&&node| self.has(node)).count()
    }

    /// Whether a majority of `voters` is live.
    pub(crate) fn is_quorum_of(&self, voters: &[NodeId]) -> bool {
        self.count(voters) >= majority(voters.len())
    }

    /// Describes the members for the planner, with their recorded health corrected by what this node
    /// hears. A member that is heard is up, and one that is recorded as up but not heard is down.
    pub(crate) fn node_infos<'a>(&self, view: &'a View) -> Vec<NodeInfo<'a>> {
        let as_heard = |info: NodeInfo<'a>| match (self.has(info.id), info.health) {
            (true, _) => NodeInfo { health: Health::Up, ..info },
            (false, Health::Up) => NodeInfo { health: Health::Down, ..info },
            (false, _) => info,
        };
        view.node_infos().into_iter().map(as_heard).collect()
    }
}
