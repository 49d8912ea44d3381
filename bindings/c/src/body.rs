//! A call's parameters or result, on their way from C and back.

use std::ffi::{c_char, c_void};

use flowhub::Body;
use serde_json::Value;

use crate::boundary::{Backed, bytes, optional_text, release};
use crate::status::{Failure, Outcome};

/// The parameters or the result of a call: bytes or JSON text, of up to 16 MiB.
#[repr(C)]
pub struct flowhub_body {
    /// In a result, JSON is followed by a NUL that `size` does not count.
    pub data: *const c_void,
    pub size: usize,
    pub is_json: bool,
}

type GivenBody = Backed<flowhub_body, Vec<u8>>;

fn parse(text: &[u8], what: &str) -> Outcome<Value> {
    let parsed = serde_json::from_slice(text);
    parsed.map_err(|error| Failure::invalid(format!("{what} is not valid JSON: {error}")))
}

/// # Safety
/// `pointer` is null, which stands for JSON's null, or a C string.
pub unsafe fn json(pointer: *const c_char, what: &str) -> Outcome<Value> {
    // SAFETY: the caller's promise.
    parse(unsafe { optional_text(pointer, what) }?.unwrap_or("null").as_bytes(), what)
}

/// # Safety
/// The body's `data` is null, or has `size` readable bytes.
pub unsafe fn read(body: Option<&flowhub_body>, what: &str) -> Outcome<Body> {
    let Some(body) = body else { return Ok(Value::Null.into()) };
    // SAFETY: the caller's promise.
    let data = unsafe { bytes(body.data, body.size, what) }?;
    if body.is_json { parse(data, what).map(Body::Json) } else { Ok(data.into()) }
}

pub fn give(body: Body) -> *mut flowhub_body {
    let (data, is_json) = match body {
        Body::Json(value) => (format!("{value}\0").into_bytes(), true),
        Body::Bytes(bytes) => (bytes.into(), false),
    };
    let size = data.len() - usize::from(is_json);
    GivenBody::give(flowhub_body { data: data.as_ptr().cast(), size, is_json }, data)
}

/// Frees a result. A body that the application made is its own to free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_body_free(body: *mut flowhub_body) {
    // SAFETY: it is null, or came from `give` and is freed once.
    release(unsafe { GivenBody::reclaim(body) });
}
