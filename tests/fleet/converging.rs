//! Hubs come to the same identities and holds whatever NATS does, or say that they have not.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use flowhub::identity::SecretKey;
use flowhub::registry::SharedIdentity;
use flowhub::{Client, Credential, RefusalCode, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, Process, Signal, connect, eventually};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use crate::nats::Nats;
use crate::sharing::{Visitor, is_revoked};
use crate::{Fleet, await_status, restored, serve};

fn copy(from: &Path, to: &Path) {
    let mut command = Command::new("cp");
    command.arg("-aT").args([from, to]);
    Process::start(command).finish().success();
}

#[track_caller]
fn await_revocation(hub: &HubProcess, credential: &Credential) {
    eventually("the revocation", || is_revoked(hub, credential).filter(|revoked| *revoked));
}

#[track_caller]
pub fn await_problem(hub: &HubProcess, words: &str) -> Value {
    await_status(hub, words, |status| status["problems"].to_string().contains(words))
}

/// A limit of zero fails each write, as a full disk does.
fn limit_files(hub: &HubProcess, bytes: Option<u64>) {
    let hub = Pid::from_raw(hub.process.id() as i32);
    prlimit(hub, Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
}

/// Two sites, each with a hub and a JetStream of its own. The second's server is a leaf node.
fn two_sites(second_settings: &str) -> (Fleet, Nats) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let listens = format!("leafnodes {{ listen: 127.0.0.1:{port} }}");
    let nats = Nats::start_in_domain(1, Some("a"), &listens);
    let dials = format!("leafnodes {{ remotes: [{{ url: \"nats://127.0.0.1:{port}\" }}] }}");
    let leaf = Nats::start_in_domain(1, Some("b"), &dials);
    let first = serve(tempfile::tempdir().unwrap(), &["--nats", &nats.url(0)]);
    let directory = restored(&first);
    let config = directory.path().join("hub.toml").display().to_string();
    std::fs::write(&config, format!("[nats]\n{second_settings}")).unwrap();
    let second = serve(directory, &["--config", &config, "--nats", &leaf.url(0), "--node-id", "2"]);
    let fleet = Fleet { hubs: vec![first, second], nats };
    fleet.await_links();
    (fleet, leaf)
}

fn buckets(fleet: &Fleet) -> [Value; 2] {
    let has_one = |status: &Value| status["bucket_created"].is_string();
    [0, 1].map(|hub| await_status(&fleet.hubs[hub], "a bucket", has_one)["bucket_created"].take())
}

#[test]
#[ignore = "needs nats-server"]
fn a_revocation_is_read_from_a_bucket_that_has_lost_its_last_records() {
    let mut fleet = Fleet::start(1, 2, &["--shards", "1"]);
    let await_keys = |nats: &Nats, prefix, count| {
        let visitor = Visitor::new(nats);
        eventually(prefix, || (visitor.keys(prefix).len() == count).then_some(()));
    };
    let (stolen, earlier) = (fleet.enroll("amr", Role::Robot), tempfile::tempdir().unwrap());
    await_keys(&fleet.nats, "enrolled.", 1);
    fleet.nats.stop(0);
    copy(&fleet.nats.store(0), earlier.path());
    fleet.nats.restart(0);
    fleet.await_links();
    _ = ["tug", "lift"].map(|name| fleet.enroll(name, Role::Robot));
    await_keys(&fleet.nats, "enrolled.", 3);

    // The second hub sees nothing until the lost revisions have been given out again.
    fleet.hubs[1].process.signal(Signal::STOP);
    fleet.nats.kill(0);
    std::fs::remove_dir_all(fleet.nats.store(0)).unwrap();
    copy(earlier.path(), &fleet.nats.store(0));
    fleet.hubs[0].run(&["revoke", "amr"]).success();
    fleet.nats.restart(0);
    await_keys(&fleet.nats, "enrolled.", 3);
    await_keys(&fleet.nats, "revoked.", 1);
    fleet.hubs[0].process.signal(Signal::KILL);
    fleet.hubs[1].process.signal(Signal::CONT);
    await_revocation(&fleet.hubs[1], &stolen);
}

#[test]
#[ignore = "needs nats-server"]
fn hubs_with_separate_buckets_share_identities_and_holds() {
    let (mut fleet, _leaf) = two_sites("");
    let [first, second] = buckets(&fleet);
    assert_ne!(first, second);
    let stolen = fleet.enroll("amr", Role::Robot);
    let client = connect(&fleet.on(1, stolen.clone()));
    fleet.hubs[0].run(&["revoke", "amr"]).success();
    let error = eventually("the cut", || client.wait_connected(PATIENCE).err());
    assert_eq!(error.code(), Some(RefusalCode::Revoked));

    // While the second hub is away, both sides change, by more than one answer holds.
    let replaced = fleet.enroll("tug", Role::Robot);
    fleet.hubs[1].process.signal(Signal::TERM);
    fleet.hubs[1].process.finish();
    await_status(&fleet.hubs[0], "the farewell", |status| status["peers"] == json!([]));
    let states = [0, 1].map(|hub| fleet.hubs[hub].state());
    let twins = states.each_ref().map(|state| state.enroll("twin", Role::Robot).unwrap());
    states[0].revoke("tug").unwrap();
    let successor = states[0].enroll("tug", Role::Robot).unwrap();
    let identity = |number| SharedIdentity {
        key: SecretKey::generate().public(),
        name: format!("r{number}"),
        role: Role::Robot,
        revoked: false,
        limits: None,
    };
    let registries = states.each_ref().map(|state| state.registry().unwrap());
    let many = Vec::from_iter((0..1500).map(identity));
    states[0].merge_identities(&registries[0], &many, |_| None).unwrap();
    fleet.hubs[0].run(&["hold", "tug"]).success();
    fleet.hubs[1].restart();

    let sorted = |hub: usize| {
        let mut identities = registries[hub].shared_identities().unwrap();
        identities.sort_by_key(|identity| identity.key);
        identities
    };
    await_revocation(&fleet.hubs[1], &replaced);
    fleet.hubs[1].process.wait_for_stderr("holding tug");
    eventually("the same identities", || (sorted(0) == sorted(1)).then_some(()));
    let [one, other] = twins.each_ref().map(|twin| is_revoked(&fleet.hubs[0], twin));
    assert_ne!(one, other);
    assert_eq!(is_revoked(&fleet.hubs[1], &successor), Some(false));
    fleet.await_links();
}

#[test]
#[ignore = "needs nats-server"]
fn a_domain_gives_a_leaf_the_bucket_of_another_site() {
    let (fleet, _leaf) = two_sites("domain = 'a'");
    let [first, second] = buckets(&fleet);
    assert_eq!(first, second);
    fleet.hubs[0].state().enroll("amr", Role::Robot).unwrap();
    let mut hubs = fleet.hubs;
    hubs.remove(0);
    hubs[0].state().enroll("tug", Role::Robot).unwrap();
    let (visitor, registry) = (Visitor::new(&fleet.nats), hubs[0].state().registry().unwrap());
    let tug = registry.list().unwrap().into_iter().find(|it| it.enrollment.name == "tug").unwrap();
    let key = format!("enrolled.{}", hex::encode(tug.key.0));
    eventually("the leaf's record", || visitor.keys(&key).pop());
}

#[test]
#[ignore = "needs nats-server"]
fn a_hub_that_cannot_save_a_revocation_obeys_it_and_is_a_problem_on_both_until_it_can() {
    let fleet = Fleet::start(1, 2, &["--shards", "1"]);
    let stolen = fleet.enroll("amr", Role::Robot);
    let thief = connect(&fleet.on(1, stolen.clone()));
    limit_files(&fleet.hubs[1], Some(0));
    fleet.hubs[0].run(&["revoke", "amr"]).success();
    let cut = eventually("the cut", || thief.wait_connected(PATIENCE).err());
    let again = Client::start(&fleet.on(1, stolen.clone())).unwrap();
    for error in [cut, again.wait_connected(PATIENCE).unwrap_err()] {
        assert_eq!(error.code(), Some(RefusalCode::Revoked));
    }
    await_problem(&fleet.hubs[0], "Hub 2 may have other identities or holds");
    await_problem(&fleet.hubs[1], "Hub 1 may have other identities or holds");
    fleet.hubs[0].process.wait_for_stderr("hub 2 may have other identities or holds");

    limit_files(&fleet.hubs[1], None);
    await_revocation(&fleet.hubs[1], &stolen);
    fleet.await_links();
    let client = Client::start(&fleet.on(1, stolen)).unwrap();
    assert_eq!(client.wait_connected(PATIENCE).unwrap_err().code(), Some(RefusalCode::Revoked));
}

#[test]
#[ignore = "needs nats-server"]
fn a_hold_takes_effect_on_every_hub_though_one_cannot_save_it() {
    let fleet = Fleet::start(1, 2, &["--shards", "1"]);
    let names = ["amr", "tug"];
    _ = names.map(|name| fleet.enroll(name, Role::Robot));
    let is_held = |hub: &HubProcess, name: &str| hub.run(&["hold"]).success().contains(name);
    limit_files(&fleet.hubs[1], Some(0));
    for (hub, name) in fleet.hubs.iter().zip(names) {
        assert_eq!(hub.run(&["hold", name, "--timeout", "0s"]).status.code(), Some(1));
        for hub in &fleet.hubs {
            eventually("the hold", || is_held(hub, name).then_some(()));
        }
    }
    assert_eq!(fleet.hubs[0].run(&["release", "amr"]).status.code(), Some(1));

    limit_files(&fleet.hubs[1], None);
    eventually("the release", || (!is_held(&fleet.hubs[1], "amr")).then_some(()));
    let saved = fleet.hubs[1].state().registry().unwrap().holds().list().unwrap();
    assert_eq!(Vec::from_iter(saved.into_iter().map(|hold| hold.0)), ["tug"]);
}

#[test]
#[ignore = "needs nats-server"]
fn only_hubs_compare_and_fetch_records() {
    let fleet = Fleet::start(1, 1, &["--shards", "1"]);
    let operator = connect(&fleet.hubs[0].operator());
    for operation in ["/hub/records/compare", "/hub/records/fetch"] {
        let refusal = operator.call(operation, json!([0]), PATIENCE).unwrap_err();
        assert_eq!(refusal.code(), Some(RefusalCode::Forbidden));
    }
}
