//! The load generator as a user runs it, and its measuring against a server with known faults.

mod commands;
mod comparing;
mod fleet;
mod links;
mod matrix;
mod measuring;
mod r2r;
mod recordings;
mod scenarios;
mod websocket;
mod wire;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// So that a stall of a loaded machine neither expires a message nor makes a run invalid.
const PATIENT: &str = r#"
duration = "300ms"
warm_up = "100ms"
goal = { p99 = "60s" }

[[robot]]
name = "amr"
count = 4
flow = [{ name = "pose", rate = 100, size = 64, ttl = "60s" }]

[[console]]
name = "desk"
count = 2
subscribe = [{ flows = "pose" }]
"#;

/// A directory that is the command's working, temporary and state directory at once.
struct Sandbox(tempfile::TempDir);

impl Sandbox {
    fn new() -> Sandbox {
        Sandbox(tempfile::tempdir().unwrap())
    }

    /// The scenario is `s.toml`.
    fn with(scenario: impl AsRef<[u8]>) -> Sandbox {
        let sandbox = Sandbox::new();
        std::fs::write(sandbox.path().join("s.toml"), scenario).unwrap();
        sandbox
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    /// Runs `line` in a shell, where `$0` is the generator.
    fn shell(&self, line: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", line, env!("CARGO_BIN_EXE_flowhub-loadgen")]).env_clear();
        command.current_dir(self.path()).env("TMPDIR", self.path()).env("HOME", self.path());
        command
    }

    fn run(&self, arguments: &str) -> Output {
        self.shell(&format!("exec \"$0\" {arguments}")).output().unwrap()
    }

    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        let output = self.run(&format!("{arguments} --json"));
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, arguments: &str, code: i32, text: &str) {
        let output = self.run(arguments);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && said.contains(text), "{text}: {output:?}");
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path().join(name)).unwrap()
    }
}

#[track_caller]
fn number(json: &Value, pointer: &str) -> f64 {
    json.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("{pointer} in {json}"))
}
