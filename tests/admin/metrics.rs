//! `/metrics`, the alert rules, and the page that explains them.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use flowhub::{DropReason, Qos, Role};
use flowhub_test_support::process::{PATIENCE, Process, Signal, connect, eventually};

use crate::{Watched, many_flows};

const DOCS: &str = include_str!("../../docs/monitoring.md");
const RULES: &str = include_str!("../../tuning/prometheus-alerts.yml");

/// Each series with its labels, less the `flowhub_` that they start with.
fn scrape(watched: &Watched) -> BTreeMap<String, f64> {
    let text = watched.get("/metrics").body;
    let series = text.lines().filter_map(|line| line.strip_prefix("flowhub_")?.rsplit_once(' '));
    series.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}

#[test]
fn counts_add_up_and_each_sent_message_is_timed_once() {
    let watched = Watched::start(&[]);
    let series_at_first: Vec<_> = scrape(&watched).into_keys().collect();
    let robot = watched.hub.client("amr-1", Role::Robot);
    // Connections go to the shards in turn, so one of these is across a ring.
    let observers = ["a", "b"].map(|name| watched.hub.client(name, Role::Observer));
    let subscribers = observers.each_ref().map(|client| client.subscribe("/amr-1/*").unwrap());
    let lasting = Qos::telemetry().ttl(PATIENCE);
    for (name, qos) in [("reliable", Qos::reliable()), ("telemetry", lasting)] {
        let publisher = robot.publisher(name, qos).unwrap();
        for bytes in [0, 10, 1000, 20_000, 10] {
            publisher.publish(vec![7; bytes]).unwrap();
            subscribers.iter().for_each(|it| drop(it.recv_timeout(PATIENCE).unwrap()));
        }
    }
    let _flows = many_flows(&robot, 50);

    let metrics = scrape(&watched);
    let counts =
        ["received", "copied", "sent"].map(|kind| metrics[&format!("messages_{kind}_total")]);
    assert_eq!(counts, [10.0, 10.0, 20.0]);
    assert_eq!(metrics["time_in_hub_seconds_count"], 20.0);
    assert_eq!(metrics["time_in_hub_seconds_bucket{le=\"10.0\"}"], 20.0);
    assert_eq!(metrics["messages_dropped_total{reason=\"no_subscriber\"}"], 1.0, "its presence");
    assert!(metrics["received_bytes_total"] > 42e3 && metrics["sent_bytes_total"] > 84e3);
    assert!(metrics["shard_busy_seconds_total{shard=\"1\"}"] > 0.0);
    assert_eq!(metrics.into_keys().collect::<Vec<_>>(), series_at_first);
}

#[test]
fn time_in_a_subscribers_queue_is_time_in_the_hub() {
    let watched = Watched::start(&[]);
    let mut subscriber = watched.hub.subscribe(&["/site/map", "--count", "500"]);
    subscriber.signal(Signal::STOP);
    let publisher =
        connect(&watched.hub.operator()).publisher("/site/map", Qos::reliable()).unwrap();
    (0..500).for_each(|_| publisher.publish([b'x'; 1000]).unwrap());
    publisher.flush(PATIENCE).unwrap();
    let queued = scrape(&watched)["messages_queued"];
    assert!(queued > 100.0, "{queued}");
    std::thread::sleep(Duration::from_millis(250));
    subscriber.signal(Signal::CONT);
    subscriber.finish().success();
    let metrics = scrape(&watched);
    assert_eq!(metrics["time_in_hub_seconds_count"], 500.0);
    assert!(metrics["time_in_hub_seconds_bucket{le=\"0.2\"}"] <= 500.0 - queued);
}

#[test]
fn robots_have_capped_series_that_outlast_their_connections() {
    let mut watched = Watched::start(&["--robot-metrics", "2"]);
    let robot = watched.hub.client("amr-1", Role::Robot);
    watched.hub.state().enroll("amr-2", Role::Robot).unwrap();
    let mut guest = watched.hub.state().enroll("a-*", Role::Robot).unwrap();
    guest.name = "a-guest".into();
    let _guest = connect(&guest);
    let commands = robot.subscribe("cmd_vel").unwrap();
    let console = connect(&watched.hub.operator());
    let publisher = console.publisher("/amr-1/cmd_vel", Qos::command()).unwrap();
    eventually("a command", || {
        publisher.publish("go").unwrap();
        commands.try_recv().unwrap()
    });

    // A command that waits in the hub's socket is too old once the hub reads it.
    let expired = "robot_expired_commands_total{robot=\"amr-1\"}";
    let metrics = eventually("an expired command", || {
        watched.hub.process.signal(Signal::STOP);
        publisher.publish("late").unwrap();
        std::thread::sleep(Duration::from_millis(300));
        watched.hub.process.signal(Signal::CONT);
        Some(scrape(&watched)).filter(|metrics| metrics[expired] > 0.0)
    });
    eventually("the hub's and the robot's counts to add up", || {
        let metrics = scrape(&watched);
        let at = |prefix| metrics[&format!("{prefix}messages_dropped_total{{reason=\"expired\"}}")];
        let at_console = console.ledger().drops.get(flowhub::DropReason::Expired) as f64;
        (metrics[expired] == at("") + at("client_") - at_console).then_some(())
    });
    assert_eq!(metrics["robot_state{robot=\"amr-2\",state=\"absent\"}"], 1.0);
    assert_eq!((metrics["robots_omitted"], metrics["robots{state=\"absent\"}"]), (1.0, 1.0));
    assert!(metrics["robot_round_trip_seconds{robot=\"amr-1\"}"] > 0.0);
    assert!(!metrics.keys().any(|series| series.contains("a-guest")));

    robot.close().unwrap();
    let later = eventually("its absence", || {
        Some(scrape(&watched))
            .filter(|it| it.contains_key("robot_state{robot=\"amr-1\",state=\"absent\"}"))
    });
    let heard = "robot_datagrams_total{robot=\"amr-1\",direction=\"up\"}";
    assert!(
        later[expired] >= metrics[expired] && later[heard] >= metrics[heard] && later[heard] > 0.0
    );
}

fn every_kind_of_metric() -> String {
    let watched = Watched::start(&["--robot-metrics", "10", "--r2r", "127.0.0.1:0"]);
    let _robot = watched.hub.client("amr-1", Role::Robot);
    watched.get("/metrics").body
}

#[test]
fn the_docs_and_the_alert_rules_keep_to_the_metrics() {
    let text = every_kind_of_metric();
    let families = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    for family in families {
        let name = family.trim_start_matches("flowhub_");
        assert!(DOCS.contains(&format!("`{name}`")), "docs/monitoring.md leaves out {family}");
    }
    for word in RULES.split(|letter: char| !letter.is_alphanumeric() && letter != '_') {
        let is_served = || text.lines().any(|line| line.split([' ', '{']).next() == Some(word));
        // The tests of a fleet look for these.
        let is_of_fleet =
            word.starts_with("flowhub_backbone_") || word.starts_with("flowhub_peer_");
        assert!(!word.starts_with("flowhub_") || is_of_fleet || is_served(), "a rule uses {word}");
    }
    let kernel = ["kernel_drops", "receive_failures", "send_failures"];
    for reason in DropReason::ALL.iter().map(|reason| reason.name()).chain(kernel) {
        assert!(text.contains(&format!("reason=\"{reason}\"")), "no series for {reason}");
        assert!(
            DOCS.contains(&format!("| `{reason}` |")),
            "docs/monitoring.md leaves out {reason}"
        );
    }
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_the_alert_rules() {
    let promtool = |args: &[&str]| {
        let mut command = Command::new("promtool");
        command.args(args).current_dir(env!("CARGO_MANIFEST_DIR"));
        Process::start(command)
    };
    let mut check = promtool(&["check", "metrics"]);
    check.write(every_kind_of_metric());
    check.finish().success();
    promtool(&["test", "rules", "tests/admin/alerts.yml"]).finish().success();
}
