//! An R2R node as the target. Each client is a unit that sends transfers to the next, and a
//! delivery is a whole round trip: the request and its reply, each forwarded once.

pub mod relay;
mod units;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::Context;
use flowhub::Credential;
use flowhub::r2r::drops::DropReason;
use flowhub::r2r::{Id, SecretFile, Serial, Tag};
use flowhub::registry::{StateDir, UnitEnrollment};
use flowhub::server::Hub;
use serde::{Deserialize, Serialize};

use super::hub::{HubOptions, Remote, stats};
use super::process::{Process, announce_and_wait};
use super::{ServerSample, Target, Transport};
use crate::plan::Plan;

const SECRET_FILE: &str = "unit.toml";
/// What every transfer carries its payload under.
const PAYLOAD: Tag = Tag(0x1001);

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub enum Encryption {
    Plain,
    #[serde(rename = "3des")]
    #[value(name = "3des")]
    TripleDes,
    AesGcm,
}

#[derive(clap::Args)]
pub struct NodeOptions {
    units: usize,
    #[command(flatten)]
    hub: HubOptions,
}

pub struct NodeTarget {
    encryption: Encryption,
    address: SocketAddr,
    /// The units differ only in their serials.
    secret: SecretFile,
    /// By index in the plan, once each has registered.
    ids: Vec<OnceLock<Id>>,
    hub: Remote,
    process: Process,
}

/// The child process of [`NodeTarget::start`]. It announces its address and state directory.
pub fn serve(options: &NodeOptions) -> anyhow::Result<()> {
    let directory = tempfile::tempdir().context("cannot make a directory for the hub's state")?;
    let state = StateDir::open(directory.path())?;
    let first = UnitEnrollment::new(serial(0));
    let unit = |index| UnitEnrollment { serial: serial(index), ..first.clone() };
    let registry = state.registry()?;
    registry.units().enroll(&Vec::from_iter((0..options.units).map(unit)))?;
    let secret =
        SecretFile { serial: first.serial, node: registry.units().node()?, secret: first.secret };
    secret.write_new(&directory.path().join(SECRET_FILE))?;

    let mut config = options.hub.config();
    config.r2r.listen = Some(config.listen);
    let hub = Hub::start(&state, &config)?;
    hub.warnings().iter().for_each(flowhub::cli::terminal::note);
    let address = hub.r2r_address().context("R2R is on")?;
    Ok(announce_and_wait(format_args!("{address} {}", directory.path().display()))?)
}

impl NodeTarget {
    pub fn start(
        options: &HubOptions,
        cpus: &[usize],
        units: usize,
        encryption: Encryption,
    ) -> anyhow::Result<NodeTarget> {
        let arguments = [options.arguments("serve-r2r"), vec![units.to_string()]].concat();
        let (process, line) = Process::start_own("the hub", &arguments, cpus)?;
        let (address, directory) = line.split_once(' ').context("the hub gave no address")?;
        Ok(NodeTarget {
            encryption,
            address: address.parse()?,
            secret: SecretFile::read(&Path::new(directory).join(SECRET_FILE))?,
            ids: vec![OnceLock::new(); units],
            hub: Remote::connect(Credential::local(directory)?)?,
            process,
        })
    }
}

impl Target for NodeTarget {
    fn name(&self) -> &str {
        match self.encryption {
            Encryption::Plain => "R2R plain",
            Encryption::TripleDes => "R2R 3DES",
            Encryption::AesGcm => "R2R AES-GCM",
        }
    }

    fn description(&self) -> String {
        format!("{}, {}", self.hub.description, self.name())
    }

    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        clients: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        Ok(Box::new(units::Units::new(self, plan, clients)?))
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        let stats = stats(&self.hub.observer)?;
        let counts = stats.r2r.context("the hub gave no R2R counters")?.drops;
        let drops = DropReason::ALL.map(DropReason::name).map(|name| (name, counts[name])).into();
        Ok(ServerSample {
            kernel_drops: stats.sockets.kernel_drops,
            drops,
            ..self.process.sample()?
        })
    }

    fn check(&self) -> anyhow::Result<()> {
        self.process.check()
    }
}

fn serial(index: usize) -> Serial {
    format!("LOAD{index:018}").parse().expect("it has 22 digits and capitals")
}

/// The client that this one sends to.
fn neighbour(plan: &Plan, index: usize) -> usize {
    (index + 1) % plan.clients.len()
}
