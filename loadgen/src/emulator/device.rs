//! The network devices of the calling thread's namespace.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::Context;
use rustix::net::netlink::GENERIC;
use tun_rs::{DeviceBuilder, SyncDevice};

use super::Namespace;
use super::netlink::{attribute, find, nested, request, text};

pub const MTU: u16 = 1500;
const TUN: &str = "link0";
pub const VETH: &str = "wire0";
pub const NEAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const FAR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
/// Any that loopback and the kernel's own tunnels have not taken.
const VETH_INDEX: u32 = 100;
/// Enough that a burst meets the link's queue, and is not dropped on its way there.
const QUEUE_PACKETS: u32 = 20_000;

/// From `linux/veth.h` and `linux/ethtool_netlink.h`.
const VETH_INFO_PEER: u16 = 1;
const ETHTOOL_MSG_FEATURES_SET: u8 = 12;
const ETHTOOL_A_FEATURES_HEADER: u16 = 1;
const ETHTOOL_A_FEATURES_WANTED: u16 = 3;
const ETHTOOL_A_HEADER_DEV_NAME: u16 = 2;
const ETHTOOL_A_BITSET_BITS: u16 = 3;
const ETHTOOL_A_BITSET_BITS_BIT: u16 = 1;
const ETHTOOL_A_BITSET_BIT_NAME: u16 = 2;

/// One end of a point-to-point link.
pub fn open_tun(address: Ipv4Addr, peer: Ipv4Addr) -> anyhow::Result<SyncDevice> {
    let device = DeviceBuilder::new().name(TUN).mtu(MTU).ipv4(address, 32, Some(peer)).build_sync();
    let device =
        device.context("cannot make a TUN device; check that you may open /dev/net/tun")?;
    device.set_nonblocking(true)?;
    raise(TUN)?;
    route_loopback_over(TUN)?;
    Ok(device)
}

/// Makes a pair, with the near end here and the far one in `other`.
pub fn add_veth(other: &Namespace) -> anyhow::Result<()> {
    let end = [
        device_header(VETH_INDEX, 0),
        text(libc::IFLA_IFNAME, VETH),
        attribute(libc::IFLA_MTU, &u32::from(MTU).to_ne_bytes()),
    ]
    .concat();
    let place = attribute(libc::IFLA_NET_NS_FD, &other.as_fd().as_raw_fd().to_ne_bytes());
    let [near, far] = [NEAR_MAC, FAR_MAC].map(|mac| attribute(libc::IFLA_ADDRESS, &mac));
    let peer = nested(libc::IFLA_INFO_DATA, &[&nested(VETH_INFO_PEER, &[&end, &far, &place])]);
    let kind = nested(libc::IFLA_LINKINFO, &[&text(libc::IFLA_INFO_KIND, "veth"), &peer]);
    request(None, libc::RTM_NEWLINK, libc::NLM_F_CREATE, &[&end, &near, &kind])
        .context("cannot make a veth pair; check that the kernel has the veth module")?;
    Ok(())
}

pub fn raise_veth(address: Ipv4Addr, peer: Ipv4Addr) -> anyhow::Result<()> {
    // An `ifaddrmsg`: the family, the length of the prefix, no flags or scope, and the device.
    let header = [[libc::AF_INET as u8, 32, 0, 0], VETH_INDEX.to_ne_bytes()].concat();
    let local = attribute(libc::IFA_LOCAL, &address.octets());
    let peer = attribute(libc::IFA_ADDRESS, &peer.octets());
    route_loopback_over(VETH)?;
    request(None, libc::RTM_NEWADDR, libc::NLM_F_CREATE, &[&header, &local, &peer])
        .context("cannot give the wire an address")?;
    raise(VETH)
}

/// Has the kernel cut large sends into packets before they cross, as `ethtool -K` does.
pub fn segment_before_veth() -> anyhow::Result<()> {
    let turn_off = || {
        // Each of these messages starts with its command and a version.
        let name = text(libc::CTRL_ATTR_FAMILY_NAME as u16, "ethtool");
        let command = [libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0];
        let family = request(Some(GENERIC), libc::GENL_ID_CTRL as u16, 0, &[&command, &name])?;
        let id = find(&family[4..], libc::CTRL_ATTR_FAMILY_ID as u16).context("it has no id")?;

        let device = nested(ETHTOOL_A_FEATURES_HEADER, &[&text(ETHTOOL_A_HEADER_DEV_NAME, VETH)]);
        let bits = ["tx-tcp-segmentation", "tx-udp-segmentation"]
            .map(|it| nested(ETHTOOL_A_BITSET_BITS_BIT, &[&text(ETHTOOL_A_BITSET_BIT_NAME, it)]));
        let bits = nested(ETHTOOL_A_BITSET_BITS, &[&bits.concat()]);
        let wanted = nested(ETHTOOL_A_FEATURES_WANTED, &[&bits]);
        let body = [&[ETHTOOL_MSG_FEATURES_SET, 1, 0, 0][..], &device, &wanted];
        anyhow::Ok(request(Some(GENERIC), u16::from_ne_bytes(id.try_into()?), 0, &body)?)
    };
    turn_off().map(drop).context("cannot turn the wire's segmentation offload off")
}

/// The kernel does the receive work of devices that are made from now on on these CPUs. Unlike a
/// device's own setting, this one needs no root.
pub fn receive_on(cpus: &[usize]) -> anyhow::Result<()> {
    std::fs::write("/proc/sys/net/core/rps_default_mask", mask(cpus)).context(
        "cannot steer packets to the server's CPU, which needs Linux 6.3 and a writable /proc/sys/net",
    )
}

/// Brings a device up with a long queue, as `ip link set` does.
pub fn raise(name: &str) -> anyhow::Result<()> {
    let header = device_header(0, libc::IFF_UP as u32);
    let queue = attribute(libc::IFLA_TXQLEN, &QUEUE_PACKETS.to_ne_bytes());
    request(None, libc::RTM_SETLINK, 0, &[&header, &text(libc::IFLA_IFNAME, name), &queue])
        .with_context(|| format!("cannot set {name} up"))?;
    Ok(())
}

fn route_loopback_over(name: &str) -> anyhow::Result<()> {
    std::fs::write(format!("/proc/sys/net/ipv4/conf/{name}/route_localnet"), "1")
        .context("cannot route 127.0.0.1 over the link; /proc/sys/net must be writable")
}

/// An `ifinfomsg` with no family or type: the index, the flags, and which of them to change.
fn device_header(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// As the kernel writes a set of CPUs.
fn mask(cpus: &[usize]) -> String {
    let word =
        |index| cpus.iter().filter(|&cpu| cpu / 32 == index).map(|cpu| 1 << (cpu % 32)).sum();
    let words = (0..=cpus.iter().max().map_or(0, |last| last / 32)).rev().map(word);
    Vec::from_iter(words.map(|word: u32| format!("{word:x}"))).join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_has_a_word_for_each_32_cpus() {
        assert_eq!(super::mask(&[1, 4]), "12");
        assert_eq!(super::mask(&[0, 31, 65]), "2,0,80000001");
    }
}
