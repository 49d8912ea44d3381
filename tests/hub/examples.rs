//! The examples, run as a newcomer would.

use std::path::Path;

use flowhub_test_support::process::{HubProcess, Process, Signal, eventually, isolated};

fn example(hub: &HubProcess, name: &str, args: &[&str]) -> Process {
    let program = Path::new(env!("CARGO_BIN_EXE_flowhub")).with_file_name("examples").join(name);
    assert!(program.exists(), "run `cargo build --examples` first, or a plain `cargo test`");
    let mut command = isolated(program, hub.directory.path());
    command.args(args);
    Process::start(command)
}

#[test]
fn the_console_finds_drives_and_stops_the_robot() {
    let hub = HubProcess::start(&[]);
    let robot = example(&hub, "robot", &[]);
    let mut console = example(&hub, "console", &[]);
    robot.wait_for_stdout("driven by operator");
    console.wait_for_stdout("is at x = ");
    let _other = hub.client("amr-8", flowhub::Role::Robot);
    console.wait_for_stdout("amr-8 is online");

    console.write("\n");
    console.wait_for_stdout(r#"emergency stop: {"stopped":true"#);
    robot.wait_for_stdout("stopped: emergency stop");
    console.finish().success();
}

#[test]
fn a_mission_and_its_fault_outlive_a_dispatcher_and_the_collector() {
    let hub = HubProcess::start(&[]);
    let start = |role, greeting| {
        let process = example(&hub, "dispatch", &[role]);
        process.wait_for_stdout(greeting);
        process
    };
    let _robot = start("robot", "amr-7 is ready");
    let [mut first, second] = [(); 2].map(|()| start("dispatcher", "waiting for orders"));
    let send = |metres: u32| {
        hub.spawn(&[
            "call",
            "/fleet/send",
            &format!(r#"{{"metres": {metres}}}"#),
            "--timeout",
            "10m",
        ])
    };
    let arrived = send(2).finish();
    assert!(arrived.success().contains("amr-7") && arrived.stderr.contains(r#"{"metres_left":1}"#));
    first.wait_for_stdout("sending amr-7");

    first.signal(Signal::KILL);
    eventually("the hub to miss the first dispatcher", || {
        hub.run(&["events", "--json"]).success().contains(r#""degraded""#).then_some(())
    });
    let mut long = send(10_000);
    long.wait_for_stderr("progress");
    long.signal(Signal::INT);
    second.wait_for_stdout("/amr-7/trips drove");
    start("collector", r#""caller":"cancelled""#);
}
