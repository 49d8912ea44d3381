//! What the node keeps on disk, and what happens at its limits.

use flowhub::r2r::node::storage::{Alarm, Query};
use flowhub::r2r::{Reason, Request, SecretFile};
use flowhub::registry::{MAX_ALARMS, MAX_ALARMS_PER_UNIT, UnitEnrollment};
use flowhub_test_support::r2r::world::*;
use serde_json::{Value, json};

fn sql(world: &World, statements: &str) {
    let entries = world.directory.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files = entries.filter(|path| path.is_file());
    let file =
        files.find(|path| std::fs::read(path).unwrap().starts_with(b"SQLite format")).unwrap();
    rusqlite::Connection::open(file).unwrap().execute_batch(statements).unwrap();
}

#[test]
fn an_id_that_was_handed_out_survives_a_kill_at_any_moment() {
    let mut world = World::new(1);
    for kill_after_micros in (0..30_000).step_by(1500) {
        let config = world.enroll(|_, _| {});
        let index = world.start(config);
        world.run_for(std::time::Duration::from_micros(kill_after_micros));
        let handed_out = world.robots[index].unit.is_logged_in();
        world.restart_node();
        let stored =
            world.registry.units().get(world.robots[index].config.secret.serial).unwrap().unwrap();
        assert!(!handed_out || stored.number == Some(index as u16 + 1));
        world.run_until(|world| world.robots[index].unit.is_logged_in());
        assert_eq!(world.robots[index].unit.id(), world.node.with_unit(index as u16 + 1));
    }
}

#[test]
fn the_16384th_unit_gets_node_full_and_listings_come_in_pages() {
    let mut world = World::new(1);
    sql(
        &world,
        "
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 16382)
        INSERT INTO r2r_units SELECT printf('%022d', i), zeroblob(32), i, 'write', 0, '{}' FROM n",
    );
    world.restart_node();
    assert_eq!(world.join(|_, _| {}).unit_number(), 16_383);
    let config = world.enroll(|_, _| {});
    world.start(config);
    world.run_until(|world| !world.robots[1].refusals.is_empty());
    assert_eq!(world.robots[1].refusals, [Reason::NodeFull]);

    let (mut after, mut count) = (Value::Null, 0);
    while count == 0 || !after.is_null() {
        let page = world.operate("/r2r/units", json!({ "after": after })).unwrap();
        assert!(page.to_string().len() < 600_000);
        (after, count) = (page["next"].clone(), count + page["units"].as_array().unwrap().len());
    }
    assert_eq!(count, 16_384);
}

#[test]
fn a_full_disk_refuses_registrations_and_stops_no_login_or_forwarding() {
    let (mut world, a, b) = World::pair();
    let config = world.enroll(|_, _| {});
    world.restart_node();
    world.disk_is_full = true;
    world.start(config);
    world.run_for(seconds(5));
    assert_eq!(world.robots[2].refusals[0], Reason::StorageFailed);
    world.request(a, Request::transfer(b, fields(DATA, "x"))).unwrap();
    let outcome = world.request(a, Request::alarm(world.node, fields(DATA, "hot")));
    assert_eq!((reason(outcome), world.flow(a, "alarm").len()), (Reason::StorageFailed, 1));
    world.disk_is_full = false;
    world.run_until(|world| world.robots[2].unit.is_logged_in());
}

#[test]
fn a_revoked_serial_comes_back_with_its_id_and_a_new_secret() {
    let (mut world, a, _) = World::pair();
    let serial = world.robot(a).config.secret.serial;
    let revision = world.registry.units().revision().unwrap();
    assert!(world.registry.units().revoke(serial).unwrap());
    assert!(!world.registry.units().revoke(serial).unwrap());
    assert!(world.registry.units().revision().unwrap() > revision);
    let again = world.join(|unit, config| (unit.serial, config.secret.serial) = (serial, serial));
    assert_eq!(again, a);
    world.run_until(|world| world.robots[0].refusals.contains(&Reason::PermissionDenied));
}

#[test]
fn enrolling_to_files_is_all_or_nothing() {
    let world = World::new(1);
    let out = tempfile::tempdir().unwrap();
    let units = [1, 2].map(|number| UnitEnrollment::new(serial(number)));
    let path_of = |serial| out.path().join(format!("{serial}.toml"));
    std::fs::write(path_of(serial(2)), "precious").unwrap();
    assert!(world.registry.units().enroll_to_files(world.node, &units, path_of).is_err());
    assert_eq!(
        (world.registry.units().list().unwrap().len(), out.path().read_dir().unwrap().count()),
        (0, 1)
    );
    assert_eq!(std::fs::read(path_of(serial(2))).unwrap(), b"precious");

    std::fs::remove_file(path_of(serial(2))).unwrap();
    world
        .registry
        .units()
        .enroll_to_files(world.registry.units().node().unwrap(), &units, path_of)
        .unwrap();
    let file = SecretFile::read(&path_of(serial(2))).unwrap();
    assert_eq!(
        (file.node, Some(file.secret)),
        (world.node, world.registry.units().list().unwrap()[1].secret.clone())
    );
}

#[test]
fn alarms_are_bounded_for_each_unit_and_in_all() {
    let world = World::new(1);
    sql(&world, &format!("
        WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {MAX_ALARMS} - 1)
        INSERT INTO r2r_alarms SELECT NULL, printf('TEST%018d', i / {MAX_ALARMS_PER_UNIT}), 1, i, NULL, '' FROM n"));
    for (unit, oldest) in [(5, 0), (500, 1)] {
        let alarm = Alarm {
            serial: serial(unit),
            id: 1,
            unix_micros: -1,
            fingerprint: None,
            text: "new".into(),
        };
        let query = Query::RecordAlarm(alarm.clone());
        world.registry.units().serve(query, &mut None).unwrap();
        let all = world.registry.alarms().list(None, u32::MAX).unwrap();
        assert_eq!(
            (all.len() as u32, &all[0], all.last().unwrap().unix_micros),
            (MAX_ALARMS, &alarm, oldest)
        );
    }
    let noisy = world.registry.alarms().list(Some(serial(5)), u32::MAX).unwrap();
    assert_eq!(noisy.len() as u32, MAX_ALARMS_PER_UNIT);
}
