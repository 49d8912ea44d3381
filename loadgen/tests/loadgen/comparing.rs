//! `compare`, against the real peers.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use clap::ValueEnum;
use flowhub_loadgen::compare::Server;
use serde_json::Value;

use crate::{PATIENT, Sandbox, number};

/// Wildcards of both kinds, flows back to the robots, and a message larger than a read.
const MIXED: &str = r#"
duration = "300ms"
warm_up = "100ms"
goal = { p99 = "60s" }

[[robot]]
name = "amr"
count = 3
flow = [
    { name = "arm", rate = 50, size = 16, qos = "reliable" },
    { name = "arm/joint_1", rate = 50, size = 200, qos = "reliable" },
    { name = "map", rate = 10, size = 40000, qos = "reliable" },
]

[[console]]
name = "desk"
subscribe = [{ flows = "arm/**" }, { flows = "map", robots = 2 }]
send = [{ name = "goal", rate = 20, size = 48, qos = "reliable" }]
"#;

/// The names of all that this build can run on flows that are not stored.
pub fn peers() -> String {
    let is_built_in = |it: &&Server| cfg!(feature = "zenoh") || !it.name().starts_with("zenoh");
    let peers = Server::value_variants().iter().filter(|it| it.is_peer()).filter(is_built_in);
    let peers = peers.filter(|it| **it != Server::Jetstream);
    Vec::from_iter(peers.map(|&it| installed(it))).join(",")
}

/// Its name. `compare` would pass over one that is missing.
fn installed(server: Server) -> String {
    server.find().unwrap_or_else(|error| panic!("{}: {error}", server.name()));
    server.name().to_string()
}

#[track_caller]
fn assert_lossless(report: &Value, peers: &str) {
    for peer in peers.split(',') {
        let run = &report["workloads"][0]["servers"][peer]["runs"][0];
        assert!(number(run, "/expected") > 0.0 && number(run, "/hub/resident_bytes") > 1e6);
        assert_eq!(run["delivered"], run["expected"], "{peer}");
    }
}

#[test]
#[ignore = "needs nats-server, mosquitto, redis-server and openssl"]
fn every_peer_delivers_exactly_what_is_due() {
    let peers = peers();
    let sandbox = Sandbox::with(MIXED);
    let report = sandbox.json(&format!("compare s.toml --repeats 1 --threads 2 --against {peers}"));
    assert_lossless(&report, &peers);
    assert_eq!(std::fs::read_dir(sandbox.path()).unwrap().count(), 1, "files were left behind");
}

#[test]
#[ignore = "needs nats-server"]
fn stored_flows_are_lossless_through_jetstream() {
    let sandbox = Sandbox::with(PATIENT.replace(r#"ttl = "60s""#, r#"qos = "stored""#));
    let report = sandbox.json("compare s.toml --repeats 1 --against jetstream");
    assert_lossless(&report, "flowhub,jetstream");
}

#[test]
#[ignore = "needs nats-server, mosquitto, redis-server and openssl"]
fn a_stream_is_lossless_through_every_peer() {
    let peers = peers();
    let flags = "--repeats 1 --duration 300ms --warm-up 1ms --payload 1000";
    let report = Sandbox::new().json(&format!("compare stream {flags} --against {peers}"));
    assert_lossless(&report, &peers);
    assert_eq!(report["workloads"][0]["headline"], "delivered_per_second");
}

#[test]
fn both_floors_carry_messages_of_many_datagrams() {
    let floors = "floor,sealed-floor";
    for workload in ["s.toml --payload 20000 --rate 10", "stream --payload 300kB --duration 300ms"]
    {
        let flags = format!("--repeats 1 --warm-up 1ms --against {floors}");
        let report = Sandbox::with(PATIENT).json(&format!("compare {workload} {flags}"));
        assert_lossless(&report, floors);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn repeats_take_turns_and_give_medians_leads_and_files() {
    let peer = installed(Server::Nats);
    let sandbox = Sandbox::with(PATIENT);
    let output = sandbox.run(&format!(
        "compare s.toml --repeats 2 --against floor,{peer} --out o --min-lead 1e6 \
         --capacity --trial 100ms --duration 200ms --max-robots 4"
    ));
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(3) && said.contains("the lead in capacity is ~ 1.00×"),
        "{said}"
    );
    let order = said.lines().filter_map(|line| line.split_once(" on ")?.1.split(':').next());
    assert_eq!(
        Vec::from_iter(order.take(6)),
        ["flowhub", "floor", "nats", "floor", "nats", "flowhub"]
    );

    let report: Value = serde_json::from_str(&sandbox.read("o/report.json")).unwrap();
    // Memory is the one figure that a stalled machine cannot leave unmeasured.
    let median = |server: &str| {
        let entry = &report["workloads"][0]["servers"][server];
        let [first, second] = [0, 1].map(|run| number(&entry["runs"][run], "/hub/resident_bytes"));
        assert_eq!(number(entry, "/resident_bytes/max"), first.max(second));
        first.midpoint(second)
    };
    let ratios = report["workloads"][0]["against_best_peer"].as_array().unwrap();
    let lead = number(ratios.iter().find(|it| it["measure"] == "resident_bytes").unwrap(), "/lead");
    assert!((lead * median("flowhub") / median("nats") - 1.0).abs() < 1e-9);
    assert_eq!(report["capacity"]["servers"]["nats"]["robots"], 4);
    assert!(sandbox.read("o/report.html").contains("nats (loss 0%)"));
    assert!(sandbox.read("o/leads.svg").contains("capacity: Robots"));
    assert!(sandbox.path().join("o").read_dir().unwrap().count() > 5);
}

#[test]
fn a_missing_peer_is_skipped_with_the_command_that_installs_it() {
    let line = "FLOWHUB_PEER_PATH=$PWD \"$0\" compare s.toml --repeats 1 --against nats,mosquitto";
    let sandbox = Sandbox::with(PATIENT);
    let output = sandbox.shell(line).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{output:?}");
    assert!(
        printed.contains("apt install nats-server") && printed.contains("apt install mosquitto")
    );
    let judged = sandbox.shell(&format!("{line} --min-lead 0")).output().unwrap();
    assert_eq!(judged.status.code(), Some(3));
}

#[test]
fn a_peer_that_fails_costs_the_others_nothing_but_fails_the_command() {
    let sandbox = Sandbox::with(PATIENT);
    let program = sandbox.path().join("nats-server");
    std::os::unix::fs::symlink("/bin/false", &program).unwrap();
    let line = "FLOWHUB_PEER_PATH=$PWD \"$0\" compare s.toml --repeats 1 --against nats --json";
    let output = sandbox.shell(line).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &report["failed"][0]["server"]), (Some(1), &"nats".into()));
    assert_lossless(&report, "flowhub");
}

#[test]
#[ignore = "needs mosquitto"]
fn a_peer_ends_with_a_generator_that_is_killed() {
    let peer = installed(Server::Mosquitto);
    let sandbox = Sandbox::with(PATIENT);
    let mut command = sandbox.shell(&format!("exec \"$0\" compare s.toml --against {peer}"));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(child.stderr.take().unwrap());
    assert!(said.by_ref().lines().any(|line| line.unwrap().contains("on mosquitto")));
    child.kill().unwrap();
    child.wait().unwrap();
    // The peer shares the pipe, which ends only when the peer has.
    let (done, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(said.lines().count()));
    ended.recv_timeout(std::time::Duration::from_secs(30)).unwrap();
}

#[test]
fn what_cannot_be_compared_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.fails("compare --repeats 0", 1, "without --capacity");
    sandbox.fails("compare --max-p99 1ms", 1, "add --capacity");
    sandbox.fails("compare stream --capacity", 1, "give it a rate");
    sandbox.fails("compare --against kafka", 2, "mosquitto-nodelay");
}

#[test]
#[ignore = "needs nats-server"]
fn a_peer_is_skipped_for_a_workload_that_it_cannot_carry() {
    let sandbox = Sandbox::with(PATIENT.replace("\"pose\" }", "\"pose\", rate = 5 }"));
    let peer = installed(Server::Nats);
    sandbox.fails(&format!("compare s.toml --repeats 1 --against {peer}"), 0, "cannot thin");
}
