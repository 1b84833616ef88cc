//! Where a partition keeps its tables: the trait, and the two engines behind it.

use std::io::{self, Read};
use std::ops::{Bound, ControlFlow, Range, RangeInclusive};

use imbl::OrdMap;
use raftstore::{Bytes, Index, Snapshot};

use crate::store::{Applied, Direction, Extent, Meter, Space, Table, snapshot};

/// The callback of a [walk](Storage::walk). It is given a key and its [head](Storage::head), and says
/// whether to go on.
pub(crate) type Visitor<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> io::Result<ControlFlow<()>>;

/// Records as they were at one instant, in order. Each key starts with its table's number, and each value is
/// whole.
pub(crate) type View = Box<dyn Iterator<Item = io::Result<(Vec<u8>, Bytes)>> + Send>;

/// A partition's ordered tables of bytes. Both engines write snapshots in the same format.
pub(crate) trait Storage: Send {
    fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>>;

    /// Returns a record's *head*: its whole value, or only the start of a long one, which is cheaper to
    /// read.
    fn head(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.get(table, key)
    }

    /// Calls `visit` for each key of a table in `range`, until `visit` breaks.
    fn walk(
        &self,
        table: Table,
        range: Range<&[u8]>,
        way: Direction,
        visit: Visitor,
    ) -> io::Result<()>;

    /// Stores a value, or with `None` removes the key.
    fn set(&mut self, table: Table, key: &[u8], value: Option<Bytes>);

    /// Tells the engine that its contents reflect the log up to `index`, after a change or a restore.
    /// The memory engine then reports its size.
    fn changed(&mut self, _index: Index) {}

    fn view(&self, tables: RangeInclusive<Table>) -> View;

    fn snapshot(&self) -> Snapshot;

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()>;

    /// The partition's part of the node's store, if the engine keeps its data there.
    fn space(&self) -> Option<&Space> {
        None
    }

    fn space_mut(&mut self) -> Option<&mut Space> {
        None
    }
}

impl Storage for Space {
    fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.get(table, key)
    }

    fn head(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.head(table, key)
    }

    fn walk(
        &self,
        table: Table,
        range: Range<&[u8]>,
        way: Direction,
        visit: Visitor,
    ) -> io::Result<()> {
        self.walk(table, range, way, visit)
    }

    fn set(&mut self, table: Table, key: &[u8], value: Option<Bytes>) {
        self.set(table, key, value);
    }

    fn view(&self, tables: RangeInclusive<Table>) -> View {
        Box::new(self.view(tables))
    }

    fn snapshot(&self) -> Snapshot {
        Self::snapshot(self)
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.restore(snapshot)
    }

    fn space(&self) -> Option<&Space> {
        Some(self)
    }

    fn space_mut(&mut self) -> Option<&mut Space> {
        Some(self)
    }
}

/// The engine that keeps everything in memory, and relies on the library's snapshots and log for
/// durability. Its map is persistent, so a snapshot shares it and copies nothing.
pub(super) struct Memory {
    /// The records of all tables. Each key is prefixed with its table's number.
    records: OrdMap<Vec<u8>, Bytes>,
    extent: Extent,
    meter: Meter,
    /// The extent that was last reported to the meter.
    metered: Option<Extent>,
}

impl Memory {
    pub(super) fn new(meter: Meter) -> Self {
        Self { records: OrdMap::new(), extent: Extent::default(), meter, metered: None }
    }

    fn replace(&mut self, key: Vec<u8>, value: Option<Bytes>) {
        let old = self.records.get(&key).map(Bytes::len);
        let new = value.as_ref().map(Bytes::len);
        self.extent.count(&key, old, new);
        match value {
            Some(value) => self.records.insert(key, value),
            None => self.records.remove(&key),
        };
    }
}

impl Storage for Memory {
    fn get(&self, table: Table, key: &[u8]) -> io::Result<Option<Bytes>> {
        Ok(self.records.get(&table.key(key)).cloned())
    }

    fn walk(
        &self,
        table: Table,
        range: Range<&[u8]>,
        way: Direction,
        visit: Visitor,
    ) -> io::Result<()> {
        let [start, end] = [range.start, range.end].map(|key| table.key(key));
        let bounds = (Bound::Included(start), Bound::Excluded(end));
        for (key, value) in way.order(self.records.range::<_, Vec<u8>>(bounds)) {
            if visit(&key[1..], value)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn set(&mut self, table: Table, key: &[u8], value: Option<Bytes>) {
        self.replace(table.key(key), value);
    }

    fn changed(&mut self, index: Index) {
        if self.metered.replace(self.extent) != Some(self.extent) {
            (self.meter)(Applied { index, extent: self.extent });
        }
    }

    fn view(&self, tables: RangeInclusive<Table>) -> View {
        let (frozen, last_table) = (self.records.clone(), *tables.end() as u8);
        let mut start = Bound::Included(tables.start().key(&[]));
        Box::new(std::iter::from_fn(move || {
            let mut rest = frozen.range::<_, Vec<u8>>((start.as_ref(), Bound::Unbounded));
            let (key, value) = rest.next().filter(|(key, _)| key[0] <= last_table)?;
            start = Bound::Excluded(key.clone());
            Some(Ok((key.clone(), value.clone())))
        }))
    }

    fn snapshot(&self) -> Snapshot {
        let frozen = self.records.clone();
        Snapshot::stream(move |out| {
            let mut writer = snapshot::Writer::new(out)?;
            frozen.iter().try_for_each(|(key, value)| writer.record(key, value))?;
            writer.finish()
        })
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        let mut reader = snapshot::Reader::new(snapshot)?;
        (self.records, self.extent, self.metered) = Default::default();
        while let Some((key, value)) = reader.next_record()? {
            self.replace(key, Some(value));
        }
        Ok(())
    }
}
