//! The network devices of the calling thread's namespace.

use std::net::Ipv4Addr;

use anyhow::Context;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType};
use tun_rs::{DeviceBuilder, SyncDevice};

pub const MTU: u16 = 1500;
const TUN: &str = "link0";
/// Enough that a burst meets the link's queue, and is not dropped on its way there.
const QUEUE_PACKETS: u32 = 20_000;

/// One end of a point-to-point link.
pub fn open_tun(address: Ipv4Addr, peer: Ipv4Addr) -> anyhow::Result<SyncDevice> {
    let device = DeviceBuilder::new().name(TUN).mtu(MTU).ipv4(address, 32, Some(peer)).build_sync();
    let device =
        device.context("cannot make a TUN device; check that you may open /dev/net/tun")?;
    device.set_nonblocking(true)?;
    raise(TUN)?;
    std::fs::write(format!("/proc/sys/net/ipv4/conf/{TUN}/route_localnet"), "1")
        .context("cannot route 127.0.0.1 over the link; /proc/sys/net must be writable")?;
    Ok(device)
}

/// Brings a device up with a long queue, as `ip link set` does. The ioctl for the queue's length
/// is only for the host's root.
pub fn raise(name: &str) -> anyhow::Result<()> {
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    let mut padded_name = [0; libc::IFNAMSIZ];
    padded_name[..name.len()].copy_from_slice(name.as_bytes());
    let attribute = |kind: u16, value: &[u8]| {
        [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
    };
    let rest = [
        // An `nlmsghdr` after its length, with no sequence or port.
        &libc::RTM_SETLINK.to_ne_bytes()[..],
        &((libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16).to_ne_bytes(),
        &[0; 8],
        // An `ifinfomsg` with no family, type or index: the flags, and which of them to change.
        &[0; 8],
        &up,
        &up,
        &attribute(libc::IFLA_IFNAME, &padded_name),
        &attribute(libc::IFLA_TXQLEN, &QUEUE_PACKETS.to_ne_bytes()),
    ]
    .concat();
    let request = [&(4 + rest.len() as u32).to_ne_bytes(), &rest[..]].concat();

    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    rustix::net::send(&socket, &request, SendFlags::empty())?;
    let mut reply = [0; 20];
    rustix::net::recv(&socket, &mut reply, RecvFlags::empty())?;
    match i32::from_ne_bytes(*reply.last_chunk().expect("the code follows a header of 16 bytes")) {
        0 => Ok(()),
        code => {
            Err(std::io::Error::from_raw_os_error(-code)).context(format!("cannot set {name} up"))
        }
    }
}
