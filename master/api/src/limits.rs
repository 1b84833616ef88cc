//! The limits on what a request may hold. The server refuses anything beyond them.

/// The most bytes in a key, or in the name of a lock or a sequence.
pub const MAX_KEY_BYTES: usize = 4 << 10;
/// The most bytes in a value.
pub const MAX_VALUE_BYTES: usize = 4 << 20;
/// The most items in a page, and the most operations in a batch.
pub const MAX_ITEMS: u32 = 10_000;
/// The most partitions that an atomic batch reaches.
pub const MAX_ATOMIC_PARTITIONS: usize = 1024;
/// The most prefixes that a batch checks, and the most ranges that an atomic batch deletes if it spans
/// partitions.
pub const MAX_CHECKED_RANGES: usize = 100;
/// The most bytes in a page or a batch, as JSON.
pub const MAX_JSON_BYTES: usize = 16 << 20;
/// The most bytes of values that a batch's gets return. In base64 they fit [`MAX_JSON_BYTES`].
pub const MAX_GOTTEN_BYTES: u32 = 11 << 20;
/// The most bytes in an `Idempotency-Key`.
pub const MAX_IDEMPOTENCY_KEY_BYTES: usize = 256;
/// The longest `timeout_ms`.
pub const MAX_TIMEOUT_MS: u64 = 600_000;
/// The most bytes in the owner of a lock.
pub const MAX_OWNER_BYTES: usize = 256;
/// The shortest and the longest lease of a lock.
pub const LEASE_MS: std::ops::RangeInclusive<u64> = 100..=86_400_000;
/// The shortest and the longest time until a key expires.
pub const TTL_MS: std::ops::RangeInclusive<u64> = 100..=366 * 86_400_000;
/// The longest that a request waits for a lock.
pub const MAX_WAIT_MS: u64 = 86_400_000;
/// The most requests that wait for one lock.
pub const MAX_WAITERS_PER_LOCK: usize = 1000;
/// The most requests that wait for locks through one node.
pub const MAX_WAITERS: usize = 2000;
/// The most watches on one node.
pub const MAX_WATCHERS: usize = 8000;
/// The most partitions that a watch spans.
pub const MAX_WATCHED_PARTITIONS: usize = 1024;
/// The most bytes in a watch's cursor.
pub const MAX_WATCH_CURSOR_BYTES: usize = 48 << 10;
/// The most ids that one request takes from a sequence.
pub const MAX_SEQUENCE_COUNT: u32 = 1_000_000;
/// The most partitions in a volume.
pub const MAX_PARTITIONS: u32 = 100_000;
/// The most replicas of a partition.
pub const MAX_REPLICAS: u8 = 7;
/// The most bytes in the description of a volume or a user.
pub const MAX_DESCRIPTION_BYTES: usize = 1024;
/// The size at which a volume's partitions are split, unless the volume names another.
pub const DEFAULT_SPLIT_BYTES: u64 = 256 << 20;
/// The least size at which a volume may have its partitions split.
pub const MIN_SPLIT_BYTES: u64 = 64 << 10;
/// The greatest such size.
pub const MAX_SPLIT_BYTES: u64 = 1 << 40;
/// The most splits and merges that one volume has under way.
pub const MAX_HAND_OVERS: u32 = 64;
/// The most split keys that a volume is created with.
pub const MAX_SPLIT_KEYS: usize = 10_000;
