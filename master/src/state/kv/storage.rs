//! Where a partition keeps its tables: the trait that both engines have, and the disk engine's side of it.

use std::io::{self, Read};
use std::ops::{ControlFlow, Range};

use raftstore::{Bytes, Index, Snapshot};

use crate::store::{Direction, Period, Space, Table};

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

    /// Calls `visit` for each key of a table in `range`, until `visit` breaks. Kept replies cannot be walked.
    fn walk(
        &self,
        table: Table,
        range: Range<&[u8]>,
        way: Direction,
        visit: Visitor,
    ) -> io::Result<()>;

    /// Stores a value, or with `None` removes the key.
    fn set(&mut self, table: Table, key: &[u8], value: Option<Bytes>);

    fn remove_period(&mut self, period: Period);

    /// Tells the engine that its contents reflect the log up to `index`, after a change or a restore.
    /// The memory engine then reports its size.
    fn changed(&mut self, _index: Index) {}

    /// The records from `start`, which begins with its table's number, to the end of the table `last`.
    fn view(&self, start: &[u8], last: Table) -> View;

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

    fn remove_period(&mut self, period: Period) {
        self.remove_period(period);
    }

    fn view(&self, start: &[u8], last: Table) -> View {
        Box::new(self.view(start, last))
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
