//! Large messages, wide fan-out, narrow paths and floods, and what they do to everyone else.

use std::time::Duration;

use flowhub::flow::budget::{Budget, Memory, Share};
use flowhub::flow::{Clocks, Fault, FlowState, Inbound, Intake};
use flowhub::hub::{Settings, ShardSizes};
use flowhub::net::BASE_DATAGRAM_BYTES;
use flowhub::time::Time;
use flowhub::wire::body::RawBody;
use flowhub::wire::control::{Control, Empty, SubscribeRequest};
use flowhub::wire::datagram::ConnectionId;
use flowhub::wire::frame::{ChannelId, FRAGMENT_BYTES, FlowId, Fragment, Frames, Header, Kind};
use flowhub::{Codec, DropReason, Event, Ledger, Priority, Qos, Role};
use zerocopy::IntoBytes;

use crate::frames::Bench;
use crate::link::Faults;
use crate::ms;
use crate::raw::{Raw, frame};
use crate::world::World;

const MIB: usize = 1 << 20;
const MBIT: f64 = 125_000.0;

fn with_memory(shards: usize, memory_bytes: usize) -> World {
    let mut settings = Settings::new(shards);
    settings.limits.memory_bytes = Some(memory_bytes as u64);
    World::with(1, settings, 1)
}

fn limited(mbit: f64) -> Faults {
    Faults { bytes_per_second: Some(mbit * MBIT), queue: ms(200), ..Faults::default() }
}

fn lasting_telemetry() -> Qos {
    let mut qos = Qos::telemetry();
    qos.ttl = None;
    qos
}

fn join_robots(world: &mut World, count: usize) -> Vec<usize> {
    let robots = Vec::from_iter((0..count).map(|it| world.join(&format!("r{it}"), Role::Robot)));
    world.run_until(ms(10_000 + count as u64), "all are connected", |world| {
        robots.iter().all(|&robot| world.core(robot).is_connected())
    });
    robots
}

/// A flow under the node's own name, which stops after `count` messages.
fn send(
    world: &mut World,
    (node, leaf): (usize, &str),
    qos: Qos,
    shape: (f64, usize),
    count: u64,
) -> usize {
    let name = format!("/{}/{leaf}", world.nodes[node].credential.name);
    let writer = world.write(node, &name, qos, shape);
    world.writer(writer).limit = count;
    writer
}

fn held(world: &mut World, bytes: impl Fn(&ShardSizes) -> usize) -> usize {
    world.hub().shard_sizes().iter().map(bytes).sum()
}

fn queued(sizes: &ShardSizes) -> usize {
    sizes.queued_bytes as usize
}

fn await_messages(world: &mut World, reader: usize, count: usize, limit: Duration) {
    let what = format!("{count} messages");
    world.run_until(limit, &what, |world| world.reader(reader).messages.len() >= count);
}

/// The reader has had all of the writer's messages, none of them older than `oldest`.
#[track_caller]
fn assert_prompt(world: &mut World, (reader, writer): (usize, usize), oldest: Duration) {
    world.stop_writing(writer);
    world.run(oldest);
    let (published, latencies) = (world.writer(writer).published, world.reader(reader).latencies());
    let name = &world.writer(writer).name;
    assert_eq!(latencies.len() as u64, published, "messages of {name} are missing");
    assert!(latencies.last().unwrap() <= &oldest, "{name} took {:?}", latencies.last());
}

#[track_caller]
fn assert_unbroken(world: &World) {
    let mut events = world.nodes.iter().flat_map(|node| &node.events);
    assert_eq!(events.find(|(_, event)| matches!(event, Event::Disconnected(_))), None);
}

/// A planner joins late, on a link that takes 5 ms for each map.
fn fetch_maps(count: usize, memory_bytes: usize) {
    let mut world = with_memory(2, memory_bytes);
    for robot in join_robots(&mut world, count) {
        world.nodes[robot].up.faults.datagram_bytes = 8972;
        send(&mut world, (robot, "map"), Qos::reliable().latched(), (1.0, MIB / 2), 1);
    }
    world.run_until(ms(5000), "the hub has the maps", |world| {
        world.hub().ledger().received == count as u64
    });
    let planner = world.join("planner", Role::Operator);
    world.set_faults(planner, |faults| *faults = Faults { datagram_bytes: 8972, ..limited(840.0) });
    let reader = world.read(planner, "/*/map");
    await_messages(&mut world, reader, count, ms(300 + 6 * count as u64));
    assert_eq!(world.core(planner).ledger().drops.get(DropReason::Deferred), 0);
    assert!(world.reader(reader).gaps().is_empty());
    assert_unbroken(&world);
}

#[test]
fn two_hundred_latched_maps_come_at_the_links_rate() {
    fetch_maps(200, 8 << 30);
}

#[test]
#[ignore = "takes 7 GB"]
fn tenfold_latched_maps_come_at_the_links_rate() {
    fetch_maps(2000, 16 << 30);
    fetch_maps(6000, 64 << 30);
}

fn fan_out(robots: usize, messages: usize) {
    let (mut world, amr, desk) = World::with_robot_and_console(2);
    let robots = join_robots(&mut world, robots);
    let readers = Vec::from_iter(robots.iter().map(|&robot| world.read(robot, "/fleet/plan")));
    let helm = world.read(amr, "/amr/cmd_vel");
    let office = world.join("office", Role::Operator);
    let writer = world.write(office, "/fleet/plan", Qos::reliable(), (1e6, 1000));
    let commands = world.write(desk, "/amr/cmd_vel", Qos::command(), (200.0, 48));
    [writer, commands].into_iter().for_each(|it| world.stop_writing(it));
    world.run(ms(1000));
    (world.writer(writer).limit, world.writer(commands).limit) = (messages as u64, u64::MAX);
    [office, desk].into_iter().for_each(|node| world.schedule_turn(node, world.now));
    let mut most = 0;
    world.run_until(ms(1000), "every robot has the plan", |world| {
        most = most.max(held(world, queued));
        readers.iter().all(|&reader| world.reader(reader).messages.len() == messages)
    });
    assert!((1..world.settings.shards * messages * 1100).contains(&most), "{most} bytes were held");
    assert_prompt(&mut world, (helm, commands), ms(10));
}

#[test]
fn a_reliable_flow_to_many_robots_is_held_once_on_each_shard() {
    fan_out(100, 100);
}

#[test]
#[ignore = "takes several seconds"]
fn a_reliable_flow_to_2000_robots_is_held_once_on_each_shard() {
    fan_out(2000, 100);
}

#[test]
#[ignore = "takes minutes"]
fn tenfold_a_reliable_flow_to_many_robots_is_held_once_on_each_shard() {
    fan_out(2000, 1000);
    fan_out(20_000, 100);
}

/// The robots send more than the recorder's link carries, for longer than a flow's window lasts.
fn record_slowly(count: usize, memory_bytes: usize) {
    let mut world = with_memory(2, memory_bytes);
    let recorder = world.join("recorder", Role::Operator);
    let reader = world.read(recorder, "/*/log");
    let robots = join_robots(&mut world, count);
    world.set_faults(recorder, |faults| *faults = limited(count as f64 / 50.0));
    for robot in robots {
        send(&mut world, (robot, "log"), Qos::reliable(), (2.0, 16_000), 20);
    }
    await_messages(&mut world, reader, count * 20, ms(170_000));
    assert!(world.reader(reader).gaps().is_empty());
    assert_unbroken(&world);
}

#[test]
#[ignore = "takes minutes"]
fn tenfold_a_lone_recorder_on_a_slow_link_is_not_cut_off() {
    record_slowly(1000, 1 << 30);
    record_slowly(10_000, 8 << 30);
}

/// A camera and a log whose messages go in fragments, each with its reader.
fn start_bystanders(world: &mut World, robot: usize, desk: usize) -> [(usize, usize); 2] {
    let flows = [("camera", Qos::telemetry(), 100_000), ("log", Qos::reliable(), 4000)];
    flows.map(|(leaf, qos, bytes)| {
        let reader = world.read(desk, &format!("/*/{leaf}"));
        world.run(ms(50));
        (reader, send(world, (robot, leaf), qos, (10.0, bytes), u64::MAX))
    })
}

#[test]
fn slow_uploads_leave_reassembly_memory_for_others() {
    upload_slowly(40, MIB, 256 * MIB, 20.0);
}

#[test]
#[ignore = "takes 9 GB"]
fn tenfold_slow_uploads_leave_reassembly_memory_for_others() {
    upload_slowly(100, 4_000_000, 8 << 30, 100.0);
    upload_slowly(1000, 4_000_000, 8 << 30, 1000.0);
}

fn upload_slowly(count: usize, bytes: usize, memory_bytes: usize, mbit: f64) {
    let mut world = with_memory(1, memory_bytes);
    let (amr, desk) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
    let archive = world.join("archive", Role::Operator);
    let uploads = world.read(archive, "/*/bag");
    let robots = join_robots(&mut world, count);
    world.share_link(&robots, limited(mbit));
    for robot in robots {
        send(&mut world, (robot, "bag"), Qos::reliable().priority(Priority::Low), (1.0, bytes), 1);
    }
    world.run(ms(1000));
    assert!(world.hub().ledger().drops.get(DropReason::Deferred) > 0, "memory was not short");
    let bystanders = start_bystanders(&mut world, amr, desk);
    world.run(ms(2000));
    bystanders.into_iter().for_each(|flow| assert_prompt(&mut world, flow, ms(100)));
    let least = Duration::from_secs_f64((count * bytes) as f64 / (mbit * MBIT));
    await_messages(&mut world, uploads, count, least.mul_f64(1.2));
}

#[test]
fn a_message_as_large_as_the_reassembly_memory_stops_no_small_one() {
    // The upload fills the memory in the first case, and its robot's share of it in the second.
    for (memory_bytes, is_same_robot) in [(256 * MIB, false), (512 * MIB, true)] {
        let mut world = with_memory(1, memory_bytes);
        let [desk, archive] = ["desk", "archive"].map(|name| world.join(name, Role::Operator));
        let robots = join_robots(&mut world, 2);
        world.read(archive, "/*/bag");
        world.share_link(&robots[..1], limited(20.0));
        let qos = Qos::reliable().priority(Priority::Low);
        send(&mut world, (robots[0], "bag"), qos, (1.0, 16 * MIB), 1);
        world.run(ms(300));
        let bystanders = start_bystanders(&mut world, robots[usize::from(!is_same_robot)], desk);
        world.run(ms(1000));
        bystanders.into_iter().for_each(|flow| assert_prompt(&mut world, flow, ms(150)));
    }
}

#[test]
fn a_robots_upload_leaves_reassembly_memory_for_its_own_large_frames() {
    let mut world = with_memory(1, 512 * MIB);
    let (robot, desk) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
    let reader = world.read(desk, "/amr/camera");
    world.share_link(&[robot], limited(20.0));
    send(&mut world, (robot, "bag"), Qos::reliable().priority(Priority::Low), (1.0, 16 * MIB), 1);
    world.run(ms(300));
    let writer = send(&mut world, (robot, "camera"), Qos::telemetry(), (2.0, 400_000), 3);
    world.run(ms(1100));
    assert_prompt(&mut world, (reader, writer), ms(300));
}

#[test]
fn flows_that_wait_for_reassembly_memory_take_it_in_turn_without_a_pause() {
    let mut settings = Settings::new(1);
    settings.limits.reassembly_bytes_per_shard = 5000;
    let mut world = World::with(8, settings, 1);
    let (robot, desk) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
    world.set_faults(robot, |faults| faults.loss = 0.05);
    let reader = world.read(desk, "/amr/*");
    world.run(ms(500));
    for index in 0..200 {
        send(&mut world, (robot, &format!("s{index}")), Qos::reliable(), (1000.0, 3000), 2);
    }
    await_messages(&mut world, reader, 400, ms(3000));
    assert!(world.hub().ledger().drops.get(DropReason::Deferred) > 0);
}

#[test]
fn a_stop_and_a_negotiation_pass_a_large_reply() {
    pass_a_reply(1);
}

#[test]
#[ignore = "slow"]
fn tenfold_a_stop_and_a_negotiation_pass_a_large_reply() {
    pass_a_reply(10);
}

fn pass_a_reply(mebibytes: u32) {
    let (mut world, robot, desk) = World::with_robot_and_console(3);
    let planner = world.join("planner", Role::Operator);
    world.share_link(&[robot], Faults { delay: ms(10), ..limited(2.0) });
    world.serve(robot, "stop");
    let service = world.act(robot, |core, now| core.serve(now, "map")).unwrap();
    let reader = world.read(desk, "/amr/alarm");
    world.run(ms(200));
    let body = RawBody::new(Codec::Binary, vec![7; mebibytes as usize * MIB]);
    let fetch = world
        .act(planner, |it, now| it.call(now, "/amr/map", body.clone(), ms(20_000) * mebibytes));
    let fetch = fetch.unwrap();
    let stop = |world: &mut World| {
        world.run(ms(1000));
        let call = world.call(desk, "/amr/stop", ms(150));
        assert_eq!(world.outcome(call), (None, 1));
    };
    stop(&mut world);
    let mut request = None;
    world.run_until(ms(5500) * mebibytes, "the request", |world| {
        request = world.act(robot, |core, now| core.take_request(now, service)).unwrap();
        request.is_some()
    });
    let ticket = request.unwrap().ticket;
    world.act(robot, |core, now| core.respond(now, ticket, Ok(body.clone()))).unwrap();
    stop(&mut world);
    send(&mut world, (robot, "alarm"), Qos::reliable(), (1.0, 100), 1);
    await_messages(&mut world, reader, 1, ms(400));
    let mut outcome = world.act(planner, |core, _| core.take_outcome(fetch));
    assert!(outcome.is_none(), "the reply was over before the test");
    world.run_until(ms(5500) * mebibytes, "the reply", |world| {
        outcome = world.act(planner, |core, _| core.take_outcome(fetch));
        outcome.is_some()
    });
    assert!(outcome.unwrap().unwrap() == body);
}

#[test]
fn a_path_of_576_bytes_carries_every_class() {
    let mut world = World::new(4);
    let (robot, desk) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
    for node in [robot, desk] {
        world.set_faults(node, |faults| faults.datagram_bytes = 548);
    }
    let flows = [
        (robot, desk, "/amr/events", Qos::reliable(), (500.0, 100)),
        (robot, desk, "/amr/scan", Qos::reliable(), (10.0, 5000)),
        (robot, desk, "/amr/camera", Qos::telemetry(), (10.0, 20_000)),
        (desk, robot, "/amr/cmd_vel", Qos::command(), (10.0, 1000)),
    ];
    let flows = flows.map(|(from, to, name, qos, shape)| {
        (world.read(to, name), world.write(from, name, qos, shape))
    });
    world.run(ms(2000));
    flows.into_iter().for_each(|(reader, writer)| _ = world.expect_fresh(reader, writer, ms(150)));
    assert!(flows.iter().all(|flow| world.reader(flow.0).gaps().is_empty()));
    assert_unbroken(&world);
}

#[test]
fn a_path_that_narrows_in_mid_stream_loses_nothing_reliable() {
    for (before, after) in [(8972, 1472), (1472, 1232), (1472, 1000), (8972, 548)] {
        let (mut world, robot, desk) = World::with_robot_and_console(5);
        let set_width = |world: &mut World, datagram_bytes| {
            for node in [robot, desk] {
                world.set_faults(node, |it| *it = Faults { datagram_bytes, ..limited(100.0) });
            }
        };
        set_width(&mut world, before);
        let reader = world.read(desk, "/amr/*");
        world.run(ms(50));
        send(&mut world, (robot, "events"), Qos::reliable(), (1000.0, 1100), 300);
        send(&mut world, (robot, "bag"), Qos::reliable(), (1000.0, MIB), 4);
        world.run(ms(200));
        assert!(world.reader(reader).messages.len() < 304);
        set_width(&mut world, after);
        await_messages(&mut world, reader, 304, ms(2000));
        assert!(world.reader(reader).gaps().is_empty());
    }
}

/// Runs until `is_done`, and checks all the while what the hub holds.
fn run_within(world: &mut World, limit: usize, mut is_done: impl FnMut(&mut World) -> bool) {
    world.run_until(ms(5000), "the flood ends", |world| {
        let (queued, partial) = (held(world, queued), held(world, |it| it.reassembly_bytes));
        assert!(queued + partial <= limit, "{queued} and {partial} are over {limit}");
        is_done(world)
    });
}

#[test]
fn a_reliable_flood_is_pushed_back_within_the_memory_limit() {
    // Of 64 MiB, 8 are for queues, and 4 for such messages that are incomplete or out of order.
    for (bytes, count, most_queued) in [(1000, 400, 8 * MIB), (200_000, 2, 12 * MIB)] {
        let mut world = with_memory(2, 64 * MIB);
        let [recorder, desk] = ["recorder", "desk"].map(|name| world.join(name, Role::Operator));
        world.share_link(&[recorder], limited(40.0));
        let reader = world.read(recorder, "/*/flood");
        let robots = join_robots(&mut world, 41);
        let events = world.read(desk, "/*/events");
        world.run(ms(50));
        let writer = send(&mut world, (robots[40], "events"), Qos::reliable(), (20.0, 4000), 40);
        for &robot in &robots[..40] {
            send(&mut world, (robot, "flood"), Qos::reliable(), (1e5, bytes), count);
        }
        let start = world.now;
        run_within(&mut world, 12 * MIB, |world| {
            assert!(held(world, queued) <= most_queued);
            world.reader(reader).messages.len() as u64 == 40 * count
        });
        let took = world.now.since(start);
        assert!(took < ms(4500), "3.2 s of the link's time took {took:?}");
        assert!(world.hub().ledger().drops.get(DropReason::Deferred) > 0);
        assert!(world.reader(reader).gaps().is_empty());
        assert_prompt(&mut world, (events, writer), ms(200));
        assert_unbroken(&world);
    }
}

#[test]
fn reliable_messages_for_a_stalled_shard_stay_within_the_memory_limit() {
    let mut world = with_memory(2, 64 * MIB);
    let recorder = world.join("recorder", Role::Operator);
    let reader = world.read(recorder, "/*/flood");
    let robots = join_robots(&mut world, 40);
    let flood = |&robot| send(&mut world, (robot, "flood"), Qos::reliable(), (1e4, 1000), 0);
    let writers = Vec::from_iter(robots.iter().map(flood));
    world.run(ms(200));
    let shard = world.hub().shard_sizes().iter().position(|sizes| sizes.relays > 0).unwrap();
    world.hub().frozen = (shard, world.now + ms(400));
    writers.into_iter().for_each(|writer| world.writer(writer).limit = 500);
    robots.into_iter().for_each(|robot| world.schedule_turn(robot, world.now));
    world.run(ms(390));
    let bytes = world.hub().ledger().queued() as usize * 1000;
    assert!((MIB..8 * MIB).contains(&bytes), "{bytes} bytes wait");
    await_messages(&mut world, reader, 40 * 500, ms(3000));
}

#[test]
fn a_best_effort_flood_is_shed_and_counted_within_the_memory_limit() {
    let mut world = with_memory(2, 64 * MIB);
    let desk = world.join("desk", Role::Operator);
    world.share_link(&[desk], limited(8.0));
    let reader = world.read(desk, "/*/camera");
    let qos = lasting_telemetry();
    let cameras = join_robots(&mut world, 30);
    let cameras =
        cameras.iter().map(|&it| send(&mut world, (it, "camera"), qos, (5.0, 200_000), 5));
    let (cameras, end) = (Vec::from_iter(cameras), world.now + ms(2000));
    run_within(&mut world, 12 * MIB, |world| world.now >= end);
    assert!(world.reader(reader).messages.len() >= 8, "the link carries 10");
    cameras.into_iter().for_each(|writer| world.close_writer(writer));
    world
        .run_until(ms(30_000), "the queues empty", |it| it.hub().directory.sizes().deliveries == 0);
    world.run(ms(100));
    let total = world.total();
    assert!(total.drops.get(DropReason::QueueFull) > 0);
    assert_eq!(total.published + total.copied, total.delivered + total.drops.messages());
}

#[test]
fn a_large_best_effort_message_crosses_a_very_slow_uplink() {
    let (mut world, robot, desk) = World::with_robot_and_console(6);
    world.nodes[robot].up.faults = Faults { queue: ms(2000), ..limited(0.064) };
    let reader = world.read(desk, "/amr/photo");
    world.run(ms(100));
    send(&mut world, (robot, "photo"), lasting_telemetry(), (1.0, 100_000), 1);
    await_messages(&mut world, reader, 1, ms(20_000));
}

fn fragment(bench: &mut Bench, sequence: u64, total: usize, offset: usize, part: &[u8]) -> Vec<u8> {
    let head = Fragment { message_bytes: (total as u32).into(), offset: (offset as u32).into() };
    let body = [head.as_bytes(), part].concat();
    frame(bench.header(sequence, body.len()).fragmented(), &body)
}

#[test]
fn resends_that_are_cut_in_many_ways_are_no_fault() {
    let mut bench = Bench::new(Qos::reliable());
    let message = [9; 1500];
    let cuts = [500, 630, 760, 560, 690, 820, 600, 730].map(|start| start..1500);
    for range in cuts.into_iter().chain(std::iter::once(0..500)) {
        let frames = fragment(&mut bench, 1, message.len(), range.start, &message[range]);
        bench.raw.seal(&mut bench.world, &frames);
    }
    // The oracle knows only writers' messages.
    bench.world.reader(bench.reader).asleep_until = Time::NEVER;
    bench.raw.listen(&mut bench.world);
    let ledger = bench.world.hub().ledger();
    assert_eq!((ledger.received, ledger.drops.get(DropReason::BadLength)), (1, 0));
}

#[test]
fn a_begun_message_is_freed_when_the_one_that_ends_it_is_dropped() {
    let mut bench = Bench::new(Qos::telemetry().ttl(ms(60_000)));
    for offset in (0..40_000).step_by(FRAGMENT_BYTES) {
        let frames = fragment(&mut bench, 1, MIB, offset, &[9; FRAGMENT_BYTES]);
        bench.raw.send(&mut bench.world, &frames);
    }
    assert!(held(&mut bench.world, queued) > MIB);
    let origin = Raw::hub_time(&mut bench.world) - ms(61_000);
    let expired = frame(Header::data(bench.flow, Codec::Binary, 2, origin, 1), &[2]);
    bench.raw.send(&mut bench.world, &expired);
    assert!(bench.heard().is_empty());
    assert_eq!(held(&mut bench.world, queued), 0);
}

#[test]
fn late_repairs_are_not_taken_for_a_new_numbering() {
    let mut bench = Bench::new(lasting_telemetry());
    let starts = Vec::from_iter((1..=100).map(|it| fragment(&mut bench, it, 2000, 0, &[9; 1000])));
    starts.iter().chain(&starts[..5]).for_each(|frames| bench.raw.send(&mut bench.world, frames));
    for sequence in 80..=84 {
        let restamped = fragment(&mut bench, sequence, 2000, 1000, &[9; 1000]);
        bench.raw.send(&mut bench.world, &restamped);
    }
    assert_eq!(
        bench.drops(),
        [(DropReason::Lost, 84), (DropReason::Duplicate, 5), (DropReason::Late, 5)]
    );
}

#[test]
fn a_peer_with_no_features_gets_only_what_the_first_release_sent() {
    let mut settings = Settings::new(1);
    settings.limits.reassembly_bytes_per_shard = MIB;
    let mut world = World::with(7, settings, 1);
    let robot = world.join("amr", Role::Robot);
    let mut raw = Raw::connect(&mut world, "old", Role::Operator);
    for node in [robot, raw.node] {
        world.set_faults(node, |faults| faults.datagram_bytes = 8972);
    }
    for (request, leaf, qos) in [(1, "bag", Qos::reliable()), (2, "camera", Qos::telemetry())] {
        let writer = send(&mut world, (robot, leaf), qos, (100.0, 100_000), 0);
        world.run(ms(20));
        let name = format!("/amr/{leaf}");
        let request = SubscribeRequest { request, name, ..SubscribeRequest::default() };
        raw.send_control(&mut world, FlowId::CONTROL, &Control::SubscribeRequest(request));
        let flow = raw.controls.pop_back().unwrap().0;
        raw.send_control(&mut world, flow, &Control::SubscribeAck(Empty {}));
        world.writer(writer).limit = 3;
        world.schedule_turn(robot, world.now);
    }
    (0..30).for_each(|_| raw.listen(&mut world));

    // A peer that had asked for FLOW_WAIT would get one for the second of these.
    for (name, total) in [("first", 4 * MIB as u32), ("second", 4 * MIB as u32)] {
        let flow = raw.publish(&mut world, name, Qos::reliable());
        let body =
            [Fragment { message_bytes: total.into(), offset: 0.into() }.as_bytes(), &[9]].concat();
        let header = Header::data(flow, Codec::Binary, 1, Raw::hub_time(&mut world), body.len());
        raw.send(&mut world, &frame(header.fragmented(), &body));
    }
    assert_eq!(world.hub().ledger().drops.get(DropReason::Deferred), 1);

    assert_eq!(raw.longest, BASE_DATAGRAM_BYTES);
    let mut data_bytes = 0;
    for (header, body) in &raw.frames {
        assert!(!header.flow().is_stream() || header.flow() == FlowId::CONTROL);
        match header.kind().unwrap() {
            Kind::FlowWait => panic!("it was told to wait"),
            Kind::FlowData => {
                let (fragment, part) = Fragment::parse(body).unwrap();
                let offset = fragment.offset.get() as usize;
                let expected = (0, FRAGMENT_BYTES.min(100_000 - offset));
                assert_eq!((offset % FRAGMENT_BYTES, part.len()), expected);
                data_bytes += part.len();
            }
            _ => assert_eq!(header.room(), 0),
        }
    }
    assert_eq!(data_bytes, 600_000);
}

#[test]
fn a_wait_for_memory_is_not_held_against_the_sender() {
    let (id, start) = (FlowId { channel: ChannelId::to_hub(0, 1), epoch: 1 }, Time::default());
    let mut flow = Inbound::new(id, ConnectionId::new(0, 1), Codec::Binary, &Qos::reliable());
    flow.state = FlowState::Active;
    let (ledger, share) = (&mut Ledger::default(), &mut Share::default());
    let budget = &mut Budget::new(1 << 20, 1 << 20, 0);
    let intake = &mut Intake {
        now: start,
        connected: true,
        is_newest: true,
        most_messages: 100,
        last_loss: start,
        most_last_lost: 0,
        ledger,
        memory: Memory { share, budget },
    };
    for (sequence, queued_bytes) in [(2, 0), (1, 1 << 20)] {
        intake.memory.budget.set_queued(queued_bytes);
        let bytes = frame(Header::data(id, Codec::Binary, sequence, start, 1), &[9]);
        let clocks = Clocks { now: start, hub_now: start };
        flow.handle(&mut Frames(&bytes).next().unwrap().unwrap().into(), clocks, intake);
    }
    assert!(flow.is_holding() && flow.is_waiting());
    intake.now = start + ms(90_000);
    flow.sweep(intake);
    intake.memory.budget.set_queued(0);
    assert!(flow.try_resume(intake));
    for (millis, fault) in [(91_000, None), (151_000, Some(Fault::Stalled))] {
        intake.now = start + ms(millis);
        flow.sweep(intake);
        assert_eq!(flow.take_fault(), fault);
    }
}

#[test]
fn a_receiver_with_little_room_ahead_costs_a_lossy_flow_little_time() {
    let mut settings = Settings::new(1);
    settings.limits.reassembly_bytes_per_shard = 5000;
    let mut world = World::with(9, settings, 1);
    let (robot, desk) = (world.join("amr", Role::Robot), world.join("desk", Role::Operator));
    let reader = world.read(desk, "/amr/events");
    world.run(ms(100));
    world.nodes[robot].up.faults.loss = 0.1;
    send(&mut world, (robot, "events"), Qos::reliable(), (2000.0, 100), 2000);
    await_messages(&mut world, reader, 2000, ms(3000));
    assert!(world.hub().ledger().drops.get(DropReason::Deferred) > 0);
}

#[test]
fn on_a_lan_a_frame_leaves_at_once_and_draws_few_acks() {
    for (shape, most_acks) in [((50.0, 4000), 0.2), ((30.0, 100_000), 2.5), ((10.0, 400_000), 5.0)]
    {
        let (mut world, robot, console) = World::with_robot_and_console(1);
        world.hub().steers_truly = true;
        for node in [robot, console] {
            world.set_faults(node, |faults| faults.delay = Duration::from_micros(30));
        }
        let reader = world.read(console, "/*/camera");
        send(&mut world, (robot, "camera"), Qos::telemetry(), shape, u64::MAX);
        world.run(ms(500));
        world.reader(reader).messages.clear();
        let answers = |world: &World| world.core(robot).link().unwrap().peer_datagrams;
        let before = answers(&world);
        world.run(ms(2000));
        let delays = world.reader(reader).latencies();
        let acks = (answers(&world) - before) as f64 / delays.len() as f64;
        assert!(delays.len() as f64 >= 2.0 * shape.0 - 1.0);
        assert!(delays[delays.len() * 9 / 10] < ms(1), "{shape:?} took {delays:?}");
        assert!(acks <= most_acks, "{shape:?} drew {acks} ACKs each");
    }
}
