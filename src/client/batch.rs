//! [`Batch`]: many messages that were received in one call.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use super::core::{Core, Handle};
use super::error::Result;
use super::types::{FlowInfo, Gap, MessageView, Received};
use crate::flow::queue::MessageQueue;
use crate::flow::{Payload, Run, RunHead};
use crate::time::Time;

/// The messages of one call of [`Subscriber::recv_many`](super::Subscriber::recv_many). Use the
/// same one for each call, and small messages need no allocation.
pub struct Batch {
    most: NonZeroU32,
    runs: MessageQueue<Label>,
    count: usize,
    pub(super) gaps: Vec<Gap>,
}

struct Label {
    flow: Arc<FlowInfo>,
    sequence: u64,
    age: Duration,
    head: RunHead,
}

/// Consecutive messages of one flow, still in the client's queue.
pub struct RunView<'a> {
    pub flow: &'a Arc<FlowInfo>,
    /// That of the first.
    pub sequence: u64,
    pub age: Duration,
    pub run: Run<'a>,
}

impl Batch {
    /// Each call fills it with at most so many messages. A limit of 0 counts as 1.
    pub fn new(most: usize) -> Batch {
        let mut batch = Batch {
            most: NonZeroU32::MIN,
            runs: MessageQueue::default(),
            count: 0,
            gaps: Vec::new(),
        };
        batch.set_limit(most);
        batch
    }

    pub fn set_limit(&mut self, most: usize) {
        self.most = NonZeroU32::new(most.try_into().unwrap_or(u32::MAX)).unwrap_or(NonZeroU32::MIN);
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The gaps that came before its first message. There are none between its messages.
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }

    /// Its messages, in the order in which they came.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = MessageView<'_>> {
        self.runs.iter().flat_map(|(&Label { ref flow, sequence, age, head }, bytes)| {
            RunView { flow, sequence, age, run: Run { head, bytes } }.messages()
        })
    }

    /// Replaces its messages. It stays empty if an event comes first.
    pub(super) fn fill(
        &mut self,
        core: &mut Core,
        now: Time,
        handle: Handle,
    ) -> Result<Option<Received<()>>> {
        self.runs.drain(|_, _| {});
        self.gaps.clear();
        self.count = 0;
        core.take_runs(now, handle, self.most, |RunView { flow, sequence, age, run }| {
            self.runs.push(Label { flow: flow.clone(), sequence, age, head: run.head }, &run.bytes);
            self.count += run.head.count as usize;
        })
    }
}

impl<'a> RunView<'a> {
    #[inline(always)]
    pub fn messages(self) -> impl Iterator<Item = MessageView<'a>> {
        let RunView { flow, sequence, age, run } = self;
        let view = move |(sequence, payload): (u64, Payload<'a>)| MessageView {
            flow,
            sequence,
            age,
            payload,
        };
        (sequence..).zip(run.into_payloads()).map(view)
    }
}
