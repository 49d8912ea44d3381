//! systemd's watchdog, with one thread of the hub stopped as a debugger would stop it.
#![allow(unsafe_code, reason = "only ptrace stops a single thread")]

use std::os::unix::net::UnixDatagram;
use std::ptr::null_mut;
use std::time::Duration;

use flowhub_test_support::process::{PATIENCE, Process, isolated};

use crate::Site;

/// Dropping it lets the thread go on.
struct Stopped(libc::pid_t);

impl Stopped {
    fn thread(hub: &Process, name: &str) -> Stopped {
        let threads = std::fs::read_dir(format!("/proc/{}/task", hub.id())).unwrap().flatten();
        let mut ids = threads.filter_map(|thread| {
            let found = std::fs::read_to_string(thread.path().join("comm")).ok()?;
            thread.file_name().to_str()?.parse::<i32>().ok().filter(|_| found.trim() == name)
        });
        let id = ids.next().unwrap_or_else(|| panic!("the hub has no thread {name}"));
        // SAFETY: None of these calls is given memory to read or write.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_SEIZE, id, 0usize, 0usize), 0);
            assert_eq!(libc::ptrace(libc::PTRACE_INTERRUPT, id, 0usize, 0usize), 0);
            assert_eq!(libc::waitpid(id, null_mut(), libc::__WALL), id);
        }
        Stopped(id)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // SAFETY: The call is given no memory to read or write.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn any_thread_that_hangs_stops_the_watchdog_being_fed() {
    let site = Site::new();
    let socket = UnixDatagram::bind(site.path("notify")).unwrap();
    let is_fed_within = |time| {
        socket.set_read_timeout(Some(time)).unwrap();
        let mut buffer = [0; 4096];
        let mut is_feed =
            || Some(socket.recv(&mut buffer).ok()? > 0 && buffer.starts_with(b"WATCH"));
        std::iter::from_fn(&mut is_feed).any(|is_feed| is_feed)
    };
    let mut command = isolated("sh", &site.path("state"));
    let script =
        r#"WATCHDOG_PID=$$ exec "$0" serve --listen 127.0.0.1:0 --r2r 127.0.0.1:0 --shards 1"#;
    command.args(["-c", script, env!("CARGO_BIN_EXE_flowhub")]);
    command.env("NOTIFY_SOCKET", site.path("notify")).env("WATCHDOG_USEC", "400000");
    let hub = Process::start(command);

    for name in ["registry", "state-writer", "observer", "r2r", "control", "shard-0"] {
        assert!(is_fed_within(PATIENCE), "before {name} is stopped");
        let _stopped = Stopped::thread(&hub, name);
        // A roll call that the thread has answered already may still end.
        let feeds = (0..4).take_while(|_| is_fed_within(Duration::from_secs(1))).count();
        assert!(feeds < 4, "{name} hangs unnoticed");
    }
}
