// The root of both crates that run the targets: the test, and the libFuzzer program. The
// simulators' modules expect to be there.

#[allow(dead_code)]
#[path = "../sim/apps.rs"]
mod apps;
#[allow(dead_code)]
#[path = "../sim/hub.rs"]
mod hub;
#[path = "../sim/link.rs"]
mod link;
#[path = "../sim/oracle.rs"]
mod oracle;
#[allow(dead_code)]
#[path = "../sim/raw.rs"]
mod raw;
#[allow(dead_code)]
#[path = "../sim/world.rs"]
mod world;
#[allow(dead_code)]
#[path = "../r2r"]
mod r2r {
    pub mod raw;
    pub mod world;
}

mod behind_hub;
mod behind_link;
mod behind_node;
mod files;
mod input;
mod r2r_wire;
mod wire;

struct Target {
    name: &'static str,
    /// Panics on a finding.
    run: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
}

const TARGETS: [Target; 6] = [
    Target { name: "wire", run: wire::run, seeds: wire::seeds },
    Target { name: "r2r_wire", run: r2r_wire::run, seeds: r2r_wire::seeds },
    Target { name: "files", run: files::run, seeds: files::seeds },
    Target { name: "hub", run: behind_hub::run, seeds: behind_hub::seeds },
    Target { name: "link", run: behind_link::run, seeds: behind_link::seeds },
    Target { name: "node", run: behind_node::run, seeds: behind_node::seeds },
];

const fn ms(count: u64) -> std::time::Duration {
    std::time::Duration::from_millis(count)
}
