//! Asking the processor for memory before it is needed.
//!
//! Thousands of groups do not fit in its cache, and each input touches a different one. Taken one
//! by one, the inputs would wait for main memory in turn; announced together, the waits overlap.

/// How many inputs to announce at once: enough to overlap, and few enough to stay in the cache.
pub const PREFETCH_BATCH: usize = 64;

const CACHE_LINE_BYTES: usize = 64;

/// Starts loading `value` into the cache. It has no other effect.
pub fn prefetch<T>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    for offset in (0..size_of::<T>()).step_by(CACHE_LINE_BYTES) {
        branches::prefetch_write_data::<_, 0>(start.wrapping_add(offset));
    }
}
