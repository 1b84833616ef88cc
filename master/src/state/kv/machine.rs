//! The state machine of a volume's partition: its keys, locks and sequences, on either engine.
//!
//! It acts only on keys that it owns, so a request that was sent by old routes changes nothing.

mod holds;
mod keys;
mod participant;
mod party;
mod queries;
mod shares;
mod ticks;

use std::io::{self, Read};

use std::slice;
use std::time::Duration;

use raftstore::{
    BoxError, Bytes, Command, Index, Member, NodeId, PartitionId, ReceiptChange, Snapshot,
    StateMachine,
};

use super::hand_over::{Ownership, Tracked};
use super::history::History;
use super::kept_replies::KeptReplies;
use super::load::LoadMeter;
use super::locks::Bid;
use super::records::{self, Ledger};
use super::region::Scope;
use super::storage::Storage;
use super::timers::Timers;
use super::transaction::Transactions;
use super::version::Counter;
use super::{
    Action, Dues, Operation, Region, Reply, Scheme, Share, Target, Version, VersionEpoch, Write,
};
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::state::usage::Meters;
use crate::store::{Space, Table};

/// Once its replies add up to this many bytes, a batch of commands ends early, as the library allows.
const BATCH_REPLY_BYTES: usize = 1 << 20;

/// The key of the partition's [`Ownership`] in the ledger's table.
const OWNERSHIP_KEY: &str = "ownership";

/// Identifies the replica that a machine serves. Commands depend on all but `node`, so every replica must be
/// given the values that the partition was created with.
pub(super) struct ReplicaSpec {
    pub(super) node: NodeId,
    pub(super) partition: PartitionId,
    pub(super) scheme: Scheme,
    /// The region that the partition starts with, unless it was made for a split.
    pub(super) first_region: Option<Region>,
    pub(super) version_epoch: VersionEpoch,
}

/// One replica of a volume's partition, as the library drives it.
pub(crate) struct KeyValueFsm {
    storage: Box<Tracked>,
    place: ReplicaSpec,
    ownership: Ownership,
    /// The current ledger. A batch of commands that changes it stores it once, at the end.
    ledger: Ledger,
    timers: Timers,
    history: History,
    kept: KeptReplies,
    members: Vec<NodeId>,
    transactions: Transactions,
    load: LoadMeter,
    /// The partition clock in the last command that this replica has applied since it opened.
    elapsed: Duration,
}

impl KeyValueFsm {
    pub(super) fn open(
        storage: Box<dyn Storage>,
        place: ReplicaSpec,
        (meters, dues): (Meters, Dues),
    ) -> io::Result<Self> {
        let mut transactions = Transactions::new(place.partition, dues);
        transactions.load(&*storage)?;
        Ok(Self {
            ownership: load_ownership(&*storage, &place)?,
            ledger: load_ledger(&*storage)?,
            timers: Timers::load(&*storage)?,
            history: History::load(&*storage)?,
            kept: KeptReplies::load(&*storage)?,
            members: Vec::new(),
            transactions,
            load: LoadMeter::new(place.partition, meters),
            elapsed: Duration::ZERO,
            storage: Tracked::new(storage).into(),
            place,
        })
    }

    /// A frozen view of all the records, in order of key, so that equal replicas give equal bytes.
    pub(crate) fn frozen(&self) -> Snapshot {
        self.storage.snapshot()
    }

    #[cfg(test)]
    pub(super) fn region(&self) -> &Region {
        &self.ownership.region
    }

    /// The names of a region, or with `None` those that the partition owns.
    fn scope<'a>(&'a self, region: Option<&'a Region>) -> Scope<'a> {
        Scope { scheme: self.place.scheme, region: region.unwrap_or(&self.ownership.region) }
    }

    fn owns(&self, name: &str) -> bool {
        self.scope(None).has(name.as_bytes())
    }

    /// Whether the partition owns all that these operations reach, where those on ranges keep to `region`.
    fn owns_all(&self, operations: &[Operation], region: Option<&Region>) -> bool {
        operations.iter().all(|operation| match operation.target() {
            Target::Key(name) | Target::Lock(name) => self.owns(name),
            Target::Span(span) => self.ownership.region.covers(&self.scope(region).points(span)),
        })
    }

    fn owns_share(&self, share: &Share) -> bool {
        self.owns_all(&share.batch.operations, Some(&share.region))
    }

    /// How many recoveries the partition's numbers must stay clear of.
    fn recoveries(&self, entry: &Command) -> u8 {
        entry.recoveries().max(self.ownership.recoveries)
    }

    /// Applies one command, unless it is a repeat, and returns the encoded reply.
    fn write_once(&mut self, command: &Command) -> io::Result<Bytes> {
        let Write { action, .. } = format::decode(command.data())?;
        // A share keeps the outcome of each operation instead.
        let id = command.request_id().filter(|_| !matches!(action, Action::Share(..)));
        // Each try of a waiter differs, and all are the same request.
        let unqueued = match action {
            Action::Await { name, owner, lease, .. } => {
                Some(Write::encode(Action::Acquire { name, owner, lease }))
            }
            _ => None,
        };
        let request =
            id.map(|id| (id, Write::action_bytes(unqueued.as_deref().unwrap_or(command.data()))));
        if let Some(request) = request {
            match self.kept.answer(&*self.storage, request, command)? {
                Ok(None) => {}
                Ok(Some(reply)) => return Ok(reply),
                Err(refusal) => return Ok(format::encode(&refusal).into()),
            }
        }
        let reply = self.write(action, command)?;
        let encoded = format::encode(&reply);
        // Such a request may be sent again under the same id, and must then be applied.
        let is_final = !matches!(
            reply,
            Reply::WrongRoute
                | Reply::Blocked
                | Reply::Slowed
                | Reply::IdReused
                | Reply::Queued(_)
                | Reply::QueueFull
        );
        if let Some(request) = request.filter(|_| is_final) {
            self.kept.keep(&mut *self.storage, request, command, &encoded);
        }
        Ok(encoded.into())
    }

    /// Applies one command.
    fn write(&mut self, action: Action, command: &Command) -> io::Result<Reply> {
        let Some(epoch) = self.begin(command) else { return Ok(Reply::Exhausted) };
        match (action.name(), action.operations()) {
            (Some(name), _) => self.load.count(1, || Some(name)),
            (None, []) => {}
            (None, operations) => self.load.count_all(operations),
        }
        let reply = match action {
            _ if self.is_slowed(&action, command) => return Ok(Reply::Slowed),
            _ if self.blocks_action(&action, command, epoch)? => return Ok(Reply::Blocked),
            Action::Transaction(id, step) => return self.take_step(id, step, command, epoch),
            Action::HandOver(id, step) => {
                return self.take_part(id, step, command).map(Reply::HandOver);
            }
            Action::Batch(batch) if self.owns_all(&batch.operations, None) => {
                return self.change_keys(batch, (None, &[]), command, epoch);
            }
            Action::Share(share, request) if self.owns_share(&share) => {
                return match request {
                    Some(request) => self.run_once(share, request, command, epoch),
                    None => {
                        self.change_keys(share.batch, (Some(&share.region), &[]), command, epoch)
                    }
                };
            }
            _ if action.name().is_some_and(|name| !self.owns(name)) => {
                return Ok(Reply::WrongRoute);
            }
            Action::Acquire { name, owner, lease } => {
                self.acquire(Bid { name, owner, lease, waiter: None }, None, command, epoch)
            }
            Action::Await { name, owner, lease, waiter } => {
                self.acquire(Bid { name, owner, lease, waiter: Some(waiter) }, None, command, epoch)
            }
            Action::Renew { name, owner, lease, token } => {
                self.acquire(Bid { name, owner, lease, waiter: None }, Some(token), command, epoch)
            }
            Action::Release { name, owner } => self.release((name, owner), None, command),
            Action::ReleaseToken { name, owner, token } => {
                self.release((name, owner), Some(token), command)
            }
            Action::Leave { name, ticket } => {
                let now = self.timers.clock.advance(&mut *self.storage, command);
                self.timers.locks.leave(&mut *self.storage, name, ticket, now)
            }
            Action::Advance { name, count } => self.advance(name, count, epoch),
            Action::Watch(region) if self.ownership.region.covers(&region) => {
                self.keep_history_on(command);
                Ok(self.position(&region, None))
            }
            // Today this is sent only for the library to answer from a receipt.
            Action::ClaimV1(_) if command.request_id().is_some() => return Ok(Reply::IdReused),
            Action::ClaimV1(_) => return Ok(Reply::Done),
            Action::Claim { point, .. } if self.ownership.region.contains(point.as_bytes()) => {
                return Ok(Reply::Done);
            }
            Action::Load(chunk) if chunk.records.iter().all(|record| self.owns(&record.name)) => {
                let now = self.timers.clock.advance(&mut *self.storage, command);
                let wall_clock = Timestamp::of(command.time());
                chunk.load(
                    (&mut *self.storage, &mut self.timers),
                    &mut self.ledger,
                    now,
                    wall_clock,
                )
            }
            _ => return Ok(Reply::WrongRoute),
        };
        self.ledger.changed_at = command.index();
        reply
    }

    /// Gets ready to apply an entry, and returns the epoch to count in, unless none is left.
    fn begin(&mut self, entry: &Command) -> Option<VersionEpoch> {
        let recoveries = self.recoveries(entry);
        self.history.heed(&mut *self.storage, recoveries);
        self.place.version_epoch.after(recoveries)
    }

    fn keep_history_on(&mut self, entry: &Command) {
        let recoveries = self.recoveries(entry);
        let fresh = || self.ledger.versions.next(self.place.version_epoch.after(recoveries)?);
        let owned = (&self.ownership.region, recoveries);
        self.history.keep_on(&mut *self.storage, owned, entry.elapsed(), fresh);
    }

    /// Takes or renews a lock. With `required`, it must be held with that token.
    fn acquire(
        &mut self,
        bid: Bid,
        required: Option<Version>,
        entry: &Command,
        epoch: VersionEpoch,
    ) -> io::Result<Reply> {
        // A renewal keeps its token, unless that is from before a recovery. The recovery may have lost a later
        // holder with a higher token, so the renewal needs one from the current epoch.
        let token = |held: Option<Version>| match held.filter(|&token| epoch.has_given(token)) {
            kept if required.is_some() && kept != required => Err(Reply::WrongToken),
            kept => kept.or_else(|| self.ledger.versions.next(epoch)).ok_or(Reply::Exhausted),
        };
        let now = self.timers.clock.advance(&mut *self.storage, entry);
        Ok(match self.timers.locks.acquire(&mut *self.storage, bid, now, token)? {
            Reply::Queued(None) if required.is_some() => Reply::WrongToken,
            reply => reply,
        })
    }

    fn release(
        &mut self,
        lock: (&str, &str),
        token: Option<Version>,
        entry: &Command,
    ) -> io::Result<Reply> {
        let now = self.timers.clock.advance(&mut *self.storage, entry);
        self.timers.locks.release(&mut *self.storage, lock, token, now)
    }

    /// Takes `count` ids from a sequence.
    fn advance(&mut self, name: &str, count: u32, epoch: VersionEpoch) -> io::Result<Reply> {
        let mut counter: Counter =
            records::load(&*self.storage, Table::Sequences, name)?.unwrap_or_default();
        let Some(first) = counter.take(epoch, count) else {
            return Ok(Reply::Exhausted);
        };
        records::save(&mut *self.storage, Table::Sequences, name, &counter);
        Ok(Reply::Advanced(first))
    }

    /// Reads again what the machine holds in memory, after its storage has been replaced.
    fn reload(&mut self) -> io::Result<()> {
        self.ownership = load_ownership(&*self.storage, &self.place)?;
        self.ledger = load_ledger(&*self.storage)?;
        self.timers = Timers::load(&*self.storage)?;
        self.history = History::load(&*self.storage)?;
        self.kept = KeptReplies::load(&*self.storage)?;
        self.transactions.load(&*self.storage)
    }

    fn save_ledger(&mut self) {
        records::save(&mut *self.storage, Table::Ledger, "", &self.ledger);
        self.storage.changed(self.ledger.changed_at);
    }

    fn space(&mut self) -> Result<&mut Space, BoxError> {
        Ok(self.storage.space_mut().ok_or("the engine keeps nothing on disk")?)
    }
}

fn load_ledger(storage: &dyn Storage) -> io::Result<Ledger> {
    Ok(records::load(storage, Table::Ledger, "")?.unwrap_or_default())
}

fn load_ownership(storage: &dyn Storage, place: &ReplicaSpec) -> io::Result<Ownership> {
    let stored = records::load(storage, Table::Ledger, OWNERSHIP_KEY)?;
    Ok(stored.unwrap_or_else(|| Ownership::new(place.first_region.clone())))
}

impl StateMachine for KeyValueFsm {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        let mut replies = Vec::new();
        self.apply_batch(slice::from_ref(command), &mut replies)?;
        Ok(replies.remove(0))
    }

    fn apply_batch(
        &mut self,
        commands: &[Command],
        replies: &mut Vec<Bytes>,
    ) -> Result<(), BoxError> {
        let (before, mut reply_bytes) = (self.ledger, 0);
        for command in commands {
            self.elapsed = command.elapsed();
            let reply = self.write_once(command)?;
            reply_bytes += reply.len();
            replies.push(reply);
            if reply_bytes >= BATCH_REPLY_BYTES {
                break;
            }
        }
        self.kept.save(&mut *self.storage);
        if self.ledger != before {
            self.save_ledger();
        }
        Ok(())
    }

    fn keeps_replies(&self) -> bool {
        true
    }

    fn next_wake(&self) -> Option<Duration> {
        [self.timers.next_wake(), self.history.next_wake(), self.kept.next_wake()]
            .into_iter()
            .flatten()
            .min()
    }

    fn on_tick(&mut self, tick: &Command) -> Result<(), BoxError> {
        let before = self.ledger;
        self.tick(tick)?;
        if self.ledger != before {
            self.save_ledger();
        }
        Ok(())
    }

    fn query(&self, query: &[u8]) -> Result<Bytes, BoxError> {
        Ok(format::encode(&self.read(format::decode(query)?)?).into())
    }

    fn on_member_change(&mut self, members: &[Member]) {
        self.members = members.iter().map(|member| member.node).collect();
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(self.frozen())
    }

    fn digest(&mut self) -> Result<Option<Snapshot>, BoxError> {
        Ok(Some(self.frozen()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        self.storage.restore(snapshot)?;
        self.reload()?;
        self.storage.changed(self.ledger.changed_at);
        let engine = if self.storage.space().is_some() { "disk" } else { "memory" };
        metrics::counter!("master_snapshots_restored_total", "machine" => "keys", "engine" => engine)
            .increment(1);
        Ok(())
    }

    fn durable_index(&self) -> Option<Index> {
        self.storage.space().map(Space::durable_index)
    }

    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        Ok(self.space()?.stage(index, receipts)?)
    }

    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        Ok(self.space()?.receipts()?)
    }

    fn flush(&mut self) -> Result<(), BoxError> {
        Ok(self.space()?.flush()?)
    }

    fn destroy(&mut self) -> Result<(), BoxError> {
        self.space()?.destroy()?;
        Ok(self.reload()?)
    }
}
