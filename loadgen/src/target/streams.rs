//! One thread's WebSocket streams to a hub, one a client. They are the library's own, without the
//! descriptors that a tunnel adds for a client's thread.

use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, ensure};
use flowhub::client::core::Core;
use flowhub::client::tunnel::Connector;
use flowhub::net::{Outbox, SocketId};
use flowhub::time::Time;
use flowhub::websocket::{READ_BYTES, Stream};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::ClientCounters;
use crate::plan::Link;

const EVENTS_PER_TURN: usize = 128;
/// How often to look for streams that have opened, while some are opening.
const OPENING_POLL: Duration = Duration::from_millis(1);

pub struct Streams {
    ports: Vec<Port>,
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    buffer: Vec<u8>,
    datagram: Vec<u8>,
    opening: Vec<(usize, mpsc::Receiver<io::Result<Stream>>)>,
    /// The clients whose streams have opened, and which have not been told.
    opened: Vec<usize>,
    pub counters: ClientCounters,
}

#[derive(Default)]
struct Port {
    stream: Option<Box<Stream>>,
    /// The core's name for it.
    socket: SocketId,
    is_new: bool,
    awaits_room: bool,
}

impl Streams {
    pub fn new(clients: usize) -> io::Result<Streams> {
        Ok(Streams {
            ports: (0..clients).map(|_| Port::default()).collect(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(EVENTS_PER_TURN),
            buffer: vec![0; READ_BYTES],
            datagram: Vec::new(),
            opening: Vec::new(),
            opened: Vec::new(),
            counters: ClientCounters::default(),
        })
    }

    /// Opening blocks, so it has a thread. That thread is in the caller's network namespace.
    pub fn open(&mut self, client: usize, hub: Arc<Connector>, link: Link) -> anyhow::Result<()> {
        ensure!(link.is_perfect(), "a scenario's links impair only UDP; use --link for WebSocket");
        let (tell, outcome) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || _ = tell.send(hub.connect().map(|(stream, _)| stream)))?;
        self.opening.push((client, outcome));
        Ok(())
    }

    /// Sends the outbox, and closes the stream.
    pub fn close(&mut self, client: usize, outbox: &mut Outbox) {
        self.send(Time::now(), client, outbox);
        self.ports[client] = Port::default();
        self.opening.retain(|(opening, _)| *opening != client);
    }

    /// Sends and clears the outbox. A stream that has failed is left for the next read to find.
    #[inline]
    pub fn send(&mut self, now: Time, client: usize, outbox: &mut Outbox) {
        let Port { stream, socket, awaits_room, .. } = &mut self.ports[client];
        for run in outbox.transmits() {
            *socket = run.path.socket;
            stream.iter_mut().for_each(|stream| stream.queue(now, &run));
            self.counters.packets_sent += run.datagrams().len() as u64;
            self.counters.bytes_sent += run.bytes.len() as u64;
        }
        outbox.clear();
        let Some(stream) = stream else { return };
        _ = stream.flush(now);
        if std::mem::replace(awaits_room, stream.has_output()) != *awaits_room {
            let room = if *awaits_room { EventFlags::OUT } else { EventFlags::empty() };
            let data = EventData::new_u64(client as u64);
            _ = epoll::modify(&self.epoll, stream, data, EventFlags::IN | room);
        }
    }

    /// Waits up to `timeout`. True if there is a client to `receive` for.
    pub fn wait(&mut self, timeout: Duration) -> anyhow::Result<bool> {
        let timeout = if self.opening.is_empty() { timeout } else { timeout.min(OPENING_POLL) };
        super::udp::wait(&self.epoll, timeout, &mut self.events)?;
        for index in (0..self.opening.len()).rev() {
            let Ok(outcome) = self.opening[index].1.try_recv() else { continue };
            let (client, _) = self.opening.swap_remove(index);
            let stream = outcome.context("cannot open a WebSocket to the hub")?;
            epoll::add(&self.epoll, &stream, EventData::new_u64(client as u64), EventFlags::IN)?;
            (self.ports[client].stream, self.ports[client].is_new) = (Some(stream.into()), true);
            self.opened.push(client);
        }
        Ok(!self.events.is_empty() || !self.opened.is_empty())
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<usize> {
        self.events.pop().map(|event| event.data.u64() as usize).or_else(|| self.opened.pop())
    }

    /// Hands the core what one read brings.
    #[inline]
    pub fn receive(
        &mut self,
        client: usize,
        hub: std::net::SocketAddr,
        core: &mut Core,
    ) -> anyhow::Result<()> {
        let Port { stream: Some(stream), socket, is_new, .. } = &mut self.ports[client] else {
            return Ok(());
        };
        if std::mem::take(is_new) {
            core.handle_socket_ready(Time::now(), *socket);
        }
        let received = stream.receive(&mut self.buffer, |now, datagram| {
            self.counters.packets_received += 1;
            self.counters.bytes_received += datagram.len() as u64;
            datagram.clone_into(&mut self.datagram);
            core.handle_datagram(now, hub, &mut self.datagram);
        });
        received.map(drop).context("a WebSocket to the hub has failed")
    }
}
