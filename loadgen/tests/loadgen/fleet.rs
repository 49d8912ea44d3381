//! A load over several hubs.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use flowhub::registry::{self, StateDir};
use flowhub::server::{Config, Hub};
use flowhub::{Client, Credential, Role};
use flowhub_loadgen::target::peer::start_backbone;
use serde_json::{Value, json};

use super::{PATIENT, Sandbox, number};

const PATIENCE: Duration = Duration::from_secs(30);
const OWN_HUBS: &str = "PATH=/usr/local/bin:/usr/bin exec \"$0\" run s.toml --hub-count";

fn ask(hub: &StateDir, operation: &str) -> Option<Value> {
    let client = Client::start(&Credential::local(hub.path()).ok()?).ok()?;
    client.wait_connected(PATIENCE).ok()?;
    client.call(operation, json!({}), PATIENCE).ok()
}

#[track_caller]
fn assert_whole(run: &Value, hubs: &str) {
    assert_eq!(
        [number(run, "/delivered"), number(run, "/lost")],
        [2.0 * number(run, "/sent"), 0.0]
    );
    assert!(number(run, "/sent") > 0.0 && run.to_string().contains(hubs));
}

#[test]
#[ignore = "needs nats-server"]
fn a_load_spread_over_three_hubs_is_delivered_whole() {
    let sandbox = Sandbox::with(PATIENT);
    let output = sandbox.shell(&format!("{OWN_HUBS} 3 --json")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_whole(&serde_json::from_slice(&output.stdout).unwrap(), "3 hubs");
}

#[test]
#[ignore = "needs nats-server"]
fn robots_have_the_robot_role_on_each_of_the_generators_own_hubs() {
    let sandbox = Sandbox::with(PATIENT);
    let mut run = sandbox.shell(&format!("{OWN_HUBS} 2 --duration 30s"));
    let mut run = run.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("6 clients")), "the hubs did not start");
    let hub = |node: &str| {
        let mut entries = std::fs::read_dir(sandbox.path()).unwrap().flatten();
        entries.find_map(|entry| StateDir::open_existing(entry.path().join(node)).ok())
    };
    let roles = |node| {
        let clients = ask(&hub(node)?, "/hub/clients")?;
        let rows = clients["rows"].as_array()?.iter();
        let robots = rows.filter(|row| row["name"].as_str().unwrap().contains("amr"));
        Some(Vec::from_iter(robots.map(|row| row["role"].clone()))).filter(|it| it.len() == 2)
    };
    let (started, mut found) = (Instant::now(), [None, None]);
    while found.contains(&None) && started.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(100));
        found = ["1", "2"].map(roles);
    }
    // That ends the run early, and lets the generator stop its servers.
    hub("1").map(|hub| hub.revoke("load-*"));
    let log: Vec<_> = log.collect();
    run.wait().unwrap();
    assert_eq!(json!(found), json!([["robot", "robot"], ["robot", "robot"]]), "{log:?}");
}

#[test]
fn spread_needs_several_hubs() {
    Sandbox::with(PATIENT).fails("run s.toml --spread", 1, "--hub ADDR,ADDR");
}

#[test]
#[ignore = "needs nats-server"]
fn spread_deals_the_clients_out_to_running_hubs_and_nothing_is_lost() {
    let sandbox = Sandbox::with(PATIENT);
    let path = |name: &str| sandbox.path().join(name);
    let (_nats, url) = start_backbone(sandbox.path(), &[rustix::thread::sched_getcpu()]).unwrap();
    let origin = StateDir::open(path("origin")).unwrap();
    let unused = vec!["127.0.0.1".into()];
    origin.enroll_to_file("load-*", Role::Operator, unused, &path("load.toml")).unwrap();
    registry::back_up(origin.path(), &path("backup")).unwrap();
    let hubs = [(1, vec![url.clone()]), (2, vec![url]), (3, Vec::new())].map(|(node, urls)| {
        let state = registry::restore(&path("backup"), &path(&node.to_string())).unwrap();
        let mut config = Config::new(([127, 0, 0, 1], 0).into());
        (config.nats.urls, config.node_id, config.hub.shards) = (urls, node, 1);
        (Hub::start(&state, &config).unwrap(), state)
    });
    let [first, second, loner] = hubs.each_ref().map(|(hub, _)| hub.address());
    let spread = |hubs: String| format!("run s.toml --credential load.toml --spread --hub {hubs}");

    let run = sandbox.json(&spread(format!("{first},{second}")));
    assert_whole(&run, "2 hubs");
    // Each hub gives all the messages to its console, and its own robots' half to the other hub.
    for (_, state) in &hubs[..2] {
        let stats = ask(state, "/hub/stats").unwrap();
        assert!(number(&stats, "/received") >= number(&run, "/sent"), "{stats}");
        assert!(number(&stats, "/sent") >= 1.5 * number(&run, "/sent"), "{stats}");
    }

    sandbox.fails(&spread(first.to_string()), 1, "needs several hubs");
    sandbox.fails(&spread(format!("{first},{first}")), 1, "both node 1");
    sandbox.fails(&spread(format!("{first},{loner}")), 1, &format!("{loner} is in no federation"));
}
