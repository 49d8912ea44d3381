//! Services: a topic of requests and a topic of replies. Cyclone DDS ties a reply to its request
//! by sixteen bytes ahead of each body, and the others by an identity beside it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, ensure};
use bytes::Bytes;

use super::{Domain, Reader, Writer, cdr};
use crate::names::Channel;
use crate::rtps::{CYCLONE, Guid, Profile, Sample, SampleId};

const CYCLONE_ID_BYTES: usize = 16;

/// Calls a node's service.
pub struct Caller {
    requests: Writer,
    replies: Reader,
    request_topic: String,
    calls: i64,
    domain: Arc<Domain>,
}

/// Answers nodes' calls.
pub struct Replier {
    replies: Writer,
    reply_topic: String,
    domain: Arc<Domain>,
}

/// One for each service, even if calls outlive their route and it starts again. To Fast DDS, a
/// service with more writers of replies than readers of requests is not available.
#[derive(Clone, Default)]
pub struct Repliers(Arc<Mutex<HashMap<NameAndType, Weak<Replier>>>>);

type NameAndType = (String, String);

/// Who made a request, and how its reply must be marked.
pub struct Requester {
    pub writer: Guid,
    id: RequestId,
}

enum RequestId {
    Ahead(Bytes),
    Beside(SampleId),
}

impl Caller {
    pub fn open(domain: &Arc<Domain>, name: &str, type_name: &str) -> Caller {
        let (requests, replies) =
            (Channel::requests(name, type_name), Channel::replies(name, type_name));
        Caller {
            replies: Reader::open(domain, &replies, Profile::RELIABLE),
            requests: Writer::open(domain, &requests, Profile::RELIABLE),
            request_topic: requests.topic,
            calls: 0,
            domain: domain.clone(),
        }
    }

    /// Waits until the server knows where its replies should go.
    pub async fn introduced(&self) {
        self.replies.introduced().await
    }

    /// Gives the number that the reply will have.
    pub fn send(&mut self, request: &Bytes) -> anyhow::Result<i64> {
        ensure!(cdr::is_cdr(request), "the request is {}", cdr::NOT_CDR);
        let graph = self.domain.graph();
        let server = graph.readers(&self.request_topic).first().context("no node serves it")?;
        let number = self.calls + 1;
        self.calls = if server.guid.vendor() == CYCLONE {
            let id = [self.cyclone_id(), number.to_le_bytes()];
            self.requests.write_related(join_cyclone(id.as_flattened(), request), None, None)
        } else {
            let related = SampleId { writer: self.replies.guid(), number };
            self.requests.write_related(request.clone(), Some(related), None)
        };
        Ok(self.calls)
    }

    /// The next reply to this caller, with its number. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> (i64, Bytes) {
        loop {
            let reply = self.replies.next().await;
            if let Some(reply) = self.own(reply) {
                return reply;
            }
        }
    }

    fn own(&self, reply: Sample) -> Option<(i64, Bytes)> {
        if reply.id.writer.vendor() == CYCLONE {
            let (id, payload) = split_cyclone(&reply.payload)?;
            let number = id.strip_prefix(&self.cyclone_id())?.try_into().ok()?;
            return Some((i64::from_le_bytes(number), payload));
        }
        let SampleId { writer, number } = reply.related?;
        [self.replies.guid(), self.requests.guid()]
            .contains(&writer)
            .then_some((number, reply.payload))
    }

    fn cyclone_id(&self) -> [u8; 8] {
        let Guid { prefix: [.., a, b, c, d], entity: [e, f, g, h] } = self.requests.guid();
        [a, b, c, d, e, f, g, h]
    }
}

impl Requester {
    /// With the request as a plain payload. `None` if it is too short to be one.
    pub fn of(request: Sample) -> Option<(Requester, Bytes)> {
        let Sample { id: SampleId { writer, number }, related, payload, .. } = request;
        if writer.vendor() == CYCLONE {
            let (id, payload) = split_cyclone(&payload)?;
            return Some((Requester { writer, id: RequestId::Ahead(id) }, payload));
        }
        // Fast DDS names here the reader that awaits the reply.
        let id = SampleId { writer: related.map_or(writer, |it| it.writer), number };
        Some((Requester { writer, id: RequestId::Beside(id) }, payload))
    }
}

impl Repliers {
    pub fn open(&self, domain: &Arc<Domain>, name: &str, type_name: &str) -> Arc<Replier> {
        let mut all = self.0.lock().unwrap();
        if all.len() == all.capacity() {
            all.retain(|_, replier| replier.strong_count() > 0);
        }
        let known = all.entry((name.into(), type_name.into())).or_default();
        let replier =
            known.upgrade().unwrap_or_else(|| Replier::open(domain, name, type_name).into());
        *known = Arc::downgrade(&replier);
        replier
    }
}

impl Replier {
    fn open(domain: &Arc<Domain>, name: &str, type_name: &str) -> Replier {
        let channel = Channel::replies(name, type_name);
        let replies = Writer::open(domain, &channel, Profile::RELIABLE);
        Replier { replies, reply_topic: channel.topic, domain: domain.clone() }
    }

    /// Waits until the requester's reader is known, or it would miss the reply.
    pub async fn reply(&self, requester: &Requester, reply: Bytes) -> anyhow::Result<()> {
        ensure!(cdr::is_cdr(&reply), "the reply is {}", cdr::NOT_CDR);
        let (payload, related) = match &requester.id {
            RequestId::Ahead(id) => (join_cyclone(id, &reply), None),
            RequestId::Beside(id) => (reply, Some(*id)),
        };
        let (named, process) = (
            related.map(|id| id.writer).filter(|&it| it != requester.writer),
            requester.writer.prefix,
        );
        let is_awaiting = |reader: Guid| named.map_or(reader.prefix == process, |it| it == reader);
        self.domain
            .until(|graph| graph.readers(&self.reply_topic).iter().any(|it| is_awaiting(it.guid)))
            .await;
        // A client of the other kind could not read it.
        self.replies.write_related(payload, related, Some(process));
        Ok(())
    }
}

/// The id, and the payload without it.
fn split_cyclone(payload: &Bytes) -> Option<(Bytes, Bytes)> {
    let (header, rest) = payload.split_at_checked(cdr::HEADER_BYTES)?;
    let (id, body) = rest.split_at_checked(CYCLONE_ID_BYTES)?;
    Some((payload.slice_ref(id), [header, body].concat().into()))
}

fn join_cyclone(id: &[u8], payload: &[u8]) -> Bytes {
    let (header, body) = payload.split_at(cdr::HEADER_BYTES);
    [header, id, body].concat().into()
}
