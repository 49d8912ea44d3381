//! Keys that their holders make, and what a restored backup keeps of later revocations.

use std::os::unix::fs::PermissionsExt;

use flowhub::identity::SecretKey;
use flowhub::{Client, Credential, Event, Qos, RefusalCode};
use flowhub_test_support::process::{PATIENCE, Signal, connect, eventually};
use serde_json::json;

use crate::Site;
use crate::scopes::Shared;

fn has_disconnected(client: &Client) -> bool {
    std::iter::from_fn(|| client.try_next_event()).any(|it| matches!(it, Event::Disconnected(_)))
}

#[test]
fn a_client_replaces_its_key_and_its_programs_stay_connected_and_come_back() {
    let mut shared = Shared::start("");
    let path = shared.site.path("acme.toml");
    let old = std::fs::read_to_string(&path).unwrap() + "# A note.\n";
    shared.site.write("old.toml", &old);
    shared.site.write("acme.toml", &old);
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();

    shared.acme.replace_key().unwrap();
    shared.run_as_acme("rotate").success();
    shared.acme.replace_key().unwrap();
    assert!(std::fs::read_to_string(&path).unwrap().ends_with("# A note.\n"));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    shared.run("ping --credential old.toml").fails_with(&["revoked"]);
    shared.run_as_acme("call /b-1/dock").fails_with(&["outside its scope"]);

    // Once this has reached the connection, the hub has read the registry since the new keys.
    shared.run("limit acme --robots b-1").success();
    eventually("the scope", || shared.acme.publisher("/b-1/goal", Qos::reliable()).ok());
    assert!(!has_disconnected(&shared.acme));
    let stale = json!({ "public_key": SecretKey::generate().public() });
    assert!(shared.acme.call("/hub/rekey", stale, PATIENCE).is_err());

    shared.hub.process.signal(Signal::TERM);
    shared.hub.restart();
    eventually("its return", || shared.acme.call("/hub/holds", json!({}), PATIENCE).ok());
    shared.run("revoke acme").success();
    let is_revoked = || shared.acme.wait_connected(PATIENCE).err()?.code();
    assert_eq!(eventually("the revocation", is_revoked), RefusalCode::Revoked);
}

#[test]
fn a_robot_that_loses_power_half_way_connects_with_whichever_key_its_file_has() {
    let mut shared = Shared::start("");
    shared.run("enroll a-1 --out a-1.toml").success();
    let old = Credential::load(shared.site.path("a-1.toml")).unwrap();
    let announce =
        |client: &Client, key| client.call("/hub/rekey", json!({ "public_key": key }), PATIENCE);
    let [lost, written] = [(); 2].map(|()| SecretKey::generate());
    announce(&connect(&old), lost.public()).unwrap();
    announce(&connect(&old), written.public()).unwrap();
    for key in [old.hub_key, old.secret.public(), flowhub::identity::PublicKey([0; 32])] {
        assert!(announce(&connect(&old), key).is_err());
    }
    shared.hub.process.signal(Signal::KILL);
    shared.hub.restart();

    connect(&Credential { secret: written, ..old.clone() });
    for secret in [lost, SecretKey::from_bytes(*old.secret.as_bytes())] {
        let refused =
            Client::start(&Credential { secret, ..old.clone() }).unwrap().wait_connected(PATIENCE);
        assert_eq!(refused.unwrap_err().code(), Some(RefusalCode::Revoked));
    }
    shared.run("enroll load-* --out load.toml").success();
    shared.run("rotate --credential load.toml --as load-1").fails_with(&["for a pattern"]);
}

#[test]
fn an_operator_enrolls_a_key_whose_secret_it_never_sees() {
    let shared = Shared::start("");
    let hub_key = shared.run("identities --hub-key").success();
    let keygen = |file: &str| {
        let (hub_key, hub) = (hub_key.trim(), shared.hub.address);
        shared.run(&format!("keygen a-1 --hub-key {hub_key} --hub {hub} --out {file}")).success()
    };
    let [first, second] = ["first.toml", "second.toml"].map(|file| keygen(file).trim().to_owned());
    shared.run(&format!("enroll a-1 --public-key {first} --expires 1d")).success();
    shared.run("ping --credential first.toml").success();
    shared.run(&format!("enroll a-2 --public-key {first}")).fails_with(&["enrolled before"]);
    shared.run("enroll a-2 --public-key abc").fails_with(&["44 characters"]);
    assert!(shared.run(&format!("rekey a-1 --public-key {second}")).success().contains("until"));
    shared.run("ping --credential second.toml").success();
    shared.run("ping --credential first.toml").fails_with(&["revoked"]);
}

#[test]
fn a_restore_keeps_later_revocations_and_holds_or_says_that_it_could_not() {
    for way in ["--replace", "beside", "damaged"] {
        let site = Site::new();
        let before = "enroll gone --out 1;enroll moved --out 2;enroll acme --role operator --out 3;backup --out b";
        let after = "revoke gone;rekey moved --out 4;limit acme --robots gone;enroll late --out 5";
        before.split(';').chain(after.split(';')).for_each(|words| _ = site.run(words).success());
        let state = flowhub::registry::StateDir::open(site.path("state")).unwrap();
        let hold = flowhub::hub::operations::Operation::Hold;
        flowhub::server::holds::operate_on_disk(
            &state.registry().unwrap(),
            hold,
            &["moved".parse().unwrap()],
            "desk",
        )
        .unwrap();
        match way {
            "beside" => std::fs::rename(site.path("state"), site.path("state.old")).unwrap(),
            "damaged" => _ = site.write("state/registry.db", [7; 8192]),
            _ => site.run("restore 1 --replace").fails_with(&["damaged"]),
        }
        let restored = site.run(if way == "beside" { "restore b" } else { "restore b --replace" });
        restored.success();
        let listed = site.run("identities").success();
        let row = |name: &str| listed.lines().find(|row| row.starts_with(name)).unwrap();
        if way == "damaged" {
            assert!(
                restored.stderr.contains("no revocation or hold was kept")
                    && row("gone").contains("active")
            );
            continue;
        }
        assert!(restored.stderr.contains("revocations 2, holds 1"), "{}", restored.stderr);
        assert!(restored.stderr.contains("enrolled again: late"));
        let key = Credential::load(site.path("4")).unwrap().secret.public();
        assert!(row("moved").contains("held") && row("moved").contains(&format!("{key:.12}")));
        assert!(row("gone").contains("revoked") && row("acme").ends_with("gone"), "{listed}");
    }
}
