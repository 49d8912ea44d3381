//! One test for each rule in `docs/r2r.md`.

use std::collections::BTreeSet;

use flowhub::r2r::drops::DropReason;
use flowhub::r2r::node::Config;
use flowhub::r2r::profile::{TagKind, result, status};
use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{
    Cipher, Command, Field, Id, Permission, Priority, Protection, Reason, Refusal, Request,
    RequestError, Serial, Tag, tag, unit,
};
use flowhub_test_support::r2r::raw::{self, Raw};
use flowhub_test_support::r2r::world::*;
use serde_json::json;

fn plain(request: Request) -> Request {
    Request { protection: Protection::Plain, ..request }
}

/// What went to or from the node since `start`, leaving out keepalives.
fn traffic(world: &World, start: usize, to_node: bool) -> Vec<Message<'_>> {
    let sent = world.sent[start..].iter().filter(|sent| sent.to_node == to_node);
    let messages = sent.map(|sent| Message::parse(&sent.bytes).unwrap());
    messages.filter(|message| message.header.has(status::ENABLE)).collect()
}

fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

#[test]
fn r01_the_header_holds_its_fields_most_significant_bit_first() {
    let node = Id::of_node(1).unwrap();
    let mut header =
        Header::request(node.with_unit(1), node.with_unit(2), Command::Transfer, 0x107);
    header.set_permission(Permission::Write);
    header.retransmissions = 3;
    let expected = "01 0020 004001 004002 07 03 1940 03 00000107 0000 0001 01 1001 0005 68656c6c6f";
    let message = Writer::new(&header).field(DATA, b"hello").finish();
    assert_eq!(hex::encode(message), expected.replace(' ', ""));
}

#[test]
fn r02_a_long_value_continues_in_further_tlvs_of_its_tag() {
    let (mut world, a, b) = World::pair();
    let sent = [fields(DATA, noise(1, 70_000)), fields(OTHER, "after")].concat();
    let start = world.sent.len();
    world.request(a, plain(Request::transfer(b, sent.clone()))).unwrap();
    let requests = traffic(&world, start, true).into_iter().filter(|m| !m.header.is_reply());
    let pieces: Vec<_> = requests.flat_map(|m| m.fields()).filter(|tlv| tlv.0 == DATA).collect();
    assert!(pieces.len() > 1);
    assert_eq!(pieces.iter().flat_map(|tlv| tlv.1).copied().collect::<Vec<_>>(), sent[0].value);
    assert_eq!(world.request(a, Request::retrieve(b, &[DATA, OTHER])), Ok(sent));
}

#[test]
fn r03_an_id_is_ten_bits_of_node_and_fourteen_of_unit_and_is_given_once() {
    let mut world = World::with_config(1, Config { node_id: 1023, ..Config::default() });
    assert_eq!((world.node.bits(), Id::UNREGISTERED.bits()), (0xFF_C000, 0));
    let first = world.join(|_, _| {});
    assert_eq!(traffic(&world, 0, true)[0].header.sender, Id::UNREGISTERED);
    let serial = world.robot(first).config.secret.serial;
    world.registry.units().revoke(serial).unwrap();
    world.restart_node();
    let second = world.join(|_, _| {});
    assert_eq!((first.bits(), second.bits()), (0xFF_C001, 0xFF_C002));
    assert!(Id::of_node(0).is_err() && Id::of_node(1024).is_err());
}

#[test]
fn r04_a_serial_is_22_digits_and_capitals_and_is_unique() {
    assert!(Serial::from_bytes(b"ABCDEFGHIJK01234567890").is_some());
    for bad in ["ABCDEFGHIJK0123456789", "ABCDEFGHIJK012345678901", "abcdefghijk01234567890"] {
        assert_eq!(Serial::from_bytes(bad.as_bytes()), None);
    }
    let (mut world, a, _) = World::pair();
    let again = flowhub::registry::UnitEnrollment::new(world.robot(a).config.secret.serial);
    assert!(world.registry.units().enroll(&[again]).is_err());
    let answer = world.request(a, Request::retrieve(world.node, &[tag::SERIAL]));
    assert_eq!(answer, Ok(fields(tag::SERIAL, "FLOWHUB000000000000001")));
}

#[test]
fn r05_the_sequence_wraps_and_replies_and_segments_carry_it() {
    let mut world = World::new(1);
    let a = world.join(|_, config| config.first_counter = u32::MAX - 1);
    let b = world.join(|_, _| {});
    for sequence in [0xFE, 0xFF, 0x00] {
        let start = world.sent.len();
        world.request(a, Request::transfer(b, fields(DATA, [0; 3000]))).unwrap();
        let sequences: Vec<_> =
            traffic(&world, start, true).iter().map(|m| m.header.sequence).collect();
        assert_eq!(sequences, [sequence; 6]);
    }
    for _ in 0..300 {
        world.request(a, Request::transfer(b, fields(DATA, "same"))).unwrap();
    }
    assert_eq!(world.robot(b).transfers.len(), 303, "a repeated sequence is no resend");
}

#[test]
fn r06_status_holds_eight_things_and_its_reserved_bits_are_zero() {
    use status::*;
    let things = [ALARM, FROM_NODE, OVER_TCP, WHOLE, PERMISSION, PRIORITY, ACKNOWLEDGEMENT, ENABLE];
    assert_eq!(things.into_iter().sum::<u16>(), !RESERVED);
    let (mut world, a, b) = World::pair();
    let mut header = Header::request(a, b, Command::Transfer, 1);
    assert!(Message::parse(&Writer::new(&header).finish()).is_ok());
    header.set(1, true);
    assert_eq!(Message::parse(&Writer::new(&header).finish()).unwrap_err(), DropReason::Malformed);

    let disabled = Request { enabled: false, ..Request::transfer(b, fields(DATA, "x")) };
    assert_eq!(world.request(a, disabled), Ok(vec![]));
    assert_eq!(world.robot(b).transfers, []);

    for priority in [Priority::Bulk, Priority::Urgent, Priority::Normal] {
        let request = Request { priority, ..Request::transfer(b, fields(DATA, [priority as u8])) };
        world.robot(a).unit.request(request).unwrap();
    }
    world.run_for(millis(100));
    let order: Vec<_> = world.robot(b).transfers.iter().map(|(_, f)| f[0].value[0]).collect();
    assert_eq!(order, [3, 1, 0]);
    assert_eq!(world.sent.iter().filter(|sent| sent.urgent).count(), 2);
}

#[test]
fn r07_a_resend_counts_up_raises_priority_and_gives_up_and_on_tcp_counts_zero() {
    for over_tcp in [false, true] {
        let mut world = World::new(1);
        let (a, b) = (world.join(|_, config| config.over_tcp = over_tcp), world.join(|_, _| {}));
        world.robot(a).unit.store_mut().set(&fields(tag::RESEND_LIMIT, "3")).unwrap();
        world.robot(b).cut_off = true;
        let start = world.sent.len();
        let request = Request { priority: Priority::Bulk, ..Request::retrieve(b, &[DATA]) };
        assert_eq!(world.request(a, request), Err(RequestError::GaveUp));
        let sent = traffic(&world, start, true);
        let counts: Vec<_> = sent.iter().map(|m| m.header.retransmissions).collect();
        assert_eq!(counts, if over_tcp { [0; 4] } else { [0, 1, 2, 3] });
        assert_eq!(sent.iter().map(|m| m.header.priority()).collect::<Vec<_>>(), Priority::ALL);
    }
}

#[test]
fn r08_five_commands_have_five_replies_and_log_out_needs_no_body() {
    let (mut world, a, b) = World::pair();
    world.request(a, Request::transfer(b, fields(DATA, "x"))).unwrap();
    world.request(a, Request::retrieve(b, &[DATA])).unwrap();
    world.request(a, Request::delete(b, &[DATA])).unwrap();
    let mut raw = Raw::join(&mut world, Permission::None, true);
    let header = raw.header(world.node, Command::LogOut, Permission::None);
    let mut bodiless = Writer::new(&header).finish()[..22].to_vec();
    Header::of_mut(&mut bodiless).length = 22.into();
    assert_eq!(raw::code(&raw.send(&mut world, &bodiless)), result::DONE);
    let seen: BTreeSet<_> = traffic(&world, 0, false).iter().map(|m| m.header.command).collect();
    assert_eq!(Vec::from_iter(seen), [0x03, 0x04, 0x05, 0x81, 0x82, 0x83, 0x84, 0x85]);
}

#[test]
fn r09_parameter_and_function_tags_are_stored_and_command_tags_are_not() {
    let classes: Vec<_> = (1..=6).map(|class| Tag(class << 12).kind()).collect();
    assert_eq!(classes, (1..=6).map(|class| TagKind::Function { class }).collect::<Vec<_>>());
    let (mut world, a, b) = World::pair();
    let parameters: Vec<_> = (1..=9).map(Tag).collect();
    assert_eq!(world.request(a, Request::retrieve(b, &parameters)).unwrap().len(), 9);
    world.request(a, Request::transfer(b, fields(Tag(0xC000), "vendor"))).unwrap();
    for tag in [Tag(0x7000), tag::FUNCTION_QUERY] {
        let outcome = world.request(a, Request::transfer(b, fields(tag, "x")));
        assert_eq!(reason(outcome), Reason::UnsupportedTag);
        assert_eq!(world.robot(b).unit.store().get(tag), None);
    }
    assert_eq!(
        reason(world.request(a, Request::delete(b, &[tag::NAME]))),
        Reason::PermissionDenied
    );
}

#[test]
fn r10_registering_stores_the_unit_and_gives_it_an_id_and_the_time() {
    let mut world = World::new(1);
    let config = world.enroll(|_, config| config.description.model = "M7".into());
    world.start(config.clone());
    world.run_until(|world| {
        let is_answered = traffic(world, 0, false).iter().any(|m| m.result() == Some(result::DONE));
        assert!(!is_answered || world.registry.units().list().unwrap()[0].number == Some(1));
        world.robots[0].unit.is_logged_in()
    });
    assert_eq!(world.registry.units().list().unwrap()[0].description.model, "M7");
    let error =
        world.robots[0].unit.unix_micros(world.now).unwrap() - EPOCH_MICROS - world.now.micros();
    assert!(error.abs() < 2000);
    assert_eq!(Raw::log_in(&mut world, raw::stranger(1), &config).id, world.robots[0].unit.id());
}

#[test]
fn r11_logging_in_checks_the_serial_and_comes_before_anything_else() {
    let (mut world, a, b) = World::pair();
    let config = unit::Config { id: b, ..world.robot(a).config.clone() };
    let (_, login) = raw::answer_challenge(&mut world, raw::stranger(1), &config);
    let replies = raw::exchange(&mut world, raw::stranger(1), &login);
    assert_eq!(raw::failure(&replies), Reason::PermissionDenied);

    world.robot(a).unit.log_out();
    world.run_for(millis(100));
    assert_eq!(world.flow(a, "status")[1]["cause"], "logged out");
    assert_eq!(reason(world.request(b, Request::probe(a))), Reason::ReceiverOffline);
    let (address, header) = (world.robot(a).address, Header::request(a, b, Command::Transfer, 1));
    let replies =
        raw::exchange(&mut world, address, &Writer::new(&header).field(DATA, b"x").finish());
    assert_eq!(raw::failure(&replies), Reason::NotLoggedIn);
    assert_eq!(Raw::log_in(&mut world, raw::stranger(1), &unit::Config { id: a, ..config }).id, a);
}

#[test]
fn r12_requests_and_replies_are_forwarded_unchanged_and_replies_unchecked() {
    let mut world = World::new(1);
    let a = world.join(|_, _| {});
    let b = world.join(|unit, _| unit.permission = Permission::None);
    let start = world.sent.len();
    let both = [fields(DATA, "one"), fields(OTHER, "")].concat();
    world.request(a, plain(Request::transfer(b, both.clone()))).unwrap();
    let answer = world.request(a, plain(Request::retrieve(b, &[OTHER, DATA, OTHER]))).unwrap();
    assert_eq!(answer, [both[1].clone(), both[0].clone(), both[1].clone()]);
    world.request(a, plain(Request::delete(b, &[DATA]))).unwrap();
    assert_eq!(world.robot(b).unit.store().get(DATA), None);
    let bytes =
        |to_node| traffic(&world, start, to_node).iter().map(Message::bytes).collect::<Vec<_>>();
    assert_eq!((bytes(true).len(), bytes(true)), (6, bytes(false)));
}

#[test]
fn r13_too_little_permission_is_denied_and_a_target_gives_its_reason() {
    let mut world = World::new(1);
    let target = world.join(|_, _| {});
    for level in Permission::ALL {
        let unit = world.join(|unit, _| unit.permission = level);
        for (needs, request) in [
            (Permission::Read, Request::retrieve(target, &[tag::NAME])),
            (Permission::Write, Request::transfer(target, fields(DATA, "x"))),
            (Permission::Full, Request::delete(target, &[DATA])),
        ] {
            let denied = (level < needs).then(|| Reason::PermissionDenied.into());
            assert_eq!(world.request(unit, request).err(), denied);
        }
    }
    assert_eq!(world.robot(target).transfers.len(), 2);
    let unit = world.join(|_, _| {});
    let transfer = Request::transfer(target, fields(DATA, "x"));
    let lowered = Request { permission: Permission::Read, ..transfer.clone() };
    assert_eq!(reason(world.request(unit, lowered)), Reason::PermissionDenied);
    world.robot(target).verdict = Err(Refusal::new(Reason::Unable, "arm is locked"));
    let error = world.request(unit, transfer).unwrap_err();
    assert_eq!(error.to_string(), "unable to comply: arm is locked");
    assert_eq!(world.robot(target).unit.store().get(DATA), None);
}

#[test]
fn r14_the_node_alone_configures_parameters_and_keeps_clocks_in_step() {
    let (mut world, a, b) = World::pair();
    let setting = json!({ "unit": a, "fields": [{ "tag": "0x0002", "value": "left arm" }] });
    world.operate("/r2r/configure", setting).unwrap();
    assert_eq!(world.robot(a).settings, [fields(tag::NAME, "left arm")]);
    let outcome = world.request(b, Request::transfer(a, fields(tag::NAME, "mine")));
    assert_eq!(reason(outcome), Reason::PermissionDenied);
    assert_eq!(world.robot(a).unit.store().get(tag::NAME).unwrap(), "left arm");

    world.control.set_wall_clock(world.now, world.now.micros());
    let error = |world: &World, index: usize| {
        (world.robots[index].unit.unix_micros(world.now).unwrap() - world.now.micros()).abs()
    };
    world.operate("/r2r/configure", json!({ "unit": a, "time": true })).unwrap();
    assert!(error(&world, 0) < 2000 && error(&world, 1) > 1 << 40);
    world.run_for(seconds(601));
    assert!(error(&world, 1) < 2000);
}

#[test]
fn r15_a_function_query_lists_the_logged_in_units_that_have_it() {
    let mut world = World::new(1);
    let lift = || vec!["lift".parse().unwrap()];
    let enrolled = world.join(|unit, _| unit.functions = lift());
    let declared = world.join(|_, config| config.description.functions = lift());
    let (silent, asker) = (world.join(|unit, _| unit.functions = lift()), world.join(|_, _| {}));
    world.robot(silent).cut_off = true;
    world.run_for(seconds(11));
    let answer =
        world.request(asker, Request::function_query(world.node, &"Lift".parse().unwrap()));
    assert_eq!(answer, Ok(fields(tag::FUNCTION_QUERY, [0, 0x40, 1, 0, 0x40, 2])));
    let serial = world.robot(asker).config.secret.serial;
    world.registry.units().import_functions(&[(serial, lift())]).unwrap();
    world.control.reload();
    world.run_for(millis(50));
    let found = world.operate("/r2r/find", json!({ "function": "lift" })).unwrap();
    let ids: Vec<_> = found.as_array().unwrap().iter().map(|unit| &unit["id"]).collect();
    assert_eq!(json!(ids), json!([enrolled, declared, asker]));
}

fn monitored() -> (World, Id) {
    let config = "[[monitor]]\ntag = '0x1001'\nevery = '1s'\nmin = 20\nfunction = 'battery'";
    let mut world = World::with_config(1, toml::from_str(config).unwrap());
    let unit = world.join(|unit, _| unit.functions = vec!["battery".parse().unwrap()]);
    (world, unit)
}

#[test]
fn r16_the_node_retrieves_monitored_tags_periodically() {
    let (mut world, unit) = monitored();
    let other = world.join(|_, _| {});
    for id in [unit, other] {
        world.robot(id).unit.store_mut().set(&fields(DATA, "80")).unwrap();
    }
    world.run_for(millis(5500));
    let readings = world.flow(unit, "monitor");
    assert_eq!((readings.len(), world.flow(other, "monitor").len()), (5, 0));
    assert_eq!(readings[0]["fields"], json!([{ "tag": "0x1001", "value": "80" }]));
}

#[test]
fn r17_an_alarm_bit_or_an_abnormal_value_is_recorded_and_raised() {
    let (mut world, unit) = monitored();
    for value in ["5", "4", "50", "empty"] {
        world.robot(unit).unit.store_mut().set(&fields(DATA, value)).unwrap();
        world.run_for(seconds(2));
    }
    world.request(unit, Request::alarm(world.node, fields(OTHER, "motor\nhot"))).unwrap();
    assert_eq!(world.registry.alarms().list(None, 1).unwrap()[0].text, "0x2002: motor hot");
    let other = world.join(|_, _| {});
    world.faults.duplication = 1.0;
    world.request(unit, plain(Request::alarm(other, fields(OTHER, "stand clear")))).unwrap();
    assert_eq!(world.robot(other).transfers.len(), 1);

    let expected = [
        "0x1001 is 5, below 20",
        "0x1001 is not a number",
        "0x2002: motor hot",
        "0x2002: stand clear",
    ];
    let listed = world.operate("/r2r/alarms", json!({ "unit": unit })).unwrap();
    let recorded: Vec<_> = listed.as_array().unwrap().iter().rev().map(|a| &a["text"]).collect();
    assert_eq!(recorded, expected);
    assert_eq!(world.flow(unit, "alarm").iter().map(|a| &a["text"]).collect::<Vec<_>>(), expected);
}

#[test]
fn r18_the_node_alone_upgrades_by_package_or_address() {
    let (mut world, a, b) = World::pair();
    let package = noise(1, 100_000);
    world.robot(a).work_time = seconds(200);
    world.start_upgrade(a, &package);
    assert_eq!(world.finish_upgrade(a)["state"], "done");
    assert!(world.flow(a, "upgrade").iter().any(|report| report["state"] == "installing"));

    world.robot(a).verdict = Err(Refusal::new(Reason::Unable, "no route"));
    let order = json!({ "unit": a, "sha256": sha256(&package), "address": "file:///v2" });
    world.operate("/r2r/upgrade", order).unwrap();
    assert_eq!(world.finish_upgrade(a)["error"], "unable to comply: no route");
    let outcome = world.request(b, Request::transfer(a, fields(tag::UPGRADE, [1; 40])));
    assert_eq!(reason(outcome), Reason::PermissionDenied);
    assert_eq!(world.robot(a).upgrades, [package, b"file:///v2".to_vec()]);
}

#[test]
fn r19_the_sender_encrypts_part_or_all_and_the_default_is_triple_des() {
    let mut world = World::new(1);
    let a = world.join(|_, config| assert_eq!(config.cipher, Cipher::TripleDes));
    let b = world.join(|_, config| config.cipher = Cipher::AesGcm);
    let sent = vec![Field::new(DATA, "in the open"), Field::new(OTHER, "in secret")];
    for (protection, envelope, is_readable) in [
        (Protection::Partial { clear_fields: 1 }, [0xE0, 0x01], true),
        (Protection::Full, [0xE0, 0x02], false),
    ] {
        let start = world.sent.len();
        world.request(a, Request { protection, ..Request::transfer(b, sent.clone()) }).unwrap();
        for hop in [true, false].map(|to_node| traffic(&world, start, to_node)[0]) {
            assert_eq!(hop.bytes()[hop.envelope_at().unwrap() - 4..][..2], envelope);
            assert_eq!(contains(hop.bytes(), "in the open"), is_readable);
            assert!(!contains(hop.bytes(), "in secret"));
        }
        assert_eq!(world.robot(b).transfers.pop(), Some((a, sent.clone())));
    }
}

#[test]
fn r20_the_node_issues_a_key_and_a_new_one_when_it_expires() {
    let mut world =
        World::with_config(1, Config { key_lifetime: seconds(60), ..Config::default() });
    let (a, b) = (world.join(|_, _| {}), world.join(|_, config| config.over_tcp = true));
    world.faults.loss = 0.1;
    for number in 0..3 {
        assert_eq!([a, b].map(|id| world.robot(id).unit.key_number()), [Some(number); 2]);
        world.request(a, Request::transfer(b, fields(DATA, "x"))).unwrap();
        world.run_for(seconds(70));
    }
    assert_eq!([a, b].map(|id| world.robot(id).logins), [1, 1]);
}

#[test]
fn r21_a_decryption_error_draws_a_resend_and_a_bad_reply_is_not_received() {
    let (mut world, a, b) = World::pair();
    let mut raw = Raw::join(&mut world, Permission::Write, false);
    let mut damaged = raw.sealed_transfer(b);
    *damaged.last_mut().unwrap() ^= 1;
    assert_eq!(raw::failure(&raw.send(&mut world, &damaged)), Reason::DecryptionError);
    assert_eq!((world.drops(DropReason::DecryptionError), world.robot(b).transfers.len()), (1, 0));

    fn damage_first(bytes: &mut [u8], command: u8) {
        let header = Header::peek(bytes).unwrap();
        if (header.command, header.retransmissions) == (command, 0) {
            *bytes.last_mut().unwrap() ^= 1;
        }
    }
    for (is_request, runs) in [(true, 1), (false, 2)] {
        world.tamper =
            if is_request { |b| damage_first(b, 0x03) } else { |b| damage_first(b, 0x83) };
        let (start, started_at) = (world.sent.len(), world.now);
        world.request(a, Request::transfer(b, fields(DATA, "x"))).unwrap();
        assert_eq!(
            world.now.since(started_at) < millis(20),
            is_request,
            "only an error hurries it"
        );
        let sent = traffic(&world, start, true);
        let sent: Vec<_> = sent.iter().filter(|m| m.header.sender == a).collect();
        assert_eq!(sent.iter().map(|m| m.header.retransmissions).collect::<Vec<_>>(), [0, 1]);
        assert_eq!(sent[0].header.sequence, sent[1].header.sequence);
        assert_ne!(sent[0].bytes()[22..], sent[1].bytes()[22..]);
        assert_eq!(world.robot(b).transfers.len(), runs);
    }
}
