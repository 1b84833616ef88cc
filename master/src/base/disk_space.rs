//! The size of a file system, the thresholds that follow from it, and claims on what is free.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

const MAX_RESERVE_BYTES: u64 = 64 << 20;

static CLAIMED_BYTES: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Debug)]
pub(crate) struct DiskSpace {
    pub(crate) total_bytes: u64,
    pub(crate) free_bytes: u64,
}

impl DiskSpace {
    /// Measures the file system that holds `folder`. It blocks.
    pub(crate) fn of(folder: &Path) -> io::Result<Self> {
        let found = rustix::fs::statvfs(folder)?;
        let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
        Ok(Self { total_bytes: bytes(found.f_blocks), free_bytes: bytes(found.f_bavail) })
    }

    /// How much a node keeps back for when the disk is full.
    pub(crate) fn reserve_bytes(self) -> u64 {
        (self.total_bytes / 8).min(MAX_RESERVE_BYTES)
    }

    /// Whether about so much can be written, with a margin for the bookkeeping that goes with it.
    /// A file system that does not know its size is taken to have room.
    pub(crate) fn fits(self, bytes: u64) -> bool {
        self.total_bytes == 0 || self.free_bytes >= bytes + self.margin_bytes()
    }

    fn margin_bytes(self) -> u64 {
        self.reserve_bytes() / 8
    }
}

/// Room that is about to be written to, and that the log leaves free until this is dropped.
pub(crate) struct Claim(u64);

impl Claim {
    /// `None` if the disk of `folder` does not have it. It blocks.
    pub(crate) fn stake(folder: &Path, bytes: u64) -> io::Result<Option<Self>> {
        let claim = Self(bytes + DiskSpace::of(folder)?.margin_bytes());
        CLAIMED_BYTES.fetch_add(claim.0, SeqCst);
        // Measured after the claim, so that the log cannot take the room in between.
        Ok(DiskSpace::of(folder)?.fits(bytes).then_some(claim))
    }

    pub(crate) fn total_bytes() -> u64 {
        CLAIMED_BYTES.load(SeqCst)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED_BYTES.fetch_sub(self.0, SeqCst);
    }
}
