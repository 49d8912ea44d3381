//! The participant's sockets, and where it announces itself.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::sync::{Arc, Mutex};

use anyhow::Context;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::lookup_host;

use super::Network;
use super::pacer::Pacer;
use crate::log::note;

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 0, 1);
/// As many as have ports of their own in one domain on one host.
const PARTICIPANTS_PER_HOST: u16 = 120;
/// As many as Fast DDS tries on a static peer.
const PARTICIPANTS_PER_PEER: u16 = 32;
/// With a smaller buffer, a node's large message can overflow it.
const BUFFER_BYTES: usize = 4 << 20;

pub struct Sockets {
    pub pacer: Arc<Pacer>,
    network: Network,
    address: SocketAddrV4,
    own_ips: Mutex<Vec<Ipv4Addr>>,
    multicast: UdpSocket,
    static_peers: Mutex<BTreeSet<SocketAddrV4>>,
}

impl Sockets {
    /// With the sockets to read.
    pub fn open(network: Network) -> anyhow::Result<(Sockets, [UdpSocket; 2])> {
        let is_private = network.is_localhost_only && network.peers.is_empty();
        let ip = if is_private { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        // Any port will do if those are taken, since the bridge goes to the nodes.
        let mut ports = network.ports(PARTICIPANTS_PER_HOST).chain([0]);
        let unicast = ports.find_map(|port| UdpSocket::bind((ip, port)).ok());
        let unicast = unicast.with_context(|| format!("cannot bind a UDP socket on {ip}"))?;
        let options = SockRef::from(&unicast);
        options.set_send_buffer_size(BUFFER_BYTES)?;
        options.set_recv_buffer_size(4 * BUFFER_BYTES)?;
        if options.recv_buffer_size()? < BUFFER_BYTES {
            note!(
                "large messages from nodes may be lost; \
                 run `sudo sysctl -w net.core.rmem_max={BUFFER_BYTES}`"
            );
        }
        unicast.set_nonblocking(true)?;

        let multicast = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
        multicast.set_reuse_address(true)?;
        multicast.set_reuse_port(true)?;
        multicast.bind(&SocketAddrV4::new(GROUP, network.multicast_port()).into())?;
        let multicast = UdpSocket::from(multicast);

        let address = SocketAddrV4::new(ip, unicast.local_addr()?.port());
        let receivers = [unicast.try_clone()?, multicast.try_clone()?];
        let (pacer, own_ips, static_peers) =
            (Pacer::start(unicast), Mutex::default(), Mutex::default());
        Ok((Sockets { pacer, network, address, own_ips, multicast, static_peers }, receivers))
    }

    pub fn is_in_range(&self, sender: Ipv4Addr) -> bool {
        !self.network.is_localhost_only
            || sender.is_loopback()
            || self.own_ips.lock().unwrap().contains(&sender)
            || self.static_peers.lock().unwrap().iter().any(|peer| *peer.ip() == sender)
    }

    /// To the known `peers`, and to wherever others may be. `announcement` is given the address
    /// at which its receivers can reach the bridge.
    pub fn announce(
        &self,
        peers: Vec<SocketAddrV4>,
        announcement: impl Fn(SocketAddrV4) -> Vec<u8>,
    ) {
        let own_ips = Vec::from_iter(interfaces());
        self.own_ips.lock().unwrap().clone_from(&own_ips);
        let on_this_host = self.network.ports(PARTICIPANTS_PER_HOST);
        let mut all = BTreeSet::from_iter(peers);
        all.extend(on_this_host.map(|port| SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)));
        all.extend(self.static_peers.lock().unwrap().iter());
        for host in Vec::from_iter(all).chunk_by(|first, second| first.ip() == second.ip()) {
            if let Some(datagram) = self.address_for(host[0]).map(&announcement) {
                host.iter().for_each(|&peer| self.pacer.send_now(peer, &datagram));
            }
        }

        // Interfaces come and go, so each is joined every time. That fails if it has been.
        let group = SocketAddrV4::new(GROUP, self.network.multicast_port());
        for ip in
            own_ips.into_iter().filter(|ip| ip.is_loopback() || !self.network.is_localhost_only)
        {
            _ = self.multicast.join_multicast_v4(&GROUP, &ip);
            if SockRef::from(&self.multicast).set_multicast_if_v4(&ip).is_ok() {
                _ = self
                    .multicast
                    .send_to(&announcement(SocketAddrV4::new(ip, self.address.port())), group);
            }
        }
    }

    pub fn announce_to(&self, peer: SocketAddrV4, announcement: impl Fn(SocketAddrV4) -> Vec<u8>) {
        if let Some(address) = self.address_for(peer) {
            self.pacer.send_now(peer, &announcement(address));
        }
    }

    /// Says whether there are any.
    pub async fn resolve_static_peers(&self) -> bool {
        let mut resolved = BTreeSet::new();
        for peer in &self.network.peers {
            let text = if peer.contains(':') { peer.clone() } else { format!("{peer}:0") };
            for address in lookup_host(text).await.into_iter().flatten() {
                match address {
                    SocketAddr::V4(host) if host.port() == 0 => {
                        let ports = self.network.ports(PARTICIPANTS_PER_PEER);
                        resolved.extend(ports.map(|port| SocketAddrV4::new(*host.ip(), port)));
                    }
                    SocketAddr::V4(address) => _ = resolved.insert(address),
                    SocketAddr::V6(_) => {}
                }
            }
        }
        if !resolved.is_empty() {
            *self.static_peers.lock().unwrap() = resolved;
        }
        !self.network.peers.is_empty()
    }

    /// The bridge's own address on the route to a peer.
    fn address_for(&self, peer: SocketAddrV4) -> Option<SocketAddrV4> {
        if !self.address.ip().is_unspecified() {
            return Some(self.address);
        }
        let probe = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        probe.connect(peer).ok()?;
        let IpAddr::V4(ip) = probe.local_addr().ok()?.ip() else { return None };
        Some(SocketAddrV4::new(ip, self.address.port()))
    }
}

/// A node on this host announces the address of an interface such as the radio's. That goes when
/// the link does, just when the robot must brake, so the bridge uses loopback if the node hears it.
pub fn reach(announced: SocketAddrV4, heard_from: Ipv4Addr) -> SocketAddrV4 {
    // Only a socket that listens on every address keeps others from this one.
    let listens_everywhere = || {
        UdpSocket::bind((Ipv4Addr::new(127, 0, 0, 2), announced.port()))
            .is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
    };
    let is_here = || heard_from.is_loopback() || interfaces().any(|ip| ip == heard_from);
    if !announced.ip().is_loopback() && is_here() && listens_everywhere() {
        return SocketAddrV4::new(Ipv4Addr::LOCALHOST, announced.port());
    }
    announced
}

pub(super) fn interfaces() -> impl Iterator<Item = Ipv4Addr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    interfaces.filter_map(|interface| match interface.ip() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    })
}
