//! Time as the runtime reports it, and the timeouts and budgets that a shard runs under.
//!
//! The timeouts affect only how soon a group makes progress, and never its safety (thesis §3.9).

use std::ops::{Add, Sub};
use std::time::Duration;

/// A reading of the runtime's monotonic clock, which drives the timeouts and the partition clock.
/// Unlike the standard library's type, it is a plain number that a simulator can make up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant {
    nanoseconds: u64,
}

impl Instant {
    /// The moment at which the runtime started its clock.
    pub const START: Self = Self { nanoseconds: 0 };
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        let span = u64::try_from(span.as_nanos()).unwrap_or(u64::MAX);
        Self { nanoseconds: self.nanoseconds.saturating_add(span) }
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.nanoseconds.saturating_sub(earlier.nanoseconds))
    }
}

/// The timeouts of a node, and the budgets of one of its shards.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How often a node tells each peer that it is alive, and the shortest wait before a retry.
    pub heartbeat: Duration,
    /// How long a leader may be silent before its followers replace it.
    pub election_timeout: Duration,
    /// A leader ends an append once its entries reach this many bytes, so the last entry can take
    /// the append past this size.
    pub append_bytes: usize,
    /// A lane ends its block once the block holds this many bytes, and takes only smaller commands.
    pub block_bytes: usize,
    /// A command of this many bytes or more is large. It travels on a bulk channel, which small
    /// commands overtake.
    pub large_bytes: usize,
    /// The send window: the most entry bytes that one peer may leave unacknowledged. The bulk
    /// channel has a second window of this size. One group gets a quarter.
    pub window_bytes: usize,
    /// A lane may go on sending until a peer has left this many bytes unacknowledged. It is more
    /// than the window, so that a follower's brief pause does not push every group out of its lane.
    pub lane_bytes: usize,
    /// The most bytes of large forwarded requests that one peer may leave unanswered. Small
    /// requests get six times as many.
    pub forward_bytes: usize,
    /// The most entry bytes kept in memory for followers that lag. One group gets a quarter.
    pub cache_bytes: usize,
    /// The most elections that are under way at once, so that they do not flood the other nodes.
    pub campaigns: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_millis(100),
            election_timeout: Duration::from_secs(1),
            append_bytes: 512 << 10,
            block_bytes: 512 << 10,
            large_bytes: 128 << 10,
            window_bytes: 16 << 20,
            lane_bytes: 64 << 20,
            forward_bytes: 16 << 20,
            cache_bytes: 64 << 20,
            campaigns: 2048,
        }
    }
}

impl Settings {
    /// How long a journal, worker or state machine may have work and finish none before its
    /// replicas withdraw.
    pub fn stall_timeout(&self) -> Duration {
        self.election_timeout * 4
    }

    /// How long a leader waits for another append to carry its commit index, when `busy` groups
    /// have timers. The more groups share a shard's work, the longer each goes between appends, and
    /// the more it would cost to send a notice after each commit.
    pub(crate) fn commit_notice_delay(&self, busy: usize) -> Duration {
        let share = self.heartbeat.mul_f64(busy as f64 / 500.0);
        share.max(self.heartbeat / 4).min(self.election_timeout / 2)
    }

    /// How much longer to wait for a peer when `unsettled` groups are waiting too. Answers then
    /// queue behind each other, and retries at the usual pace would crowd out the very answers that
    /// they ask for. This keeps a shard's retries to about 5,000 a second.
    pub(crate) fn slack(&self, unsettled: u32) -> Duration {
        (Duration::from_micros(200) * unsettled).min(self.election_timeout * 10)
    }

    /// How long a member that is catching up may make no progress.
    pub(crate) fn catch_up_timeout(&self) -> Duration {
        self.election_timeout * 10
    }
}

/// How many entries a leader keeps for its followers, after its own state machine no longer needs
/// them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Retention {
    /// The allowance for a follower with no bond, so that a brief absence needs no snapshot.
    pub(crate) absent: u64,
    /// The allowance for a bonded follower, so that compaction does not outrun one that is catching
    /// up. If `absent` is larger, that applies instead.
    pub(crate) present: u64,
}
