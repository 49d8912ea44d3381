//! One TCP connection a client, for any protocol. Like flowhub's clients, it makes one system call
//! for all that a client publishes in a turn, and allocates nothing for a message.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use flowhub::time::Time;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::Tls;
use super::stream::Stream;
use crate::load::Recorder;
use crate::plan::{Client, Plan};
use crate::target::{ClientCounters, Transport, Window, udp};

const EVENTS_PER_TURN: usize = 64;
const SUBSCRIBER_READ_BYTES: usize = 256 << 10;
const PUBLISHER_READ_BYTES: usize = 1 << 10;
/// A client with this much that its socket has not taken pushes back.
const UNSENT_BYTES: usize = 8 << 20;

pub trait Protocol {
    /// Connects and subscribes, in such a way that the server's last answer is [`Frame::Ready`].
    fn greet(&self, client: &Client, out: &mut Vec<u8>);

    /// What goes before a payload of this size.
    fn header(&self, name: &str, payload_bytes: usize) -> Vec<u8>;

    /// What goes after it.
    const TRAILER: &[u8];

    /// Whether the server sends a line before TLS begins.
    const GREETS_IN_CLEAR: bool = false;

    /// The first frame and its length, or `None` until it is whole.
    fn parse<'a>(&self, input: &'a [u8]) -> anyhow::Result<Option<(Frame<'a>, usize)>>;
}

#[derive(Debug, PartialEq)]
pub enum Frame<'a> {
    Message(&'a [u8]),
    Ready,
    /// The server wants this in reply.
    Question(&'static [u8]),
    Other,
}

pub struct TcpClients<'a, P> {
    protocol: &'a P,
    tls: Option<&'a Tls>,
    /// Room for one read of TLS records.
    records: Vec<u8>,
    server: SocketAddr,
    plan: &'a Plan,
    indexes: &'a [usize],
    connections: Vec<Option<Connection>>,
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    /// The client that published last. Its next messages may share the write.
    unflushed: Option<usize>,
    window: Option<Window<'a>>,
    /// What this thread has yet to add to the window.
    change: i64,
    counters: ClientCounters,
}

struct Connection {
    stream: Stream,
    input: Vec<u8>,
    read_bytes: usize,
    publications: Vec<Publication>,
    is_ready: bool,
    awaits_room: bool,
}

#[derive(Default)]
struct Publication {
    /// Made for `payload_bytes`, and kept while the size stays the same.
    header: Vec<u8>,
    payload_bytes: usize,
    audience: i64,
    saturates: bool,
}

impl<'a, P: Protocol> TcpClients<'a, P> {
    pub fn new(
        protocol: &'a P,
        tls: Option<&'a Tls>,
        server: SocketAddr,
        plan: &'a Plan,
        indexes: &'a [usize],
        in_flight: &'a AtomicI64,
    ) -> anyhow::Result<Self> {
        Ok(TcpClients {
            protocol,
            tls,
            records: Vec::with_capacity(SUBSCRIBER_READ_BYTES),
            server,
            plan,
            indexes,
            connections: indexes.iter().map(|_| None).collect(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(EVENTS_PER_TURN),
            unflushed: None,
            window: plan.saturates().then(|| Window::new(in_flight)),
            change: 0,
            counters: ClientCounters::default(),
        })
    }

    fn flush(&mut self, client: usize) -> anyhow::Result<()> {
        let Some(Connection { stream, awaits_room, .. }) = &mut self.connections[client] else {
            return Ok(());
        };
        if std::mem::replace(awaits_room, stream.send(&mut self.counters)?) != *awaits_room {
            let room = if *awaits_room { EventFlags::OUT } else { EventFlags::empty() };
            let data = EventData::new_u64(client as u64);
            epoll::modify(&self.epoll, &stream.socket, data, EventFlags::IN | room)?;
        }
        Ok(())
    }

    fn receive(&mut self, client: usize, recorder: &mut Recorder) -> anyhow::Result<()> {
        let Some(connection) = &mut self.connections[client] else { return Ok(()) };
        let Connection { stream, input, read_bytes, is_ready, .. } = connection;
        input.reserve(*read_bytes);
        stream.receive(input, &mut self.records, &mut self.counters)?;
        let (now, mut used, mut delivered_bytes) = (Time::now(), 0, 0);
        while let Some((frame, length)) = self.protocol.parse(&input[used..])? {
            used += length;
            match frame {
                Frame::Message(payload) => {
                    delivered_bytes += payload.len() as i64;
                    recorder.deliver(now, payload, false);
                }
                Frame::Ready => *is_ready = true,
                Frame::Question(reply) => stream.output.extend(reply),
                Frame::Other => {}
            }
        }
        input.drain(..used);
        self.change -= delivered_bytes;
        Ok(())
    }
}

impl<P: Protocol> Transport for TcpClients<'_, P> {
    fn join(&mut self, client: usize) -> anyhow::Result<()> {
        let (planned, socket) = (&self.plan.clients[self.indexes[client]], super::tcp_socket()?);
        rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
        match rustix::net::connect(&socket, &self.server) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        epoll::add(&self.epoll, &socket, EventData::new_u64(client as u64), EventFlags::IN)?;
        let tls = self.tls.map(|tls| tls.connect(self.server)).transpose()?;
        let mut stream = Stream::new(socket.into(), tls, P::GREETS_IN_CLEAR);
        self.protocol.greet(planned, &mut stream.output);
        let publications = planned.publications.iter().map(|publication| Publication {
            audience: publication.audience.into(),
            saturates: publication.timing.rate_hz().is_none(),
            ..Publication::default()
        });
        let subscribes = !planned.subscriptions.is_empty();
        self.connections[client] = Some(Connection {
            stream,
            input: Vec::new(),
            read_bytes: if subscribes { SUBSCRIBER_READ_BYTES } else { PUBLISHER_READ_BYTES },
            publications: publications.collect(),
            is_ready: false,
            awaits_room: false,
        });
        self.flush(client)
    }

    fn is_ready(&mut self, client: usize) -> anyhow::Result<bool> {
        Ok(self.connections[client].as_ref().is_some_and(|connection| connection.is_ready))
    }

    fn leave(&mut self, client: usize) {
        self.connections[client] = None;
    }

    #[inline]
    fn publish(
        &mut self,
        now: Time,
        client: usize,
        publication: usize,
        payload: &[u8],
    ) -> anyhow::Result<bool> {
        if let Some(other) = self.unflushed.replace(client).filter(|&other| other != client) {
            self.flush(other)?;
        }
        let Some(Connection { stream, publications, .. }) = &mut self.connections[client] else {
            return Ok(false);
        };
        let flow = &mut publications[publication];
        if stream.unsent_bytes() >= UNSENT_BYTES {
            return Ok(false);
        } else if let Some(window) = &mut self.window {
            if flow.saturates && !window.has_room(now, payload.len(), self.change) {
                return Ok(false);
            }
            self.change += payload.len() as i64 * flow.audience;
        }
        if std::mem::replace(&mut flow.payload_bytes, payload.len()) != payload.len() {
            let name = &self.plan.clients[self.indexes[client]].publications[publication].name;
            flow.header = self.protocol.header(name, payload.len());
        }
        let output = &mut stream.output;
        output.extend_from_slice(&flow.header);
        output.extend_from_slice(payload);
        output.extend_from_slice(P::TRAILER);
        Ok(true)
    }

    fn poll(&mut self, timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool> {
        if let Some(client) = self.unflushed.take() {
            self.flush(client)?;
        }
        self.events.clear();
        udp::wait(&self.epoll, timeout, &mut self.events)?;
        for index in 0..self.events.len() {
            let client = { self.events[index].data }.u64() as usize;
            self.receive(client, recorder)?;
            self.flush(client)?;
        }
        if let Some(Window { in_flight, .. }) = self.window {
            in_flight.fetch_add(std::mem::take(&mut self.change), Ordering::Relaxed);
        }
        Ok(!self.events.is_empty())
    }

    fn counters(&self) -> ClientCounters {
        self.counters.clone()
    }
}

/// Checks that `bytes` is exactly one frame, and no frame when any of its end is missing.
#[cfg(test)]
#[track_caller]
pub fn assert_parses(protocol: &impl Protocol, bytes: &[u8], frame: Frame) {
    (0..bytes.len()).for_each(|cut| assert_eq!(protocol.parse(&bytes[..cut]).unwrap(), None));
    assert_eq!(protocol.parse(&bytes.repeat(2)).unwrap(), Some((frame, bytes.len())));
}
