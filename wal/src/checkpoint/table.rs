//! The checkpoint file: checksummed records of groups and tombstones. A group's last record wins.
//!
//! A checkpoint appends records for what changed, so its cost does not grow with the idle groups.
//! Once half of the file is outdated, the next generation is written in its place. Only the bytes
//! that the control file vouches for are read, so a bad record is always damage.

use bytes::Bytes;

use crate::codec::{Decoder, Encode};
use crate::control::TableExtent;
use crate::fs::{NamedFile, NamedFolder};
use crate::group::Group;
use crate::segment::{self, Segment};
use crate::table::{Delta, Packed, Table};
use crate::{Error, GroupId, Index};

pub(crate) const PREFIX: &str = "checkpoint-";
const MAGIC: &[u8; 8] = b"RSWALCKP";
const GROUP: u8 = 1;
const REMOVED: u8 = 2;
const TOMBSTONE: u8 = 3;
const BUFFER_BYTES: usize = 1 << 20;
/// How much outdated content a file may hold beyond its live size. Less is not worth a new file.
const SLACK_BYTES: u64 = 32 << 10;

pub(crate) fn file_name(extent: TableExtent) -> String {
    format!("{PREFIX}{}", extent.generation)
}

/// Loads the published part of the checkpoint file.
pub(crate) fn read(folder: &NamedFolder, extent: TableExtent) -> Result<Table, Error> {
    let mut table = Table::default();
    if extent.size == 0 {
        return Ok(table);
    }
    let file = folder.open(&file_name(extent), extent.size)?;
    let content = file.read(0, extent.size as usize)?;
    let mut records = Decoder(&content);
    records.stamp(MAGIC, file.path())?;
    while !records.0.is_empty() {
        let offset = (content.len() - records.0.len()) as u64;
        apply_record(&mut records, &mut table)
            .ok_or_else(|| Error::damaged(file.path(), offset, "a record fails its checks"))?;
    }
    Ok(table)
}

fn apply_record(records: &mut Decoder<'_>, table: &mut Table) -> Option<()> {
    let (length, checksum) = (records.fixed_u32()?, records.fixed_u32()?);
    let body = records.bytes(length as usize).filter(|body| crc32fast::hash(body) == checksum)?;
    let mut fields = Decoder(body);
    let (tag, id) = (fields.byte()?, GroupId(fields.number()?));
    match tag {
        GROUP => table.set(id, Some(Packed::check(std::mem::take(&mut fields.0))?)),
        REMOVED => table.set(id, None),
        TOMBSTONE => drop(table.tombstones.insert(id, Bytes::copy_from_slice(fields.blob()?))),
        _ => return None,
    }
    fields.0.is_empty().then_some(())
}

pub(crate) fn encode_group(fields: &mut Vec<u8>, group: &Group) {
    fields.put_blob(&group.state);
    fields.push(group.snapshot.is_some().into());
    group.snapshot.iter().for_each(|snapshot| fields.put_blob(snapshot));
    fields.push(group.out_of_order.is_some().into());
    group.out_of_order.iter().for_each(|index| fields.put_number(index.0));
    fields.put_number(group.compacted.0);
    fields.put_number(group.last.0);
    fields.put_blob(&group.tail);
    fields.put_number(group.segments.len() as u64);
    for segment in &group.segments {
        fields.put_number(segment.serial);
        fields.put_number(segment.capacity as u64);
        fields.put_number(segment.start as u64);
        fields.put_number(segment.end as u64);
        fields.put_number(segment.first.0);
        fields.put_number(segment.last.0);
        fields.push(segment.is_sealed.into());
    }
}

/// Decodes a group, and checks that its indexes are consistent. Its blobs are slices of `encoded`.
pub(crate) fn decode_group(encoded: &Bytes) -> Option<Group> {
    let fields = &mut Decoder(encoded);
    let blob = |fields: &mut Decoder<'_>| fields.blob().map(|blob| encoded.slice_ref(blob));
    let mut group = Group {
        state: blob(fields)?,
        snapshot: if fields.byte()? == 0 { None } else { Some(blob(fields)?) },
        out_of_order: if fields.byte()? == 0 { None } else { Some(Index(fields.number()?)) },
        compacted: Index(fields.number()?),
        last: Index(fields.number()?),
        tail: blob(fields)?,
        segments: (0..fields.number()?).map(|_| decode_segment(fields)).collect::<Option<_>>()?,
    };
    group.segments.shrink_to_fit();

    // The segments and the tail must cover exactly the entries up to `last`, with no gap. The rest of
    // the crate does arithmetic that relies on this.
    let mut covered = group.compacted;
    for (position, segment) in group.segments.iter().enumerate() {
        let before = Index(segment.first.0.checked_sub(1)?);
        let follows = before == covered || (position == 0 && before < covered);
        covered = (follows && covered < segment.last).then_some(segment.last)?;
    }
    let last = covered.0.checked_add(group.tail_entries().count() as u64)?;
    (last == group.last.0 && fields.0.is_empty()).then_some(group)
}

/// The size of an encoded group's tail, and whether the group has segments.
pub(crate) fn outline(encoded: &[u8]) -> Option<(usize, bool)> {
    let mut fields = Decoder(encoded);
    fields.blob()?;
    if fields.byte()? != 0 {
        fields.blob()?;
    }
    let numbers = if fields.byte()? != 0 { 3 } else { 2 };
    (0..numbers).try_for_each(|_| fields.number().map(drop))?;
    Some((fields.blob()?.len(), fields.number()? > 0))
}

fn decode_segment(fields: &mut Decoder<'_>) -> Option<Segment> {
    let segment = Segment {
        serial: fields.number()?,
        capacity: fields.size()?,
        start: fields.size()?,
        end: fields.size()?,
        first: Index(fields.number()?),
        last: Index(fields.number()?),
        is_sealed: fields.byte()? != 0,
    };
    let offsets =
        [segment::HEADER_BYTES, segment.start, segment.end, segment.capacity, u32::MAX as usize];
    let fits = offsets.is_sorted()
        && segment.last.0.checked_sub(segment.first.0)? < (segment.end - segment.start) as u64;
    fits.then_some(segment)
}

/// The groups that there are once `delta` is applied.
fn merged_groups<'a>(
    table: &'a Table,
    delta: &'a Delta,
) -> impl Iterator<Item = (GroupId, &'a Packed)> {
    let unchanged = table.iter().filter(|(id, _)| !delta.groups.contains_key(id));
    unchanged.chain(delta.groups.iter().filter_map(|(id, group)| Some((*id, group.as_ref()?))))
}

/// Whether appending `delta` would leave the file more than half outdated.
pub(super) fn is_due_for_rewrite(extent: TableExtent, table: &Table, delta: &Delta) -> bool {
    // The overhead of one record, overestimated so that a file which has just been rewritten is not
    // due.
    const RECORD_BYTES: usize = 24;
    let record_bytes = |group: &Packed| RECORD_BYTES + group.fields().len();
    let tombstones = table.tombstones.values().chain(delta.tombstones.values());
    let appended: usize = delta.groups.values().flatten().map(record_bytes).sum();
    let replaced: usize =
        delta.groups.keys().filter_map(|id| table.packed(*id)).map(record_bytes).sum();
    let live = table.bytes() + table.len() * RECORD_BYTES + appended - replaced
        + tombstones.map(|tombstone| RECORD_BYTES + tombstone.len()).sum::<usize>();
    let (appended, live) = (appended as u64, live as u64);
    extent.size + appended > 2 * live + SLACK_BYTES
}

/// Writes records past the published end of a checkpoint file. It syncs nothing.
pub(super) struct TableWriter {
    file: NamedFile,
    extent: TableExtent,
    buffer: Vec<u8>,
}

impl TableWriter {
    /// Continues the file, or starts it if `extent` is empty.
    pub(super) fn new(folder: &NamedFolder, extent: TableExtent) -> Result<Self, Error> {
        let mut buffer = Vec::new();
        let file = if extent.size == 0 {
            buffer.put_stamp(MAGIC);
            folder.create(&file_name(extent))?
        } else {
            folder.open(&file_name(extent), extent.size)?
        };
        Ok(Self { file, extent, buffer })
    }

    /// Writes the records of `delta`, and those of `carried` that `delta` does not replace.
    pub(super) fn write(
        mut self,
        carried: &Table,
        delta: &Delta,
    ) -> Result<(NamedFile, TableExtent), Error> {
        for (id, group) in merged_groups(carried, delta) {
            self.record(GROUP, id, |fields| fields.extend_from_slice(group.fields()))?;
        }
        for (&id, _) in delta.groups.iter().filter(|(_, group)| group.is_none()) {
            self.record(REMOVED, id, |_| {})?;
        }
        for (&id, tombstone) in carried.tombstones.iter().chain(&delta.tombstones) {
            self.record(TOMBSTONE, id, |fields| fields.put_blob(tombstone))?;
        }
        self.flush()?;
        Ok((self.file, self.extent))
    }

    fn record(
        &mut self,
        tag: u8,
        id: GroupId,
        encode: impl FnOnce(&mut Vec<u8>),
    ) -> Result<(), Error> {
        let start = self.buffer.len();
        self.buffer.extend_from_slice(&[0; 8]);
        self.buffer.push(tag);
        self.buffer.put_number(id.0);
        encode(&mut self.buffer);
        let (prefix, body) = self.buffer[start..].split_at_mut(8);
        prefix[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        prefix[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        if self.buffer.len() >= BUFFER_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.file.write(self.extent.size, &self.buffer)?;
        self.extent.size += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }
}
