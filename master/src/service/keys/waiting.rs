//! Waits for a lock, in its partition's [queue](crate::state::kv::Waiter).
//!
//! Each request takes a place when it arrives. The requests for one lock on this node then form a *line*, and
//! only the first of them follows the partition and asks again. So a lock's cost hardly grows with its waiters.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use raftstore_api::data::Consistency;
use raftstore_api::limits::{MAX_WAITERS, MAX_WAITERS_PER_LOCK};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::routing::Destination;
use super::{Call, CallOptions, KeyRouter, RouteError, Step, Tail};
use crate::base::deadline::Deadline;
use crate::state::kv::{
    Action, LineId, PLACE_TIME, Query, Reply, Ticket, UNDO_TIME, Waiter, Write,
};
use crate::state::metadata::{Volume, VolumeId};

/// How often the first of a line renews the places.
const RENEWAL: Duration = PLACE_TIME.checked_div(4).unwrap();
/// A waiter gives up when its partition has not answered for this long, since another node may reach it.
const MAX_SILENCE: Duration = PLACE_TIME.saturating_mul(4);
/// The pause after an entry that did not free the lock, for each line on the node. It bounds the queries that all
/// lines together make of busy partitions.
const PAUSE_PER_LINE: Duration = Duration::from_micros(200);

/// A request to take a lock, and to wait for it.
pub(crate) struct Wait<'a> {
    pub(crate) name: &'a str,
    pub(crate) owner: &'a str,
    pub(crate) lease: Duration,
    pub(crate) time: Duration,
    /// Whether the request's credentials are still good.
    pub(crate) is_allowed: &'a (dyn Fn() -> bool + Sync),
}

/// Why a request has stopped waiting before its time.
#[derive(Debug, thiserror::Error)]
pub(crate) enum WaitError {
    #[error("{MAX_WAITERS} requests are waiting for locks on this node")]
    NodeFull,
    #[error("{MAX_WAITERS_PER_LOCK} requests are waiting for this lock")]
    QueueFull,
    #[error("the credentials were withdrawn while the request waited")]
    Revoked,
    #[error(transparent)]
    Route(#[from] RouteError),
}

/// The lines on this node, by volume and lock.
#[derive(Default)]
pub(super) struct Lines {
    lines: DashMap<(VolumeId, String), Line>,
    waiters: AtomicUsize,
}

struct Line {
    last: Ticket,
    /// The numbers of those who are still waiting.
    present: watch::Sender<BTreeSet<u64>>,
    /// When the places were last renewed.
    renewed: Arc<Mutex<Instant>>,
}

/// A request's part in a line. Dropping it gives up the request's place.
struct Member {
    router: Arc<KeyRouter>,
    volume: Arc<Volume>,
    name: String,
    ticket: Ticket,
    present: watch::Receiver<BTreeSet<u64>>,
    renewed: Arc<Mutex<Instant>>,
    has_the_lock: bool,
}

impl KeyRouter {
    /// Takes a lock in turn. Returns the last reply, which says who holds the lock.
    pub(crate) async fn wait_for_lock(
        self: &Arc<Self>,
        call: Call<'_>,
        wait: Wait<'_>,
    ) -> Result<Reply, WaitError> {
        let (Wait { name, owner, lease, time, is_allowed }, options) = (wait, call.options);
        let (end, patience) = (Instant::now() + time, options.deadline.left());
        let request = || Write::encode(Action::Acquire { name, owner, lease });
        let lacks_room = call.volume.is_full() && call.is_free(name).await?;
        match call.admit(request, lacks_room).await {
            Err(RouteError::KeyReused) => Err(call.explain_reuse(request()).await)?,
            admitted => admitted?,
        }
        let (mut member, mut tail) = (Member::join(self, &call.volume, name)?, Tail::default());
        // A repeat of a request with an idempotency key is told that it has the lock, so that must stay true.
        let (ticket, may_undo, mut is_in_doubt) =
            (member.ticket, options.idempotency.is_none(), false);
        let mut answered = Instant::now();
        loop {
            let waiter = Waiter { ticket, leads_line: member.leads(), may_undo };
            let options = CallOptions { deadline: Deadline::after(patience), ..options };
            let call =
                self.resume(&call.volume, options).await.map_err(|it| it.doubted(is_in_doubt))?;
            let command = Write::encode(Action::Await { name, owner, lease, waiter });
            match call.submit(Destination::Name(name), command, Step::Write(0)).await {
                Ok(Reply::QueueFull) => return Err(WaitError::QueueFull),
                Ok(Reply::Queued(_)) if Instant::now() < end => {
                    (is_in_doubt, answered) = (false, Instant::now());
                    if waiter.leads_line {
                        *member.renewed.lock() = answered;
                    }
                }
                Ok(reply) => {
                    member.has_the_lock = matches!(reply, Reply::Held(_));
                    return Ok(reply);
                }
                Err(error)
                    if may_pass(&error)
                        && Instant::now()
                            < end.min(answered.max(*member.renewed.lock()) + MAX_SILENCE) =>
                {
                    is_in_doubt |= error.is_in_doubt()
                }
                Err(error) => return Err(error.doubted(is_in_doubt).into()),
            }
            let has_led = waiter.leads_line;
            while is_allowed() && Instant::now() < end {
                let renewal = end.min(Instant::now() + RENEWAL);
                if has_led {
                    _ = timeout_at(renewal, member.wait_for_turn(waiter, &mut tail)).await;
                    break;
                } else if timeout_at(renewal, member.wait_to_lead()).await.is_ok()
                    || member.may_have_lapsed()
                {
                    break;
                }
            }
            if !is_allowed() {
                return Err(if is_in_doubt {
                    RouteError::OutcomeUnknown.into()
                } else {
                    WaitError::Revoked
                });
            }
        }
    }

    /// Gives up a waiter's place. The place would lapse anyway, but the waiter may have taken the lock without
    /// hearing so. That would last for a whole lease, so this goes on through an election. A repeat does no harm.
    async fn leave(&self, volume: &Volume, name: &str, ticket: Ticket) {
        let attempt = || async {
            let call =
                self.resume(volume, CallOptions::standard(Consistency::Linearizable)).await?;
            call.act(name, Action::Leave { name, ticket }).await
        };
        let deadline = Deadline::after(UNDO_TIME);
        while attempt().await.is_err_and(|error| may_pass(&error)) && deadline.pause().await {}
    }
}

/// Whether an error comes of an election, a hand-over or the like, which a waiter sits out.
fn may_pass(error: &RouteError) -> bool {
    use RouteError::{Contended, Moving, NotTried, OutcomeUnknown, Partition};
    matches!(error, Contended | Moving | NotTried | OutcomeUnknown)
        || matches!(error, Partition(error) if super::is_transient(error))
}

impl Member {
    fn join(router: &Arc<KeyRouter>, volume: &Arc<Volume>, name: &str) -> Result<Self, WaitError> {
        let Lines { lines, waiters } = &router.lines;
        let count = |count| (count < MAX_WAITERS).then_some(count + 1);
        waiters.fetch_update(Relaxed, Relaxed, count).map_err(|_| WaitError::NodeFull)?;
        metrics::gauge!("master_lock_waiters").increment(1);
        let mut line = lines.entry((volume.id, name.to_owned())).or_insert_with(|| Line {
            last: Ticket { line: LineId(fastrand::u64(..)), number: 0 },
            present: watch::Sender::default(),
            renewed: Arc::new(Instant::now().into()),
        });
        line.last.number += 1;
        line.present
            .send_if_modified(|present| present.insert(line.last.number) && present.len() == 1);
        Ok(Self {
            router: Arc::clone(router),
            volume: Arc::clone(volume),
            name: name.to_owned(),
            ticket: line.last,
            present: line.present.subscribe(),
            renewed: Arc::clone(&line.renewed),
            has_the_lock: false,
        })
    }

    fn leads(&self) -> bool {
        self.present.borrow().first() == Some(&self.ticket.number)
    }

    /// Whether the line has been held up for so long that each member must take its place again.
    fn may_have_lapsed(&self) -> bool {
        self.renewed.lock().elapsed() > PLACE_TIME - RENEWAL
    }

    async fn wait_to_lead(&mut self) {
        _ = self.present.wait_for(|present| present.first() == Some(&self.ticket.number)).await;
    }

    /// Resolves once the lock seems to be free for this waiter.
    async fn wait_for_turn(&self, waiter: Waiter, tail: &mut Tail) {
        let (router, to) = (&self.router, Destination::Name(&self.name));
        let mut consistency = Consistency::Linearizable;
        while let Ok(call) = router.resume(&self.volume, CallOptions::standard(consistency)).await {
            if call.ask(to, &Query::IsTurnOf(&self.name, waiter)).await == Ok(Reply::IsTurn(true)) {
                return;
            }
            sleep(PAUSE_PER_LINE * router.lines.lines.len() as u32).await;
            consistency = tail.next(router, to.find(&call.volume), RENEWAL).await;
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let (Lines { lines, waiters }, ticket) = (&self.router.lines, self.ticket);
        let (name, volume) = (std::mem::take(&mut self.name), Arc::clone(&self.volume));
        waiters.fetch_sub(1, Relaxed);
        metrics::gauge!("master_lock_waiters").decrement(1);
        lines.remove_if(&(volume.id, name.clone()), |_, line| {
            line.present.send_if_modified(|present| present.remove(&ticket.number));
            line.present.borrow().is_empty()
        });
        if self.has_the_lock {
            return;
        }
        let router = Arc::clone(&self.router);
        tokio::spawn(async move { router.leave(&volume, &name, ticket).await });
    }
}
