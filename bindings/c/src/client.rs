//! The connection, its events and its counts.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Once;

use flowhub::client::embed::{find_credential, note_fork};
use flowhub::{Client, ConnectionState, DropReason, Event};

use self::flowhub_state::*;
use crate::boundary::{boxed, guard, guard_or, optional_text, produce, release, required, text};
use crate::status::{Failure, Outcome, c_string, flowhub_status};
use crate::waiting::{Pollable, duration, finish};

/// A connection to a hub that restores itself, with its flows and services, whenever it is lost.
pub struct flowhub_client {
    inner: Pollable<Client>,
    name: std::ffi::CString,
}

/// Where and as whom to connect. Any field may be NULL.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct flowhub_options {
    /// A file from `flowhub enroll`. By default FLOWHUB_CREDENTIAL, else the local operator's.
    pub credential: *const c_char,
    /// Addresses in place of the credential's, with commas between them.
    pub hub: *const c_char,
    /// The name to take, with a credential for a pattern such as load-*.
    pub name: *const c_char,
}

/// The state of a connection. Flows run only while it is connected.
#[repr(C)]
pub enum flowhub_state {
    FLOWHUB_STATE_DISCONNECTED = 0,
    FLOWHUB_STATE_CONNECTED = 1,
    /// The hub is silent.
    FLOWHUB_STATE_DEGRADED = 2,
    /// The hub is back, and the path and the clock are being confirmed.
    FLOWHUB_STATE_RECOVERING = 3,
}

/// A change in the connection, or a warning about a flow, such as a path too slow for its TTL.
#[repr(C)]
pub struct flowhub_event {
    pub state: flowhub_state,
    /// A line for a log.
    pub text: [c_char; 124],
}

/// The connection as it is now. The numbers are 0 between connections.
#[repr(C)]
pub struct flowhub_link {
    pub state: flowhub_state,
    pub round_trip_us: u64,
    pub sent_datagrams: u64,
    pub lost_datagrams: u64,
}

/// What has become of a client's messages:
/// published + received + copied = sent + delivered + dropped + queued.
#[repr(C)]
pub struct flowhub_ledger {
    pub published: u64,
    pub received: u64,
    pub copied: u64,
    pub sent: u64,
    pub delivered: u64,
    pub dropped: u64,
    pub queued: i64,
}

pub fn client_of(client: Option<&flowhub_client>) -> Outcome<&Client> {
    required(client, "the client")?.inner.get()
}

/// Threads inherit the mask of the one that starts them, and ours must take no program's signals.
pub fn with_signals_blocked<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(MaybeUninit<libc::sigset_t>);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the call below filled in the set.
            unsafe {
                libc::pthread_sigmask(libc::SIG_SETMASK, self.0.as_ptr(), std::ptr::null_mut())
            };
        }
    }
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are writable, and the first is filled in before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let _restore = Restore(before);
    body()
}

unsafe fn start(options: Option<&flowhub_options>) -> Outcome<flowhub_client> {
    extern "C" fn in_forked_child() {
        note_fork();
    }
    static WATCH_FORKS: Once = Once::new();
    WATCH_FORKS.call_once(|| {
        // SAFETY: the handler only adds to an atomic, which a forked child may do.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    });

    // SAFETY: the caller's promise.
    let credential = unsafe { credential_of(options) }?;
    let client = with_signals_blocked(|| Client::start(&credential))?;
    Ok(flowhub_client { name: c_string(&client.name()), inner: Pollable::new(client) })
}

/// # Safety
/// Each option is null or a C string.
pub unsafe fn credential_of(options: Option<&flowhub_options>) -> Outcome<flowhub::Credential> {
    let flowhub_options { credential, hub, name } = options.copied().unwrap_or_default();
    // SAFETY: each is null or a C string.
    let (path, hub, name) = unsafe {
        let path = (!credential.is_null()).then(|| CStr::from_ptr(credential).to_bytes());
        (path, optional_text(hub, "the hub")?, optional_text(name, "the name")?)
    };
    find_credential(path.map(OsStr::from_bytes).map(Path::new), hub, name)
}

/// The library's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Connects, and fails if no hub has accepted the credential in time. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_connect(
    options: Option<&flowhub_options>,
    timeout_ms: i32,
    client: Option<&mut MaybeUninit<*mut flowhub_client>>,
) -> flowhub_status {
    produce(client, || {
        // SAFETY: the options hold C strings.
        let client = unsafe { start(options) }?;
        finish(client.inner.get()?.wait_connected_async(duration(timeout_ms)))?;
        Ok(boxed(client))
    })
}

/// Returns at once and connects whenever a hub is there, as a robot should when it boots.
/// Flows can be set up meanwhile; a refusal then shows in their later calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_start(
    options: Option<&flowhub_options>,
    client: Option<&mut MaybeUninit<*mut flowhub_client>>,
) -> flowhub_status {
    // SAFETY: the options hold C strings.
    produce(client, || unsafe { start(options) }.map(boxed))
}

/// Puts a new key in the credential file, and has the hub retire the old one. No connection ends.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_replace_key(client: Option<&flowhub_client>) -> flowhub_status {
    guard(|| with_signals_blocked(|| finish(client_of(client)?.replace_key_async()).map(drop)))
}

/// Gives FLOWHUB_UNREACHABLE if no hub has answered in time.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_wait_connected(
    client: Option<&flowhub_client>,
    timeout_ms: i32,
) -> flowhub_status {
    guard(|| finish(client_of(client)?.wait_connected_async(duration(timeout_ms))))
}

/// The name under which relative flow names lie. It lasts as long as the client.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_name(client: Option<&flowhub_client>) -> *const c_char {
    client.map_or(c"", |client| &client.name).as_ptr()
}

/// Takes the next change in the connection.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_next_event(
    client: Option<&flowhub_client>,
    timeout_ms: i32,
    event: Option<&mut MaybeUninit<flowhub_event>>,
) -> flowhub_status {
    guard(|| {
        let (client, out) = (required(client, "the client")?, required(event, "the event")?);
        let event = client.inner.wait(timeout_ms, Client::next_event_async)?;
        let state = match event {
            Event::Connected(_) | Event::Standby(_) | Event::Warning { .. } => {
                FLOWHUB_STATE_CONNECTED
            }
            Event::Degraded => FLOWHUB_STATE_DEGRADED,
            Event::Recovering => FLOWHUB_STATE_RECOVERING,
            _ => FLOWHUB_STATE_DISCONNECTED,
        };
        let [text @ .., _terminator] = &mut out.write(flowhub_event { state, text: [0; _] }).text;
        text.iter_mut().zip(event.to_string().bytes()).for_each(|(to, byte)| *to = byte as c_char);
        Ok(())
    })
}

/// A descriptor to poll for `flowhub_client_next_event`, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_fd(client: Option<&flowhub_client>) -> i32 {
    guard_or(-1, || required(client, "the client")?.inner.descriptor())
}

#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_link(
    client: Option<&flowhub_client>,
    link: Option<&mut MaybeUninit<flowhub_link>>,
) -> flowhub_status {
    guard(|| {
        let report = client_of(client)?.link();
        let report = report.as_ref();
        required(link, "the link")?.write(flowhub_link {
            state: match report.map(|report| report.state) {
                Some(ConnectionState::Connected) => FLOWHUB_STATE_CONNECTED,
                Some(ConnectionState::Degraded) => FLOWHUB_STATE_DEGRADED,
                Some(ConnectionState::Recovering) => FLOWHUB_STATE_RECOVERING,
                _ => FLOWHUB_STATE_DISCONNECTED,
            },
            round_trip_us: report.map_or(0, |report| report.round_trip.as_micros() as u64),
            sent_datagrams: report.map_or(0, |report| report.sent_datagrams),
            lost_datagrams: report.map_or(0, |report| report.lost_datagrams),
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_ledger(
    client: Option<&flowhub_client>,
    ledger: Option<&mut MaybeUninit<flowhub_ledger>>,
) -> flowhub_status {
    guard(|| {
        let counts = client_of(client)?.ledger();
        let flowhub::Ledger { published, received, copied, sent, delivered, drops } = counts;
        let (dropped, queued) = (drops.messages(), counts.queued());
        required(ledger, "the ledger")?.write(flowhub_ledger {
            published,
            received,
            copied,
            sent,
            delivered,
            dropped,
            queued,
        });
        Ok(())
    })
}

/// Counts the drops under one reason, such as "expired" or "queue_full".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_client_drops(
    client: Option<&flowhub_client>,
    reason: *const c_char,
    count: Option<&mut MaybeUninit<u64>>,
) -> flowhub_status {
    guard(|| {
        // SAFETY: it is null or a C string.
        let name = unsafe { text(reason, "the reason") }?;
        let reason = DropReason::ALL.iter().find(|reason| reason.name() == name);
        let reason =
            reason.ok_or_else(|| Failure::invalid(format!("{name:?} is no drop reason")))?;
        required(count, "the count")?.write(client_of(client)?.ledger().drops.get(*reason));
        Ok(())
    })
}

/// Gives what was published up to five seconds to reach the hub, says whether it did, and closes
/// the connection with all its flows. Each handle must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_close(client: Option<&flowhub_client>) -> flowhub_status {
    guard(|| finish(client_of(client)?.close_async()))
}

/// The connection lasts until the last handle made from it is freed too. That call closes it as
/// `flowhub_client_close` does, but cannot report a failure. Every `_free` function accepts NULL.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_client_free(client: Option<Box<flowhub_client>>) {
    release(client);
}
