//! The WebSocket route, through the real binary and the threaded library.
#![cfg(feature = "hub")]

mod bad_streams;
mod networks;
mod route;
mod tls;

use std::process::Command;

use flowhub::engine::websocket::Counters;
use flowhub::{Client, Credential, Role};
use flowhub_test_support::process::{self, HubProcess, Outcome, Process};

const ON_ANY_PORT: [&str; 2] = ["--websocket", "127.0.0.1:0"];
const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];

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

fn without_proxy(command: &mut Command) -> &mut Command {
    PROXY_VARIABLES.into_iter().fold(command, Command::env_remove)
}

/// Runs a subcommand as the local operator, with no proxy but what `variables` give.
fn run_with(hub: &HubProcess, variables: &[(&str, &str)], args: &[&str]) -> Outcome {
    let mut command = process::flowhub(hub.directory.path(), args);
    without_proxy(&mut command).envs(variables.iter().copied());
    Process::start(command).finish()
}

/// Runs the calling test again behind `wrapper`, and without the user's proxy. True in that run.
fn is_rerun_by(wrapper: &[&str]) -> bool {
    const INSIDE: &str = "FLOWHUB_TEST_IS_RERUN";
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let mut test = Command::new("env");
    without_proxy(&mut test).env(INSIDE, "1").args(wrapper).arg(std::env::current_exe().unwrap());
    test.args(["--include-ignored", "--nocapture", "--exact"]);
    let output = test.arg(std::thread::current().name().unwrap()).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success());
    false
}
