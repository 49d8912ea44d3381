//! A hub that is short of disk space, open files or address space.

use std::path::Path;
use std::process::Command;

use flowhub::registry::StateDir;
use flowhub::{Credential, Role};
use flowhub_test_support::process::{HubProcess, Process, Signal, connect, eventually, isolated};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::Site;

fn limited(state: &Path, ulimit: &str, words: &str) -> Command {
    let mut command = isolated("sh", state);
    let script = format!(r#"ulimit {ulimit} && exec "$0" {words}"#);
    command.args(["-c", &script, env!("CARGO_BIN_EXE_flowhub")]);
    command
}

/// A limit of zero on the size of files fails each write, as a full disk does, and needs no root.
fn restart_without_room(hub: &mut HubProcess) {
    let words = format!("serve --shards 1 --r2r 127.0.0.1:0 --listen {}", hub.address);
    hub.process = Process::start(limited(hub.directory.path(), "-S -f 0", &words));
    hub.process.wait_for_stderr("listening on");
}

fn make_room(hub: &HubProcess) {
    let unlimited = Rlimit { current: None, maximum: None };
    prlimit(Pid::from_raw(hub.process.id() as i32), Resource::Fsize, unlimited).unwrap();
}

#[test]
fn a_hub_starts_on_a_full_disk_and_saves_what_it_could_not_once_there_is_room() {
    for stop in [Signal::TERM, Signal::KILL] {
        let mut hub = HubProcess::start(&["--shards", "1"]);
        let robot = hub.state().enroll("amr-7", Role::Robot).unwrap();
        hub.process.signal(stop);
        hub.process.finish();
        restart_without_room(&mut hub);
        let operator = connect(&hub.operator());
        let call = |operation, params| {
            operator.call(operation, params, flowhub_test_support::process::PATIENCE)
        };
        let problem = || call("/hub/stats", ().into()).unwrap()["storage_problem"].take();
        let _robot = connect(&robot);
        hub.process.wait_for_stderr("changes cannot be saved");
        assert!(problem().to_string().contains("no room"));
        let hold = call("/hub/hold", serde_json::json!({ "patterns": ["amr-7"] }));
        assert!(hold.unwrap_err().to_string().contains("the hold is in force"));

        make_room(&hub);
        eventually("room", || problem().is_null().then_some(()));
        let registry = hub.state().registry().unwrap();
        eventually("the hold on disk", || registry.holds().list().unwrap().pop());
        hub.client("amr-8", Role::Robot);
    }
}

#[test]
fn a_registry_of_the_first_release_opens_on_a_full_disk_and_is_updated_later() {
    let mut hub = HubProcess::start(&["--shards", "1"]);
    let robot: Credential = hub.state().enroll("amr-7", Role::Robot).unwrap();
    hub.process.signal(Signal::TERM);
    hub.process.finish();
    let open = || rusqlite::Connection::open(hub.directory.path().join("registry.db")).unwrap();
    let downgrade = "DROP TABLE commanders; DROP TABLE known_hubs; DROP TABLE successors;
                     ALTER TABLE identities DROP COLUMN limits;
                     ALTER TABLE identities DROP COLUMN is_shut_out;
                     ALTER TABLE identities DROP COLUMN limit_changes; PRAGMA user_version = 4";
    open().execute_batch(downgrade).unwrap();
    restart_without_room(&mut hub);
    connect(&robot);
    make_room(&hub);
    hub.process.wait_for_stderr("changes are being saved again");
    let registry = StateDir::open(hub.directory.path()).unwrap().registry().unwrap();
    assert!(registry.commanders().list().unwrap().is_empty());
}

#[test]
fn too_few_open_files_are_named_with_a_number_that_is_enough() {
    let site = Site::new();
    for flags in
        ["--shards 1 --http 127.0.0.1:0", "--shards 6 --http 127.0.0.1:0 --r2r 127.0.0.1:0"]
    {
        let words = format!("serve --listen 127.0.0.1:0 {flags}");
        let start = |ulimit: &str| Process::start(limited(&site.path("state"), ulimit, &words));
        let refusals = [8, 16, 32].map(|limit| {
            let outcome = start(&format!("-n {limit}")).finish();
            outcome.fails_with(&[&format!("the limit on open files is {limit}"), "ulimit -n"]);
            outcome.stderr
        });
        let needed = refusals[0].split_once("at least ").unwrap().1.split_once(';').unwrap().0;
        for ulimit in [format!("-n {needed}"), "-S -n 16".into()] {
            let hub = start(&ulimit);
            hub.wait_for_stderr("listening on");
            StateDir::open(site.path("state")).unwrap().enroll("amr", Role::Robot).ok();
            site.run("hold amr").success();
        }
    }
}

#[test]
fn a_hub_leaves_most_of_a_small_address_space_for_messages() {
    let mut hub = HubProcess::start(&[]);
    hub.process.signal(Signal::TERM);
    hub.process.finish();
    let words = format!("serve --shards 2 --r2r 127.0.0.1:0 --listen {}", hub.address);
    hub.process = Process::start(limited(hub.directory.path(), "-v 1048576", &words));
    hub.process.wait_for_stderr("listening on");
    hub.run(&["clients"]).success();
    let status = std::fs::read_to_string(format!("/proc/{}/status", hub.process.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmPeak:")).unwrap();
    let peak_kib: u64 = peak.trim_end_matches("kB").trim().parse().unwrap();
    assert!(peak_kib < 200 << 10, "{status}");
}
