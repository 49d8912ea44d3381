//! Enrolling, revoking and the state directory, through the binary wherever a user would use it.

#![cfg(feature = "hub")]

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use flowhub::cli::Globals;
use flowhub::identity::{Credential, Enrollment, PublicKey, RESERVED_NAMES, Role};
use flowhub::registry::{RegistryError, StateDir};

const NOBODY: u32 = 65534;

/// A working directory whose hub keeps its state in `state`.
struct Site(tempfile::TempDir);

impl Site {
    fn new() -> Site {
        Site(tempfile::tempdir().unwrap())
    }

    fn with_robot() -> Site {
        let site = Site::new();
        site.succeeds("enroll amr --out amr.toml");
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn prepare(&self, program: impl AsRef<Path>, line: &str) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.0).env_clear().env("FLOWHUB_STATE_DIR", "state");
        command.args(line.split(' '));
        command
    }

    fn command(&self, line: &str) -> Command {
        self.prepare(env!("CARGO_BIN_EXE_flowhub"), line)
    }

    fn succeeds(&self, line: &str) -> String {
        assert_success(&mut self.command(line))
    }

    fn fails(&self, line: &str, cause: &str) {
        assert_failure(&mut self.command(line), cause);
    }

    fn state(&self) -> StateDir {
        StateDir::open(self.path("state")).unwrap()
    }

    fn credential(&self, file: &str) -> Credential {
        Credential::load(self.path(file)).unwrap()
    }

    fn key(&self, file: &str) -> PublicKey {
        self.credential(file).secret.public()
    }

    fn lookup(&self, key: PublicKey) -> Enrollment {
        self.state().registry().unwrap().lookup(&key).unwrap().unwrap()
    }

    fn names(&self) -> Vec<String> {
        let entries = self.state().registry().unwrap().list().unwrap();
        entries.into_iter().map(|entry| entry.enrollment.name).collect()
    }
}

fn assert_success(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn assert_failure(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {message}");
    assert!(output.stdout.is_empty());
    assert!(message.contains(cause) && message.contains("; "), "{command:?}: {message}");
    assert!(!message.trim_end().contains(char::is_control), "{message:?}");
}

fn mode(path: PathBuf) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

#[test]
fn enroll_can_be_the_first_command_and_keeps_everything_private() {
    let site = Site::with_robot();
    let (robot, state) = (site.credential("amr.toml"), site.state());
    assert_eq!(robot.hub_key, state.hub_secret().public());
    assert_eq!(robot.hubs, ["127.0.0.1:6470"]);
    let expected = Enrollment::new("amr", Role::Robot);
    assert_eq!(site.lookup(robot.secret.public()), expected);
    assert_eq!(site.lookup(site.key("state/operator.toml")).role, Role::Operator);

    let (_lock, registry) = (state.lock().unwrap(), state.registry().unwrap());
    assert_eq!(registry.lookup(&robot.hub_key).unwrap(), None);
    assert_eq!((mode(site.path("state")), mode(site.path("amr.toml"))), (0o700, 0o600));
    for file in fs::read_dir(site.path("state")).unwrap() {
        let path = file.unwrap().path();
        assert!(!fs::read(&path).unwrap().windows(32).any(|run| run == robot.secret.as_bytes()));
        assert_eq!(mode(path), 0o600);
    }
}

#[test]
fn a_name_is_enrolled_again_only_after_it_is_revoked() {
    let site = Site::with_robot();
    site.fails("enroll amr --out new.toml", "flowhub revoke 'amr'");
    assert!(!site.path("new.toml").exists());
    assert_eq!(site.succeeds("revoke amr"), "revoked amr\n");
    assert_eq!(site.succeeds("revoke amr"), "amr was already revoked\n");
    site.succeeds("enroll amr --role observer --out new.toml");
    assert!(site.lookup(site.key("amr.toml")).revoked);
    let expected = Enrollment::new("amr", Role::Observer);
    assert_eq!(site.lookup(site.key("new.toml")), expected);
    let again = site
        .state()
        .registry()
        .unwrap()
        .enroll(&Enrollment::new("x", Role::Robot), &site.key("amr.toml"));
    assert!(matches!(again, Err(RegistryError::KeyInUse)));
}

#[test]
fn revoke_says_what_it_did_not_shut_out() {
    let site = Site::with_robot();
    site.fails("revoke arm", "not enrolled");
    site.fails("revoke operator --state-dir mistyped", "no hub state");
    assert!(!site.path("mistyped").exists());
    site.succeeds("enroll am* --out pattern.toml");
    let output = site.command("revoke amr").output().unwrap();
    assert!(output.stderr.starts_with(b"the holder of am* can still take this name\nno hub is"));
}

#[test]
fn a_running_hub_sees_each_change_once() {
    let site = Site::new();
    let state = site.state();
    let (_lock, mut registry) = (state.lock().unwrap(), state.registry().unwrap());
    let operator = site.key("state/operator.toml");
    let poll = |registry: &mut flowhub::registry::Registry| {
        let has_changed = registry.has_changed().unwrap();
        has_changed.then(|| registry.active().unwrap().iter().map(|entry| entry.key).collect())
    };
    assert_eq!(poll(&mut registry), Some(HashSet::from([operator])));
    assert_eq!(poll(&mut registry), None);
    site.succeeds("enroll amr --out amr.toml");
    let both = HashSet::from([operator, site.key("amr.toml")]);
    assert_eq!(poll(&mut registry), Some(both));
    site.succeeds("revoke amr");
    assert_eq!(poll(&mut registry), Some(HashSet::from([operator])));
    assert_eq!(poll(&mut registry), None);
    registry.revoke("operator").unwrap();
    assert_eq!(poll(&mut registry), Some(HashSet::new()));
}

#[test]
fn a_second_hub_is_refused() {
    let site = Site::new();
    let _lock = site.state().lock().unwrap();
    assert!(matches!(site.state().lock(), Err(RegistryError::Locked { .. })));
}

#[test]
fn the_owner_is_never_locked_out() {
    let site = Site::with_robot();
    let local = "state/operator.toml";
    let first = site.key(local);
    site.succeeds("revoke operator");
    let second = site.key(local);
    assert!(site.lookup(first).revoked && !site.lookup(second).revoked);
    fs::write(site.path(local), "damaged").unwrap();
    site.fails("revoke amr", "remove it to get a new one");
    fs::remove_file(site.path(local)).unwrap();
    site.succeeds("revoke amr");
    assert!(site.lookup(second).revoked && !site.lookup(site.key(local)).revoked);
}

#[test]
fn credentials_follow_the_listener_unless_hubs_are_given() {
    let site = Site::new();
    let state = site.state();
    let operator = site.key("state/operator.toml");
    let mut globals = Globals { state_dir: Some(site.path("state")), ..Globals::default() };
    state.record_addresses("0.0.0.0:7001".parse().unwrap()).unwrap();
    assert_eq!(globals.credential().unwrap().hubs, ["127.0.0.1:7001"]);
    assert_eq!(globals.credential().unwrap().secret.public(), operator);
    site.succeeds("enroll a --out a.toml");
    let hubs = site.credential("a.toml").hubs;
    assert!(hubs.iter().all(|hub| hub.ends_with(":7001") && !hub.starts_with("0.")), "{hubs:?}");

    state.record_addresses("192.0.2.1:7002".parse().unwrap()).unwrap();
    site.succeeds("enroll b --out b.toml");
    assert_eq!(site.credential("b.toml").hubs, ["192.0.2.1:7002"]);
    site.succeeds("--hub hub.example,[::1]:9 enroll c --out c.toml");
    assert_eq!(site.credential("c.toml").hubs, ["hub.example:6470", "[::1]:9"]);
    site.fails("enroll d --out d.toml --hub udp://x", "HOST:PORT");

    globals.credential = Some(site.path("b.toml"));
    globals.hubs = vec!["localhost:1".into()];
    let chosen = globals.credential().unwrap();
    assert_eq!((chosen.name.as_str(), chosen.hubs), ("b", globals.hubs));
}

#[test]
fn a_library_user_finds_the_credential_from_the_environment() {
    // The test runs itself again, since a process with threads cannot safely set variables.
    if std::env::var_os("PRINT_DISCOVERED").is_some() {
        match Credential::discover() {
            Ok(found) => println!("found {} at {}.", found.name, found.hubs.join(" ")),
            Err(error) => println!("{error}"),
        }
        return;
    }
    let site = Site::with_robot();
    let line = "--nocapture a_library_user_finds_the_credential_from_the_environment";
    let mut command = site.prepare(std::env::current_exe().unwrap(), line);
    for (variable, value, expected) in [
        ("PRINT_DISCOVERED", "1", "found operator at 127.0.0.1:6470."),
        ("FLOWHUB_STATE_DIR", "absent", "run `flowhub serve` first"),
        ("FLOWHUB_CREDENTIAL", "amr.toml", "found amr at 127.0.0.1:6470."),
        ("FLOWHUB_HUB", "a:1, b", "found amr at a:1 b:6470."),
        ("FLOWHUB_HUB", "a:b", "FLOWHUB_HUB is not valid"),
    ] {
        let printed = assert_success(command.env(variable, value));
        assert!(printed.contains(expected), "{printed}");
    }
}

#[test]
fn the_default_state_directory_follows_xdg() {
    let site = Site::new();
    let mut command = site.command("enroll amr --out amr.toml");
    assert_success(command.env_clear().env("HOME", site.path("home")));
    assert!(site.path("home/.local/state/flowhub/hub.key").exists());
    fs::remove_file(site.path("amr.toml")).unwrap();
    assert_success(command.env("XDG_STATE_HOME", site.path("xdg")));
    assert!(site.path("xdg/flowhub/hub.key").exists());
}

#[test]
fn processes_that_start_at_once_agree_on_one_hub() {
    let site = Site::new();
    let start = |n| {
        let mut command = site.command(&format!("enroll r{n} --out r{n}.toml"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    for child in (0..6).map(start).collect::<Vec<_>>() {
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    assert_eq!(site.names(), ["operator", "r0", "r1", "r2", "r3", "r4", "r5"]);
    let hub_key = site.state().hub_secret().public();
    assert!((0..6).all(|n| site.credential(&format!("r{n}.toml")).hub_key == hub_key));
}

#[test]
fn an_interrupted_setup_is_finished_with_the_same_key() {
    let site = Site::with_robot();
    fs::remove_file(site.path("state/operator.toml")).unwrap();
    fs::write(site.path("state/registry.db"), "").unwrap();
    assert_eq!(site.state().hub_secret().public(), site.credential("amr.toml").hub_key);
    assert_eq!(site.names(), ["operator"]);
}

#[test]
fn a_lost_or_damaged_file_is_reported_and_never_replaced() {
    let site = Site::with_robot();
    let another_key = PublicKey([1; 32]).to_string();
    for file in ["hub.key", "registry.db"] {
        let (path, cause) = (site.path("state").join(file), format!("{file}\" is missing or dam"));
        let original = fs::read(&path).unwrap();
        for damage in [b"", &original[..20], &[0xff; 5000], another_key.as_bytes()] {
            fs::write(&path, damage).unwrap();
            site.fails("enroll b --out b.toml", &cause);
            assert_eq!(fs::read(&path).unwrap(), damage);
        }
        fs::remove_file(&path).unwrap();
        site.fails("enroll b --out b.toml", &cause);
        assert!(!path.exists());
        fs::write(&path, original).unwrap();
    }
    assert_eq!(site.names(), ["amr", "operator"]);
}

#[test]
fn a_newer_schema_is_refused() {
    let site = Site::with_robot();
    let connection = rusqlite::Connection::open(site.path("state/registry.db")).unwrap();
    connection.pragma_update(None, "user_version", 999).unwrap();
    site.fails("revoke amr", "has schema 999");
}

#[test]
fn an_unusable_state_directory_is_reported() {
    let site = Site::new();
    fs::write(site.path("file"), "").unwrap();
    site.fails("enroll a --out a.toml --state-dir file", "not a directory");
    site.fails("enroll a --out a.toml --state-dir file/below", "--state-dir");

    fs::create_dir(site.path("state")).unwrap();
    fs::set_permissions(site.path("state"), Permissions::from_mode(0o000)).unwrap();
    // Root reads anything, and another user may not reach the build directory. A child process
    // copies the binary, so that no thread here forks with it open for writing.
    assert_success(site.prepare("cp", "--").args([env!("CARGO_BIN_EXE_flowhub"), "flowhub"]));
    for line in ["enroll a --out a.toml", "serve --listen 127.0.0.1:0 --http off"] {
        let mut command = site.prepare(site.path("flowhub"), line);
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY);
        }
        assert_failure(&mut command, "Permission denied");
        assert_failure(&mut command, "--state-dir");
    }
    fs::set_permissions(site.path("state"), Permissions::from_mode(0o700)).unwrap();
}

#[test]
fn an_empty_state_directory_is_made_private() {
    let site = Site::new();
    fs::create_dir(site.path("state")).unwrap();
    site.succeeds("enroll amr --out amr.toml");
    assert_eq!(mode(site.path("state")), 0o700);
}

#[test]
#[ignore = "needs root"]
fn as_root_new_files_belong_to_the_directorys_owner() {
    let site = Site::new();
    fs::create_dir(site.path("state")).unwrap();
    chown(site.path("state"), Some(NOBODY), None).expect("this test needs root");
    site.succeeds("enroll amr --out amr.toml");
    assert_eq!(mode(site.path("state")), 0o700);
    let owner = |name| fs::metadata(site.path(name)).unwrap().uid();
    let files = ["state/hub.key", "state/registry.db", "state/operator.toml"];
    assert_eq!(files.map(owner), [NOBODY; 3]);
}

#[test]
fn nothing_is_enrolled_if_the_file_cannot_be_written() {
    let site = Site::new();
    fs::write(site.path("taken"), "precious").unwrap();
    site.fails("enroll a --out taken", "already exists");
    site.fails("enroll a --out state", "already exists");
    site.fails("enroll a --out absent/a.toml", "cannot write");
    assert_eq!(fs::read_to_string(site.path("taken")).unwrap(), "precious");
    assert_eq!(site.names(), ["operator"]);
    assert_eq!(fs::read_dir(&site.0).unwrap().count(), 2);
}

#[test]
fn reserved_and_odd_names_are_refused() {
    let site = Site::new();
    let long = "x".repeat(65);
    let odd = [
        ("", "empty"),
        ("..", "not names"),
        ("-a", "cannot start"),
        ("a/b", "'/'"),
        ("a*b", "'*'"),
        ("rôbot", "'ô'"),
        ("a\n\x1b[2J", r"'\n'"),
        (&long, "longer than 64"),
        ("operator", "local credential"),
    ];
    for (name, cause) in odd.into_iter().chain(RESERVED_NAMES.map(|name| (name, "itself"))) {
        assert_failure(site.command("enroll --out a.toml --").arg(name), cause);
    }
    site.fails("enroll a --out a.toml --role admin", "robot, observer or operator");
    site.fails("enroll a", "--out <PATH>");
    assert_eq!(site.names(), ["operator"]);
}

#[test]
fn a_closed_stdout_ends_quietly() {
    let site = Site::with_robot();
    let (_, writer) = std::io::pipe().unwrap();
    let output = site.command("revoke amr").stdout(writer).output().unwrap();
    let notes = String::from_utf8_lossy(&output.stderr);
    let is_quiet = notes.lines().all(|line| line.starts_with("no hub is running"));
    assert!(output.status.success() && is_quiet, "{output:?}");
    assert!(site.lookup(site.key("amr.toml")).revoked);
}

/// From 3.7.0 to 3.51.2, connections that write and checkpoint at once could damage a database.
#[test]
fn the_bundled_sqlite_is_past_its_fault_in_wal_mode() {
    assert!(rusqlite::version_number() >= 3_051_003, "SQLite {}", rusqlite::version());
}

#[test]
fn only_the_command_names_that_came_into_use_last_are_kept() {
    let site = Site::new();
    let registry = site.state().registry().unwrap();
    for (name, instances) in [("/a", [1, 2]), ("/b", [3, 4]), ("/b", [4, u64::MAX]), ("/c", [5, 6])]
    {
        registry.commanders().save([(name, &instances[..])], 2).unwrap();
    }
    let kept = [("/b".to_string(), vec![4, u64::MAX]), ("/c".to_string(), vec![5, 6])];
    assert_eq!(registry.commanders().list().unwrap(), kept);
}
