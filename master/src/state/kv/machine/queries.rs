//! Answers the reads of a partition.

use std::io;
use std::ops::ControlFlow;

use super::KeyValueFsm;
use crate::base::format;
use crate::state::kv::hand_over::{Sample, sample};
use crate::state::kv::records::{self, Lease, Summary};
use crate::state::kv::storage::Storage;
use crate::state::kv::version::Counter;
use crate::state::kv::{
    Batch, Bookmark, Description, Item, Listing, Page, Query, Region, Reply, Scan, Version, Waiter,
    history, locks,
};
use crate::store::Table;

impl KeyValueFsm {
    pub(super) fn read(&self, query: Query) -> io::Result<Reply> {
        let (owned, storage) = (self.scope(None), &*self.storage);
        match query {
            Query::Describe => {
                let members = self.members.clone();
                // This query is sent only to a leader, so the replica names its own node.
                Ok(Reply::Described(Description { leader: self.place.node, members }))
            }
            _ if !self.owns_subject(&query) => Ok(Reply::WrongRoute),
            _ if self.blocks_query(&query)? => Ok(Reply::Blocked),
            Query::Batch(batch) => self.read_keys(batch, None),
            Query::Share(share) => self.read_keys(share.batch, Some(&share.region)),
            Query::Scan(region, scan) => self.scan(&region, &scan),
            Query::Lock(name) => {
                let clock = &self.timers.clock;
                let lease = locks::running(storage, name, clock.applied())?;
                Ok(lease
                    .map_or(Reply::NotHeld, |it| Reply::Held(locks::holder(it, clock.estimate()))))
            }
            Query::IsTurnOf(name, waiter) => self.is_turn_of(name, waiter).map(Reply::IsTurn),
            Query::Sequence(name) => {
                let counter = records::load(storage, Table::Sequences, name)?;
                Ok(Reply::LastId(counter.map(|Counter(last)| last)))
            }
            Query::Position(region, after) => Ok(self.position(&region, after)),
            Query::Changes(region, scan) => match self.position(&region, Some(scan.after)) {
                Reply::Position(last) => {
                    history::read(storage, self.scope(Some(&region)), &scan, last)
                        .map(Reply::Changes)
                }
                refusal => Ok(refusal),
            },
            Query::Export(Bookmark { export, chunk }) => {
                let chunk = self.transactions.export(export).map(|it| it.borrow_mut().read(chunk));
                Ok(chunk.transpose()?.flatten().map_or(Reply::OutOfOrder, Reply::Exported))
            }
            Query::Chores => self.transactions.chores().map(Reply::Chores),
            Query::LastTransfer => Ok(Reply::LastTransfer(self.ownership.last_transfer().cloned())),
            Query::Parcel { of, is_first } => self.read_parcel(of, is_first).map(Reply::Parcel),
            Query::Samples(from) => {
                sample(storage, owned, &from).map(|(samples, next)| Reply::Samples(samples, next))
            }
            Query::Requests => {
                let names = self.load.take_names().into_iter().filter(|name| self.owns(name));
                let points = names.map(|name| owned.scheme.point(name.as_bytes()).text());
                let samples = points.map(|point| Sample { point, weight: 1, version: 0 });
                Ok(Reply::Samples(samples.collect(), None))
            }
            Query::IsMeasured(index) => {
                let is_measured =
                    self.storage.space().map_or(Ok(true), |space| space.hurry_to(index));
                is_measured.map(Reply::IsMeasured)
            }
        }
    }

    /// Whether the partition owns all the names that a query is about.
    fn owns_subject(&self, query: &Query) -> bool {
        let owned = &self.ownership.region;
        match query {
            Query::Batch(batch) => self.owns_all(&batch.operations, None),
            Query::Share(share) => self.owns_share(share),
            Query::Scan(region, scan) => owned.covers(&self.scope(Some(region)).points(&scan.span)),
            Query::Position(region, _) | Query::Changes(region, _) => owned.covers(region),
            Query::Lock(name) | Query::IsTurnOf(name, _) | Query::Sequence(name) => self.owns(name),
            Query::Describe
            | Query::Export(_)
            | Query::Chores
            | Query::LastTransfer
            | Query::Parcel { .. }
            | Query::Samples(_)
            | Query::Requests
            | Query::IsMeasured(_) => true,
        }
    }

    fn read_keys(&self, batch: Batch, region: Option<&Region>) -> io::Result<Reply> {
        self.load.count_all(&batch.operations);
        self.write_set(region, self.place.version_epoch, self.timers.clock.estimate()).run(batch)
    }

    fn is_turn_of(&self, name: &str, waiter: Waiter) -> io::Result<bool> {
        let now = self.timers.clock.applied();
        Ok(locks::running(&*self.storage, name, now)?.is_none()
            && self.timers.locks.queues.get(&*self.storage, name, now.at)?.admits(Some(waiter)))
    }

    /// The partition's last version, if it has all of a region's changes after `after`, or else from now on.
    pub(super) fn position(&self, region: &Region, after: Option<Version>) -> Reply {
        let last = self.ledger.versions.last();
        match after.unwrap_or(last) {
            after if after <= last && self.history.is_whole(region, after) => Reply::Position(last),
            _ => Reply::NoHistory,
        }
    }

    /// Reads one page of a scan, up to its limits on items and on weight.
    fn scan(&self, region: &Region, scan: &Scan) -> io::Result<Reply> {
        self.load.count(1, || None);
        let (storage, now) = (&*self.storage, self.timers.clock.estimate());
        let (mut page, mut room) = (Page::default(), scan.max_weight);
        let table = if scan.listing == Listing::Locks { Table::Locks } else { Table::Keys };
        let visit = &mut |name: &[u8], head: &[u8]| {
            let (key, lease) =
                (records::text(name)?, matches!(table, Table::Locks).then_some(head));
            let lease = lease.map(format::decode::<Lease>).transpose()?;
            let value_bytes = match (&lease, scan.listing) {
                (Some(lease), _) if self.is_over(&key, lease) => {
                    return Ok(ControlFlow::Continue(()));
                }
                (Some(lease), _) => lease.owner.len(),
                (None, Listing::KeysAndValues) => Summary::of(head)?.value_bytes,
                (None, _) => 0,
            };
            let weight = Item::weight(name, value_bytes);
            if page.items.len() == scan.max_items as usize || weight > room {
                page.next = Some((key, weight));
                return Ok(ControlFlow::Break(()));
            }
            room -= weight;
            let (version, value, end) = match lease {
                Some(Lease { owner, token, end }) => (token, owner.into(), Some(end)),
                None => {
                    let found = Summary::of(head)?;
                    let value = if value_bytes > 0 { found.value(storage, name)? } else { vec![] };
                    (found.version, value, self.timers.expiries.get(storage, &key)?)
                }
            };
            page.items.push(Item { key, version, value, left: end.map(|end| end.since(now)) });
            io::Result::Ok(ControlFlow::Continue(()))
        };
        self.scope(Some(region)).walk((storage, table), &scan.span, scan.direction, visit)?;
        let horizon = self.blocks_page(scan, &page).filter(|_| scan.listing != Listing::Locks);
        Ok(horizon.map_or(Reply::Page(page), Reply::ScanBlocked))
    }

    /// Whether a lease may be shown as over. It may not while a transaction that has checked it is undecided.
    fn is_over(&self, name: &str, lease: &Lease) -> bool {
        self.timers.clock.applied().is_past(lease.end) && !self.is_held(|it| it.checks_lock(name))
    }
}
