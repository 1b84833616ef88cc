//! The two ways in which a node's address book is kept right.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::join_all;
use itertools::Itertools;
use raftstore::{Availability, PeerStatus};
use tokio::time::sleep;
use uuid::Uuid;

use super::{GREET_ROUTE, Roll};
use crate::address::Address;
use crate::metadata::Stage;
use crate::node::Node;

const GREETINGS_PER_ROUND: usize = 8;

/// Follows the metadata, which is enough for as long as this node hears of its changes.
pub(crate) async fn follow_roster(node: Arc<Node>) -> Result<Infallible> {
    loop {
        let view = node.metadata.view();
        node.book.adopt(Roll::of(&view));
        node.metadata.wait_for(|later| later.roster() != view.roster()).await;
    }
}

/// Swaps directories with silent nodes. The metadata's leader does, so that a node that missed a
/// change hears of it; and so does any node without that leader, in case it is the one that missed
/// it or has moved.
pub(crate) async fn greet_strangers(node: Arc<Node>) -> Result<Infallible> {
    let mut random = fastrand::Rng::with_seed(Uuid::new_v4().as_u64_pair().0);
    loop {
        let mut chosen = strangers(&node);
        random.shuffle(&mut chosen);
        let greet = async |address| {
            if let Ok(answer) =
                node.caller.exchange(address, GREET_ROUTE, &node.book.greeting()).await
            {
                node.book.hear(answer);
            }
        };
        join_all(chosen.iter().take(GREETINGS_PER_ROUND).map(greet)).await;
        sleep(node.settings.election_timeout).await;
    }
}

fn strangers(node: &Node) -> Vec<Address> {
    let address = |peer: PeerStatus| node.book.address_of(peer.node);
    let peers = node.server.status().peers.into_iter();
    match node.metadata.leader() {
        None => peers.filter_map(address).chain(node.settings.seeds.clone()).unique().collect(),
        Some(leader) if leader == node.id() => {
            let view = node.metadata.view();
            let expected = view.listed().filter(|record| record.stage == Stage::Expected);
            let silent = peers.filter(|peer| peer.availability == Availability::Unavailable);
            silent
                .filter_map(address)
                .chain(expected.map(|record| record.address.clone()))
                .collect()
        }
        Some(_) => Vec::new(),
    }
}
