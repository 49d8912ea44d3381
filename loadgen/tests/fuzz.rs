//! The fuzz targets, each run for a moment on its seeds and on damaged copies of them.
//! `tests/fuzz/run.sh` runs them under libFuzzer.

use flowhub_fuzz_targets::{LATE_DATAGRAM, TARGETS, Target, behind_node};

const SAMPLES: usize = 12;

#[test]
fn every_target_takes_its_seeds_whole_and_damaged() {
    let mut random = fastrand::Rng::with_seed(1);
    for Target { name, run, seeds } in TARGETS {
        let seeds = seeds();
        for (index, seed) in seeds.iter().enumerate().step_by(seeds.len().div_ceil(SAMPLES)) {
            println!("seed {index} of {name}");
            run(seed);
            let mut damaged = seed.clone();
            damaged[random.usize(..seed.len())] = random.u8(..);
            run(&damaged);
        }
    }
}

#[test]
fn a_datagram_for_a_unit_that_has_gone_leaves_the_node_at_its_baseline() {
    behind_node::run(LATE_DATAGRAM);
}
