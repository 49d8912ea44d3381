//! The clients' sockets. Each has a port of its own, on the network that leads to its target.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

use flowhub::client::core::Target;
use flowhub::net::SocketId;

/// Every hub has an address on each network. These exist only in the simulation.
pub fn hub_address_on(hub: usize, network: usize) -> SocketAddr {
    SocketAddr::from(([127, 0, network as u8, 1], 1 + hub as u16))
}

/// Where datagrams to one address go.
#[derive(Clone, Copy)]
pub struct Binding {
    pub node: usize,
    pub network: usize,
}

pub struct Socket {
    pub target: Target,
    pub hub: usize,
    pub network: usize,
    /// A router has a bad entry for its port, and drops all that it sends.
    pub is_stuck: bool,
    /// Given when it first sends.
    address: Option<SocketAddr>,
}

#[derive(Default)]
pub struct Sockets {
    open: BTreeMap<(usize, SocketId), Socket>,
    bindings: HashMap<SocketAddr, Binding>,
    next_port: u16,
}

impl Sockets {
    pub fn of(&mut self, node: usize) -> impl Iterator<Item = (SocketId, &mut Socket)> {
        self.open.range_mut((node, 0)..=(node, SocketId::MAX)).map(|(key, socket)| (key.1, socket))
    }

    pub fn binding(&self, address: SocketAddr) -> Option<Binding> {
        self.bindings.get(&address).copied()
    }

    /// A tunnel carries datagrams as UDP does, to the address in its URL.
    pub fn set_open(&mut self, node: usize, wanted: Vec<(SocketId, Target)>) {
        let ids = Vec::from_iter(self.of(node).map(|(id, _)| id));
        for id in ids.into_iter().filter(|id| wanted.iter().all(|it| it.0 != *id)) {
            let address = self.open.remove(&(node, id)).and_then(|socket| socket.address);
            address.map(|address| self.bindings.remove(&address));
        }
        for (id, target) in wanted {
            let to = target.to_string().trim_start_matches("ws://").parse();
            let Ok(SocketAddr::V4(to)) = to else { panic!("no hub is at {target}") };
            let (hub, network) = (usize::from(to.port() - 1), to.ip().octets()[2].into());
            let socket = Socket { target, hub, network, is_stuck: false, address: None };
            self.open.entry((node, id)).or_insert(socket);
        }
    }

    /// The node has a new address, and each of its sockets will have too.
    pub fn readdress(&mut self, node: usize, old: SocketAddr, new: SocketAddr) {
        let addresses = Vec::from_iter(self.of(node).flat_map(|(_, socket)| socket.address.take()));
        addresses.iter().chain([&old]).for_each(|address| _ = self.bindings.remove(address));
        self.bindings.insert(new, Binding { node, network: 0 });
    }

    /// The address that a socket sends from, its hub and its network, unless nothing gets out.
    pub fn way_out(
        &mut self,
        node: usize,
        id: SocketId,
        node_ip: IpAddr,
    ) -> Option<(SocketAddr, usize, usize)> {
        let socket = self.open.get_mut(&(node, id)).filter(|socket| !socket.is_stuck)?;
        let IpAddr::V4(ip) = node_ip else { unreachable!("nodes have IPv4 addresses") };
        let mut octets = ip.octets();
        octets[1] += 32 * socket.network as u8;
        while socket.address.is_none() {
            self.next_port = self.next_port.wrapping_add(1);
            let address = SocketAddr::from((octets, 0x8000 | self.next_port));
            if let Entry::Vacant(free) = self.bindings.entry(address) {
                free.insert(Binding { node, network: socket.network });
                socket.address = Some(address);
            }
        }
        Some((socket.address?, socket.hub, socket.network))
    }
}
