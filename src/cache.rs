//! Asking for memory ahead of its use, so that cache misses overlap.

/// Gives `prefetch` an address in each cache line of a value, which it must not read.
#[inline]
pub fn prefetch_value<T>(value: Option<&T>, prefetch: impl Fn(*const u8)) {
    if let Some(value) = value {
        let (start, last) = (std::ptr::from_ref(value).cast::<u8>(), size_of::<T>() - 1);
        (0..last).step_by(64).chain([last]).for_each(|offset| prefetch(start.wrapping_add(offset)));
    }
}
