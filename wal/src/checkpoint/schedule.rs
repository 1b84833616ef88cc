//! The thread that decides when to checkpoint.
//!
//! A later checkpoint is cheaper, because more entries will have been compacted. So the thread waits
//! until the journal needs room or the log goes quiet. After the checkpoint of a quiet log, it sleeps
//! with no timer until the next write.

use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;

use super::Scope;
use crate::CheckpointGuard;
use crate::handle::Shared;

/// How often the thread looks at the journal, and the longest that a checkpoint waits for compactions.
const TICK: Duration = Duration::from_millis(500);
/// A log counts as quiet after this long with no write.
const QUIET_AFTER: Duration = Duration::from_secs(2);
/// How often the journal is looked at while the log's owner compacts ahead of a checkpoint.
const PRESSURE_POLL: Duration = Duration::from_millis(5);
/// How long the owner gets to apply the entries before a checkpoint's mark, so that it can compact them.
const APPLYING_TIME: Duration = Duration::from_millis(150);
/// The longest time between checkpoints while writes go on. Without it, a trickle of writes could put
/// off giving disk back for ever.
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);

/// A checkpoint is due once group states have been set this many times. Elections set the states of
/// many groups, with a few bytes of journal for each, so the overlay would grow to several times the
/// journal's size. With no entries to compact, waiting gains nothing.
const MOST_STATES: usize = 1 << 16;

pub(crate) fn run(shared: &Shared) {
    let mut seen = shared.pool.end();
    let mut last_write = Instant::now();
    let mut last_checkpoint = Instant::now();
    while let Some(progress) = shared.pool.watch(TICK) {
        if progress.end != seen {
            seen = progress.end;
            last_write = Instant::now();
        }
        let is_quiet = last_write.elapsed() >= QUIET_AFTER;
        let was_full = shared.health.is_full();
        // This indexes the new frames too, so that a reader finds few of them left to do.
        let is_crowded = shared.catalog.overlay().states >= MOST_STATES;
        let is_due = is_quiet
            || is_crowded
            || progress.needs_room
            || was_full
            || last_checkpoint.elapsed() >= LONGEST_INTERVAL;
        if !is_due {
            continue;
        }
        let wait = || {
            if !is_quiet && !was_full && (progress.needs_room || !is_crowded) {
                let_owner_compact(shared);
            }
        };
        match super::run(shared, if is_quiet { Scope::Thorough } else { Scope::Quick }, wait) {
            Ok(()) if is_quiet => {
                shared.pool.shrink();
                shared.pool.sleep_at(seen);
                last_checkpoint = Instant::now();
            }
            Ok(()) => last_checkpoint = Instant::now(),
            // On a full disk the checkpoint is retried twice a second, which is too often to log.
            Err(error) if was_full && error.is_out_of_space() => {}
            Err(error) => tracing::warn!(%error, "a checkpoint failed"),
        }
    }
}

/// Gives the log's owner time to apply entries, calls its hook, and waits for it to compact.
///
/// A checkpoint is due when half of the journal is filled. The wait for applying ends early when three
/// quarters are filled, which leaves room for the compactions. The wait for compacting ends early when
/// the writer has no room.
fn let_owner_compact(shared: &Shared) {
    let started = Instant::now();
    while started.elapsed() < APPLYING_TIME && !shared.pool.is_under_pressure(6) {
        thread::sleep(PRESSURE_POLL);
    }
    let (_pending, prepared) = crossbeam_channel::bounded(0);
    (shared.before_checkpoint)(CheckpointGuard { _pending });
    while started.elapsed() < TICK
        && !shared.pool.is_under_pressure(8)
        && prepared.recv_timeout(PRESSURE_POLL) == Err(RecvTimeoutError::Timeout)
    {}
}
