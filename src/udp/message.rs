//! A datagram or a GSO run in the kernel's terms: its address and its control messages.

use std::net::{IpAddr, SocketAddr};

use libc::c_int;
use socket2::SockAddr;

use crate::net::{Transmit, URGENT_DSCP};

/// A control message's header: its length as a `usize`, then its level and type.
pub const CONTROL_HEADER_BYTES: usize = size_of::<libc::cmsghdr>();
pub const WORD_BYTES: usize = size_of::<usize>();

pub struct Message {
    pub name: SockAddr,
    control: Control,
}

/// Room for a segment size, a traffic class and a source address.
#[repr(C, align(8))]
struct Control {
    bytes: [u8; 88],
    length: usize,
}

impl Message {
    /// `is_ipv6` is the socket's family.
    #[inline]
    pub fn new(run: &Transmit, is_ipv6: bool) -> Message {
        let Transmit { path, bytes, segment_bytes, urgent } = *run;
        let mut control = Control { bytes: [0; _], length: 0 };
        if bytes.len() > segment_bytes {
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
            SocketAddr::V4(remote) if is_ipv6 => {
                (remote.ip().to_ipv6_mapped(), remote.port()).into()
            }
            remote => remote,
        };
        Message { name: remote.into(), control }
    }

    #[inline]
    pub fn control(&self) -> &[u8] {
        &self.control.bytes[..self.control.length]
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
