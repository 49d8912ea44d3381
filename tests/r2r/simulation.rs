//! Whole fleets under faults. `R2R_SEEDS=1000` runs more seeds; a failure prints its own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use flowhub::r2r::drops::DropReason;
use flowhub::r2r::node::Footprint;
use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{
    Cipher, Command, Field, Id, Permission, Priority, Protection, Request, RequestError, Tag,
    cipher,
};
use flowhub_test_support::r2r::raw::stranger;
use flowhub_test_support::r2r::world::*;

const ROUGH: Faults = Faults {
    loss: 0.1,
    duplication: 0.05,
    wrong_shard: 0.2,
    full_ring: 0.01,
    jitter_micros: 8000,
    delay: Duration::ZERO,
    shard_lag: Duration::ZERO,
};
/// Every unit holds a long value here, made from its ID.
const BADGE: Tag = Tag(0x3003);

#[test]
fn under_faults_and_restarts_each_request_runs_at_most_once_and_nothing_leaks() {
    let seeds = std::env::var("R2R_SEEDS").map_or(6, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        run_fleet(seed);
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run_fleet(99), run_fleet(99));
}

/// Gives the number of messages that were sent.
fn run_fleet(seed: u64) -> usize {
    let mut world = World::new(seed);
    let units: Vec<Id> = (0..6)
        .map(|index| {
            world.join(|unit, config| {
                config.over_tcp = index % 3 == 2;
                config.cipher = Cipher::ALL[index % 2];
                unit.allow_plain = index < 3;
            })
        })
        .collect();
    let badge = |unit: Id| fields(BADGE, noise(unit.bits().into(), 4000));
    for &unit in &units {
        world.robot(unit).unit.store_mut().set(&badge(unit)).unwrap();
        world.robot(unit).work_time = millis(world.random.u64(..3) * 150);
    }
    let baseline = world.control.footprint();
    world.faults = ROUGH;

    let mut asked = Vec::new();
    for number in 0..250 {
        let (sender, request) = random_request(&mut world, &units, number);
        let ticket = world.robot(sender).unit.request(request.clone()).unwrap();
        asked.push((sender, ticket, request));
        disturb(&mut world, &units);
        let pause = millis(world.random.u64(..4) * 30);
        world.run_for(pause);
    }
    world.faults = Faults::default();
    world.robots.iter_mut().for_each(|robot| robot.cut_off = false);
    world.run_for(seconds(220));

    let mut runs = runs(&world, &units);
    let mut successes = 0;
    for (sender, ticket, request) in asked {
        let outcome = world.robot(sender).outcomes.remove(&ticket).expect("every request ends");
        successes += usize::from(outcome.is_ok());
        if request.command == Command::Retrieve {
            assert!(outcome.is_err() || outcome == Ok(badge(request.receiver)));
            continue;
        }
        let count = runs.remove(&(sender, request.receiver, request.fields[0].value.to_vec()));
        assert!(count == Some(1) || (count.is_none() && outcome.is_err()), "{count:?} {outcome:?}");
    }
    assert_eq!(runs, BTreeMap::new(), "these were never sent");
    assert!(successes > 200, "only {successes} requests succeeded");

    assert_eq!(world.control.footprint(), Footprint { remembered: 0, ..baseline });
    assert_eq!(world.shards.iter().map(|shard| shard.awaited()).sum::<usize>(), 0);
    for (index, &unit) in units.iter().enumerate() {
        assert_eq!(world.robots[index].unit.id(), unit);
        assert!(world.robot(unit).unit.is_idle());
        assert_eq!(world.request(unit, Request::probe(units[0])), Ok(vec![]));
    }
    world.sent.len()
}

fn random_request(world: &mut World, units: &[Id], number: usize) -> (Id, Request) {
    let random = &mut world.random;
    let (from, to) = (random.usize(..units.len()), random.usize(..units.len()));
    let text = format!("request {number}");
    let mut request = match random.u8(..10) {
        0 => Request::alarm(world.node, fields(DATA, text)),
        1 => Request::transfer(world.node, fields(DATA, text)),
        2 | 3 => Request::retrieve(units[to], &[BADGE]),
        4 => Request::transfer(units[to], fields(DATA, text.repeat(random.usize(100..2000)))),
        _ => Request::transfer(units[to], fields(DATA, text)),
    };
    request.priority = Priority::ALL[random.usize(..4)];
    request.protection = match random.u8(..3) {
        0 if from.max(to) < 3 => Protection::Plain,
        1 => Protection::Partial { clear_fields: random.usize(..2) },
        _ => Protection::Full,
    };
    (units[from], request)
}

fn disturb(world: &mut World, units: &[Id]) {
    let index = world.random.usize(..units.len());
    match world.random.u8(..100) {
        0 => world.restart_node(),
        1 | 2 => world.cut_stream(index),
        3 if !world.robots[index].config.over_tcp => {
            let port = world.robots[index].address.port();
            world.robots[index].address.set_port(port + 10);
        }
        4 => world.robots[index].cut_off = true,
        5..25 => world.robots[index].cut_off = false,
        // A recording, played from the address that it came from.
        25..45 => {
            let Sent { to_node, peer, ref bytes, .. } =
                world.sent[world.random.usize(..world.sent.len())];
            let bytes = bytes.clone();
            world.inject(if to_node { peer } else { stranger(1) }, &bytes);
        }
        // A forgery, which for a unit that must encrypt may even come from its address.
        45..55 => {
            let mut header =
                Header::request(units[index], units[0], Command::Transfer, world.random.u32(..));
            header.set_permission(Permission::Write);
            let from = if index < 3 { stranger(1) } else { world.robots[index].address };
            world.inject(from, &Writer::new(&header).field(DATA, b"forged").finish());
        }
        _ => {}
    }
}

/// How often each transfer took effect, by sender, receiver and value.
fn runs(world: &World, units: &[Id]) -> BTreeMap<(Id, Id, Vec<u8>), usize> {
    let mut runs = BTreeMap::new();
    let mut add = |sender, receiver, value: &[u8]| {
        *runs.entry((sender, receiver, value.to_vec())).or_default() += 1;
    };
    for (robot, &unit) in world.robots.iter().zip(units) {
        robot.transfers.iter().for_each(|(sender, fields)| add(*sender, unit, &fields[0].value));
        for payload in world.flow(unit, "data") {
            add(unit, world.node, payload["fields"][0]["value"].as_str().unwrap().as_bytes());
        }
        for alarm in world.registry.alarms().list(Some(robot.config.secret.serial), 1000).unwrap() {
            add(unit, world.node, alarm.text.trim_start_matches("0x1001: ").as_bytes());
        }
    }
    runs
}

#[test]
fn an_upgrade_over_lossy_udp_changes_keys_on_the_way() {
    upgrade(false);
}

#[test]
fn an_upgrade_over_tcp_changes_keys_on_the_way() {
    upgrade(true);
}

fn upgrade(over_tcp: bool) {
    let mut world = World::new(7);
    let unit = world.join(|unit, config| (unit.allow_plain, config.over_tcp) = (false, over_tcp));
    world.faults = ROUGH;
    let package = noise(7, 5_000_000);
    world.start_upgrade(unit, &package);
    assert_eq!(world.finish_upgrade(unit)["state"], "done");
    assert!(world.robot(unit).upgrades == [package]);
    assert_eq!((world.robot(unit).logins, world.drops(DropReason::KeyExhausted)), (1, 0));

    let mut blocks = BTreeMap::<_, usize>::new();
    for Sent { bytes, .. } in &world.sent {
        if let Some(at) = Message::parse(bytes).unwrap().envelope_at() {
            *blocks.entry(cipher::key_number(bytes, at)).or_default() +=
                (bytes.len() - at - 32) / 8;
        }
    }
    assert!(blocks.len() > 2 && blocks.values().all(|&count| count < 1 << 20), "{blocks:?}");
    let reports = world.flow(unit, "upgrade");
    let progress: Vec<_> =
        reports.iter().map(|report| report["sent_bytes"].as_u64().unwrap()).collect();
    assert!(progress.is_sorted() && BTreeSet::from_iter(progress).len() > 3);
    world.run_for(seconds(1300));
    assert_eq!(world.control.footprint().held_bytes, 0);
}

#[test]
fn the_largest_package_gets_through() {
    let mut world = World::new(1);
    let unit = world.join(|_, config| config.cipher = Cipher::AesGcm);
    let package = noise(1, 1 << 20).repeat(64);
    world.start_upgrade(unit, &package);
    assert_eq!(world.finish_upgrade(unit)["state"], "done");
    assert!(world.robot(unit).upgrades == [package]);
}

#[test]
fn a_burst_under_loss_all_runs_once() {
    let (mut world, a, b) = World::pair();
    world.faults = ROUGH;
    for number in 0..1000_u32 {
        let request = Request::transfer(b, vec![Field::new(DATA, number.to_string())]);
        world.robot(a).unit.request(request).unwrap();
    }
    world.run_until(|world| world.robots[0].outcomes.len() == 1000);
    assert!(world.robot(a).outcomes.values().all(Result::is_ok));
    assert_eq!(world.robot(b).transfers.len(), 1000);
}

#[test]
fn a_transfer_to_a_node_that_restarts_is_not_repeated() {
    let (mut world, a, _) = World::pair();
    let request = Request::transfer(world.node, fields(DATA, "once"));
    let ticket = world.robot(a).unit.request(request).unwrap();
    world.run_until(|world| !world.flow(a, "data").is_empty());
    world.restart_node();
    assert_eq!(world.outcome(a, ticket), Err(RequestError::Restarted));
    assert_eq!(world.flow(a, "data").len(), 1);
}
