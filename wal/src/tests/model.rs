//! A plain model of the log, and random batches that are valid for it.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;

use crate::{Batch, GroupId, Index, ReadError, Wal};

const GROUPS: u64 = 24;

/// What one group should hold.
#[derive(Clone, Default, PartialEq)]
struct Log {
    state: Bytes,
    snapshot: Option<Bytes>,
    compacted: u64,
    entries: Vec<Bytes>,
}

/// What the whole log should hold.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Model {
    logs: BTreeMap<GroupId, Log>,
    tombstones: BTreeMap<GroupId, Bytes>,
}

fn blob(random: &mut Rng, size: usize) -> Bytes {
    let mut blob = random.u64(..).to_le_bytes().repeat(size.div_ceil(8));
    blob.truncate(size);
    blob.into()
}

impl Model {
    /// Builds the model of what `wal` holds, by reads of random size.
    pub(super) fn of(wal: &Wal, random: &mut Rng) -> Result<Self, ReadError> {
        let mut model = Self::default();
        for id in wal.groups() {
            let info = wal.group(id).expect("a listed group exists");
            let mut entries = Vec::new();
            while let from = info.compacted.0 + 1 + entries.len() as u64
                && from <= info.last.0
            {
                let through = random.u64(from..=info.last.0 + 1);
                let read = wal.read(id, Index(from), Index(through), random.usize(..20_000))?;
                assert!((1..=through - from + 1).contains(&(read.len() as u64)));
                entries.extend(read);
            }
            let (state, snapshot, compacted) = (info.state, info.snapshot, info.compacted.0);
            model.logs.insert(id, Log { state, snapshot, compacted, entries });
        }
        model.tombstones =
            (0..GROUPS).map(GroupId).filter_map(|id| Some((id, wal.tombstone(id)?))).collect();
        Ok(model)
    }

    /// Makes a random batch, and applies its changes to the model.
    pub(super) fn random_batch(&mut self, random: &mut Rng) -> Batch {
        let mut batch = Batch::default();
        if random.u8(..25) == 0 {
            // This writes to enough segments for a checkpoint to sync the whole file system.
            for id in (0..GROUPS).map(GroupId) {
                self.set_state(&mut batch, id, random);
                self.append(&mut batch, id, blob(random, 4200));
            }
        }
        for _ in 0..random.usize(..6) {
            let groups = if random.u8(..4) == 0 { GROUPS } else { 3 };
            self.random_change(&mut batch, GroupId(random.u64(..groups)), random);
        }
        batch
    }

    fn set_state(&mut self, batch: &mut Batch, id: GroupId, random: &mut Rng) {
        let size = random.usize(..40);
        let state = blob(random, size);
        batch.set_state(id, &state);
        self.logs.entry(id).or_default().state = state;
    }

    fn append(&mut self, batch: &mut Batch, id: GroupId, entry: Bytes) {
        let log = self.logs.get_mut(&id).unwrap();
        let (head, rest) = entry.split_at(entry.len() / 3);
        batch.append(id, Index(log.compacted + log.entries.len() as u64 + 1), &[head, rest]);
        log.entries.push(entry);
    }

    fn random_change(&mut self, batch: &mut Batch, id: GroupId, random: &mut Rng) {
        let choice = random.u8(..40);
        if choice == 0 {
            let tombstone = blob(random, 9);
            batch.remove(id, &tombstone);
            self.logs.remove(&id);
            self.tombstones.insert(id, tombstone);
            return;
        }
        let Some(log) = self.logs.get_mut(&id).filter(|_| choice > 3) else {
            return self.set_state(batch, id, random);
        };
        let count = random.usize(..=log.entries.len());
        match choice {
            4 => {
                log.compacted = random.u64(..300);
                log.entries.clear();
                batch.reset(id, Index(log.compacted));
            }
            5..=6 => {
                let size = random.usize(..3000);
                batch.set_snapshot(id, log.snapshot.insert(blob(random, size)));
            }
            7..=10 => {
                log.entries.truncate(count);
                batch.truncate(id, Index(log.compacted + count as u64));
            }
            11..=15 => {
                let count = if choice == 11 { log.entries.len() } else { count };
                log.entries.drain(..count);
                log.compacted += count as u64;
                batch.compact(id, Index(log.compacted));
            }
            16..=27 => {
                let first = Index(log.compacted + log.entries.len() as u64 + 1);
                let sizes: Vec<_> = (0..random.usize(2..7)).map(|_| random.usize(..300)).collect();
                let parts: Vec<_> = sizes.into_iter().map(|size| blob(random, size)).collect();
                let (prefix, suffixes) = parts.split_first().unwrap();
                let ends = parts.iter().scan(0, |end, part| {
                    *end += part.len() as u32;
                    Some(*end)
                });
                batch.append_run(
                    id,
                    first,
                    prefix,
                    &parts.concat().into(),
                    &ends.collect::<Vec<_>>(),
                );
                log.entries
                    .extend(suffixes.iter().map(|suffix| [&prefix[..], suffix].concat().into()));
            }
            _ => {
                for _ in 0..random.usize(1..5) {
                    let limit = [1, 100, 100, 1500, 6000][random.usize(..5)];
                    let size = random.usize(..limit);
                    self.append(batch, id, blob(random, size));
                }
            }
        }
    }
}
