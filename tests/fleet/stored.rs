//! Stored flows and saved latched values on joined hubs.

use flowhub::Role;
use flowhub_test_support::process::{HubProcess, Outcome, Signal, eventually};

use crate::Fleet;

fn run(hub: &HubProcess, words: &str) -> Outcome {
    hub.run(&Vec::from_iter(words.split(' ')))
}

fn has_text(path: &std::path::Path, text: &[u8]) -> bool {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| has_text(&entry.path(), text)),
        Err(_) => std::fs::read(path).is_ok_and(|it| it.windows(text.len()).any(|it| it == text)),
    }
}

#[test]
#[ignore = "needs nats-server"]
fn nothing_confirmed_is_lost_to_kills_among_three_hubs() {
    let mut fleet = Fleet::start(1, 3, &["--shards", "1"]);
    let enrolled = [fleet.enroll("amr", Role::Robot), fleet.enroll("desk", Role::Observer)];
    let enroll = |name: &str, _| enrolled.iter().find(|it| it.name == name).unwrap().clone();
    flowhub_test_support::stored::survive_kills(&mut fleet.hubs, enroll);
}

#[test]
#[ignore = "needs nats-server"]
fn a_subscription_goes_on_at_any_hub_and_outlasts_nats() {
    let mut fleet = Fleet::start(1, 2, &["--shards", "1"]);
    let take = |hub: &HubProcess| run(hub, "sub /amr/faults --durable log --count 1").success();
    let large = "x".repeat(3 << 20) + "\n";
    let mut publisher = fleet.hubs[0].spawn(&["pub", "/amr/faults", "--stored"]);
    publisher.write(format!("overheated\n{large}third\n"));
    publisher.finish().success();
    assert_eq!(take(&fleet.hubs[1]), "overheated\n");
    assert!(take(&fleet.hubs[0]) == large);
    fleet.add_hub(&["--shards", "1"]);
    assert_eq!(take(&fleet.hubs[2]), "third\n");

    fleet.nats.stop(0);
    let store = fleet.nats.store(0);
    assert!(!has_text(&store, b"overheated") && !has_text(&store, b"/amr/faults"));
    run(&fleet.hubs[0], "pub /amr/faults kept --stored").success();
    assert!(run(&fleet.hubs[0], "stats").success().contains("cut off from JetStream"));
    fleet.hubs[0].process.signal(Signal::KILL);
    fleet.hubs[0].restart();
    // NATS comes back with nothing, and the hubs have it all.
    std::fs::remove_dir_all(store).unwrap();
    fleet.nats.restart(0);
    assert_eq!(take(&fleet.hubs[1]), "kept\n");

    assert!(run(&fleet.hubs[2], "stored delete /amr/*").success().contains("messages 4"));
    assert_eq!(run(&fleet.hubs[0], "stored flows --json").success().trim(), "[]");
}

#[test]
#[ignore = "needs nats-server"]
fn a_latched_value_is_removed_from_every_hub() {
    let fleet = Fleet::start(1, 2, &["--shards", "1"]);
    run(&fleet.hubs[0], "pub /site/map floor-1 --latched").success();
    assert_eq!(run(&fleet.hubs[1], "sub /site/map --count 1").success(), "floor-1\n");
    eventually("the removal", || {
        run(&fleet.hubs[1], "unlatch /site/map").status.success().then_some(())
    });
    for hub in &fleet.hubs {
        assert!(!run(hub, "flows --window 0s").success().contains("/site/map"));
    }
}
