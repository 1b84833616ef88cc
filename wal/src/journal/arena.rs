//! The memory that holds frames until their checkpoint.
//!
//! A checkpoint frees half of the journal's frames at once. An allocator hands so much back to the
//! kernel, which must then zero every page again, so the blocks are reused here instead.

use std::collections::VecDeque;
use std::iter;

use bytes::{Bytes, BytesMut};

const BLOCK_BYTES: usize = 1 << 20;

/// A queue of large blocks of memory, from which frames are cut in order.
#[derive(Default)]
pub(super) struct Arena {
    /// The unused end of each block, oldest first. Frames are dropped in that order too.
    blocks: VecDeque<BytesMut>,
    block_bytes: usize,
}

impl Arena {
    /// An empty buffer with room for `bytes`. What is split off it stays in the arena's block.
    pub(super) fn room(&mut self, bytes: usize) -> &mut BytesMut {
        if self.blocks.back().is_none_or(|block| block.capacity() < bytes) {
            // Blocks do not shrink while the log is busy, so a free one soon fits any frame.
            self.block_bytes = self.block_bytes.max(bytes.next_power_of_two()).max(BLOCK_BYTES);
            let size = self.block_bytes;
            // All free blocks that are too small are dropped. If each were replaced by a larger one, their
            // number would stay, and the memory would grow with their size.
            let free = || self.blocks.pop_front_if(|oldest| oldest.try_reclaim(BLOCK_BYTES));
            let fitting = iter::from_fn(free).find_map(|mut it| it.try_reclaim(size).then_some(it));
            self.blocks.push_back(fitting.unwrap_or_else(|| BytesMut::with_capacity(size)));
        }
        self.blocks.back_mut().expect("there is a block with room")
    }

    /// Copies `bytes` into the arena.
    pub(super) fn keep(&mut self, bytes: &[u8]) -> Bytes {
        let room = self.room(bytes.len());
        room.extend_from_slice(bytes);
        room.split().freeze()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_reused_only_when_all_its_frames_have_gone() {
        let mut arena = Arena::default();
        let mut frame = |byte| arena.keep(&vec![byte; BLOCK_BYTES / 2 + 1]);
        let (first, second) = (frame(1), frame(2));
        let start = first.as_ptr();
        assert_ne!(second.as_ptr(), start);
        drop(first);
        assert_eq!(frame(3).as_ptr(), start);
        assert!(second.iter().all(|byte| *byte == 2));
    }

    #[test]
    fn one_large_frame_does_not_multiply_the_memory() {
        let mut arena = Arena::default();
        let mut frames =
            |count, bytes| Vec::from_iter((0..count).map(|_| arena.keep(&vec![0; bytes])));
        drop(frames(16, BLOCK_BYTES));
        drop(frames(1, 8 * BLOCK_BYTES));
        (0..10).for_each(|_| drop(frames(16, BLOCK_BYTES)));
        assert!(arena.blocks.len() <= 3, "{} blocks of 8 MiB hold 16 MiB", arena.blocks.len());
    }
}
