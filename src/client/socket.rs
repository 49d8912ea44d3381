//! A client's UDP socket, with GSO, GRO and the marking of urgent datagrams.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use quinn_udp::{RecvMeta, UdpSocketState};
use rustix::io::Errno;
use socket2::{Domain, MsgHdr, SockRef, Type};

use super::embed::lock;
use crate::net::{Outbox, Path, Transmit};
use crate::time::Time;
use crate::udp::{Message, RETRY_PAUSE, Sender, SystemCall};

/// The kernel grants as much of this as its limits allow, and uses memory only for what waits.
const KERNEL_BUFFER_BYTES: usize = 8 << 20;
/// The most that GRO joins into one read.
const READ_BYTES: usize = 64 << 10;
const READS: usize = 8;

pub struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
    sender: Mutex<Sender<SendOne>>,
}

/// The datagrams that a client's own machine has refused to send, as it does while a link is down.
#[derive(Debug)]
#[non_exhaustive]
pub struct SendFailures {
    pub datagrams: u64,
    pub last_cause: Option<io::Error>,
}

pub(super) struct Sent {
    /// When to flush and send again at the latest.
    pub again: Time,
    /// How many datagrams were refused, and why the last was.
    pub failure: Option<(u64, Errno)>,
}

struct SendOne;

impl SystemCall for SendOne {
    fn send(
        &mut self,
        socket: &UdpSocket,
        is_ipv6: bool,
        runs: &[Transmit],
    ) -> Result<usize, Errno> {
        let (message, bytes) = (Message::new(&runs[0], is_ipv6), [IoSlice::new(runs[0].bytes)]);
        let header = MsgHdr::new().with_addr(&message.name).with_control(message.control());
        let sent = SockRef::from(socket).sendmsg(&header.with_buffers(&bytes), 0);
        sent.map(|_| 1).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}

/// Room for one call of [`Socket::receive`]. Sockets on one thread can share it.
pub struct ReceiveBuffer(pub(super) Vec<u8>);

impl Default for ReceiveBuffer {
    fn default() -> ReceiveBuffer {
        ReceiveBuffer(vec![0; READS * READ_BYTES])
    }
}

impl Socket {
    /// It is bound to no one address, so that it carries on when the machine's address changes. An
    /// IPv6 socket reaches IPv4 hubs too.
    pub fn new(is_ipv6: bool) -> io::Result<Socket> {
        Socket::bind(if is_ipv6 {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        })
    }

    pub(crate) fn bind(local: IpAddr) -> io::Result<Socket> {
        let address = SocketAddr::new(local, 0);
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        if local.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_recv_buffer_size(KERNEL_BUFFER_BYTES)?;
        socket.set_send_buffer_size(KERNEL_BUFFER_BYTES)?;
        socket.bind(&address.into())?;
        let state = UdpSocketState::new((&socket).into())?;
        let socket = UdpSocket::from(socket);
        let sender = Sender::new(&socket, SendOne, state.max_gso_segments() > 1)?;
        Ok(Socket { socket, state, sender: Mutex::new(sender) })
    }

    /// Sends and clears the outbox, and says when to flush and send again at the latest: at once if
    /// a datagram was too large for its path, and soon if some wait for room in the send buffer.
    pub fn send(&self, outbox: &mut Outbox) -> Time {
        let again = self.send_chosen(outbox, |_| true).again;
        outbox.clear();
        again
    }

    /// Sends a part of the outbox, and leaves it as it is.
    pub(super) fn send_chosen(
        &self,
        outbox: &mut Outbox,
        is_chosen: impl Fn(&Path) -> bool,
    ) -> Sent {
        let mut sender = lock(&self.sender);
        let failures_before = sender.tally().failures;
        sender.send_runs(&self.socket, outbox.transmits().filter(|run| is_chosen(&run.path)));
        let again = if sender.report_too_large(outbox) {
            Time::now()
        } else if sender.has_backlog() {
            Time::now() + RETRY_PAUSE
        } else {
            Time::NEVER
        };
        let failed = sender.tally().failures - failures_before;
        let cause = sender.tally().last_failure.filter(|_| failed > 0);
        Sent { again, failure: cause.map(|cause| (failed, cause)) }
    }

    pub fn send_failures(&self) -> SendFailures {
        let sender = lock(&self.sender);
        let tally = sender.tally();
        SendFailures { datagrams: tally.failures, last_cause: tally.last_failure.map(Into::into) }
    }

    /// As the kernel reports it.
    pub fn receive_buffer_bytes(&self) -> io::Result<usize> {
        SockRef::from(&self.socket).recv_buffer_size()
    }

    /// Hands over what has arrived, with a time read after it had. True if more may be waiting.
    pub fn receive(
        &self,
        buffer: &mut ReceiveBuffer,
        mut handle: impl FnMut(Time, SocketAddr, &mut [u8]),
    ) -> bool {
        let mut chunks = buffer.0.chunks_mut(READ_BYTES).map(IoSliceMut::new);
        let mut reads: [IoSliceMut; READS] =
            std::array::from_fn(|_| chunks.next().expect("it has as many chunks"));
        let mut metadata = [RecvMeta::default(); READS];
        let count = self.state.recv((&self.socket).into(), &mut reads, &mut metadata).unwrap_or(0);
        let now = Time::now();
        for (read, meta) in reads.iter_mut().zip(&metadata).take(count) {
            let mut from = meta.addr;
            from.set_ip(from.ip().to_canonical());
            read[..meta.len]
                .chunks_mut(meta.stride.max(1))
                .for_each(|datagram| handle(now, from, datagram));
        }
        count == READS
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
