//! Messages, flows and gaps as C reads them.

use std::ffi::{c_char, c_void};
use std::sync::{Arc, Mutex, PoisonError};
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

impl flowhub_flow {
    /// `flow` must outlive the result.
    pub fn show(flow: &FlowInfo, backing: &mut Backing) -> flowhub_flow {
        let schema =
            flow.schema.iter().map(|schema| flowhub_schema::show(schema, backing)).collect();
        flowhub_flow {
            name: backing.text(&flow.name),
            publisher: backing.text(&flow.publisher),
            schema: backing.array(schema),
            qos: flow.qos.into(),
            json: flow.codec == Codec::Json,
        }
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

/// A flow that messages can share, with all that its pointers lead to.
struct SharedFlow {
    info: Arc<FlowInfo>,
    view: flowhub_flow,
    _backing: Backing,
}

// SAFETY: it never changes, and points only to what it owns.
unsafe impl Send for SharedFlow {}
// SAFETY: as above.
unsafe impl Sync for SharedFlow {}

/// The flow of a subscriber's last message, which is most often that of its next.
#[derive(Default)]
pub struct LastFlow(Mutex<Option<Arc<SharedFlow>>>);

impl LastFlow {
    fn share(&self, info: &Arc<FlowInfo>) -> Arc<SharedFlow> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|last| !Arc::ptr_eq(&last.info, info));
        let show = || {
            let mut _backing = Backing::default();
            let view = flowhub_flow::show(info, &mut _backing);
            Arc::new(SharedFlow { info: info.clone(), view, _backing })
        };
        last.get_or_insert_with(show).clone()
    }
}

type Given = Backed<flowhub_message, (Message, Arc<SharedFlow>, Backing)>;

impl flowhub_message {
    /// `message` must outlive the result.
    #[inline]
    pub fn show(message: &Message, flow: flowhub_flow, backing: &mut Backing) -> flowhub_message {
        let gaps = message.gaps.iter().map(|gap| flowhub_gap::show(gap, backing)).collect();
        flowhub_message {
            payload: message.payload.as_ptr().cast(),
            size: message.payload.len(),
            sequence: message.sequence,
            age_us: age_us(message.age),
            gaps: backing.array(gaps),
            gap_count: message.gaps.len(),
            flow,
        }
    }

    #[inline]
    pub fn give(message: Message, last: &LastFlow) -> *mut flowhub_message {
        let (flow, mut backing) = (last.share(&message.flow), Backing::default());
        let view = flowhub_message::show(&message, flow.view, &mut backing);
        Given::give(view, (message, flow, backing))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_message_free(message: *mut flowhub_message) {
    // SAFETY: it is null, or came from `give` and is freed once.
    release(unsafe { Given::reclaim(message) });
}
