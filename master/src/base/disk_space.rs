//! Measures a file system, derives thresholds from its size, and lets a writer claim free space.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

const MAX_RESERVE_BYTES: u64 = 64 << 20;

/// The sum of all live [`Claim`]s in this process.
static CLAIMED_BYTES: AtomicU64 = AtomicU64::new(0);

/// The size and the free space of a file system, when it was measured.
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

    /// The size of the disk reserve: the space that a node holds back, to release when the disk fills.
    pub(crate) fn reserve_bytes(self) -> u64 {
        (self.total_bytes / 8).min(MAX_RESERVE_BYTES)
    }

    /// Whether about `bytes` can be written, with a margin for the bookkeeping that goes with them. A
    /// file system that does not report its size is assumed to have room.
    pub(crate) fn fits(self, bytes: u64) -> bool {
        self.total_bytes == 0 || self.free_bytes >= bytes + self.margin_bytes()
    }

    /// How much background work may write. It leaves the claims, and what deletes need of the reserve.
    pub(crate) fn spare_bytes(self) -> u64 {
        let kept = self.reserve_bytes() / 2 + self.margin_bytes() + Claim::total_bytes();
        if self.total_bytes == 0 { u64::MAX / 2 } else { self.free_bytes.saturating_sub(kept) }
    }

    fn margin_bytes(self) -> u64 {
        self.reserve_bytes() / 8
    }
}

/// Whether a write has failed because the disk, or the user's quota on it, is full.
pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// A claim on disk space that is about to be written. The Raft log leaves that much free until the
/// claim is dropped.
pub(crate) struct Claim(u64);

impl Claim {
    /// Claims `bytes` and a margin, or returns `None` if the disk of `folder` has no room. It blocks.
    pub(crate) fn stake(folder: &Path, bytes: u64) -> io::Result<Option<Self>> {
        let claim = Self(bytes + DiskSpace::of(folder)?.margin_bytes());
        CLAIMED_BYTES.fetch_add(claim.0, SeqCst);
        // Measure after registering the claim. In the other order, the log could use the room in
        // between.
        Ok(DiskSpace::of(folder)?.fits(bytes).then_some(claim))
    }

    /// The bytes that are claimed at present, which the log must leave free.
    pub(crate) fn total_bytes() -> u64 {
        CLAIMED_BYTES.load(SeqCst)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED_BYTES.fetch_sub(self.0, SeqCst);
    }
}
