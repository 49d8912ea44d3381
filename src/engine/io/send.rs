//! Sending with `sendmmsg`, on both back ends. A UDP send finishes inside the call, so a ring
//! would save no system call and would add a completion to reap for each.

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use rustix::io::Errno;

use super::sys;
use crate::net::Transmit;
use crate::udp::{Message, RUNS_PER_CALL, SystemCall};

pub struct SendMany {
    messages: Vec<(Message, libc::iovec)>,
    headers: Vec<libc::mmsghdr>,
}

impl SendMany {
    pub fn new() -> SendMany {
        SendMany {
            messages: Vec::with_capacity(RUNS_PER_CALL),
            headers: vec![sys::empty_header(); RUNS_PER_CALL],
        }
    }
}

impl SystemCall for SendMany {
    #[inline]
    fn send(
        &mut self,
        socket: &UdpSocket,
        is_ipv6: bool,
        runs: &[Transmit],
    ) -> Result<usize, Errno> {
        self.messages.clear();
        self.messages.extend(runs.iter().map(|run| {
            let (iov_base, iov_len) = (run.bytes.as_ptr().cast_mut().cast(), run.bytes.len());
            (Message::new(run, is_ipv6), libc::iovec { iov_base, iov_len })
        }));
        let headers = &mut self.headers[..runs.len()];
        for ((message, vector), header) in self.messages.iter_mut().zip(&mut *headers) {
            let header = &mut header.msg_hdr;
            header.msg_name = message.name.as_ptr().cast_mut().cast();
            header.msg_namelen = message.name.len();
            header.msg_iov = vector;
            header.msg_iovlen = 1;
            header.msg_control = message.control().as_ptr().cast_mut().cast();
            header.msg_controllen = message.control().len() as _;
        }
        let (descriptor, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT as _);
        // SAFETY: the headers point into `messages`, and those into the borrowed runs.
        let count =
            unsafe { libc::sendmmsg(descriptor, headers.as_mut_ptr(), headers.len() as _, flags) };
        let cause = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        usize::try_from(count).map_err(cause)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use libc::c_int;

    use super::*;
    use crate::engine::io::socket::Socket;
    use crate::net::{Outbox, URGENT_DSCP};
    use crate::udp::CONTROL_HEADER_BYTES;

    fn listener(address: &str) -> UdpSocket {
        let socket = UdpSocket::bind(address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        socket
    }

    #[test]
    fn runs_leave_singly_and_in_order_only_while_gso_is_refused() {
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
        socket.send(&outbox);
        for expected in 0..140 {
            let mut datagram = [0; 8];
            assert_eq!((peer.recv(&mut datagram).unwrap(), datagram[0]), (1, expected));
        }
        sys::set_option(&socket.udp, libc::SOL_SOCKET, libc::SO_NO_CHECK, 0 as c_int).unwrap();
        socket.send(&outbox);
        let tally = socket.sender.tally();
        assert_eq!((tally.sent, tally.gso_fallbacks, tally.failures), (280, 70, 0));
    }

    /// The traffic class of the next datagram.
    fn receive_class(peer: &UdpSocket) -> u8 {
        let mut control = [0u8; 64];
        let mut header = sys::empty_header().msg_hdr;
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = control.len() as _;
        // SAFETY: the header points only at `control`.
        assert!(unsafe { libc::recvmsg(peer.as_raw_fd(), &mut header, 0) } >= 0);
        assert_ne!(header.msg_controllen, 0);
        // A byte for IPv4 and an integer for IPv6.
        control[CONTROL_HEADER_BYTES..][..4].iter().sum()
    }

    #[test]
    fn only_urgent_datagrams_carry_the_dscp() {
        let v4 = ("127.0.0.1:0", libc::SOL_IP, libc::IP_RECVTOS);
        let v6 = ("[::1]:0", libc::SOL_IPV6, libc::IPV6_RECVTCLASS);
        for (from, (to, level, name)) in [(v4.0, v4), (v6.0, v6), ("[::]:0", v4)] {
            let peer = listener(to);
            sys::set_option(&peer, level, name, 1 as c_int).unwrap();
            let remote = peer.local_addr().unwrap();
            let path = crate::net::Path { local: Some(remote.ip()), ..remote.into() };
            let mut outbox = Outbox::default();
            outbox.push(path, true, vec![0; 2], [1, 1]);
            outbox.push_copy(path, false, &[0]);
            let mut socket = Socket::new(listener(from)).unwrap();
            socket.send(&outbox);
            let dscps = [(); 3].map(|()| receive_class(&peer) >> 2);
            assert_eq!(dscps, [URGENT_DSCP, URGENT_DSCP, 0], "{from} to {to}");
        }
    }
}
