//! What `flowhub ping --verbose` finds out.

use std::ffi::{c_char, c_void};

use crate::boundary::{Backing, guard, required};
use crate::client::{credential_of, flowhub_options, with_signals_blocked};
use crate::status::flowhub_status;
use crate::waiting::duration;

/// What one of the hub's addresses gave. The numbers are 0 where nothing was measured.
#[repr(C)]
pub struct flowhub_diagnosis {
    /// As the list has it. A name gives a diagnosis for each of its addresses.
    pub hub: *const c_char,
    /// NULL for a URL, and for a name that did not resolve.
    pub address: *const c_char,
    /// NULL if the hub accepted the credential.
    pub problem: *const c_char,
    /// Several lines for people to read.
    pub text: *const c_char,
    pub round_trip_us: u64,
    /// What the default command TTL leaves for the commander's own round trip to the hub.
    pub command_ttl_left_us: u64,
    /// The largest IP packet that reached the hub.
    pub mtu: u32,
}

/// Tries each of the hub's addresses by itself, as `flowhub ping --verbose` does. Then it calls
/// `report` for each, on this thread, with a diagnosis that lasts until `report` returns.
/// Each lookup and each connection may take `timeout_ms`. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_diagnose(
    options: Option<&flowhub_options>,
    timeout_ms: i32,
    report: Option<unsafe extern "C" fn(diagnosis: *const flowhub_diagnosis, context: *mut c_void)>,
    context: *mut c_void,
) -> flowhub_status {
    guard(|| {
        let report = required(report, "the report function")?;
        // SAFETY: the options hold C strings.
        let credential = unsafe { credential_of(options) }?;
        for found in with_signals_blocked(|| flowhub::diagnose(&credential, duration(timeout_ms))) {
            let mut backing = Backing::default();
            let mut text =
                |text: Option<String>| text.map_or(std::ptr::null(), |it| backing.text(&it));
            let path = found.outcome.as_ref().ok();
            let micros =
                |time: Option<std::time::Duration>| time.unwrap_or_default().as_micros() as u64;
            let diagnosis = flowhub_diagnosis {
                hub: text(Some(found.hub.clone())),
                address: text(found.address.map(|address| address.to_string())),
                problem: text(found.outcome.clone().err()),
                text: text(Some(found.to_string())),
                round_trip_us: micros(path.map(|path| path.round_trip)),
                command_ttl_left_us: micros(path.and_then(|path| path.command_ttl_left())),
                mtu: path.and_then(|path| path.mtu).map_or(0, |mtu| mtu.carried),
            };
            // SAFETY: the function is the caller's, and the diagnosis outlives the call.
            unsafe { report(&diagnosis, context) };
        }
        Ok(())
    })
}
