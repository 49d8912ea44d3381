//! Groups of subscribers, on one hub and across three.

use std::collections::BTreeSet;
use std::time::Duration;

use flowhub::time::Time;
use flowhub::wire::datagram::Header;
use flowhub::{Qos, RefusalCode, Role, SubscribeOptions};

use crate::backbone::HUBS;
use crate::chaos::try_seeds;
use crate::ms;
use crate::world::World;

const ROBOTS: usize = 6;

/// Robots that each write a log, and the members of a group that reads them.
struct Team {
    world: World,
    writers: Vec<usize>,
    readers: Vec<usize>,
}

impl Team {
    /// On one hub, and with the robots on two hubs and the members on all three.
    fn each(seed: u64, members: usize) -> [Team; 2] {
        [World::new(seed), World::federation(seed)].map(|it| Team::on(it, members, Qos::reliable()))
    }

    fn on(world: World, members: usize, qos: Qos) -> Team {
        let mut team = Team { world, writers: Vec::new(), readers: Vec::new() };
        (0..members).for_each(|_| _ = team.join());
        for index in 0..ROBOTS {
            let (world, name) = (&mut team.world, format!("amr-{index}"));
            let robot = world.robot_on(index % world.hubs.len().min(2), &name);
            team.writers.push(world.write(robot, &format!("/{name}/log"), qos, (50.0, 64)));
        }
        team.world.run(ms(500));
        team
    }

    fn join(&mut self) -> usize {
        let (world, index) = (&mut self.world, self.readers.len());
        let node = world.desk_on((index + 2) % world.hubs.len(), &format!("worker-{index}"));
        self.join_as(node, SubscribeOptions::new())
    }

    fn join_as(&mut self, node: usize, options: SubscribeOptions) -> usize {
        self.readers.push(self.world.read_with(node, "/*/log", options.group("logs")));
        self.world.run(ms(200));
        self.readers[self.readers.len() - 1]
    }

    fn node(&mut self, member: usize) -> usize {
        self.world.reader(self.readers[member]).node
    }

    /// The writers that each member hears in the next half second.
    fn shares(&mut self) -> Vec<BTreeSet<usize>> {
        let since = self.world.now;
        self.world.run(ms(500));
        let heard = |&reader: &usize| {
            let has = |&writer: &usize| self.world.apps.readers[reader].has(writer, since);
            self.writers.iter().copied().filter(has).collect()
        };
        self.readers.iter().map(heard).collect()
    }

    fn counts(&mut self) -> Vec<usize> {
        self.shares().iter().map(BTreeSet::len).collect()
    }

    /// Stops the writers, and checks that the group has had every message, with no gap. Gives how
    /// many came twice. With none, each flow has also come in order, whoever had it.
    fn finish(&mut self) -> usize {
        self.writers.iter().for_each(|&writer| self.world.stop_writing(writer));
        self.readers.iter().for_each(|&reader| self.world.reader(reader).pause = Duration::ZERO);
        self.world.run(ms(3000));
        let readers = Vec::from_iter(self.readers.iter().map(|&it| &self.world.apps.readers[it]));
        readers.iter().for_each(|reader| assert_eq!(reader.gaps(), []));
        let mut repeats = 0;
        for &writer in &self.writers {
            let all = readers.iter().flat_map(|it| &it.messages).filter(|it| it.1.writer == writer);
            let mut all: Vec<(Time, u64)> = all.map(|(taken, it)| (*taken, it.number)).collect();
            all.sort();
            let mut seen = BTreeSet::new();
            let firsts = Vec::from_iter(all.iter().map(|it| it.1).filter(|&it| seen.insert(it)));
            let published = self.world.apps.writers[writer].published;
            assert_eq!(seen.len() as u64, published, "of writer {writer}");
            assert!(firsts.is_sorted() || all.len() > firsts.len(), "writer {writer}: {firsts:?}");
            repeats += all.len() - firsts.len();
        }
        repeats
    }

    fn assert_nothing_is_left(&mut self) {
        if self.world.hubs.len() > 1 {
            return self.world.assert_federation_is_idle();
        }
        (0..self.world.nodes.len()).for_each(|node| self.world.kill(node));
        self.world.run(ms(12_000));
        self.world.outlast_sessions();
        let sizes = self.world.hub().directory.sizes();
        assert_eq!((sizes.flows, sizes.deliveries, sizes.bookkeeping), (0, 0, 0), "{sizes:?}");
    }
}

#[test]
fn each_flow_goes_to_one_member_and_another_subscriber_still_gets_all() {
    for mut team in Team::each(1, 3) {
        let desk = team.world.desk_on(team.world.hubs.len() - 1, "desk");
        let plain = team.world.read(desk, "/*/log");
        assert_eq!(team.counts(), [2; 3]);
        for writer in team.writers.clone() {
            team.world.expect_fresh(plain, writer, ms(100));
        }
        assert_eq!(team.finish(), 0);
        team.assert_nothing_is_left();
    }
}

#[test]
fn members_that_join_and_leave_lose_and_repeat_nothing() {
    for mut team in Team::each(2, 1) {
        assert_eq!(team.counts(), [6]);
        // It falls behind, so there is much in its library when it has to give flows back.
        team.world.reader(team.readers[0]).pause = ms(10);
        team.world.run(ms(1000));
        (0..2).for_each(|_| _ = team.join());
        team.world.reader(team.readers[0]).pause = Duration::ZERO;
        team.world.run(ms(200));
        assert_eq!(team.counts(), [2; 3]);
        team.world.reader(team.readers[1]).pause = ms(30);
        team.world.run(ms(1000));
        team.world.close_reader(team.readers[1]);
        team.world.run(ms(200));
        let counts = team.counts();
        assert_eq!((counts[1], counts[0] + counts[2]), (0, ROBOTS));
        assert_eq!(team.finish(), 0);
    }
}

#[test]
fn a_dead_members_flows_go_on_within_two_seconds_with_all_that_it_had_not_taken() {
    for victim in 0..3 {
        for mut team in Team::each(3, 3) {
            team.world.reader(team.readers[victim]).asleep_until = Time::NEVER;
            team.world.run(ms(2000));
            let node = team.node(victim);
            team.world.kill(node);
            team.world.run(ms(1700));
            assert_eq!(team.counts().iter().sum::<usize>(), ROBOTS);
            assert_eq!(team.finish(), 0);
        }
    }
}

#[test]
fn a_member_in_a_blackout_is_replaced_and_then_gets_its_share_back() {
    for hole in [ms(4000), ms(15_000)] {
        for mut team in Team::each(4, 3) {
            let node = team.node(0);
            team.world.black_out(node, hole);
            team.world.run(ms(2000));
            let counts = team.counts();
            assert_eq!((counts[0], counts[1] + counts[2]), (0, ROBOTS));
            team.world.run(hole + ms(1000));
            assert_eq!(team.counts(), [2; 3]);
            // What it took just before the blackout had not been reported.
            assert!(team.finish() <= 4);
        }
    }
}

#[test]
fn the_only_member_misses_nothing_in_a_blackout_or_a_restart() {
    for is_killed in [false, true] {
        for mut team in Team::each(5, 1) {
            let node = team.node(0);
            match is_killed {
                true => team.world.kill(node),
                false => team.world.black_out(node, ms(15_000)),
            }
            team.world.run(ms(12_000));
            // Flows of one name that begin and end meanwhile keep their order.
            let robot = team.world.robot_on(0, "late");
            for _ in 0..3 {
                let writer = team.world.write(robot, "/late/log", Qos::reliable(), (50.0, 64));
                team.world.run(ms(100));
                team.world.close_writer(writer);
                team.world.run(ms(100));
                team.writers.push(writer);
            }
            let reader = if is_killed { team.join() } else { team.readers[0] };
            team.world.run(ms(6000));
            assert!(team.finish() <= if is_killed { 2 * ROBOTS } else { 0 });
            let mut late = team.world.speakers(reader);
            late.retain(|writer| team.writers[ROBOTS..].contains(writer));
            late.dedup();
            assert_eq!(late, team.writers[ROBOTS..]);
            team.assert_nothing_is_left();
        }
    }
}

#[test]
fn a_members_hub_may_die_or_be_cut_off() {
    for is_killed in [false, true] {
        let [_, mut team] = Team::each(6, 3);
        team.world.reader(team.readers[0]).asleep_until = team.world.now + ms(1200);
        team.world.run(ms(1000));
        match is_killed {
            true => team.world.kill_hub(2),
            false => team.world.cut_off(2, ms(15_000)),
        }
        team.world.run(ms(1000));
        let counts = team.counts();
        assert_eq!((counts[0], counts[1] + counts[2]), (0, ROBOTS));
        team.world.run(ms(16_000));
        assert_eq!(team.counts()[0], if is_killed { 0 } else { 2 });
        team.finish();
    }
}

#[test]
fn publishers_that_reconnect_and_hubs_that_restart_cost_a_group_nothing() {
    for mut team in Team::each(7, 3) {
        let robot = team.world.writer(team.writers[0]).node;
        team.world.black_out(robot, ms(12_000));
        team.world.run(ms(15_000));
        team.world.drain_hub(0);
        team.world.run(ms(4000));
        team.world.start_hub(0);
        team.world.run(ms(6000));
        assert_eq!(team.counts().iter().sum::<usize>(), ROBOTS);
        team.finish();
    }
}

#[test]
fn a_publisher_learns_that_a_group_has_its_messages_whichever_members_took_them() {
    for mut team in Team::each(13, 3) {
        team.world.reader(team.readers[0]).asleep_until = Time::NEVER;
        team.world.run(ms(500));
        team.writers.iter().for_each(|&writer| team.world.stop_writing(writer));
        let delivered = |team: &mut Team| {
            team.writers.iter().for_each(|&writer| _ = team.world.is_delivered(writer));
            team.world.run(ms(200));
            team.writers.iter().filter(|&&writer| team.world.is_delivered(writer).unwrap()).count()
        };
        assert_eq!(delivered(&mut team), 4);
        let node = team.node(0);
        team.world.kill(node);
        team.world.run(ms(2000));
        assert_eq!(delivered(&mut team), ROBOTS);
    }
}

#[test]
fn best_effort_flows_are_shared_and_handed_over_too() {
    for world in [World::new(8), World::federation(8)] {
        let mut team = Team::on(world, 1, Qos::telemetry());
        (0..2).for_each(|_| _ = team.join());
        assert_eq!(team.counts(), [2; 3]);
        let node = team.node(0);
        team.world.kill(node);
        team.world.run(ms(1700));
        assert_eq!(team.counts().iter().sum::<usize>(), ROBOTS);
        team.assert_nothing_is_left();
    }
}

#[test]
fn a_flow_that_one_member_refuses_goes_to_another() {
    for mut team in Team::each(9, 1) {
        let node = team.world.desk_on(team.world.hubs.len() - 1, "picky");
        team.join_as(node, SubscribeOptions::new().schema("Pose"));
        assert_eq!(team.counts(), [6, 0]);
        assert_eq!(team.finish(), 0);
    }
}

#[test]
fn another_role_or_scope_that_joins_takes_nothing_from_a_group() {
    for mut team in Team::each(10, 1) {
        let hub = team.world.hubs.len() - 1;
        let observer = team.world.join_on(&[hub], "wall", Role::Observer);
        let tenant = team.world.enroll("tenant", Role::Operator);
        let enrollment = team.world.registry.get_mut(&tenant.secret.public()).unwrap();
        enrollment.terms.scope = Some("amr-1".parse().unwrap());
        let tenant = team.world.start_on(&[hub], tenant);
        for node in [observer, tenant] {
            team.join_as(node, SubscribeOptions::new());
        }
        let (all, own) = (BTreeSet::from_iter(team.writers.clone()), [team.writers[1]].into());
        assert_eq!(team.shares(), [all.clone(), all, own]);
    }
}

#[test]
fn access_rules_keep_a_flow_from_a_member_and_a_client_from_a_group() {
    let rules = "[[access]]\nwho = 'worker-1'\ndeny = 'subscribe'\nnames = ['/amr-0/**', '/amr-1/**']\n\
                 [[access]]\nwho = 'worker-2'\ndeny = 'subscribe'\nnames = '/hub/groups/logs'";
    for mut team in Team::each(11, 3) {
        let now = team.world.now;
        for hub in team.world.hubs.iter_mut().flatten() {
            hub.wake_control(now);
            hub.directory.set_rules(hub.clock.read(now), crate::policy::rules(rules));
        }
        team.world.run(ms(500));
        let shares = team.shares();
        assert!(team.writers[..2].iter().all(|writer| shares[0].contains(writer)));
        assert_eq!((shares[0].len() + shares[1].len(), shares[2].len()), (ROBOTS, 0));
        let error = team.world.reader(team.readers[2]).error.clone().unwrap();
        assert_eq!(error.code(), Some(RefusalCode::Forbidden));
        team.finish();
    }
}

#[test]
fn members_are_put_on_different_shards() {
    let mut team = Team { world: World::new(12), writers: Vec::new(), readers: Vec::new() };
    // Of connections that come one after another, every third is on the same shard.
    let nodes = Vec::from_iter((0..9).map(|it| team.world.desk_on(0, &format!("worker-{it}"))));
    for &node in nodes.iter().step_by(3) {
        team.join_as(node, SubscribeOptions::new());
    }
    let mut shards = BTreeSet::new();
    for &node in nodes.iter().step_by(3) {
        team.world.nodes[node].tapped = Some(Vec::new());
        team.world.run(ms(1100));
        let sent = team.world.nodes[node].tapped.take().unwrap();
        shards.insert(Header::parse(&sent[0]).unwrap().1.connection().shard());
    }
    assert_eq!(shards.len(), 3);
}

#[test]
fn no_message_is_lost_whatever_befalls_the_members() {
    try_seeds(0..2, |seed| {
        let world = if seed % 2 == 0 { World::new(seed) } else { World::federation(seed) };
        let mut team = Team::on(world, 2, Qos::reliable());
        // One member stays, so that the group does.
        let mut others = vec![1];
        for _ in 0..25 {
            let random = &mut team.world.random;
            let (what, length) = (random.u8(..7), ms(random.u64(..13_000)));
            let (pause, hub) = (ms(random.u64(..1500)), random.usize(..HUBS));
            let place = random.usize(..others.len().max(1));
            let Some(&member) = others.get(place).filter(|_| what > 0) else {
                others.push(team.readers.len());
                team.join();
                continue;
            };
            let (node, reader) = (team.node(member), team.readers[member]);
            match what {
                1 | 2 => _ = others.swap_remove(place),
                3 => team.world.black_out(node, length),
                4 => team.world.reader(reader).pause = ms(length.as_secs() * 3),
                5 if team.world.hubs.len() > 1 => team.world.cut_off(hub, length / 4),
                _ => team.world.set_faults(node, |faults| faults.loss = 0.1),
            }
            match what {
                1 => team.world.kill(node),
                2 => team.world.close_reader(reader),
                _ => {}
            }
            team.world.run(pause);
        }
        team.world.run(ms(16_000));
        team.finish();
        team.assert_nothing_is_left();
    });
}
