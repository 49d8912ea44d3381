//! Starting a hub with `--nats`: node ids, fleets, passwords and TLS.

use std::path::Path;
use std::process::Command;

use flowhub_test_support::process::{Process, Signal};

use crate::nats::Nats;
use crate::{Fleet, await_status, restored, serve, spawn_hub};

#[track_caller]
pub fn assert_refused(directory: &Path, args: &[&str], parts: &[&str]) -> String {
    let outcome = spawn_hub(directory, args).finish();
    let last = outcome.stderr.lines().last().unwrap_or_default();
    assert!(
        !outcome.status.success() && parts.iter().all(|it| last.contains(it)),
        "{}",
        outcome.stderr
    );
    outcome.stderr
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_id_in_use_is_refused_and_is_free_once_its_hub_has_died() {
    let mut fleet = Fleet::start(1, 2, &[]);
    let (url, spare) = (fleet.nats.url(0), restored(&fleet.hubs[0]));
    assert_refused(
        spare.path(),
        &["--nats", &url, "--node-id", "2"],
        &["node id 2 is in use", "--node-id"],
    );
    let stranger = tempfile::tempdir().unwrap();
    assert_refused(
        stranger.path(),
        &["--nats", &url, "--node-id", "3"],
        &["another hub key", "flowhub restore"],
    );

    fleet.hubs[1].process.signal(Signal::KILL);
    fleet.hubs[1].process.finish();
    fleet.hubs[1] = serve(spare, &["--nats", &url, "--node-id", "2"]);
    fleet.await_links();
    fleet.hubs[1].process.signal(Signal::TERM);
    fleet.hubs[1].process.finish().success();
    await_status(&fleet.hubs[0], "the farewell", |status| status["peers"] == serde_json::json!([]));
}

#[test]
#[ignore = "needs nats-server"]
fn of_two_hubs_that_took_one_id_while_nats_was_down_the_younger_stands_back() {
    let mut fleet = Fleet::start(1, 1, &[]);
    fleet.nats.kill(0);
    let younger = serve(restored(&fleet.hubs[0]), &["--nats", &fleet.nats.url(0)]);
    younger.run(&["ping"]).success();
    assert!(younger.run(&["stats"]).success().contains("NATS is down"));
    // It has never heard of the other hub, whose robots a hold does not stop.
    let hold = younger.run(&["hold", "*"]);
    assert!(!hold.status.success() && hold.stderr.contains("cut off"), "{}", hold.stderr);
    fleet.nats.restart(0);
    await_status(&younger, "the clash", |status| status["backbone"] == "node_id_in_use");
    await_status(&fleet.hubs[0], "NATS", |status| status["backbone"] == "connected");
    fleet.hubs.clear();
    await_status(&younger, "the id", |status| status["backbone"] == "connected");
}

#[test]
#[ignore = "needs nats-server and openssl"]
fn a_password_and_tls_are_used_and_a_mistake_in_either_is_named() {
    let files = tempfile::tempdir().unwrap();
    let path = |name: &str| files.path().join(name).display().to_string();
    let certify = |name: &str, extra: &str| {
        let mut openssl = Command::new("openssl");
        let line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name} {extra}"
        );
        openssl.args(line.split_whitespace()).current_dir(files.path());
        Process::start(openssl).finish().success()
    };
    let leaf = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    _ = [("ca", ""), ("other", ""), ("server", leaf), ("hub", leaf)]
        .map(|(name, extra)| certify(name, extra));
    let settings = format!(
        "authorization {{ user: hub, password: \"p@ss/word\" }}\ntls {{ cert_file: {:?}, key_file: {:?}, ca_file: {:?}, verify: true }}",
        path("server.pem"),
        path("server.key"),
        path("ca.pem")
    );
    let nats = Nats::start(1, &settings);
    let config = format!(
        "[nats]\nca = {:?}\ncertificate = {:?}\nkey = {:?}\n",
        path("ca.pem"),
        path("hub.pem"),
        path("hub.key")
    );
    std::fs::write(path("hub.toml"), config).unwrap();
    let [right, wrong] =
        ["p%40ss%2Fword", "guess"].map(|it| format!("tls://hub:{it}@{}", nats.address(0)));
    let (state, config) = (tempfile::tempdir().unwrap(), path("hub.toml"));

    let refused = |args: &[&str], parts: &[&str]| {
        assert_refused(state.path(), &[&["--config", &config], args].concat(), parts)
    };
    assert!(!refused(&["--nats", &wrong], &["refused this hub"]).contains("guess"));
    refused(&["--nats", &right, "--nats-ca", &path("other.pem")], &["certificate", "--nats-ca"]);
    refused(
        &["--nats", &right, "--nats-ca", &path("missing.pem")],
        &["cannot read", "missing.pem"],
    );
    refused(
        &["--nats", &right, "--nats-credentials", &path("ca.pem")],
        &["not a NATS .creds file"],
    );
    assert!(
        !refused(&["--nats", "http://hub:secret@127.0.0.1"], &["nats://HOST:PORT"])
            .contains("secret")
    );

    let hub = serve(state, &["--config", &config, "--nats", &right]);
    let status = await_status(&hub, "NATS", |status| status["backbone"] == "connected");
    assert_eq!(status["problems"], serde_json::json!([]));
    assert!(!hub.process.stderr().contains("word"));
}
