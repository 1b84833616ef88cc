//! Walks a partition's keys, locks and sequences a few thousand at a time, so that its other work goes on.

use std::io;
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use crate::state::kv::region::Scope;
use crate::state::kv::storage::Storage;
use crate::state::kv::timers::Timers;
use crate::state::kv::{Span, records};
use crate::store::{Direction, Table};

/// The tables whose records lie at the points of their keys.
pub(super) const NAMED_TABLES: [Table; 5] =
    [Table::Keys, Table::Locks, Table::Sequences, Table::Expiries, Table::Queues];
/// How many records one step visits. It decides what a sweep does, so all replicas must agree on it.
const STEP_RECORDS: usize = 4096;

/// Where a walk goes on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// A position in [`NAMED_TABLES`].
    table: usize,
    name: Option<String>,
}

/// Visits the next records of `spans`, with their heads. Returns where to go on, unless it has reached the end.
pub(super) fn walk(
    storage: &dyn Storage,
    (spans, direction): (&[Span], Direction),
    from: &Cursor,
    mut visit: impl FnMut(Table, &str, &[u8]) -> io::Result<()>,
) -> io::Result<Option<Cursor>> {
    let (mut visits, mut next) = (0..STEP_RECORDS, None);
    for (position, table) in NAMED_TABLES.into_iter().enumerate().skip(from.table) {
        let reached = from.name.as_ref().filter(|_| position == from.table);
        for span in spans {
            let span = reached.map_or_else(|| span.clone(), |name| span.onward(name, direction));
            storage.walk(table, span.range(), direction, &mut |name, head| {
                let name = records::text(name)?;
                if visits.next().is_none() {
                    next = Some(Cursor { table: position, name: Some(name) });
                    return Ok(ControlFlow::Break(()));
                }
                visit(table, &name, head).map(ControlFlow::Continue)
            })?;
            if next.is_some() {
                return Ok(next);
            }
        }
    }
    Ok(None)
}

/// Removes some of the records that lie outside `owned`. Returns where to go on.
pub(in crate::state::kv) fn sweep(
    (storage, timers): (&mut dyn Storage, &mut Timers),
    owned: Scope,
    from: &Cursor,
) -> io::Result<Option<Cursor>> {
    let mut litter = Vec::new();
    let next =
        walk(storage, (&owned.spans_outside(), Direction::Forward), from, |table, name, _| {
            litter.extend((!owned.has(name.as_bytes())).then(|| (table, name.to_owned())));
            Ok(())
        })?;
    for (table, name) in litter {
        match table {
            Table::Locks => timers.locks.set(storage, &name, None)?,
            Table::Expiries => timers.expiries.set(storage, &name, None)?,
            _ => storage.set(table, name.as_bytes(), None),
        }
    }
    Ok(next)
}
