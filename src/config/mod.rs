//! The hub's configuration file.
//!
//! A setting is a field of [`ConfigFile`] or of one of its tables, and a line in `default.toml`.
//! One that has a flag is overridden in `cli/serve.rs`.

mod cpus;
pub mod log;
mod mistake;
mod timers;

use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

pub use cpus::CpuList;
pub use mistake::{ConfigError, Mistake, suggest};

use crate::admin;
use crate::engine::{self, io::Backend};
use crate::hub::rules::{AccessRule, HoldRule, QosRule, QuotaRule, Rules};
use crate::hub::{Limits, MAX_SHARDS};
use crate::identity::DEFAULT_HUB;
use crate::server;
use crate::units;

/// Every setting at its default, with comments.
pub const DEFAULT_TEXT: &str = include_str!("default.toml");

/// The keys that SIGHUP reloads.
const RULES: [&str; 4] = ["access", "qos", "quota", "hold"];
const MAX_FILE_BYTES: u64 = 4 << 20;
const LONGEST_GATHER: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfigFile {
    pub listen: SocketAddr,
    pub shards: Option<usize>,
    pub cpus: Option<CpuList>,
    pub io: Backend,
    #[serde(deserialize_with = "units::duration")]
    pub gather: Duration,
    pub busy_poll: bool,
    pub timers: timers::Timers,
    pub limits: Limits,
    pub store: crate::store::Settings,
    pub nats: server::federation::Settings,
    pub websocket: engine::websocket::Settings,
    pub tls: engine::tls::Settings,
    pub http: admin::Settings,
    pub log: log::Settings,
    pub r2r: crate::r2r::node::Config,
    pub access: Vec<AccessRule>,
    pub qos: Vec<QosRule>,
    pub quota: Vec<QuotaRule>,
    pub hold: Vec<HoldRule>,
    #[serde(skip)]
    path: Option<PathBuf>,
    /// As it was written, without what the flags override.
    #[serde(skip)]
    text: String,
}

impl Default for ConfigFile {
    fn default() -> ConfigFile {
        let io = engine::io::Settings::default();
        ConfigFile {
            listen: DEFAULT_HUB,
            shards: None,
            cpus: None,
            io: Backend::Auto,
            gather: io.gather_window,
            busy_poll: io.busy_poll,
            timers: timers::Timers::default(),
            limits: Limits::default(),
            store: Default::default(),
            nats: Default::default(),
            websocket: Default::default(),
            tls: Default::default(),
            http: admin::Settings::default(),
            log: log::Settings::default(),
            r2r: Default::default(),
            access: Vec::new(),
            qos: Vec::new(),
            quota: Vec::new(),
            hold: Vec::new(),
            path: None,
            text: String::new(),
        }
    }
}

impl ConfigFile {
    /// Reads and checks a file.
    pub fn load(path: &Path) -> Result<ConfigFile, ConfigError> {
        let mut text = String::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
        match read {
            Err(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                Err(ConfigError::Encoding(path.into()))
            }
            Err(cause) => Err(ConfigError::Read(path.into(), cause)),
            Ok(bytes) if bytes as u64 > MAX_FILE_BYTES => Err(ConfigError::TooLarge(path.into())),
            Ok(_) => match ConfigFile::parse(&text) {
                Ok(file) => Ok(ConfigFile { path: Some(path.into()), ..file }),
                Err(mistake) => Err(ConfigError::In(path.into(), mistake)),
            },
        }
    }

    pub fn parse(text: &str) -> Result<ConfigFile, Mistake> {
        let file: ConfigFile =
            toml::from_str(text).map_err(|error| Mistake::from_toml(text, &error))?;
        file.check().map_err(|problem| Mistake::from_check(text, problem))?;
        Ok(ConfigFile { text: text.into(), ..file })
    }

    /// Where it was loaded from.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Gives a problem that starts with its key the file's name and the key's line.
    pub fn mistake(&self, problem: String) -> ConfigError {
        let path = self.path.clone().unwrap_or_default();
        ConfigError::In(path, Mistake::from_check(&self.text, problem))
    }

    pub fn rules(&self) -> Rules {
        Rules {
            access: self.access.clone(),
            qos: self.qos.clone(),
            quota: self.quota.clone(),
            hold: self.hold.clone(),
        }
    }

    /// The keys and tables in which `newer` differs, other than the rules.
    pub fn changes_that_need_a_restart(&self, newer: &ConfigFile) -> Vec<String> {
        let [old, new] = [self, newer].map(|it| it.text.parse::<toml::Table>().unwrap_or_default());
        let mut keys = Vec::from_iter(old.keys().chain(new.keys()).cloned());
        keys.retain(|key| !RULES.contains(&key.as_str()) && old.get(key) != new.get(key));
        keys.sort_unstable();
        keys.dedup();
        keys
    }

    /// What no type can say. A problem starts with its key, such as `timers.heartbeat` or
    /// `qos[2].ttl`, which is how its line is found.
    pub fn check(&self) -> Result<(), String> {
        let cpus = self.cpus.as_ref().map(|cpus| cpus.0.len());
        match (self.shards, cpus) {
            (Some(shards), _) if !(1..=MAX_SHARDS).contains(&shards) => {
                return Err(format!("shards is {shards}; make it 1 to {MAX_SHARDS}"));
            }
            (Some(shards), Some(cpus)) if shards > cpus => {
                return Err(format!("shards is {shards} but cpus lists {cpus}; give each a CPU"));
            }
            _ => {}
        }
        if self.gather > LONGEST_GATHER {
            return Err(format!("gather is {:?}; make it {LONGEST_GATHER:?} or less", self.gather));
        }
        self.timers.check()?;
        self.limits.check()?;
        self.store.check()?;
        self.nats.check()?;
        self.websocket.check()?;
        self.tls.check()?;
        self.http.check()?;
        if self.http.tls == Some(true) && self.tls.certificate.is_none() {
            return Err("http.tls needs a certificate; give --tls-certificate or [tls]".into());
        }
        self.r2r.check().map_err(|error| error.to_string())?;
        self.rules().check()
    }

    /// What a hub starts from.
    pub fn engine(&self) -> server::Config {
        let mut config = server::Config::new(self.listen);
        config.backend = self.io;
        config.io = engine::io::Settings { gather_window: self.gather, busy_poll: self.busy_poll };
        config.cpus = self.cpus.clone().map(|cpus| cpus.0);
        let shards = self.shards.or(config.cpus.as_ref().map(Vec::len));
        config.hub.shards = shards.unwrap_or(config.hub.shards);
        config.hub.timers = self.timers.for_wire();
        config.hub.limits = self.limits;
        config.store = self.store;
        config.nats = self.nats.clone();
        (config.websocket, config.tls) = (self.websocket.clone(), self.tls.clone());
        (config.node_id, config.r2r) = (self.r2r.node_id, self.r2r.clone());
        config.hub.rules = self.rules().into();
        config
    }
}
