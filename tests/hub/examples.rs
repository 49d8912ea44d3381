//! The example robot and console, run as a newcomer would.

use std::path::Path;

use flowhub_test_support::process::{HubProcess, Process, isolated};

fn example(hub: &HubProcess, name: &str) -> Process {
    let program = Path::new(env!("CARGO_BIN_EXE_flowhub")).with_file_name("examples").join(name);
    assert!(program.exists(), "run `cargo build --examples` first, or a plain `cargo test`");
    Process::start(isolated(program, hub.directory.path()))
}

#[test]
fn the_console_finds_drives_and_stops_the_robot() {
    let hub = HubProcess::start(&[]);
    let robot = example(&hub, "robot");
    let mut console = example(&hub, "console");
    robot.wait_for_stdout("driven by operator");
    console.wait_for_stdout("is at x = ");
    let _other = hub.client("amr-8", flowhub::Role::Robot);
    console.wait_for_stdout("amr-8 is online");

    console.write("\n");
    console.wait_for_stdout(r#"emergency stop: {"stopped":true"#);
    robot.wait_for_stdout("stopped: emergency stop");
    console.finish().success();
}
