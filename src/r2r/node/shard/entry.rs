//! What crosses a ring. A message on its way to its receiver's shard crosses as it is, plain or
//! open. A *stray*, which the kernel gave to the wrong shard, follows a head with its path.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::native_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::net::Path;
use crate::r2r::profile::{MAX_WIRE_BYTES, VERSION};

/// One byte more than fits shows the home shard that a stray was too large.
pub const MAX_PEER_ENTRY_BYTES: usize = size_of::<StrayHead>() + MAX_WIRE_BYTES + 1;

const STRAY: u8 = !VERSION;

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct StrayHead {
    marker: u8,
    remote: Address,
    local: Address,
    port: U16,
    flow_info: U32,
    scope_id: U32,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Address {
    version: u8,
    octets: [u8; 16],
}

impl Address {
    fn new(address: Option<IpAddr>) -> Address {
        match address {
            Some(IpAddr::V4(v4)) => Address { version: 4, octets: v4.to_ipv6_mapped().octets() },
            Some(IpAddr::V6(v6)) => Address { version: 6, octets: v6.octets() },
            None => Address { version: 0, octets: [0; 16] },
        }
    }

    fn get(&self) -> Option<IpAddr> {
        let v6 = Ipv6Addr::from(self.octets);
        match self.version {
            4 => Some(v6.to_canonical()),
            6 => Some(v6.into()),
            _ => None,
        }
    }
}

pub fn write_stray(entry: &mut Vec<u8>, path: Path, datagram: &[u8]) {
    let (flow_info, scope_id) = match path.remote {
        SocketAddr::V4(_) => (0, 0),
        SocketAddr::V6(v6) => (v6.flowinfo(), v6.scope_id()),
    };
    let head = StrayHead {
        marker: STRAY,
        remote: Address::new(Some(path.remote.ip())),
        local: Address::new(path.local),
        port: path.remote.port().into(),
        flow_info: flow_info.into(),
        scope_id: scope_id.into(),
    };
    entry.clear();
    entry.extend_from_slice(head.as_bytes());
    entry.extend_from_slice(&datagram[..datagram.len().min(MAX_WIRE_BYTES + 1)]);
}

#[inline]
pub fn read_stray(entry: &[u8]) -> Option<(Path, &[u8])> {
    let (head, datagram) =
        StrayHead::ref_from_prefix(entry).ok().filter(|(h, _)| h.marker == STRAY)?;
    let remote = match head.remote.get()? {
        IpAddr::V4(v4) => SocketAddr::from((v4, head.port.get())),
        IpAddr::V6(v6) => {
            SocketAddrV6::new(v6, head.port.get(), head.flow_info.get(), head.scope_id.get()).into()
        }
    };
    Some((Path { remote, local: head.local.get() }, datagram))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stray_keeps_its_exact_path() {
        let mut entry = Vec::new();
        for remote in ["10.0.0.1:7", "[::ffff:10.0.0.1]:7", "[fe80::1%3]:7"] {
            for local in [None, "10.0.0.2".parse().ok(), "::ffff:10.0.0.2".parse().ok()] {
                let path = Path { remote: remote.parse().unwrap(), local };
                write_stray(&mut entry, path, b"datagram");
                assert_eq!(read_stray(&entry), Some((path, &b"datagram"[..])));
            }
        }
    }
}
