//! The receiving end of the flows that match a pattern.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use flowhub::{Received, SubscribeOptions, Subscriber};

use self::flowhub_notice_kind::*;
use crate::boundary::{
    Backed, Backing, boxed, guard, guard_or, optional_text, produce, release, required, text,
};
use crate::client::{client_of, flowhub_client};
use crate::message::{flowhub_flow, flowhub_gap, flowhub_message};
use crate::qos::{CLASSES, RELIABILITIES, flowhub_minimum, optional_rate, optional_time};
use crate::status::{Outcome, flowhub_status};
use crate::waiting::{Pollable, finish};

/// Gets the messages of every flow that matches its pattern, now or later.
pub struct flowhub_subscriber {
    pub(crate) inner: Pollable<Subscriber>,
}

impl flowhub_subscriber {
    pub(crate) fn give(subscriber: Subscriber) -> *mut flowhub_subscriber {
        boxed(flowhub_subscriber { inner: Pollable::new(subscriber) })
    }
}

/// How to receive flows. Whatever is zero is inherited from each publisher.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct flowhub_subscribe_options {
    /// Has the hub thin each best-effort flow to this rate.
    pub max_rate_hz: f64,
    /// Shortens the TTL.
    pub ttl_us: u64,
    /// FLOWHUB_BEST_EFFORT takes reliable flows as best-effort; FLOWHUB_RELIABLE refuses others.
    pub reliability: u32,
    /// A `flowhub_class`: refuses flows of any other.
    pub flow_class: u32,
    /// Refuses flows whose schema has another name.
    pub schema: *const c_char,
    /// Fails if no such flow exists now, in place of waiting for one.
    pub must_exist: bool,
}

#[repr(C)]
pub enum flowhub_notice_kind {
    FLOWHUB_NOTICE_MESSAGE = 1,
    FLOWHUB_NOTICE_GAP = 2,
    FLOWHUB_NOTICE_OPENED = 3,
    FLOWHUB_NOTICE_CLOSED = 4,
    /// The flow has been silent for longer than its deadline.
    FLOWHUB_NOTICE_DEADLINE_MISSED = 5,
    /// A flow matches the pattern but not the options.
    FLOWHUB_NOTICE_REFUSED = 6,
}

/// A message or an event of a subscription. Its pointers last until it is freed, and each is NULL
/// where it does not apply.
#[repr(C)]
pub struct flowhub_notice {
    pub kind: flowhub_notice_kind,
    /// For every kind but a refusal.
    pub flow: *const flowhub_flow,
    /// Part of the notice: do not free it.
    pub message: *const flowhub_message,
    pub gap: *const flowhub_gap,
    /// Why a flow was closed or refused, or what a gap missed.
    pub text: *const c_char,
}

type GivenNotice = Backed<flowhub_notice, (Received, Backing)>;

fn give_notice(received: Received) -> Option<*mut flowhub_notice> {
    let mut backing = Backing::default();
    let (mut messages, mut gaps) = (Vec::new(), Vec::new());
    let (kind, flow, text) = match &received {
        Received::Message(message) => {
            messages.push(flowhub_message::show(message, &mut backing));
            (FLOWHUB_NOTICE_MESSAGE, Some(&message.flow), None)
        }
        Received::Gap(gap) => {
            gaps.push(flowhub_gap::show(gap, &mut backing));
            (FLOWHUB_NOTICE_GAP, Some(&gap.flow), Some(gap.to_string()))
        }
        Received::Opened(flow) => (FLOWHUB_NOTICE_OPENED, Some(flow), None),
        Received::Closed(flow, close) => {
            (FLOWHUB_NOTICE_CLOSED, Some(flow), Some(close.to_string()))
        }
        Received::DeadlineMissed(flow) => (FLOWHUB_NOTICE_DEADLINE_MISSED, Some(flow), None),
        Received::Refused(refusal) => (FLOWHUB_NOTICE_REFUSED, None, Some(refusal.to_string())),
        _ => return None,
    };
    let notice = flowhub_notice {
        kind,
        flow: flow.map_or(std::ptr::null(), |flow| flowhub_flow::of(flow)),
        message: backing.array(messages),
        gap: backing.array(gaps),
        text: text.map_or(std::ptr::null(), |text| backing.text(&text)),
    };
    Some(GivenNotice::give(notice, (received, backing)))
}

pub fn inner(subscriber: Option<&flowhub_subscriber>) -> Outcome<&Pollable<Subscriber>> {
    Ok(&required(subscriber, "the subscriber")?.inner)
}

/// Subscribes to a name, or to a pattern in which `*` is one segment and `**` any number.
/// `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_subscribe(
    client: Option<&flowhub_client>,
    pattern: *const c_char,
    options: Option<&flowhub_subscribe_options>,
    subscriber: Option<&mut MaybeUninit<*mut flowhub_subscriber>>,
) -> flowhub_status {
    // SAFETY: the caller makes the same promises for both.
    unsafe { flowhub_subscribe_at_least(client, pattern, options, Default::default(), subscriber) }
}

/// As `flowhub_subscribe`, but refuses each flow whose grant is below `minimum`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_subscribe_at_least(
    client: Option<&flowhub_client>,
    pattern: *const c_char,
    options: Option<&flowhub_subscribe_options>,
    minimum: flowhub_minimum,
    subscriber: Option<&mut MaybeUninit<*mut flowhub_subscriber>>,
) -> flowhub_status {
    // SAFETY: the caller makes the same promises for both.
    unsafe {
        flowhub_subscribe_in_group(client, pattern, options, minimum, std::ptr::null(), subscriber)
    }
}

/// As `flowhub_subscribe_at_least`, but shares the flows with the other members of `group`, each flow
/// going to one. A message counts as finished once you ask for the next, or close the subscriber.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_subscribe_in_group(
    client: Option<&flowhub_client>,
    pattern: *const c_char,
    options: Option<&flowhub_subscribe_options>,
    minimum: flowhub_minimum,
    group: *const c_char,
    subscriber: Option<&mut MaybeUninit<*mut flowhub_subscriber>>,
) -> flowhub_status {
    produce(subscriber, || {
        let options = options.copied().unwrap_or_default();
        // SAFETY: each is null or a C string.
        let (pattern, schema) = unsafe {
            (text(pattern, "the pattern")?, optional_text(options.schema, "the schema")?)
        };
        let given = |number: u32| Some(number).filter(|&number| number != 0);
        let mut asked = SubscribeOptions::new().minimum(minimum.into());
        asked.must_exist = options.must_exist;
        // SAFETY: it is null or a C string.
        asked.group = unsafe { optional_text(group, "the group") }?.map(Into::into);
        asked.want.max_rate_hz = optional_rate(options.max_rate_hz);
        asked.want.ttl = optional_time(options.ttl_us);
        asked.want.reliability =
            given(options.reliability).map(|number| RELIABILITIES.value(number)).transpose()?;
        asked.want.class =
            given(options.flow_class).map(|number| CLASSES.value(number)).transpose()?;
        asked.want.schema = schema.map(Into::into);
        let subscriber = finish(client_of(client)?.subscribe_with_async(pattern, asked))?;
        Ok(flowhub_subscriber::give(subscriber))
    })
}

/// Takes the next message. A flow that the options refuse gives an error once, and the
/// subscription goes on.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_subscriber_recv(
    subscriber: Option<&flowhub_subscriber>,
    timeout_ms: i32,
    message: Option<&mut MaybeUninit<*mut flowhub_message>>,
) -> flowhub_status {
    produce(message, || {
        Ok(flowhub_message::give(inner(subscriber)?.wait(timeout_ms, Subscriber::recv_async)?))
    })
}

/// Takes the next message or event, in the order in which they happened.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_subscriber_next(
    subscriber: Option<&flowhub_subscriber>,
    timeout_ms: i32,
    notice: Option<&mut MaybeUninit<*mut flowhub_notice>>,
) -> flowhub_status {
    produce(notice, || {
        loop {
            if let Some(notice) =
                give_notice(inner(subscriber)?.wait(timeout_ms, Subscriber::next_async)?)
            {
                return Ok(notice);
            }
        }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_notice_free(notice: *mut flowhub_notice) {
    // SAFETY: it is null, or came from `give_notice` and is freed once.
    release(unsafe { GivenNotice::reclaim(notice) });
}

/// A descriptor to poll for `flowhub_subscriber_recv` or `flowhub_subscriber_next`, or -1.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_subscriber_fd(subscriber: Option<&flowhub_subscriber>) -> i32 {
    guard_or(-1, || inner(subscriber)?.descriptor())
}

/// Unsubscribes. Calls that are waiting return FLOWHUB_CLOSED.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_subscriber_close(subscriber: Option<&flowhub_subscriber>) {
    guard(|| inner(subscriber)?.get().map(Subscriber::close));
}

/// Closes it too.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_subscriber_free(subscriber: Option<Box<flowhub_subscriber>>) {
    release(subscriber);
}
