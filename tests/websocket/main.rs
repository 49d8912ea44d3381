//! The WebSocket route, through the real binary and the threaded library.
#![cfg(feature = "hub")]

mod bad_streams;
mod networks;
mod route;
mod tls;

use std::process::Command;

use flowhub::engine::websocket::Counters;
use flowhub::{Client, Credential, Role};
use flowhub_test_support::process::{
    self, HubProcess, Outcome, Process, is_rerun_by, without_proxy,
};

const ON_ANY_PORT: [&str; 2] = ["--websocket", "127.0.0.1:0"];

/// What follows `before` in the hub's log, up to the next space.
fn logged(hub: &HubProcess, before: &str) -> String {
    let log = hub.process.stderr();
    log.split_once(before).unwrap().1.split_whitespace().next().unwrap().into()
}

fn url_of(hub: &HubProcess) -> String {
    logged(hub, "WebSocket is at ")
}

fn counters(hub: &HubProcess) -> Counters {
    serde_json::from_value(hub.stats()["websocket"].take()).unwrap()
}

fn client_at(hub: &HubProcess, name: &str, role: Role, addresses: &[&str]) -> Client {
    let hubs = addresses.iter().map(ToString::to_string).collect();
    process::connect(&Credential { hubs, ..hub.state().enroll(name, role).unwrap() })
}

/// Runs a subcommand as the local operator, with no proxy but what `variables` give.
fn run_with(hub: &HubProcess, variables: &[(&str, &str)], args: &[&str]) -> Outcome {
    let mut command = process::flowhub(hub.directory.path(), args);
    without_proxy(&mut command).envs(variables.iter().copied());
    Process::start(command).finish()
}
