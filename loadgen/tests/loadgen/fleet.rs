//! A load spread over several hubs.

use std::io::Write;

use crate::{PATIENT, Sandbox, number};

#[test]
fn a_load_spread_over_three_hubs_is_delivered_whole() {
    let sandbox = Sandbox::with(PATIENT);
    sandbox.fails("run s.toml --spread", 1, "--hub ADDR,ADDR");
    let run = "PATH=/usr/local/bin:/usr/bin exec \"$0\" run s.toml --hub-count 3 --json";
    let output = sandbox.shell(run).output().unwrap();
    if String::from_utf8_lossy(&output.stderr).contains("apt-get install nats-server")
        && std::env::var_os("FLOWHUB_REQUIRE_NATS").is_none()
    {
        _ = writeln!(std::io::stderr(), "skipped a load on three hubs: needs nats-server");
        return;
    }
    assert!(output.status.success(), "{output:?}");
    let run: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        [number(&run, "/delivered"), number(&run, "/lost")],
        [2.0 * number(&run, "/sent"), 0.0]
    );
    assert!(number(&run, "/sent") > 0.0 && run.to_string().contains("3 hubs"));
}
