//! Requests to the kernel about the calling thread's network. The ioctls that do the same are
//! partly for the host's root alone.

use std::io;

use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketType};

const HEADER_BYTES: usize = 16;

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

pub fn nested(kind: u16, members: &[&[u8]]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &members.concat())
}

/// The value of the first attribute of this kind.
pub fn find(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

/// Returns the body of the first reply. No `protocol` is that of devices, addresses and routes.
pub fn request(
    protocol: Option<Protocol>,
    kind: u16,
    flags: libc::c_int,
    body: &[&[u8]],
) -> io::Result<Vec<u8>> {
    let (body, flags) = (body.concat(), (libc::NLM_F_REQUEST | libc::NLM_F_ACK | flags) as u16);
    let length = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes();
    // The header ends with a sequence and a port, which one request on a socket does not need.
    let request = [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, protocol)?;
    rustix::net::send(&socket, &request, SendFlags::empty())?;
    let mut reply = [0; 4096];
    let (length, _) = rustix::net::recv(&socket, &mut reply, RecvFlags::empty())?;
    let (header, body) = reply[..length].split_at(HEADER_BYTES);
    let is_verdict = header[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes();
    match body.first_chunk().map(|&code| i32::from_ne_bytes(code)) {
        Some(code) if is_verdict && code != 0 => Err(io::Error::from_raw_os_error(-code)),
        _ => Ok(body.into()),
    }
}
