//! The client's end of a session: it numbers commands, and keeps each until it is answered.
//!
//! While nothing fails, a command goes straight to its worker, and its answer straight to its caller. After
//! a failure, new commands only queue. Once every attempt that is under way has ended, the session's task
//! sends all the unanswered commands again, in order. The replicas skip those that they have applied. That
//! task also renews a session that is idle, and closes it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use consensus::host::{Operation, Source};
use consensus::{Index, PartitionId, Proposal, Sequence, SessionId};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Node;
use super::budget::Account;
use super::calls::Attempts;
use super::input::Input;
use super::request::{Caller, Request, Responder};
use crate::api::{Error, Pending, Promise, SessionEnd};
use crate::format::directive::Directive;

/// How many times an idle session is renewed within its timeout.
const RENEWALS: u32 = 4;

/// A command that has a sequence number.
struct Numbered {
    command: Bytes,
    /// Whoever waits for the command, or `None` once they have been answered.
    responder: Option<Responder>,
    /// Whether some attempt at the command has had an unknown outcome.
    is_in_doubt: bool,
}

/// The commands from the first unanswered one on, and how their sending is going.
#[derive(Default)]
struct Window {
    commands: VecDeque<Numbered>,
    /// The command before the first in `commands`.
    answered: Sequence,
    /// How many attempts are under way.
    in_flight: usize,
    /// Why an attempt has failed. While this is set, nothing is sent.
    failure: Option<Error>,
    /// Why the session takes no more commands.
    refusal: Option<Error>,
    /// Who waits for the session to close.
    closer: Option<Promise<()>>,
    is_over: bool,
}

impl Window {
    /// Whether the session's task has something to send.
    fn needs_task(&self) -> bool {
        self.in_flight == 0 && (self.failure.is_some() || self.refusal.is_some())
    }
}

/// An open session, shared by its handle, its task and its attempts.
pub(crate) struct Client {
    node: Arc<Node>,
    partition: PartitionId,
    pub(crate) id: SessionId,
    account: Arc<Account>,
    window: Mutex<Window>,
    wake: Notify,
}

impl Client {
    /// Opens a session. If the entry is logged twice, the spare session ends by silence.
    pub(crate) async fn open(node: Arc<Node>, partition: PartitionId) -> Result<Arc<Self>, Error> {
        let timeout_ms = node.config.session_timeout.as_millis() as u64;
        let (index, _) = node.direct(partition, Directive::Open { timeout_ms }).await?;
        let client = Arc::new(Self {
            account: node.mailbox(partition).budget.remote_account(partition),
            node,
            partition,
            id: SessionId(index.0),
            window: Mutex::default(),
            wake: Notify::new(),
        });
        let ending = Ending(Arc::clone(&client), Err(Error::ShutDown));
        tokio::spawn(async move {
            let mut ending = ending;
            ending.1 = ending.0.run().await;
        });
        Ok(client)
    }

    fn enqueue<T>(self: Arc<Self>, command: Bytes, caller: fn(Promise<T>) -> Caller) -> Pending<T> {
        let (promise, pending) = Pending::new();
        let mut window = self.window.lock();
        if let Some(refusal) = &window.refusal {
            return Pending::failed(refusal.clone());
        }
        let has_room = window.commands.len() < Directive::MAX_UNANSWERED;
        let charge = self.account.charge(command.len());
        let charge = match charge.and_then(|it| has_room.then_some(it).ok_or(Error::Overloaded)) {
            Ok(charge) => charge,
            Err(error) => {
                // A later command would leave a hole where this one belongs.
                window.refusal =
                    Some(Error::SessionEnded(format!("a command was refused: {error}")));
                self.wake.notify_one();
                return Pending::failed(error);
            }
        };
        let responder = Some(Responder::new(caller(promise), charge));
        window.commands.push_back(Numbered { command, responder, is_in_doubt: false });
        if window.failure.is_none() {
            let last = window.commands.len() - 1;
            self.send(window, last);
        }
        pending
    }

    /// Sends the unanswered commands from position `from` on. The lock is held meanwhile, which keeps
    /// them in order.
    fn send(self: &Arc<Self>, mut window: MutexGuard<'_, Window>, from: usize) {
        let Window { commands, answered, in_flight, .. } = &mut *window;
        let (worker, mut unsent) = (&self.node.mailbox(self.partition).sender, Vec::new());
        for (numbered, offset) in commands.range(from..).zip(from as u64 + 1..) {
            let (sequence, answered) = (Sequence(answered.0 + offset), *answered);
            if numbered.responder.is_none() {
                continue;
            }
            let label = Some(Directive::Command { session: self.id, sequence, answered }.encode());
            let caller =
                Caller::InSession(SessionCaller { client: Some(Arc::clone(self)), sequence });
            *in_flight += 1;
            let request = Request {
                partition: self.partition,
                operation: Operation::Submit(Proposal { label, data: numbered.command.clone() }),
                source: Source::Anywhere,
                timeout: self.node.config.request_timeout.min(self.node.config.session_timeout),
                responder: Responder { caller, charge: None },
            };
            unsent.extend(worker.send(Input::Request(request)).err());
        }
        // A request that is dropped reports its failure, which takes the lock.
        drop(window);
        drop(unsent);
    }

    /// Takes the result of one attempt at a command.
    fn on_result(&self, sequence: Sequence, index: Index, result: Result<Bytes, Error>) {
        let mut window = self.window.lock();
        window.in_flight -= 1;
        let position = sequence.0.checked_sub(window.answered.0 + 1);
        let Some(numbered) = position.and_then(|at| window.commands.get_mut(at as usize)) else {
            return;
        };
        let mut answer = None;
        match result {
            Ok(_) | Err(Error::ReplyLost) => answer = numbered.responder.take().zip(Some(result)),
            Err(error) => {
                numbered.is_in_doubt |= error.is_outcome_unknown();
                window.failure.get_or_insert(error);
            }
        }
        while window.commands.pop_front_if(|first| first.responder.is_none()).is_some() {
            window.answered.0 += 1;
        }
        if window.needs_task() {
            self.wake.notify_one();
        }
        drop(window);
        answer.into_iter().for_each(|(responder, result)| responder.respond_at(index, result));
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
                let window = self.window.lock();
                let is_closing = window.refusal.is_some();
                (window.answered, window.in_flight == 0, window.failure.clone(), is_closing)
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
                    let mut window = self.window.lock();
                    window.failure = None;
                    self.send(window, 0);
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
        let mut window = client.window.lock();
        window.is_over = true;
        window.refusal.get_or_insert_with(|| ended.clone());
        let (commands, closer) = (std::mem::take(&mut window.commands), window.closer.take());
        // A command's own attempt may have failed for certain after an earlier one was applied. So it is
        // known not to be applied only if none of its attempts was in doubt, and none is under way.
        let is_quiet = window.in_flight == 0;
        drop(window);
        for Numbered { responder, is_in_doubt, .. } in commands {
            let error =
                if is_in_doubt || !is_quiet { Error::OutcomeUnknown } else { ended.clone() };
            responder.into_iter().for_each(|responder| responder.respond(Err(error.clone())));
        }
        closer.into_iter().for_each(|promise| promise.settle(result.clone()));
    }
}

impl SessionEnd for Client {
    fn submit(self: Arc<Self>, command: Bytes) -> Pending<Bytes> {
        self.enqueue(command, Caller::WantsBytes)
    }

    fn submit_indexed(self: Arc<Self>, command: Bytes) -> Pending<(Index, Bytes)> {
        self.enqueue(command, Caller::WantsIndexed)
    }

    fn close(&self, promise: Option<Promise<()>>) {
        let mut window = self.window.lock();
        let closed = || Error::SessionEnded("it was closed".to_owned());
        let refusal = window.refusal.get_or_insert_with(closed).clone();
        match promise {
            Some(promise) if window.is_over => promise.settle(Err(refusal)),
            Some(promise) => window.closer = Some(promise),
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
    /// The answer takes the client, so that the drop gives no second answer.
    client: Option<Arc<Client>>,
    sequence: Sequence,
}

impl SessionCaller {
    pub(super) fn answer(mut self, index: Index, result: Result<Bytes, Error>) {
        let client = self.client.take().expect("only an answer takes the client");
        client.on_result(self.sequence, index, result);
    }
}

impl Drop for SessionCaller {
    fn drop(&mut self) {
        if let Some(client) = self.client.take() {
            client.on_result(self.sequence, Index(0), Err(Error::OutcomeUnknown));
        }
    }
}
