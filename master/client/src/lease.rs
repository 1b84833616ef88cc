//! Holds a lock, or keeps a key from expiring, for as long as the caller wants and the cluster allows.
//!
//! A lease is counted from when its last renewal was *sent*, since the cluster cannot have started it earlier.
//! It counts as lost a little before it ends, so that its holder has time to stop.

use std::time::Duration;

use bytes::Bytes;
use http::Method;
use raftstore_api::Effect;
use raftstore_api::ErrorKind::{LockHeld, NoKey, PreconditionFailed};
use raftstore_api::data::{CommonParameters, Lock, LockRequest, ReleaseRequest};
use raftstore_api::limits::MAX_WAIT_MS;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use uuid::Uuid;

use crate::error::unless;
use crate::retry::may_pass;
use crate::transport::Patience;
use crate::volume::{milliseconds, parse, path, with_body, with_json};
use crate::{Condition, Error, Volume, WriteOptions};

/// The shares of a lease after which it is renewed, and after which it counts as lost.
const RENEWED_AFTER: f64 = 0.25;
const LOST_AFTER: f64 = 0.8;
/// One try at a renewal may take this share of the lease, within these limits. Then another node is tried.
const TRY_SHARE: f64 = 0.1;
const TRY_MS: (u64, u64) = (250, 5000);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// How [`Volume::lock`] takes a lock.
#[derive(Clone, Debug)]
pub struct LockOptions {
    /// How long the lock outlives a holder that dies: 10 s by default. It should span a few elections.
    pub ttl: Duration,
    /// How long to wait for the lock. With `None`, the default, there is no limit.
    pub wait: Option<Duration>,
    /// What others see as the holder. A random ending is added, so that two calls never share a lock.
    pub owner: String,
}

impl Default for LockOptions {
    fn default() -> Self {
        Self {
            ttl: Duration::from_secs(10),
            wait: None,
            owner: format!("process {}", std::process::id()),
        }
    }
}

/// A lock or a key that the client keeps renewing. Dropping it releases the lock, or deletes the key, in the
/// background.
#[derive(Debug)]
#[must_use = "dropping a lease ends it"]
pub struct Lease {
    token: u64,
    /// When the lease counts as lost.
    end: watch::Receiver<Instant>,
    held: oneshot::Sender<()>,
    keeper: JoinHandle<Result<(), Error>>,
}

/// What a lease is on.
struct Subject {
    volume: Volume,
    name: String,
    /// The owner of a lock, or `None` for a key.
    owner: Option<String>,
    token: u64,
    ttl: Duration,
}

impl Volume {
    /// Waits for a lock in turn, and holds it. If the wait runs out, the error's kind is `LockHeld`.
    pub async fn lock(&self, name: &str, options: LockOptions) -> Result<Lease, Error> {
        let LockOptions { ttl, wait, owner } = options;
        let (owner, began) = (format!("{owner} {}", Uuid::new_v4().simple()), Instant::now());
        let mut retry = self.retry();
        loop {
            let (sent, left) = (
                Instant::now(),
                wait.map_or(Duration::MAX, |it| it.saturating_sub(began.elapsed())),
            );
            let (ttl_ms, wait_ms) = (milliseconds(ttl), milliseconds(left).min(MAX_WAIT_MS));
            let asked =
                LockRequest { owner: owner.clone(), ttl_ms, wait_ms: Some(wait_ms), token: None };
            let request = with_json(self.head(Method::POST, &path("locks", name), &())?, &asked)?;
            let patience = Patience::Lasting(Duration::from_millis(wait_ms) + self.limit());
            // The owner is this call's alone, so a repeat that finds the lock taken by an earlier try renews it.
            let (router, node) =
                (&self.batcher.router, self.batcher.router.pick(&self.target(name))?);
            let reply = tokio::select! {
                reply = router.attempt(&node, (Effect::Change, &request), patience) => reply,
                error = router.notice_hang(&node) => Err(error),
            };
            match reply.and_then(|reply| parse(Effect::Change, &reply)) {
                Ok(Lock { token, .. }) => {
                    let (volume, name, owner) =
                        (self.clone(), name.to_owned(), Some(owner.clone()));
                    if let Some(lease) =
                        (Subject { volume, name, owner, token, ttl }).confirm(sent).await?
                    {
                        return Ok(lease);
                    }
                }
                Err(error) if error.kind() == Some(LockHeld) && wait_ms == MAX_WAIT_MS => {}
                Err(error) => {
                    if sent.elapsed() > 2 * self.limit() {
                        retry = self.retry();
                    }
                    retry.after(error).await?;
                }
            }
        }
    }

    /// Writes a key that expires after `ttl`, and keeps it from doing so. The lease is lost if another client
    /// writes or deletes the key.
    pub async fn put_leased(
        &self,
        key: &str,
        value: impl Into<Bytes>,
        ttl: Duration,
        condition: Condition,
    ) -> Result<Lease, Error> {
        let sent = Instant::now();
        let token = self
            .put(key, value, WriteOptions { condition, ttl: Some(ttl), idempotency_key: None })
            .await?;
        let subject =
            Subject { volume: self.clone(), name: key.to_owned(), owner: None, token, ttl };
        // After retries, little may be left by the first try's time.
        let again = Instant::now();
        let is_renewed =
            again - sent > ttl.mul_f64(RENEWED_AFTER) && matches!(subject.renew().await, Ok(true));
        Ok(Lease::keep(subject, if is_renewed { again } else { sent }))
    }
}

impl Lease {
    fn keep(subject: Subject, sent: Instant) -> Self {
        let (ends, end) = watch::channel(sent + subject.ttl.mul_f64(LOST_AFTER));
        let (token, (held, released)) = (subject.token, oneshot::channel());
        let keeper = tokio::spawn(async move {
            let renew = async {
                subject.renew_until_lost(&ends, sent).await;
                ends.send_modify(|end| *end = Instant::now().min(*end));
                // The holder may still be at work, so the rest of the lease stays its own.
                std::future::pending().await
            };
            tokio::select! {
                _ = released => {}
                () = renew => {}
            }
            subject.release().await
        });
        Self { token, end, held, keeper }
    }

    /// The lock's fencing token, or the key's version. Give it to a batch's `check_lock` or `check`.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Whether the lease has ended, or may end within a fifth of its time. A lost lease stays lost.
    pub fn is_lost(&self) -> bool {
        *self.end.borrow() <= Instant::now()
    }

    /// Resolves once the lease [is lost](Self::is_lost).
    pub async fn lost(&self) {
        let mut ends = self.end.clone();
        while !self.is_lost() {
            let end = *ends.borrow_and_update();
            if let Ok(Err(_)) = timeout_at(end, ends.changed()).await {
                sleep_until(end).await;
            }
        }
    }

    /// Releases the lock, or deletes the key, unless it is someone else's by now.
    pub async fn release(self) -> Result<(), Error> {
        drop(self.held);
        self.keeper.await.unwrap_or_else(|stop| Err(Error::OutcomeUnknown(stop.to_string())))
    }
}

impl Subject {
    /// Makes a lease of a lock that a request has taken, unless that is lost already. It is not known when in its wait
    /// the request got the lock, so after a long one the lock is renewed first.
    async fn confirm(self, mut sent: Instant) -> Result<Option<Lease>, Error> {
        let (mut share, give_up) =
            (RENEWED_AFTER, Instant::now() + self.volume.options().retry_for);
        while sent.elapsed() >= self.ttl.mul_f64(share) {
            (sent, share) = (Instant::now(), LOST_AFTER);
            match self.renew().await {
                Ok(false) => return Ok(None),
                Ok(true)
                    if Instant::now() < give_up || sent.elapsed() < self.ttl.mul_f64(share) => {}
                _ => {
                    tokio::spawn(self.release());
                    return Err(Error::OutcomeUnknown(
                        "the lock was taken, but could not be renewed in time".to_owned(),
                    ));
                }
            }
        }
        Ok(Some(Lease::keep(self, sent)))
    }
    async fn renew_until_lost(&self, ends: &watch::Sender<Instant>, mut renewed: Instant) {
        loop {
            sleep_until(renewed + self.ttl.mul_f64(RENEWED_AFTER)).await;
            let (sent, end) = (Instant::now(), *ends.borrow());
            match timeout_at(end, self.renew()).await {
                Ok(Ok(true)) if Instant::now() < end => {
                    renewed = sent;
                    ends.send_replace(sent + self.ttl.mul_f64(LOST_AFTER));
                }
                Ok(Err(error)) if may_pass(&error) => sleep(RETRY_PAUSE).await,
                _ => return,
            }
        }
    }

    /// Returns whether the lease was still this one's.
    async fn renew(&self) -> Result<bool, Error> {
        let Self { name, token, ttl, .. } = self;
        let timeout_ms = Some(milliseconds(ttl.mul_f64(TRY_SHARE)).clamp(TRY_MS.0, TRY_MS.1));
        let volume = self.volume.clone().with(CommonParameters { timeout_ms, consistency: None });
        let renewed = match self.owner.clone() {
            None => volume.touch(name, *ttl, Condition::Version(*token)).await,
            Some(owner) => {
                let renewal = LockRequest {
                    owner,
                    ttl_ms: milliseconds(*ttl),
                    wait_ms: None,
                    token: Some(*token),
                };
                let request =
                    with_json(volume.head(Method::POST, &path("locks", name), &())?, &renewal)?;
                volume.send(&volume.target(name), Effect::Change, &request).await.map(|_| true)
            }
        };
        Ok(unless(&[LockHeld, PreconditionFailed], renewed)? == Some(true))
    }

    async fn release(self) -> Result<(), Error> {
        let Self { volume, name, owner, token, .. } = self;
        let released = match owner {
            None => {
                let options = WriteOptions {
                    condition: Condition::Version(token),
                    ..WriteOptions::default()
                };
                volume.delete(&name, options).await.map(drop)
            }
            Some(owner) => {
                let head = volume.head(
                    Method::DELETE,
                    &path("locks", &name),
                    &ReleaseRequest { owner, token: Some(token) },
                )?;
                volume
                    .send(&volume.target(&name), Effect::Change, &with_body(head, Bytes::new())?)
                    .await
                    .map(drop)
            }
        };
        unless(&[LockHeld, NoKey, PreconditionFailed], released).map(drop)
    }
}
