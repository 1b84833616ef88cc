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
    proposer: Proposer,
    command_bytes: usize,
}

enum Proposer {
    Alone(oneshot::Sender<Outcome>),
    /// A place in one of [`Batches::open`].
    InBatch {
        batch: u32,
        position: u32,
    },
}

struct Batch {
    outcomes: Vec<Outcome>,
    unanswered: usize,
    proposer: oneshot::Sender<Vec<Outcome>>,
}

#[derive(Default)]
struct Batches {
    open: Vec<Option<Batch>>,
    vacant: Vec<u32>,
}

impl Batches {
    fn insert(&mut self, batch: Batch) -> u32 {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.open.push(None);
            self.open.len() as u32 - 1
        });
        self.open[place as usize] = Some(batch);
        place
    }

    /// A proposer is free to stop waiting, so a failure to reach it is ignored.
    fn answer(&mut self, proposer: Proposer, outcome: Outcome) {
        let (place, position) = match proposer {
            Proposer::Alone(proposer) => return proposer.send(outcome).unwrap_or_default(),
            Proposer::InBatch { batch, position } => (batch, position),
        };
        let finished = self.open[place as usize].take_if(|batch| {
            batch.outcomes[position as usize] = outcome;
            batch.unanswered -= 1;
            batch.unanswered == 0
        });
        if let Some(batch) = finished {
            self.vacant.push(place);
            _ = batch.proposer.send(batch.outcomes);
        }
    }
}

#[derive(Default)]
pub(crate) struct Intake {
    queue: Mutex<VecDeque<Proposal>>,
    batches: Mutex<Batches>,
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
        self.enqueue([(partition, command, Proposer::Alone(proposer))]);
        outcome
    }

    pub(crate) fn push_batch(
        &self,
        commands: Vec<(u64, Bytes)>,
    ) -> oneshot::Receiver<Vec<Outcome>> {
        let (unanswered, (proposer, outcomes)) = (commands.len(), oneshot::channel());
        let batch = Batch { outcomes: vec![Ok(()); unanswered], unanswered, proposer };
        let batch = self.batches.lock().insert(batch);
        self.enqueue(commands.into_iter().zip(0..).map(|((partition, command), position)| {
            (partition as usize, command, Proposer::InBatch { batch, position })
        }));
        outcomes
    }

    fn enqueue(&self, proposals: impl IntoIterator<Item = (usize, Bytes, Proposer)>) {
        let mut queue = self.queue.lock();
        if queue.is_empty() {
            self.grown.notify_one();
        }
        queue.extend(proposals.into_iter().map(|(partition, command, proposer)| Proposal {
            partition,
            ticket: Ticket { proposer, command_bytes: command.len() },
            command,
        }));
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
                Some(answers) = answered.recv() => {
                    let mut batches = self.batches.lock();
                    for (ticket, outcome) in answers {
                        unanswered_bytes -= ticket.command_bytes;
                        batches.answer(ticket.proposer, outcome);
                    }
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
