//! The ordered streams of frames within a link.
//!
//! A channel is one unidirectional QUIC stream. It carries its tag byte and then frames, each after the
//! prefix that `link` describes. Each channel has its own flow control, and there is no order between
//! channels.

/// How many workers a node may have, each with channels of its own.
pub(crate) const MAX_WORKERS: u8 = 16;

/// The priority of a snapshot's stream, which is below that of every channel.
pub(super) const SNAPSHOT_PRIORITY: i32 = -1;

/// The channel on which a frame travels. The number is the sending worker, and is below
/// [`MAX_WORKERS`].
///
/// One stream delivers in order, so a large frame holds up all that is behind it. Large entries,
/// requests and replies therefore have channels of their own, which the others overtake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    /// Heartbeats and votes: sent first, and read whatever else is waiting.
    Urgent,
    /// Lanes, appends, read confirmations and inline snapshots.
    Log(u8),
    /// Forwarded requests and their answers.
    Requests(u8),
    /// Appends that hold a large entry.
    BulkLog(u8),
    /// Large forwarded requests and answers.
    BulkRequests(u8),
}

impl Channel {
    /// The kinds of which each worker has one, in the order of their tags.
    const KINDS: [fn(u8) -> Self; 4] =
        [Self::Log, Self::Requests, Self::BulkLog, Self::BulkRequests];
    pub(super) const KIND_COUNT: usize = Self::KINDS.len();
    pub(super) const COUNT: usize = 1 + Self::KIND_COUNT * MAX_WORKERS as usize;

    /// The position of the channel's kind in `KINDS`, and its worker. The urgent channel has neither.
    pub(super) fn kind(self) -> Option<(u8, u8)> {
        match self {
            Self::Urgent => None,
            Self::Log(worker) => Some((0, worker)),
            Self::Requests(worker) => Some((1, worker)),
            Self::BulkLog(worker) => Some((2, worker)),
            Self::BulkRequests(worker) => Some((3, worker)),
        }
    }

    /// The byte that opens the channel's stream. It is below `COUNT`, so it also serves as an array
    /// index.
    pub(super) fn tag(self) -> u8 {
        self.kind().map_or(0, |(kind, worker)| {
            assert!(worker < MAX_WORKERS, "there is no channel {self:?}");
            1 + kind * MAX_WORKERS + worker
        })
    }

    pub(super) fn from_tag(tag: u8) -> Option<Self> {
        let Some(index) = tag.checked_sub(1) else {
            return Some(Self::Urgent);
        };
        Some(Self::KINDS.get(usize::from(index / MAX_WORKERS))?(index % MAX_WORKERS))
    }

    pub(crate) const fn max_frame_bytes(self) -> usize {
        match self {
            Self::Urgent => 4 << 20,
            _ => 40 << 20,
        }
    }

    pub(super) fn check_length(self, length: usize) -> Result<(), OversizedFrame> {
        if length > self.max_frame_bytes() {
            return Err(OversizedFrame { channel: self, length });
        }
        Ok(())
    }

    /// The priority of the channel's stream. QUIC sends higher priorities first.
    pub(super) fn priority(self) -> i32 {
        match self {
            Self::Urgent => 3,
            Self::Log(_) | Self::Requests(_) => 2,
            // Large entries that are already in a log are replicated before more large requests are
            // sent.
            Self::BulkLog(_) => 1,
            Self::BulkRequests(_) => 0,
        }
    }
}

/// The error for a frame that is longer than its channel allows.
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
            .chain((0..16).map(Channel::BulkLog))
            .chain((0..16).map(Channel::BulkRequests))
            .collect();
        for tag in 0..=u8::MAX {
            let channel = Channel::from_tag(tag);
            assert_eq!(channel, expected.get(usize::from(tag)).copied());
            assert!(channel.is_none_or(|channel| channel.tag() == tag));
        }
    }
}
