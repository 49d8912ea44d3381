//! Three hubs under random faults. Once they stop, every name must have one publisher, whom every
//! subscriber hears.

use flowhub::hub::Settings;
use flowhub::{Qos, Role};

use crate::chaos::WIDTHS;
use crate::link::Faults;
use crate::ms;
use crate::world::World;

const ROBOTS: usize = 3;
const MEASURED_SECONDS: u64 = 4;

#[test]
fn chaos_in_a_fleet_is_followed_by_progress() {
    crate::chaos::try_seeds(0..5, run);
}

fn run(seed: u64) {
    let mut settings = Settings::new(2);
    settings.timers.session_ms = 15_000;
    settings.limits.memory_bytes = (seed % 3 == 1).then_some(64 << 20);
    let mut world = World::federation_with(seed, settings);
    let join = |world: &mut World, name: String, role| {
        let (credential, first) = (world.enroll(&name, role), world.random.usize(..3));
        world.start_on(&[first, (first + 1) % 3], credential)
    };
    let desks = [0, 1, 2].map(|index| join(&mut world, format!("desk-{index}"), Role::Operator));
    let mut watchers = desks.map(|desk| world.read(desk, "/**"));
    let (mut writers, mut helms) = (Vec::new(), Vec::new());
    for index in 0..ROBOTS {
        let robot = join(&mut world, format!("amr-{index}"), Role::Robot);
        world.serve(robot, "stop");
        helms.push(world.read_commands(robot, "cmd_vel"));
        for (leaf, qos) in [("log", Qos::reliable()), ("pose", Qos::telemetry())] {
            writers.push(world.write(robot, &format!("/amr-{index}/{leaf}"), qos, (10.0, 200)));
        }
    }
    if seed % 4 == 3 {
        add_large_writers(&mut world, &mut writers);
    }
    if world.random.u8(..3) == 0 {
        let faults = Faults { bytes_per_second: Some(2e5), queue: ms(200), ..Faults::default() };
        world.share_link(&Vec::from_iter(desks.len()..world.nodes.len()), faults);
    }
    let (mut contenders, mut swarm) = (Vec::new(), Vec::new());
    for round in 0..40 {
        if seed % 50 == 48 && round == 30 {
            swarm.extend((0..2000).map(|index| {
                let name = format!("/amr-0/part/{index}");
                let writer = world.write(desks.len(), &name, Qos::reliable(), (1.0, 50));
                world.writer(writer).limit = 2;
                writer
            }));
        }
        let [hub, other, desk] = [(); 3].map(|()| world.random.usize(..3));
        let (robot, span) = (world.random.usize(..ROBOTS), ms(world.random.u64(100..13_000)));
        let until = world.now + span;
        match world.random.u8(..12) {
            0 => world.cut_off(hub, span),
            1 => world.backbone[hub][other].faults.dark_until = until,
            2 => world.backbone[hub][other].faults.held_until = world.now + span / 3,
            3 => world.set_backbone(hub, |faults| (faults.loss, faults.jitter) = (0.1, ms(30))),
            4 => world.start_hub(hub),
            5 => world.black_out(desk + 3 * (other % 2), span / 2),
            6 => _ = world.call(desks[desk], &format!("/amr-{robot}/stop"), span / 4),
            7 => {
                world.close_reader(watchers[desk]);
                world.run(span / 40);
                watchers[desk] = world.read(desks[desk], "/**");
            }
            8 => contenders.push(world.write(
                desks[desk],
                "/fleet/plan",
                Qos::reliable(),
                (10.0, 32),
            )),
            9 => {
                let width = WIDTHS[world.random.usize(..WIDTHS.len())];
                world.set_faults(desk + 3 * (other % 2), |faults| faults.datagram_bytes = width);
            }
            _ => {
                let name = format!("/amr-{robot}/cmd_vel");
                contenders.push(world.write(desks[desk], &name, Qos::command(), (10.0, 32)));
            }
        }
        let pause = world.random.u64(..1500);
        world.run(ms(pause));
    }
    (0..3).for_each(|hub| world.set_backbone(hub, |faults| *faults = Faults::backbone()));
    for node in 0..world.nodes.len() {
        world.set_faults(node, |faults| {
            *faults = Faults { datagram_bytes: faults.datagram_bytes, ..Faults::default() }
        });
    }
    world.run(ms(15_000));
    world.await_links(ms(10));

    contenders.retain(|&writer| world.apps.writers[writer].error.is_none());
    let mut names: Vec<_> = contenders.iter().map(|&it| world.writer(it).name.clone()).collect();
    names.sort();
    assert!(names.is_sorted_by(|a, b| a < b), "a name has two publishers: {names:?}");
    let start = world.now;
    world.run(ms(MEASURED_SECONDS * 1000));
    for writer in writers.into_iter().chain(contenders) {
        assert_eq!(world.writer(writer).error.as_ref().map(ToString::to_string), None);
        let robot =
            (0..ROBOTS).find(|robot| world.writer(writer).name == format!("/amr-{robot}/cmd_vel"));
        for reader in watchers.into_iter().chain(robot.map(|robot| helms[robot])) {
            let interval = world.writer(writer).interval;
            world.expect_fresh(reader, writer, interval + ms(200));
            let messages = world.reader(reader).messages.iter();
            let count =
                messages.filter(|it| it.1.writer == writer && it.1.published >= start).count();
            let wanted = (MEASURED_SECONDS as f64 / interval.as_secs_f64() * 0.9) as usize;
            let name = &world.writer(writer).name;
            assert!(count >= wanted, "reader {reader} got {count} of {name}, and not {wanted}");
        }
    }
    assert!(swarm.iter().all(|&writer| world.writer(writer).error.is_none()));
    world.assert_federation_is_idle();
}

/// Their messages cross the hubs in parts, but for the latched ones.
fn add_large_writers(world: &mut World, writers: &mut Vec<usize>) {
    for (leaf, qos, shape) in [
        ("camera", Qos::telemetry(), (1.0, 70_000)),
        ("scan", Qos::reliable(), (0.5, 150_000)),
        ("map", Qos::reliable().latched(), (0.5, 40_000)),
    ] {
        let index = world.random.usize(..ROBOTS);
        let robot = world.nodes.len() - ROBOTS + index;
        writers.push(world.write(robot, &format!("/amr-{index}/{leaf}"), qos, shape));
    }
}
