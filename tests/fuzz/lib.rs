//! The fuzz targets. `run.sh` runs them under libFuzzer, and the load generator's tests run each
//! for a moment.

mod behind_hub;
mod behind_link;
pub mod behind_node;
mod files;
mod input;
pub mod loadgen;
mod r2r_wire;
mod wire;

pub struct Target {
    pub name: &'static str,
    /// Panics on a finding.
    pub run: fn(&[u8]),
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 7] = [
    Target { name: "wire", run: wire::run, seeds: wire::seeds },
    Target { name: "r2r_wire", run: r2r_wire::run, seeds: r2r_wire::seeds },
    Target { name: "files", run: files::run, seeds: files::seeds },
    Target { name: "hub", run: behind_hub::run, seeds: behind_hub::seeds },
    Target { name: "link", run: behind_link::run, seeds: behind_link::seeds },
    Target { name: "node", run: behind_node::run, seeds: behind_node::seeds },
    Target { name: "loadgen", run: loadgen::run, seeds: loadgen::seeds },
];

/// An input that once left the node above its baseline.
pub const LATE_DATAGRAM: &[u8] = include_bytes!("findings/node-late-datagram");
