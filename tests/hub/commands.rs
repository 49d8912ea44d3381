//! The flags of `pub`, `sub`, `call`, `ping` and `stats`.

use std::time::{Duration, Instant};

use flowhub::{Qos, Reliability, Role};
use flowhub_test_support::process::{
    HubProcess, PATIENCE, Process, Signal, connect, eventually, flowhub,
};
use serde_json::{Value, json};

use crate::{next_text, on_each_hub};

#[test]
fn a_waiting_subscriber_hears_a_one_shot_publisher() {
    on_each_hub(|hub| {
        let mut named = hub.subscribe(&["/amr-7/mode", "--count", "2"]);
        let mut wild = hub.subscribe(&["/*/mode", "--count", "2"]);
        for message in ["walk", "-1"] {
            let outcome = hub.run(&["pub", "/amr-7/mode", message]);
            assert_eq!(outcome.success(), "");
            assert!(!outcome.stderr.contains("no one"), "{}", outcome.stderr);
        }
        assert_eq!(named.finish().success(), "walk\n-1\n");
        assert_eq!(wild.finish().success(), "/amr-7/mode walk\n/amr-7/mode -1\n");
    });
}

#[test]
fn call_shows_progress_and_cancels_on_ctrl_c() {
    let hub = HubProcess::start(&[]);
    let service = hub.client("amr-7", Role::Robot).serve("goto").unwrap();
    for is_interrupted in [false, true] {
        let mut call = hub.spawn(&["call", "/amr-7/goto", "--timeout", "10m"]);
        let request = service.recv_timeout(PATIENCE).unwrap();
        request.progress(json!({ "metres_left": 4 })).unwrap();
        call.wait_for_stderr(r#"progress: {"metres_left":4}"#);
        if is_interrupted {
            call.signal(Signal::INT);
            assert!(request.wait_ended(PATIENCE));
            assert_eq!(request.caller_state(), flowhub::CallerState::Cancelled);
            assert_eq!(call.finish().stdout, b"");
        } else {
            request.reply(json!("there")).unwrap();
            assert_eq!(call.finish().success(), "\"there\"\n");
        }
    }
}

#[test]
fn a_group_loses_nothing_when_a_member_is_killed() {
    let hub = HubProcess::start(&["--shards", "2"]);
    let [mut victim, survivor] = [(); 2].map(|()| hub.subscribe(&["/*/log", "--group", "logs"]));
    let client = connect(&hub.operator());
    let logs = ["/a/log", "/b/log"].map(|it| client.publisher(it, Qos::reliable()).unwrap());
    let publish = |numbers: std::ops::Range<u32>| {
        for number in numbers {
            logs.iter().for_each(|log| log.publish(format!("n{number}.")).unwrap());
        }
    };
    publish(0..1);
    [&victim, &survivor].into_iter().for_each(|member| member.wait_for_stdout("n0."));
    victim.signal(Signal::STOP);
    publish(1..100);
    victim.signal(Signal::KILL);
    eventually("both flows", || (survivor.stdout().matches("n99.").count() == 2).then_some(()));
    for flow in ["/a/log ", "/b/log "] {
        let printed = survivor.stdout();
        let lines = printed.lines().filter_map(|line| line.strip_prefix(flow));
        assert!(
            lines.filter(|it| *it != "n0.").eq((1..100).map(|it| format!("n{it}."))),
            "{printed}"
        );
    }
}

#[test]
fn pub_takes_lines_as_editors_save_them() {
    let hub = HubProcess::start(&[]);
    let mut subscriber = hub.subscribe(&["log", "--count", "4"]);
    let mut publisher = hub.spawn(&["pub", "log"]);
    publisher.write("\u{feff}one\r\n\n two \nthree");
    publisher.finish().success();
    assert_eq!(subscriber.finish().success(), "one\n\n two \nthree\n");
}

#[test]
fn pub_refuses_an_overlong_line_and_sends_no_part_of_it() {
    let hub = HubProcess::start(&[]);
    let mut publisher = hub.spawn(&["pub", "log"]);
    publisher.write(format!("\u{feff}{}\n", "x".repeat((16 << 20) + 1)));
    let outcome = publisher.finish();
    assert_eq!(outcome.status.code(), Some(1));
    assert!(outcome.stderr.contains("line 1 is over the limit of 16 MiB"), "{}", outcome.stderr);
    assert_eq!(hub.stats()["received"], 0);
}

#[test]
fn sub_prints_json_or_raw_bytes() {
    let hub = HubProcess::start(&[]);
    let mut as_json = hub.subscribe(&["/amr-7/*", "--count", "2", "--json"]);
    let mut raw = hub.subscribe(&["/amr-7/*", "--count", "2", "--raw"]);
    let publisher = hub.client("amr-7", Role::Robot).publisher("data", Qos::reliable()).unwrap();
    publisher.publish("é\n\"").unwrap();
    publisher.publish([0xff, 0]).unwrap();
    assert_eq!(raw.finish().stdout, b"\xc3\xa9\n\"\xff\0");
    let output = as_json.finish().success();
    let records: Vec<Value> = output.lines().map(|line| line.parse().unwrap()).collect();
    let fields = |record: &Value| {
        assert!(record["age_ms"].as_f64().unwrap() > 0.0);
        let published = humantime::parse_rfc3339(record["time"].as_str().unwrap()).unwrap();
        assert!(published.elapsed().unwrap() < PATIENCE);
        json!([record["flow"], record["sequence"], record["payload"], record["payload_base64"]])
    };
    assert_eq!(fields(&records[0]), json!(["/amr-7/data", 1, "é\n\"", null]));
    assert_eq!(fields(&records[1]), json!(["/amr-7/data", 2, null, "/wA="]));
}

#[test]
fn pub_flags_set_the_grant() {
    let hub = HubProcess::start(&[]);
    let subscriber = connect(&hub.operator()).subscribe("*").unwrap();
    let grant = |args: &[&str]| {
        hub.run(&[&["pub"], args].concat()).success();
        let qos = subscriber.recv_timeout(PATIENCE).unwrap().flow.qos;
        (qos.reliability, qos.ttl.map(|ttl| ttl.as_secs()), qos.latched)
    };
    use Reliability::{BestEffort, Reliable};
    assert_eq!(grant(&["a", "x"]), (Reliable, None, false));
    assert_eq!(grant(&["b", "x", "--ttl", "1m"]), (Reliable, Some(60), false));
    assert_eq!(grant(&["c", "x", "--best-effort", "--ttl", "30s"]), (BestEffort, Some(30), false));
    assert_eq!(grant(&["d", "x", "--latched"]), (Reliable, None, true));
    let outcome = hub.run(&["pub", "/amr-7/cmd_vel", "x"]);
    assert!(outcome.stderr.contains("carries commands"), "{}", outcome.stderr);
}

#[test]
fn with_no_subscriber_pub_says_so_and_only_a_latched_message_is_kept() {
    let hub = HubProcess::start(&[]);
    for args in [&["pub", "lost", "a"][..], &["pub", "kept", "b", "--latched"]] {
        let outcome = hub.run(args);
        outcome.success();
        assert!(
            outcome.stderr.contains("no one is subscribed to /operator/"),
            "{}",
            outcome.stderr
        );
    }
    hub.subscribe(&["**"]).wait_for_stderr("subscribed to /operator/**");
    assert_eq!(hub.run(&["sub", "*", "--count", "1"]).success(), "/operator/kept b\n");

    let mut several = hub.spawn(&["pub", "/a/several", "--keep-last", "2"]);
    several.write("1\n2\n3\n");
    several.finish().success();
    assert_eq!(hub.run(&["sub", "/a/several", "--count", "2"]).success(), "2\n3\n");
}

#[test]
fn pub_paces_and_repeats_and_sub_thins() {
    let hub = HubProcess::start(&[]);
    let started = Instant::now();
    let mut paced = hub.spawn(&["pub", "paced", "--rate", "20"]);
    paced.write("x\n".repeat(11));
    paced.finish().success();
    assert!(started.elapsed() >= Duration::from_millis(500));

    let mut repeater = hub.spawn(&["pub", "tick", "t", "--repeat", "--rate", "200"]);
    let started = Instant::now();
    assert_eq!(hub.run(&["sub", "tick", "--rate", "5", "--count", "4"]).success(), "t\n".repeat(4));
    assert!(started.elapsed() >= Duration::from_millis(450));
    assert!(hub.stats()["drops"]["downsampled"].as_u64().unwrap() > 0);

    let watcher = hub.subscribe(&["tick"]);
    watcher.wait_for_stdout("t\n");
    repeater.signal(Signal::INT);
    assert_eq!(repeater.finish().status.code(), Some(130));
    watcher.wait_for_stderr("closed: PUBLISHER_STOPPED");
}

#[test]
fn a_held_name_needs_take() {
    let hub = HubProcess::start(&[]);
    let subscriber = connect(&hub.operator()).subscribe("/amr-7/mode").unwrap();
    let holder = hub.client("amr-7", Role::Robot).publisher("mode", Qos::reliable()).unwrap();
    hub.run(&["pub", "/amr-7/mode", "a"]).fails_with(&["published by amr-7", "--take"]);
    hub.run(&["pub", "/amr-7/mode", "b", "--take"]).success();
    assert_eq!(next_text(&subscriber), "b");
    let error = eventually("the holder's error", || holder.status().error);
    assert!(error.to_string().contains("taken over by operator"), "{error}");
}

#[test]
fn call_prints_the_result_or_the_failure() {
    let hub = HubProcess::start(&[]);
    let service = hub.client("amr-7", Role::Robot).serve("mode/set").unwrap();
    let next = || service.recv_timeout(PATIENCE).unwrap();
    let mut call =
        hub.spawn(&["call", "/amr-7/mode/set", r#"{"mode": "stand"}"#, "--timeout", "30s"]);
    let request = next();
    assert_eq!(request.params, json!({ "mode": "stand" }));
    request.reply(json!({ "ok": true })).unwrap();
    assert_eq!(call.finish().success(), "{\"ok\":true}\n");

    let mut call = hub.spawn(&["call", "/amr-7/mode/set", "--timeout", "30s"]);
    next().fail("no mode\n\u{1b}[2Jgiven");
    call.finish().fails_with(&[r"no mode\n\u{1b}[2Jgiven"]);
    hub.run(&["call", "/amr-7/mode/set", "--timeout", "50ms"]).fails_with(&["in time"]);
    hub.run(&["call", "/amr-7/fly"]).fails_with(&["no one serves /amr-7/fly"]);
}

#[test]
fn call_sends_a_file_and_writes_a_result_that_is_bytes() {
    let hub = HubProcess::start(&[]);
    let service = hub.client("amr-7", Role::Robot).serve("map").unwrap();
    let path = hub.directory.path().join("params");
    std::fs::write(&path, "[1]").unwrap();
    let start = |flag| hub.spawn(&["call", "/amr-7/map", flag, path.to_str().unwrap(), "--raw"]);
    for (flag, params, bytes) in
        [("--file", json!(null), Some("[1]")), ("--json-file", json!([1]), None)]
    {
        let mut call = start(flag);
        let request = service.recv_timeout(PATIENCE).unwrap();
        assert_eq!(
            (&request.params, request.bytes.as_deref()),
            (&params, bytes.map(str::as_bytes))
        );
        request.reply_with(vec![0, 255, 10]).unwrap();
        assert_eq!(call.finish().stdout, [0, 255, 10]);
    }
    hub.run(&["call", "/amr-7/map", "--file", "/dev/zero"]).fails_with(&["16 MiB"]);
}

#[test]
fn flows_shows_the_rate_and_the_count_of_what_a_publisher_holds_back() {
    let hub = HubProcess::start(&[]);
    let _camera = hub.spawn(&["pub", "/amr-7/camera", "x", "--best-effort", "--repeat"]);
    let is_shown = |row: &Value| {
        row["received"] == 0
            && row["publisher_drops"]["no_subscriber"].as_u64() > Some(0)
            && row["rate_hz"].as_f64() > Some(1.0)
            && row["idle_seconds"] == 0.0
    };
    let operator = connect(&hub.operator());
    let query = json!({ "pattern": "/amr-7/camera", "window_ms": 50 });
    eventually("a report", || {
        let mut listing = operator.call("/hub/flows", query.clone(), PATIENCE).unwrap();
        listing["rows"].get_mut(0).map(Value::take).filter(is_shown)
    });
}

#[test]
fn ping_follows_the_global_flags_and_their_variables() {
    let hub = HubProcess::start(&[]);
    let elsewhere = tempfile::tempdir().unwrap();
    let file = elsewhere.path().join("load.toml");
    let (file, state_dir) = (file.to_str().unwrap(), hub.directory.path().to_str().unwrap());
    let deaf = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let deaf = deaf.local_addr().unwrap().to_string();
    hub.run(&["enroll", "load-*", "--out", file, "--hub", &deaf]).success();
    let hubs = format!("{deaf},{}", hub.address);
    let ping = |args: &[&str], variables: &[(&str, &str)]| {
        let mut command = flowhub(elsewhere.path(), &[&["ping"], args].concat());
        command.envs(variables.iter().copied());
        Process::start(command).finish()
    };
    let accepted = |name: &str| format!("{} accepts {name};", hub.address);
    assert!(ping(&["--state-dir", state_dir], &[]).success().starts_with(&accepted("operator")));
    let flags = ["--credential", file, "--hub", &hubs, "--as", "load-1"];
    assert!(ping(&flags, &[]).success().starts_with(&accepted("load-1")));
    let variables =
        [("FLOWHUB_CREDENTIAL", file), ("FLOWHUB_HUB", &hubs), ("FLOWHUB_AS", "load-2")];
    assert!(ping(&[], &variables).success().starts_with(&accepted("load-2")));
    ping(&["--credential", file], &[]).fails_with(&["load-*", "--as"]);
}

#[test]
fn stats_account_for_every_message() {
    let hub = HubProcess::start(&["--shards", "3"]);
    let mut subscriber = hub.subscribe(&["heard", "--count", "3"]);
    for (name, lines) in [("heard", "1\n2\n3\n"), ("unheard", "1\n2\n")] {
        let mut publisher = hub.spawn(&["pub", name]);
        publisher.write(lines);
        publisher.finish().success();
    }
    subscriber.finish().success();
    let stats = hub.stats();
    let counts =
        [&stats["received"], &stats["sent"], &stats["drops"]["no_subscriber"], &stats["queued"]];
    assert_eq!(json!(counts), json!([5, 3, 2, 0]));
    assert_eq!(stats["shards"].as_array().unwrap().len(), 3);
    let text = hub.run(&["stats"]).success();
    let has_row = |line: &str| line.split_whitespace().take(2).eq(["no_subscriber", "2"]);
    assert!(text.lines().any(has_row), "{text}");
}

#[test]
fn mistakes_are_one_line() {
    let hub = HubProcess::start(&[]);
    let large = tempfile::NamedTempFile::new().unwrap();
    large.as_file().set_len((16 << 20) + 1).unwrap();
    let absent = hub.directory.path().join("absent");
    let cases: [(&[&str], &str); 10] = [
        (&["pub", "/a/*", "x"], "only a subscription may have wildcards"),
        (&["pub", "a", "--repeat"], "required"),
        (&["pub", "a", "x", "--rate", "0"], "messages a second"),
        (&["pub", "a", "x", "--ttl", "200"], "unit"),
        (&["pub", "a", "x", "--ttl", "0s"], "at least 1 ms"),
        (&["pub", "a", "--file", absent.to_str().unwrap()], "cannot read"),
        (&["pub", "a", "--file", large.path().to_str().unwrap()], "16 MiB"),
        (&["sub", "/a*"], "whole segments"),
        (&["sub", "a", "--json", "--raw"], "cannot be used with"),
        (&["call", "a", "{mode: 1}"], "must be JSON"),
    ];
    for (args, cause) in cases {
        hub.run(args).fails_with(&[cause]);
    }
}
