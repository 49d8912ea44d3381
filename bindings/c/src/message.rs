//! Messages, flows and gaps as C reads them.

use std::ffi::{c_char, c_void};
use std::time::Duration;

use flowhub::{Codec, FlowInfo, Gap, GapReason, Message};

use crate::boundary::{Backed, Backing, release};
use crate::qos::{flowhub_qos, flowhub_schema};

/// A flow as a subscriber was granted it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct flowhub_flow {
    pub name: *const c_char,
    /// The identity that publishes it.
    pub publisher: *const c_char,
    /// NULL if it has none.
    pub schema: *const flowhub_schema,
    pub qos: flowhub_qos,
    pub json: bool,
}

#[repr(C)]
pub enum flowhub_gap_reason {
    /// They outlived their TTL.
    FLOWHUB_GAP_EXPIRED = 1,
    /// This subscriber held up the others, so the publisher went on without it.
    FLOWHUB_GAP_TOO_SLOW = 2,
    /// A connection or a hub went away while they were in transit.
    FLOWHUB_GAP_INTERRUPTED = 3,
    /// Retention or an operator deleted them from the store.
    FLOWHUB_GAP_DELETED = 5,
}

/// Messages of a reliable flow that this subscriber will not get.
#[repr(C)]
pub struct flowhub_gap {
    pub flow_name: *const c_char,
    /// -1 if the flow was cut off, when it may be any number, or none.
    pub count: i64,
    pub reason: flowhub_gap_reason,
}

/// A message that was within its TTL when it was taken. Its pointers last until it is freed.
#[repr(C)]
pub struct flowhub_message {
    /// Not NUL-terminated, and not aligned.
    pub payload: *const c_void,
    pub size: usize,
    /// Counts from 1 on the hop from the hub, and starts again when the flow does. For a message from
    /// the store it is the position, which is the same each time and higher than any stored before.
    pub sequence: u64,
    /// The most time that can have passed between the publish call and the receive call.
    pub age_us: u64,
    /// What reliable flows missed since the message before.
    pub gaps: *const flowhub_gap,
    pub gap_count: usize,
    pub flow: flowhub_flow,
}

/// With all that its pointers lead to, apart from what its flow owns.
struct ShownFlow(flowhub_flow, #[expect(dead_code, reason = "it is pointed to")] Backing);

// SAFETY: it never changes, and points only to what it or its flow owns.
unsafe impl Send for ShownFlow {}
// SAFETY: as above.
unsafe impl Sync for ShownFlow {}

impl flowhub_flow {
    #[inline]
    pub fn of(flow: &FlowInfo) -> &flowhub_flow {
        &flow.binding.get_or_make(|| ShownFlow::new(flow)).0
    }
}

impl ShownFlow {
    fn new(flow: &FlowInfo) -> ShownFlow {
        let mut backing = Backing::default();
        let schema = flow.schema.iter().map(|it| flowhub_schema::show(it, &mut backing)).collect();
        let view = flowhub_flow {
            name: backing.text(&flow.name),
            publisher: backing.text(&flow.publisher),
            schema: backing.array(schema),
            qos: flow.qos.into(),
            json: flow.codec == Codec::Json,
        };
        ShownFlow(view, backing)
    }
}

impl flowhub_gap {
    pub fn show(gap: &Gap, backing: &mut Backing) -> flowhub_gap {
        flowhub_gap {
            flow_name: backing.text(&gap.flow.name),
            count: gap.count.map_or(-1, |count| count as i64),
            reason: match gap.reason {
                GapReason::Expired => flowhub_gap_reason::FLOWHUB_GAP_EXPIRED,
                GapReason::TooSlow => flowhub_gap_reason::FLOWHUB_GAP_TOO_SLOW,
                GapReason::Deleted => flowhub_gap_reason::FLOWHUB_GAP_DELETED,
                _ => flowhub_gap_reason::FLOWHUB_GAP_INTERRUPTED,
            },
        }
    }
}

/// Rounded up, so that no message looks younger than it is.
#[inline]
pub fn age_us(age: Duration) -> u64 {
    (age.as_nanos() as u64).div_ceil(1000)
}

type Given = Backed<flowhub_message, (Message, Backing)>;

impl flowhub_message {
    /// `message` must outlive the result.
    #[inline]
    pub fn show(message: &Message, backing: &mut Backing) -> flowhub_message {
        let gaps = message.gaps.iter().map(|gap| flowhub_gap::show(gap, backing)).collect();
        flowhub_message {
            payload: message.payload.as_ptr().cast(),
            size: message.payload.len(),
            sequence: message.sequence,
            age_us: age_us(message.age),
            gaps: backing.array(gaps),
            gap_count: message.gaps.len(),
            flow: *flowhub_flow::of(&message.flow),
        }
    }

    #[inline]
    pub fn give(message: Message) -> *mut flowhub_message {
        let mut backing = Backing::default();
        Given::give(flowhub_message::show(&message, &mut backing), (message, backing))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_message_free(message: *mut flowhub_message) {
    // SAFETY: it is null, or came from `give` and is freed once.
    release(unsafe { Given::reclaim(message) });
}
