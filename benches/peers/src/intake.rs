//! Proposals and their answers, which cross between threads only in batches.
//!
//! The task here shares the load generator's thread, so it runs only when that has nothing more to
//! propose, and proposals gather without a timer.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use bench_harness::Refusal;
use bytes::Bytes;
use futures_channel::oneshot;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::store::Event;

/// Commands wait here while this much is unanswered, which keeps a batch near the 8 MiB of buffer
/// that a `LogBatch` will reuse.
const WINDOW_BYTES: usize = 4 << 20;

pub(crate) type Outcome = Result<(), Refusal>;
pub(crate) type Answers = Vec<(Ticket, Outcome)>;

pub(crate) struct Proposal {
    pub(crate) partition: usize,
    pub(crate) command: Bytes,
    pub(crate) ticket: Ticket,
}

/// Comes back in [`Answers`], exactly once.
pub(crate) struct Ticket {
    proposer: oneshot::Sender<Outcome>,
    command_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Intake {
    queue: Mutex<VecDeque<Proposal>>,
    grown: Notify,
}

impl Intake {
    pub(crate) fn start(events: mpsc::Sender<Event>) -> (Arc<Self>, UnboundedSender<Answers>) {
        let intake = Arc::new(Self::default());
        let (answers, answered) = unbounded_channel();
        tokio::spawn(Arc::clone(&intake).run(events, answered));
        (intake, answers)
    }

    pub(crate) fn push(&self, partition: usize, command: Bytes) -> oneshot::Receiver<Outcome> {
        let (proposer, outcome) = oneshot::channel();
        let mut queue = self.queue.lock();
        if queue.is_empty() {
            self.grown.notify_one();
        }
        queue.push_back(Proposal {
            partition,
            ticket: Ticket { proposer, command_bytes: command.len() },
            command,
        });
        outcome
    }

    async fn run(
        self: Arc<Self>,
        events: mpsc::Sender<Event>,
        mut answered: UnboundedReceiver<Answers>,
    ) {
        let mut unanswered_bytes = 0;
        loop {
            tokio::select! {
                () = self.grown.notified() => {}
                Some(answers) = answered.recv() => for (ticket, outcome) in answers {
                    unanswered_bytes -= ticket.command_bytes;
                    // Its proposer is free to stop waiting.
                    let _ = ticket.proposer.send(outcome);
                }
            }
            let mut queue = self.queue.lock();
            let mut admitted = 0;
            while admitted < queue.len() && unanswered_bytes < WINDOW_BYTES {
                unanswered_bytes += queue[admitted].command.len();
                admitted += 1;
            }
            if admitted > 0 {
                let proposals = Event::Proposals(queue.drain(..admitted).collect());
                (events.send(proposals)).expect("the store runs as long as the process");
            }
        }
    }
}
