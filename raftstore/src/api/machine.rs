//! The trait that a user implements, and the types in it.

use std::fmt;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use consensus::{Elapsed, Index, Losses, NodeId, Position, RequestId, Term, Timestamp};

use super::{BoxError, Error, Member};

/// Once it has this many bytes of replies, a batch may end early.
pub(crate) const BATCH_REPLY_BYTES: usize = 1 << 20;

/// The state of one replica, changed only by the commands of its partition's log.
///
/// Three methods are required. With just those the machine lives *in memory*: it is given to
/// [`create_partition`](crate::RaftServer::create_partition) in its first state, usually empty, and
/// the library rebuilds it from its last snapshot and the log.
///
/// A machine that keeps its own data *on disk* also implements
/// [`durable_index`](Self::durable_index), [`stage`](Self::stage), [`receipts`](Self::receipts),
/// [`flush`](Self::flush) and [`destroy`](Self::destroy).
///
/// Calls on one machine never overlap, and may block. An `Err` or a panic stops this replica and no
/// other, so report a command that you refuse in its reply.
pub trait StateMachine: Send + 'static {
    /// Applies a committed command, and returns the reply for whoever submitted it.
    ///
    /// The result must depend on nothing but the state and the command: no clock, no random number,
    /// no order of a hash map.
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError>;

    /// Returns a frozen view of the state. Commands go on being applied while it is written out.
    ///
    /// There is one view at a time, and it is dropped before the next call of `restore`, `flush` or
    /// `destroy`.
    fn snapshot(&mut self) -> Result<Snapshot, BoxError>;

    /// Replaces the whole state with what a [`snapshot`](Self::snapshot) wrote.
    ///
    /// It need not be atomic: after a crash it is done again. An on-disk machine also drops its
    /// receipts, and is then given the snapshot's index and receipts through [`stage`](Self::stage).
    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError>;

    /// Answers a query. An `Err` goes to the caller and does not stop the replica.
    fn query(&self, query: &[u8]) -> Result<Bytes, BoxError> {
        let _ = query;
        Err("this state machine answers no queries".into())
    }

    /// Applies consecutive commands, and pushes one reply for each. Batches differ from replica to
    /// replica, so the result must be that of applying the commands one by one.
    ///
    /// Once the replies add up to 1 MiB it may return early, and is given the rest in the next call.
    /// A machine whose replies can be large should, or they all stay in memory until the batch ends.
    fn apply_batch(
        &mut self,
        commands: &[Command],
        replies: &mut Vec<Bytes>,
    ) -> Result<(), BoxError> {
        let mut bytes = 0;
        for command in commands {
            let reply = self.apply(command)?;
            bytes += reply.len();
            replies.push(reply);
            if bytes >= BATCH_REPLY_BYTES {
                break;
            }
        }
        Ok(())
    }

    /// When the machine next needs to run with no command, by the [partition clock](Command::elapsed).
    /// Once the clock reaches that, the leader logs a tick. A machine that waits for nothing costs no
    /// timer. It is called after each batch, so it must be quick.
    fn next_wake(&self) -> Option<Duration> {
        None
    }

    /// Applies a tick: a committed entry that carries only the time. Expire here whatever is due.
    ///
    /// Every replica gets the same ticks at the same places in the log. One can come when nothing is
    /// due, since each new leader logs one, and so does a leader whose machine has waited a minute.
    /// The `tick` is a command with no data.
    fn on_tick(&mut self, tick: &Command) -> Result<(), BoxError> {
        let _ = tick;
        Ok(())
    }

    /// The partition's members have changed. It is also called when a founder or a stored replica
    /// opens, and a snapshot skips changes.
    fn on_member_change(&mut self, members: &[Member]) {
        let _ = members;
    }

    /// This replica has learned of a new leader, or has lost the last. Replicas learn at different
    /// times, so the replicated state must not depend on it.
    fn on_leader_change(&mut self, leader: Option<NodeId>, term: Term) {
        let _ = (leader, term);
    }

    /// The replica has failed. This is the machine's last call.
    fn on_fatal(&mut self, error: &Error) {
        let _ = error;
    }

    /// On disk: the last [staged](Self::stage) index that would survive a power cut, or `Index(0)`.
    /// After a restart the machine gets exactly the commands above it. `None` means in memory.
    fn durable_index(&self) -> Option<Index> {
        None
    }

    /// On disk: the state now stands at `index`. The machine must store its data, this index and
    /// these changes to its receipts *in one atomic write*, now or together with later stages, and
    /// must store no state that lies between two stages.
    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        let _ = (index, receipts);
        Err(missing("stage"))
    }

    /// On disk: the bytes of every receipt that is stored, in any order. It is called once, at open.
    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        Err(missing("receipts"))
    }

    /// On disk: makes all that is staged durable, so that the log behind it can be dropped.
    fn flush(&mut self) -> Result<(), BoxError> {
        Err(missing("flush"))
    }

    /// On disk: durably drops all data, receipts and the index, leaving the machine as new.
    fn destroy(&mut self) -> Result<(), BoxError> {
        Err(missing("destroy"))
    }
}

/// Has the machine apply the commands, or the first of them, and gives the bytes of its replies.
pub(crate) fn apply_some(
    machine: &mut dyn StateMachine,
    commands: &[Command],
    replies: &mut Vec<Bytes>,
) -> Result<usize, BoxError> {
    machine.apply_batch(commands, replies)?;
    let bytes = replies.iter().map(Bytes::len).sum();
    let (given, due) = (replies.len(), commands.len());
    if given > due || given < due && bytes < BATCH_REPLY_BYTES {
        return Err(format!("`apply_batch` gave {given} replies to {due} commands").into());
    }
    Ok(bytes)
}

fn missing(method: &str) -> BoxError {
    format!("a state machine with a `durable_index` must implement `{method}`").into()
}

/// A committed command.
#[derive(Clone)]
pub struct Command {
    index: Index,
    time: WallTime,
    elapsed: Elapsed,
    recoveries: u8,
    /// The data is at `span` of this.
    buffer: Bytes,
    span: Range<usize>,
}

/// What the log says about a command, besides its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Logged {
    pub(crate) position: Position,
    pub(crate) clock: Elapsed,
    pub(crate) time: Timestamp,
}

/// Few machines ask for the time, so a logged one is converted only then.
#[derive(Clone, Copy, Debug)]
enum WallTime {
    Logged(Timestamp),
    Given(SystemTime),
}

impl Command {
    /// A command such as the library would give a machine, for testing one by itself.
    pub fn new(index: Index, time: SystemTime, data: Bytes) -> Self {
        Self {
            index,
            time: WallTime::Given(time),
            elapsed: Elapsed::UNTIMED,
            recoveries: 0,
            span: 0..data.len(),
            buffer: data,
        }
    }

    /// Sets the [partition clock](Self::elapsed) of a command that is made for a test.
    #[must_use]
    pub fn with_elapsed(self, elapsed: Duration) -> Self {
        Self { elapsed: Elapsed(elapsed.as_millis() as u64), ..self }
    }

    pub(crate) fn logged(
        Logged { position, clock, time }: Logged,
        buffer: Bytes,
        span: Range<usize>,
    ) -> Self {
        let (time, recoveries) = (WallTime::Logged(time), Losses::recoveries_by(position.term));
        Self { index: position.index, time, elapsed: clock, recoveries, buffer, span }
    }

    /// Makes this another command. If that lies in the same buffer, no reference count is touched.
    #[inline]
    pub(crate) fn refill(
        &mut self,
        Logged { position, clock, time }: Logged,
        buffer: &Bytes,
        span: Range<usize>,
    ) {
        if !std::ptr::eq::<[u8]>(&*self.buffer, &**buffer) {
            self.buffer = buffer.clone();
        }
        (self.index, self.time, self.elapsed, self.span) =
            (position.index, WallTime::Logged(time), clock, span);
        self.recoveries = Losses::recoveries_by(position.term);
    }

    /// Its place in the log. Indexes grow, with gaps where the log holds something else.
    pub fn index(&self) -> Index {
        self.index
    }

    /// The leader's wall clock when it took the command, to the millisecond. It is the same on every
    /// replica, but it can jump either way. Show it to people, and expire nothing by it.
    pub fn time(&self) -> SystemTime {
        match self.time {
            WallTime::Logged(time) => SystemTime::UNIX_EPOCH + Duration::from_millis(time.0),
            WallTime::Given(time) => time,
        }
    }

    /// The partition clock when the leader took the command, rounded down to the millisecond.
    ///
    /// It is the same on every replica. It never runs backward, and never faster than real time,
    /// whatever the wall clocks do. It may stand still during an outage. So a lease that ends once
    /// this is above its start plus its length lasts at least that long.
    ///
    /// It is zero only in commands that release 0.1 logged.
    pub fn elapsed(&self) -> Duration {
        Duration::from_millis(self.elapsed.0)
    }

    /// Zero until the partition is [recovered](crate::StoppedNode::recover), and higher after each
    /// time. A recovery can take back commands that were acknowledged, so put this in the high bits
    /// of any number that must never be given out twice. It is the same on every replica.
    pub fn recoveries(&self) -> u8 {
        self.recoveries
    }

    /// The bytes that were submitted. They are a slice of a larger buffer, so copy what you keep.
    pub fn data(&self) -> &[u8] {
        &self.buffer[self.span.clone()]
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Command")
            .field("index", &self.index)
            .field("time", &self.time())
            .field("elapsed", &self.elapsed())
            .field("data", &self.buffer.slice(self.span.clone()))
            .finish_non_exhaustive()
    }
}

type WriteOut = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send>;

/// A frozen view of a state machine: bytes (`vec.into()`), or a [`stream`](Self::stream) of them.
pub struct Snapshot {
    write_out: WriteOut,
    /// Known for bytes that are ready, which can be written without blocking.
    pub(crate) length: Option<usize>,
}

impl Snapshot {
    /// A view that `write` writes out on another thread, however large it is.
    pub fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Self {
        Self { write_out: Box::new(write), length: None }
    }

    /// Writes the view out, as the library does.
    pub fn write_to(self, out: &mut dyn Write) -> io::Result<()> {
        (self.write_out)(out)
    }
}

impl From<Bytes> for Snapshot {
    fn from(bytes: Bytes) -> Self {
        Self { length: Some(bytes.len()), write_out: Box::new(move |out| out.write_all(&bytes)) }
    }
}

impl From<Vec<u8>> for Snapshot {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Snapshot").field("length", &self.length).finish_non_exhaustive()
    }
}

/// A change to the receipts that an on-disk machine stores for the library, which uses them to
/// apply each request id once. Make the changes in the order given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReceiptChange {
    /// Store these opaque bytes under this id.
    Put(RequestId, Bytes),
    /// Drop what is stored under this id.
    Delete(RequestId),
}
