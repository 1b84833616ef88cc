//! Asking the processor for memory before it is needed.
//!
//! Thousands of groups do not fit in its cache, and each input touches a different one. Taken one
//! by one, the inputs would wait for main memory in turn; asked for ahead, the waits overlap.

/// How many inputs ahead to ask for a group, and then for what it points to. A processor drops
/// requests when it has too many, so they are spread out, one group for each input.
pub const FAR_AHEAD: usize = 6;
/// See [`FAR_AHEAD`].
pub const NEAR_AHEAD: usize = 3;

const CACHE_LINE_BYTES: usize = 64;

/// Starts loading `value` into the cache. It has no other effect.
pub fn prefetch<T>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    for offset in (0..size_of::<T>()).step_by(CACHE_LINE_BYTES) {
        branches::prefetch_write_data::<_, 0>(start.wrapping_add(offset));
    }
}

/// Starts loading the first cache line of `value`, whatever its size.
pub fn prefetch_start<T: ?Sized>(value: &T) {
    branches::prefetch_write_data::<_, 0>(std::ptr::from_ref(value).cast::<u8>());
}
