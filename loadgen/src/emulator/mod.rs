//! What can lie between the server and the load: a [`Wire`], or an impaired link that carries IP
//! packets, so that TCP and UDP meet the same conditions.
//!
//! Each joins two private networks. A server that listens on 127.0.0.1 in the near one has that
//! address in the far one too, so servers are started as they are on loopback.

mod device;
mod forwarder;
mod injector;
mod namespace;
mod netlink;
mod queue;
mod spec;
mod wire;

use std::net::Ipv4Addr;
use std::ops::Range;

use flowhub::time::Time;

pub use device::MTU;
pub use injector::Injector;
pub use namespace::{Namespace, Need, check_support, enter_user_namespace};
pub use spec::Spec;
pub use wire::Wire;

use forwarder::Forwarder;

pub const IP_AND_UDP_HEADER_BYTES: usize = 28;

/// From this share of late packets, the machine shows in a p99.
const NOISY: f64 = 0.01;
const NEAR_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const FAR_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);

#[derive(Debug)]
pub struct Emulator {
    /// The server's side, where clients have a perfect link.
    pub near: Namespace,
    /// All the clients here share the link.
    pub far: Namespace,
    pub spec: Spec,
    started: Time,
    forwarder: Forwarder,
}

impl Emulator {
    /// The process must have called [`enter_user_namespace`].
    pub fn start(spec: Spec, seed: u64) -> anyhow::Result<Emulator> {
        Emulator::start_as_wire(spec, seed, None)
    }

    /// With `server_cpus`, those do the work of receiving at the near end, as behind a [`Wire`].
    pub fn start_as_wire(
        spec: Spec,
        seed: u64,
        server_cpus: Option<&[usize]>,
    ) -> anyhow::Result<Emulator> {
        let (near, far) = (Namespace::new()?, Namespace::new()?);
        near.run(|| device::raise("lo").and(server_cpus.map_or(Ok(()), device::receive_on)))?;
        let devices = [
            near.run(|| device::open_tun(NEAR_ADDRESS, FAR_ADDRESS))?,
            far.run(|| device::open_tun(FAR_ADDRESS, Ipv4Addr::LOCALHOST))?,
        ];
        let started = Time::now();
        let forwarder = Forwarder::start(devices, spec, seed, started);
        Ok(Emulator { near, far, spec, started, forwarder })
    }

    /// The bytes that one direction can deliver in this time, after loss.
    pub fn capacity_bytes(&self, time: &Range<Time>) -> f64 {
        let by = |time: Time| self.spec.bytes_by(time.since(self.started));
        (by(time.end) - by(time.start)) * (1.0 - self.spec.loss)
    }

    /// The share of packets that a busy machine delayed well beyond what the link asked for.
    pub fn late_share(&self) -> f64 {
        self.forwarder.late_share()
    }
}

/// For a report, if the share of late packets is large enough to matter.
pub fn lateness_note(late_share: f64) -> Option<String> {
    let late = crate::numbers::percent(100.0 * late_share);
    (late_share > NOISY).then(|| format!("a busy machine delayed {late} of the link's packets"))
}

impl serde::Serialize for Emulator {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&self.spec)
    }
}
