//! The real binary against the real hub.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use flowhub::registry::StateDir;
use flowhub::server::{Config, Hub};
use flowhub::{Client, Qos, Role};

use super::{PATIENT, Sandbox, number};

const BRIEFLY: &str = "--duration 300ms --warm-up 100ms";

#[test]
fn every_message_is_counted_on_the_hub_and_on_the_floor() {
    let sandbox = Sandbox::with(PATIENT);
    for options in ["", "--threads 3 --shards 2 --io portable"] {
        let json = sandbox.json(&format!("run s.toml --floor {options}"));
        for run in [&json, &json["floor"]] {
            let counts = ["/sent", "/expected", "/delivered", "/lost"].map(|it| number(run, it));
            assert_eq!(counts, [120.0, 240.0, 240.0, 0.0], "{run}");
            assert_eq!(run["valid"], true);
            assert!(number(run, "/latency_us/p50") <= number(run, "/latency_us/p99"));
            assert!(number(run, "/hub/resident_bytes") > 1e6);
            assert_eq!(
                (number(run, "/series/1/second"), number(run, "/series/1/sent")),
                (0.0, 120.0)
            );
        }
        assert_eq!(number(&json, "/format_version"), 1.0);
        assert_eq!(number(&json, "/configuration/scenario/robot/0/count"), 4.0);
        assert!(json["ratio_to_floor"].is_object() && number(&json, "/host/cpus") >= 1.0);
    }
    assert_eq!(
        std::fs::read_dir(sandbox.path()).unwrap().count(),
        1,
        "a hub left its state behind"
    );
}

#[test]
fn the_standard_profiles_run() {
    let sandbox = Sandbox::new();
    for (profile, expected) in [
        ("fleet --robots 10 --rate 50 --payload 2KiB", 150.0),
        ("fanout --robots 2", 1200.0),
        ("command", 300.0),
    ] {
        let json = sandbox.json(&format!("run {profile} {BRIEFLY}"));
        assert_eq!(number(&json, "/expected"), expected, "{profile}");
        assert_eq!(number(&json, "/delivered") + number(&json, "/lost"), expected);
        assert!(number(&json, "/delivered") > 0.0, "{json}");
    }
    let json = sandbox.json(&format!("run quadruped --robots 3 {BRIEFLY}"));
    let lengths = ["classes", "flows"].map(|list| json[list].as_array().unwrap().len());
    assert_eq!(lengths, [3, 12]);
}

#[test]
fn a_saturating_stream_loses_nothing() {
    let json = Sandbox::new().json("run stream --duration 1s --warm-up 0s --floor");
    assert!(number(&json, "/sent") > 0.0 && number(&json, "/floor/delivered") > 0.0);
    assert_eq!(number(&json, "/delivered"), number(&json, "/sent"));
    assert!(number(&json, "/hub_cpu_ns_per_delivery") > 0.0);
}

#[test]
fn a_bad_link_delays_everything_and_loses_only_best_effort_messages() {
    let link = "count = 4\nlink = { loss_percent = 20, delay = \"30ms\" }";
    let reliable = "ttl = \"60s\" }, { name = \"log\", rate = 20, size = 64, qos = \"reliable\" }";
    let scenario = PATIENT.replace("count = 4", link).replace("ttl = \"60s\" }", reliable);
    let json = Sandbox::with(scenario.replace("flows = \"pose\"", "flows = \"*\""))
        .json("run s.toml --duration 1s");
    assert!(number(&json, "/latency_us/min") >= 30_000.0);
    assert!(
        number(&json, "/flows/0/lost") > 0.0 && number(&json, "/loss_by_reason/hub.lost") > 0.0
    );
    assert_eq!((number(&json, "/flows/1/delivered"), number(&json, "/flows/1/lost")), (160.0, 0.0));
}

#[test]
fn robots_that_ramp_and_churn_rejoin_and_are_expected_only_while_present() {
    let churn = "count = 4\nchurn = { every = \"2s\", away = \"100ms\" }";
    let scenario = format!("ramp = \"200ms\"\n{}", PATIENT.replace("count = 4", churn));
    let json = Sandbox::with(scenario).json("run s.toml --duration 4s");
    assert!((160.0..1400.0).contains(&number(&json, "/sent")), "{json}");
    assert!(number(&json, "/series/3/delivered") + number(&json, "/series/5/delivered") > 0.0);
    assert_eq!(number(&json, "/lost"), 0.0, "{json}");
}

#[test]
fn a_running_hub_is_loaded_without_touching_its_own_robots() {
    let sandbox = Sandbox::with(PATIENT);
    let state = StateDir::open(sandbox.path().join("state")).unwrap();
    let hub = Hub::start(&state, &Config::new(([127, 0, 0, 1], 0).into())).unwrap();
    for (name, role) in
        [("load-*", Role::Operator), ("solo", Role::Operator), ("bot-*", Role::Robot)]
    {
        let file = sandbox.path().join(name.trim_end_matches("-*"));
        state.enroll_to_file(name, role, state.addresses().unwrap(), &file).unwrap();
    }
    let real = Client::connect(&state.enroll("amr-1", Role::Robot).unwrap()).unwrap();
    let pose = real.publisher("pose", Qos::reliable().latched()).unwrap();
    pose.publish("the pose of a real robot").unwrap();
    let operator = Client::connect(&state.enroll("desk", Role::Operator).unwrap()).unwrap();
    let watcher = operator.subscribe("/*/pose").unwrap();

    let run = format!("run s.toml --hub {} --credential", hub.address());
    for credential in ["load", "solo"] {
        let json = sandbox.json(&format!("{run} {credential}"));
        assert_eq!((number(&json, "/delivered"), number(&json, "/lost")), (240.0, 0.0));
        assert!(number(&json, "/hub/cpu_cores") > 0.0);
    }
    assert!(watcher.try_recv().unwrap().is_none_or(|it| it.flow.name.starts_with("/amr-1/")));
    assert!(watcher.try_recv().unwrap().is_none(), "the load reached a real subscriber");
    let everything = operator.subscribe("/**").unwrap();
    sandbox.fails(&format!("{run} load"), 1, "the load would reach desk through a wildcard");
    drop(everything);
    let json = sandbox.json(&format!("{run} load --reach-subscribers"));
    assert!(json["notes"].to_string().contains("from outside this run were ignored"));
    assert!(watcher.try_recv().unwrap().is_some());
    sandbox.fails(&format!("{run} bot"), 1, "--role operator");
    sandbox.fails(&format!("{run} load --floor"), 1, "leave out --hub");
    assert!(sandbox.json("run s.toml --credential load")["configuration"]["own_hub"].is_object());
    pose.publish("it still holds its name").unwrap();
}

#[test]
#[ignore = "waits 15 s for the clients"]
fn clients_that_cannot_join_give_the_hubs_reason() {
    let sandbox = Sandbox::with(PATIENT);
    let state = StateDir::open(sandbox.path().join("state")).unwrap();
    let mut config = Config::new(([127, 0, 0, 1], 0).into());
    config.hub.limits.connections = 3;
    let hub = Hub::start(&state, &config).unwrap();
    let (hubs, file) = (state.addresses().unwrap(), sandbox.path().join("load"));
    state.enroll_to_file("load-*", Role::Operator, hubs, &file).unwrap();
    let run = format!("run s.toml --hub {} --credential load", hub.address());
    sandbox.fails(&run, 1, "cannot join: the hub allows at most 3 connections");
}

#[test]
fn a_rare_flow_is_judged_by_itself_and_by_its_own_goal() {
    let camera = "[[robot]]\nname = 'camera'\nlink = { delay = '300ms' }\n\
                  flow = [{ name = 'pose', rate = 4, size = 64, ttl = '60s', goal = {} }]";
    let scenario = format!("{}{camera}", PATIENT.replace("rate = 100", "rate = 400"));
    Sandbox::with(&scenario).fails("run s.toml --max-p99 299ms", 3, "> 299 ms on camera/pose");
    let scenario = scenario.replace("goal = {}", "goal = { p99 = '60s' }");
    let json = Sandbox::with(scenario).run("run s.toml --max-p99 1ns --json").stdout;
    let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
    let missed = json["thresholds_missed"].to_string();
    assert!(missed.contains("on amr/pose") && !missed.contains("camera"), "{missed}");
}

#[test]
fn thresholds_set_the_exit_code() {
    let sandbox = Sandbox::with(PATIENT);
    sandbox.json("run s.toml --max-loss 0 --max-p99 60s");
    sandbox.fails("run s.toml --max-p99 1ns", 3, "missed: p99");
    sandbox.fails("run s.toml --min-throughput 1000000 --max-cpu 1ns", 3, "< 1,000,000");
}

#[test]
fn the_files_are_complete_and_a_scenarios_text_stays_text() {
    let hostile = "description = \"</p><script>alert('x')</script>\\u001b[2J\"\n";
    let sandbox = Sandbox::with(hostile.to_owned() + &PATIENT.replace("pose", "<img/src=x>"));
    let json = sandbox.json("run s.toml --out out");
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&sandbox.read("out/report.json")).unwrap(),
        json
    );

    let page = sandbox.read("out/report.html");
    assert_eq!(page.matches("<svg").count(), 4);
    assert!(page.contains("amr/&#60;img/src=x&#62; (loss 0%)"));
    assert!(["<script", "<img", "\x1b", "http:", "NaN"].iter().all(|text| !page.contains(text)));

    let histogram = sandbox.read("out/flowhub-all.hgrm");
    let last = histogram.lines().rfind(|line| !line.starts_with('#')).unwrap();
    let last = Vec::from_iter(last.split_whitespace().map(|field| field.parse::<f64>().unwrap()));
    assert!((last[0] * 1e3 - number(&json, "/latency_us/max")).abs() < 0.01);
    assert_eq!(last[1..], [1.0, 240.0]);
    assert_eq!(sandbox.read("out/flowhub-1-amr--img-src-x-.hgrm"), histogram);
    sandbox.fails("run s.toml --out s.toml/below", 1, "cannot write to --out");
}

#[test]
fn capacity_marks_a_lower_bound_and_an_extrapolation() {
    let sandbox = Sandbox::with(PATIENT);
    let search = "capacity s.toml --max-robots 8 --trial 200ms --duration 300ms";
    let json = sandbox.json(&format!("{search} --want 80 --out out"));
    assert_eq!((number(&json, "/robots"), &json["limit"]), (8.0, &"max_robots".into()));
    assert!(json["lower_bound"] == true && json["sizing"]["extrapolated"] == true);
    let confirmed = number(&json, "/trials/2/run/network/packets_in_per_second");
    assert!((number(&json, "/sizing/packets_in_per_second") - 10.0 * confirmed).abs() < 0.01);
    assert!(sandbox.read("out/report.html").contains("extrapolated from 8, not measured"));

    assert_eq!(sandbox.json(&format!("{search} --want 6"))["sizing"]["extrapolated"], false);
    let consoles = |json: serde_json::Value| json["sizing"]["consoles"][0].clone();
    let desk = consoles(json);
    assert_eq!(number(&desk, "/messages_per_second"), 8000.0);
    assert_eq!(desk["exceeds_link"], false);
    let desk = consoles(sandbox.json(&format!("{search} --want 4000000 --console-link 100gbit")));
    assert!(desk["exceeds_core"] == true && desk["exceeds_link"] == true, "{desk}");
    sandbox.fails(&format!("{search} --min-robots 9"), 3, "8 robots met the goal, under 9");
    sandbox.fails("capacity stream", 1, "give it a rate");
}

#[test]
fn the_open_file_limit_is_raised_or_named() {
    let sandbox = Sandbox::with(PATIENT);
    let run = |limit| {
        let line = format!("ulimit {limit} 64 && exec \"$0\" run s.toml --robots 80 --rate 10");
        sandbox.shell(&line).output().unwrap()
    };
    assert!(run("-Sn").status.success());
    assert!(String::from_utf8_lossy(&run("-n").stderr).contains("ulimit -Hn"));
}

#[test]
fn the_hub_ends_and_cleans_up_when_the_generator_is_killed() {
    let sandbox = Sandbox::with(PATIENT);
    let mut command = sandbox.shell("exec \"$0\" run s.toml --duration 10min");
    let mut generator = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(generator.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("on flowhub")));
    assert_eq!(std::fs::read_dir(sandbox.path()).unwrap().count(), 2);
    generator.kill().unwrap();
    generator.wait().unwrap();
    // The hub has the same stderr, so this ends when the hub does.
    let (ended, wait) = std::sync::mpsc::channel();
    std::thread::spawn(move || ended.send(lines.count()));
    wait.recv_timeout(Duration::from_secs(60)).unwrap();
    assert_eq!(std::fs::read_dir(sandbox.path()).unwrap().count(), 1);
}
