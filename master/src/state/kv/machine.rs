//! The state machine of a volume's partition: its keys, locks and sequences, on either engine.
//!
//! It acts only on keys that it owns, so a request that was routed by an old map changes nothing.

mod holds;
mod participant;

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::slice;
use std::time::Duration;

use raftstore::{
    BoxError, Bytes, Command, Index, Member, NodeId, PartitionId, ReceiptChange, Snapshot,
    StateMachine,
};

use super::kept_replies::KeptReplies;
use super::locks::Locks;
use super::records::{self, Ledger, Summary};
use super::storage::Storage;
use super::transaction::Transactions;
use super::version::Counter;
use super::write_set::WriteSet;
use super::{
    Action, Batch, Bookmark, Condition, Description, Dues, Item, Operation, Outcome, OwnedKeys,
    Page, Query, Reply, RouteEpoch, Scan, Step, Version, VersionEpoch, Write,
};
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::store::{Space, Table};

/// Once its replies add up to this many bytes, a batch of commands ends early, as the library allows.
const BATCH_REPLY_BYTES: usize = 1 << 20;

/// Identifies the replica that a machine serves. Commands depend on `share` and `version_epoch`, so
/// every replica must be given the values that the partition was created with.
pub(super) struct ReplicaSpec {
    pub(super) node: NodeId,
    pub(super) partition: PartitionId,
    pub(super) share: OwnedKeys,
    pub(super) version_epoch: VersionEpoch,
}

/// One replica of a volume's partition, as the library drives it.
pub(crate) struct KeyValueFsm {
    storage: Box<dyn Storage>,
    place: ReplicaSpec,
    /// The current ledger. A batch of commands that changes it stores it once, at the end.
    ledger: Ledger,
    locks: Locks,
    kept: KeptReplies,
    members: Vec<NodeId>,
    transactions: Transactions,
}

impl KeyValueFsm {
    pub(super) fn open(
        storage: Box<dyn Storage>,
        place: ReplicaSpec,
        dues: Dues,
    ) -> io::Result<Self> {
        let (ledger, mut transactions) =
            (load_ledger(&*storage)?, Transactions::new(place.partition, dues));
        let (locks, kept) = (Locks::load(&*storage)?, KeptReplies::load(&*storage)?);
        transactions.load(&*storage)?;
        Ok(Self { ledger, locks, kept, storage, place, members: Vec::new(), transactions })
    }

    /// A frozen view of all the records, in order of key, so that equal replicas give equal bytes.
    pub(crate) fn frozen(&self) -> Snapshot {
        self.storage.snapshot()
    }

    /// Whether a request was routed by the current route epoch, and all its keys belong to this
    /// partition.
    fn owns<'a>(&self, epoch: RouteEpoch, keys: impl IntoIterator<Item = &'a str>) -> bool {
        epoch == RouteEpoch::FIRST && keys.into_iter().all(|key| self.place.share.owns(key))
    }

    fn owns_all(&self, epoch: RouteEpoch, operations: &[Operation]) -> bool {
        self.owns(epoch, operations.iter().filter_map(Operation::key))
    }

    fn write_set<'a>(&self, version_epoch: VersionEpoch) -> WriteSet<'a, '_> {
        WriteSet::new(
            &*self.storage,
            self.ledger.versions,
            version_epoch,
            self.locks.clock().applied(),
        )
    }

    /// Applies one command, unless it is a repeat, and returns the encoded reply.
    fn write_once(&mut self, command: &Command) -> io::Result<Bytes> {
        let request = command.request_id().map(|id| (id, Write::action_bytes(command.data())));
        if let Some(request) = request
            && let Some(reply) = self.kept.answer(&*self.storage, request, command)?
        {
            return Ok(reply);
        }
        let reply = self.write(format::decode(command.data())?, command)?;
        let encoded = format::encode(&reply);
        // A request that was misrouted or blocked is sent again under the same id, and must then be applied.
        let is_final = !matches!(reply, Reply::WrongRoute | Reply::Blocked);
        if let Some(request) = request.filter(|_| is_final) {
            self.kept.keep(&mut *self.storage, request, command, &encoded);
        }
        Ok(encoded.into())
    }

    /// Applies one command.
    fn write(&mut self, Write { epoch, action }: Write, command: &Command) -> io::Result<Reply> {
        let Some(version_epoch) = self.place.version_epoch.after(command.recoveries()) else {
            return Ok(Reply::Exhausted);
        };
        let reply = match action {
            _ if self.blocks_action(&action, command, version_epoch)? => return Ok(Reply::Blocked),
            Action::Transaction(_, Step::Prepare(proposal))
                if !self.owns_all(epoch, proposal.work.operations()) =>
            {
                return Ok(Reply::WrongRoute);
            }
            Action::Transaction(id, step) => {
                return self.take_step(id, step, command, version_epoch);
            }
            Action::Batch(batch) if self.owns_all(epoch, &batch.operations) => {
                return self.change_keys(batch, command.index(), version_epoch);
            }
            Action::Acquire { name, owner, lease } if self.owns(epoch, [name]) => {
                // A renewal keeps its token, unless that is from before a recovery. The recovery may
                // have lost a later holder with a higher token, so the renewal needs one from the
                // current epoch.
                let token = |held: Option<Version>| {
                    let kept = held.filter(|&token| version_epoch.has_given(token));
                    kept.or_else(|| self.ledger.versions.take(version_epoch, 1).map(Version))
                };
                self.locks.acquire(&mut *self.storage, command, (name, owner), lease, token)
            }
            Action::Release { name, owner } if self.owns(epoch, [name]) => {
                self.locks.release(&mut *self.storage, command, (name, owner))
            }
            Action::Advance { name, count } if self.owns(epoch, [name]) => {
                self.advance(name, count, version_epoch)
            }
            Action::Claim(_) if self.owns(epoch, []) => return Ok(Reply::Done),
            Action::Load(chunk) if self.owns(epoch, chunk.records.iter().map(|it| &*it.name)) => {
                let wall_clock = Timestamp::of(command.time());
                self.locks.restore(&mut *self.storage, command, |storage, now| {
                    chunk.load(storage, &mut self.ledger, now, wall_clock)
                })
            }
            _ => return Ok(Reply::WrongRoute),
        };
        self.ledger.changed_at = command.index();
        reply
    }

    /// Runs a batch of operations on keys, and stores its changes unless it was aborted.
    fn change_keys(
        &mut self,
        batch: Batch,
        index: Index,
        epoch: VersionEpoch,
    ) -> io::Result<Reply> {
        // A single unconditional put, the commonest command, cannot fail half way and needs no write
        // set.
        if let [Operation::Put(key, Condition::Always, value)] = batch.operations[..]
            && let Some(version) = self.ledger.versions.take(epoch, 1).map(Version)
        {
            self.ledger.changed_at = index;
            self.storage.set(Table::Keys, key.as_bytes(), Some(records::record(version, value)));
            return Ok(Reply::Outcomes(vec![Outcome::Written(version)]));
        }
        let mut write_set = self.write_set(epoch);
        let reply = write_set.run(batch)?;
        let WriteSet { versions, changes, .. } = write_set;
        if !changes.is_empty() && !matches!(reply, Reply::Aborted(..)) {
            self.ledger = Ledger { versions, changed_at: index };
            changes
                .into_records()
                .for_each(|(key, record)| self.storage.set(Table::Keys, &key, record));
        }
        Ok(reply)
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

    fn read(&self, query: Query) -> io::Result<Reply> {
        match query {
            Query::Describe => {
                let members = self.members.clone();
                // This query is sent only to a leader, so the replica names its own node.
                Ok(Reply::Described(Description { leader: self.place.node, members }))
            }
            _ if self.blocks_query(&query)? => Ok(Reply::Blocked),
            Query::Batch(epoch, batch) if self.owns_all(epoch, &batch.operations) => {
                self.write_set(self.place.version_epoch).run(batch)
            }
            Query::Scan(epoch, scan) if self.owns(epoch, []) => self.scan(&scan),
            Query::Lock(epoch, name) if self.owns(epoch, [name]) => {
                self.locks.show(&*self.storage, name)
            }
            Query::Export(epoch, Bookmark { export, chunk }) if self.owns(epoch, []) => {
                let chunk = self.transactions.export(export).map(|it| it.borrow_mut().read(chunk));
                Ok(chunk.transpose()?.flatten().map_or(Reply::OutOfOrder, Reply::Exported))
            }
            Query::Chores => self.transactions.chores().map(Reply::Chores),
            _ => Ok(Reply::WrongRoute),
        }
    }

    /// Reads one page of a scan, up to its limits on items and on weight.
    fn scan(&self, scan: &Scan) -> io::Result<Reply> {
        let (mut page, mut room) = (Page::default(), scan.max_weight);
        self.storage.walk(Table::Keys, scan.span.range(), scan.direction, &mut |key, head| {
            let found = Summary::of(head)?;
            let weight = Item::weight(key, if scan.with_values { found.value_bytes } else { 0 });
            if page.items.len() == scan.max_items as usize || weight > room {
                page.next = Some((records::text(key)?, weight));
                return Ok(ControlFlow::Break(()));
            }
            room -= weight;
            let value = if scan.with_values { found.value(&*self.storage, key)? } else { vec![] };
            page.items.push(Item { key: records::text(key)?, version: found.version, value });
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(self.blocks_page(scan, &page).map_or(Reply::Page(page), Reply::ScanBlocked))
    }

    /// Reads again what the machine holds in memory, after its storage has been replaced.
    fn reload(&mut self) -> io::Result<()> {
        self.ledger = load_ledger(&*self.storage)?;
        self.locks = Locks::load(&*self.storage)?;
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
        self.locks.next_wake().into_iter().chain(self.kept.next_wake()).min()
    }

    fn on_tick(&mut self, tick: &Command) -> Result<(), BoxError> {
        self.kept.tick(&mut *self.storage, tick)?;
        if self.locks.tick(&mut *self.storage, tick)? {
            self.ledger.changed_at = tick.index();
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
