//! Reading `/proc` and `/sys`, where anything may be missing.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

/// Higher than the kernel's own limit on CPU numbers.
const MOST_CPUS: usize = 1 << 16;

pub struct Host {
    root: PathBuf,
}

impl Host {
    /// `root` is `/`, except in tests.
    pub fn new(root: impl Into<PathBuf>) -> Host {
        Host { root: root.into() }
    }

    pub fn has_interface(&self, name: &str) -> bool {
        self.list("sys/class/net").iter().any(|found| found == name)
    }

    pub fn lacks_cpu(&self, cpu: usize) -> bool {
        let online = self.cpus("sys/devices/system/cpu/online");
        !online.is_empty() && !online.contains(&cpu)
    }

    pub(super) fn exists(&self, path: &str) -> bool {
        self.root.join(path).exists()
    }

    pub(super) fn text(&self, path: &str) -> Option<String> {
        Some(std::fs::read_to_string(self.root.join(path)).ok()?.trim().into())
    }

    pub(super) fn number(&self, path: &str) -> Option<u64> {
        self.text(path)?.parse().ok()
    }

    pub(super) fn sysctl(&self, name: &str) -> Option<u64> {
        self.number(&format!("proc/sys/{}", name.replace('.', "/")))
    }

    /// A list such as `0-3,8`. The kernel writes an empty one as nothing, or as `(null)`.
    pub(super) fn cpus(&self, path: &str) -> BTreeSet<usize> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(MOST_CPUS))
        };
        self.text(path).unwrap_or_default().split(',').filter_map(range).flatten().collect()
    }

    /// The names in a directory, sorted.
    pub(super) fn list(&self, path: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.root.join(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
        names.sort_unstable();
        names
    }

    /// `None` if it is not installed, and empty if the driver has no answer. It lives in `sbin`,
    /// which is on few users' paths, yet anyone may ask it to show settings.
    pub(super) fn ethtool(&self, query: &str, interface: &str) -> Option<String> {
        let places = ["usr/sbin/ethtool", "sbin/ethtool", "usr/bin/ethtool"];
        let program = places.into_iter().find(|place| self.exists(place))?;
        let output =
            Command::new(self.root.join(program)).args([query, interface]).output().ok()?;
        Some(String::from_utf8_lossy(&output.stdout).into())
    }
}

/// As the kernel writes a list, and `taskset` reads one.
pub(super) fn cpu_list(cpus: &BTreeSet<usize>) -> String {
    let cpus: Vec<_> = cpus.iter().copied().collect();
    let runs = cpus.chunk_by(|first, second| first + 1 == *second).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
