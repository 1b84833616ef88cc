//! The client's end of a session: it numbers commands, and keeps each until it is answered.
//!
//! While nothing fails, a command goes straight to its worker, and its answer straight to its caller. After
//! a failure, new commands only queue. Once every attempt that is under way has ended, the session's task
//! sends all the unanswered commands again, in order. The replicas skip those that they have applied. That
//! task also renews a session that is idle, and closes it.
//!
//! The commands are kept in the [`Outbox`], whose lock is held while they are sent, which keeps them in
//! order. An answer needs only the [`Progress`], whose lock is held briefly, and is taken second.

mod outbox;
mod progress;

use std::fmt;
use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use consensus::host::{Operation, Source};
use consensus::{Index, PartitionId, Proposal, Sequence, SessionId};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use self::outbox::Outbox;
use self::progress::{Progress, Waiter};
use super::Node;
use super::calls::Attempts;
use super::input::Input;
use super::request::{Caller, Request, Responder};
use crate::api::{Error, Pending, Promise, SessionEnd};
use crate::format::directive::Directive;

/// How many times an idle session is renewed within its timeout.
const RENEWALS: u32 = 4;

/// An open session, shared by its handle, its task and its attempts.
// The order puts `progress` in the cache line of the reference count, which every attempt changes too.
#[repr(C)]
pub(crate) struct Client {
    progress: Mutex<Progress>,
    wake: Notify,
    node: Arc<Node>,
    partition: PartitionId,
    pub(crate) id: SessionId,
    outbox: Mutex<Outbox>,
}

impl Client {
    /// Opens a session. If the entry is logged twice, the spare session ends by silence.
    pub(crate) async fn open(node: Arc<Node>, partition: PartitionId) -> Result<Arc<Self>, Error> {
        let timeout_ms = node.config.session_timeout.as_millis() as u64;
        let (index, _) = node.direct(partition, Directive::Open { timeout_ms }).await?;
        let account = node.mailbox(partition).budget.remote_account(partition);
        let client = Arc::new(Self {
            node,
            partition,
            id: SessionId(index.0),
            progress: Mutex::new(Progress::new(account.open_charge())),
            outbox: Mutex::default(),
            wake: Notify::new(),
        });
        let ending = Ending(Arc::clone(&client), Err(Error::ShutDown));
        tokio::spawn(async move {
            let mut ending = ending;
            ending.1 = ending.0.run().await;
        });
        Ok(client)
    }

    fn enqueue<T>(
        self: &Arc<Self>,
        command: Bytes,
        waiter: fn(Promise<T>) -> Waiter,
    ) -> Pending<T> {
        let (promise, pending) = Pending::new();
        let (waiter, mut outbox) = (waiter(promise), self.outbox.lock());
        let sequence = outbox.next();
        let mut progress = self.progress.lock();
        if let Some(refusal) = &progress.setbacks.refusal {
            return Pending::failed(refusal.clone());
        }
        let answered = progress.answered;
        let has_room = sequence.0 - answered.0 <= Directive::MAX_UNANSWERED as u64;
        let charged = if has_room { progress.admit(command.len()) } else { Err(Error::Overloaded) };
        if let Err(error) = charged {
            // A later command would leave a hole where this one belongs.
            progress.setbacks.refusal =
                Some(Error::SessionEnded(format!("a command was refused: {error}")));
            self.wake.notify_one();
            return Pending::failed(error);
        }
        if progress.setbacks.failure.is_some() {
            progress.setbacks.held.insert(sequence, waiter);
            outbox.push(command);
            return pending;
        }
        progress.in_flight += 1;
        drop(progress);
        let caller = SessionCaller::new(self, sequence, &command, waiter);

        outbox.trim(answered);
        outbox.push(command.clone());
        self.send(caller, answered, command);
        pending
    }

    /// Sends the commands that are held, in order.
    fn resend(self: &Arc<Self>) {
        let outbox = self.outbox.lock();
        let mut progress = self.progress.lock();
        let (answered, held) = (progress.answered, take(&mut progress.setbacks.held));
        progress.setbacks.failure = None;
        progress.setbacks.doubted.retain(|sequence| held.contains_key(sequence));
        progress.in_flight += held.len() as u32;
        drop(progress);

        for (sequence, waiter) in held {
            let command = outbox.get(sequence);
            let caller = SessionCaller::new(self, sequence, command, waiter);
            self.send(caller, answered, command.clone());
        }
    }

    /// Starts an attempt at a command. If the worker has stopped, the attempt is dropped, which reports its
    /// failure.
    fn send(&self, caller: SessionCaller, answered: Sequence, data: Bytes) {
        let (session, sequence) = (self.id, caller.sequence);
        let label = Some(Directive::Command { session, sequence, answered }.encode());
        let request = Request {
            partition: self.partition,
            operation: Operation::Submit(Proposal { label, data }),
            source: Source::Anywhere,
            timeout: self.node.config.request_timeout.min(self.node.config.session_timeout),
            responder: Responder { caller: Caller::InSession(caller), charge: None },
        };
        self.node.mailbox(self.partition).send(Input::Request(request));
    }

    /// Notes that a command has been applied, and that its caller is being told.
    fn on_answer(&self, sequence: Sequence, bytes: usize) {
        let mut progress = self.progress.lock();
        if progress.note_answer(sequence, bytes) {
            self.wake.notify_one();
        }
        self.end_attempt(&mut progress);
    }

    /// Holds a command whose attempt has failed, until it can be sent again.
    #[cold]
    fn on_failure(&self, sequence: Sequence, waiter: Waiter, error: Error) {
        let mut progress = self.progress.lock();
        let setbacks = &mut progress.setbacks;
        if setbacks.is_over {
            drop(progress);
            return waiter.settle(Index(0), Err(Error::OutcomeUnknown));
        }
        setbacks.held.insert(sequence, waiter);
        setbacks.doubted.extend(error.is_outcome_unknown().then_some(sequence));
        setbacks.failure.get_or_insert(error);
        self.end_attempt(&mut progress);
    }

    fn end_attempt(&self, progress: &mut Progress) {
        if progress.end_attempt() {
            self.wake.notify_one();
        }
    }

    /// Resends, renews and closes. Returns once the session has ended.
    async fn run(self: &Arc<Self>) -> Result<(), Error> {
        let (session, patience) = (self.id, self.node.config.session_timeout);
        // The attempts since the last answer, if they have all failed.
        let mut attempts = None;
        let mut seen = Sequence(0);
        loop {
            let is_due = timeout(patience / RENEWALS, self.wake.notified()).await.is_err();
            let (answered, is_quiet, failure, is_closing) = {
                let (mut outbox, progress) = (self.outbox.lock(), self.progress.lock());
                outbox.trim(progress.answered);
                let Progress { answered, in_flight, setbacks, .. } = &*progress;
                (*answered, *in_flight == 0, setbacks.failure.clone(), setbacks.refusal.is_some())
            };
            let has_progressed = std::mem::replace(&mut seen, answered) != answered;
            attempts.take_if(|_| has_progressed);
            match failure {
                _ if !is_quiet => {}
                Some(failure) => {
                    let attempts = attempts.get_or_insert_with(|| Attempts::within(patience));
                    self.node.check_running()?;
                    // While the partition's nodes are down, the others all say that they lack it.
                    let may_pass =
                        failure.invites_retry() || matches!(failure, Error::UnknownPartition(_));
                    if !(may_pass && attempts.pause().await) {
                        return Err(failure);
                    }
                    self.resend();
                }
                None if is_closing => {
                    let close = Directive::Close { session };
                    return self.node.direct(self.partition, close).await.map(drop);
                }
                None if is_due && !has_progressed => self.renew(answered),
                None => {}
            }
        }
    }

    /// Renews the session in the background. If it has ended, its next command finds that out.
    fn renew(&self, answered: Sequence) {
        let (node, partition) = (Arc::clone(&self.node), self.partition);
        let renew = Directive::Renew { session: self.id, answered };
        tokio::spawn(async move { node.direct(partition, renew).await });
    }
}

/// Answers all who still wait, when a session's task ends with this result or is dropped.
struct Ending(Arc<Client>, Result<(), Error>);

impl Drop for Ending {
    fn drop(&mut self) {
        let Self(client, result) = self;
        let ended = match result.clone() {
            Ok(()) => Error::SessionEnded("it was closed".to_owned()),
            Err(ended @ Error::SessionEnded(_)) => ended,
            Err(cause) => Error::SessionEnded(cause.to_string()),
        };
        let mut progress = client.progress.lock();
        let is_quiet = progress.in_flight == 0;
        progress.end();
        let setbacks = &mut progress.setbacks;
        setbacks.refusal.get_or_insert_with(|| ended.clone());
        let (held, doubted) = (take(&mut setbacks.held), take(&mut setbacks.doubted));
        let closer = setbacks.closer.take();
        drop(progress);
        *client.outbox.lock() = Outbox::default();
        for (sequence, waiter) in held {
            // A command's own attempt may have failed for certain after an earlier one was applied. So it is
            // known not to be applied only if none of its attempts was in doubt, and none is under way.
            let is_in_doubt = doubted.contains(&sequence) || !is_quiet;
            let error = if is_in_doubt { Error::OutcomeUnknown } else { ended.clone() };
            waiter.settle(Index(0), Err(error));
        }
        closer.into_iter().for_each(|promise| promise.settle(result.clone()));
    }
}

impl SessionEnd for Arc<Client> {
    fn submit(&self, command: Bytes) -> Pending<Bytes> {
        self.enqueue(command, Waiter::Bytes)
    }

    fn submit_indexed(&self, command: Bytes) -> Pending<(Index, Bytes)> {
        self.enqueue(command, Waiter::Indexed)
    }

    fn close(&self, promise: Option<Promise<()>>) {
        let setbacks = &mut self.progress.lock().setbacks;
        let closed = || Error::SessionEnded("it was closed".to_owned());
        let refusal = setbacks.refusal.get_or_insert_with(closed).clone();
        match promise {
            Some(promise) if setbacks.is_over => promise.settle(Err(refusal)),
            Some(promise) => setbacks.closer = Some(promise),
            None => {}
        }
        self.wake.notify_one();
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "session {} of partition {}", self.id, self.partition)
    }
}

/// One attempt at a session's command. If it is dropped unanswered, its outcome is unknown.
#[derive(Debug)]
pub(crate) struct SessionCaller {
    sequence: Sequence,
    bytes: usize,
    /// The answer takes these, so that the drop gives no second answer.
    unanswered: Option<(Arc<Client>, Waiter)>,
}

impl SessionCaller {
    fn new(client: &Arc<Client>, sequence: Sequence, command: &Bytes, waiter: Waiter) -> Self {
        Self { sequence, bytes: command.len(), unanswered: Some((Arc::clone(client), waiter)) }
    }

    pub(super) fn answer(mut self, index: Index, result: Result<Bytes, Error>) {
        let (client, waiter) = self.unanswered.take().expect("an attempt is answered once");
        match result {
            Ok(_) | Err(Error::ReplyLost) => {
                client.on_answer(self.sequence, self.bytes);
                drop(client);
                waiter.settle(index, result);
            }
            Err(error) => client.on_failure(self.sequence, waiter, error),
        }
    }
}

impl Drop for SessionCaller {
    fn drop(&mut self) {
        if let Some((client, waiter)) = self.unanswered.take() {
            client.on_failure(self.sequence, waiter, Error::OutcomeUnknown);
        }
    }
}
