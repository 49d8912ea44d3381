//! The machine that the generator ran on.

use serde::Serialize;

use crate::load::Placement;

#[derive(Clone, Debug, Serialize)]
pub struct Host {
    pub cpu_model: Option<String>,
    /// Those that the generator was allowed to use.
    pub cpus: usize,
    pub memory_bytes: Option<u64>,
    pub kernel: Option<String>,
    pub rmem_max_bytes: Option<u64>,
    pub release_build: bool,
}

impl Host {
    pub fn read(placement: &Placement) -> Host {
        let memory = field("/proc/meminfo", "MemTotal");
        let kibibytes = memory.and_then(|text| text.trim_end_matches(" kB").parse::<u64>().ok());
        let server_cpus = if placement.is_shared() { 0 } else { placement.server_cpus.len() };
        Host {
            cpu_model: field("/proc/cpuinfo", "model name"),
            cpus: server_cpus + placement.load_cpus.len(),
            memory_bytes: kibibytes.map(|count| count << 10),
            kernel: read("/proc/sys/kernel/osrelease"),
            rmem_max_bytes: read("/proc/sys/net/core/rmem_max").and_then(|text| text.parse().ok()),
            release_build: !cfg!(debug_assertions),
        }
    }
}

fn read(path: &str) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}

fn field(path: &str, name: &str) -> Option<String> {
    let text = read(path)?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|field| field.0.trim() == name).map(|field| field.1.trim().into())
}
