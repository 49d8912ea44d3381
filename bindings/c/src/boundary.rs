//! What every exported function does: check its arguments, stop panics, and hand over results.

use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::status::flowhub_status::{self, FLOWHUB_INTERNAL, FLOWHUB_OK};
use crate::status::{Failure, Outcome, without_nul};

/// Enough for the names in most messages, which then cost one allocation.
const STRINGS_BYTES: usize = 256;

pub fn guard(body: impl FnOnce() -> Outcome) -> flowhub_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Failure::new(FLOWHUB_INTERNAL, format!("internal error: {text}")))
    });
    outcome.map_or_else(Failure::report, |()| FLOWHUB_OK)
}

/// For a function with no status to return.
pub fn guard_or<T>(mut value: T, body: impl FnOnce() -> Outcome<T>) -> T {
    guard(|| body().map(|result| value = result));
    value
}

/// Frees a handle, leaving the last error as it was, since cleanup often precedes reporting.
pub fn release<T>(handle: T) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

/// Gives C a pointer to own, or null on failure.
pub fn produce<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    body: impl FnOnce() -> Outcome<*mut T>,
) -> flowhub_status {
    guard(|| {
        let out = required(out, "the result pointer")?.write(std::ptr::null_mut());
        *out = body()?;
        Ok(())
    })
}

pub fn boxed<T>(handle: T) -> *mut T {
    Box::into_raw(Box::new(handle))
}

pub fn required<T>(argument: Option<T>, what: &str) -> Outcome<T> {
    argument.ok_or_else(|| Failure::invalid(format!("{what} is NULL")))
}

/// # Safety
/// `pointer` is null, or a NUL-terminated string that outlives `'a`.
pub unsafe fn optional_text<'a>(pointer: *const c_char, what: &str) -> Outcome<Option<&'a str>> {
    // SAFETY: it is not null, and the rest is the caller's promise.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| Failure::invalid(format!("{what} is not UTF-8")))
}

/// # Safety
/// As for [`optional_text`].
pub unsafe fn text<'a>(pointer: *const c_char, what: &str) -> Outcome<&'a str> {
    // SAFETY: the caller's promise.
    required(unsafe { optional_text(pointer, what) }?, what)
}

/// # Safety
/// `pointer` is null, or has `size` readable bytes that outlive `'a`.
#[inline]
pub unsafe fn bytes<'a>(pointer: *const c_void, size: usize, what: &str) -> Outcome<&'a [u8]> {
    // SAFETY: the caller's promise.
    unsafe { slice(pointer.cast(), size, what) }
}

/// # Safety
/// `pointer` is null, or has `count` readable items that outlive `'a`.
#[inline]
pub unsafe fn slice<'a, T>(pointer: *const T, count: usize, what: &str) -> Outcome<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if isize::try_from(count).is_err() => {
            Err(Failure::invalid(format!("the size of {what} is negative")))
        }
        _ => {
            let start = required(std::ptr::NonNull::new(pointer.cast_mut()), what)?;
            // SAFETY: it is not null, and the rest is the caller's promise.
            Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), count) })
        }
    }
}

/// Keeps alive what a struct for C points to. Only heap memory is pointed to, so it may move.
#[derive(Default)]
pub struct Backing {
    /// Strings back to back. It never grows, so that they stay where they are.
    strings: Vec<u8>,
    others: Vec<Box<dyn Any>>,
}

impl Backing {
    pub fn text(&mut self, text: &str) -> *const c_char {
        let text = without_nul(text);
        if self.strings.spare_capacity_mut().len() <= text.len() {
            let room = Vec::with_capacity(STRINGS_BYTES.max(text.len() + 1));
            let full = std::mem::replace(&mut self.strings, room);
            self.array(full);
        }
        let start = self.strings.len();
        self.strings.extend_from_slice(text.as_bytes());
        self.strings.push(0);
        self.strings.as_ptr().wrapping_add(start).cast()
    }

    /// Null if there are none.
    pub fn array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        if items.is_empty() {
            return std::ptr::null();
        }
        let pointer = items.as_ptr();
        self.others.push(Box::new(items));
        pointer
    }
}

/// A struct that C reads, followed by what C does not see. Both have one address.
#[repr(C)]
pub struct Backed<View, Hidden> {
    pub view: View,
    pub hidden: Hidden,
}

impl<View, Hidden> Backed<View, Hidden> {
    pub fn give(view: View, hidden: Hidden) -> *mut View {
        boxed(Backed { view, hidden }).cast()
    }

    /// # Safety
    /// `view` is null, or came from [`give`](Self::give) with these types and is not used again.
    pub unsafe fn reclaim(view: *mut View) -> Option<Box<Self>> {
        // SAFETY: the caller's promise.
        (!view.is_null()).then(|| unsafe { Box::from_raw(view.cast()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::flowhub_last_error;

    #[test]
    fn strings_stay_whole_however_many_follow_them() {
        let mut backing = Backing::default();
        let texts = Vec::from_iter((0..300).map(|length| "x".repeat(length) + "\0y"));
        let pointers = Vec::from_iter(texts.iter().map(|it| backing.text(it)));
        for (expected, pointer) in texts.iter().zip(pointers) {
            // SAFETY: the backing is still there.
            let shown = unsafe { CStr::from_ptr(pointer) }.to_str().unwrap();
            assert_eq!(shown, expected.replace('\0', "\u{fffd}"));
        }
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_null_result() {
        let mut out = MaybeUninit::new(std::ptr::dangling_mut::<u8>());
        assert_eq!(produce(Some(&mut out), || panic!("out of {}", "luck\0")), FLOWHUB_INTERNAL);
        // SAFETY: it was initialised, and the last error is a string until the next call.
        let (result, error) = unsafe { (out.assume_init(), CStr::from_ptr(flowhub_last_error())) };
        assert!(result.is_null());
        assert_eq!(error.to_str(), Ok("internal error: out of luck\u{fffd}"));
    }
}
