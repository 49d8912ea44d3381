//! One WebSocket connection, on a socket that never blocks.
//!
//! Nothing passes what TCP has been given. So the socket is given little more than it can send at
//! once, and the rest waits here, where urgent datagrams go first.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::SockRef;
use tungstenite::error::ProtocolError;
use tungstenite::protocol::{Role, WebSocketConfig, WebSocketContext};
use tungstenite::{Error, Message};

use super::lane::{KEPT_BYTES, Lane};
use super::layers::{self, Layers, Tls};
use crate::net::{JUMBO_DATAGRAM_BYTES, Transmit};
use crate::time::Time;

/// A good size for the buffer of [`Stream::receive`].
pub const READ_BYTES: usize = 64 << 10;
/// The socket counts as full once it holds this much that it has not sent.
const UNSENT_BYTES: usize = 4 << 10;
/// The most of one lane in one write, which is one TLS record.
const WRITE_BYTES: usize = 16 << 10;
/// TCP's quickest timeout, and a little more. After a longer stall, stale commands would only hold
/// up fresh ones.
const LONGEST_URGENT_WAIT: Duration = Duration::from_millis(250);
/// More pings and pongs than this in one read are a flood.
const MAX_CONTROL_FRAMES: usize = 64;

/// An error of kind `InvalidData` means that the peer broke the protocol. Any error ends the stream.
pub struct Stream {
    socket: TcpStream,
    tls: Tls,
    reader: WebSocketContext,
    role: Role,
    urgent: Lane,
    ordinary: Lane,
    /// The part of a write that the socket did not take.
    unwritten: Vec<u8>,
    /// Written since the socket was last known to have room.
    unchecked_bytes: usize,
    /// When the socket last took anything, while more waits.
    blocked_since: Option<Time>,
    dropped: u64,
}

impl Stream {
    pub fn new(socket: TcpStream, tls: Tls, role: Role) -> io::Result<Stream> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        // `poll` reports room below half of this mark.
        SockRef::from(&socket).set_tcp_notsent_lowat(2 * UNSENT_BYTES as u32)?;
        let config = WebSocketConfig::default()
            // It is filled from memory and zeroed before each read, so a small one is the quickest.
            .read_buffer_size(512)
            .write_buffer_size(0)
            .max_frame_size(Some(JUMBO_DATAGRAM_BYTES))
            .max_message_size(Some(JUMBO_DATAGRAM_BYTES));
        Ok(Stream {
            socket,
            tls,
            reader: WebSocketContext::new(role, Some(config)),
            role,
            urgent: Lane::default(),
            ordinary: Lane::default(),
            unwritten: Vec::new(),
            unchecked_bytes: 0,
            blocked_since: None,
            dropped: 0,
        })
    }

    /// Reads the socket once and hands over each whole datagram, with a time read after it came.
    /// Gives the bytes that were read. If they filled `buffer`, more may be waiting.
    pub fn receive(
        &mut self,
        buffer: &mut [u8],
        mut handle: impl FnMut(Time, &[u8]),
    ) -> io::Result<usize> {
        let length = match self.socket.read(buffer) {
            Ok(0) => return Err(closed()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            read => read?,
        };
        let (now, received) = (Time::now(), &buffer[..length]);
        let mut layers = Layers { now, received, tls: &mut self.tls, answers: &mut self.urgent };
        let mut control_frames = 0;
        loop {
            match self.reader.read(&mut layers) {
                Ok(Message::Binary(datagram)) => handle(now, &datagram),
                Ok(Message::Ping(_) | Message::Pong(_)) if control_frames < MAX_CONTROL_FRAMES => {
                    control_frames += 1;
                }
                Ok(Message::Close(_)) => {
                    _ = self.reader.flush(&mut layers);
                    _ = self.flush(now);
                    return Err(closed());
                }
                Ok(_) => return Err(malformed("it sent something other than datagrams")),
                Err(Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(length);
                }
                Err(Error::Protocol(ProtocolError::ResetWithoutClosingHandshake)) => {
                    return Err(closed());
                }
                Err(error) => return Err(malformed(error)),
            }
        }
    }

    /// Nothing leaves before [`flush`](Stream::flush).
    pub fn queue<To>(&mut self, now: Time, run: &Transmit<To>) {
        let lane = if run.urgent { &mut self.urgent } else { &mut self.ordinary };
        for datagram in run.datagrams() {
            // A mask keeps a web page from choosing the bytes that a proxy sees. No one chooses these.
            let mask = (self.role == Role::Client).then(|| fastrand::u32(..).to_ne_bytes());
            // One that was packed just before a move from UDP may be larger, and would end the stream.
            let is_queued =
                datagram.len() <= JUMBO_DATAGRAM_BYTES && lane.push(now, datagram, mask);
            self.dropped += u64::from(!is_queued);
        }
    }

    /// Whether a flush has anything to write.
    pub fn has_output(&self) -> bool {
        !(self.urgent.is_empty() && self.ordinary.is_empty() && self.unwritten.is_empty())
    }

    /// Writes what the socket has room for. While there is [more](Stream::has_output), call it again
    /// when the socket is writable.
    pub fn flush(&mut self, now: Time) -> io::Result<()> {
        if self.blocked_since.is_some() {
            self.dropped += self.urgent.drop_before(now - LONGEST_URGENT_WAIT) as u64;
        }
        while self.has_output() {
            if self.unwritten.is_empty() {
                self.fill_write()?;
            }
            if self.unwritten.is_empty() || !self.write()? {
                self.blocked_since.get_or_insert(now);
                break;
            }
        }
        Ok(())
    }

    /// Since when it has had output of which the socket took nothing.
    pub fn blocked_since(&self) -> Option<Time> {
        self.blocked_since.filter(|_| self.has_output())
    }

    /// How many datagrams have found no room, or waited too long for it, since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    /// Gives back what a burst made its buffers grow to.
    pub fn trim(&mut self) {
        self.urgent.trim();
        self.ordinary.trim();
        self.unwritten.shrink_to(KEPT_BYTES);
    }

    /// Makes its close a reset, which also reaches a peer that does not read.
    pub fn reset_on_close(&self) {
        _ = SockRef::from(&self.socket).set_linger(Some(Duration::ZERO));
    }

    fn fill_write(&mut self) -> io::Result<()> {
        let takes_ordinary = !self.ordinary.is_empty() && self.has_room()?;
        let mut wrap = |frames: &[u8]| layers::wrap(&mut self.tls, frames, &mut self.unwritten);
        self.unchecked_bytes += self.urgent.take(WRITE_BYTES, &mut wrap)?;
        if takes_ordinary && self.urgent.is_empty() {
            self.unchecked_bytes += self.ordinary.take(WRITE_BYTES, &mut wrap)?;
        }
        Ok(())
    }

    /// A write heeds the mark only between the kernel's buffers of up to 64 KiB, and `poll` always.
    fn has_room(&mut self) -> io::Result<bool> {
        if self.unchecked_bytes >= UNSENT_BYTES {
            let mut socket = [PollFd::new(&self.socket, PollFlags::OUT)];
            let poll = || rustix::event::poll(&mut socket, Some(&Timespec::default()));
            if rustix::io::retry_on_intr(poll)? == 0 {
                return Ok(false);
            }
            self.unchecked_bytes = 0;
        }
        Ok(true)
    }

    /// False if the socket did not take it all.
    fn write(&mut self) -> io::Result<bool> {
        match self.socket.write(&self.unwritten) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            written => self.unwritten.drain(..written?),
        };
        self.blocked_since = None;
        Ok(self.unwritten.is_empty())
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the other end closed the connection")
}

fn malformed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    /// A client, and a server whose socket holds little.
    fn pair() -> (Stream, Stream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        SockRef::from(&listener).set_recv_buffer_size(8 << 10).unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let server = Stream::new(listener.accept().unwrap().0, None, Role::Server).unwrap();
        (Stream::new(client, None, Role::Client).unwrap(), server)
    }

    fn send(stream: &mut Stream, now: Time, urgent: bool, bytes: &[u8]) {
        stream.queue(now, &Transmit { path: (), bytes, segment_bytes: bytes.len(), urgent });
        stream.flush(now).unwrap();
    }

    /// All that `to` gets, up to the datagram `last`.
    fn receive_until(from: &mut Stream, to: &mut Stream, now: Time, last: &[u8]) -> Vec<Vec<u8>> {
        let (mut received, give_up) = (Vec::new(), Time::now() + Duration::from_secs(30));
        while !received.iter().any(|datagram| datagram == last) {
            assert!(Time::now() < give_up);
            from.flush(now).unwrap();
            to.receive(&mut [0; 1000], |_, datagram| received.push(datagram.to_vec())).unwrap();
        }
        received
    }

    #[test]
    fn datagrams_of_every_form_of_length_cross_whole_both_ways() {
        let ((mut a, mut b), now) = (pair(), Time::now());
        let lengths = [1, 2, 3, 4, 125, 126, 127, 1232, JUMBO_DATAGRAM_BYTES];
        let sent = lengths.map(|length| Vec::from_iter((0..length).map(|byte| byte as u8)));
        for _ in 0..2 {
            sent.iter().for_each(|datagram| send(&mut a, now, false, datagram));
            assert_eq!(receive_until(&mut a, &mut b, now, &sent[8]), sent);
            std::mem::swap(&mut a, &mut b);
        }
    }

    #[test]
    fn a_command_passes_all_but_what_the_sockets_hold() {
        let ((mut client, mut server), now) = (pair(), Time::now());
        (0..1000).for_each(|_| send(&mut client, now, false, &[0; 1000]));
        send(&mut client, now, true, b"stop");
        let received = receive_until(&mut client, &mut server, now, b"stop");
        let ahead = received.iter().position(|datagram| datagram == b"stop").unwrap();
        assert!(ahead < 32, "{ahead} kB came first");
        assert_eq!(client.take_dropped(), 0);
    }

    #[test]
    fn a_stall_drops_old_commands_and_holds_a_bounded_amount() {
        let ((mut client, mut server), now) = (pair(), Time::now());
        (0..2000).for_each(|_| send(&mut client, now, true, &[0; 1000]));
        assert_eq!((client.blocked_since(), client.take_dropped()), (Some(now), 0));
        (0..1000).for_each(|_| send(&mut client, now, true, &[0; 1000]));
        assert!(client.take_dropped() > 800);

        let later = now + 2 * LONGEST_URGENT_WAIT;
        client.flush(later).unwrap();
        send(&mut client, later, true, b"fresh");
        assert!(receive_until(&mut client, &mut server, later, b"fresh").len() < 100);
        assert!(client.take_dropped() > 1900);
    }
}
