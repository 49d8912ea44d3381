//! A unit's socket: UDP, or a TCP connection that is made again whenever it breaks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::client::socket::{ReceiveBuffer, Socket as UdpSocket};
use crate::net::Outbox;
use crate::r2r::stream::Deframer;
use crate::r2r::unit::Unit;
use crate::time::Time;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_AFTER: Duration = Duration::from_millis(500);
/// A connection that carries no login for this long is given up, since its peer may be gone.
const LOGIN_WAIT: Duration = Duration::from_secs(10);
/// A port that hears nothing for this long is replaced, since a router can keep a bad entry for it.
const PORT_WAIT: Duration = Duration::from_secs(3);
/// Past this, messages are dropped as a network would, and resent.
const MAX_UNWRITTEN_BYTES: usize = 2 << 20;
const TCP_READ_BYTES: usize = 64 << 10;

pub struct Transport {
    node: SocketAddr,
    socket: Socket,
}

enum Socket {
    Udp(Box<Port>),
    Tcp(Connection),
    Unconnected { retry_at: Time },
}

struct Port {
    socket: UdpSocket,
    buffer: ReceiveBuffer,
    outbox: Outbox,
    heard_at: Time,
    /// When to try what found the send buffer full.
    retry_at: Time,
}

struct Connection {
    stream: TcpStream,
    buffer: Vec<u8>,
    deframer: Deframer,
    unwritten: Vec<u8>,
    useful_at: Time,
}

impl Transport {
    pub fn new(node: SocketAddr, over_tcp: bool) -> io::Result<Transport> {
        let socket = match over_tcp {
            true => Socket::Unconnected { retry_at: Time::LONG_AGO },
            false => Socket::Udp(Port::open(Time::now(), node)?),
        };
        Ok(Transport { node, socket })
    }

    /// Gives the unit what has arrived, and sends what it has to say.
    pub fn exchange(&mut self, now: Time, unit: &mut Unit) {
        if matches!(self.socket, Socket::Unconnected { retry_at } if retry_at <= now) {
            self.socket = match Connection::open(self.node) {
                Ok(connection) => {
                    unit.handle_disconnect(now);
                    Socket::Tcp(connection)
                }
                Err(_) => Socket::Unconnected { retry_at: Time::now() + RECONNECT_AFTER },
            };
        }
        match &mut self.socket {
            Socket::Udp(port) => {
                port.receive(now, self.node, unit);
                if !unit.is_logged_in()
                    && now >= port.heard_at + PORT_WAIT
                    && let Ok(fresh) = Port::open(now, self.node)
                {
                    *port = fresh;
                }
                port.send(now, self.node, unit);
            }
            Socket::Tcp(connection) => {
                if connection.exchange(now, unit).is_err() {
                    self.socket = Socket::Unconnected { retry_at: now + RECONNECT_AFTER };
                    unit.handle_disconnect(now);
                }
            }
            Socket::Unconnected { .. } => while unit.poll_transmit(now).is_some() {},
        }
    }

    /// Sleeps until the socket or `wake` is ready, or until the deadline.
    pub fn wait(&self, wake: &OwnedFd, deadline: Time) {
        let (socket, flags, deadline) = match &self.socket {
            Socket::Udp(port) => (port.socket.as_fd(), PollFlags::IN, deadline.min(port.retry_at)),
            Socket::Tcp(Connection { stream, unwritten, .. }) if unwritten.is_empty() => {
                (stream.as_fd(), PollFlags::IN, deadline)
            }
            Socket::Tcp(tcp) => (tcp.stream.as_fd(), PollFlags::IN | PollFlags::OUT, deadline),
            Socket::Unconnected { retry_at } => {
                (wake.as_fd(), PollFlags::IN, deadline.min(*retry_at))
            }
        };
        let mut watched = [PollFd::new(wake, PollFlags::IN), PollFd::new(&socket, flags)];
        let timeout = deadline.since(Time::now()).try_into().ok();
        // An interrupted wait is only a short one.
        let _ = poll(&mut watched, timeout.as_ref());
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(wake, &mut [0; 8]);
        }
    }
}

impl Port {
    /// The socket is not connected, since that would pin it to a source address that may go away.
    fn open(now: Time, node: SocketAddr) -> io::Result<Box<Port>> {
        let socket = match node.ip() {
            ip if ip.is_loopback() => UdpSocket::bind(ip)?,
            ip => UdpSocket::new(ip.is_ipv6())?,
        };
        let (buffer, outbox) = Default::default();
        Ok(Box::new(Port { socket, buffer, outbox, heard_at: now, retry_at: Time::NEVER }))
    }

    fn receive(&mut self, now: Time, node: SocketAddr, unit: &mut Unit) {
        self.socket.receive(&mut self.buffer, |_, from, message| {
            if is_node(node, from) {
                self.heard_at = now;
                unit.handle_message(now, message);
            }
        });
    }

    fn send(&mut self, now: Time, node: SocketAddr, unit: &mut Unit) {
        while let Some(message) = unit.poll_transmit(now) {
            self.outbox.push_copy(node.into(), false, &message);
        }
        // What fails is a datagram that was lost, or a node that is not there yet.
        self.retry_at = self.socket.send(&mut self.outbox);
    }
}

impl Connection {
    fn open(node: SocketAddr) -> io::Result<Connection> {
        let stream = TcpStream::connect_timeout(&node, CONNECT_TIMEOUT)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let (deframer, unwritten) = Default::default();
        let buffer = vec![0; TCP_READ_BYTES];
        Ok(Connection { stream, buffer, deframer, unwritten, useful_at: Time::now() })
    }

    fn exchange(&mut self, now: Time, unit: &mut Unit) -> io::Result<()> {
        let mut received = match unless_blocked(self.stream.read(&mut self.buffer))? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            length => &self.buffer[..length.unwrap_or(0)],
        };
        while let Some(mut message) =
            self.deframer.next(&mut received).or(Err(ErrorKind::InvalidData))?
        {
            unit.handle_message(now, &mut message);
        }
        if unit.is_logged_in() {
            self.useful_at = now;
        } else if now >= self.useful_at + LOGIN_WAIT {
            return Err(ErrorKind::TimedOut.into());
        }
        while let Some(message) = unit.poll_transmit(now) {
            if self.unwritten.len() < MAX_UNWRITTEN_BYTES {
                self.unwritten.extend_from_slice(&message);
            }
        }
        if !self.unwritten.is_empty() {
            let written = unless_blocked(self.stream.write(&self.unwritten))?;
            self.unwritten.drain(..written.unwrap_or(0));
        }
        Ok(())
    }
}

/// The kernel takes an unspecified address to mean this machine.
fn is_node(node: SocketAddr, from: SocketAddr) -> bool {
    from.port() == node.port()
        && (from.ip() == node.ip().to_canonical()
            || (node.ip().is_unspecified() && from.ip().is_loopback()))
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}
