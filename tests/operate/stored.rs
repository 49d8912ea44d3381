//! Stored flows, named subscriptions and saved latched values, on a real hub.

use std::time::Duration;

use flowhub::{
    Class, Client, Drive, Error, PublishOptions, Qos, RefusalCode, Role, SubscribeOptions,
};
use flowhub_test_support::namespace::{enter_namespace, shell};
use flowhub_test_support::process::{HubProcess, Outcome, PATIENCE, Signal, connect, eventually};
use serde_json::Value;

use crate::Site;

fn run(hub: &HubProcess, words: &str) -> Outcome {
    hub.run(&Vec::from_iter(words.split(' ')))
}

fn lines(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

fn store(hub: &HubProcess, flow: &str, text: &str) {
    let mut publisher = hub.spawn(&["pub", flow, "--stored"]);
    publisher.write(text);
    publisher.finish().success();
}

fn kill_and_restart(hub: &mut HubProcess) {
    hub.process.signal(Signal::KILL);
    hub.restart();
}

fn listing(hub: &HubProcess, what: &str) -> Value {
    serde_json::from_str(&run(hub, &format!("stored {what} --json")).success()).unwrap()
}

#[test]
fn nothing_confirmed_is_lost_to_kills() {
    let hub = HubProcess::start(&["--shards", "2"]);
    let state = hub.state();
    flowhub_test_support::stored::survive_kills(&mut [hub], |name, role| {
        state.enroll(name, role).unwrap()
    });
}

#[test]
fn a_named_subscription_takes_exactly_its_count_and_goes_on() {
    let mut hub = HubProcess::start(&["--shards", "2"]);
    store(&hub, "/amr/faults", &lines(0..5000));
    assert_eq!(run(&hub, "sub /amr/faults --durable log --count 7").success(), lines(0..7));
    kill_and_restart(&mut hub);
    let again = "sub /amr/faults --durable log --from now --count 4990";
    assert!(run(&hub, again).success() == lines(7..4997));

    let mut late =
        hub.subscribe(&["/amr/faults", "--durable", "new", "--from", "now", "--count", "1"]);
    let mut live = hub.subscribe(&["/amr/faults", "--count", "1"]);
    store(&hub, "/amr/faults", "5000\n");
    assert_eq!([late.finish().success(), live.finish().success()], ["5000\n"; 2]);
    assert_eq!(run(&hub, "sub /amr/faults --durable log --count 4").success(), lines(4997..5001));
    assert_eq!(run(&hub, "sub /amr/faults --from 1h --count 2").success(), lines(0..2));

    run(&hub, "sub /other --durable log").fails_with(&["is to /amr/faults", "operator/log"]);
    run(&hub, "sub /amr/faults --durable a/b").fails_with(&["letters, digits"]);
    run(&hub, "sub /amr/faults --from yesterday").fails_with(&["duration", "start or now"]);
    run(&hub, "pub /amr/cmd_vel go --stored").fails_with(&["cannot be stored", "commands"]);
}

#[test]
fn a_message_is_repeated_until_its_program_has_finished_with_it() {
    let hub = HubProcess::start(&[]);
    let client = connect(&hub.operator());
    let publisher = client.publisher("/amr/maps", Qos::stored()).unwrap();
    let messages = [vec![], vec![1; 16 << 20], vec![2; 70_000], vec![3]];
    messages.iter().for_each(|message| publisher.publish(message).unwrap());
    publisher.flush(PATIENCE).unwrap();

    let open = || client.subscribe_with("/amr/*", SubscribeOptions::new().durable("maps")).unwrap();
    let first = open();
    let taken = [(); 3].map(|()| first.recv_timeout(PATIENCE).unwrap());
    assert!(taken.iter().map(|it| &it.payload).eq(&messages[..3]));
    first.flush(PATIENCE).unwrap();

    let second = open();
    let repeat = second.recv_timeout(PATIENCE).unwrap();
    assert_eq!((repeat.position(), &repeat.payload), (taken[2].position(), &taken[2].payload));
    let refusal = eventually("the takeover", || first.flush(PATIENCE).and(first.try_recv()).err());
    assert_eq!(refusal.code(), Some(RefusalCode::NameHeld));
}

#[test]
fn an_outbox_outlives_its_program_and_repeats_nothing() {
    let (site, mut hub) = (Site::new(), HubProcess::start(&[]));
    let credential = hub.state().enroll("amr", Role::Robot).unwrap();
    let boot = || {
        let robot = Client::start(&credential).unwrap();
        let options = PublishOptions::new(Qos::stored()).outbox(site.path("outbox"));
        (robot.publisher("faults", options).unwrap(), robot)
    };
    let message = |number: u32| format!("{number:<4000}");
    hub.process.signal(Signal::KILL);
    hub.process.finish();
    // Three times what the library holds in memory.
    let (faults, robot) = boot();
    faults.publish_many(&Vec::from_iter((0..1500).map(message))).unwrap();
    robot.abort();
    drop(faults);

    hub.restart();
    let desk = connect(&hub.operator());
    let reader =
        desk.subscribe_with("/amr/faults", SubscribeOptions::new().durable("log")).unwrap();
    let (faults, robot) = boot();
    assert_eq!(reader.recv_timeout(PATIENCE).unwrap().payload, message(0));
    robot.abort();
    drop(faults);
    let (faults, _robot) = boot();
    faults.publish(message(1500)).and_then(|()| faults.flush(PATIENCE)).unwrap();
    (1..=1500)
        .for_each(|it| assert_eq!(reader.recv_timeout(PATIENCE).unwrap().payload, message(it)));
    assert_eq!(listing(&hub, "flows")[0]["messages"], 1501);
    let own = site.path("outbox").read_dir().unwrap().next().unwrap().unwrap().path();
    assert_eq!(own.read_dir().unwrap().count(), 0);

    let words = format!("pub /amr/more last --stored --outbox {}", site.path("outbox").display());
    run(&hub, &words).success();
    assert_eq!(run(&hub, "sub /amr/more --from start --count 1").success(), "last\n");
}

#[test]
fn a_rule_imposes_the_class_or_forbids_it() {
    let site = Site::new();
    let hub = site.hub(
        "[[qos]]\nnames = '/*/faults'\nclass = 'stored'\n[[qos]]\nnames = '/*/camera'\nclass = 'reliable'",
    );
    let robot = hub.client("amr", Role::Robot);
    let faults = robot.publisher("faults", Qos::telemetry()).unwrap();
    assert_eq!(faults.status().grant.map(|it| (it.class, it.ttl)), Some((Class::Stored, None)));
    faults.publish("hot").and_then(|()| faults.flush(PATIENCE)).unwrap();
    assert!(run(&hub, "flows --window 0s").success().contains("stored"));
    assert_eq!(run(&hub, "sub /amr/faults --from start --count 1").success(), "hot\n");
    let refusal = robot.publisher("camera", Qos::stored()).err().unwrap();
    assert!(refusal.to_string().contains("QoS rule 2"), "{refusal}");
}

#[test]
fn new_rules_apply_to_history_at_once() {
    let site = Site::new();
    let mut hub = site.hub("");
    let wall = hub.client("wall", Role::Observer);
    let reader = wall.subscribe_with("/*/faults", SubscribeOptions::new().durable("log")).unwrap();
    site.write("flowhub.toml", "[[access]]\nwho = 'wall'\nnames = '/b/**'\ndeny = 'subscribe'");
    hub.process.signal(Signal::HUP);
    eventually("the new rule", || wall.subscribe("/b/faults").err());
    store(&hub, "/b/faults", "secret\n");
    store(&hub, "/a/faults", "open\n");
    assert_eq!(reader.recv_timeout(PATIENCE).unwrap().payload, "open");
    let robot = hub.client("a", Role::Robot);
    let denied = robot.subscribe_with("/b/faults", SubscribeOptions::new().durable("spy"));
    assert_eq!(denied.err().unwrap().code(), Some(RefusalCode::Forbidden));
}

#[test]
fn an_operator_lists_deletes_and_backs_up() {
    let (site, hub) = (Site::new(), HubProcess::start(&[]));
    store(&hub, "/a/faults", &lines(0..10));
    store(&hub, "/b/faults", &lines(10..13));
    run(&hub, "sub /*/faults --durable log --count 4").success();
    run(&hub, "pub /site/map floor-1 --latched").success();
    let flows = listing(&hub, "flows");
    assert_eq!([&flows[0]["messages"], &flows[1]["messages"]], [10, 3]);
    assert!(run(&hub, "stored subscriptions").success().contains("operator/log  /*/faults  away"));
    let backup = site.path("backup").display().to_string();
    hub.run(&["backup", "--out", &backup]).success();

    assert_eq!(run(&hub, "stored delete /a/**").success(), "deleted: flows 1, messages 10\n");
    run(&hub, "stored delete /a/**").fails_with(&["nothing is stored"]);
    assert_eq!(listing(&hub, "subscriptions")[0]["missed"], 6);
    let rest = run(&hub, "sub /*/faults --durable log --count 1");
    assert!(rest.stderr.contains("missed 6 of /a/faults"), "{}", rest.stderr);
    assert_eq!((rest.status.code(), &rest.stdout[..]), (Some(1), &b"/b/faults 10\n"[..]));
    let mut reading = hub.subscribe(&["/*/faults", "--durable", "log"]);
    run(&hub, "stored unsubscribe log").success();
    assert!(reading.finish().stderr.contains("has deleted the subscription log"));
    run(&hub, "stored unsubscribe log").fails_with(&["no such subscription"]);

    let mut hub = hub;
    hub.process.signal(Signal::TERM);
    hub.process.finish();
    hub.run(&["restore", &backup, "--replace"]).success();
    hub.restart();
    assert_eq!(run(&hub, "sub /*/faults --durable log --count 1").success(), "/a/faults 4\n");
    assert_eq!(run(&hub, "sub /site/map --count 1").success(), "floor-1\n");
}

#[test]
fn a_reliable_latched_value_outlives_the_hub_until_it_is_removed() {
    let mut hub = HubProcess::start(&[]);
    let is_latched = |hub: &HubProcess, name: &str| {
        let found =
            connect(&hub.operator()).subscribe_with(name, SubscribeOptions::new().must_exist());
        found.ok().map(|subscriber| subscriber.recv_timeout(PATIENCE).unwrap().payload)
    };
    let robot = hub.client("amr", Role::Robot);
    let open = robot.publisher("mode", Qos::reliable().latched()).unwrap();
    open.publish("docked").and_then(|()| open.flush(PATIENCE)).unwrap();
    run(&hub, "pub /site/map floor-1 --latched").success();
    run(&hub, "pub /site/wind calm --latched --best-effort --ttl 1h").success();
    run(&hub, "unlatch /amr/mode").fails_with(&["still being published"]);
    hub.process.signal(Signal::TERM);
    hub.process.finish();
    robot.abort();
    hub.restart();
    let values = ["/amr/mode", "/site/map", "/site/wind"].map(|name| is_latched(&hub, name));
    assert_eq!(values, [Some("docked".into()), Some("floor-1".into()), None]);

    assert_eq!(run(&hub, "unlatch /site/*").success(), "removed the latched value of /site/map\n");
    hub.process.signal(Signal::KILL);
    hub.process.finish();
    run(&hub, "revoke amr").success();
    hub.restart();
    assert_eq!(["/amr/mode", "/site/map"].map(|name| is_latched(&hub, name)), [None, None]);
}

/// Another writer's lock holds the store's thread as a disk that has hung would.
#[test]
fn a_disk_that_hangs_confirms_nothing_and_holds_up_no_command() {
    let hub = HubProcess::start(&["--shards", "1"]);
    let (robot, desk) = (hub.client("amr", Role::Robot), connect(&hub.operator()));
    let faults = robot.publisher("faults", Qos::stored()).unwrap();
    let lock = rusqlite::Connection::open(hub.directory.path().join("stored.db")).unwrap();
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    faults.publish("hot").unwrap();

    let wheels = robot.commands("cmd_vel").unwrap();
    let commander = desk.publisher("/amr/cmd_vel", Qos::command()).unwrap();
    eventually("a command", || {
        commander.publish("go").unwrap();
        matches!(wheels.recv(), Drive::Command(_)).then_some(())
    });
    assert!(matches!(faults.flush(Duration::from_millis(300)), Err(Error::Timeout)));
    drop(lock);
    faults.flush(PATIENCE).unwrap();
    assert_eq!(listing(&hub, "flows")[0]["messages"], 1);
}

#[test]
#[ignore = "needs root, for a small file system"]
fn as_root_a_full_disk_keeps_its_reserve_and_loses_nothing() {
    if !enter_namespace("mount -t tmpfs -o size=40m tmpfs /tmp") {
        return;
    }
    let site = Site::new();
    let hub = site.hub("[store]\nreserve_bytes = '8MB'");
    site.write("ballast", vec![1; 28 << 20]);
    let client = connect(&hub.operator());
    let publisher = client.publisher("/amr/maps", Qos::stored()).unwrap();
    let mut published = 0;
    while hub.stats()["store"]["problem"].is_null() {
        published += (0..10).filter(|_| publisher.try_publish([7; 100_000]).is_ok()).count();
    }
    assert!(matches!(publisher.flush(Duration::from_millis(300)), Err(Error::Timeout)));
    shell("test $(df --output=avail -B1 /tmp | tail -1) -gt 7000000");
    hub.client("late", Role::Robot);

    std::fs::remove_file(site.path("ballast")).unwrap();
    publisher.flush(PATIENCE).unwrap();
    assert_eq!(listing(&hub, "flows")[0]["messages"], published);
}
