//! A client's UDP socket, with GSO, GRO and the marking of urgent datagrams.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use quinn_udp::{RecvMeta, UdpSocketState};
use socket2::{Domain, Type};

use crate::net::{Outbox, URGENT_DSCP};
use crate::time::Time;

/// The kernel grants as much of this as its limits allow, and uses memory only for what waits.
const KERNEL_BUFFER_BYTES: usize = 8 << 20;
/// The most that GRO joins into one read.
const READ_BYTES: usize = 64 << 10;
const READS: usize = 8;

/// It is bound to no one address, so that it carries on when the machine's address changes.
pub struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
    is_ipv6: bool,
}

/// Room for one call of [`Socket::receive`]. Sockets on one thread can share it.
pub struct ReceiveBuffer(Vec<u8>);

impl Default for ReceiveBuffer {
    fn default() -> ReceiveBuffer {
        ReceiveBuffer(vec![0; READS * READ_BYTES])
    }
}

impl Socket {
    /// An IPv6 socket reaches IPv4 hubs too.
    pub fn new(is_ipv6: bool) -> io::Result<Socket> {
        let any: IpAddr =
            if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let address = SocketAddr::new(any, 0);
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        // quinn-udp gives each datagram a traffic class of zero, so the socket's own applies
        // only to the urgent ones, which go round it.
        socket.set_tos_v4(u32::from(URGENT_DSCP) << 2)?;
        if is_ipv6 {
            socket.set_only_v6(false)?;
            socket.set_tclass_v6(u32::from(URGENT_DSCP) << 2)?;
        }
        socket.set_recv_buffer_size(KERNEL_BUFFER_BYTES)?;
        socket.set_send_buffer_size(KERNEL_BUFFER_BYTES)?;
        socket.bind(&address.into())?;
        let state = UdpSocketState::new((&socket).into())?;
        Ok(Socket { socket: socket.into(), state, is_ipv6 })
    }

    /// Sends and clears the outbox, and returns the number of datagrams. What the kernel refuses,
    /// as it does while a link is down, is lost like any other datagram.
    pub fn send(&self, outbox: &mut Outbox) -> usize {
        let mut count = 0;
        for transmit in outbox.transmits() {
            let destination = match transmit.path.remote {
                SocketAddr::V4(hub) if self.is_ipv6 => {
                    (hub.ip().to_ipv6_mapped(), hub.port()).into()
                }
                hub => hub,
            };
            count += transmit.datagrams().len();
            if transmit.urgent {
                transmit
                    .datagrams()
                    .for_each(|datagram| _ = self.socket.send_to(datagram, destination));
                continue;
            }
            for contents in
                transmit.bytes.chunks(transmit.segment_bytes * self.state.max_gso_segments())
            {
                let segment_size =
                    (contents.len() > transmit.segment_bytes).then_some(transmit.segment_bytes);
                let run = quinn_udp::Transmit {
                    destination,
                    ecn: None,
                    contents,
                    segment_size,
                    src_ip: None,
                };
                _ = self.state.try_send((&self.socket).into(), &run);
            }
        }
        outbox.clear();
        count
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
