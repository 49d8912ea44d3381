//! `links` and `--link`. No test depends on whether the hub meets a target.

use serde_json::Value;

use super::{PATIENT, Sandbox, number};

#[test]
fn rows_are_listed_and_chosen_by_words_of_their_names() {
    let sandbox = Sandbox::new();
    let rows = &sandbox.json("links --list rtt600-loss5")["rows"];
    assert_eq!([&rows[0]["name"], &rows[1]["name"]], ["rtt600-loss5-up", "rtt600-loss5-down"]);
    sandbox.fails("links cubik-up", 1, "cubic-up");
}

#[test]
#[ignore = "needs user namespaces and /dev/net/tun"]
fn a_row_is_held_to_the_rate_of_its_link_and_decides_the_exit_code() {
    let output = Sandbox::new().run("links rtt20-loss0-down --duration 1s --json");
    let json: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let row = &json["rows"][0];
    assert_eq!(output.status.code(), Some(if row["met"] == true { 0 } else { 3 }), "{output:?}");
    assert_eq!(row["figures"][0]["measure"], "goodput");
    // A stall of a loaded machine can move some deliveries into the measured time.
    assert!((1.0..150.0).contains(&number(row, "/figures/0/value")), "{row}");
}

#[test]
#[ignore = "needs user namespaces, /dev/net/tun and every peer"]
fn udp_and_tcp_cross_the_link_once_between_a_robot_and_a_console() {
    let sandbox = Sandbox::with(PATIENT);
    // TLS only adds round trips to joining.
    let peers = super::comparing::peers();
    let peers = Vec::from_iter(peers.split(',').filter(|peer| !peer.ends_with("-tls")));
    let against = peers.join(",");
    let json =
        sandbox.json(&format!("compare s.toml --against {against} --repeats 1 --link rtt=400ms"));
    assert!(json["configuration"]["link"].as_str().unwrap().starts_with("rtt=400ms,"));
    for server in peers.into_iter().chain(["flowhub"]) {
        let least = number(&json, &format!("/workloads/0/servers/{server}/runs/0/latency_us/min"));
        assert!((199e3..399e3).contains(&least), "{server}: {least}");
    }
    sandbox.fails("run --link rtt=40", 2, "with its unit");
    sandbox.fails("run --link rtt=40ms --hub 127.0.0.1:1", 1, "leave out --hub");
}
