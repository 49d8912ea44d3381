//! Which CPUs go to the server and which to the load, what lies between, and the process's limits.

use std::sync::Arc;

use anyhow::ensure;
use serde::Serialize;

use crate::emulator::{Emulator, IP_AND_UDP_HEADER_BYTES, MTU, Namespace, Wire};
use crate::plan::{Client, Plan};

/// Sends and deliveries a second that leave one thread time to spare.
const OPERATIONS_PER_THREAD: f64 = 100_000.0;
const SPARE_SOCKETS: u64 = 256;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Placement {
    /// Empty when the server is not ours.
    pub server_cpus: Vec<usize>,
    pub load_cpus: Vec<usize>,
    /// As many as the load needs, if not given.
    #[serde(skip)]
    pub threads: Option<usize>,
    /// The server is at its near end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Arc<Emulator>>,
    /// Whether the server's CPUs do the work of receiving, and it is charged for that.
    pub wire: bool,
    /// For the [`Meter`](super::meter::Meter) that a wire needs.
    #[serde(skip)]
    pub quiet_share: f64,
    /// How many threads take from each of the server's CPUs. Only behind a wire.
    #[serde(skip)]
    pub ballast: usize,
    /// What `wire` is made of, unless there is a link.
    #[serde(skip)]
    pub veth: Option<Arc<Wire>>,
}

impl Placement {
    /// The load keeps at least one CPU, and shares it if it is the only one.
    pub fn new(server_cores: usize, threads: Option<usize>) -> std::io::Result<Placement> {
        let all = flowhub::engine::cpu::allowed()?;
        let (server, load) = all.split_at(server_cores.min(all.len() - 1));
        let server = if server.is_empty() && server_cores > 0 { load } else { server };
        let (server_cpus, load_cpus) = (server.into(), load.into());
        Ok(Placement { server_cpus, load_cpus, threads, ..Placement::default() })
    }

    pub fn threads_for(&self, plan: &Plan) -> usize {
        let operations = plan.publications().map(|flow| {
            flow.timing.rate_hz().unwrap_or(OPERATIONS_PER_THREAD) * f64::from(1 + flow.audience)
        });
        let needed = (operations.sum::<f64>() / OPERATIONS_PER_THREAD).ceil() as usize;
        self.threads.unwrap_or(needed.min(self.load_cpus.len())).clamp(1, plan.clients.len())
    }

    /// The largest UDP payload that flowhub would use between the server and the load.
    pub fn datagram_bytes(&self) -> usize {
        match self.networks() {
            Some(_) => usize::from(MTU) - IP_AND_UDP_HEADER_BYTES,
            None => flowhub::net::MAX_DATAGRAM_BYTES,
        }
    }

    /// The near one and the far one, if the run has private networks.
    pub fn networks(&self) -> Option<[&Namespace; 2]> {
        let link = self.link.as_ref().map(|link| [&link.near, &link.far]);
        link.or(self.veth.as_ref().map(|wire| [&wire.near, &wire.far]))
    }

    pub fn network_of(&self, client: &Client) -> Option<&Namespace> {
        let is_far = client.is_far || self.link.is_none();
        self.networks().map(|[near, far]| if is_far { far } else { near })
    }

    pub fn is_shared(&self) -> bool {
        self.server_cpus.iter().any(|cpu| self.load_cpus.contains(cpu))
    }
}

/// Raises the open-file limit as far as it goes, and returns how many clients can have sockets.
pub fn most_clients() -> usize {
    let limit = flowhub::server::open_files::raise().into_iter().chain(local_ports()).min();
    limit.map_or(usize::MAX, |limit| limit.saturating_sub(SPARE_SOCKETS) as usize)
}

fn local_ports() -> Option<u64> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let (first, last) = range.trim().split_once('\t')?;
    last.parse::<u64>().ok()?.checked_sub(first.parse().ok()?)
}

pub(super) fn make_room_for(clients: usize) -> anyhow::Result<()> {
    let most = most_clients();
    ensure!(
        clients <= most,
        "{clients} clients need a socket each, and this host allows {most}; raise the hard limit \
         on open files (ulimit -Hn) and net.ipv4.ip_local_port_range, or use fewer robots"
    );
    Ok(())
}
