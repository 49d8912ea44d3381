//! The bridge's own readers and writers. Dropping one tells the nodes that it has gone.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

use super::Domain;
use crate::log::count_drops;
use crate::names::{self, Channel};
use crate::rtps::{Endpoint, Guid, History, Prefix, Profile, Sample, SampleId};

/// How long a node that does not answer can hold up the first message.
const INTRODUCTION_TIME: Duration = Duration::from_secs(1);
const INTRODUCTION_CHECK: Duration = Duration::from_millis(2);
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
    /// If it is latched, late joiners get the last `keep` messages.
    pub fn open(domain: &Arc<Domain>, channel: &Channel, profile: Profile, keep: usize) -> Writer {
        let for_late_joiners = if profile.latched { keep.max(1) } else { 0 };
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
        let started = Instant::now();
        while !self.domain.state.lock().unwrap().participant.is_known(self.guid)
            && started.elapsed() < INTRODUCTION_TIME
        {
            tokio::time::sleep(INTRODUCTION_CHECK).await;
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.domain.with(|participant, now| participant.remove(now, self.guid));
    }
}
