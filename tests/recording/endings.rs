//! However `record` and `sub` end, the file is whole, and what they claim is true.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use flowhub::{Client, FlowState, Publisher, Qos, Role};
use flowhub_test_support::process::{
    HubProcess, Outcome, Process, Signal, connect, eventually, flowhub, isolated,
};
use flowhub_test_support::relay::{Faults, Relay};

use crate::files::{count, indexed, loss_record, noise, path_in, read, start_recorder};

/// A recording that has its first message.
struct Scene {
    hub: HubProcess,
    out: String,
    robot: Client,
    publisher: Publisher,
    recorder: Process,
}

impl Scene {
    fn new() -> Scene {
        Scene::with(|hub, out| start_recorder(hub, "/amr-7/**", out, &[]))
    }

    fn with(start: impl FnOnce(&HubProcess, &str) -> Process) -> Scene {
        let hub = HubProcess::start(&["--shards", "1"]);
        let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr-7", Role::Robot));
        let recorder = start(&hub, &out);
        recorder.wait_for_stderr("recording /");
        let publisher = robot.publisher("log", Qos::reliable()).unwrap();
        publisher.publish("first").unwrap();
        eventually("the message", || (count(&out) == 1).then_some(()));
        Scene { hub, out, robot, publisher, recorder }
    }

    fn expect_doubt(&mut self, cause: &str) -> Outcome {
        let outcome = self.recorder.finish();
        assert!(outcome.stdout.ends_with(b"some may be missing\n"), "{}", outcome.stderr);
        let record = loss_record(&self.out);
        assert!(record["details"].contains(cause), "{record:?}");
        assert_eq!((indexed(&self.out), &*record["certain"]), (1, "false"));
        outcome
    }
}

#[test]
fn each_signal_that_asks_for_a_stop_leaves_a_whole_file() {
    for signal in [Signal::TERM, Signal::HUP, Signal::QUIT] {
        let mut scene = Scene::with(|hub, out| {
            // Whoever runs the tests may have these signals ignored.
            let mut command = isolated("env", hub.directory.path());
            command.args(["--default-signal=HUP,QUIT", env!("CARGO_BIN_EXE_flowhub")]);
            command.args(["record", "/amr-7/**", "--out", out]);
            Process::start(command)
        });
        scene.recorder.signal(signal);
        assert!(scene.recorder.finish().success().ends_with("none lost\n"), "{signal:?}");
        assert_eq!(indexed(&scene.out), 1);
    }
}

#[test]
fn what_a_publisher_drops_is_listed_and_counts_as_lost() {
    let mut scene = Scene::new();
    let qos = Qos::telemetry().max_rate(0.01).burst(2);
    let camera = scene.robot.publisher("camera", qos).unwrap();
    (0..5).for_each(|_| camera.publish("frame").unwrap());
    let listed = |command: &[&str], expected: &str| {
        let listing = || flowhub(scene.hub.directory.path(), command).output().unwrap().stdout;
        eventually(expected, || {
            String::from_utf8(listing()).unwrap().contains(expected).then_some(())
        });
    };
    listed(&["flows", "/amr-7/camera", "--window", "0s"], "before they left amr-7: rate_limited=3");
    listed(&["clients", "amr-7", "--json"], r#""dropped":3"#);
    scene.recorder.signal(Signal::INT);
    assert!(scene.recorder.finish().success().ends_with("; 3 lost\n"));
}

#[test]
fn a_recording_that_ends_by_its_count_waits_to_hear_of_drops() {
    let hub = HubProcess::start(&[]);
    let (out, robot) = (path_in(&hub.directory, "out.mcap"), hub.client("amr-7", Role::Robot));
    let camera = robot.publisher("camera", Qos::telemetry().max_rate(20.0).burst(1)).unwrap();
    let mut recorder = start_recorder(&hub, "/amr-7/camera", &out, &["--count", "3"]);
    eventually("the recorder to end", || {
        (0..2).for_each(|_| camera.publish("frame").unwrap());
        (count(&out) == 3).then_some(())
    });
    assert!(!recorder.finish().success().contains("none lost"));
}

#[test]
fn under_nohup_a_hang_up_stops_nothing() {
    let mut scene = Scene::with(|hub, out| {
        let mut command = isolated("nohup", hub.directory.path());
        command.args([env!("CARGO_BIN_EXE_flowhub"), "record", "/amr-7/**", "--out", out]);
        Process::start(command)
    });
    scene.recorder.signal(Signal::HUP);
    std::thread::sleep(Duration::from_millis(200));
    scene.publisher.publish("second").unwrap();
    eventually("the next message", || (count(&scene.out) == 2).then_some(()));
}

#[test]
fn a_stop_just_after_the_hub_has_died_claims_nothing() {
    let mut scene = Scene::new();
    scene.hub.process.signal(Signal::KILL);
    scene.recorder.signal(Signal::INT);
    scene.expect_doubt("the hub was out of reach for ");
}

#[test]
fn a_second_ctrl_c_gives_up_on_the_hub_and_still_finishes_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let config = path_in(&directory, "hub.toml");
    std::fs::write(&config, "[timers]\ndegraded_after = '1m'\nclosed_after = '2m'").unwrap();
    let mut hub = HubProcess::start(&["--config", &config]);
    let out = path_in(&directory, "out.mcap");
    let mut recorder = start_recorder(&hub, "/a/b", &out, &[]);
    hub.process.signal(Signal::STOP);
    while recorder.is_running() {
        // It has not been waited for, so the id is still its own.
        let pid = rustix::process::Pid::from_raw(recorder.id() as i32).unwrap();
        rustix::process::kill_process(pid, Signal::INT).unwrap();
        std::thread::sleep(Duration::from_millis(100));
    }
    assert!(recorder.finish().success().ends_with("some may be missing\n"));
    assert_eq!(indexed(&out), 0);
}

#[test]
fn a_revoked_recorder_finishes_its_file_and_says_why_it_is_short() {
    let mut scene = Scene::with(|hub, out| {
        let credential = path_in(&hub.directory, "wall.toml");
        hub.run(&["enroll", "wall", "--role", "observer", "--out", &credential]).success();
        start_recorder(hub, "/amr-7/**", out, &["--credential", &credential])
    });
    scene.hub.run(&["revoke", "wall"]).success();
    assert_eq!(scene.expect_doubt("ended early").status.code(), Some(1));
}

#[test]
fn a_message_that_is_slow_to_arrive_is_awaited_or_doubted() {
    let mut link = None;
    let mut scene = Scene::with(|hub, out| {
        let relay = link.insert(Relay::start(hub.address, Faults::NONE, 1));
        start_recorder(hub, "/amr-7/**", out, &["--hub", &relay.address.to_string()])
    });
    link.as_ref().unwrap().set_faults(Faults { loss: 0.3, ..Faults::NONE });
    scene.publisher.publish(noise(12 << 20, 1)).unwrap();
    eventually("the hub to have it", || {
        (scene.hub.stats()["bytes_received"].as_u64() > Some(12 << 20)).then_some(())
    });
    scene.recorder.signal(Signal::INT);
    let claims_all = scene.recorder.finish().stdout.ends_with(b"none lost\n");
    assert!(read(&scene.out).len() == 2 || !claims_all);
}

#[test]
fn a_stop_just_after_a_publisher_has_lost_its_link_claims_nothing() {
    let mut scene = Scene::new();
    let relay = Relay::start(scene.hub.address, Faults::NONE, 1);
    let mut credential = scene.hub.state().enroll("desk", Role::Operator).unwrap();
    credential.hubs = vec![relay.address.to_string()];
    let publisher = connect(&credential).publisher("/amr-7/plan", Qos::reliable()).unwrap();
    relay.set_faults(Faults::BLACKOUT);
    publisher.publish("never arrives").unwrap();
    scene.recorder.signal(Signal::INT);
    scene.expect_doubt("the publisher of /amr-7/plan was out of reach");
}

#[test]
fn a_quiet_flow_whose_last_message_the_link_has_lost_leaves_a_doubt() {
    let mut scene = Scene::new();
    let relay = Relay::start(scene.hub.address, Faults::NONE, 1);
    let mut credential = scene.hub.state().enroll("desk", Role::Operator).unwrap();
    credential.hubs = vec![relay.address.to_string()];
    let publisher = connect(&credential).publisher("/amr-7/pose", Qos::telemetry()).unwrap();
    eventually("the flow", || (publisher.status().state == FlowState::Active).then_some(()));
    relay.set_faults(Faults::BLACKOUT);
    publisher.publish("never arrives").unwrap();
    publisher.flush(Duration::from_secs(5)).unwrap();
    eventually("its loss", || (relay.to_hub().lost > 0).then_some(()));
    relay.set_faults(Faults::NONE);
    scene.recorder.signal(Signal::INT);
    scene.expect_doubt("lost datagrams after the last message of /amr-7/pose");
}

#[test]
fn a_gap_in_a_reliable_flow_fails_record_and_sub() {
    let mut scene = Scene::new();
    let mut subscribers = [&[][..], &["--stats"]]
        .map(|more| scene.hub.subscribe(&[&["/amr-7/**", "--count", "2"], more].concat()));
    scene.publisher.publish("second").unwrap();
    subscribers[0].wait_for_stdout("second");
    subscribers[1].wait_for_stdout("/amr-7/log");
    scene.hub.run(&["revoke", "amr-7"]).success();
    eventually("the cut", || scene.robot.link().is_none().then_some(()));
    subscribers.iter().for_each(|subscriber| subscriber.wait_for_stderr("gap: "));
    scene.hub.run(&["pub", "/amr-7/log", "third"]).success();
    scene.recorder.signal(Signal::INT);
    for process in subscribers.iter_mut().chain([&mut scene.recorder]) {
        let outcome = process.finish();
        assert_eq!(outcome.status.code(), Some(1), "{}", outcome.stderr);
        assert!(outcome.stderr.contains("/amr-7/log had a gap"), "{}", outcome.stderr);
    }
    assert_eq!(indexed(&scene.out), 3);
}

#[test]
fn a_command_that_streams_ends_when_its_reader_leaves_though_all_is_quiet() {
    let hub = HubProcess::start(&["--shards", "1"]);
    let record = ["record", "/a/b", "--out", "/dev/stdout", "--force"];
    for args in [&["sub", "/a/b"][..], &["sub", "/a/b", "--stats"], &record] {
        let mut command = flowhub(hub.directory.path(), args);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut notes = BufReader::new(child.stderr.take().unwrap());
        notes.read_line(&mut String::new()).unwrap();
        child.stdout = None;
        assert!(eventually("its end", || child.try_wait().unwrap()).success(), "{args:?}");
        child.wait().unwrap();
    }
}

#[test]
fn a_closed_stdout_hides_no_failure() {
    let hub = HubProcess::start(&["--shards", "1"]);
    let file = path_in(&hub.directory, "a.mcap");
    let mut builder = crate::files::Builder::new(&file);
    let channel = builder.topic("/a");
    builder.write(channel, 0, vec![0; 17 << 20]);
    builder.finish();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut replay = flowhub(hub.directory.path(), &["replay", &file]);
    assert_eq!(replay.stdout(writer).stderr(Stdio::null()).status().unwrap().code(), Some(1));
}
