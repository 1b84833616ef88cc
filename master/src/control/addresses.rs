//! The two tasks that keep a node's address book up to date. One follows the metadata. The other
//! greets nodes over HTTP, for when stale addresses keep the metadata from arriving.

use std::convert::Infallible;

use anyhow::Result;
use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{Availability, PeerStatus};
use raftstore_api::Address;
use tokio::time::sleep;
use uuid::Uuid;

use crate::node::Metadata;
use crate::node::peers::{GREET_ROUTE, MemberList, Peers};
use crate::state::metadata::Stage;

const GREETINGS_PER_ROUND: usize = 8;

/// Copies the member list from the metadata into the address book whenever it changes. That is
/// enough for as long as this node receives the metadata's changes.
pub(super) async fn follow_members(metadata: Metadata, peers: Peers) -> Result<Infallible> {
    loop {
        let view = metadata.view();
        peers.book.adopt(MemberList::of(&view));
        metadata.wait_for(|later| later.nodes_revision() != view.nodes_revision()).await;
    }
}

/// Exchanges greetings, which carry each side's member list, with nodes that may be out of touch.
///
/// The metadata's leader greets silent nodes, so that a node that missed a change hears of it. A
/// node that knows no leader greets too, in case it is the one that missed a change or has moved.
pub(super) async fn greet_silent_nodes(
    metadata: Metadata,
    peers: Peers,
    seeds: Vec<Address>,
) -> Result<Infallible> {
    let mut random = fastrand::Rng::with_seed(Uuid::new_v4().as_u64_pair().0);
    loop {
        let mut chosen = addresses_to_greet(&metadata, &peers, &seeds);
        random.shuffle(&mut chosen);
        let greet = async |address| {
            if let Ok(answer) =
                peers.client.exchange(address, GREET_ROUTE, &peers.book.greeting()).await
            {
                peers.book.hear(answer);
            }
        };
        join_all(chosen.iter().take(GREETINGS_PER_ROUND).map(greet)).await;
        sleep(peers.election_timeout).await;
    }
}

/// Lists the addresses to greet. With no metadata leader, those are all peers and seeds. The leader
/// greets the unavailable nodes and those that are expected to join. A follower greets nobody.
fn addresses_to_greet(metadata: &Metadata, peers: &Peers, seeds: &[Address]) -> Vec<Address> {
    let address = |peer: PeerStatus| peers.book.address_of(peer.node);
    let linked = peers.server.status().peers.into_iter();
    match metadata.leader() {
        None => linked.filter_map(address).chain(seeds.to_vec()).unique().collect(),
        Some(leader) if leader == peers.own_id() => {
            let view = metadata.view();
            let expected = view.listed().filter(|record| record.stage == Stage::Expected);
            let silent = linked.filter(|peer| peer.availability == Availability::Unavailable);
            silent
                .filter_map(address)
                .chain(expected.map(|record| record.address.clone()))
                .collect()
        }
        Some(_) => Vec::new(),
    }
}
