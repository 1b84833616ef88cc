//! The route that gives the map of all partitions, and each node's traffic.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use itertools::Itertools;
use serde_json::json;
use tokio::sync::Mutex;
use tokio::task::block_in_place;

use crate::census::{Map, TallyQuestion};
use crate::metadata::NodeNumber;
use crate::node::Node;

/// However many pages are open on a node, it takes a census no more often than this.
const FRESH: Duration = Duration::from_secs(1);

/// The last answer, and when it was ready. Requests that come while one is made wait for it.
#[derive(Default)]
pub(super) struct Latest(Mutex<Option<(Instant, Bytes)>>);

pub(super) async fn get(
    State(node): State<Arc<Node>>,
    Extension(latest): Extension<Arc<Latest>>,
) -> impl IntoResponse {
    let mut latest = latest.0.lock().await;
    let body = match &*latest {
        Some((made, body)) if made.elapsed() < FRESH => body.clone(),
        _ => {
            let body = take_census(&node).await;
            *latest = Some((Instant::now(), body.clone()));
            body
        }
    };
    ([(CONTENT_TYPE, "application/json")], body)
}

async fn take_census(node: &Node) -> Bytes {
    let (view, heard) = (node.metadata.view(), node.heard_nodes());
    let heard = heard.into_iter().filter(|&id| view.member(id).is_some()).sorted().collect_vec();
    let tallies = node.canvass(heard.clone(), TallyQuestion).await;
    block_in_place(|| {
        let traffic: BTreeMap<_, _> =
            tallies.iter().map(|(&id, tally)| (NodeNumber::of(id), &tally.traffic)).collect();
        let answer = json!({
            "node": NodeNumber::of(node.id()),
            "version": env!("CARGO_PKG_VERSION"),
            "map": Map::of(&view, &heard, &tallies),
            "traffic": traffic,
        });
        answer.to_string().into()
    })
}
