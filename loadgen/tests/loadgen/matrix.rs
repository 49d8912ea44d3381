//! `compare matrix` and `chart`. No test depends on whether the hub meets a target.

use serde_json::Value;

use crate::{Sandbox, number};

#[test]
fn rows_are_listed_and_a_seed_adds_some() {
    let sandbox = Sandbox::new();
    let count = |flags| sandbox.json(&format!("compare matrix --list {flags}"))["rows"].clone();
    let [fixed, seeded] = ["", "--seed 1"].map(|flags| count(flags).as_array().unwrap().len());
    assert_eq!(seeded, fixed + 5);
    sandbox.fails("compare matrix --rows fanuot", 1, "fanout");
    sandbox.fails("compare matrix --robots 5", 1, "its own shape");
    sandbox.fails("compare fleet --rows fleet", 1, "compare matrix");
}

#[test]
fn a_row_without_its_peers_is_not_judged() {
    let line = "FLOWHUB_PEER_PATH=$PWD \"$0\" compare matrix --rows stream-16B,stream-64B \
                --duration 100ms --repeats 1 --check --out o";
    let sandbox = Sandbox::new();
    let output = sandbox.shell(line).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.code(), Some(3), "{output:?}");
    assert!(printed.contains("against the best peer: no figure, short of 4.00×"), "{printed}");
    assert!(printed.contains("apt install redis-server"));
    sandbox.fails("chart o/report.json", 1, "no row has a peer's figure");
    sandbox.fails("chart o/report.html", 1, "is not the JSON");
}

#[test]
#[ignore = "needs user namespaces, /dev/net/tun, nats-server and openssl"]
fn the_worst_lead_comes_first_and_the_chart_is_drawn_from_the_json() {
    let sandbox = Sandbox::new();
    let output = sandbox.run(
        "compare matrix --rows small,stream-1KiB,stream-1200B,lossy-commands --repeats 2 \
         --against nats,nats-tls,floor --duration 300ms --warm-up 10ms --out o",
    );
    assert!(output.status.success(), "{output:?}");
    let report: Value = serde_json::from_str(&sandbox.read("o/report.json")).unwrap();
    let mut rows = report["rows"].as_array().unwrap().clone();

    let median = |row, server, measure| {
        number(&report, &format!("/workloads/{row}/servers/{server}/{measure}/median"))
    };
    let (messages, bytes) = ("delivered_per_second", "delivered_bytes_per_second");
    let leads = [
        median(2, "flowhub", messages) / median(2, "nats", messages),
        median(2, "flowhub", messages) / median(2, "nats-tls", messages),
        median(2, "flowhub", bytes) / median(1, "flowhub", bytes),
    ];
    for (check, lead) in rows[2]["checks"].as_array().unwrap().iter().zip(leads) {
        assert!((number(check, "/lead") / lead - 1.0).abs() < 1e-9, "{check}");
        assert_eq!(check["verdict"] == "met", lead >= number(check, "/target"));
    }
    let rounds =
        |server| report["workloads"][0]["servers"][server]["runs"].as_array().unwrap().len();
    assert_eq!(["flowhub", "nats", "floor"].map(rounds), [2, 2, 1]);
    assert!(number(&rows[3], "/flowhub/value") >= 30_000.0);

    rows.sort_by(|a, b| {
        number(a, "/over_best_peer/lead").total_cmp(&number(b, "/over_best_peer/lead"))
    });
    let printed = String::from_utf8_lossy(&output.stdout);
    let table = printed.lines().skip_while(|line| !line.starts_with("Row ")).skip(1);
    for (line, row) in table.zip(&rows) {
        assert_eq!(line.split(' ').next(), row["name"].as_str());
    }
    let drawn = sandbox.run("chart o/report.json o/report.json").stdout;
    assert_eq!(String::from_utf8(drawn).unwrap(), sandbox.read("o/leads.svg"));
    let table = String::from_utf8(sandbox.run("chart --markdown o/report.json").stdout).unwrap();
    assert!(table.lines().count() == 6 && table.contains("| Stream of 1,200 B |"), "{table}");
    assert!(table.lines().all(|line| line.matches('|').count() == 11), "{table}");
}
