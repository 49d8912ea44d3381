//! Reading stored flows, and named subscriptions.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::{Duration, UNIX_EPOCH};

use flowhub::{Since, SubscribeOptions};

use crate::boundary::{guard, optional_text, produce, text};
use crate::client::{client_of, flowhub_client};
use crate::status::flowhub_status;
use crate::subscriber::{flowhub_subscriber, inner};
use crate::waiting::{duration, finish};

/// For `since_unix_us`: only what is stored from now on.
pub const FLOWHUB_SINCE_NOW: i64 = -1;

/// How to read stored flows. All zero reads from the oldest message, under no name.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct flowhub_stored_options {
    /// Names the subscription, which then goes on where it stopped. A message counts as finished once
    /// the program asks for the next, or acknowledges it.
    pub durable: *const c_char,
    /// Where to start, unless the name is known: a time by the hub's clock, or FLOWHUB_SINCE_NOW.
    pub since_unix_us: i64,
    /// No message counts as finished until it is acknowledged.
    pub acknowledge_manually: bool,
}

/// Reads the stored flows that match a pattern. Each message's `sequence` is its position. `options`
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_subscribe_stored(
    client: Option<&flowhub_client>,
    pattern: *const c_char,
    options: Option<&flowhub_stored_options>,
    subscriber: Option<&mut MaybeUninit<*mut flowhub_subscriber>>,
) -> flowhub_status {
    produce(subscriber, || {
        let options = options.copied().unwrap_or_default();
        // SAFETY: each is null or a C string.
        let (pattern, durable) = unsafe {
            (
                text(pattern, "the pattern")?,
                optional_text(options.durable, "the subscription's name")?,
            )
        };
        let mut asked = SubscribeOptions::new().since(match options.since_unix_us {
            FLOWHUB_SINCE_NOW => Since::Now,
            ..=0 => Since::Start,
            micros => Since::Time(UNIX_EPOCH + Duration::from_micros(micros as u64)),
        });
        asked.durable = durable.map(Into::into);
        asked.acknowledges_manually = options.acknowledge_manually;
        let subscriber = finish(client_of(client)?.subscribe_with_async(pattern, asked))?;
        Ok(flowhub_subscriber::give(subscriber))
    })
}

/// For a named subscription: the program has finished with what it has received, up to this position
/// and with it. UINT64_MAX stands for all, and suits a group too. Closing acknowledges nothing.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_subscriber_acknowledge(
    subscriber: Option<&flowhub_subscriber>,
    position: u64,
) -> flowhub_status {
    guard(|| Ok(inner(subscriber)?.get()?.acknowledge_through(position)?))
}

/// For a named subscription: waits until the hub's disk has what has been acknowledged.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_subscriber_flush(
    subscriber: Option<&flowhub_subscriber>,
    timeout_ms: i32,
) -> flowhub_status {
    guard(|| finish(inner(subscriber)?.get()?.flush_async(duration(timeout_ms))))
}
