//! The engine that keeps everything in memory, and relies on the library's snapshots and log for durability.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::iter;
use std::ops::{Bound, Range};

use imbl::OrdMap;
use raftstore::{Bytes, Index, Snapshot};

use super::storage::{Storage, View, Visitor};
use crate::store::{Applied, Direction, Extent, Meter, Period, Table, snapshot};

/// Records, each key with its table's number. The map is persistent, so a snapshot shares it and copies nothing.
type Records = OrdMap<Vec<u8>, Bytes>;

/// A range of keys that has a map of its own, so that a period is removed without a search for each of its records.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shelf {
    BeforeReplies,
    Replies(Period),
    AfterReplies,
}

impl Shelf {
    fn of(key: &[u8]) -> Self {
        match Period::of_record(key) {
            Some(period) => Self::Replies(period),
            None if key[0] <= Table::KeptReplies as u8 => Self::BeforeReplies,
            None => Self::AfterReplies,
        }
    }
}

pub(super) struct Memory {
    shelves: BTreeMap<Shelf, Records>,
    extent: Extent,
    meter: Meter,
    /// The extent that was last reported to the meter.
    metered: Option<Extent>,
}

impl Memory {
    pub(super) fn new(meter: Meter) -> Self {
        Self { shelves: BTreeMap::new(), extent: Extent::default(), meter, metered: None }
    }

    fn replace(&mut self, key: Vec<u8>, value: Option<Bytes>) {
        let records = self.shelves.entry(Shelf::of(&key)).or_default();
        let old = records.get(&key).map(Bytes::len);
        self.extent.count(&key, old, value.as_ref().map(Bytes::len));
        match value {
            Some(value) => records.insert(key, value),
            None => records.remove(&key),
        };
    }
}

impl Storage for Memory {
    fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        let key = table.key(key);
        Ok(self.shelves.get(&Shelf::of(&key)).and_then(|records| records.get(&key)).cloned())
    }

    fn walk(
        &self,
        table: Table,
        range: Range<&[u8]>,
        way: Direction,
        visit: Visitor,
    ) -> io::Result<()> {
        let [start, end] = [range.start, range.end].map(|key| table.key(key));
        let Some(records) = self.shelves.get(&Shelf::of(&start)) else { return Ok(()) };
        let bounds = (Bound::Included(start), Bound::Excluded(end));
        for (key, value) in way.order(records.range::<_, Vec<u8>>(bounds)) {
            if visit(&key[1..], value)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn set(&mut self, table: Table, key: &[u8], value: Option<Bytes>) {
        self.replace(table.key(key), value);
    }

    fn remove_period(&mut self, period: Period) {
        self.shelves.remove(&Shelf::Replies(period));
    }

    fn changed(&mut self, index: Index) {
        if self.metered.replace(self.extent) != Some(self.extent) {
            (self.meter)(Applied { index, extent: self.extent });
        }
    }

    fn view(&self, start: &[u8], last: Table) -> View {
        let start = start.to_vec();
        let read = move |frozen: Records| {
            let mut start = Bound::Included(start.clone());
            iter::from_fn(move || {
                let mut rest = frozen.range::<_, Vec<u8>>((start.as_ref(), Bound::Unbounded));
                let (key, value) = rest.next().filter(|(key, _)| key[0] <= last as u8)?;
                start = Bound::Excluded(key.clone());
                Some(Ok((key.clone(), value.clone())))
            })
        };
        Box::new(self.shelves.clone().into_values().flat_map(read))
    }

    fn snapshot(&self) -> Snapshot {
        let frozen = self.shelves.clone();
        Snapshot::stream(move |out| {
            let mut writer = snapshot::Writer::new(out)?;
            frozen.values().flatten().try_for_each(|(key, value)| writer.record(key, value))?;
            writer.finish()
        })
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        let mut reader = snapshot::Reader::new(snapshot)?;
        (self.shelves, self.extent, self.metered) = Default::default();
        while let Some((key, value)) = reader.next_record()? {
            self.replace(key, Some(value));
        }
        Ok(())
    }
}
