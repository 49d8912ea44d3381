//! A server that the generator has started, measured from outside so that all are measured alike.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use flowhub::engine::cpu::confine;

use super::ServerSample;
use crate::threads::on_own_thread;

/// Time for a server that watches its stdin to clean up, before it is killed.
const GRACE: Duration = Duration::from_secs(3);

pub struct Process {
    name: &'static str,
    child: Mutex<Child>,
}

impl Process {
    /// Starts `command` on `cpus`. On drop it is killed, after a moment if its stdin is a pipe.
    pub fn start(
        name: &'static str,
        command: &mut Command,
        cpus: &[usize],
    ) -> anyhow::Result<Process> {
        // A process inherits the CPUs of the thread that starts it.
        let child = on_own_thread(|| confine(cpus).and_then(|()| command.spawn()));
        let child = child.with_context(|| format!("cannot start {name}"))?;
        Ok(Process { name, child: Mutex::new(child) })
    }

    /// Runs the generator again, and returns the line that it prints once it is serving. It ends
    /// when its stdin closes, so it cleans up however the generator ends.
    pub fn start_own(
        name: &'static str,
        arguments: &[String],
        cpus: &[usize],
    ) -> anyhow::Result<(Process, String)> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let process = Process::start(name, &mut command, cpus)?;
        let mut line = String::new();
        let stdout = process.child().stdout.take().expect("it was piped");
        BufReader::new(stdout).read_line(&mut line)?;
        ensure!(line.pop() == Some('\n'), "{name} did not start");
        Ok((process, line))
    }

    pub fn check(&self) -> anyhow::Result<()> {
        match self.child().try_wait()? {
            Some(status) => bail!("{} ended during the run ({status})", self.name),
            None => Ok(()),
        }
    }

    /// CPU time and memory.
    pub fn sample(&self) -> anyhow::Result<ServerSample> {
        let directory = format!("/proc/{}", self.child().id());
        let field = |path: String, index: usize| -> Option<u64> {
            std::fs::read_to_string(path).ok()?.split(' ').nth(index)?.parse().ok()
        };
        let mut sample = ServerSample::default();
        for task in std::fs::read_dir(format!("{directory}/task"))? {
            let thread: u64 = task?.file_name().to_string_lossy().parse()?;
            let nanos = field(format!("{directory}/task/{thread}/schedstat"), 0);
            sample.thread_cpu_ns.extend(nanos.map(|nanos| (thread, nanos)));
        }
        sample.cpu_ns = sample.thread_cpu_ns.values().sum();
        ensure!(sample.cpu_ns > 0, "this kernel gives no CPU time in {directory}/schedstat");
        let pages = field(format!("{directory}/statm"), 1).context("cannot read its memory")?;
        sample.resident_bytes = pages * rustix::param::page_size() as u64;
        Ok(sample)
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let (mut child, began) = (self.child(), Instant::now());
        let watches_stdin = child.stdin.take().is_some();
        while watches_stdin && began.elapsed() < GRACE && matches!(child.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_millis(10));
        }
        _ = child.kill();
        _ = child.wait();
    }
}

/// The other side of [`Process::start_own`]: prints the line, and returns when it is time to end.
pub fn announce_and_wait(line: impl std::fmt::Display) -> std::io::Result<()> {
    flowhub::cli::terminal::print(line)?;
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink()).map(drop)
}
