//! The two ways in which a node's address book is kept right.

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

/// Follows the metadata, which is enough for as long as this node hears of its changes.
pub(super) async fn follow_members(metadata: Metadata, peers: Peers) -> Result<Infallible> {
    loop {
        let view = metadata.view();
        peers.book.adopt(MemberList::of(&view));
        metadata.wait_for(|later| later.nodes_revision() != view.nodes_revision()).await;
    }
}

/// Swaps directories with silent nodes. The metadata's leader does, so that a node that missed a
/// change hears of it; and so does any node without that leader, in case it is the one that missed
/// it or has moved.
pub(super) async fn greet_silent_nodes(
    metadata: Metadata,
    peers: Peers,
    seeds: Vec<Address>,
) -> Result<Infallible> {
    let mut random = fastrand::Rng::with_seed(Uuid::new_v4().as_u64_pair().0);
    loop {
        let mut chosen = strangers(&metadata, &peers, &seeds);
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

fn strangers(metadata: &Metadata, peers: &Peers, seeds: &[Address]) -> Vec<Address> {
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
