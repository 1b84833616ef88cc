//! Reads a group's entries: asks the catalog where they lie, and copies them out of segments and
//! memory.

use std::ops::{ControlFlow, RangeInclusive};

use bytes::Bytes;

use crate::catalog::{Catalog, Sources};
use crate::segment::{Segment, Segments};
use crate::{Error, GroupId, Index, ReadError};

pub(crate) fn read(
    catalog: &Catalog,
    segments: &Segments,
    id: GroupId,
    wanted: RangeInclusive<Index>,
    max_bytes: usize,
) -> Result<Vec<Bytes>, ReadError> {
    let locate = || catalog.locate(id, wanted.clone(), max_bytes);
    let mut sources = locate()?;
    loop {
        let (segment, error) = match copy_out(segments, id, &sources, wanted.clone(), max_bytes) {
            Ok(entries) => return Ok(entries),
            Err(failure) => failure,
        };
        // A checkpoint may have unlinked the segment during the read, which is not damage. So the error
        // counts only if the catalog still lists the same segment.
        sources = locate()?;
        if sources
            .segments
            .iter()
            .any(|other| (other.serial, other.start) == (segment.serial, segment.start))
        {
            return Err(ReadError::Damaged(error));
        }
    }
}

/// Copies entries from `sources`, up to `max_bytes` but at least one. An error comes with the segment
/// that could not be read.
fn copy_out(
    segments: &Segments,
    id: GroupId,
    sources: &Sources,
    wanted: RangeInclusive<Index>,
    max_bytes: usize,
) -> Result<Vec<Bytes>, (Segment, Error)> {
    let mut entries = Vec::new();
    let mut bytes = 0;
    let mut take = |entry: Bytes| {
        bytes += entry.len();
        if bytes <= max_bytes || entries.is_empty() {
            entries.push(entry);
        }
        if bytes <= max_bytes { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    for segment in &sources.segments {
        let flow = segments.read(id, segment, wanted.clone(), &mut take);
        if flow.map_err(|error| (*segment, error))?.is_break() {
            return Ok(entries);
        }
    }
    let _ = sources.in_memory.iter().try_for_each(|entry| take(entry.clone()));
    Ok(entries)
}
