//! A virtual network card. Unlike loopback it has Ethernet's MTU, the load's packets arrive one by
//! one, and each side's own CPUs do the kernel's work of receiving.

use std::net::Ipv4Addr;

use super::{FAR_ADDRESS, Injector, NEAR_ADDRESS, Namespace, device};

#[derive(Debug)]
pub struct Wire {
    /// The server's side.
    pub near: Namespace,
    /// Every client's side.
    pub far: Namespace,
}

impl Wire {
    /// The process must have called [`enter_user_namespace`](super::enter_user_namespace).
    pub fn new(server_cpus: &[usize], load_cpus: &[usize]) -> anyhow::Result<Wire> {
        let (near, far) = (Namespace::new()?, Namespace::new()?);
        far.run(|| device::receive_on(load_cpus))?;
        near.run(|| {
            device::raise("lo")?;
            device::receive_on(server_cpus)?;
            device::add_veth(&far)?;
            device::raise_veth(NEAR_ADDRESS, FAR_ADDRESS)
        })?;
        // The server's end keeps its offload, since a server's card has that too.
        far.run(|| {
            device::segment_before_veth()?;
            device::raise_veth(FAR_ADDRESS, Ipv4Addr::LOCALHOST)
        })?;
        Ok(Wire { near, far })
    }

    pub fn injector(&self) -> anyhow::Result<Injector> {
        self.far.run(Injector::open)
    }
}
