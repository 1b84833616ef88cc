//! Chooses the node for each of a volume's requests: the leader of its key if that is known, and no node that
//! has just failed.
//!
//! Any node can answer any request, so routes that are missing or out of date cost only time. They are fetched in
//! the background.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use parking_lot::Mutex;
use raftstore_api::data::{Route, VolumeSummary};
use raftstore_api::volumes::Layout;
use raftstore_api::{Address, Effect, VolumeName, routing};
use tokio::time::{Instant, sleep};

use crate::transport::Patience;
use crate::{Client, Error, Miss, Options, Reply, Trust, error};

/// How long routes are used, and how much longer for each partition.
const ROUTES_TIME: Duration = Duration::from_secs(5);
const TIME_PER_PARTITION: Duration = Duration::from_millis(1);
/// After a failure, routes are fetched this many times as often.
const HURRY: u32 = 10;
const FETCH_TIME: Duration = Duration::from_secs(3);
/// How often a node that holds a waiting request is probed, and how long it has to answer.
const PROBE_INTERVAL: Duration = Duration::from_secs(8);
/// How long a node that has failed is tried only after all others.
const DISGRACE: Duration = Duration::from_secs(5);

/// Where a request is best sent. Requests with the same target may travel together.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Any,
    Leader(Arc<Address>),
    /// The partition at this position has no leader, and its requests would hold up others.
    Leaderless(usize),
}

/// The routes of one volume, and what is known of the nodes.
pub(crate) struct Router {
    pub(crate) client: Client,
    pub(crate) volume: VolumeName,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The first point of each partition, with its target.
    routes: Vec<(String, Target)>,
    is_hashed: bool,
    /// The nodes beyond the client's own that have shown themselves to be of the same cluster.
    discovered: Vec<Address>,
    failures: HashMap<Address, Instant>,
    /// When the last fetch of routes began.
    fetched: Option<Instant>,
    has_failed_since: bool,
}

impl Router {
    pub(crate) fn new(client: Client, volume: VolumeName) -> Arc<Self> {
        Arc::new(Self { client, volume, state: Mutex::default() })
    }

    pub(crate) fn target(&self, key: &str) -> Target {
        let state = self.state.lock();
        let hash = state.is_hashed.then(|| format!("{:016x}", routing::hash(key.as_bytes())));
        let point = hash.as_deref().unwrap_or(key);
        let following = state.routes.partition_point(|(start, _)| **start <= *point);
        following.checked_sub(1).map_or(Target::Any, |at| state.routes[at].1.clone())
    }

    /// The node to try next. This also fetches the routes, if that is due.
    pub(crate) fn pick(self: &Arc<Self>, target: &Target) -> Result<Address, Error> {
        let mut state = self.state.lock();
        let lifetime = ROUTES_TIME + TIME_PER_PARTITION * state.routes.len() as u32;
        let lifetime = if state.has_failed_since { lifetime / HURRY } else { lifetime };
        if state.fetched.is_none_or(|fetched| fetched.elapsed() > lifetime) {
            (state.fetched, state.has_failed_since) = (Some(Instant::now()), false);
            tokio::spawn(Arc::clone(self).fetch());
        }
        self.best(&state, target).ok_or_else(|| Error::invalid("the client was given no nodes"))
    }

    fn best(&self, state: &State, target: &Target) -> Option<Address> {
        let leader = if let Target::Leader(node) = target { Some(&**node) } else { None };
        let all = leader.into_iter().chain(self.client.nodes()).chain(&state.discovered);
        all.min_by_key(|node| state.failures.get(node).filter(|it| it.elapsed() < DISGRACE))
            .cloned()
    }

    /// Says what a node's reply means, and notes if the node has failed.
    pub(crate) fn judge(
        &self,
        node: &Address,
        effect: Effect,
        reply: Result<Reply, Miss>,
    ) -> Result<Reply, Error> {
        let outcome = error::judge(node, effect, reply);
        if let Err(Error::Unavailable(_) | Error::OutcomeUnknown(_)) = outcome {
            self.blame(node);
        }
        outcome
    }

    pub(crate) fn blame(&self, node: &Address) {
        let mut state = self.state.lock();
        state.failures.retain(|_, failed| failed.elapsed() < DISGRACE);
        state.failures.insert(node.clone(), Instant::now());
        state.has_failed_since = true;
    }

    /// Makes one try at a request.
    pub(crate) async fn attempt(
        &self,
        node: &Address,
        (effect, request): (Effect, &Request<Bytes>),
        patience: Patience,
    ) -> Result<Reply, Error> {
        self.judge(
            node,
            effect,
            self.client.transport.exchange(node, request.clone(), patience).await,
        )
    }

    /// Resolves once a node has failed to answer a probe.
    pub(crate) async fn notice_hang(&self, node: &Address) -> Error {
        let probe = Request::get("/healthz").body(Bytes::new()).expect("it is well formed");
        loop {
            sleep(PROBE_INTERVAL).await;
            if let Err(miss) = self
                .client
                .transport
                .exchange(node, probe.clone(), Patience::Brief(PROBE_INTERVAL))
                .await
            {
                self.blame(node);
                return Error::OutcomeUnknown(format!("{node} has hung: {miss}"));
            }
        }
    }

    async fn fetch(self: Arc<Self>) -> Option<()> {
        let node = self.best(&self.state.lock(), &Target::Any)?;
        let VolumeSummary { cluster, layout, routes, nodes, .. } = self.summary(&node).await?;
        let known = self.state.lock().discovered.clone();
        // From here, a node's address may lead nowhere or to another cluster, as it does through a tunnel.
        let is_usable = async |node: &Address| {
            known.contains(node)
                || self.summary(node).await.is_some_and(|theirs| theirs.cluster == cluster)
        };
        // Whatever is there would get the token, unless it must first prove who it is.
        let Options { discover, token, https, .. } = &*self.client.transport.options;
        let may_discover = *discover
            && (token.is_none() || matches!(https, Some(Trust::System | Trust::Authorities(_))));
        let others =
            nodes.into_iter().filter(|node| may_discover && !self.client.nodes().contains(node));
        let checks: Vec<_> =
            others.map(|node| async { is_usable(&node).await.then_some(node) }).collect();
        let discovered: Vec<_> = join_all(checks).await.into_iter().flatten().collect();
        let usable: Vec<_> =
            self.client.nodes().iter().chain(&discovered).cloned().map(Arc::new).collect();
        let route = |(at, Route { start, leader, .. })| match leader {
            None => (start, Target::Leaderless(at)),
            Some(leader) => (
                start,
                usable
                    .iter()
                    .find(|it| ***it == leader)
                    .cloned()
                    .map_or(Target::Any, Target::Leader),
            ),
        };
        let routes: Vec<_> = routes.into_iter().enumerate().map(route).collect();
        let mut state = self.state.lock();
        state.has_failed_since |=
            routes.iter().any(|(_, target)| matches!(target, Target::Leaderless(_)));
        (state.routes, state.is_hashed, state.discovered) =
            (routes, layout == Layout::Hash, discovered);
        Some(())
    }

    async fn summary(&self, node: &Address) -> Option<VolumeSummary> {
        let request =
            Request::get(format!("/v1/volumes/{}", self.volume)).body(Bytes::new()).ok()?;
        let reply =
            self.client.transport.exchange(node, request, Patience::Brief(FETCH_TIME)).await;
        serde_json::from_slice(reply.ok()?.body()).ok()
    }
}
