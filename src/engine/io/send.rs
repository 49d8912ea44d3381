//! Sending with `sendmmsg`, on both back ends. A UDP send finishes inside the call, so a ring
//! would save no system call and would add a completion to reap for each.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use libc::c_int;
use socket2::SockAddr;

use super::Counters;
use super::socket::Socket;
use super::sys::{self, CONTROL_HEADER_BYTES, WORD_BYTES};
use crate::net::{Outbox, Transmit, URGENT_DSCP};

const MESSAGES_PER_CALL: usize = 64;

pub struct Sender {
    /// Empty between calls, since they point into the caller's outbox.
    messages: Vec<Message>,
    headers: Vec<libc::mmsghdr>,
}

/// One datagram or one GSO run, in the kernel's terms.
struct Message {
    name: SockAddr,
    vector: libc::iovec,
    control: Control,
    datagrams: u64,
}

/// Room for a segment size, a traffic class and a source address.
#[repr(C, align(8))]
struct Control {
    bytes: [u8; 88],
    length: usize,
}

impl Sender {
    pub fn new() -> Sender {
        Sender {
            messages: Vec::with_capacity(MESSAGES_PER_CALL),
            headers: vec![sys::empty_header(); MESSAGES_PER_CALL],
        }
    }

    pub fn send(&mut self, socket: &mut Socket, outbox: &Outbox, counters: &mut Counters) {
        let mut transmits = outbox.transmits();
        // Trails `transmits`, so that a failed message can be traced to its run.
        let mut originals = outbox.transmits();
        while socket.uses_gso && transmits.len() > 0 {
            let batch = transmits.by_ref().take(MESSAGES_PER_CALL);
            self.messages.extend(batch.map(|transmit| Message::new(socket, transmit)));
            self.prepare_headers();
            let mut next = 0;
            while let Some((failed, errno)) = self.send_from(next, socket, counters) {
                let transmit = originals.nth(failed - next).expect("each message has its run");
                recover(socket, transmit, errno, counters);
                next = failed + 1;
            }
            if originals.len() > transmits.len() {
                originals.nth(originals.len() - transmits.len() - 1);
            }
            self.messages.clear();
        }
        self.send_singly(socket, transmits, counters);
    }

    fn send_singly<'a>(
        &mut self,
        socket: &Socket,
        transmits: impl Iterator<Item = Transmit<'a>>,
        counters: &mut Counters,
    ) {
        let mut datagrams = transmits
            .flat_map(|run| run.datagrams().map(move |bytes| Transmit { bytes, ..run }))
            .peekable();
        while datagrams.peek().is_some() {
            let batch = datagrams.by_ref().take(MESSAGES_PER_CALL);
            self.messages.extend(batch.map(|datagram| Message::new(socket, datagram)));
            self.prepare_headers();
            let mut next = 0;
            while let Some((failed, _)) = self.send_from(next, socket, counters) {
                counters.send_failures += 1;
                next = failed + 1;
            }
            self.messages.clear();
        }
    }

    fn prepare_headers(&mut self) {
        for (message, header) in self.messages.iter_mut().zip(&mut self.headers) {
            header.msg_hdr = message.header();
        }
    }

    /// Sends the messages from `next` on. If one fails, it stops and gives its index and error.
    fn send_from(
        &mut self,
        mut next: usize,
        socket: &Socket,
        counters: &mut Counters,
    ) -> Option<(usize, c_int)> {
        while next < self.messages.len() {
            let headers = &mut self.headers[next..self.messages.len()];
            let (descriptor, flags) = (socket.udp.as_raw_fd(), libc::MSG_DONTWAIT as _);
            // SAFETY: the headers point into `messages`, and those into the borrowed outbox.
            let count = unsafe {
                libc::sendmmsg(descriptor, headers.as_mut_ptr(), headers.len() as _, flags)
            };
            if count <= 0 {
                return Some((next, io::Error::last_os_error().raw_os_error().unwrap_or(0)));
            }
            let sent = &self.messages[next..][..count as usize];
            counters.datagrams_sent += sent.iter().map(|message| message.datagrams).sum::<u64>();
            next += sent.len();
        }
        None
    }
}

/// Deals with a run that the kernel refused. A device without GSO and a bad destination give the
/// same errors, so GSO is blamed only if the same datagrams then leave one by one.
#[cold]
fn recover(socket: &mut Socket, run: Transmit<'_>, errno: c_int, counters: &mut Counters) {
    let mut unsent = run.datagrams().len() as u64;
    if unsent > 1 && matches!(errno, libc::EIO | libc::EINVAL | libc::EMSGSIZE) {
        for bytes in run.datagrams() {
            let mut message = Message::new(socket, Transmit { bytes, ..run });
            let header = message.header();
            // SAFETY: the header points into `message`, and that into the borrowed run.
            if unsafe { libc::sendmsg(socket.udp.as_raw_fd(), &header, libc::MSG_DONTWAIT) } < 0 {
                break;
            }
            counters.datagrams_sent += 1;
            unsent -= 1;
        }
        // EMSGSIZE is about one narrow path, which says nothing of the others.
        if unsent == 0 && errno != libc::EMSGSIZE && socket.uses_gso {
            socket.uses_gso = false;
            counters.gso_fallbacks += 1;
        }
    }
    counters.send_failures += unsent;
}

impl Message {
    #[inline]
    fn new(socket: &Socket, transmit: Transmit<'_>) -> Message {
        let Transmit { path, bytes, segment_bytes, urgent } = transmit;
        let mut control = Control { bytes: [0; _], length: 0 };
        let mut datagrams = 1;
        if bytes.len() > segment_bytes {
            datagrams = bytes.len().div_ceil(segment_bytes) as u64;
            control.push(libc::SOL_UDP, libc::UDP_SEGMENT, &(segment_bytes as u16).to_ne_bytes());
        }
        if urgent {
            // The option follows the packet's family, which need not be the socket's.
            let class = (c_int::from(URGENT_DSCP) << 2).to_ne_bytes();
            match path.remote.ip().to_canonical() {
                IpAddr::V4(_) => control.push(libc::SOL_IP, libc::IP_TOS, &class),
                IpAddr::V6(_) => control.push(libc::SOL_IPV6, libc::IPV6_TCLASS, &class),
            }
        }
        match path.local.map(|local| local.to_canonical()) {
            Some(IpAddr::V4(local)) => {
                let in_pktinfo = [[0; 4], local.octets(), [0; 4]];
                control.push(libc::SOL_IP, libc::IP_PKTINFO, in_pktinfo.as_flattened());
            }
            Some(IpAddr::V6(local)) => {
                let mut in6_pktinfo = [0; 20];
                in6_pktinfo[..16].copy_from_slice(&local.octets());
                control.push(libc::SOL_IPV6, libc::IPV6_PKTINFO, &in6_pktinfo);
            }
            None => {}
        }
        let remote = match path.remote {
            SocketAddr::V4(remote) if socket.is_ipv6 => {
                (remote.ip().to_ipv6_mapped(), remote.port()).into()
            }
            remote => remote,
        };
        let vector =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        Message { name: remote.into(), vector, control, datagrams }
    }

    /// Valid until the message moves.
    #[inline]
    fn header(&mut self) -> libc::msghdr {
        let mut header = sys::empty_header().msg_hdr;
        header.msg_name = self.name.as_ptr().cast_mut().cast();
        header.msg_namelen = self.name.len();
        header.msg_iov = &raw mut self.vector;
        header.msg_iovlen = 1;
        header.msg_control = self.control.bytes.as_mut_ptr().cast();
        header.msg_controllen = self.control.length as _;
        header
    }
}

impl Control {
    #[inline]
    fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let length = CONTROL_HEADER_BYTES + data.len();
        let message = &mut self.bytes[self.length..][..length];
        message[..WORD_BYTES].copy_from_slice(&length.to_ne_bytes());
        message[WORD_BYTES..][..4].copy_from_slice(&level.to_ne_bytes());
        message[WORD_BYTES + 4..][..4].copy_from_slice(&kind.to_ne_bytes());
        message[CONTROL_HEADER_BYTES..].copy_from_slice(data);
        self.length += length.next_multiple_of(WORD_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::time::Duration;

    use super::*;

    fn listener(address: &str) -> UdpSocket {
        let socket = UdpSocket::bind(address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        socket
    }

    #[test]
    fn runs_leave_singly_and_in_order_once_gso_is_refused() {
        let peer = listener("127.0.0.1:0");
        let mut socket = Socket::new(listener("127.0.0.1:0")).unwrap();
        // The kernel refuses GSO without checksums, with EINVAL.
        sys::set_option(&socket.udp, libc::SOL_SOCKET, libc::SO_NO_CHECK, 1 as c_int).unwrap();
        let mut outbox = Outbox::default();
        for run in 0..70 {
            outbox.push(
                peer.local_addr().unwrap().into(),
                false,
                vec![2 * run, 2 * run + 1],
                [1, 1],
            );
        }
        let mut counters = Counters::default();
        Sender::new().send(&mut socket, &outbox, &mut counters);
        assert_eq!(counters, Counters { datagrams_sent: 140, gso_fallbacks: 1, ..<_>::default() });
        for expected in 0..140 {
            let mut datagram = [0; 8];
            assert_eq!((peer.recv(&mut datagram).unwrap(), datagram[0]), (1, expected));
        }
    }

    /// The traffic class of the next datagram.
    fn receive_class(peer: &UdpSocket) -> u8 {
        let mut control = Control { bytes: [0; _], length: 0 };
        let mut header = sys::empty_header().msg_hdr;
        header.msg_control = control.bytes.as_mut_ptr().cast();
        header.msg_controllen = control.bytes.len() as _;
        // SAFETY: the header points only at `control`.
        assert!(unsafe { libc::recvmsg(peer.as_raw_fd(), &mut header, 0) } >= 0);
        assert_ne!(header.msg_controllen, 0);
        // A byte for IPv4 and an integer for IPv6.
        control.bytes[CONTROL_HEADER_BYTES..][..4].iter().sum()
    }

    #[test]
    fn only_urgent_datagrams_carry_the_dscp() {
        let v4 = ("127.0.0.1:0", libc::SOL_IP, libc::IP_RECVTOS);
        let v6 = ("[::1]:0", libc::SOL_IPV6, libc::IPV6_RECVTCLASS);
        for (from, (to, level, name)) in [(v4.0, v4), (v6.0, v6), ("[::]:0", v4)] {
            let peer = listener(to);
            sys::set_option(&peer, level, name, 1 as c_int).unwrap();
            let remote = peer.local_addr().unwrap();
            let path = crate::net::Path { remote, local: Some(remote.ip()) };
            let mut outbox = Outbox::default();
            outbox.push(path, true, vec![0; 2], [1, 1]);
            outbox.push_copy(path, false, &[0]);
            let mut socket = Socket::new(listener(from)).unwrap();
            Sender::new().send(&mut socket, &outbox, &mut Counters::default());
            let dscps = [(); 3].map(|()| receive_class(&peer) >> 2);
            assert_eq!(dscps, [URGENT_DSCP, URGENT_DSCP, 0], "{from} to {to}");
        }
    }
}
