//! `examples/r2r.rs`, run as a newcomer would.

use std::path::Path;

/// It takes seconds, so it is not held to the patience that other processes are.
fn run(transport: &str) -> String {
    let program = Path::new(env!("CARGO_BIN_EXE_flowhub")).with_file_name("examples").join("r2r");
    let output = std::process::Command::new(program).arg(transport).output();
    let output = output.expect("run `cargo build --examples` first, or a plain `cargo test`");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    for line in [
        "registered: the lifter is 16385 and the carrier is 16386",
        "function query: 16385 can lift",
        r#"encrypted transfer: the lifter holds b"1.20 m""#,
        r#"retrieve: the carrier reads b"1.20 m""#,
        r#"alarm: the operator sees "0x1001: the mast is stuck" from 16385"#,
        "upgrade: the lifter has all 10000000 bytes",
    ] {
        assert!(text.contains(line), "no {line:?} in:\n{text}");
    }
    text
}

#[test]
fn two_units_go_through_every_step_over_udp_with_a_tenth_lost() {
    let text = run("udp");
    let last_line = text.lines().last().unwrap();
    let counts: Vec<f64> = last_line.split(' ').filter_map(|word| word.parse().ok()).collect();
    assert!((0.08..0.12).contains(&(counts[0] / counts[1])), "{last_line}");
}

#[test]
fn two_units_go_through_every_step_over_tcp() {
    run("tcp");
}
