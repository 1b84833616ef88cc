//! Prefetching: asking the processor to load memory before it is needed.
//!
//! Thousands of groups do not fit in the processor's cache, and each input touches a different group.
//! Handled one by one, the inputs would each wait for main memory in turn. If their groups are
//! prefetched, the waits overlap.

/// How many inputs ahead a group is prefetched. A processor drops prefetches when it has too many, so
/// they are spread out, one group for each input.
pub const FAR_AHEAD: usize = 6;
/// How many inputs ahead the memory that a group points to is prefetched. This is less than
/// [`FAR_AHEAD`], because the pointers can be read only once the group itself has been loaded.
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
