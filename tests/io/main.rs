//! The I/O layer on real sockets, on both back ends.

#![cfg(feature = "hub")]

mod commands;
mod networks;
mod sending;

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use flowhub::engine::io::{self, Backend, Bypass, Io, Mark, Settings, Waker};
use flowhub::net::{BASE_DATAGRAM_BYTES, MAX_RUN_DATAGRAMS, Outbox, Path};
use flowhub::time::Time;
use flowhub_test_support::no_uring::without_uring;

const PATIENCE: Duration = Duration::from_secs(30);
const LOOPBACKS: [&str; 2] = ["127.0.0.1:0", "[::1]:0"];

/// Containers often have neither. The other tests then do without, and only this one says so.
#[test]
#[ignore = "needs io_uring and IPv6"]
fn both_back_ends_and_both_address_families_are_tested() {
    assert_eq!(cases().count(), 4);
}

fn backends() -> Vec<Backend> {
    let both = [Backend::Uring, Backend::Portable].into_iter();
    both.filter(|&backend| io::choose_backend(backend).is_ok()).collect()
}

fn cases() -> impl Iterator<Item = (Backend, &'static str)> {
    backends().into_iter().flat_map(|backend| loopbacks().map(move |address| (backend, address)))
}

fn loopbacks() -> impl Iterator<Item = &'static str> {
    LOOPBACKS.into_iter().filter(|address| UdpSocket::bind(address).is_ok())
}

fn start(backend: Backend, sockets: Vec<UdpSocket>) -> Io {
    Io::new(backend, sockets, None, Waker::new().unwrap(), Settings::default()).unwrap()
}

/// One `Io` over a whole group, steered by the first byte.
fn group(backend: Backend, address: &str, sockets: usize) -> (Io, SocketAddr) {
    let bound = io::bind(address.parse().unwrap(), sockets, Some(0)).unwrap();
    (start(backend, bound.sockets), bound.address)
}

fn peer(address: &str) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn take(io: &mut Io, count: usize) -> Vec<(usize, Path, Vec<u8>)> {
    let started = Instant::now();
    let mut taken = Vec::new();
    while taken.len() < count {
        io.wait(Some(PATIENCE), || false).unwrap();
        io.receive(|socket, path, bytes| taken.push((socket, path, bytes.to_vec()))).unwrap();
        assert!(started.elapsed() < PATIENCE, "got {} of {count}", taken.len());
    }
    taken
}

#[test]
fn datagrams_are_steered_by_their_byte_and_answered() {
    for (backend, loopback) in cases() {
        let bound = io::bind(loopback.parse().unwrap(), 3, Some(2)).unwrap();
        let mut io = start(backend, bound.sockets);
        let peer = peer(loopback);
        for key in 0..=255 {
            peer.send_to(&[9, 9, key], bound.address).unwrap();
            let (socket, path, bytes) = take(&mut io, 1).remove(0);
            assert_eq!((socket, path), (usize::from(key % 3), peer.local_addr().unwrap().into()));
            let mut outbox = Outbox::default();
            outbox.push_copy(path, false, &bytes);
            io.send(socket, &outbox);
            let mut reply = [0; 3];
            assert_eq!(peer.recv_from(&mut reply).unwrap(), (3, bound.address));
            assert_eq!(reply, [9, 9, key]);
        }
        let counters = io.counters();
        assert_eq!((counters.datagrams_received, counters.datagrams_sent), (256, 256));
    }
}

#[test]
fn without_steering_a_peer_keeps_its_socket() {
    for (backend, loopback) in cases() {
        let bound = io::bind(loopback.parse().unwrap(), 2, None).unwrap();
        let mut io = start(backend, bound.sockets);
        let mut used = [false; 2];
        for peer in [(); 40].map(|()| peer(loopback)) {
            peer.send_to(&[0], bound.address).unwrap();
            peer.send_to(&[1], bound.address).unwrap();
            let taken = take(&mut io, 2);
            assert_eq!(taken[0].0, taken[1].0);
            used[taken[0].0] = true;
        }
        assert_eq!(used, [true; 2]);
    }
}

#[test]
fn runs_arrive_as_the_datagrams_that_were_sent() {
    for (backend, loopback) in cases() {
        let (mut receiver, address) = group(backend, loopback, 2);
        let (mut sender, _) = group(backend, loopback, 1);
        let mut lengths = vec![BASE_DATAGRAM_BYTES; 2 * MAX_RUN_DATAGRAMS + 3];
        lengths.extend([700, 20, 20, 1, 300]);
        let sent: Vec<Vec<u8>> =
            lengths.iter().zip(0..).map(|(&length, index)| vec![index << 1; length]).collect();
        let mut outbox = Outbox::default();
        outbox.push(address.into(), false, sent.concat(), lengths);
        sender.send(0, &outbox);
        let taken: Vec<_> = take(&mut receiver, sent.len()).into_iter().map(|t| t.2).collect();
        assert!(taken == sent, "{backend} on {loopback}");
        assert_eq!(sender.counters().datagrams_sent, sent.len() as u64);
        assert_eq!(sender.counters().gso_fallbacks, 0);
    }
}

#[test]
fn empty_and_oversized_datagrams_keep_their_length() {
    for (backend, loopback) in cases() {
        let (mut io, address) = group(backend, loopback, 2);
        for length in [0, BASE_DATAGRAM_BYTES + 1, 65_507, 1] {
            peer(loopback).send_to(&vec![0; length], address).unwrap();
            assert_eq!(take(&mut io, 1)[0].2.len(), length);
        }
    }
}

#[test]
fn a_bad_destination_stops_neither_the_others_nor_gso() {
    for (backend, loopback) in cases() {
        let (mut receiver, address) = group(backend, loopback, 1);
        let (mut sender, _) = group(backend, loopback, 1);
        let mut outbox = Outbox::default();
        for index in 0..100 {
            outbox.push(SocketAddr::new(address.ip(), 0).into(), false, vec![0; 3], [1; 3]);
            outbox.push(address.into(), false, vec![index; 2], [1; 2]);
        }
        sender.send(0, &outbox);
        let counters = sender.counters();
        assert_eq!((counters.datagrams_sent, counters.send_failures), (200, 300));
        assert_eq!(counters.gso_fallbacks, 0);
        assert!(take(&mut receiver, 200).iter().map(|t| t.2[0]).eq((0..200).map(|i| i / 2)));
    }
}

#[test]
fn a_port_that_another_hub_holds_is_refused_until_that_hub_stops() {
    let check = |backend, loopback| {
        let (mut holder, address) = group(backend, loopback, 2);
        holder.receive(|_, _, _| {}).unwrap();
        for shards in [1, 2] {
            let error = io::bind(address, shards, Some(0)).unwrap_err().to_string();
            assert!(error.contains(&address.to_string()) && error.contains("in use"), "{error}");
            assert!(error.contains("choose another") && !error.contains('\n'), "{error}");
        }
        drop(holder);
        UdpSocket::bind(address).unwrap();
    };
    // Side by side, since each refusal comes only after a wait for the port.
    std::thread::scope(|scope| {
        for (backend, loopback) in cases() {
            scope.spawn(move || check(backend, loopback));
        }
    });
}

#[test]
fn a_wait_ends_at_its_timeout_or_for_work_and_otherwise_sleeps() {
    for backend in backends() {
        let waker = Waker::new().unwrap();
        let sockets = vec![peer(LOOPBACKS[0])];
        let mut io = Io::new(backend, sockets, None, waker.clone(), Settings::default()).unwrap();
        let started = Instant::now();
        io.wait(Some(PATIENCE), || true).unwrap();
        waker.wake();
        io.wait(Some(PATIENCE), || false).unwrap();
        let wake_at_the_last_moment = || {
            waker.wake();
            false
        };
        io.wait(Some(PATIENCE), wake_at_the_last_moment).unwrap();
        assert!(started.elapsed() < PATIENCE);

        let (started, nap) = (Instant::now(), Duration::from_millis(50));
        let mut waits = 0;
        while started.elapsed() < nap {
            io.wait(Some(nap), || false).unwrap();
            waits += 1;
        }
        assert!(waits <= 3, "{backend} spun {waits} times");
    }
}

#[test]
fn no_wake_is_lost() {
    for backend in backends() {
        let wakers = [(); 2].map(|()| Waker::new().unwrap());
        let turn = AtomicU32::new(0);
        let play = |side: u32| {
            let waker = wakers[side as usize].clone();
            let mut io = Io::new(backend, Vec::new(), None, waker, Settings::default()).unwrap();
            for mine in (side..2000).step_by(2) {
                let is_my_turn = || turn.load(Ordering::Acquire) == mine;
                while !is_my_turn() {
                    let started = Instant::now();
                    io.wait(Some(PATIENCE), is_my_turn).unwrap();
                    assert!(started.elapsed() < PATIENCE, "{backend} slept through turn {mine}");
                }
                turn.store(mine + 1, Ordering::Release);
                wakers[1 - side as usize].wake();
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| play(0));
            play(1);
        });
    }
}

#[test]
fn a_flood_on_one_socket_does_not_starve_another() {
    for (backend, loopback) in cases() {
        for flooded in [0, 1] {
            let (mut io, address) = group(backend, loopback, 2);
            let peer = peer(loopback);
            let send = |key, count| (0..count).for_each(|_| _ = peer.send_to(&[key], address));
            send(flooded, 300);
            take(&mut io, 1);
            send(1 - flooded, 1);
            let is_heard = (0..8).any(|_| {
                send(flooded, 300);
                take(&mut io, 1).iter().any(|taken| taken.0 != usize::from(flooded))
            });
            assert!(is_heard, "{backend} on {loopback}");
        }
    }
}

#[test]
fn the_buffer_ring_survives_its_counter_wrapping() {
    for backend in backends() {
        let (mut io, address) = group(backend, LOOPBACKS[0], 1);
        let peer = peer(LOOPBACKS[0]);
        for first in (0..67_000u32).step_by(67) {
            let sent = (first..first + 67).map(u32::to_be_bytes);
            sent.clone().for_each(|bytes| _ = peer.send_to(&bytes, address).unwrap());
            assert!(take(&mut io, 67).into_iter().map(|taken| taken.2).eq(sent.map(Vec::from)));
        }
    }
}

#[test]
fn f20_a_burst_is_counted_and_receiving_goes_on() {
    const BURST: u64 = 3000;
    for (backend, loopback) in cases() {
        let bound = io::bind(loopback.parse().unwrap(), 2, Some(0)).unwrap();
        socket2::SockRef::from(&bound.sockets[1]).set_recv_buffer_size(200_000).unwrap();
        let mut io = start(backend, bound.sockets);
        io.receive(|_, _, _| {}).unwrap();
        let peer = peer(loopback);
        for _ in 0..BURST {
            peer.send_to(&[1; 100], bound.address).unwrap();
        }
        let started = Instant::now();
        while io.counters().datagrams_received + io.counters().kernel_drops != BURST {
            assert!(started.elapsed() < PATIENCE, "{:?}", io.counters());
            io.wait(Some(Duration::from_millis(10)), || false).unwrap();
            io.receive(|_, _, _| {}).unwrap();
        }
        let counters = io.counters();
        assert!(counters.kernel_drops > 0 && counters.buffer_exhaustions > 0, "{counters:?}");
        peer.send_to(&[3], bound.address).unwrap();
        assert_eq!(take(&mut io, 1)[0].2, [3]);
    }
}

/// Three shards, of which the peer overloads the second. A datagram is its shard, its mark and a number.
struct Overloaded {
    shards: Vec<Io>,
    peer: UdpSocket,
}

impl Overloaded {
    const MARK: u8 = commands::MARK.under_overload;

    fn new(backend: Backend, loopback: &str) -> Overloaded {
        let bound = io::bind(loopback.parse().unwrap(), 3, Some(0)).unwrap();
        let bypasses = Bypass::bind(&bound, 0, commands::MARK).unwrap();
        socket2::SockRef::from(&bound.sockets[1]).set_recv_buffer_size(200_000).unwrap();
        let peer = peer(loopback);
        peer.connect(bound.address).unwrap();
        let start = |(socket, bypass)| {
            Io::new(backend, vec![socket], Some(bypass), Waker::new().unwrap(), Settings::default())
        };
        let shards = bound.sockets.into_iter().zip(bypasses).map(start);
        Overloaded { shards: shards.map(Result::unwrap).collect(), peer }
    }

    /// Sends twice what a batch holds and then a marked datagram. Returns the marked ones read.
    fn flood(&mut self, number: u8) -> Vec<u8> {
        (0..256).for_each(|_| _ = self.peer.send(&[1, !Self::MARK, 0]).unwrap());
        self.peer.send(&[1, Self::MARK, number]).unwrap();
        let mut marked = Vec::new();
        let note = |socket, _, bytes: &mut [u8]| {
            assert_eq!(socket, 0);
            marked.extend((bytes[1] == Self::MARK).then_some(bytes[2]));
        };
        self.shards[1].receive(note).unwrap();
        marked
    }

    fn keeps_order(&mut self, shard: u8) -> bool {
        let io = &mut self.shards[usize::from(shard)];
        while io.receive(|_, _, _| {}).unwrap() > 0 {}
        self.peer.send(&[shard, 0, 0]).unwrap();
        self.peer.send(&[shard, Self::MARK, 0]).unwrap();
        take(io, 2)[0].2[1] == 0
    }
}

#[test]
fn marked_datagrams_pass_a_full_socket_for_as_long_as_its_shard_is_overloaded() {
    let check = |backend, loopback| {
        let (mut hub, started) = (Overloaded::new(backend, loopback), Instant::now());
        assert!((0..3).all(|shard| hub.keeps_order(shard)));
        (0..10).for_each(|_| _ = hub.flood(0));
        while !hub.flood(1).contains(&1) {
            assert!(started.elapsed() < PATIENCE, "{backend} on {loopback}: none got past");
        }
        let drops = hub.shards[1].counters().kernel_drops;
        let marked = (2..200).chain([0; 2]).flat_map(|number| hub.flood(number));
        assert!(marked.filter(|&number| number > 1).eq(2..200), "{backend} on {loopback}");
        assert!(hub.shards[1].counters().kernel_drops > drops + 200 * 100);
        assert!(hub.keeps_order(0) && hub.keeps_order(2));
        while !hub.keeps_order(1) {
            assert!(started.elapsed() < PATIENCE, "{backend} on {loopback}: it stayed open");
            std::thread::sleep(Duration::from_millis(20));
        }
    };
    std::thread::scope(|scope| {
        for (backend, loopback) in cases() {
            scope.spawn(move || check(backend, loopback));
        }
    });
}

#[test]
fn time_away_from_the_sockets_is_a_stall_and_time_spent_waiting_is_not() {
    const PAUSE: Duration = Duration::from_millis(300);
    for backend in backends() {
        let (mut io, _) = group(backend, LOOPBACKS[0], 1);
        let waited = Time::now();
        io.wait(Some(PAUSE), || false).unwrap();
        assert!(io.take_stall().is_none_or(|stall| stall.end < waited + PAUSE));
        let left = Time::now();
        std::thread::sleep(PAUSE);
        io.wait(Some(Duration::ZERO), || false).unwrap();
        let stall = io.take_stall().unwrap();
        assert!(waited < stall.start && stall.start <= left && left + PAUSE <= stall.end);
        assert_eq!(io.take_stall(), None);
    }
}

#[test]
fn f23_a_refused_ring_falls_back_or_fails_with_the_remedy() {
    for (errno, remedy) in
        [(libc::EPERM, "seccomp"), (libc::ENOSYS, "kernel"), (libc::ENOMEM, "ulimit -l")]
    {
        without_uring(errno, || {
            let cause = std::io::Error::from_raw_os_error(errno).to_string();
            let choice = io::choose_backend(Backend::Auto).unwrap();
            assert_eq!(choice.backend, Backend::Portable);
            let error = io::choose_backend(Backend::Uring).unwrap_err().to_string();
            assert!(error.contains("--io portable"), "{error}");
            for line in [choice.fallback_reason.unwrap(), error] {
                assert!(line.contains(&cause) && line.contains(remedy), "{line}");
                assert!(!line.contains('\n'), "{line}");
            }
            let (mut io, address) = group(Backend::Auto, LOOPBACKS[0], 2);
            peer(LOOPBACKS[0]).send_to(&[1], address).unwrap();
            assert_eq!(take(&mut io, 1)[0].2, [1]);
        });
    }
}

#[test]
fn f24_a_wildcard_socket_replies_from_the_address_that_was_called() {
    for backend in backends() {
        let calls = [
            ("0.0.0.0:0", LOOPBACKS[0], "127.0.0.2"),
            ("[::]:0", LOOPBACKS[0], "127.0.0.2"),
            ("[::]:0", LOOPBACKS[1], "::1"),
        ];
        let has_ipv6 = loopbacks().count() == 2;
        for &(wildcard, caller, called) in if has_ipv6 { &calls[..] } else { &calls[..1] } {
            let (mut hub, address) = group(backend, wildcard, 2);
            let (mut caller, caller_address) = group(backend, caller, 1);
            let called = SocketAddr::new(called.parse::<IpAddr>().unwrap(), address.port());
            // Runs, so that the address has to share the control buffer with the segment size.
            let run_to = |path| {
                let mut outbox = Outbox::default();
                outbox.push(path, true, vec![1; 20], [10, 10]);
                outbox
            };
            caller.send(0, &run_to(called.into()));
            let (socket, path, _) = take(&mut hub, 2).remove(1);
            assert_eq!(path, Path { local: Some(called.ip()), ..caller_address.into() });
            hub.send(socket, &run_to(path));
            assert!(take(&mut caller, 2).iter().all(|taken| taken.1.remote == called));
        }
    }
}
