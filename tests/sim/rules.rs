//! NRCP Flow's rules for negotiation, states and closing. The checks on each frame are in `frames`.

use flowhub::wire::control::{Control, Empty, PublishResponse, SubscribeRequest};
use flowhub::wire::frame::{FlowId, Kind};
use flowhub::wire::qos::Want;
use flowhub::{
    Class, CloseReason, ConnectionState, DropReason, Error, Event, FlowClose, FlowState,
    PublishOptions, Qos, Received, RefusalCode, Role, Schema, SubscribeOptions,
};

use crate::ms;
use crate::raw::Raw;
use crate::world::{World, hub_address};

fn state(world: &mut World, writer: usize) -> FlowState {
    let (node, handle) = (world.writer(writer).node, world.writer(writer).handle);
    world.core(node).publication(handle).unwrap().state
}

fn reach(world: &mut World, writer: usize, wanted: FlowState) {
    world.run_until(ms(3000), &format!("{wanted:?}"), |world| state(world, writer) == wanted);
}

fn close_reasons(world: &mut World, reader: usize) -> Vec<CloseReason> {
    world.reader(reader).closes().iter().map(|close| close.reason).collect()
}

fn refusals(world: &mut World, reader: usize) -> Vec<RefusalCode> {
    let code = |(_, other): &(_, Received)| {
        if let Received::Refused(refusal) = other { Some(refusal.code) } else { None }
    };
    world.reader(reader).others.iter().filter_map(code).collect()
}

fn subscribe(raw: &mut Raw, world: &mut World, name: &str) {
    let request = SubscribeRequest {
        request: 1,
        name: name.into(),
        qos: Want::default(),
        ..Default::default()
    };
    raw.send_control(world, FlowId::CONTROL, &Control::SubscribeRequest(request));
}

#[test]
fn n1_a_client_is_pub_on_one_flow_and_sub_on_another() {
    let (mut world, robot, console) = World::with_robot_and_console(1);
    let up = (
        world.read(console, "/amr/imu"),
        world.write(robot, "/amr/imu", Qos::telemetry(), (50.0, 40)),
    );
    let down = (
        world.read(robot, "/amr/goal"),
        world.write(console, "/amr/goal", Qos::telemetry(), (50.0, 40)),
    );
    world.run(ms(1000));
    for (reader, _) in [up, down] {
        assert!(world.reader(reader).numbers().starts_with(&Vec::from_iter(1..=45)));
    }
}

#[test]
fn n2_heartbeats_and_clock_sync_go_on_without_any_flow() {
    let (mut world, robot, _) = World::with_robot_and_console(2);
    world.run(ms(60_000));
    assert_eq!(world.events(robot), [Event::Connected(hub_address(0))]);
    assert_eq!(world.hub().directory.sizes().deliveries, 0);
    let true_offset =
        Raw::hub_time(&mut world).micros() - world.nodes[robot].clock.read(world.now).micros();
    assert!(world.core(robot).link().unwrap().clock_offset_micros.abs_diff(true_offset) < 1000);
}

#[test]
fn n3_n6_nothing_opens_or_is_delivered_until_recovery_is_complete() {
    let (mut world, robot, console) = World::with_robot_and_console(3);
    let reader = world.read(console, "/amr/**");
    let writer = world.write(robot, "/amr/imu", Qos::telemetry(), (200.0, 40));
    let own = world.write(console, "/fleet/news", Qos::telemetry(), (1.0, 40));
    world.set_faults(console, |faults| faults.delay = ms(30));
    world.run(ms(1000));
    world.black_out(console, ms(2500));
    reach(&mut world, own, FlowState::Paused);
    let late = world.write(console, "/fleet/late", Qos::telemetry(), (1.0, 40));
    while world.core(console).link().unwrap().state != ConnectionState::Connected {
        assert_eq!(
            (state(&mut world, own), state(&mut world, late)),
            (FlowState::Paused, FlowState::Negotiating)
        );
        world.run(ms(1));
    }
    assert_eq!(state(&mut world, own), FlowState::Active);
    reach(&mut world, late, FlowState::Active);
    world.expect_fresh(reader, writer, ms(500));

    let connected = Event::Connected(hub_address(0));
    assert_eq!(
        world.events(console),
        [connected.clone(), Event::Degraded, Event::Recovering, connected]
    );
    let paused = world.nodes[console].events[1].0..world.nodes[console].events[3].0;
    assert!(!world.reader(reader).messages.iter().any(|(taken, _)| paused.contains(taken)));
    assert_eq!(close_reasons(&mut world, reader), []);
}

#[test]
fn n4_n5_a_flow_goes_through_its_states_at_each_end_alone() {
    let (mut world, robot, console) = World::with_robot_and_console(4);
    let reader = world.read(console, "/amr/imu");
    let writer = world.write(robot, "/amr/imu", Qos::telemetry(), (10.0, 40));
    let handle = world.writer(writer).handle;
    assert_eq!(state(&mut world, writer), FlowState::Negotiating);
    reach(&mut world, writer, FlowState::Active);
    world.black_out(robot, ms(2000));
    reach(&mut world, writer, FlowState::Paused);
    reach(&mut world, writer, FlowState::Active);
    world.run(ms(500));

    world.stop_writing(writer);
    world.black_out(robot, ms(500));
    world.act(robot, |core, now| core.close_publication(now, handle));
    world.run(ms(400));
    assert_eq!(
        (state(&mut world, writer), close_reasons(&mut world, reader)),
        (FlowState::Closing, vec![])
    );
    reach(&mut world, writer, FlowState::Closed);
    world.run(ms(20));
    assert_eq!(close_reasons(&mut world, reader), [CloseReason::PublisherStopped]);
}

#[test]
fn n5_a_flow_can_close_while_it_negotiates() {
    let (mut world, robot, _) = World::with_robot_and_console(5);
    let flows = world.hub().directory.sizes().flows;
    let handle =
        world.act(robot, |core, now| core.advertise(now, "imu", Qos::telemetry().into())).unwrap();
    world.act(robot, |core, now| core.close_publication(now, handle));
    let mut states = vec![];
    for _ in 0..200 {
        states.push(world.core(robot).publication(handle).unwrap().state);
        world.run(ms(1) / 10);
    }
    states.dedup();
    assert_eq!(states, [FlowState::Negotiating, FlowState::Closing, FlowState::Closed]);
    assert_eq!(world.hub().directory.sizes().flows, flows);
}

#[test]
fn n3_what_has_come_is_kept_from_the_application_until_the_connection_recovers_or_ends() {
    for outage in [ms(4000), ms(12_000)] {
        let (mut world, robot, console) = World::with_robot_and_console(3);
        let reader = world.read(console, "/amr/log");
        world.reader(reader).asleep_until = world.now + ms(3000);
        let writer = world.write(robot, "/amr/log", Qos::reliable(), (100.0, 40));
        world.writer(writer).limit = 50;
        world.run(ms(1000));
        world.black_out(console, outage);
        world.run(ms(3900));
        assert_eq!(world.reader(reader).numbers(), [0; 0]);
        world.run(outage - ms(3000));
        assert_eq!(world.reader(reader).numbers(), Vec::from_iter(1..=50));
    }
}

#[test]
fn n7_an_expired_flows_unread_data_is_dropped_unless_it_was_acknowledged() {
    for (qos, kept) in [(Qos::telemetry().ttl(ms(60_000)), 0), (Qos::reliable(), 5)] {
        let (mut world, robot, console) = World::with_robot_and_console(6);
        let reader = world.read(console, "/amr/brief");
        world.reader(reader).asleep_until = world.now + ms(2000);
        let writer = world.write(robot, "/amr/brief", qos.lifetime(ms(1000)), (10.0, 40));
        world.writer(writer).limit = 5;
        world.run(ms(2100));
        assert_eq!(world.reader(reader).messages.len(), kept);
        assert_eq!(world.core(console).ledger().drops.get(DropReason::Expired), 5 - kept as u64);
    }
}

#[test]
fn n7_a_flow_expires_with_its_grant_or_its_connection() {
    let (mut world, robot, console) = World::with_robot_and_console(6);
    let (brief, lasting) = (world.read(console, "/amr/brief"), world.read(console, "/amr/lasting"));
    let writer = world.write(robot, "/amr/brief", Qos::telemetry().lifetime(ms(2500)), (10.0, 40));
    world.write(robot, "/amr/lasting", Qos::telemetry(), (10.0, 40));
    reach(&mut world, writer, FlowState::Expired);
    world.run(ms(500));
    assert_eq!(close_reasons(&mut world, brief), [CloseReason::FlowExpired]);
    assert!((25..=26).contains(&world.reader(brief).messages.len()));
    let handle = world.writer(writer).handle;
    world.act(robot, |core, now| core.close_publication(now, handle));
    assert_eq!(state(&mut world, writer), FlowState::Closed);

    world.kill(robot);
    world.run(ms(10_100));
    assert_eq!(close_reasons(&mut world, lasting), [CloseReason::FlowExpired]);
    assert!(world.hub().shard_sizes().iter().all(|sizes| sizes.contexts == 0));
}

#[test]
fn n8_data_starts_only_after_the_subscribe_ack() {
    let (mut world, robot, _) = World::with_robot_and_console(7);
    world.write(robot, "/amr/imu", Qos::telemetry(), (100.0, 40));
    world.run(ms(100));
    let mut raw = Raw::connect(&mut world, "raw", Role::Observer);
    subscribe(&mut raw, &mut world, "/amr/imu");
    let Some((flow, Control::SubscribeResponse(response))) = raw.controls.pop_front() else {
        panic!("no response")
    };
    assert_eq!(response.flow.unwrap().qos, Qos::telemetry());
    (0..5).for_each(|_| raw.listen(&mut world));
    assert!(raw.sequences(flow).is_empty());
    raw.send_control(&mut world, flow, &Control::SubscribeAck(Empty {}));
    assert!(raw.sequences(flow).starts_with(&[1, 2, 3, 4, 5]));
}

#[test]
fn n8_the_pub_checks_existence_schema_and_qos() {
    let (mut world, robot, console) = World::with_robot_and_console(8);
    let schema = Schema { name: "Imu".into(), ..Schema::default() };
    world.write(
        robot,
        "/amr/imu",
        PublishOptions::new(Qos::telemetry()).schema(schema),
        (10.0, 40),
    );
    world.run(ms(100));
    let options = SubscribeOptions::new;
    let absent = world.read_with(console, "/amr/none", options().must_exist());
    let unsuited = [
        (options().schema("Twist"), RefusalCode::SchemaMismatch),
        (options().reliable(), RefusalCode::QosNotAcceptable),
        (options().class(Class::Command), RefusalCode::QosNotAcceptable),
    ];
    for (options, code) in unsuited {
        let reader = world.read_with(console, "/amr/imu", options);
        world.run(ms(300));
        assert_eq!(
            (refusals(&mut world, reader), world.reader(reader).numbers()),
            (vec![code], vec![])
        );
    }
    assert_eq!(
        world.reader(absent).error.as_ref().and_then(Error::code),
        Some(RefusalCode::NoSuchFlow)
    );
}

#[test]
fn n9_the_hub_offers_a_flow_to_a_standing_interest_and_waits_for_the_answer() {
    let (mut world, robot, _) = World::with_robot_and_console(9);
    let mut raw = Raw::connect(&mut world, "raw", Role::Observer);
    subscribe(&mut raw, &mut world, "/*/imu");
    world.write(robot, "/amr/imu", Qos::telemetry(), (100.0, 40));
    (0..3).for_each(|_| raw.listen(&mut world));
    let Some((flow, Control::PublishRequest(offer))) = raw.controls.pop_back() else {
        panic!("no offer")
    };
    assert_eq!((&*offer.flow.name, raw.sequences(flow)), ("/amr/imu", vec![]));

    let response = PublishResponse {
        request: offer.request,
        grant: Some(offer.flow.qos),
        ..PublishResponse::default()
    };
    raw.send_control(&mut world, flow, &Control::PublishResponse(response));
    assert_eq!(raw.controls.pop_back(), Some((flow, Control::PublishAck(Empty {}))));
    assert!(raw.sequences(flow).starts_with(&[1, 2, 3]));
}

#[test]
fn n9_a_waiting_subscriber_hears_a_one_shot_publisher() {
    let (mut world, robot, console) = World::with_robot_and_console(10);
    world.set_faults(console, |faults| faults.delay = ms(100));
    let reader = world.read(console, "/amr/*");
    world.run(ms(300));
    let writer = world.write(robot, "/amr/once", Qos::telemetry(), (1.0, 40));
    world.run(ms(1));
    world.close_writer(writer);
    world.run(ms(1000));
    assert_eq!(world.reader(reader).numbers(), [1]);
    let reader = world.reader(reader);
    assert!(reader.others.last().unwrap().0 >= reader.messages[0].0);
}

#[test]
fn n13_only_flow_data_has_a_sequence_and_a_new_epoch_starts_at_1() {
    let (mut world, robot, _) = World::with_robot_and_console(11);
    let mut raw = Raw::connect(&mut world, "raw", Role::Observer);
    subscribe(&mut raw, &mut world, "/amr/imu");
    let mut flows = Vec::new();
    for _ in 0..2 {
        let writer = world.write(robot, "/amr/imu", Qos::reliable(), (200.0, 40));
        raw.listen(&mut world);
        let Some((flow, Control::PublishRequest(offer))) = raw.controls.pop_back() else {
            panic!("no offer")
        };
        let response = PublishResponse {
            request: 1,
            grant: Some(offer.flow.qos),
            ..PublishResponse::default()
        };
        raw.send_control(&mut world, flow, &Control::PublishResponse(response));
        world.close_writer(writer);
        (0..2).for_each(|_| raw.listen(&mut world));
        let mut sequences = raw.sequences(flow);
        sequences.dedup();
        assert_eq!(sequences, Vec::from_iter(1..=world.writer(writer).published));
        flows.push(flow);
    }
    assert_eq!((flows[1].channel, flows[1].epoch), (flows[0].channel, flows[0].epoch + 1));
    let heartbeat = [0; 20];
    raw.send(
        &mut world,
        &crate::raw::frame(
            flowhub::wire::frame::Header::signal(Kind::Heartbeat, FlowId::CONTROL, 20),
            &heartbeat,
        ),
    );
    let signals: Vec<_> =
        raw.frames.iter().filter(|(header, _)| header.kind() != Some(Kind::FlowData)).collect();
    assert!(!signals.is_empty() && signals.iter().all(|(header, _)| header.sequence(0) == 0));
}

#[test]
fn n16_n17_each_close_gives_its_reason_and_the_final_sequence() {
    use CloseReason::*;
    let (mut world, _, console) = World::with_robot_and_console(12);
    let reader = world.read(console, "/raw/*");
    let mut raw = Raw::connect(&mut world, "raw", Role::Robot);
    let reasons = [
        Normal,
        Unsubscribe,
        PublisherStopped,
        QosNotAcceptable,
        FlowExpired,
        SessionDegraded,
        RateLimited,
        PayloadSchemaChanged,
        InternalError,
    ];
    for reason in reasons {
        let flow = raw.publish(&mut world, "imu", Qos::telemetry());
        raw.send_data(&mut world, flow, 1, b"one");
        let close = FlowClose { final_sequence: Some(3), ..FlowClose::new(reason).saying("why") };
        raw.send_control(&mut world, flow, &Control::FlowClose(close));
        let heard = world.reader(reader).closes().pop();
        assert_eq!(
            heard,
            Some(FlowClose { final_sequence: Some(1), ..FlowClose::new(reason).saying("why") })
        );
    }
    assert_eq!(world.hub().ledger().drops.get(DropReason::Lost), 2 * reasons.len() as u64);
}

#[test]
fn n16_the_sub_may_close_too() {
    let (mut world, robot, console) = World::with_robot_and_console(13);
    let reader = world.read(console, "/amr/imu");
    let writer = world.write(robot, "/amr/imu", Qos::telemetry(), (10.0, 40));
    let handle = world.writer(writer).handle;
    world.expect_fresh(reader, writer, ms(500));
    assert!(world.core(robot).publication(handle).unwrap().subscribed);
    world.close_reader(reader);
    world.run(ms(500));
    assert!(!world.core(robot).publication(handle).unwrap().subscribed);
    assert_eq!(world.hub().directory.sizes().deliveries, 0);
}

#[test]
fn n17_a_new_schema_closes_the_old_flow_with_that_reason() {
    let (mut world, robot, console) = World::with_robot_and_console(14);
    let reader = world.read(console, "/amr/imu");
    for name in ["ImuV1", "ImuV2"] {
        let schema = Schema { name: name.into(), ..Schema::default() };
        let writer = world.write(
            robot,
            "/amr/imu",
            PublishOptions::new(Qos::telemetry()).schema(schema),
            (10.0, 40),
        );
        world.expect_fresh(reader, writer, ms(500));
    }
    assert_eq!(close_reasons(&mut world, reader), [CloseReason::PayloadSchemaChanged]);
}

#[test]
fn n19_policy_settles_the_grant_before_any_data_and_says_what_it_changed() {
    let (mut world, robot, console) = World::with_robot_and_console(15);
    let helm = world.read_commands(robot, "cmd_vel");
    let writer = world.write(console, "/amr/cmd_vel", Qos::reliable().latched(), (20.0, 40));
    world.expect_fresh(helm, writer, ms(500));
    let handle = world.writer(writer).handle;
    let status = world.core(console).publication(handle).unwrap();
    assert_eq!(status.grant, Some(Qos::command()));
    assert!(status.changes[0].contains("carries commands"), "{:?}", status.changes);

    // Neither a bad link nor a subscriber that wants less changes it.
    world.read_with(console, "/amr/cmd_vel", SubscribeOptions::new().max_rate(1.0).ttl(ms(10)));
    world.set_faults(console, |faults| faults.loss = 0.4);
    world.run(ms(3000));
    assert_eq!(world.core(console).publication(handle).unwrap().grant, Some(Qos::command()));
}

#[test]
fn n19_a_sub_cannot_answer_with_another_grant() {
    let (mut world, robot, _) = World::with_robot_and_console(16);
    let mut raw = Raw::connect(&mut world, "raw", Role::Observer);
    subscribe(&mut raw, &mut world, "/*/imu");
    world.write(robot, "/amr/imu", Qos::telemetry(), (100.0, 40));
    raw.listen(&mut world);
    let (flow, _) = raw.controls.pop_back().unwrap();
    let response =
        PublishResponse { request: 1, grant: Some(Qos::reliable()), ..PublishResponse::default() };
    raw.send_control(&mut world, flow, &Control::PublishResponse(response));
    let Some((_, Control::FlowClose(close))) = raw.controls.pop_back() else { panic!("no close") };
    assert_eq!((raw.sequences(flow), close.reason), (vec![], CloseReason::QosNotAcceptable));
}

#[test]
fn f17_downsampling_meets_the_grant_for_each_flow() {
    for (published, wanted, flows) in
        [(10.0, 8.0, 1), (10.0, 10.0, 1), (100.0, 30.0, 1), (20.0, 1.0, 3)]
    {
        let (mut world, robot, console) = World::with_robot_and_console(17);
        let reader = world.read_with(console, "/amr/*", SubscribeOptions::new().max_rate(wanted));
        let writers = Vec::from_iter((0..flows).map(|flow| {
            world.write(robot, &format!("/amr/s{flow}"), Qos::telemetry(), (published, 40))
        }));
        for &writer in &writers {
            // A span of a fifth of the period is a jitter of 10% either way.
            world.writer(writer).jitter = world.writer(writer).interval / 5;
        }
        world.run(ms(100_000));
        for writer in writers {
            let count = world
                .reader(reader)
                .messages
                .iter()
                .filter(|(_, stamp)| stamp.writer == writer)
                .count();
            assert!(
                (count as f64 / 100.0 / wanted - 1.0).abs() <= 0.02,
                "{published} to {wanted} Hz gave {count} in 100 s"
            );
        }
        assert_eq!(
            world.hub().ledger().drops.get(DropReason::Downsampled) == 0,
            published == wanted
        );
    }
}
