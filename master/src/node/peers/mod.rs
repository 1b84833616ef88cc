//! The other nodes: where they are, which of them this node hears, and how it calls them over HTTP.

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
/// Room for a directory of the most nodes with the longest addresses.
pub(crate) const MAX_MESSAGE_BYTES: usize = 512 << 10;

/// This node's view of the other nodes.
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

    /// This node and those that it has heard within an election timeout.
    pub(crate) fn heard(&self) -> Vec<NodeId> {
        let is_recent = |silence| silence < self.election_timeout;
        let peers = self.server.status().peers.into_iter();
        let heard = peers.filter(|peer| peer.silent_for.is_some_and(is_recent));
        heard.map(|peer| peer.node).chain([self.own_id()]).collect()
    }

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

/// The members that this node hears. That is more recent than their committed health.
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

    pub(crate) fn is_quorum_of(&self, voters: &[NodeId]) -> bool {
        self.count(voters) >= majority(voters.len())
    }

    pub(crate) fn node_infos<'a>(&self, view: &'a View) -> Vec<NodeInfo<'a>> {
        let as_heard = |info: NodeInfo<'a>| match (self.has(info.id), info.health) {
            (true, _) => NodeInfo { health: Health::Up, ..info },
            (false, Health::Up) => NodeInfo { health: Health::Down, ..info },
            (false, _) => info,
        };
        view.node_infos().into_iter().map(as_heard).collect()
    }
}
