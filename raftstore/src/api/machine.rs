//! The [`StateMachine`] trait that a user implements, and the types in its methods.

use std::any::Any;
use std::fmt;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use consensus::{Elapsed, Index, Losses, NodeId, Position, RequestId, SessionId, Term, Timestamp};

use super::{BoxError, Error, Member};

/// [`StateMachine::apply_batch`] may return early once its replies add up to this many bytes.
pub(crate) const BATCH_REPLY_BYTES: usize = 1 << 20;

/// The state of one replica, changed only by the commands of its partition's log.
///
/// Three methods are required: [`apply`](Self::apply), [`snapshot`](Self::snapshot) and
/// [`restore`](Self::restore). A machine with just those lives *in memory*. At each start, the
/// [factory](crate::RaftServer::host) makes it in its first state, which is usually
/// empty. The library then rebuilds it from its last snapshot and the log.
///
/// A machine that keeps its own data *on disk* also implements [`durable_index`](Self::durable_index),
/// [`stage`](Self::stage), [`receipts`](Self::receipts), [`flush`](Self::flush) and
/// [`destroy`](Self::destroy). Beside its data it stores *receipts*, the library's opaque records of
/// the [request ids](crate::RequestOptions::request_id) and the [sessions](crate::Session) that it has seen.
///
/// Calls on one machine never overlap, and may block. An `Err` or a panic stops this replica, and
/// leaves the node's other replicas running. So to refuse a command, say so in its reply.
pub trait StateMachine: Any + Send {
    /// Applies a committed command, and returns the reply for whoever submitted it.
    ///
    /// Every replica must reach the same state and give the same reply. So the result must depend only
    /// on the state and the command, and not on a clock, a random number or the order of a hash map.
    /// For the time, use [`Command::elapsed`].
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError>;

    /// Returns a frozen view of the state. The library goes on applying commands while it writes the
    /// view out, and those commands must not change what the view writes.
    ///
    /// A machine has at most one view at a time. The library drops it before the next call of
    /// `restore`, `flush` or `destroy`.
    fn snapshot(&mut self) -> Result<Snapshot, BoxError>;

    /// Replaces the whole state with what a [`snapshot`](Self::snapshot) wrote.
    ///
    /// A restore need not be atomic, because the library repeats it after a crash. An on-disk machine
    /// must also drop its receipts. It is then given the snapshot's index and receipts through
    /// [`stage`](Self::stage).
    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError>;

    /// Answers a query from the current state. An `Err` goes to the caller as [`Error::QueryFailed`],
    /// and does not stop the replica. By default every query fails.
    fn query(&self, query: &[u8]) -> Result<Bytes, BoxError> {
        let _ = query;
        Err("this state machine answers no queries".into())
    }

    /// Applies consecutive commands, and pushes one reply for each. Batches differ from replica to
    /// replica, so the result must be the same as from applying the commands one by one, which is what
    /// the default does.
    ///
    /// The method may return early once its replies add up to 1 MiB, and is then given the remaining
    /// commands in the next call. A machine whose replies can be large should do so, or they all stay
    /// in memory until the batch ends.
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

    /// Whether the machine recognises repeated commands by itself, by their
    /// [`request_id`](Command::request_id). The library then stores no receipts for it, so their
    /// limit does not apply. Receipts that it stored earlier still answer repeats until they expire.
    ///
    /// The answer must be the same on every replica, and for every run over the same log.
    fn keeps_replies(&self) -> bool {
        false
    }

    /// Returns when the machine next needs to run without a command, such as to expire a lease. The
    /// time is a reading of the [partition clock](Command::elapsed).
    ///
    /// Once the clock reaches that time, the leader logs a tick, and every replica runs
    /// [`on_tick`](Self::on_tick). A machine that returns `None` costs no timer. The leader calls this
    /// method whenever it has applied entries, so it must be quick.
    fn next_wake(&self) -> Option<Duration> {
        None
    }

    /// Applies a tick, which is a committed entry that carries only the time. Expire here whatever is
    /// due. The `tick` argument is a command with no data.
    ///
    /// Every replica gets the same ticks at the same places in the log. A tick can come when nothing is
    /// due: each new leader logs one, and so does a leader whose machine has waited a minute.
    fn on_tick(&mut self, tick: &Command) -> Result<(), BoxError> {
        let _ = tick;
        Ok(())
    }

    /// Tells the machine that a [session](crate::Session) has been closed, or has been silent for too
    /// long. Every replica is told at the same place in the log, so the state may change here, for example
    /// to free what the session held. The `entry` argument is a command with no data.
    ///
    /// The machine is also told of sessions that never sent a command.
    fn on_session_end(&mut self, session: SessionId, entry: &Command) -> Result<(), BoxError> {
        let _ = (session, entry);
        Ok(())
    }

    /// Returns a frozen view that writes the same bytes on all replicas whose states are equal. The library
    /// hashes those bytes on another thread, to [verify](crate::Partition::verify) the replicas.
    ///
    /// If equal states give equal snapshots, return `self.snapshot().map(Some)`. The view may also be a
    /// hash that the machine keeps. It may live beside other views, and the library drops it before the
    /// next call of `restore` or `destroy`. By default a machine has no digest.
    fn digest(&mut self) -> Result<Option<Snapshot>, BoxError> {
        Ok(None)
    }

    /// Tells the machine that the partition's members have changed.
    ///
    /// The library also calls this when a founder or a stored replica opens, and after a restore. A
    /// replica that restores a snapshot is not told of each change that the snapshot covers.
    fn on_member_change(&mut self, members: &[Member]) {
        let _ = members;
    }

    /// Tells the machine that this replica has learned of a new leader or, with `None`, has lost its
    /// leader. Replicas learn this at different times, so the replicated state must not depend on it.
    fn on_leader_change(&mut self, leader: Option<NodeId>, term: Term) {
        let _ = (leader, term);
    }

    /// Tells the machine that its replica, or the whole node, has failed. This is the last call that
    /// the machine gets.
    fn on_fatal(&mut self, error: &Error) {
        let _ = error;
    }

    /// Returns the last [staged](Self::stage) index that would survive a power cut, or `Index(0)` if
    /// there is none. After a restart the machine gets exactly the commands above that index.
    ///
    /// The default returns `None`, which marks the machine as one that lives in memory.
    fn durable_index(&self) -> Option<Index> {
        None
    }

    /// Tells an on-disk machine that its state includes the log up to `index`. The library calls this
    /// after each batch and after a restore.
    ///
    /// The machine must store its data, this index and these changes to its receipts *in one atomic
    /// write*. It may write at once or together with later stages, but it must never store a state that
    /// lies between two stages.
    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        let _ = (index, receipts);
        Err(missing("stage"))
    }

    /// Returns the bytes of every receipt that an on-disk machine has stored, in any order. The library
    /// calls this once, when it opens a machine that holds data.
    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        Err(missing("receipts"))
    }

    /// Makes all that an on-disk machine has staged durable, so that the library can drop the log
    /// behind it. Afterwards [`durable_index`](Self::durable_index) must return the last staged index.
    fn flush(&mut self) -> Result<(), BoxError> {
        Err(missing("flush"))
    }

    /// Durably drops an on-disk machine's data, receipts and index, and leaves the machine as new.
    fn destroy(&mut self) -> Result<(), BoxError> {
        Err(missing("destroy"))
    }
}

/// What a [factory](crate::RaftServer::host) may return: any state machine, or a `Box<dyn StateMachine>`.
pub trait IntoMachine: Send + 'static {
    /// Boxes the machine, unless it is boxed.
    fn into_machine(self) -> Box<dyn StateMachine>;
}

impl<M: StateMachine> IntoMachine for M {
    fn into_machine(self) -> Box<dyn StateMachine> {
        Box::new(self)
    }
}

impl IntoMachine for Box<dyn StateMachine> {
    fn into_machine(self) -> Box<dyn StateMachine> {
        self
    }
}

/// Calls `apply_batch`, and returns the total size of the replies. The machine may stop before the last
/// command, but only once its replies reach [`BATCH_REPLY_BYTES`]. Any other wrong number of replies is
/// an error.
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

/// A committed command: the bytes that were submitted, with their place in the log and their time.
#[derive(Clone)]
pub struct Command {
    index: Index,
    time: WallTime,
    elapsed: Elapsed,
    recoveries: u8,
    sender: Sender,
    /// A buffer that other commands may share. This command's data is at `span`.
    buffer: Bytes,
    span: Range<usize>,
}

/// What a machine is told of where a command came from.
#[derive(Clone, Copy)]
enum Sender {
    Unknown,
    Request(RequestId),
    Session(SessionId),
}

/// What the log says about a command, besides its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Logged {
    pub(crate) position: Position,
    pub(crate) clock: Elapsed,
    pub(crate) time: Timestamp,
}

/// A command's wall-clock time. Few machines ask for it, so a timestamp from the log is converted only
/// on demand.
#[derive(Clone, Copy, Debug)]
enum WallTime {
    Logged(Timestamp),
    Given(SystemTime),
}

impl Command {
    /// Makes a command like those that the library gives a machine, for testing a machine by itself.
    pub fn new(index: Index, time: SystemTime, data: Bytes) -> Self {
        Self {
            index,
            time: WallTime::Given(time),
            elapsed: Elapsed::UNTIMED,
            recoveries: 0,
            sender: Sender::Unknown,
            span: 0..data.len(),
            buffer: data,
        }
    }

    /// Sets the [partition clock](Self::elapsed) of a command that is made for a test.
    #[must_use]
    pub fn with_elapsed(self, elapsed: Duration) -> Self {
        Self { elapsed: Elapsed(elapsed.as_millis() as u64), ..self }
    }

    /// Sets the [request id](Self::request_id) of a command that is made for a test.
    #[must_use]
    pub fn with_request_id(mut self, id: RequestId) -> Self {
        self.set_request_id(id);
        self
    }

    pub(crate) fn set_request_id(&mut self, id: RequestId) {
        self.sender = Sender::Request(id);
    }

    /// Sets the [session](Self::session) of a command that is made for a test.
    #[must_use]
    pub fn with_session(mut self, session: SessionId) -> Self {
        self.set_session(session);
        self
    }

    pub(crate) fn set_session(&mut self, session: SessionId) {
        self.sender = Sender::Session(session);
    }

    /// Makes the command of a log entry, whose data is at `span` of `buffer`.
    pub(crate) fn logged(
        Logged { position, clock, time }: Logged,
        buffer: Bytes,
        span: Range<usize>,
    ) -> Self {
        let (time, recoveries) = (WallTime::Logged(time), Losses::recoveries_by(position.term));
        Self {
            index: position.index,
            time,
            elapsed: clock,
            recoveries,
            sender: Sender::Unknown,
            buffer,
            span,
        }
    }

    /// Overwrites this command with another. If both lie in the same buffer, the buffer's reference
    /// count is not touched.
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
        (self.recoveries, self.sender) = (Losses::recoveries_by(position.term), Sender::Unknown);
    }

    /// The command's index in the log. Indexes grow, with gaps where the log holds other entries.
    pub fn index(&self) -> Index {
        self.index
    }

    /// The leader's wall clock when it took the command, to the millisecond. The value is the same on
    /// every replica, but a wall clock can jump either way. Show it to people, and use
    /// [`elapsed`](Self::elapsed) for anything that expires.
    pub fn time(&self) -> SystemTime {
        match self.time {
            WallTime::Logged(time) => SystemTime::UNIX_EPOCH + Duration::from_millis(time.0),
            WallTime::Given(time) => time,
        }
    }

    /// The partition clock when the leader took the command, rounded down to the millisecond.
    ///
    /// The *partition clock* measures how long the partition has run, and every entry carries a reading
    /// of it, so the value is the same on every replica. The clock never runs backward, and never
    /// faster than real time, whatever the wall clocks do. It may stand still during an outage. So if a
    /// lease ends only once the clock is above its start plus its length, it lasts at least that long
    /// in real time.
    ///
    /// The value is zero only in commands that release 0.1 logged.
    pub fn elapsed(&self) -> Duration {
        Duration::from_millis(self.elapsed.0)
    }

    /// A number that is zero until the partition is [recovered](crate::StoppedNode::recover), and
    /// higher after each recovery. It is the same on every replica.
    ///
    /// A recovery can take back commands that were acknowledged. So put this in the high bits of any
    /// number that must never be given out twice.
    pub fn recoveries(&self) -> u8 {
        self.recoveries
    }

    /// The id that the command was [submitted with](crate::RequestOptions::request_id), for a machine
    /// that [keeps replies](StateMachine::keeps_replies). Any other machine gets `None`, and so do
    /// commands that release 0.1 logged.
    pub fn request_id(&self) -> Option<RequestId> {
        if let Sender::Request(id) = self.sender { Some(id) } else { None }
    }

    /// The [session](crate::Session) that the command was submitted in, if any.
    pub fn session(&self) -> Option<SessionId> {
        if let Sender::Session(session) = self.sender { Some(session) } else { None }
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

/// Writes a snapshot's bytes to the given writer.
type WriteOut = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send>;

/// A frozen view of a state machine's state. Make one from bytes with `vec.into()`, or use
/// [`stream`](Self::stream) for a large state.
pub struct Snapshot {
    write_out: WriteOut,
    /// The size of a view that was made from bytes, which can be written without blocking. A stream has
    /// `None`.
    pub(crate) length: Option<usize>,
}

impl Snapshot {
    /// Makes a view from a function that writes the state out. The library calls `write` on another
    /// thread, and the output may be of any size.
    pub fn stream(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Self {
        Self { write_out: Box::new(write), length: None }
    }
    /// A snapshot whose writing fails with this cause. Unlike an error of the state machine, that does
    /// not stop the replica.
    pub(crate) fn failing(cause: BoxError) -> Self {
        Self::stream(move |_| Err(io::Error::other(cause)))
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

/// A change to the receipts that an on-disk machine stores for the library. The library uses receipts
/// to apply each request id, and each command of a session, only once. Make the changes in the order given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReceiptChange {
    /// Store these opaque bytes under this id.
    Put(RequestId, Bytes),
    /// Drop what is stored under this id.
    Delete(RequestId),
}
