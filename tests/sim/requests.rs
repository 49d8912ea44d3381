//! Requests that are malformed, over a limit or left half done, and calls that end early.

use std::time::Duration;

use flowhub::client::core::{Handle, Request};
use flowhub::config::ConfigFile;
use flowhub::flow::name::Pattern;
use flowhub::hub::{Input, Settings};
use flowhub::wire::control::{CloseReason, Control, FlowClose, PublishResponse};
use flowhub::wire::frame::FlowId;
use flowhub::{Event, Farewell, PublishOptions, Qos, Received, Refusal, RefusalCode, Role, Schema};
use serde_json::{Value, json};

use crate::ms;
use crate::raw::Raw;
use crate::world::World;

const QOS: &str = r#"{"class":"telemetry","reliability":"best_effort","burst":1,"priority":"normal","max_message_bytes":99}"#;

/// Sends a control message of any type and text, and returns what comes back.
fn say(raw: &mut Raw, world: &mut World, (kind, flow): (u8, FlowId), json: &str) -> Vec<Control> {
    let head = [&[kind][..], &flow.channel.0.to_be_bytes(), &flow.epoch.to_be_bytes()].concat();
    raw.controls.clear();
    raw.send_encoded_control(world, &[&head, json.as_bytes()].concat());
    raw.controls.iter().map(|(_, control)| control.clone()).collect()
}

fn ask(raw: &mut Raw, world: &mut World, kind: u8, json: &str) -> (Option<u64>, Option<Refusal>) {
    match say(raw, world, (kind, FlowId::CONTROL), json).pop() {
        Some(Control::SubscribeResponse(it)) if kind == 0x10 => (Some(it.request), it.refusal),
        Some(Control::PublishResponse(it)) if kind == 0x13 => (Some(it.request), it.refusal),
        Some(Control::OperationError(it)) if kind == 0x20 => (Some(it.request), Some(it.error)),
        Some(Control::ServeResponse(it)) if kind == 0x23 => (Some(it.request), it.refusal),
        Some(Control::Mistake(refusal)) => (None, Some(refusal)),
        other => panic!("the answer to {json} was {other:?}"),
    }
}

/// Keeps the connection alive and answers nothing, until the hub closes a flow.
fn await_close(raw: &mut Raw, world: &mut World, limit: Duration) -> Option<FlowClose> {
    let end = world.now + limit;
    while world.now < end {
        raw.send(world, &[]);
        for (_, control) in std::mem::take(&mut raw.controls) {
            if let Control::FlowClose(close) = control {
                return Some(close);
            }
        }
        world.run(ms(100));
    }
    None
}

#[test]
fn a_message_with_a_mistake_is_refused_with_the_field_at_fault() {
    let mut world = World::new(1);
    let mut raw = Raw::connect(&mut world, "amr", Role::Robot);
    let publish = |qos: &str| format!(r#"{{"flow":{{"name":"a","qos":{qos}}},"request":7}}"#);
    let mistakes = [
        (0x13, publish(r#"{"class":"telemetry"}"#), Some(7), "flow.qos: missing field"),
        (0x13, publish(&QOS.replace(":1,", ":1.0,")), Some(7), "flow.qos.burst: invalid type"),
        (0x13, publish(&QOS.replace("telemetry", "video")), Some(7), "unknown variant `video`"),
        (0x10, r#"{"request":7,"name":5}"#.into(), Some(7), "name: invalid type"),
        (0x10, r#"{"request":7,"name":"a",}"#.into(), Some(7), "trailing comma"),
        (0x20, r#"{"request":7,"operation":"a","timeout_ms":9}"#.into(), Some(7), "`origin_us`"),
        (0x23, r#"{"request":7,"operation":"a","claim":"mine"}"#.into(), Some(7), "claim:"),
        (0x23, r#"{"request":"7","operation":"a"}"#.into(), None, "request: invalid type"),
        (0x17, "{}".into(), None, "missing field `request`"),
        (0x19, r#"{"held":true}"#.into(), None, "missing field `number`"),
        (0x18, r#"{"subscribed":true}"#.into(), None, "does not take it from a client"),
    ];
    for (kind, json, request, words) in mistakes {
        let (answered, refusal) = ask(&mut raw, &mut world, kind, &json);
        let refusal = refusal.unwrap();
        assert_eq!((answered, refusal.code), (request, RefusalCode::Invalid), "{json}");
        assert!(refusal.message.contains(words), "{json}: {refusal}");
    }
    let flow = raw.publish(&mut world, "a", Qos::telemetry());
    let answers = say(&mut raw, &mut world, (0x16, flow), "{}");
    assert!(matches!(&answers[..], [Control::Mistake(why)] if why.message.contains("`reason`")));
}

#[test]
fn a_request_number_serves_one_request_at_a_time() {
    let requests = |name: &str, origin_us: i64| {
        [
            (0x10, json!({ "request": 7, "name": format!("{name}/unpublished") })),
            (0x13, json!({ "request": 7, "flow": { "name": name, "qos": Qos::telemetry() } })),
            (0x23, json!({ "request": 7, "operation": name })),
            (
                0x20,
                json!({ "request": 7, "operation": "/amr/slow", "timeout_ms": 9000, "origin_us": origin_us }),
            ),
        ]
    };
    for first in 0..4 {
        let (mut world, robot, _) = World::with_robot_and_console(2);
        let server = world.serve(robot, "slow");
        world.apps.servers[server].asleep_until = world.now + ms(60_000);
        let mut raw = Raw::connect(&mut world, "wall", Role::Operator);
        let now = Raw::hub_time(&mut world).micros();
        let (kind, json) = &requests("a", now)[first];
        say(&mut raw, &mut world, (*kind, FlowId::CONTROL), &json.to_string());
        let flow = raw.controls.front().map_or(FlowId::CONTROL, |answer| answer.0);
        for (kind, json) in requests("b", now) {
            let refusal = ask(&mut raw, &mut world, kind, &json.to_string()).1.unwrap();
            assert_eq!(refusal.message, "the request number 7 is in use");
        }
        match flow {
            FlowId::CONTROL => say(&mut raw, &mut world, (0x17, flow), r#"{"request":7}"#),
            _ => say(&mut raw, &mut world, (0x16, flow), r#"{"reason":"NORMAL"}"#),
        };
        let (kind, json) = &requests("b", now)[1];
        assert_eq!(ask(&mut raw, &mut world, *kind, &json.to_string()), (Some(7), None));
    }
}

#[test]
fn a_request_keeps_its_number_while_other_hubs_are_asked() {
    let mut world = World::federation(16);
    let mut raw = Raw::connect(&mut world, "wall", Role::Operator);
    world.cut_off(1, ms(200));
    let [first, second] = ["a", "b"].map(|it| json!({ "request": 7, "operation": it }).to_string());
    assert_eq!(say(&mut raw, &mut world, (0x23, FlowId::CONTROL), &first), []);
    let refusal = ask(&mut raw, &mut world, 0x23, &second).1.unwrap();
    assert_eq!(refusal.message, "the request number 7 is in use");
    world.run(ms(1000));
    assert_eq!(world.hub().directory.sizes().services, 1);
}

#[test]
fn no_holder_is_evicted_for_a_claim_that_has_been_withdrawn() {
    for is_withdrawn in [false, true] {
        let (mut world, _, console) = World::with_robot_and_console(17);
        let mut raw = Raw::connect(&mut world, "wall", Role::Operator);
        let holder = world.write(console, "/amr/cmd_vel", Qos::command(), (20.0, 48));
        world.writer(holder).limit = 2;
        world.run(ms(300));
        let flow = json!({ "name": "/amr/cmd_vel", "qos": Qos::command() });
        let claim = json!({ "request": 7, "flow": flow }).to_string();
        assert_eq!(say(&mut raw, &mut world, (0x13, FlowId::CONTROL), &claim), []);
        if is_withdrawn {
            say(&mut raw, &mut world, (0x17, FlowId::CONTROL), r#"{"request":7}"#);
        }
        world.run(ms(1200));
        let (now, name) = (Raw::hub_time(&mut world), Pattern::parse("/amr/cmd_vel").unwrap());
        let (reply, mut listing) = tokio::sync::oneshot::channel();
        world.hub().directory.handle_input(now, Input::Flows(name, None, reply));
        let (flows, _) = listing.try_recv().unwrap();
        assert_eq!(&*flows[0].publisher == "wall", !is_withdrawn);
    }
}

#[test]
fn a_server_cannot_pass_its_answer_off_as_the_hubs() {
    let (mut world, _, console) = World::with_robot_and_console(3);
    let mut raw = Raw::connect(&mut world, "arm", Role::Robot);
    ask(&mut raw, &mut world, 0x23, r#"{"request":1,"operation":"grip"}"#);
    let error = |code: &str| json!({ "code": code, "message": "no" });
    let answers = [
        (json!({ "error": error("FORBIDDEN") }), RefusalCode::Failed, "no"),
        (json!({ "error": error("LIMIT_REACHED") }), RefusalCode::Failed, "no"),
        (json!({ "error": error("JAMMED") }), RefusalCode::Failed, "no"),
        (json!({ "error": error("FORBIDDEN"), "declined": true }), RefusalCode::Failed, "no"),
        (
            json!({ "error": error("LIMIT_REACHED"), "declined": true }),
            RefusalCode::LimitReached,
            "no",
        ),
        (json!({ "error": "jammed" }), RefusalCode::Failed, "error: invalid type"),
    ];
    for (mut answer, code, words) in answers {
        let call = world.call(console, "/arm/grip", ms(5000));
        raw.listen(&mut world);
        let Some((_, Control::OperationRequest(request))) = raw.controls.pop_back() else {
            panic!()
        };
        (answer["request"], answer["operation"]) = (request.request.into(), "/arm/grip".into());
        say(&mut raw, &mut world, (0x22, FlowId::CONTROL), &answer.to_string());
        let error = world.apps.calls[call].outcome.take().unwrap().1.unwrap_err();
        assert!(error.code() == Some(code) && error.to_string().contains(words), "{error:?}");
    }
}

#[test]
fn a_publisher_that_never_acknowledges_its_grant_loses_the_name() {
    let mut world = World::new(4);
    let mut raw = Raw::connect(&mut world, "desk", Role::Operator);
    raw.publish(&mut world, "kept", Qos::telemetry());
    raw.ask_to_publish(&mut world, "lost", Qos::telemetry());
    assert_eq!(await_close(&mut raw, &mut world, ms(10_000)), None);
    let close = await_close(&mut raw, &mut world, ms(3000)).unwrap();
    assert_eq!(close.reason, CloseReason::FlowExpired);
    assert_eq!(await_close(&mut raw, &mut world, ms(15_000)), None);
    assert_eq!(world.hub().directory.sizes().flows, 1);
}

/// A raw subscriber that has been offered a busy reliable flow.
fn offered(seed: u64, pattern: &str) -> (World, Raw, usize, FlowId) {
    let (mut world, robot, _) = World::with_robot_and_console(seed);
    let writer = world.write(robot, "/amr/log", Qos::reliable(), (50.0, 20_000));
    let mut raw = Raw::connect(&mut world, "wall", Role::Operator);
    let request = json!({ "request": 1, "name": pattern }).to_string();
    say(&mut raw, &mut world, (0x10, FlowId::CONTROL), &request);
    // An offer may come before the response to a pattern, or after it.
    raw.controls.retain(|(flow, _)| *flow != FlowId::CONTROL);
    let flow = raw.controls.back().unwrap().0;
    (world, raw, writer, flow)
}

#[test]
fn a_subscriber_that_never_answers_an_offer_stops_holding_up_its_publisher() {
    for pattern in ["/amr/log", "/amr/*"] {
        let (mut world, mut raw, writer, _) = offered(5, pattern);
        let close = await_close(&mut raw, &mut world, ms(13_000)).unwrap();
        assert_eq!(close.reason, CloseReason::FlowExpired);
        let before = world.writer(writer).published;
        world.run(ms(1000));
        assert!(world.writer(writer).published >= before + 40);
    }
}

#[test]
fn a_subscriber_may_say_that_it_will_answer_later() {
    let (mut world, mut raw, _, flow) = offered(6, "/amr/*");
    say(&mut raw, &mut world, (0x27, flow), "{}");
    assert_eq!(await_close(&mut raw, &mut world, ms(15_000)), None);
}

#[test]
fn an_offer_that_is_answered_with_another_grant_is_closed() {
    let changes: [fn(Qos) -> Option<Qos>; 2] =
        [|qos| Some(qos.ttl(ms(5))), |qos| Some(qos.max_rate(1.0))];
    let response = |grant| json!(PublishResponse { request: 1, grant, ..Default::default() });
    for change in changes.map(Some).into_iter().chain([None]) {
        let (mut world, mut raw, _, flow) = offered(7, "/amr/*");
        let Some((_, Control::PublishRequest(offer))) = raw.controls.pop_back() else { panic!() };
        let answer = change.map_or(json!({ "grant": 5 }), |it| response(it(offer.flow.qos)));
        let answers = say(&mut raw, &mut world, (0x14, flow), &answer.to_string());
        let [Control::FlowClose(close)] = &answers[..] else { panic!("{answers:?}") };
        assert_eq!(close.reason, CloseReason::QosNotAcceptable);
        assert_eq!(world.hub().directory.sizes().deliveries, 0);
    }
}

#[test]
fn a_slow_link_with_blackouts_times_out_no_negotiation() {
    for slow_publisher in [true, false] {
        let (mut world, robot, console) = World::with_robot_and_console(8);
        let slow = if slow_publisher { robot } else { console };
        let reader = world.read(console, "/amr/*");
        world.set_faults(slow, |it| (it.bytes_per_second, it.queue) = (Some(30_000.0), ms(200)));
        let schema =
            Schema { name: "Big".into(), definition: vec![7; 20_000], ..Schema::default() };
        for number in 0..40 {
            let options = PublishOptions::new(Qos::telemetry()).schema(schema.clone());
            world.write(robot, &format!("/amr/{number}"), options, (0.2, 48));
        }
        for _ in 0..2 {
            world.run(ms(4000));
            world.black_out(slow, ms(8000));
            world.run(ms(8000));
        }
        let took = world.run_until(ms(120_000), "every flow", |world| {
            let heard = world.reader(reader).messages.iter().map(|(_, stamp)| stamp.writer);
            heard.collect::<std::collections::BTreeSet<_>>().len() == 40
        });
        assert!(took > ms(20_000), "the link was too fast to show anything");
        assert_eq!(world.reader(reader).closes(), []);
        assert!(!world.events(slow).iter().any(|event| matches!(event, Event::Disconnected(_))));
    }
}

#[test]
fn an_offer_may_wait_for_as_long_as_the_flow_before_it_is_being_read() {
    let (mut world, robot, console) = World::with_robot_and_console(9);
    let reader = world.read(console, "/amr/log");
    world.reader(reader).pause = ms(600);
    world.set_faults(console, |it| (it.bytes_per_second, it.queue) = (Some(40_000.0), ms(200)));
    world.run(ms(100));
    let writers = [40, 1].map(|limit| {
        let writer = world.write(robot, "/amr/log", Qos::reliable(), (1000.0, 20_000));
        world.writer(writer).limit = limit;
        world.run(ms(500));
        world.close_writer(writer);
        writer
    });
    world.run(ms(40_000));
    assert_eq!(world.speakers(reader), writers);
    assert_eq!((world.reader(reader).messages.len(), world.reader(reader).gaps()), (41, vec![]));
}

#[test]
fn a_client_gives_up_on_a_hub_that_never_answers_and_asks_again() {
    let (mut world, robot, _) = World::with_robot_and_console(10);
    world.hub().loses_requests = true;
    let handle = world.act(robot, |core, now| core.serve(now, "stop")).unwrap();
    world.run(ms(19_000));
    assert!(world.core(robot).is_put_off(handle).is_ok());
    world.hub().loses_requests = false;
    let error = |world: &World| world.core(robot).is_put_off(handle).err();
    world.run_until(ms(2000), "a timeout", |world| error(world).is_some());
    assert_eq!(error(&world).unwrap().code(), Some(RefusalCode::Timeout));
    assert!(world.events(robot).contains(&Event::Disconnected(Farewell::Silence)));
    world.run_until(ms(1000), "the service", |it| it.core(robot).is_serving(handle).unwrap());
    assert!(error(&world).is_none());
}

fn take(world: &mut World, node: usize, name: &str) -> usize {
    world.write(node, name, PublishOptions::new(Qos::telemetry()).take(), (20.0, 48))
}

#[test]
fn no_holder_is_evicted_for_a_claimant_that_is_over_a_limit() {
    let (mut by_connection, mut by_quota) = (Settings::new(2), Settings::new(2));
    by_connection.limits.publications_per_connection = 2;
    by_quota.rules = ConfigFile::parse("[[quota]]\nflows = 2").unwrap().rules().into();
    for settings in [by_connection, by_quota] {
        let alone = World::with(11, settings.clone(), 1);
        for (mut world, hub) in [(alone, 0), (World::federation_with(11, settings), 1)] {
            let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(hub, "desk"));
            let names = ["/amr/a", "/amr/b"];
            let held = names.map(|name| world.write(robot, name, Qos::telemetry(), (20.0, 48)));
            take(&mut world, desk, "/desk/own");
            world.run(ms(100));
            // There is room for either, and not for both.
            let claims = names.map(|name| take(&mut world, desk, name));
            world.run(ms(200));
            let codes = claims.map(|it| world.writer(it).error.clone().and_then(|it| it.code()));
            assert_eq!(codes, [None, Some(RefusalCode::LimitReached)]);
            assert_eq!(held.map(|it| world.writer(it).error.is_some()), [true, false]);
        }
    }
}

#[test]
fn a_takeover_needs_no_more_room_than_the_holder_leaves() {
    let mut settings = Settings::new(2);
    settings.limits.flows = 3;
    settings.rules = ConfigFile::parse("[[quota]]\nflows = 2").unwrap().rules().into();
    let mut world = World::with(12, settings, 1);
    let credential = world.enroll("amr", Role::Robot);
    for _ in 0..2 {
        let node = world.join_as(credential.clone());
        let writers = ["/amr/a", "/amr/b"].map(|name| take(&mut world, node, name));
        world.run(ms(200));
        assert!(writers.iter().all(|&writer| world.writer(writer).error.is_none()));
    }
}

#[test]
fn no_server_is_displaced_by_a_claimant_that_is_over_its_limit() {
    let mut settings = Settings::new(2);
    settings.limits.services_per_connection = 1;
    for hub in [0, 1] {
        let mut world = World::federation_with(13, settings.clone());
        let credential = world.enroll("amr", Role::Robot);
        let [holder, claimant] = [0, hub].map(|hub| world.start_on(&[hub], credential.clone()));
        let held = world.act(holder, |core, now| core.serve(now, "stop")).unwrap();
        world.run(ms(200));
        let [_, claim] =
            ["own", "stop"].map(|it| world.act(claimant, |core, now| core.serve(now, it)).unwrap());
        world.run(ms(200));
        let refusal = world.core(claimant).is_serving(claim).unwrap_err();
        assert_eq!(refusal.code(), Some(RefusalCode::LimitReached));
        assert!(world.core(holder).is_serving(held).unwrap());
    }
}

#[test]
fn the_hubs_own_flows_open_at_the_limit_on_flows() {
    let mut settings = Settings::new(2);
    settings.limits.flows = 1;
    let mut world = World::with(14, settings, 1);
    let desk = world.desk_on(0, "desk");
    take(&mut world, desk, "/desk/own");
    let reader = world.read(desk, "/presence/*");
    world.run(ms(100));
    world.robot_on(0, "amr");
    world.run(ms(100));
    assert!(world.reader(reader).others.iter().any(|(_, other)| {
        matches!(other, Received::Message(it) if &*it.flow.name == "/presence/amr")
    }));
}

/// A call of a minute that its server has taken, and one that it has not.
struct OpenCalls {
    world: World,
    robot: usize,
    desk: usize,
    service: Handle,
    calls: [Handle; 2],
}

impl OpenCalls {
    fn new(mut world: World) -> (OpenCalls, Request) {
        let (robot, desk) = (world.robot_on(0, "amr"), world.desk_on(world.hubs.len() - 1, "desk"));
        let service = world.act(robot, |core, now| core.serve(now, "dock")).unwrap();
        world.run(ms(100));
        let calls = [0; 2].map(|_| {
            world
                .act(desk, |core, now| core.call(now, "/amr/dock", Value::Null, ms(60_000)))
                .unwrap()
        });
        world.run(ms(100));
        let request = world.act(robot, |core, now| core.take_request(now, service)).unwrap();
        (OpenCalls { world, robot, desk, service, calls }, request.unwrap())
    }
}

#[test]
fn a_server_learns_that_a_call_has_ended_however_it_did() {
    type Ending = fn(&mut OpenCalls);
    let endings: [(Ending, u64); 4] = [
        (|it| it.world.act(it.desk, |core, now| core.close(now)), 100),
        (|it| it.world.kill(it.desk), 60_000),
        (
            |it| {
                it.world.act(it.desk, |core, now| {
                    it.calls.into_iter().for_each(|call| core.abandon_call(now, call))
                })
            },
            100,
        ),
        (|_| {}, 60_000),
    ];
    for (end, within_ms) in endings {
        for world in [World::new(15), World::federation(15)] {
            let (mut open, request) = OpenCalls::new(world);
            let (robot, service) = (open.robot, open.service);
            let time_left = open.world.act(robot, |core, now| core.time_left(now, &request.ticket));
            assert!(time_left > ms(59_000));
            end(&mut open);
            open.world.run(ms(within_ms));
            open.world.act(robot, |core, now| {
                assert_eq!(core.time_left(now, &request.ticket), Duration::ZERO);
                assert!(core.take_request(now, service).unwrap().is_none());
                let code = core.respond(now, request.ticket, Ok(Value::Null)).unwrap_err().code();
                let is_late = within_ms == 60_000;
                assert_eq!(
                    code,
                    Some(if is_late { RefusalCode::Timeout } else { RefusalCode::TargetGone })
                );
            });
        }
    }
}
