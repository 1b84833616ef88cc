//! The calls that the library makes for itself, or repeats for a user. They run on the node's runtime, so
//! that they go on whether or not anyone awaits them, and whatever executor the user has.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use consensus::host::{Operation, Source};
use consensus::{Index, PartitionId, Proposal};
use tokio::time::{Instant, sleep};

use super::Node;
use super::input::Input;
use super::request::{Caller, Request, Responder};
use crate::api::{Error, Pending, Promise};
use crate::format::directive::Directive;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// Spaces the attempts at one call, and says when to give up.
pub(crate) struct Attempts {
    pause: Duration,
    began: Instant,
    patience: Duration,
}

impl Attempts {
    pub(crate) fn within(patience: Duration) -> Self {
        Self { pause: FIRST_PAUSE, began: Instant::now(), patience }
    }

    /// Waits before another attempt, or returns false if the time is up. The wait is random, so that
    /// callers who have got in each other's way do not meet again.
    pub(crate) async fn pause(&mut self) -> bool {
        let has_time = self.began.elapsed() < self.patience;
        if has_time {
            sleep(self.pause.mul_f64(0.5 + fastrand::f64())).await;
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        }
        has_time
    }
}

impl Node {
    /// Runs `work` in the background, unless the node has stopped.
    pub(crate) fn spawn_call<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Pending<T> {
        Pending::begin(|promise| {
            self.check_running()?;
            self.runtime.spawn(async move { promise.settle(work.await) });
            Ok(())
        })
    }

    /// Repeats a call that is safe to repeat, for up to the request timeout. If any attempt may have been
    /// applied, the error says so.
    pub(crate) async fn retry<T>(&self, call: impl Fn() -> Pending<T>) -> Result<T, Error> {
        let (mut attempts, mut is_in_doubt) =
            (Attempts::within(self.config.request_timeout), false);
        loop {
            let error = match call().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            is_in_doubt |= error.is_outcome_unknown();
            if !(error.invites_retry() && attempts.pause().await) {
                return Err(if is_in_doubt { Error::OutcomeUnknown } else { error });
            }
        }
    }

    /// Sends a request to the partition's leader, wherever that is.
    pub(crate) fn request<T>(
        &self,
        partition: PartitionId,
        operation: Operation,
        timeout: Duration,
        caller: fn(Promise<T>) -> Caller,
    ) -> Pending<T> {
        Pending::begin(|promise| {
            self.check_running()?;
            let mailbox = self.mailbox(partition);
            let charge = mailbox.budget.remote_account(partition).charge(operation.bytes())?;
            let (source, responder) = (Source::Anywhere, Responder::new(caller(promise), charge));
            mailbox.send(Input::Request(Request {
                partition,
                operation,
                source,
                timeout,
                responder,
            }));
            Ok(())
        })
    }

    /// Logs a directive, with retries. Returns the index and the reply of the entry that was answered.
    pub(crate) async fn direct(
        self: &Arc<Self>,
        partition: PartitionId,
        directive: Directive,
    ) -> Result<(Index, Bytes), Error> {
        let proposal = Proposal { label: Some(directive.encode()), data: Bytes::new() };
        let (operation, timeout) = (Operation::Submit(proposal), self.config.request_timeout);
        self.retry(|| self.request(partition, operation.clone(), timeout, Caller::WantsIndexed))
            .await
    }
}
