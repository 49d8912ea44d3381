//! The `r2r` profile, and scenarios like it.

use crate::{Sandbox, number};

const SMALL: &str = "--robots 6 --rate 50 --duration 400ms --warm-up 100ms";

#[test]
fn the_profile_times_round_trips_plain_encrypted_and_through_the_relay() {
    let sandbox = Sandbox::new();
    let json = sandbox.json(&format!("run r2r {SMALL} --shards 2 --out report"));
    let runs = [&json, &json["floor"], &json["other_runs"][0], &json["other_runs"][1]];
    assert_eq!(runs.map(|run| &run["target"]), ["R2R plain", "relay", "R2R 3DES", "R2R AES-GCM"]);
    for run in runs {
        assert_eq!([number(run, "/sent"), number(run, "/delivered")], [120.0; 2], "{run}");
        assert!(number(run, "/latency_us/p50") > 0.0);
    }
    // A request of 91 bytes and a reply of 28 grow by their envelopes.
    let [plain, relay, triple_des, aes_gcm] = runs.map(|run| {
        number(run, "/network/bytes_in_per_second") / number(run, "/network/packets_in_per_second")
    });
    assert!((plain - relay).abs() < 20.0 && plain + 10.0 < aes_gcm.min(triple_des), "{json}");
    assert!(number(&json, "/ratio_to_floor/cpu_per_delivery") > 0.0);
    assert!(sandbox.read("report/R2R-3DES-all.hgrm").contains("Total count    =          120"));
}

#[test]
fn split_transfers_arrive_over_a_lossy_link_where_the_relay_is_left_out() {
    let sandbox = Sandbox::with(
        r#"
        r2r = ["3des"]
        [[robot]]
        name = "unit"
        link = { loss_percent = 3 }
        flow = [{ name = "map", rate = 1, size = 3000 }]"#,
    );
    let json = sandbox.json(&format!("run s.toml {SMALL} --encryption plain"));
    assert_eq!((&json["target"], json["floor"].is_null()), (&"R2R plain".into(), true));
    assert_eq!(number(&json, "/delivered"), 120.0);
    assert!(number(&json, "/network/link_drops") > 0.0);
}

#[test]
fn what_cannot_run_over_r2r_is_named() {
    let sandbox = Sandbox::new();
    sandbox.fails("run r2r --robots 1", 1, "2 to 16383 units");
    sandbox.fails("run r2r --robots 20000", 1, "2 to 16383 units");
    sandbox.fails("run fleet --encryption 3des", 1, "--encryption is for R2R");
    sandbox.fails("capacity r2r", 1, "measure R2R with `run`");
}
