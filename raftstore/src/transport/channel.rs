//! The ordered streams of frames within a link.
//!
//! A channel is one unidirectional QUIC stream: its tag byte, then frames, each after its length
//! (`u32`, little-endian). Channels have flow control of their own, and no order between them.

/// How many workers a node may have, each with channels of its own.
pub(crate) const MAX_WORKERS: u8 = 16;

/// Below every channel's priority.
pub(super) const SNAPSHOT_PRIORITY: i32 = -1;

/// Where a frame travels. The number is the sending worker, and is below 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    /// Heartbeats and votes: sent first, and read whatever else is waiting.
    Urgent,
    Log(u8),
    Requests(u8),
}

impl Channel {
    pub(super) const COUNT: usize = 1 + 2 * MAX_WORKERS as usize;

    /// A number below `COUNT`.
    pub(super) fn tag(self) -> u8 {
        let (first, worker) = match self {
            Self::Urgent => return 0,
            Self::Log(worker) => (1, worker),
            Self::Requests(worker) => (1 + MAX_WORKERS, worker),
        };
        assert!(worker < MAX_WORKERS, "there is no channel {self:?}");
        first + worker
    }

    pub(super) fn from_tag(tag: u8) -> Option<Self> {
        let Some(index) = tag.checked_sub(1) else {
            return Some(Self::Urgent);
        };
        match index / MAX_WORKERS {
            0 => Some(Self::Log(index)),
            1 => Some(Self::Requests(index - MAX_WORKERS)),
            _ => None,
        }
    }

    pub(crate) const fn max_frame_bytes(self) -> usize {
        match self {
            Self::Urgent => 4 << 20,
            Self::Log(_) | Self::Requests(_) => 40 << 20,
        }
    }

    pub(super) fn check_length(self, length: usize) -> Result<(), OversizedFrame> {
        if length > self.max_frame_bytes() {
            return Err(OversizedFrame { channel: self, length });
        }
        Ok(())
    }

    pub(super) fn priority(self) -> i32 {
        match self {
            Self::Urgent => 1,
            Self::Log(_) | Self::Requests(_) => 0,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a frame of {length} bytes is over the {} that {channel:?} takes", channel.max_frame_bytes())]
pub(super) struct OversizedFrame {
    channel: Channel,
    length: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_are_pinned() {
        let expected: Vec<_> = (std::iter::once(Channel::Urgent))
            .chain((0..16).map(Channel::Log))
            .chain((0..16).map(Channel::Requests))
            .collect();
        for tag in 0..=u8::MAX {
            let channel = Channel::from_tag(tag);
            assert_eq!(channel, expected.get(usize::from(tag)).copied());
            assert!(channel.is_none_or(|channel| channel.tag() == tag));
        }
    }
}
