//! Backups, what systemd is told, and hubs that would get in each other's way.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, Ordering};

use flowhub::{Credential, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, Process, Signal, connect};

use crate::Site;

#[test]
fn a_backup_of_a_busy_hub_restores_to_one_that_admits_the_same_clients() {
    let (site, mut hub) = (Site::new(), HubProcess::start(&["--shards", "1"]));
    let run = |words: &str| site.run_on(hub.directory.path(), words);
    let (state, is_done) = (hub.state(), AtomicBool::new(false));
    let robot = state.enroll("amr-7", Role::Robot).unwrap();
    run("enroll gone --out gone.toml").success();
    run("revoke gone").success();
    run("hold amr-7").success();
    std::fs::write(state.path().join("http.token"), "known-to-prometheus").unwrap();
    std::thread::scope(|scope| {
        let numbers = (0..2000).take_while(|_| !is_done.load(Ordering::Relaxed));
        scope.spawn(|| {
            numbers.for_each(|n| drop(state.enroll(&format!("r{n}"), Role::Robot).unwrap()))
        });
        let outcome = run("backup --out hub.backup");
        is_done.store(true, Ordering::Relaxed);
        outcome.success();
    });
    run("backup --out hub.backup").fails_with(&["already exists"]);
    run("restore hub.backup").fails_with(&["not empty"]);
    hub.process.signal(Signal::KILL);
    hub.process.finish();

    site.run("restore hub.backup").success();
    for file in ["hub.backup", "state", "state/hub.key", "state/registry.db", "state/operator.toml"]
    {
        assert_eq!(site.path(file).metadata().unwrap().permissions().mode() & 0o077, 0, "{file}");
    }
    assert_eq!(std::fs::read(site.path("state/http.token")).unwrap(), b"known-to-prometheus");
    let heir = Process::start(site.command(&site.path("state"), "serve --listen 127.0.0.1:0"));
    heir.wait_for_stderr("listening on");
    connect(&Credential { hubs: Credential::local(site.path("state")).unwrap().hubs, ..robot });
    assert!(site.run("hold").success().starts_with("amr-7 is held"));
    assert!(site.run("identities gone").success().contains("revoked"));
    site.run("backup --out again.backup").success();
}

#[test]
fn a_bad_backup_is_refused_and_leaves_room_for_a_good_one() {
    let site = Site::new();
    site.run("backup --out good").fails_with(&["no hub state"]);
    site.run("enroll amr-7 --out amr-7.toml").success();
    site.run("backup --out good").success();
    let good = std::fs::read(site.path("good")).unwrap();
    let registry = std::fs::read(site.path("state/registry.db")).unwrap();
    let mut flipped = good.clone();
    flipped[good.windows(10).position(|bytes| bytes == b"amr-7robot").unwrap() + 5] ^= 1;
    let (half, most) = (&good[..good.len() / 2], &good[..good.len() - 4096]);
    for bad in [half, most, &flipped, &registry, b"text", b""] {
        site.write("bad", bad);
        site.run_on(&site.path("new"), "restore bad").fails_with(&["damaged"]);
    }
    site.run_on(&site.path("new"), "restore /dev/zero").fails_with(&["damaged"]);
    let mut endless = flowhub_test_support::process::isolated("sh", &site.path("new"));
    let script = r#"cat good /dev/zero 2> /dev/null | "$0" restore /dev/stdin"#;
    endless.args(["-c", script, env!("CARGO_BIN_EXE_flowhub")]).current_dir(site.path(""));
    Process::start(endless).finish().fails_with(&["damaged"]);
    site.run_on(&site.path("new"), "restore good").success();
    site.write("unsummed", &good[..good.len() / 4096 * 4096]);
    site.run_on(&site.path("newer"), "restore unsummed").success();

    site.write("state/hub.key", "spoilt");
    site.run("backup --out worthless").fails_with(&["hub.key"]);
    assert!(!site.path("worthless").exists());
}

#[test]
fn a_second_hub_gets_neither_the_directory_nor_the_port() {
    for shards in ["1", "2"] {
        let (site, hub) = (Site::new(), HubProcess::start(&["--shards", shards]));
        let same_directory = site.run_on(hub.directory.path(), "serve --listen 127.0.0.1:0");
        same_directory.fails_with(&["another hub is running", "--state-dir"]);
        let same_port = site.run(&format!("serve --shards 2 --listen {}", hub.address));
        same_port.fails_with(&["cannot listen", "holds the port"]);
        hub.run(&["ping"]).success();
    }
}

#[test]
fn systemd_hears_of_readiness_liveness_reloads_and_the_stop() {
    let site = Site::new();
    let socket = UnixDatagram::bind(site.path("notify")).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let wait_for = |text: &str| loop {
        let mut buffer = [0; 4096];
        let length = socket.recv(&mut buffer).unwrap();
        if String::from_utf8_lossy(&buffer[..length]).contains(text) {
            return;
        }
    };
    site.write("flowhub.toml", "listen = '127.0.0.1:0'");
    // The shell's process id becomes the hub's, as systemd would arrange.
    let mut command = flowhub_test_support::process::isolated("sh", &site.path("state"));
    let script = r#"WATCHDOG_PID=$$ exec "$0" serve --config flowhub.toml"#;
    command.args(["-c", script, env!("CARGO_BIN_EXE_flowhub")]).current_dir(site.path(""));
    command.env("NOTIFY_SOCKET", site.path("notify")).env("WATCHDOG_USEC", "2000000");
    let mut hub = Process::start(command);

    wait_for("READY=1");
    assert!(
        hub.is_running()
            && Credential::local(site.path("state")).unwrap().hubs != ["127.0.0.1:6470"]
    );
    wait_for("WATCHDOG=1");
    site.write("flowhub.toml", "lisen = 1");
    hub.signal(Signal::HUP);
    wait_for("RELOADING=1");
    wait_for("READY=1\nSTATUS=the last reload failed");
    hub.signal(Signal::TERM);
    wait_for("STOPPING=1");
    hub.finish().success();
}

#[test]
fn a_hub_on_loopback_says_how_to_serve_a_lan() {
    let hub = HubProcess::start(&["--shards", "1"]);
    hub.process.wait_for_stderr(&format!("--listen 0.0.0.0:{}", hub.address.port()));
}
