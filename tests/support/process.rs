//! Child processes with captured output, and the real `flowhub` binary as a hub and as a client.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use flowhub::registry::StateDir;
use flowhub::{Client, Credential, Role};
pub use rustix::process::Signal;
use tempfile::TempDir;

/// How long anything may take on a loaded machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);
const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"];

/// Polls until `probe` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    poll(probe).unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if let Some(found) = probe() {
            return Some(found);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    None
}

/// A command that sees `state_dir` and none of the user's own settings.
pub fn isolated(program: impl AsRef<Path>, state_dir: &Path) -> Command {
    let mut command = Command::new(program.as_ref());
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("FLOWHUB_") {
            command.env_remove(name);
        }
    }
    command.env("FLOWHUB_STATE_DIR", state_dir).env("FLOWHUB_HTTP", "off");
    command.env("FLOWHUB_WAIT", format!("{}s", PATIENCE.as_secs() / 2));
    command
}

pub fn without_proxy(command: &mut Command) -> &mut Command {
    PROXY_VARIABLES.into_iter().fold(command, Command::env_remove)
}

/// Runs the calling test again behind `wrapper`, and without the user's proxy. True in that run.
pub fn is_rerun_by(wrapper: &[&str]) -> bool {
    const INSIDE: &str = "FLOWHUB_TEST_IS_RERUN";
    if std::env::var_os(INSIDE).is_some() {
        return true;
    }
    let mut test = Command::new("env");
    without_proxy(&mut test).env(INSIDE, "1").args(wrapper).arg(std::env::current_exe().unwrap());
    test.args(["--include-ignored", "--nocapture", "--exact"]);
    let output = test.arg(std::thread::current().name().unwrap()).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success());
    false
}

/// The `flowhub` that was built with the running test. An older cargo names it only to the
/// compiler, and keeps tests in `deps` beside it.
fn binary() -> PathBuf {
    let beside = || std::env::current_exe().unwrap().parent().unwrap().with_file_name("flowhub");
    std::env::var_os("CARGO_BIN_EXE_flowhub").map_or_else(beside, PathBuf::from)
}

pub fn flowhub(state_dir: &Path, args: &[&str]) -> Command {
    let mut command = isolated(binary(), state_dir);
    command.args(args);
    command
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Capture {
    fn start(mut pipe: impl Read + Send + 'static) -> Capture {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = bytes.clone();
        let reader = std::thread::spawn(move || {
            let mut chunk = vec![0; 64 << 10];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                shared.lock().unwrap().extend_from_slice(&chunk[..length]);
            }
        });
        Capture { bytes, reader: Some(reader) }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into()
    }

    #[track_caller]
    fn wait_for(&self, text: &str, other: &Capture) {
        let seen = poll(|| self.text().contains(text).then_some(()));
        assert!(seen.is_some(), "no {text:?} in:\n{}\n{}", self.text(), other.text());
    }

    fn finish(&mut self) -> Vec<u8> {
        self.reader.take().map(JoinHandle::join);
        self.bytes.lock().unwrap().clone()
    }
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Process {
    pub fn start(mut command: Command) -> Process {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let stdout = Capture::start(child.stdout.take().unwrap());
        let stderr = Capture::start(child.stderr.take().unwrap());
        Process { child, stdout, stderr }
    }

    pub fn write(&mut self, input: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    #[track_caller]
    pub fn wait_for_stdout(&self, text: &str) {
        self.stdout.wait_for(text, &self.stderr);
    }

    #[track_caller]
    pub fn wait_for_stderr(&self, text: &str) {
        self.stderr.wait_for(text, &self.stdout);
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it has been waited for, its id may be another's.
        assert!(self.is_running(), "it has already ended:\n{}", self.stderr());
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)
            .unwrap();
    }

    /// Closes its stdin and waits for it to end.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        self.close_stdin();
        let status = poll(|| self.child.try_wait().unwrap());
        let status = status.unwrap_or_else(|| panic!("it did not end:\n{}", self.stderr()));
        let stderr = String::from_utf8_lossy(&self.stderr.finish()).into();
        Outcome { status, stdout: self.stdout.finish(), stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Outcome {
    /// Its stdout, given that it exited with 0.
    #[track_caller]
    pub fn success(&self) -> String {
        assert!(self.status.success(), "{}:\n{}", self.status, self.stderr);
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Asserts a failure that printed no result and one line, which has all of `parts`.
    #[track_caller]
    pub fn fails_with(&self, parts: &[&str]) {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{}:\n{}", self.status, self.stderr);
        assert_eq!((self.stdout.len(), self.stderr.lines().count()), (0, 1), "{}", self.stderr);
        for part in parts {
            assert!(self.stderr.contains(part), "no {part:?} in {}", self.stderr);
        }
    }
}

/// `flowhub serve` on a state directory of its own.
pub struct HubProcess {
    pub process: Process,
    pub address: SocketAddr,
    pub directory: TempDir,
    pub args: Vec<String>,
}

impl HubProcess {
    /// On a free loopback port. `args` are further flags of `serve`.
    pub fn start(args: &[&str]) -> HubProcess {
        HubProcess::start_on("127.0.0.1:0", args)
    }

    pub fn start_on(listen: &str, args: &[&str]) -> HubProcess {
        let directory = tempfile::tempdir().unwrap();
        let args: Vec<String> = args.iter().map(ToString::to_string).collect();
        let (process, address) = serve(directory.path(), listen, &args);
        HubProcess { process, address, directory, args }
    }

    /// Starts it again on the same address, once it has ended.
    pub fn restart(&mut self) {
        self.process.finish();
        self.process = serve(self.directory.path(), &self.address.to_string(), &self.args).0;
    }

    pub fn state(&self) -> StateDir {
        StateDir::open(self.directory.path()).unwrap()
    }

    pub fn operator(&self) -> Credential {
        Credential::local(self.directory.path()).unwrap()
    }

    /// Enrolls `name` and connects as it.
    pub fn client(&self, name: &str, role: Role) -> Client {
        connect(&self.state().enroll(name, role).unwrap())
    }

    /// Starts a subcommand as the local operator.
    pub fn spawn(&self, args: &[&str]) -> Process {
        Process::start(flowhub(self.directory.path(), args))
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Outcome {
        self.spawn(args).finish()
    }

    /// Starts `flowhub sub`, and returns once the hub has the subscription.
    pub fn subscribe(&self, args: &[&str]) -> Process {
        let process = self.spawn(&[&["sub"], args].concat());
        process.wait_for_stderr("subscribed to");
        process
    }

    /// What `flowhub stats --json` prints.
    pub fn stats(&self) -> serde_json::Value {
        serde_json::from_str(&self.run(&["stats", "--json"]).success()).unwrap()
    }
}

fn serve(state_dir: &Path, listen: &str, args: &[String]) -> (Process, SocketAddr) {
    let mut command = flowhub(state_dir, &["serve", "--listen", listen]);
    command.args(args);
    let process = Process::start(command);
    let address = poll(|| {
        let log = process.stderr();
        log.split_once("listening on ")?.1.split_once(char::is_whitespace)?.0.parse().ok()
    });
    let address = address.unwrap_or_else(|| panic!("no hub started:\n{}", process.stderr()));
    (process, address)
}

/// As `Client::connect`, with time for a loaded machine.
#[track_caller]
pub fn connect(credential: &Credential) -> Client {
    let client = Client::start(credential).unwrap();
    client.wait_connected(PATIENCE).unwrap();
    client
}
