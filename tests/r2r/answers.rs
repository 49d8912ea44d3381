//! Every request gets an answer, for each of its tags, and "done" only for what was done.

use flowhub::r2r::drops::DropReason;
use flowhub::r2r::profile::{result, status};
use flowhub::r2r::stream::Deframer;
use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{Command, Id, Permission, Protection, Reading, Reason, Request, Tag, tag};
use flowhub_test_support::r2r::raw::{Raw, answer_challenge, exchange, failure, stranger};
use flowhub_test_support::r2r::world::*;
use serde_json::json;

fn values(outcome: Outcome) -> Vec<Option<Vec<u8>>> {
    Reading::all(outcome).unwrap().into_iter().map(|it| it.value.map(Vec::from)).collect()
}

#[test]
fn a_retrieve_answers_each_tag_and_tells_no_value_from_an_empty_one() {
    let (mut world, a, b) = World::pair();
    for length in [3, 5000] {
        let held = [fields(DATA, noise(1, length)), fields(OTHER, "")].concat();
        world.robot(b).unit.store_mut().set(&held).unwrap();
        let outcome =
            world.request(a, Request::retrieve(b, &[Tag(0x3000), DATA, OTHER, Tag(0x7000)]));
        assert_eq!(outcome.clone().unwrap_err().to_string(), "unsupported tag: 0x3000, 0x7000");
        assert_eq!(values(outcome), [None, Some(noise(1, length)), Some(vec![]), None]);
    }
    let got = world.operate("/r2r/get", json!({ "unit": b, "tags": ["0x3000", "0x2002"] }));
    let expected = json!([{ "tag": "0x3000", "missing": true }, { "tag": "0x2002", "value": "" }]);
    assert_eq!(got.unwrap()["fields"], expected);
}

#[test]
fn the_node_has_every_parameter_and_answers_each_tag() {
    let (mut world, a, _) = World::pair();
    let tags: Vec<_> = (1..=9).map(Tag).chain([DATA]).collect();
    let read = values(world.request(a, Request::retrieve(world.node, &tags)));
    assert!(read[..9].iter().all(Option::is_some) && read[9].is_none());
    let texts = [&read[1], &read[4], &read[8]].map(|value| value.as_deref().unwrap());
    assert_eq!(texts, ["node 1", env!("CARGO_PKG_VERSION"), "16"].map(str::as_bytes));
}

#[test]
fn an_answer_that_leaves_out_a_tag_is_no_success() {
    let (mut world, a, _) = World::pair();
    let raw = Raw::join(&mut world, Permission::None, true);
    let request = Request { protection: Protection::Plain, ..Request::retrieve(raw.id, &[DATA]) };
    let ticket = world.robot(a).unit.request(request).unwrap();
    world.run_for(millis(5));
    let header = Header::peek(&world.sent.last().unwrap().bytes).unwrap().reply(raw.id);
    world.inject(raw.address, &Writer::new(&header).result(false, result::DONE));
    assert_eq!(reason(world.outcome(a, ticket)), Reason::Malformed);
}

#[test]
fn the_node_deletes_a_units_settings_and_has_no_function_tag_left_to_delete() {
    let (mut world, a, _) = World::pair();
    let held =
        [fields(tag::NAME, "arm"), fields(tag::RESEND_LIMIT, "3"), fields(DATA, "x")].concat();
    world.robot(a).unit.store_mut().set(&held).unwrap();
    let delete = |world: &mut World, tags: &[Tag]| {
        let outcome = world.operate("/r2r/delete", json!({ "unit": a, "tags": tags }));
        let store = world.robot(a).unit.store();
        (outcome.is_ok(), [tag::NAME, tag::RESEND_LIMIT, DATA].map(|tag| store.get(tag).cloned()))
    };
    let untouched = ["arm", "3", "x"].map(|value| Some(value.into()));
    assert_eq!(delete(&mut world, &[DATA, tag::NAME, tag::SERIAL]), (false, untouched));
    let cleared = [Some("".into()), Some("16".into()), None];
    assert_eq!(delete(&mut world, &[DATA, tag::NAME, tag::RESEND_LIMIT]), (true, cleared));
    assert_eq!(world.robot(a).settings.len(), 1, "the application is asked, and saves them");
    assert_eq!(world.request(a, Request::delete(world.node, &[DATA])), Ok(vec![]));
}

#[test]
fn a_parameter_sent_to_the_node_is_refused_and_not_published() {
    let (mut world, a, _) = World::pair();
    for tag in [tag::SERIAL, tag::NAME] {
        let request = Request::transfer(world.node, [fields(DATA, "x"), fields(tag, "x")].concat());
        assert_eq!(reason(world.request(a, request)), Reason::PermissionDenied);
    }
    assert!(world.flow(a, "data").is_empty());
}

#[test]
fn a_create_with_the_enable_bit_clear_registers_nothing() {
    let mut world = World::new(1);
    let config = world.enroll(|_, _| {});
    let (login, _) = answer_challenge(&mut world, stranger(1), &config);
    let mut header = Header::request(Id::UNREGISTERED, world.node, Command::Create, 2);
    header.set(status::ENABLE, false);
    let replies = exchange(&mut world, stranger(1), &login.write(&header, &config.secret.secret));
    assert_eq!(failure(&replies), Reason::Malformed);
    assert_eq!(world.registry.units().list().unwrap()[0].number, None);
}

#[test]
fn a_faulty_request_that_opens_is_refused_under_the_key_and_a_forged_one_is_not() {
    let (mut world, unit, _) = World::pair();
    let mut raw = Raw::join(&mut world, Permission::Write, false);
    // A reserved bit, the completeness bit, an unknown command, and each of the tag counts.
    for (at, flipped) in [(12, 0x01), (11, 0x10), (10, 0x40), (22, 0x02), (27, 0x02)] {
        let header = raw.header(unit, Command::Transfer, Permission::Write);
        let mut message =
            Writer::new(&header).envelope(tag::FULLY_ENCRYPTED).field(DATA, b"x").finish();
        message[at] ^= flipped;
        raw.key.seal(&mut message, 27).unwrap();
        let mut reply = exchange(&mut world, raw.address, &message).remove(0);
        assert_eq!(Header::peek(&reply).unwrap().counter, header.counter);
        let length = raw.key.open(&mut reply, 27).unwrap();
        assert_eq!(reply[27..length], [1, 0xE0, 0x03, 0, 1, Reason::Malformed as u8]);
    }
    let mut altered = raw.sealed_transfer(unit);
    altered[12] ^= 0x01;
    let replies = exchange(&mut world, raw.address, &altered);
    assert!(!Message::parse(&replies[0]).unwrap().is_encrypted());
    assert_eq!((world.drops(DropReason::Malformed), world.robot(unit).transfers.len()), (6, 0));
}

#[test]
fn a_plain_log_out_without_a_body_is_told_to_encrypt() {
    let mut world = World::new(1);
    let mut raw = Raw::join(&mut world, Permission::None, false);
    let header = raw.header(world.node, Command::LogOut, Permission::None);
    let mut bodiless = Writer::new(&header).finish()[..22].to_vec();
    Header::of_mut(&mut bodiless).length = 22.into();
    assert_eq!(failure(&raw.send(&mut world, &bodiless)), Reason::EncryptionRequired);
    assert!(exchange(&mut world, stranger(1), &bodiless).is_empty());
}

#[test]
fn a_message_that_is_too_large_for_a_stream_is_refused_and_the_next_is_read() {
    let mut world = World::new(1);
    let unit = world.join(|_, config| config.over_tcp = true);
    let header = Header::request(unit, world.node, Command::Transfer, 1);
    let [large, small] =
        [60_000, 1].map(|n| Writer::new(&header).field(DATA, &vec![0; n]).finish());
    let start = world.sent.len();
    world.write_stream(0, true, large.clone());
    world.request(unit, Request::probe(world.node)).unwrap();
    let reply = world.sent[start..].iter().find(|sent| !sent.to_node).unwrap();
    assert_eq!(failure(std::slice::from_ref(&reply.bytes)), Reason::TooLarge);
    assert_eq!((world.drops(DropReason::TooLarge), world.robot(unit).logins), (1, 1));

    let (stream, mut deframer) = ([large, small.clone()].concat(), Deframer::default());
    let messages = stream.chunks(1).filter_map(|mut byte| deframer.next(&mut byte).unwrap());
    assert_eq!(messages.skip(1).collect::<Vec<_>>(), [small]);
}

#[test]
fn a_login_stops_at_the_resend_limit_and_a_new_one_begins() {
    let mut world = World::new(1);
    let config = world.enroll(|_, _| {});
    world.start(config);
    world.robots[0].unit.store_mut().set(&fields(tag::RESEND_LIMIT, "2")).unwrap();
    world.robots[0].cut_off = true;
    world.run_until(|world| world.sent.len() == 6);
    let sent: Vec<_> = world.sent.iter().map(|sent| *Header::peek(&sent.bytes).unwrap()).collect();
    assert_eq!(sent.iter().map(|it| it.retransmissions).collect::<Vec<_>>(), [0, 1, 2, 0, 1, 2]);
    assert!(sent[0].counter == sent[2].counter && sent[2].counter != sent[3].counter);
    world.robots[0].cut_off = false;
    world.run_until(|world| world.robots[0].unit.is_logged_in());
}

#[test]
fn a_request_whose_receiver_left_after_running_it_does_not_claim_that_it_did_not_run() {
    let (mut world, a, b) = World::pair();
    world.robot(b).work_time = seconds(100);
    let ticket = world.robot(a).unit.request(Request::transfer(b, fields(DATA, "x"))).unwrap();
    world.run_for(seconds(1));
    world.robot(b).unit.log_out();
    let error = world.outcome(a, ticket).unwrap_err();
    assert_eq!(error.to_string(), "receiver offline: it may or may not have run");
}

#[test]
fn a_unit_can_be_reached_as_soon_as_it_has_its_welcome() {
    for over_tcp in [false, true] {
        let (mut world, sender, _) = World::pair();
        world.faults.shard_lag = millis(50);
        let unit = world.join(|_, config| config.over_tcp = over_tcp);
        assert_eq!(world.request(sender, Request::transfer(unit, fields(DATA, "hi"))), Ok(vec![]));
    }
}
