//! Puts many clients' datagrams on the wire with one system call.
//!
//! Each leaves as the packet that its client's own socket would have made, so the server cannot
//! tell the difference. It spares the generator most of the kernel's work of sending.

use std::io::IoSlice;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Context;
use rustix::net::{
    AddressFamily, MMsgHdr, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType,
};

use super::IP_AND_UDP_HEADER_BYTES;
use super::device::{FAR_MAC, MTU, NEAR_MAC, VETH};

const BATCH_PACKETS: usize = 64;
const ETHERNET_HEADER_BYTES: usize = 14;
const IP_HEADER_BYTES: usize = 20;

pub struct Injector {
    socket: OwnedFd,
    /// Whole frames, and where each ends.
    frames: Vec<u8>,
    ends: Vec<usize>,
}

impl Injector {
    /// The calling thread must be at the wire's far end.
    pub(super) fn open() -> anyhow::Result<Injector> {
        let mut ends = nix::ifaddrs::getifaddrs()?.filter(|it| it.interface_name == VETH);
        let address = ends.find_map(|it| it.address?.as_link_addr().copied());
        let socket = rustix::net::socket_with(
            AddressFamily::PACKET,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )
        .context("cannot open a packet socket for the wire")?;
        nix::sys::socket::bind(socket.as_raw_fd(), &address.context("the wire has no address")?)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, 8 << 20)?;
        Ok(Injector { socket, frames: Vec::new(), ends: Vec::new() })
    }

    /// Drops a datagram that the wire is too narrow for, as a socket would.
    #[inline]
    pub fn push(&mut self, from: SocketAddrV4, to: SocketAddrV4, datagram: &[u8]) {
        if IP_AND_UDP_HEADER_BYTES + datagram.len() > MTU.into() {
            return;
        }
        self.frames.extend_from_slice(&headers(from, to, datagram.len() as u16));
        self.frames.extend_from_slice(datagram);
        self.ends.push(self.frames.len());
        if self.ends.len() == BATCH_PACKETS {
            self.flush();
        }
    }

    /// What the kernel refuses is lost like any other packet.
    pub fn flush(&mut self) {
        if self.ends.is_empty() {
            return;
        }
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        let frames =
            starts.zip(&self.ends).map(|(start, &end)| [IoSlice::new(&self.frames[start..end])]);
        let mut frames =
            Vec::from_iter(frames.map(|frame| (frame, SendAncillaryBuffer::default())));
        let mut messages =
            Vec::from_iter(frames.iter_mut().map(|(frame, control)| MMsgHdr::new(frame, control)));
        let mut rest = &mut messages[..];
        while !rest.is_empty() {
            let sent = rustix::net::sendmmsg(&self.socket, rest, SendFlags::empty()).unwrap_or(1);
            rest = &mut rest[sent..];
        }
        drop(messages);
        drop(frames);
        self.frames.clear();
        self.ends.clear();
    }
}

/// Ethernet's, IPv4's and UDP's. UDP has no checksum, which costs the server as little as one that
/// its card has checked.
#[inline]
fn headers(
    from: SocketAddrV4,
    to: SocketAddrV4,
    payload_bytes: u16,
) -> [u8; ETHERNET_HEADER_BYTES + IP_AND_UDP_HEADER_BYTES] {
    const VERSION_AND_LENGTH: u16 = 0x4500;
    const DONT_FRAGMENT: u16 = 0x4000;
    const HOPS_AND_PROTOCOL: u16 = 64 << 8 | libc::IPPROTO_UDP as u16;
    const CHECKSUM: usize = 5;
    let length = payload_bytes + IP_AND_UDP_HEADER_BYTES as u16;
    let [source, target] = [from, to].map(|address| address.ip().to_bits());
    #[rustfmt::skip]
    let mut words = [
        VERSION_AND_LENGTH, length, 0, DONT_FRAGMENT, HOPS_AND_PROTOCOL, 0,
        (source >> 16) as u16, source as u16, (target >> 16) as u16, target as u16,
        from.port(), to.port(), length - IP_HEADER_BYTES as u16, 0,
    ];
    let sum: u32 = words[..IP_HEADER_BYTES / 2].iter().map(|&word| u32::from(word)).sum();
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    words[CHECKSUM] = !(fold(fold(sum)) as u16);

    let mut bytes = [0; _];
    let (ethernet, rest) = bytes.split_at_mut(ETHERNET_HEADER_BYTES);
    ethernet[..6].copy_from_slice(&NEAR_MAC);
    ethernet[6..12].copy_from_slice(&FAR_MAC);
    ethernet[12..].copy_from_slice(&(libc::ETH_P_IP as u16).to_be_bytes());
    rest.copy_from_slice(words.map(u16::to_be_bytes).as_flattened());
    bytes
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_headers_are_those_of_a_udp_packet() {
        let [from, to] = ["192.168.0.1:258", "192.168.0.199:772"].map(|it| it.parse().unwrap());
        let expected = b"\x08\0\x45\0\0\x73\0\0\x40\0\x40\x11\xb8\x61\xc0\xa8\0\x01\xc0\xa8\0\xc7\x01\x02\x03\x04\0\x5f\0\0";
        assert_eq!(super::headers(from, to, 87)[12..], *expected);
    }
}
