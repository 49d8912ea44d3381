//! The servers that a comparison can run.

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use crate::cli::setup::Bench;
use crate::plan::Plan;
use crate::target::floor::FloorTarget;
use crate::target::{Target, peer};

/// A peer whose best settings depend on the measure runs once with each.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Server {
    Flowhub,
    Floor,
    SealedFloor,
    Nats,
    /// For stored flows alone
    Jetstream,
    Mosquitto,
    MosquittoNodelay,
    /// Valkey if it is installed, or else Redis
    #[value(alias = "valkey")]
    Redis,
    Zenoh,
    ZenohLowlatency,
    NatsTls,
    MosquittoTls,
    #[value(alias = "valkey-tls")]
    RedisTls,
}

impl Server {
    pub fn name(self) -> &'static str {
        match self {
            Server::Flowhub => "flowhub",
            Server::Floor => "floor",
            Server::SealedFloor => "sealed-floor",
            Server::Nats => "nats",
            Server::Jetstream => "jetstream",
            Server::Mosquitto => "mosquitto",
            Server::MosquittoNodelay => "mosquitto-nodelay",
            Server::Redis => "redis",
            Server::Zenoh => "zenoh",
            Server::ZenohLowlatency => "zenoh-lowlatency",
            Server::NatsTls => "nats-tls",
            Server::MosquittoTls => "mosquitto-tls",
            Server::RedisTls => "redis-tls",
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Server::Flowhub | Server::Floor | Server::SealedFloor)
    }

    pub fn has_tls(self) -> bool {
        matches!(self, Server::NatsTls | Server::MosquittoTls | Server::RedisTls)
    }

    pub fn is_plain_peer(self) -> bool {
        self.is_peer() && !self.has_tls()
    }

    /// The error gives the command that installs it.
    pub fn find(self) -> anyhow::Result<()> {
        match self {
            Server::Flowhub | Server::Floor | Server::SealedFloor => {}
            Server::Nats | Server::NatsTls | Server::Jetstream => _ = peer::NATS_SERVER.find()?,
            Server::Mosquitto | Server::MosquittoNodelay | Server::MosquittoTls => {
                peer::MOSQUITTO.find()?;
            }
            Server::Redis | Server::RedisTls => _ = peer::REDIS.find()?,
            Server::Zenoh | Server::ZenohLowlatency => ensure!(
                cfg!(feature = "zenoh"),
                "it is not in this build; run `cargo install --locked --path loadgen --features zenoh`"
            ),
        }
        if self.has_tls() {
            peer::OPENSSL.find()?;
        }
        Ok(())
    }

    pub fn can_carry(self, plan: &Plan) -> anyhow::Result<()> {
        match self {
            Server::Flowhub => Ok(()),
            Server::Jetstream => peer::jetstream::can_carry(plan),
            _ if plan.stores() => anyhow::bail!("it stores nothing"),
            Server::Floor | Server::SealedFloor => FloorTarget::can_carry(plan),
            #[cfg(feature = "zenoh")]
            Server::ZenohLowlatency => peer::zenoh::can_carry_at_low_latency(plan),
            _ => peer::can_carry(plan),
        }
    }

    /// A fresh one, on the bench's CPUs for a server.
    pub fn start(self, bench: &Bench) -> anyhow::Result<Box<dyn Target>> {
        let (name, cpus) = (self.name(), &bench.placement.server_cpus);
        let tls = self.has_tls().then(peer::Tls::new).transpose()?;
        Ok(match self {
            Server::Flowhub => bench.flowhub()?,
            Server::Floor | Server::SealedFloor => {
                let sealed = self == Server::SealedFloor;
                Box::new(FloorTarget::start(&bench.hub, &bench.placement, sealed)?)
            }
            Server::Jetstream => Box::new(peer::jetstream::start(name, cpus)?),
            Server::Nats | Server::NatsTls => Box::new(peer::start_nats(name, tls, cpus)?),
            Server::Mosquitto | Server::MosquittoNodelay | Server::MosquittoTls => {
                Box::new(peer::start_mosquitto(name, self == Server::MosquittoNodelay, tls, cpus)?)
            }
            Server::Redis | Server::RedisTls => Box::new(peer::start_redis(name, tls, cpus)?),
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
