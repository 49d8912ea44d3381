//! The sending end of a flow.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use flowhub::{Codec, FlowState, PublishOptions, Publisher};

use self::flowhub_flow_state::*;
use crate::boundary::{boxed, bytes, guard, guard_or, produce, release, required, slice, text};
use crate::client::{client_of, flowhub_client};
use crate::qos::{flowhub_minimum, flowhub_qos, flowhub_schema};
use crate::status::{Outcome, flowhub_status};
use crate::waiting::{Pollable, duration, finish};

/// The sending end of one flow.
pub struct flowhub_publisher {
    inner: Pollable<Publisher>,
}

/// What a publisher may say beside its QoS. All zero is the default.
#[repr(C)]
pub struct flowhub_publish_options {
    pub schema: *const flowhub_schema,
    /// Declares the payloads to be JSON.
    pub json: bool,
    /// Displaces whoever holds the name, even in the middle of driving. The hub logs it.
    pub take: bool,
}

/// One message for `flowhub_publish_many`.
#[repr(C)]
pub struct flowhub_payload {
    pub data: *const c_void,
    pub size: usize,
}

#[repr(C)]
pub enum flowhub_flow_state {
    FLOWHUB_FLOW_STATE_NEGOTIATING = 0,
    FLOWHUB_FLOW_STATE_ACTIVE = 1,
    FLOWHUB_FLOW_STATE_PAUSED = 2,
    FLOWHUB_FLOW_STATE_CLOSING = 3,
    FLOWHUB_FLOW_STATE_CLOSED = 4,
    FLOWHUB_FLOW_STATE_EXPIRED = 5,
}

/// Where a publication stands.
#[repr(C)]
pub struct flowhub_publication {
    pub state: flowhub_flow_state,
    /// Whether anyone is subscribed, as far as the hub has said.
    pub subscribed: bool,
    /// The hub's grant, which may be less than was asked for. All zero while there is none.
    pub grant: flowhub_qos,
    /// How many subscribers of a reliable flow are out of reach. The hub keeps its messages for them.
    pub away: u32,
}

fn inner(publisher: Option<&flowhub_publisher>) -> Outcome<&Pollable<Publisher>> {
    Ok(&required(publisher, "the publisher")?.inner)
}

/// Opens a flow and, if the client is connected, waits for the hub's grant. A name with no leading
/// slash lies under the client's own. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_advertise(
    client: Option<&flowhub_client>,
    name: *const c_char,
    qos: flowhub_qos,
    options: Option<&flowhub_publish_options>,
    publisher: Option<&mut MaybeUninit<*mut flowhub_publisher>>,
) -> flowhub_status {
    // SAFETY: the caller makes the same promises for both.
    unsafe { flowhub_advertise_at_least(client, name, qos, options, Default::default(), publisher) }
}

/// As `flowhub_advertise`, but refused if the hub's rules cut the grant below `minimum`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_advertise_at_least(
    client: Option<&flowhub_client>,
    name: *const c_char,
    qos: flowhub_qos,
    options: Option<&flowhub_publish_options>,
    minimum: flowhub_minimum,
    publisher: Option<&mut MaybeUninit<*mut flowhub_publisher>>,
) -> flowhub_status {
    produce(publisher, || {
        let asked = PublishOptions::new(qos.read()?).minimum(minimum.into());
        // SAFETY: the caller makes the same promises for both.
        unsafe { advertise(client, name, asked, options) }
    })
}

/// As `flowhub_advertise` for a stored flow. It keeps what the hub has not confirmed in `directory`,
/// and first sends what an earlier run has left there. Each publish call waits for the disk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_advertise_with_outbox(
    client: Option<&flowhub_client>,
    name: *const c_char,
    qos: flowhub_qos,
    options: Option<&flowhub_publish_options>,
    directory: *const c_char,
    publisher: Option<&mut MaybeUninit<*mut flowhub_publisher>>,
) -> flowhub_status {
    produce(publisher, || {
        // SAFETY: it is null or a C string.
        let directory = unsafe { text(directory, "the directory") }?;
        let asked = PublishOptions::new(qos.read()?).outbox(directory);
        // SAFETY: the caller makes the same promises for both.
        unsafe { advertise(client, name, asked, options) }
    })
}

/// # Safety
/// Each pointer is null or valid.
unsafe fn advertise(
    client: Option<&flowhub_client>,
    name: *const c_char,
    mut asked: PublishOptions,
    options: Option<&flowhub_publish_options>,
) -> Outcome<*mut flowhub_publisher> {
    if let Some(options) = options {
        // SAFETY: it is null or a schema whose own pointers are null or valid.
        asked.schema =
            unsafe { options.schema.as_ref().map(|schema| schema.read()) }.transpose()?;
        asked.codec = if options.json { Codec::Json } else { Codec::Binary };
        asked.take = options.take;
    }
    // SAFETY: it is null or a C string.
    let name = unsafe { text(name, "the name") }?;
    let publisher = finish(client_of(client)?.publisher_async(name, asked))?;
    Ok(boxed(flowhub_publisher { inner: Pollable::new(publisher) }))
}

/// Publishes one message. Only a reliable flow waits, while its queue is full or its rate is used
/// up. After FLOWHUB_TIMEOUT the message has not been published.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_publish(
    publisher: Option<&flowhub_publisher>,
    payload: *const c_void,
    size: usize,
    timeout_ms: i32,
) -> flowhub_status {
    guard(|| {
        // SAFETY: it is null or has `size` bytes.
        let payload = unsafe { bytes(payload, size, "the payload") }?;
        inner(publisher)?.wait(timeout_ms, |publisher| publisher.publish_async(payload))
    })
}

/// As `flowhub_publish` for each of `count` payloads, and much quicker for small ones. If one is too
/// large, none is published. `published`, which may be NULL, gets how many were, even on a failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_publish_many(
    publisher: Option<&flowhub_publisher>,
    payloads: *const flowhub_payload,
    count: usize,
    timeout_ms: i32,
    published: Option<&mut MaybeUninit<usize>>,
) -> flowhub_status {
    let mut done = 0;
    let status = guard(|| {
        // SAFETY: it is null or has `count` payloads, each of which is null or has its bytes.
        let payloads = unsafe { slice(payloads, count, "the list of payloads") }?;
        let mut checked = Vec::with_capacity(count);
        for payload in payloads {
            // SAFETY: as above.
            checked.push(unsafe { bytes(payload.data, payload.size, "a payload") }?);
        }
        let done = &mut done;
        inner(publisher)?.wait(timeout_ms, |it| it.publish_many_counting(&checked, done))
    });
    published.map(|published| published.write(done));
    status
}

/// A descriptor that is readable while `flowhub_publish` may have room, or -1. Poll it only after
/// FLOWHUB_TIMEOUT, since there usually is room.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_publisher_fd(publisher: Option<&flowhub_publisher>) -> i32 {
    guard_or(-1, || inner(publisher)?.descriptor())
}

/// Waits until all that was published has been sent and, if reliable, the hub has it.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_publisher_flush(
    publisher: Option<&flowhub_publisher>,
    timeout_ms: i32,
) -> flowhub_status {
    guard(|| finish(inner(publisher)?.get()?.flush_async(duration(timeout_ms))))
}

/// Waits until every subscriber has taken all that was published so far. It returns
/// `FLOWHUB_UNDELIVERED` if one has missed a message since the last call, or none had them all.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_publisher_wait_delivered(
    publisher: Option<&flowhub_publisher>,
    timeout_ms: i32,
) -> flowhub_status {
    guard(|| finish(inner(publisher)?.get()?.wait_delivered_async(duration(timeout_ms))))
}

/// Waits until the flow has a subscriber.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_publisher_wait_subscribed(
    publisher: Option<&flowhub_publisher>,
    timeout_ms: i32,
) -> flowhub_status {
    guard(|| finish(inner(publisher)?.get()?.wait_subscribed_async(duration(timeout_ms))))
}

/// Fills in `publication`. If the hub refused or ended the flow, it also returns that error.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_publisher_status(
    publisher: Option<&flowhub_publisher>,
    publication: Option<&mut MaybeUninit<flowhub_publication>>,
) -> flowhub_status {
    guard(|| {
        let status = inner(publisher)?.get()?.status();
        required(publication, "the publication")?.write(flowhub_publication {
            state: match status.state {
                FlowState::Negotiating => FLOWHUB_FLOW_STATE_NEGOTIATING,
                FlowState::Active => FLOWHUB_FLOW_STATE_ACTIVE,
                FlowState::Paused => FLOWHUB_FLOW_STATE_PAUSED,
                FlowState::Closing => FLOWHUB_FLOW_STATE_CLOSING,
                FlowState::Closed => FLOWHUB_FLOW_STATE_CLOSED,
                FlowState::Expired => FLOWHUB_FLOW_STATE_EXPIRED,
            },
            subscribed: status.subscribed,
            away: status.away,
            grant: status.grant.map(Into::into).unwrap_or_default(),
        });
        status.error.map_or(Ok(()), |error| Err(error.into()))
    })
}

/// Closes the flow after what was published has gone, without waiting for that.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_publisher_close(publisher: Option<&flowhub_publisher>) {
    guard(|| inner(publisher)?.get().map(Publisher::close));
}

/// Closes it too.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_publisher_free(publisher: Option<Box<flowhub_publisher>>) {
    release(publisher);
}
