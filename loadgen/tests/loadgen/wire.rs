//! `--wire`, and `capacity` with and without it.

use super::{PATIENT, Sandbox, number};

const SEARCH: &str = "capacity s.toml --max-robots 4 --trial 100ms --duration 200ms";

#[test]
#[ignore = "needs user namespaces, two CPUs and nats-server"]
fn every_server_is_behind_an_ethernet_and_is_charged_for_receiving() {
    // Lone datagrams and runs of them take different ways out of the generator.
    let cameras = "[[robot]]\nname = 'camera'\n\
                   flow = [{ name = 'pose', rate = 10, size = 30000, ttl = '60s' }]";
    let sandbox = Sandbox::with(format!("{PATIENT}{cameras}"));
    let json = sandbox.json("compare s.toml --wire --repeats 1 --against sealed-floor,nats");
    assert_eq!(json["configuration"]["wire"], true);
    for server in ["flowhub", "sealed-floor", "nats"] {
        let run = &json["workloads"][0]["servers"][server]["runs"][0];
        assert_eq!((number(run, "/delivered"), number(run, "/lost")), (246.0, 0.0), "{server}");
        assert!(number(run, "/hub/interrupt_cores") < number(run, "/hub/cpu_cores"));
        let [bytes, packets] =
            ["bytes", "packets"].map(|it| number(run, &format!("/network/{it}_out_per_second")));
        assert!(server == "nats" || bytes / packets <= 1472.0, "{server}: {run}");
    }
    let json = sandbox.json("run s.toml --wire --link rtt=100ms");
    assert!(number(&json, "/latency_us/min") >= 49e3 && json["hub"]["interrupt_cores"].is_f64());
}

#[test]
#[ignore = "needs user namespaces and two CPUs"]
fn capacity_uses_the_wire_by_default() {
    let json = Sandbox::with(PATIENT).json(SEARCH);
    assert!(json["configuration"]["wire"] == true && json["optimism"].is_null(), "{json}");
}

#[test]
fn without_a_wire_capacity_says_that_it_is_optimistic() {
    let sandbox = Sandbox::with(PATIENT);
    let json = sandbox.json(&format!("{SEARCH} --no-wire"));
    assert!(json["configuration"]["wire"] == false && json["optimism"].is_string());

    // The generator inherits this thread's CPUs.
    flowhub::engine::cpu::confine(&flowhub::engine::cpu::allowed().unwrap()[..1]).unwrap();
    let printed = String::from_utf8(sandbox.run(SEARCH).stdout).unwrap();
    assert!(
        printed.contains("is optimistic") && printed.contains("another for the load"),
        "{printed}"
    );
    sandbox.fails("run --wire --hub 127.0.0.1:1", 1, "leave out --hub");
}
