//! Scopes on joined hubs.

use std::collections::BTreeMap;

use flowhub::identity::{Enrollment, Terms};
use flowhub::{Qos, RefusalCode, Role, SubscribeOptions};
use flowhub_test_support::process::{PATIENCE, connect, eventually};
use serde_json::Value;

use crate::sharing::Visitor;
use crate::{Fleet, await_status};

/// Whether 0.1.0 would admit each name: it reads only `identity` records, ignores the fields that
/// it does not know, and lets a revocation win.
fn admitted_by_the_first_release(visitor: &Visitor) -> BTreeMap<String, bool> {
    let mut admitted = BTreeMap::new();
    for value in visitor.values() {
        let Ok(signed) = serde_json::from_slice::<Value>(&value) else { continue };
        let record: Value = serde_json::from_str(signed["record"].as_str().unwrap()).unwrap();
        if let Some(name) = record["identity"]["name"].as_str() {
            *admitted.entry(name.into()).or_insert(true) &= record["identity"]["revoked"] == false;
        }
    }
    admitted
}

#[test]
#[ignore = "needs nats-server"]
fn a_scope_holds_on_every_hub_and_shuts_its_key_out_of_older_ones() {
    let fleet = Fleet::start(1, 2, &[]);
    let (state, files) = (fleet.hubs[0].state(), tempfile::tempdir().unwrap());
    let robots = ["a-1", "b-1"].map(|name| fleet.client(0, name, Role::Robot));
    let _flows = robots.each_ref().map(|it| it.publisher("odometry", Qos::reliable()).unwrap());
    let terms = Terms { scope: "a-*".parse().ok(), ..Terms::default() };
    let acme = Enrollment { terms, ..Enrollment::new("acme", Role::Operator) };
    let acme =
        state.enroll_client(&acme, vec!["hub:1".into()], &files.path().join("acme")).unwrap();
    let (acme, later) = (connect(&fleet.on(1, acme)), fleet.client(1, "later", Role::Operator));

    let exists = |name: &str| acme.subscribe_with(name, SubscribeOptions::new().must_exist());
    let _camera = robots[1].publisher("camera", Qos::reliable()).unwrap();
    assert_eq!(exists("/*/camera").err().unwrap().code(), Some(RefusalCode::NoSuchFlow));
    exists("/*/odometry").unwrap();

    let code = || later.call("/b-1/dock", Value::Null, PATIENCE).unwrap_err().code();
    assert_eq!(code(), Some(RefusalCode::NoSuchOperation));
    fleet.hubs[0].run(&["limit", "later", "--robots", "a-*"]).success();
    eventually("the scope", || (code() == Some(RefusalCode::Forbidden)).then_some(()));
    let visitor = Visitor::new(&fleet.nats);
    let expected = [("a-1", true), ("b-1", true), ("later", false)].map(|it| (it.0.into(), it.1));
    eventually("the withdrawal", || {
        (admitted_by_the_first_release(&visitor) == expected.clone().into()).then_some(())
    });

    fleet.hubs[1].run(&["limit", "later", "--robots", "b-*"]).success();
    eventually("the change", || {
        let scope = state.last_enrollment("later").unwrap().terms.scope;
        (scope == "b-*".parse().ok()).then_some(())
    });
    fleet.hubs[1].run(&["revoke", "later"]).success();
    eventually("the revocation", || state.last_enrollment("later").unwrap().revoked.then_some(()));
    await_status(&fleet.hubs[0], "agreement", |it| it["problems"] == serde_json::json!([]));
}

#[test]
#[ignore = "needs nats-server"]
fn a_key_that_was_announced_on_one_hub_takes_its_place_on_another() {
    let fleet = Fleet::start(1, 2, &[]);
    let (old, secret) =
        (fleet.enroll("a-1", Role::Robot), flowhub::identity::SecretKey::generate());
    let params = serde_json::json!({ "public_key": secret.public() });
    connect(&old).call("/hub/rekey", params, PATIENCE).unwrap();
    connect(&fleet.on(1, flowhub::Credential { secret: secret.clone(), ..old.clone() }));
    let registry = fleet.hubs[0].state().registry().unwrap();
    let revoked = |key| registry.lookup(&key).unwrap().map(|it| it.revoked);
    eventually("the new key", || (revoked(secret.public()) == Some(false)).then_some(()));
    assert_eq!(revoked(old.secret.public()), Some(true));
}
