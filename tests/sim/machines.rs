//! One robot's credential on several machines, on one hub and across hubs.

use flowhub::{Credential, Event, Qos, Received, RefusalCode, Role};

use crate::ms;
use crate::world::{World, hub_address};

/// A robot's program: it obeys commands, publishes and serves.
#[derive(Clone, Copy)]
struct Program {
    node: usize,
    commands: usize,
    odometry: usize,
    server: usize,
}

struct Site {
    world: World,
    credential: Credential,
    desk: usize,
    commander: usize,
    watcher: usize,
}

impl Site {
    fn new(mut world: World) -> Site {
        let credential = world.enroll("amr", Role::Robot);
        let desk = world.join_on(&[world.hubs.len() - 1], "desk", Role::Operator);
        let commander = world.write(desk, "/amr/cmd_vel", Qos::command(), (50.0, 48));
        let watcher = world.read(desk, "/amr/odometry");
        Site { world, credential, desk, commander, watcher }
    }

    fn machine(&mut self, hub: usize, boot_id: u8, credential: Credential) -> usize {
        let node = self.world.add_machine(credential);
        self.world.nodes[node].boot_id = boot_id;
        self.world.boot(node);
        self.world.act(node, |core, _| core.set_hubs(vec![hub_address(hub)]));
        node
    }

    fn start(&mut self, hub: usize, boot_id: u8) -> Program {
        let node = self.machine(hub, boot_id, self.credential.clone());
        Program {
            node,
            commands: self.world.read_commands(node, "cmd_vel"),
            odometry: self.world.write(node, "/amr/odometry", Qos::telemetry(), (20.0, 48)),
            server: self.world.serve(node, "stop"),
        }
    }

    /// Over the next half second, all three names are `owner`'s and no other program's.
    fn assert_owner(&mut self, owner: Program, others: &[Program]) {
        let (since, world) = (self.world.now, &mut self.world);
        world.apps.servers[owner.server].is_mute = false;
        others.iter().for_each(|other| world.apps.servers[other.server].is_mute = true);
        let call = world.call(self.desk, "/amr/stop", ms(400));
        world.run(ms(500));
        assert!(matches!(world.apps.calls[call].outcome, Some((_, Ok(_)))), "it does not serve");
        assert!(world.reader(owner.commands).has(self.commander, since), "it does not obey");
        assert!(world.reader(self.watcher).has(owner.odometry, since), "it does not publish");
        for other in others {
            assert!(!world.reader(other.commands).has(self.commander, since), "two obey");
            assert!(!world.reader(self.watcher).has(other.odometry, since), "two publish");
        }
    }

    fn standbys(&self, program: Program) -> Vec<String> {
        let told = |event| if let Event::Standby(why) = event { Some(why.message) } else { None };
        self.world.events(program.node).into_iter().filter_map(told).collect()
    }
}

/// With the hubs of the first machine and of the second.
fn layouts(seed: u64) -> [(Site, usize, usize); 4] {
    let joined = |first, second| (Site::new(World::federation(seed)), first, second);
    [(Site::new(World::new(seed)), 0, 0), joined(0, 0), joined(0, 1), joined(1, 0)]
}

#[test]
fn a_second_machine_is_told_why_it_gets_nothing_and_takes_over_once_the_first_has_gone() {
    for (mut site, first_hub, second_hub) in layouts(1) {
        let first = site.start(first_hub, 1);
        site.world.run(ms(500));
        let second = site.start(second_hub, 2);
        let by_pattern = site.world.read(second.node, "/amr/**");
        site.world.run(ms(2000));
        site.assert_owner(first, &[second]);
        assert!(site.world.reader(second.commands).messages.is_empty());
        assert_eq!(site.world.speakers(by_pattern), [first.odometry]);
        assert_eq!(site.world.speakers(site.watcher), [first.odometry]);

        let told = site.standbys(second);
        assert_eq!((told.len(), site.standbys(first).len()), (2, 0), "{told:?}");
        assert!(told.iter().all(|why| why.contains("another machine")), "{told:?}");
        assert!(site.world.reader(by_pattern).others.iter().any(|(_, other)| {
            matches!(other, Received::Refused(why) if why.message.contains("/amr/cmd_vel"))
        }));

        // A machine that is known to be another keeps its names through a blackout.
        site.world.black_out(first.node, ms(4000));
        site.world.run(ms(5000));
        site.assert_owner(first, &[second]);
        assert!(site.world.reader(second.commands).messages.is_empty());

        site.world.kill(first.node);
        site.world.run(ms(11_000));
        site.assert_owner(second, &[]);
        site.world.expect_fresh(by_pattern, site.commander, ms(100));
        if site.world.hubs.len() > 1 {
            site.world.assert_federation_is_idle();
        }
    }
}

#[test]
fn a_robot_that_reboots_has_its_names_as_soon_as_its_old_connection_is_silent() {
    for (downtime, recovery) in [(3000, 300), (0, 2000)] {
        for (mut site, first_hub, second_hub) in layouts(2) {
            let before = site.start(first_hub, 1);
            site.world.run(ms(500));
            site.world.kill(before.node);
            site.world.run(ms(downtime));
            let after = site.start(second_hub, 2);
            site.world.run(ms(recovery));
            println!("down for {downtime} ms, from hub {first_hub} to hub {second_hub}");
            site.assert_owner(after, &[]);
            assert_eq!(site.standbys(after), [""; 0]);
        }
    }
}

#[test]
fn processes_on_one_machine_all_obey_and_the_later_takes_over() {
    for (mut site, first_hub, second_hub) in layouts(3) {
        let first = site.start(first_hub, 1);
        site.world.run(ms(500));
        let second = site.start(second_hub, 1);
        site.world.run(ms(200));
        site.assert_owner(second, &[]);
        site.world.expect_fresh(first.commands, site.commander, ms(100));
        assert!(site.world.writer(first.odometry).error.is_some());
    }
}

#[test]
fn two_machines_may_use_different_names_and_the_first_can_have_any_back() {
    for (mut site, first_hub, second_hub) in layouts(4) {
        let idle = site.machine(first_hub, 1, site.credential.clone());
        site.world.run(ms(500));
        let second = site.start(second_hub, 2);
        site.world.run(ms(200));
        site.assert_owner(second, &[]);

        let first = site.start(first_hub, 1);
        site.world.run(ms(1000));
        site.assert_owner(first, &[second]);
        for node in [idle, first.node] {
            site.world.act(node, |core, now| core.close(now));
        }
        site.world.run(ms(1000));
        site.assert_owner(second, &[first]);
    }
}

#[test]
fn of_two_machines_that_start_together_one_has_every_name() {
    for seed in 5..9 {
        for (mut site, first_hub, second_hub) in layouts(seed) {
            let programs = [site.start(first_hub, 1), site.start(second_hub, 2)];
            site.world.run(ms(3000));
            let loser = usize::from(site.standbys(programs[0]).is_empty());
            site.assert_owner(programs[1 - loser], &[programs[loser]]);
            site.world.act(programs[1 - loser].node, |core, now| core.close(now));
            site.world.run(ms(1000));
            site.assert_owner(programs[loser], &[]);
        }
    }
}

#[test]
fn hubs_that_were_apart_leave_the_names_to_the_first_machine() {
    for (first_hub, second_hub) in [(0, 1), (1, 0)] {
        let mut site = Site::new(World::federation(9));
        let first = site.start(first_hub, 1);
        site.world.run(ms(500));
        site.world.cut_off(second_hub, ms(15_000));
        site.world.run(ms(13_000));
        let second = site.start(second_hub, 2);
        site.world.run(ms(6000));
        site.assert_owner(first, &[second]);
        site.world.act(first.node, |core, now| core.close(now));
        site.world.run(ms(1000));
        site.assert_owner(second, &[]);
    }
}

#[test]
fn operators_share_a_credential_between_machines() {
    let mut site = Site::new(World::new(10));
    let credential = site.world.enroll("shift", Role::Operator);
    let nodes = [1, 2].map(|boot_id| site.machine(0, boot_id, credential.clone()));
    let writers = nodes.map(|node| {
        let reader = site.world.read(node, "/amr/cmd_vel");
        let writer = site.world.write(node, "/shift/notes", Qos::telemetry(), (20.0, 48));
        site.world.expect_fresh(reader, site.commander, ms(200));
        writer
    });
    site.world.run(ms(200));
    assert_eq!(writers.map(|writer| site.world.writer(writer).error.is_some()), [true, false]);
}

#[test]
fn a_publication_on_standby_says_so_and_closes_without_waiting() {
    let mut site = Site::new(World::new(11));
    let first = site.start(0, 1);
    site.world.run(ms(500));
    let second = site.start(0, 2);
    site.world.run(ms(2000));
    let handle = site.world.writer(second.odometry).handle;
    let flushed = site.world.act(second.node, |core, now| core.is_flushed(now, handle));
    assert_eq!(flushed.unwrap_err().code(), Some(RefusalCode::NameHeld));
    site.world.close_writer(second.odometry);
    assert!(site.world.core(second.node).publication(handle).is_none());
    site.world.act(first.node, |core, now| core.close(now));
    site.world.run(ms(500));
    // The commander's flow, and the robot's presence.
    assert_eq!(site.world.hub().directory.sizes().flows, 2);
    [second.node, site.desk].into_iter().for_each(|node| site.world.kill(node));
    site.world.run(ms(11_000));
    site.world.outlast_sessions();
    site.world.hub().assert_empty();
}
