//! Each bad message gets the right failure or is dropped and counted, and leaves no trace.

use flowhub::net::Outbox;
use flowhub::r2r::drops::DropReason;
use flowhub::r2r::node::{Config, Ports, home_shard};
use flowhub::r2r::profile::{result, status};
use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{Command, Id, Permission, Protection, Reason, Request, Secret, tag};
use flowhub_test_support::r2r::raw::{Raw, answer_challenge, code, exchange, failure, stranger};
use flowhub_test_support::r2r::world::*;

/// A world with a well-behaved unit and a raw one.
fn scene(permission: Permission, allow_plain: bool) -> (World, Id, Raw) {
    let mut world = World::new(1);
    let unit = world.join(|_, _| {});
    let raw = Raw::join(&mut world, permission, allow_plain);
    (world, unit, raw)
}

/// Runs `send`, which must add `count` to one drop counter and change nothing else.
#[track_caller]
fn leaves_no_trace(
    world: &mut World,
    reason: DropReason,
    count: u64,
    send: impl FnOnce(&mut World),
) {
    let state = |world: &World| {
        let shards: Vec<_> = world.shards.iter().map(|s| (s.logged_in(), s.awaited())).collect();
        let robots: Vec<_> = world.robots.iter().map(|r| (r.transfers.len(), r.logins)).collect();
        (
            world.control.footprint(),
            shards,
            robots,
            world.published.len(),
            world.registry.units().list().unwrap(),
        )
    };
    let drops = |world: &World| DropReason::ALL.map(|reason| (reason, world.drops(reason)));
    let (before, mut expected) = (state(world), drops(world));
    expected[reason as usize].1 += count;
    send(world);
    assert_eq!(drops(world), expected);
    assert_eq!(state(world), before);
}

#[track_caller]
fn is_refused(world: &mut World, raw: &mut Raw, bytes: &[u8], counted: DropReason, told: Reason) {
    leaves_no_trace(world, counted, 1, |world| assert_eq!(failure(&raw.send(world, bytes)), told));
}

#[test]
fn a_wrong_tag_count_is_malformed() {
    let (mut world, unit, mut raw) = scene(Permission::Write, true);
    for count in [0, 2, 255] {
        let mut message = raw.plain_transfer(unit);
        message[22] = count;
        is_refused(&mut world, &mut raw, &message, DropReason::Malformed, Reason::Malformed);
    }
    let header = raw.header(unit, Command::Transfer, Permission::Write);
    let mut inner = Writer::new(&header).envelope(tag::FULLY_ENCRYPTED).field(DATA, b"x").finish();
    inner[27] = 2;
    let sealed = raw.seal(inner);
    is_refused(&mut world, &mut raw, &sealed, DropReason::Malformed, Reason::Malformed);
}

#[test]
fn a_length_past_the_end_is_malformed() {
    let (mut world, unit, mut raw) = scene(Permission::Write, true);
    for length_at in [1, 2, 25, 26] {
        let mut message = raw.plain_transfer(unit);
        message[length_at] += 1;
        is_refused(&mut world, &mut raw, &message, DropReason::Malformed, Reason::Malformed);
    }
}

#[test]
fn an_oversized_message_is_too_large_on_any_shard() {
    let (mut world, unit, mut raw) = scene(Permission::Write, true);
    let header = raw.header(unit, Command::Transfer, Permission::Write);
    let message = Writer::new(&header).field(DATA, &[0; 60_000]).finish();
    for wrong_shard in [0.0, 1.0] {
        world.faults.wrong_shard = wrong_shard;
        is_refused(&mut world, &mut raw, &message, DropReason::TooLarge, Reason::TooLarge);
    }
    let long = Request::transfer(world.node, fields(DATA, vec![0; 300_000]));
    assert_eq!(reason(world.request(unit, long)), Reason::TooLarge);
    let huge = Request::transfer(raw.id, fields(DATA, vec![0; 65 << 20]));
    assert_eq!(reason(world.request(unit, huge)), Reason::TooLarge);
    assert_eq!(world.control.footprint().held_bytes / 1000, 0);
}

#[test]
fn a_stream_cut_at_any_byte_leaves_nothing_behind() {
    let (mut world, _, raw) = scene(Permission::Write, true);
    for cut in 1..raw.login.len() {
        leaves_no_trace(&mut world, DropReason::StreamClosed, 1, |world| {
            let stream = world.control.open_stream(world.now, stranger(1)).unwrap();
            world.control.handle_stream_bytes(world.now, stream, &raw.login[..cut]);
            world.control.handle_stream_closed(stream);
        });
    }
}

#[test]
fn a_stream_of_garbage_is_closed() {
    let (mut world, ..) = World::pair();
    leaves_no_trace(&mut world, DropReason::Malformed, 1, |world| {
        let stream = world.control.open_stream(world.now, stranger(1)).unwrap();
        world.control.handle_stream_bytes(
            world.now,
            stream,
            b"GET / HTTP/1.1\r\nHost: hub\r\n\r\n",
        );
        world.run_for(millis(1));
        assert_eq!(world.closed_streams, [stream]);
    });
}

#[test]
fn stalled_tcp_peers_are_bounded_and_closed_and_hold_up_no_one() {
    let (mut world, a, b) = World::pair();
    let open = |world: &mut World| world.control.open_stream(world.now, stranger(1));
    let streams: Vec<_> = std::iter::from_fn(|| open(&mut world)).collect();
    assert_eq!((streams.len(), world.drops(DropReason::TooManyStreams)), (2048, 1));
    let request =
        Writer::new(&Header::request(a, b, Command::Transfer, 1)).field(DATA, b"x").finish();
    world.control.handle_stream_bytes(world.now, streams[0], &request[..10]);
    world.control.handle_stream_bytes(world.now, streams[1], &request.repeat(1000));
    assert_eq!(world.drops(DropReason::ForgedSender), 1000);
    assert_eq!(world.drops(DropReason::StreamBacklog), 1000 - 4096 / 28);
    world.request(a, Request::probe(b)).unwrap();
    world.run_for(seconds(11));
    assert_eq!((world.closed_streams.len(), world.control.footprint().streams), (2048, 0));
}

#[test]
fn a_logged_in_tcp_unit_that_stalls_goes_offline() {
    let mut world = World::new(1);
    let unit = world.join(|_, config| config.over_tcp = true);
    world.robot(unit).cut_off = true;
    world.run_for(seconds(21));
    assert_eq!(world.flow(unit, "status")[1]["cause"], "silent");
    assert!(!world.closed_streams.is_empty());
    world.robot(unit).cut_off = false;
    world.run_until(|world| world.robots[0].logins == 2);
}

#[test]
fn a_tcp_unit_that_stops_reading_has_a_bounded_queue_and_is_closed() {
    let config = Config { offline_after: seconds(100), ..Config::default() };
    let mut world = World::with_config(1, config);
    let unit = world.join(|_, config| config.over_tcp = true);
    let mut raw = Raw::join(&mut world, Permission::Write, true);
    world.robot(unit).is_deaf = true;
    for _ in 0..2000 {
        let header = raw.header(unit, Command::Transfer, Permission::Write);
        world.inject(raw.address, &Writer::new(&header).field(DATA, &[0; 1024 - 27]).finish());
    }
    world.run_for(seconds(21));
    assert_eq!(world.drops(DropReason::StreamBacklog), 2000 - 1024);
    assert_eq!(world.drops(DropReason::StreamStalled), 1);
    assert_eq!(world.drops(DropReason::StreamClosed), 1024);
    assert_eq!(world.flow(unit, "status")[1]["cause"], "connection closed");
}

#[test]
fn a_forged_sender_is_not_logged_in() {
    let (mut world, unit, mut raw) = scene(Permission::Write, true);
    let own = raw.id;
    let foreign = Id::of_node(2).unwrap().with_unit(own.unit_number());
    for (sender, counted) in [
        (unit, DropReason::ForgedSender),
        (world.node, DropReason::NotLoggedIn),
        (foreign, DropReason::NotLoggedIn),
        (Id::UNREGISTERED, DropReason::NotLoggedIn),
    ] {
        raw.id = sender;
        for message in [raw.plain_transfer(unit), raw.sealed_transfer(unit)] {
            is_refused(&mut world, &mut raw, &message, counted, Reason::NotLoggedIn);
        }
    }
    raw.id = own;
    let genuine = raw.sealed_transfer(unit);
    raw.address = stranger(1);
    is_refused(&mut world, &mut raw, &genuine, DropReason::ForgedSender, Reason::NotLoggedIn);
}

#[test]
fn raised_permission_bits_are_denied() {
    let (mut world, unit, mut raw) = scene(Permission::Read, true);
    for message in [raw.plain_transfer(unit), raw.sealed_transfer(unit)] {
        let told = Reason::PermissionDenied;
        is_refused(&mut world, &mut raw, &message, DropReason::PermissionRaised, told);
    }
}

#[test]
fn plain_messages_need_loopback_or_the_operators_leave() {
    let (mut world, unit, mut raw) = scene(Permission::Write, false);
    let message = raw.plain_transfer(unit);
    is_refused(
        &mut world,
        &mut raw,
        &message,
        DropReason::EncryptionRequired,
        Reason::EncryptionRequired,
    );
    let request = Request { protection: Protection::Plain, ..Request::probe(raw.id) };
    assert_eq!(reason(world.request(unit, request)), Reason::EncryptionRequired);

    let config = world.enroll(|unit, _| unit.allow_plain = false);
    let mut local = Raw::log_in(&mut world, "[::ffff:127.0.0.1]:9".parse().unwrap(), &config);
    let message = local.plain_transfer(unit);
    assert_eq!(code(&local.send(&mut world, &message)), result::DONE);
}

#[test]
fn a_unit_takes_no_plain_order_in_the_nodes_name() {
    let (mut world, a, _) = World::pair();
    let header = Header::request(world.node, a, Command::Transfer, 1);
    for tag in [tag::NAME, tag::MESSAGE_KEY] {
        let mut order = Writer::new(&header).field(tag, &[b'x'; 52]).finish();
        world.robots[0].unit.handle_message(world.now, &mut order);
    }
    world.run_for(millis(10));
    let robot = world.robot(a);
    assert_eq!((robot.settings.len(), robot.unit.key_number()), (0, Some(0)));
    assert_eq!(robot.unit.drops().iter().map(|entry| entry.1).sum::<u64>(), 2);
}

#[test]
fn a_replayed_login_displaces_nothing() {
    let (mut world, unit, mut raw) = scene(Permission::Write, false);
    let login = raw.login.clone();
    let is_challenged = |world: &mut World, from| {
        leaves_no_trace(world, DropReason::StaleLogin, 1, |world| {
            assert_eq!(code(&exchange(world, from, &login)), result::CHALLENGE);
        });
    };
    is_challenged(&mut world, stranger(1));
    let message = raw.sealed_transfer(unit);
    assert_eq!(code(&raw.send(&mut world, &message)), result::DONE);

    // From the unit's own address it is a resend, which must not reset the replay window.
    assert_eq!(code(&raw.send(&mut world, &login)), result::DONE);
    assert_eq!(raw.send(&mut world, &message), [[0; 0]; 0]);

    let header = raw.header(world.node, Command::LogOut, Permission::None);
    let logout = raw.seal(Writer::new(&header).envelope(tag::FULLY_ENCRYPTED).finish());
    assert_eq!(code(&raw.send(&mut world, &logout)), result::DONE);
    is_challenged(&mut world, raw.address);
    world.restart_node();
    is_challenged(&mut world, raw.address);
}

#[test]
fn a_wrong_secret_an_unknown_serial_and_an_old_challenge_get_no_one_in() {
    let mut world = World::new(1);
    let config = world.enroll(|_, _| {});
    let (mut wrong, mut unknown) = (config.clone(), config.clone());
    wrong.secret.secret = Secret::generate();
    unknown.secret.serial = serial(999);
    for config in [wrong, unknown] {
        leaves_no_trace(&mut world, DropReason::LoginRefused, 1, |world| {
            let (_, login) = answer_challenge(world, stranger(1), &config);
            assert_eq!(failure(&exchange(world, stranger(1), &login)), Reason::PermissionDenied);
        });
    }
    leaves_no_trace(&mut world, DropReason::StaleLogin, 1, |world| {
        let (_, login) = answer_challenge(world, stranger(1), &config);
        world.run_for(seconds(10));
        assert_eq!(code(&exchange(world, stranger(1), &login)), result::CHALLENGE);
    });
}

#[test]
fn replayed_ciphertext_is_dropped() {
    let (mut world, unit, mut raw) = scene(Permission::Write, false);
    let message = raw.sealed_transfer(unit);
    assert_eq!(code(&raw.send(&mut world, &message)), result::DONE);
    leaves_no_trace(&mut world, DropReason::Replayed, 1, |world| {
        assert!(raw.send(world, &message).is_empty());
    });
}

#[test]
fn only_one_reply_to_a_forwarded_request_is_forwarded() {
    let (mut world, unit, mut raw) = scene(Permission::None, true);
    let id = raw.id;
    let reply_to = |request: &Header| Writer::new(&request.reply(id)).result(false, result::DONE);
    let mut is_dropped = |world: &mut World, reply: &[u8]| {
        leaves_no_trace(world, DropReason::UnaskedReply, 1, |w| {
            assert!(raw.send(w, reply).is_empty())
        });
    };
    for asker in [unit, world.node] {
        is_dropped(&mut world, &reply_to(&Header::request(asker, id, Command::Transfer, 7)));
    }
    let request = Request { protection: Protection::Plain, ..Request::delete(id, &[DATA]) };
    let ticket = world.robot(unit).unit.request(request).unwrap();
    world.run_for(millis(5));
    let Sent { peer, ref bytes, .. } = *world.sent.last().unwrap();
    let reply = reply_to(Header::peek(bytes).unwrap());
    world.inject(peer, &reply);
    assert_eq!(world.outcome(unit, ticket), Ok(vec![]));
    is_dropped(&mut world, &reply);
}

#[test]
fn unknown_and_foreign_receivers_are_named() {
    let (mut world, _, mut raw) = scene(Permission::Write, false);
    for (receiver, counted) in [
        (world.node.with_unit(3), DropReason::UnknownReceiver),
        (Id::of_node(2).unwrap().with_unit(1), DropReason::ForeignReceiver),
    ] {
        let message = raw.sealed_transfer(receiver);
        is_refused(&mut world, &mut raw, &message, counted, Reason::UnknownReceiver);
    }
}

#[test]
fn a_forgotten_request_is_refused_and_never_runs_again() {
    let (mut world, unit, mut raw) = scene(Permission::Write, true);
    let first = raw.plain_transfer(unit);
    for _ in 0..2 {
        assert_eq!(code(&raw.send(&mut world, &first)), result::DONE);
    }
    for _ in 0..128 {
        world.inject(raw.address, &raw.plain_transfer(unit));
        world.run_for(millis(3));
    }
    assert_eq!(failure(&raw.send(&mut world, &first)), Reason::Forgotten);
    assert_eq!(world.robot(unit).transfers.len(), 129);
}

#[test]
fn unfinished_split_messages_are_bounded_and_expire() {
    let (mut world, _, mut raw) = scene(Permission::Write, true);
    for _ in 0..500 {
        let mut header = raw.header(world.node, Command::Transfer, Permission::Write);
        header.set_segment(1, u16::MAX);
        world.inject(raw.address, &Writer::new(&header).field(DATA, &[0; 1000]).finish());
    }
    world.run_for(millis(10));
    assert_eq!(world.drops(DropReason::ReceiverBusy), 500 - 64);
    assert!(world.control.footprint().held_bytes < 100_000);
    world.run_for(seconds(131));
    assert_eq!(world.control.footprint().held_bytes, 0);
}

#[test]
fn a_control_thread_that_stops_bounds_its_queue_and_sheds_low_priority_first() {
    let (mut world, _, mut raw) = scene(Permission::Write, true);
    let mut message = raw.plain_transfer(world.node);
    let shard = &mut world.shards[home_shard(raw.id, 3)];
    let mut queued = |message: &mut [u8], count| {
        for _ in 0..count {
            let ports = &mut Ports { outbox: &mut Outbox::default(), peers: &mut |_, _, _| true };
            shard.handle_datagram(world.now, raw.address.into(), message, ports);
        }
        std::iter::from_fn(|| shard.poll_event()).count()
    };
    assert!(queued(&mut raw.login, 3000) <= 2048);
    assert_eq!(queued(&mut message, 20_000), 12_288);
    Header::of_mut(&mut message).set(status::PRIORITY, true);
    assert_eq!(queued(&mut message, 20_000), 4096);
}

#[test]
fn the_node_is_no_amplifier_for_an_address_that_has_not_logged_in() {
    let (mut world, unit, mut raw) = scene(Permission::Write, true);
    let short = Writer::new(&raw.header(unit, Command::Retrieve, Permission::Read)).finish();
    let samples = [raw.login.clone(), raw.plain_transfer(unit), raw.sealed_transfer(unit), short];
    let (before, start) = (world.control.footprint(), world.sent.len());
    let mut lengths = Vec::new();
    for port in 0..4000 {
        let mut bytes = samples[usize::from(port) % 4].clone();
        for _ in 0..world.random.usize(..3) {
            let at = world.random.usize(..bytes.len());
            bytes[at] = world.random.u8(..8);
        }
        if world.random.bool() {
            bytes.truncate(world.random.usize(..bytes.len()));
        }
        world.inject(stranger(port), &bytes);
        lengths.push(bytes.len());
    }
    world.run_for(millis(100));
    assert!(world.sent.len() - start > 1000);
    let replies = world.sent[start..].iter().filter(|sent| sent.peer.ip() == stranger(0).ip());
    for Sent { peer, bytes, .. } in replies {
        assert!(bytes.len() <= std::mem::take(&mut lengths[usize::from(peer.port())]));
        assert_ne!(Message::parse(bytes).unwrap().result(), Some(result::DONE));
    }
    assert_eq!(world.control.footprint(), before);
}

#[test]
fn plain_forwarding_allocates_nothing() {
    let mut world = World::new(1);
    let [mut a, b] = [(); 2].map(|()| Raw::join(&mut world, Permission::Write, true));
    let mut request = a.plain_transfer(b.id);
    let mut reply = Writer::new(&Header::peek(&request).unwrap().reply(b.id)).result(false, 0);
    let (mut outbox, mut ring, mut sent) = (Outbox::default(), Vec::new(), 0);
    let mut round_trip = |counter: u32| {
        for (from, to, message) in [(&a, &b, &mut request), (&b, &a, &mut reply)] {
            Header::of_mut(message).counter = counter.into();
            let peers = &mut |_, _, entry: &[u8]| {
                entry.clone_into(&mut ring);
                true
            };
            let (now, ports) = (world.now, &mut Ports { outbox: &mut outbox, peers });
            world.shards[home_shard(from.id, 3)].handle_datagram(
                now,
                from.address.into(),
                message,
                ports,
            );
            let ports = &mut Ports { outbox: &mut outbox, peers: &mut |_, _, _| false };
            world.shards[home_shard(to.id, 3)].handle_peer_entry(now, None, &mut ring, ports);
            sent += outbox.transmits().filter(|out| out.path.remote == to.address).count();
            outbox.clear();
        }
    };
    round_trip(0);
    let allocations = allocation_counter::measure(|| (1..=10_000).for_each(&mut round_trip));
    assert_eq!((allocations.count_total, sent), (0, 20_002));
}
