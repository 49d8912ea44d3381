//! Many messages that were received in one call, as C reads them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use flowhub::Batch;

use crate::boundary::{Backed, Backing, guard, produce, release, required};
use crate::message::{age_us, flowhub_flow, flowhub_gap};
use crate::status::{Failure, flowhub_status};
use crate::subscriber::{flowhub_subscriber, inner};

/// One message of a batch. Its fields are those of `flowhub_message`.
#[repr(C)]
pub struct flowhub_batch_message {
    pub payload: *const c_void,
    pub size: usize,
    pub sequence: u64,
    pub age_us: u64,
    pub flow: *const flowhub_flow,
}

/// What one call of `flowhub_subscriber_recv_many` has taken. Its pointers last until the next such
/// call with it, or until it is freed.
#[repr(C)]
pub struct flowhub_batch {
    pub messages: *const flowhub_batch_message,
    pub count: usize,
    /// What reliable flows missed before the first message. They miss nothing between its messages.
    pub gaps: *const flowhub_gap,
    pub gap_count: usize,
}

struct Contents {
    batch: Batch,
    messages: Vec<flowhub_batch_message>,
    backing: Backing,
}

type Given = Backed<flowhub_batch, Contents>;

impl flowhub_batch {
    const EMPTY: flowhub_batch = flowhub_batch {
        messages: std::ptr::null(),
        count: 0,
        gaps: std::ptr::null(),
        gap_count: 0,
    };
}

impl Contents {
    fn show(&mut self) -> flowhub_batch {
        let Contents { batch, messages, backing } = self;
        *backing = Backing::default();
        messages.clear();
        let mut last = (std::ptr::null(), std::ptr::null());
        batch.iter().for_each(|message| {
            if Arc::as_ptr(message.flow) != last.0 {
                last = (Arc::as_ptr(message.flow), flowhub_flow::of(message.flow));
            }
            messages.push(flowhub_batch_message {
                payload: message.payload.as_ptr().cast(),
                size: message.payload.len(),
                sequence: message.sequence,
                age_us: age_us(message.age),
                flow: last.1,
            });
        });
        let gaps = batch.gaps().iter().map(|gap| flowhub_gap::show(gap, backing)).collect();
        let (gaps, gap_count) = (backing.array(gaps), batch.gaps().len());
        flowhub_batch { messages: messages.as_ptr(), count: messages.len(), gaps, gap_count }
    }
}

/// Makes an empty batch, which each call fills with at most `most` messages.
#[unsafe(no_mangle)]
pub extern "C" fn flowhub_batch_new(
    most: usize,
    batch: Option<&mut MaybeUninit<*mut flowhub_batch>>,
) -> flowhub_status {
    produce(batch, || {
        if most == 0 {
            return Err(Failure::invalid("a batch must take at least one message"));
        }
        let contents =
            Contents { batch: Batch::new(most), messages: Vec::new(), backing: Backing::default() };
        Ok(Given::give(flowhub_batch::EMPTY, contents))
    })
}

/// Waits for a message, and fills `batch` with it and those that have come after it. A command comes
/// by itself. After a failure the batch is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_subscriber_recv_many(
    subscriber: Option<&flowhub_subscriber>,
    timeout_ms: i32,
    batch: *mut flowhub_batch,
) -> flowhub_status {
    guard(|| {
        // SAFETY: it is null, or came from `flowhub_batch_new` and no other call is using it.
        let given = required(unsafe { batch.cast::<Given>().as_mut() }, "the batch")?;
        given.view = flowhub_batch::EMPTY;
        let batch = &mut given.hidden.batch;
        inner(subscriber)?.wait(timeout_ms, move |it| it.recv_many_async(batch))?;
        given.view = given.hidden.show();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowhub_batch_free(batch: *mut flowhub_batch) {
    // SAFETY: it is null, or came from `flowhub_batch_new` and is freed once.
    release(unsafe { Given::reclaim(batch) });
}
