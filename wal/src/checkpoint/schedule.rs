//! The thread that decides when to checkpoint.
//!
//! Later is cheaper, since more entries will have been compacted. So it waits until the journal
//! needs room or the log goes quiet, and after a quiet checkpoint it sleeps with no timer.

use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;

use super::Scope;
use crate::CheckpointGuard;
use crate::handle::Shared;

const TICK: Duration = Duration::from_millis(500);
const QUIET_AFTER: Duration = Duration::from_secs(2);
/// How often the journal is looked at while the log's owner compacts ahead of a checkpoint.
const PRESSURE_POLL: Duration = Duration::from_millis(5);
/// How long the owner gets to apply the entries before a checkpoint's mark, so that it can compact them.
const APPLYING_TIME: Duration = Duration::from_millis(150);
/// A trickle of writes must not put off giving disk back for ever.
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);

/// Elections set the states of many groups, a few bytes for each. The overlay would then grow to several
/// times the journal's size, and with no entries to compact, waiting gains nothing.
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
            // On a full disk it is tried twice a second.
            Err(error) if was_full && error.is_out_of_space() => {}
            Err(error) => tracing::warn!(%error, "a checkpoint failed"),
        }
    }
}

/// A checkpoint is due when half of the journal is filled. The first wait here ends early when three
/// quarters are, which leaves room for the compactions, and the second when the writer has no room.
fn let_owner_compact(shared: &Shared) {
    let started = Instant::now();
    while started.elapsed() < APPLYING_TIME && !shared.pool.is_pressed(6) {
        thread::sleep(PRESSURE_POLL);
    }
    let (_pending, prepared) = crossbeam_channel::bounded(0);
    (shared.before_checkpoint)(CheckpointGuard { _pending });
    while started.elapsed() < TICK
        && !shared.pool.is_pressed(8)
        && prepared.recv_timeout(PRESSURE_POLL) == Err(RecvTimeoutError::Timeout)
    {}
}
