//! Real hubs, joined by real NATS servers on loopback:
//! `cargo test --test fleet -- --include-ignored`.

#![cfg(feature = "nats")]

mod converging;
mod failures;
mod flows;
mod joining;
mod logins;
mod nats;
mod r2r;
mod recording;
mod restarts;
mod retiring;
mod scopes;
mod sharing;
mod stored;

use std::path::Path;

use flowhub::{Client, Credential, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, Process, connect, eventually, flowhub};
use serde_json::Value;
use tempfile::TempDir;

use nats::Nats;

struct Fleet {
    hubs: Vec<HubProcess>,
    nats: Nats,
}

impl Fleet {
    /// Hub `n` has the node id `n + 1`, and is first sent to server `n`, if there is one.
    fn start(servers: usize, hubs: usize, args: &[&str]) -> Fleet {
        let mut fleet = Fleet { hubs: Vec::new(), nats: Nats::start(servers, "") };
        (0..hubs).for_each(|_| fleet.add_hub(args));
        fleet.await_links();
        fleet
    }

    fn add_hub(&mut self, args: &[&str]) {
        let (index, first) = (self.hubs.len(), self.hubs.first());
        let directory = first.map_or_else(|| tempfile::tempdir().unwrap(), restored);
        let (url, node) = (self.nats.url(index), (index + 1).to_string());
        self.hubs.push(serve(directory, &[&["--nats", &url, "--node-id", &node], args].concat()));
    }

    fn await_links(&self) {
        for hub in &self.hubs {
            await_status(hub, "all its links", |fleet| {
                fleet["peers"].as_array().unwrap().len() == self.hubs.len() - 1
                    && fleet["problems"] == serde_json::json!([])
            });
        }
    }

    /// Enrols on the first hub, and waits until every hub knows of it.
    fn enroll(&self, name: &str, role: Role) -> Credential {
        let credential = self.hubs[0].state().enroll(name, role).unwrap();
        for hub in &self.hubs {
            let registry = hub.state().registry().unwrap();
            eventually("the enrolment", || registry.lookup(&credential.secret.public()).unwrap());
        }
        credential
    }

    fn client(&self, hub: usize, name: &str, role: Role) -> Client {
        connect(&self.on(hub, self.enroll(name, role)))
    }

    fn on(&self, hub: usize, credential: Credential) -> Credential {
        Credential { hubs: vec![self.hubs[hub].address.to_string()], ..credential }
    }
}

/// A state directory for another hub of the same fleet.
fn restored(hub: &HubProcess) -> TempDir {
    let (scratch, directory) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let file = scratch.path().join("backup").display().to_string();
    hub.run(&["backup", "--out", &file]).success();
    Process::start(flowhub(directory.path(), &["restore", &file])).finish().success();
    directory
}

fn spawn_hub(directory: &Path, args: &[&str]) -> Process {
    Process::start(flowhub(directory, &[&["serve", "--listen", "127.0.0.1:0"], args].concat()))
}

fn serve(directory: TempDir, args: &[&str]) -> HubProcess {
    let process = spawn_hub(directory.path(), args);
    process.wait_for_stderr("listening on ");
    let address = logged(&process, "listening on ", char::is_whitespace).parse().unwrap();
    HubProcess { process, address, directory, args: args.iter().map(ToString::to_string).collect() }
}

/// The word after `marker` in a log.
fn logged(process: &Process, marker: &str, ends: fn(char) -> bool) -> String {
    eventually(marker, || Some(process.stderr().split_once(marker)?.1.split_once(ends)?.0.into()))
}

/// Waits for the `fleet` part of a hub's statistics to pass a test.
#[track_caller]
fn await_status(hub: &HubProcess, what: &str, passes: impl Fn(&Value) -> bool) -> Value {
    let client = connect(&hub.operator());
    let read = || client.call("/hub/stats", Value::Null, PATIENCE).ok();
    eventually(what, || Some(read()?["fleet"].take()).filter(&passes))
}
