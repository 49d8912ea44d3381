//! The bridge's own readers and writers. Dropping one tells the nodes that it has gone.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

use super::Domain;
use crate::log::count_drops;
use crate::names::{self, Channel};
use crate::rtps::{Endpoint, Guid, History, Participant, Prefix, Profile, Sample, SampleId};

/// How long a node that does not answer can hold up a message.
const ANSWER_TIME: Duration = Duration::from_secs(1);
const ANSWER_CHECK: Duration = Duration::from_millis(2);
/// How many messages a reliable subscriber can fall behind by.
const BACKLOG: usize = 4096;

pub struct Reader(Handle);
pub struct Writer(Handle);

struct Handle {
    guid: Guid,
    name: String,
    domain: Arc<Domain>,
}

impl Reader {
    /// It asks for no deadline, so that it matches every writer that it can.
    pub fn open(domain: &Arc<Domain>, channel: &Channel, profile: Profile) -> Reader {
        let profile = Profile { deadline: None, lifespan: None, ..profile };
        Reader(Handle::open(domain, channel, profile, None))
    }

    pub fn guid(&self) -> Guid {
        self.0.guid
    }

    /// Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Sample {
        // A busy topic must not keep the other routes from this thread.
        tokio::task::consume_budget().await;
        std::future::poll_fn(|context| {
            self.take(Some(context.waker())).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Whether a latched topic's writer has dropped all but its last message. A writer tells a new
    /// reader what it holds, even where it does not announce its depth.
    pub async fn holds_only_last(domain: &Arc<Domain>, channel: &Channel, writer: Guid) -> bool {
        let probe = Handle::open(domain, channel, Profile::LATCHED, None);
        let held = probe.poll(|participant| participant.held(probe.guid.entity, writer)).await;
        held.is_some_and(|held| held.start > 1 && held.end == held.start + 1)
    }

    pub fn try_next(&mut self) -> Option<Sample> {
        self.take(None)
    }

    /// Waits until the nodes that write the topic know of this reader.
    pub async fn introduced(&self) {
        self.0.introduced().await
    }

    fn take(&self, waker: Option<&Waker>) -> Option<Sample> {
        loop {
            let sample =
                self.0.domain.state.lock().unwrap().participant.take(self.0.guid.entity, waker)?;
            if sample.is_too_large {
                count_drops(&self.0.name, "too large", 1);
            } else if !sample.payload.is_empty() {
                return Some(sample);
            }
        }
    }
}

impl Writer {
    pub fn open(domain: &Arc<Domain>, channel: &Channel, profile: Profile) -> Writer {
        let for_late_joiners = usize::from(profile.latched);
        let history = History { for_repairs: BACKLOG, for_late_joiners };
        Writer(Handle::open(domain, channel, profile, Some(history)))
    }

    /// It never repeats a message once it has written a newer one.
    pub fn open_for_commands(domain: &Arc<Domain>, channel: &Channel, profile: Profile) -> Writer {
        let history = History { for_repairs: 1, for_late_joiners: 0 };
        Writer(Handle::open(domain, channel, profile, Some(history)))
    }

    pub fn guid(&self) -> Guid {
        self.0.guid
    }

    /// Waits until the nodes that read the topic know of this writer. Before that, only the
    /// reliable ones are sure to get what it writes.
    pub async fn introduced(&self) {
        self.0.introduced().await
    }

    pub fn keep_for_late_joiners(&self, messages: usize) {
        self.0.domain.with(|participant, _| participant.keep(self.0.guid.entity, messages));
    }

    pub fn write(&self, payload: Bytes) {
        self.write_related(payload, None, None);
    }

    /// Gives the sample's number.
    pub(super) fn write_related(
        &self,
        payload: Bytes,
        related: Option<SampleId>,
        only: Option<Prefix>,
    ) -> i64 {
        let sample =
            Sample { payload, related, written: Some(SystemTime::now()), ..Sample::default() };
        self.0
            .domain
            .with(|participant, now| participant.write(now, self.0.guid.entity, sample, only))
    }
}

impl Handle {
    fn open(
        domain: &Arc<Domain>,
        channel: &Channel,
        profile: Profile,
        history: Option<History>,
    ) -> Handle {
        let type_hash = channel.type_hash.clone().or_else(|| domain.graph().type_hash(channel));
        let (topic, dds_type) = (channel.topic.clone(), channel.dds_type());
        let endpoint = Endpoint { topic, dds_type, type_hash, profile, ..Endpoint::default() };
        let guid = domain.with(|participant, now| participant.add(now, endpoint, history));
        let name = names::topic_of(&channel.topic).unwrap_or(&channel.topic).into();
        Handle { guid, name, domain: domain.clone() }
    }

    async fn introduced(&self) {
        self.poll(|participant| participant.is_known(self.guid).then_some(())).await;
    }

    /// `None` if there is no answer in time.
    async fn poll<T>(&self, ask: impl Fn(&Participant) -> Option<T>) -> Option<T> {
        let started = Instant::now();
        loop {
            let answer = ask(&self.domain.state.lock().unwrap().participant);
            if answer.is_some() || started.elapsed() > ANSWER_TIME {
                return answer;
            }
            tokio::time::sleep(ANSWER_CHECK).await;
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.domain.with(|participant, now| participant.remove(now, self.guid));
    }
}
