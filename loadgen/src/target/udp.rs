//! One thread's UDP sockets, one a client, with the loss and delay of each client's link.
//!
//! A socket is connected, so a lone datagram is one `send` with no route lookup. Runs go by GSO
//! and come by GRO. One `epoll` call a turn finds the few sockets that have input. Behind a
//! wire, lone datagrams go by an [`Injector`].

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::time::Duration;

use flowhub::client::socket::{ReceiveBuffer, Socket};
use flowhub::net::Outbox;
use flowhub::time::Time;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::net::{SendFlags, sockopt};

use super::process::Process;
use super::{ClientCounters, ServerSample};
use crate::emulator::Injector;
use crate::plan::Link;

const EVENTS_PER_TURN: usize = 128;
/// So that one busy subscriber cannot hold up publishing.
const READS_PER_TURN: usize = 32;

pub struct Sockets {
    ports: Vec<Option<Port>>,
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    buffer: ReceiveBuffer,
    delayed: DelayLine,
    /// The delayed datagram that the next call of `receive` hands over.
    arrived: Option<Vec<u8>>,
    pub injector: Option<Injector>,
    pub counters: ClientCounters,
}

struct Port {
    socket: Socket,
    link: Option<Box<Impaired>>,
    /// Its own address and the server's, while it sends by the injector.
    injected: Option<[SocketAddrV4; 2]>,
}

struct Impaired {
    link: Link,
    /// When the last datagram in each direction comes out, which the next may not overtake.
    last: [Time; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Out,
    In,
}

/// The datagrams that links are delaying.
struct DelayLine {
    held: BTreeMap<(Time, u64), (usize, Direction, Vec<u8>)>,
    count: u64,
    lost: u64,
    random: fastrand::Rng,
}

impl Sockets {
    pub fn new(clients: usize, seed: u64) -> io::Result<Sockets> {
        let random = fastrand::Rng::with_seed(seed);
        Ok(Sockets {
            ports: (0..clients).map(|_| None).collect(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(EVENTS_PER_TURN),
            buffer: ReceiveBuffer::default(),
            delayed: DelayLine { held: BTreeMap::new(), count: 0, lost: 0, random },
            arrived: None,
            injector: None,
            counters: ClientCounters::default(),
        })
    }

    /// Returns the size of its receive buffer. Only a commander's datagrams are marked urgent.
    pub fn open(
        &mut self,
        client: usize,
        server: SocketAddr,
        link: Link,
        is_urgent: bool,
    ) -> anyhow::Result<usize> {
        let socket = Socket::new(server.is_ipv6()).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                anyhow::anyhow!("no local port is free; widen net.ipv4.ip_local_port_range")
            }
            _ => error.into(),
        })?;
        rustix::net::connect(&socket, &server)?;
        let class = flowhub::net::URGENT_DSCP << 2;
        match server {
            _ if !is_urgent => {}
            SocketAddr::V4(_) => sockopt::set_ip_tos(&socket, class)?,
            SocketAddr::V6(_) => sockopt::set_ipv6_tclass(&socket, class.into())?,
        }
        let data = epoll::EventData::new_u64(client as u64);
        epoll::add(&self.epoll, &socket, data, epoll::EventFlags::IN)?;
        let buffer_bytes = sockopt::socket_recv_buffer_size(&socket)?;
        let link = Some(link).filter(|link| !link.is_perfect());
        let link = link.map(|link| Box::new(Impaired { link, last: [Time::LONG_AGO; 2] }));
        let injected = match (rustix::net::getsockname(&socket)?.try_into()?, server) {
            _ if self.injector.is_none() || is_urgent || link.is_some() => None,
            (SocketAddr::V4(own), SocketAddr::V4(server)) => Some([own, server]),
            _ => None,
        };
        self.ports[client] = Some(Port { socket, link, injected });
        Ok(buffer_bytes)
    }

    /// Sends the outbox with no loss or delay, and closes the socket.
    pub fn close(&mut self, client: usize, outbox: &mut Outbox) {
        self.ports[client].iter_mut().for_each(|port| port.link = None);
        self.send(Time::LONG_AGO, client, outbox);
        self.injector.iter_mut().for_each(Injector::flush);
        self.ports[client] = None;
    }

    /// Sends and clears the outbox. What the kernel refuses is lost like any other datagram.
    #[inline]
    pub fn send(&mut self, now: Time, client: usize, outbox: &mut Outbox) {
        let Some(Port { socket, link, injected }) = &mut self.ports[client] else {
            return outbox.clear();
        };
        let mut has_runs = false;
        for transmit in outbox.transmits() {
            let is_run = transmit.bytes.len() > transmit.segment_bytes;
            has_runs |= is_run;
            self.counters.packets_sent +=
                if is_run { transmit.datagrams().len() as u64 } else { 1 };
            self.counters.bytes_sent += transmit.bytes.len() as u64;
        }
        if let Some(link) = link {
            for datagram in outbox.transmits().flat_map(|transmit| transmit.datagrams()) {
                self.delayed.carry(now, link, client, Direction::Out, datagram);
            }
        } else if let (Some(injector), Some([from, to]), false) =
            (&mut self.injector, *injected, has_runs)
        {
            outbox.transmits().for_each(|transmit| injector.push(from, to, transmit.bytes));
        } else if has_runs {
            // From now on it keeps to its socket, since the two ways could overtake each other.
            if injected.take().is_some() {
                self.injector.iter_mut().for_each(Injector::flush);
            }
            socket.send(outbox);
        } else {
            outbox.transmits().for_each(|transmit| send(socket, transmit.bytes));
        }
        outbox.clear();
    }

    /// Waits up to `timeout`. True if a socket has input, or a delayed datagram is due.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<bool> {
        self.injector.iter_mut().for_each(Injector::flush);
        let timeout = self.delayed.time_left().map_or(timeout, |left| left.min(timeout));
        wait(&self.epoll, timeout, &mut self.events)?;
        Ok(!self.events.is_empty() || self.delayed.is_due())
    }

    /// The next client to `receive` for. On the way it sends the delayed datagrams that are due.
    #[inline]
    pub fn next_ready(&mut self) -> Option<usize> {
        if let Some(event) = self.events.pop() {
            return Some(event.data.u64() as usize);
        }
        self.counters.link_drops = self.delayed.lost;
        while self.delayed.is_due() {
            let (_, (client, direction, datagram)) = self.delayed.held.pop_first()?;
            match &self.ports[client] {
                Some(_) if direction == Direction::In => {
                    self.arrived = Some(datagram);
                    return Some(client);
                }
                Some(port) => send(&port.socket, &datagram),
                None => {}
            }
        }
        None
    }

    /// Hands over a bounded batch, with a time read after it had arrived.
    #[inline]
    pub fn receive(&mut self, client: usize, mut handle: impl FnMut(Time, &mut [u8])) {
        if let Some(mut datagram) = self.arrived.take() {
            return handle(Time::now(), &mut datagram);
        }
        let Some(Port { socket, link, .. }) = &mut self.ports[client] else { return };
        let enough = self.counters.bytes_received + (256 << 10);
        for _ in 0..READS_PER_TURN {
            let has_more = socket.receive(&mut self.buffer, |now, _, datagram| {
                self.counters.packets_received += 1;
                self.counters.bytes_received += datagram.len() as u64;
                match link {
                    Some(link) => self.delayed.carry(now, link, client, Direction::In, datagram),
                    None => handle(now, datagram),
                }
            });
            if !has_more || self.counters.bytes_received > enough {
                break;
            }
        }
    }

    pub fn kernel_drops(&self) -> u64 {
        let stats = self.ports.iter().flatten().flat_map(|port| rustix::fs::fstat(&port.socket));
        let inodes: HashSet<_> = stats.map(|stat| stat.st_ino.to_string()).collect();
        kernel_drops(|_, inode| inodes.contains(inode))
    }
}

/// Adds to `events`. Before Linux 5.11 epoll's own timeout is in whole milliseconds.
#[inline]
pub fn wait(epoll: &OwnedFd, timeout: Duration, events: &mut Vec<epoll::Event>) -> io::Result<()> {
    let (mut sources, limit) = ([PollFd::new(epoll, PollFlags::IN)], timeout.try_into().ok());
    if timeout.is_zero() || rustix::event::poll(&mut sources, limit.as_ref()).unwrap_or(0) > 0 {
        epoll::wait(epoll, rustix::buffer::spare_capacity(events), Some(&Timespec::default()))?;
    }
    Ok(())
}

#[inline]
fn send(socket: &Socket, datagram: &[u8]) {
    _ = rustix::net::send(socket, datagram, SendFlags::empty());
}

/// For a server that counts nothing itself.
pub fn sample_server(process: &Process, address: SocketAddr) -> anyhow::Result<ServerSample> {
    let (sample, port) = (process.sample()?, format!(":{:04X}", address.port()));
    Ok(ServerSample { kernel_drops: kernel_drops(|local, _| local.ends_with(&port)), ..sample })
}

/// Sums the drops of the UDP sockets that `is_wanted` picks by local address and inode.
pub fn kernel_drops(is_wanted: impl Fn(&str, &str) -> bool) -> u64 {
    let tables =
        ["udp", "udp6"].map(|it| std::fs::read_to_string(format!("/proc/thread-self/net/{it}")));
    let lines = tables.iter().flatten().flat_map(|table| table.lines());
    let drops = lines.filter_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, local, .., inode, _, _, drops] if is_wanted(local, inode) => drops.parse::<u64>().ok(),
        _ => None,
    });
    drops.sum()
}

impl DelayLine {
    /// Until the first datagram comes out.
    fn time_left(&self) -> Option<Duration> {
        self.held.first_key_value().map(|((due, _), _)| due.since(Time::now()))
    }

    fn is_due(&self) -> bool {
        self.time_left() == Some(Duration::ZERO)
    }

    fn carry(
        &mut self,
        now: Time,
        Impaired { link, last }: &mut Impaired,
        client: usize,
        direction: Direction,
        datagram: &[u8],
    ) {
        if self.random.f64() < link.loss_percent.0 / 100.0 {
            self.lost += 1;
            return;
        }
        let due = &mut last[direction as usize];
        *due = (now + link.delay.0 + link.jitter.0.mul_f64(self.random.f64())).max(*due);
        self.count += 1;
        self.held.insert((*due, self.count), (client, direction, datagram.into()));
    }
}
