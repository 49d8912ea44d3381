//! Asking for memory ahead of its use, so that cache misses overlap.

use std::collections::VecDeque;

/// Gives `prefetch` an address in each cache line of a value, which it must not read.
#[inline]
pub fn prefetch_value<T>(value: Option<&T>, prefetch: impl Fn(*const u8)) {
    if let Some(value) = value {
        let (start, last) = (std::ptr::from_ref(value).cast::<u8>(), size_of::<T>() - 1);
        (0..last).step_by(64).chain([last]).for_each(|offset| prefetch(start.wrapping_add(offset)));
    }
}

/// The same for where the next item of a queue goes, unless that wraps.
#[inline]
pub fn prefetch_next<T>(queue: &VecDeque<T>, prefetch: impl Fn(*const u8)) {
    let last = match queue.as_slices() {
        (front, []) => front,
        (_, back) => back,
    };
    let next = last.as_ptr_range().end;
    [next.cast(), next.wrapping_add(1).cast::<u8>().wrapping_sub(1)].into_iter().for_each(prefetch);
}
