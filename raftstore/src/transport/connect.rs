//! The transport's long-running tasks. One accepts connections, one for each peer with a higher id
//! dials that peer, and one saves the peers' stamps.
//!
//! Until the handshake is over, a connection's future may be dropped at any point. After that, its task
//! runs the link to its end, so that `link_down` is never skipped.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use consensus::NodeId;
use quinn::{Connection, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::Shared;
use super::handshake::{self, HandshakeError};
use super::peer::Peer;
use super::quic::claimed_dialer;
use crate::identity::HeardCount;

/// How many incoming handshakes may run at once. Further connections are refused.
const MAX_HANDSHAKES: usize = 256;
/// How often the peers' stamps are saved. If all nodes lose power, they forget what they have heard
/// since the last save. A rollback to a copy of a folder that is younger than this can then go
/// unnoticed.
const STAMP_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_millis(5);

/// Accepts connections until the transport closes, and starts a task for each.
pub(super) async fn listen(shared: Arc<Shared>, patience: Duration) {
    // The owner fills the address book just after the start. A peer that dials sooner waits for that,
    // for up to `patience`, so that it is not refused as unknown.
    let filled = shared.closing.run_until_cancelled(shared.book_filled.cancelled());
    let _ = tokio::time::timeout(patience, filled).await;
    let slots = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    while let Some(incoming) = shared.quic.accept().await {
        // The claimed id is not authenticated yet. It serves to name the peer if TLS fails.
        let claimed = claimed_dialer(&incoming).and_then(|node| shared.peer(node));
        match Arc::clone(&slots).try_acquire_owned() {
            Ok(slot) if !claimed.as_ref().is_some_and(|peer| peer.is_blocked()) => {
                let claimed = claimed.map(|peer| peer.node());
                let answer = answer(Arc::clone(&shared), incoming, claimed, slot);
                shared.tasks.spawn(answer);
            }
            _ => incoming.refuse(),
        }
    }
}

/// Runs the handshake on an incoming connection, and then serves the link until it ends.
async fn answer(
    shared: Arc<Shared>,
    incoming: Incoming,
    claimed: Option<NodeId>,
    slot: OwnedSemaphorePermit,
) {
    let remote = incoming.remote_address();
    let meet = async {
        let connection = incoming.await?;
        let met = handshake::answer(&shared, &connection).await?;
        Ok(met.map(|(peer, heard)| (peer, connection, heard)))
    };
    let meet = within(shared.handshake_timeout, meet);
    let outcome = shared.closing.run_until_cancelled(meet).await;
    drop(slot);
    match outcome {
        Some(Ok(Some((peer, connection, heard)))) => peer.serve(&shared, connection, heard).await,
        Some(Err(error)) => match (error, claimed) {
            (HandshakeError::Refused(refusal), Some(peer)) => shared.report(peer, refusal),
            (error, _) => tracing::debug!(%remote, "an incoming handshake failed: {error}"),
        },
        Some(Ok(None)) | None => {}
    }
}

/// Dials `peer`, serves the link, and dials again whenever it ends, until the transport closes.
pub(super) async fn keep_linked(shared: Arc<Shared>, peer: Arc<Peer>) {
    let closing = &shared.closing;
    while let Some((connection, heard)) = closing.run_until_cancelled(meet(&shared, &peer)).await {
        peer.serve(&shared, connection, heard).await;
        // Without a pause, a link that fails at once would be remade in a tight loop.
        closing.run_until_cancelled(sleep(FIRST_BACKOFF * 4)).await;
    }
}

/// Dials until a handshake succeeds.
async fn meet(shared: &Shared, peer: &Peer) -> (Connection, HeardCount) {
    let mut backoff = FIRST_BACKOFF;
    let mut last_failure = String::new();
    loop {
        let attempt = async {
            let connection = reach(shared, peer).await?;
            let greet = handshake::dial(shared, &connection, peer.node());
            let heard = within(shared.handshake_timeout, greet).await?;
            Ok((connection, heard))
        };
        match attempt.await {
            Ok(met) => return met,
            Err(HandshakeError::Refused(refusal)) => shared.report(peer.node(), refusal),
            Err(error) if error.to_string() != last_failure => {
                last_failure = error.to_string();
                tracing::info!(peer = %peer.node(), "cannot reach this peer: {error}");
            }
            Err(_) => {}
        }
        sleep(backoff).await;
        backoff = (backoff * 2).min(shared.redial_interval);
    }
}

/// Connects to the peer, however long it stays silent.
///
/// QUIC retransmits at growing intervals, so only frequent fresh attempts find a restarted peer soon.
/// But a distant or busy peer never answers within one short attempt, so attempts with a long timeout
/// run beside them.
async fn reach(shared: &Shared, peer: &Peer) -> Result<Connection, HandshakeError> {
    let patient = async {
        peer.address_to_dial().await;
        sleep(shared.redial_interval / 2).await;
        attempts(shared, peer, shared.handshake_timeout).await
    };
    tokio::select! {
        outcome = attempts(shared, peer, shared.redial_interval) => outcome,
        outcome = patient => outcome,
    }
}

/// Tries each of the peer's addresses in turn until one answers. Each attempt times out after
/// `patience`.
async fn attempts(
    shared: &Shared,
    peer: &Peer,
    patience: Duration,
) -> Result<Connection, HandshakeError> {
    loop {
        let name = peer.address_to_dial().await;
        for address in resolve(&name, shared.quic.local_addr()).await? {
            if let Ok(outcome) = timeout(patience, shared.quic.connect(address)?).await {
                return Ok(outcome?);
            }
        }
    }
}

/// Resolves `name` to the addresses that a socket bound to `local` can reach. Fails if there is none.
pub(super) async fn resolve(name: &str, local: SocketAddr) -> io::Result<Vec<SocketAddr>> {
    let dual_stack = local.is_ipv6() && local.ip().is_unspecified();
    let addresses: Vec<_> = tokio::net::lookup_host(name)
        .await
        .map_err(|error| io::Error::other(format!("{name:?} does not resolve: {error}")))?
        .filter(|address| dual_stack || address.is_ipv6() == local.is_ipv6())
        .collect();
    if addresses.is_empty() {
        let message = format!("{name:?} has no address of the same IP version as {local}");
        return Err(io::Error::other(message));
    }
    Ok(addresses)
}

pub(super) async fn within<T>(
    limit: Duration,
    handshake: impl Future<Output = Result<T, HandshakeError>>,
) -> Result<T, HandshakeError> {
    let outcome = timeout(limit, handshake).await;
    outcome.unwrap_or(Err(HandshakeError::TimedOut))
}

/// Saves the stamps that peers have sent, whenever a link comes up or ends and every
/// [`STAMP_INTERVAL`].
pub(super) async fn keep_stamps(shared: Arc<Shared>) {
    let keep = async {
        loop {
            let _ = timeout(STAMP_INTERVAL, shared.links_changed.notified()).await;
            let stamps = Arc::clone(&shared.stamps);
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || stamps.save()).await {
                tracing::debug!("cannot record how far the peers have come: {error}");
            }
        }
    };
    shared.closing.run_until_cancelled(keep).await;
}
