//! The pages that a reader of stored flows has been sent, and its program has not taken yet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::client::batch::RunView;
use crate::client::types::{FlowInfo, Gap, Received};
use crate::flow::{Payload, Run};
use crate::ledger::Ledger;
use crate::net::JUMBO_DATAGRAM_BYTES;
use crate::time::Time;
use crate::wire::control::FlowOffer;
use crate::wire::packed::{LENGTH_BYTES, Packed};
use crate::wire::qos::Qos;
use crate::wire::signal::GapReason;
use crate::wire::stored::{Description, Page, PageGap, PageRun, split};

/// One call takes no more once it has this much.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Pages {
    items: VecDeque<Item>,
    flows: FxHashMap<u64, Arc<FlowInfo>>,
    /// A head whose bytes are the feed's next message, with its own length.
    head: Option<(Page, usize)>,
    /// The position of the last thing that has come, and of the last that was taken.
    pub received: u64,
    pub taken: u64,
    /// That of the last message that was taken.
    pub last_message: u64,
    /// What has been taken of the present feed, as the hub counts it.
    pub taken_bytes: u64,
}

struct Item {
    flow: Arc<FlowInfo>,
    content: Content,
    /// For the last item of a page of the present feed, the length of that page.
    page_bytes: usize,
}

enum Content {
    Run { position: u64, count: u32, stored: Time, bytes: Bytes },
    Gap { position: u64, count: Option<u64>, reason: GapReason },
}

fn info(flow: Description) -> Arc<FlowInfo> {
    let Description { name, publisher, codec, schema, originals } = flow;
    let offer = FlowOffer::new(name, Qos::stored(), codec);
    Arc::new(FlowOffer { publisher: Some(publisher), schema, originals, ..offer }.into())
}

/// Up to `most` messages from the front of a run of `count`, and the bytes of the rest. Several are
/// never longer together than a datagram, as no run is.
fn front_of(bytes: &Bytes, count: u32, most: u32, origin: Time) -> (Run<'_>, Bytes) {
    if count == 1 {
        return (Run::of_one(origin, Payload::Shared(bytes.clone())), Bytes::new());
    }
    let (mut rest, mut taken, mut length) = (Packed(bytes), 0, 0);
    let (front, taken) = rest.split_while(|message_bytes| {
        (taken, length) = (taken + 1, length + LENGTH_BYTES + message_bytes);
        taken == 1 || (taken <= most && length <= JUMBO_DATAGRAM_BYTES)
    });
    let lone_length = if count - taken == 1 { LENGTH_BYTES } else { 0 };
    (Run::of_packed(origin, front, taken), bytes.slice(front.len() + lone_length..))
}

impl Pages {
    /// Takes a message of the feed. `None` if it makes no sense.
    pub fn push(&mut self, now: Time, message: Bytes, ledger: &mut Ledger) -> Option<()> {
        // In the ledger, a page is its first message and the others are copies.
        ledger.delivered += 1;
        let length = message.len();
        let (page, mut body, page_bytes) = match self.head.take() {
            Some((page, head_bytes)) => (page, message, head_bytes + length),
            None => match split::<Page>(&message)? {
                (page, _) if page.detached => {
                    self.head = Some((page, length));
                    return Some(());
                }
                (page, body) => (page, body, length),
            },
        };
        if page.forget {
            self.flows.clear();
        }
        let described = page.flows.into_iter();
        self.flows.extend(described.map(|(id, flow)| (id, info(Arc::unwrap_or_clone(flow)))));
        let mut items = Vec::new();
        for PageGap { flow: name, position, count, reason } in page.gaps {
            let content = Content::Gap { position, count, reason: GapReason::from_wire(reason) };
            items.push((info(Description { name, ..Description::default() }), content, position));
        }
        let mut messages = 0;
        for PageRun(flow, position, count, age, length) in page.runs {
            let bytes = (length as usize <= body.len()).then(|| body.split_to(length as usize))?;
            if count == 0 || (count > 1 && Packed(&bytes).count() != count as usize) {
                return None;
            }
            let (stored, last) =
                (now - Duration::from_micros(age), position.checked_add(u64::from(count) - 1)?);
            messages += u64::from(count);
            items.push((
                self.flows.get(&flow)?.clone(),
                Content::Run { position, count, stored, bytes },
                last,
            ));
        }
        self.received = self.received.max(items.last()?.2);
        self.items.extend(items.into_iter().map(|(flow, content, _)| Item {
            flow,
            content,
            page_bytes: 0,
        }));
        self.items.back_mut()?.page_bytes = page_bytes;
        if messages > 0 {
            ledger.delivered -= 1;
            ledger.copied += messages - 1;
        }
        Some(())
    }

    /// What has come stays to be taken.
    pub fn handle_feed_end(&mut self) {
        self.items.iter_mut().for_each(|item| item.page_bytes = 0);
        self.flows.clear();
        (self.head, self.taken_bytes) = (None, 0);
    }

    /// Says how many messages it had.
    pub fn clear(&mut self) -> u64 {
        let unread = self.unread();
        self.items.clear();
        unread
    }

    pub fn unread(&self) -> u64 {
        let count = |item: &Item| match item.content {
            Content::Run { count, .. } => u64::from(count),
            Content::Gap { .. } => 0,
        };
        self.items.iter().map(count).sum()
    }

    /// Gives `read` up to `most` messages, a run at a time, and returns its last result. Failing that,
    /// a gap.
    pub fn take<M>(
        &mut self,
        now: Time,
        mut most: u32,
        mut read: impl FnMut(RunView) -> M,
        ledger: &mut Ledger,
    ) -> Option<Received<M>> {
        let (mut result, mut bytes_taken) = (None, 0);
        while let Some(Item { flow, content, page_bytes }) = self.items.front_mut()
            && most > 0
            && bytes_taken < BATCH_BYTES
        {
            match content {
                Content::Gap { .. } if result.is_some() => break,
                &mut Content::Gap { position, count, reason } => {
                    result = Some(Received::Gap(Gap { flow: flow.clone(), count, reason }));
                    (self.taken, most) = (self.taken.max(position), 0);
                }
                Content::Run { position, count, stored, bytes } => {
                    let (run, rest) = front_of(bytes, *count, most, *stored);
                    let (taken, age) = (run.head.count, now.since(*stored));
                    (most, bytes_taken) = (most - taken, bytes_taken + run.bytes.len());
                    result = Some(Received::Message(read(RunView {
                        flow,
                        sequence: *position,
                        age,
                        run,
                    })));
                    ledger.delivered += u64::from(taken);
                    (*position, *count, *bytes) =
                        (*position + u64::from(taken), *count - taken, rest);
                    (self.taken, self.last_message) = (*position - 1, *position - 1);
                    if *count > 0 {
                        continue;
                    }
                }
            }
            self.taken_bytes += *page_bytes as u64;
            self.items.pop_front();
        }
        result
    }
}
