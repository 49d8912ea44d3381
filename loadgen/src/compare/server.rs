//! The servers that a comparison can run.

use anyhow::ensure;
use serde::Serialize;

use crate::cli::setup::Bench;
use crate::plan::Plan;
use crate::target::floor::FloorTarget;
use crate::target::{Target, peer};

/// A peer whose best settings depend on the measure runs once with each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Server {
    Flowhub,
    Floor,
    Nats,
    Mosquitto,
    MosquittoNodelay,
    Zenoh,
    ZenohLowlatency,
}

impl Server {
    pub fn name(self) -> &'static str {
        match self {
            Server::Flowhub => "flowhub",
            Server::Floor => "floor",
            Server::Nats => "nats",
            Server::Mosquitto => "mosquitto",
            Server::MosquittoNodelay => "mosquitto-nodelay",
            Server::Zenoh => "zenoh",
            Server::ZenohLowlatency => "zenoh-lowlatency",
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Server::Flowhub | Server::Floor)
    }

    /// The error gives the command that installs it.
    pub fn find(self) -> anyhow::Result<()> {
        match self {
            Server::Flowhub | Server::Floor => {}
            Server::Nats => _ = peer::NATS_SERVER.find()?,
            Server::Mosquitto | Server::MosquittoNodelay => _ = peer::MOSQUITTO.find()?,
            Server::Zenoh | Server::ZenohLowlatency => ensure!(
                cfg!(feature = "zenoh"),
                "it is not in this build; run `cargo install --locked --path loadgen --features zenoh`"
            ),
        }
        Ok(())
    }

    pub fn can_carry(self, plan: &Plan, bench: &Bench) -> anyhow::Result<()> {
        match self {
            Server::Zenoh | Server::ZenohLowlatency if bench.placement.link.is_some() => {
                anyhow::bail!(
                    "its library opens its own sockets, which cannot be put behind --link"
                )
            }
            Server::Flowhub => Ok(()),
            Server::Floor => FloorTarget::can_carry(plan),
            #[cfg(feature = "zenoh")]
            Server::ZenohLowlatency => peer::zenoh::can_carry_at_low_latency(plan),
            _ => peer::can_carry(plan),
        }
    }

    /// A fresh one, on the bench's CPUs for a server.
    pub fn start(self, bench: &Bench) -> anyhow::Result<Box<dyn Target>> {
        let (name, cpus) = (self.name(), &bench.placement.server_cpus);
        Ok(match self {
            Server::Flowhub => bench.flowhub()?,
            Server::Floor => Box::new(FloorTarget::start(&bench.hub, cpus)?),
            Server::Nats => Box::new(peer::start_nats(name, cpus)?),
            Server::Mosquitto => Box::new(peer::start_mosquitto(name, false, cpus)?),
            Server::MosquittoNodelay => Box::new(peer::start_mosquitto(name, true, cpus)?),
            #[cfg(feature = "zenoh")]
            Server::Zenoh | Server::ZenohLowlatency => {
                let low_latency = self == Server::ZenohLowlatency;
                Box::new(peer::zenoh::ZenohTarget::start(name, low_latency, &bench.placement)?)
            }
            #[cfg(not(feature = "zenoh"))]
            Server::Zenoh | Server::ZenohLowlatency => anyhow::bail!("Zenoh is not in this build"),
        })
    }
}
