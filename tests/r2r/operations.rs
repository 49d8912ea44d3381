//! The operator's commands, and the flows of the bridge.

use flowhub::r2r::node::Config;
use flowhub::r2r::{Field, Permission, Reason, Request};
use flowhub_test_support::r2r::world::*;
use serde_json::{Value, json};

#[test]
fn set_get_and_delete_reach_a_unit_by_id_or_serial() {
    let (mut world, a, _) = World::pair();
    let serial = world.robot(a).config.secret.serial;
    let values =
        json!([{ "tag": "0x1001", "value": "é" }, { "tag": "0x2002", "value_base64": "AP8=" }]);
    world.operate("/r2r/set", json!({ "unit": serial, "fields": values })).unwrap();
    let tags = json!({ "unit": a.to_string(), "tags": ["0x1001", "0x2002"] });
    assert_eq!(world.operate("/r2r/get", tags.clone()), Ok(json!({ "id": a, "fields": values })));
    world.operate("/r2r/delete", tags.clone()).unwrap();
    assert_eq!(
        world.operate("/r2r/get", tags),
        Err("unit 16385: unsupported tag: 0x1001, 0x2002".into())
    );
}

#[test]
fn a_transfer_to_the_node_appears_as_a_flow() {
    let (mut world, a, _) = World::pair();
    world.request(a, Request::transfer(world.node, vec![Field::new(DATA, "21.5")])).unwrap();
    let serial = world.robot(a).config.secret.serial;
    let payload =
        json!({ "id": a, "serial": serial, "fields": [{ "tag": "0x1001", "value": "21.5" }] });
    assert_eq!(world.published.last(), Some(&("/r2r/16385/data".into(), payload)));
}

#[test]
fn bad_arguments_name_their_cause() {
    let (mut world, a, b) = World::pair();
    world.robot(b).unit.log_out();
    world.run_for(millis(20));
    let sum = sha256(b"abc");
    let piece = |total: usize, data| json!({ "sha256": sum, "total_bytes": total, "offset": 0, "data_base64": data });
    for (name, arguments, cause) in [
        ("/r2r/get", json!({ "unit": 5, "tags": ["0x1001"] }), "no unit \"5\""),
        ("/r2r/get", json!({ "unit": b, "tags": ["0x1001"] }), "offline"),
        ("/r2r/get", json!({ "unit": a, "tags": ["1001"] }), "like 0x1001"),
        ("/r2r/get", json!({ "unit": a, "tags": [] }), "at least one"),
        ("/r2r/get", json!({ "unit": a, "tags": ["0x1", "0x1"] }), "twice"),
        ("/r2r/get", json!({ "unit": a, "tags": ["0xE002"] }), "unsupported tag"),
        ("/r2r/set", json!({ "unit": a, "fields": [{ "tag": "0x1001" }] }), "value_base64"),
        (
            "/r2r/configure",
            json!({ "unit": a, "fields": [{ "tag": "0x1001", "value": "" }] }),
            "/r2r/set",
        ),
        (
            "/r2r/configure",
            json!({ "unit": a, "fields": [{ "tag": "0x1", "value": "" }] }),
            "read-only",
        ),
        ("/r2r/upload", piece(3, "YWJk"), "SHA-256"),
        ("/r2r/upload", piece(2, "YWJj"), "runs past"),
        ("/r2r/upload", piece(65 << 20, ""), "64 MiB"),
        ("/r2r/upgrade", json!({ "unit": a, "sha256": sum }), "/r2r/upload"),
        ("/r2r/alarms", json!({ "limit": 5000 }), "1000"),
        ("/r2r/reboot", Value::Null, "/r2r/get"),
    ] {
        let error = world.operate(name, arguments).unwrap_err();
        assert!(error.contains(cause), "{name}: {error}");
    }
    assert_eq!(world.control.footprint().held_bytes, 0);
}

#[test]
fn changed_rights_take_hold_at_once_and_revocation_shuts_a_unit_out() {
    let (mut world, a, b) = World::pair();
    let serial = world.robot(a).config.secret.serial;
    world.registry.units().permit(serial, Permission::Read, false).unwrap();
    world.control.reload();
    world.run_for(millis(20));
    assert_eq!(reason(world.request(a, Request::delete(b, &[DATA]))), Reason::PermissionDenied);

    world.registry.units().revoke(serial).unwrap();
    world.control.reload();
    world.run_for(seconds(10));
    assert_eq!(world.robots[0].refusals[0], Reason::PermissionDenied);
    let listing = world.operate("/r2r/units", Value::Null).unwrap();
    let row =
        |index: usize| ["id", "online", "revoked"].map(|key| listing["units"][index][key].clone());
    assert_eq!(json!([row(0), row(1)]), json!([[a, false, true], [b, true, false]]));
}

#[test]
fn bad_settings_name_their_remedy() {
    for (text, cause) in [
        ("node_id = 1024", "1 to 1023"),
        ("offline_after = '0s'", "100ms"),
        ("[[monitor]]\ntag = '0x1001'\nevery = '1s'\nmin = 2\nmax = 1", "min"),
        ("[[monitor]]\ntag = '0x1001'\nevery = '1s'\nmax = nan", "max"),
    ] {
        let error = toml::from_str::<Config>(text).unwrap().check().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn listings_and_queries_follow_a_configuration_at_once() {
    let (mut world, a, _) = World::pair();
    let found = |world: &mut World| {
        world.run_for(millis(50));
        let found = world.operate("/r2r/find", json!({ "function": "lift" })).unwrap();
        (
            found.as_array().unwrap().len(),
            world.registry.units().list().unwrap()[0].description.name.clone(),
        )
    };
    let fields = json!([{ "tag": "0x0006", "value": "lift" }, { "tag": "0x0002", "value": "arm" }]);
    world.robot(a).verdict = Err(Reason::Unable.into());
    world.operate("/r2r/configure", json!({ "unit": a, "fields": fields })).unwrap_err();
    assert_eq!(found(&mut world), (0, "".into()));
    world.robot(a).verdict = Ok(());
    world.control.reload();
    world.operate("/r2r/configure", json!({ "unit": a, "fields": fields })).unwrap();
    let tags = json!({ "unit": a, "tags": ["0x0006"] });
    world.operate("/r2r/get", tags.clone()).unwrap();
    assert_eq!(found(&mut world), (1, "arm".into()));
    world.operate("/r2r/delete", tags).unwrap();
    assert_eq!(found(&mut world), (0, "arm".into()));
}
