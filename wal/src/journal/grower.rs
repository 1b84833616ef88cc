//! The thread that adds and drops journal files. It works ahead, so that the writer usually finds a
//! spare file when it has filled one.
//!
//! A file is durable before the control file lists it, and is taken off that list before it is
//! unlinked. So recovery finds every file that is listed.

use std::time::Duration;

use super::frame::{BLOCK_BYTES, gap_to_block};
use super::pool::Job;
use super::{JournalFile, file_name};
use crate::Error;
use crate::control::JournalExtent;
use crate::handle::Shared;
use crate::health::Shortage;

const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// Zeros are synced in pieces of this size, so that the writer's syncs queue behind only one.
const PIECE_BYTES: u64 = 1 << 20;

pub(crate) fn run(shared: &Shared) {
    while let Some(job) = shared.pool.next_job() {
        let is_urgent = matches!(job, Job::Add { is_urgent: true, .. });
        let outcome = match job {
            Job::Add { size, .. } => add(shared, size),
            Job::Drop(file) => drop_file(shared, file),
            Job::Recover => Ok(()),
        };
        let is_short = is_urgent && outcome.as_ref().is_err_and(Error::is_out_of_space);
        shared.health.set_shortage(Shortage::Journal, is_short);
        match outcome {
            Ok(()) => {}
            Err(error) if error.is_fatal() => return shared.fail(&error),
            Err(error) => {
                tracing::warn!(%error, "the journal cannot grow");
                shared.pool.failed_to_grow(RETRY_PAUSE);
            }
        }
    }
}

fn add(shared: &Shared, size: u64) -> Result<(), Error> {
    let listed = shared.control.manifest().journal;
    let mut extent = JournalExtent { number: 0, size };
    while listed.iter().any(|other| other.number == extent.number) {
        extent.number += 1;
    }
    let file =
        write_out(shared, extent).inspect_err(|_| shared.folder.discard(&file_name(extent)))?;
    shared.control.publish(|manifest| manifest.journal.push(extent))?;
    shared.pool.add(file);
    Ok(())
}

/// Makes a journal file, fills it with zeros, and makes it durable.
fn write_out(shared: &Shared, extent: JournalExtent) -> Result<JournalFile, Error> {
    let file = shared.folder.create(&file_name(extent))?;
    file.allocate(extent.size)?;
    file.bypass_cache();
    // The first write to a block that is only allocated changes the file's metadata. Writing zeros here
    // spares the writer's syncs that work.
    let piece = PIECE_BYTES.min(extent.size) as usize;
    // A write that bypasses the page cache must come from a block boundary in memory.
    let memory = vec![0; piece + BLOCK_BYTES];
    let zeros = &memory[gap_to_block(&memory)..][..piece];
    for offset in (0..extent.size).step_by(zeros.len()) {
        file.write(offset, &zeros[..PIECE_BYTES.min(extent.size - offset) as usize])?;
        file.sync()?;
    }
    shared.folder.sync()?;
    Ok(JournalFile::new(extent, file))
}

fn drop_file(shared: &Shared, file: JournalFile) -> Result<(), Error> {
    shared.control.publish(|manifest| manifest.journal.retain(|other| *other != file.extent))?;
    shared.folder.discard(&file_name(file.extent));
    Ok(())
}
