//! Runs the target that `FUZZ_TARGET` names, after writing its seeds into `FUZZ_CORPUS`, if set.

#![no_main]

use flowhub_fuzz_targets::{TARGETS, Target};

static TARGET: std::sync::LazyLock<&Target> = std::sync::LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET must name a target")
});

fn write_seeds() {
    let Some(corpus) = std::env::var_os("FUZZ_CORPUS") else { return };
    for (index, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(std::path::Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| (TARGET.run)(input));
