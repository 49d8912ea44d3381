//! Commands pass what gathers, and what waits. A datagram is its shard, its mark and a number.

use super::*;

pub const MARK: Mark = Mark { offset: 1, always: 0x30, under_overload: 0x20, lazy: 0x10 };
const COMMAND: u8 = MARK.always;

struct Shard {
    io: Io,
    waker: Waker,
    address: SocketAddr,
    peer: UdpSocket,
}

impl Shard {
    /// The second of two.
    fn new(backend: Backend, gather_window: Duration) -> (Shard, impl Sized) {
        let mut bound = io::bind(LOOPBACKS[0].parse().unwrap(), 2, Some(0)).unwrap();
        let mut bypasses = Bypass::bind(&bound, 0, MARK).unwrap();
        let (waker, settings) =
            (Waker::new().unwrap(), Settings { gather_window, busy_poll: false });
        let sockets = bound.sockets.split_off(1);
        let io = Io::new(backend, sockets, bypasses.pop(), waker.clone(), settings).unwrap();
        (Shard { io, waker, address: bound.address, peer: peer(LOOPBACKS[0]) }, (bound, bypasses))
    }

    fn send(&self, mark: u8, number: u8) {
        self.peer.send_to(&[1, mark, number], self.address).unwrap();
    }

    /// The numbers that one duty cycle gets, if it has had enough after `most`.
    fn cycle(&mut self, most: usize) -> Vec<u8> {
        let mut numbers = Vec::new();
        self.io.wait(Some(PATIENCE), || false).unwrap();
        let note = |_, _, bytes: &mut [u8]| {
            numbers.push(bytes[2]);
            numbers.len() >= most
        };
        self.io.receive_until(note).unwrap();
        numbers
    }
}

#[test]
fn commands_get_a_cycle_ahead_of_what_was_sent_after_them_however_many_they_are() {
    for backend in backends() {
        let (mut shard, _other) = Shard::new(backend, Duration::ZERO);
        shard.send(0, 1);
        shard.send(MARK.under_overload, 2);
        shard.send(COMMAND, 3);
        assert_eq!([shard.cycle(9), shard.cycle(9)], [&[3][..], &[1, 2]], "{backend}");
        for commands in [1, 32, 33, 200] {
            (0..commands).for_each(|number| shard.send(COMMAND, number));
            shard.send(0, commands);
            let numbers = take(&mut shard.io, usize::from(commands) + 1).into_iter();
            assert!(numbers.map(|taken| taken.2[2]).eq(0..=commands), "{backend}");
        }
    }
}

#[test]
fn a_cycle_can_stop_within_a_run_and_commands_pass_the_rest() {
    for backend in backends() {
        let (mut shard, _other) = Shard::new(backend, Duration::ZERO);
        let mut run = Outbox::default();
        run.push(shard.address.into(), false, (0..5).flat_map(|it| [1, 0, it]).collect(), [3; 5]);
        group(backend, LOOPBACKS[0], 1).0.send(0, &run);
        assert_eq!(shard.cycle(2), [0, 1]);
        (7..9).for_each(|number| shard.send(COMMAND, number));
        assert_eq!(shard.cycle(1), [7, 8], "commands are never left");
        shard.send(COMMAND, 9);
        assert_eq!(shard.cycle(1), [9, 2], "and never shut the others out");
        shard.waker.wake_for_command();
        assert_eq!(shard.cycle(9), [0; 0], "another shard's commands go first too");
        assert_eq!(shard.cycle(9), [3, 4]);
    }
}

#[test]
fn a_command_interrupts_a_gathering_pause_which_then_goes_on() {
    const WINDOW: Duration = Duration::from_millis(100);
    let check = |backend| {
        let (mut shard, _other) = Shard::new(backend, WINDOW);
        let crowd = [(); 3].map(|()| peer(LOOPBACKS[0]));
        while shard.io.counters().gathers == 0 {
            crowd.iter().for_each(|peer| _ = peer.send_to(&[1, 0, 0], shard.address).unwrap());
            shard.cycle(usize::MAX);
            std::thread::sleep(WINDOW / 10);
        }
        let (started, waker) = (Instant::now(), shard.waker.clone());
        shard.send(0, 1);
        shard.send(COMMAND, 2);
        assert_eq!(shard.cycle(9), [2], "{backend}");
        std::thread::spawn(move || {
            std::thread::sleep(WINDOW / 10);
            waker.wake_for_command();
        });
        assert_eq!(shard.cycle(9), [0; 0], "{backend}");
        shard.waker.wake();
        assert_eq!(shard.cycle(9), [1], "{backend}");
        assert!(started.elapsed() >= WINDOW * 3 / 4);
    };
    std::thread::scope(|scope| {
        for backend in backends() {
            scope.spawn(move || check(backend));
        }
    });
}

#[test]
fn an_unused_lazy_socket_needs_no_timer_and_its_next_datagram_is_still_read() {
    for backend in backends() {
        let (mut shard, _other) = Shard::new(backend, Duration::ZERO);
        for number in 0..3 {
            // Only a read whose time has come shows that the socket is unused.
            std::thread::sleep(flowhub::wire::datagram::LONGEST_LAZY_WAIT);
            assert_eq!(shard.io.read_lazy(Time::now()).unwrap().count(), 0);
            assert_eq!(shard.io.lazy_deadline() == Time::NEVER, backend == Backend::Uring);
            shard.send(MARK.lazy, number);
            let give_up = Time::now() + PATIENCE;
            while !shard.io.is_lazy_due(Time::now()) {
                let timeout = shard.io.lazy_deadline().min(give_up).since(Time::now());
                shard.io.wait(Some(timeout), || false).unwrap();
                assert!(Time::now() < give_up, "{backend}");
            }
            let mut numbers = Vec::new();
            shard.io.read_lazy(Time::now()).unwrap().for_each(drop);
            shard.io.receive_lazy(Time::now(), |_, _, bytes| {
                numbers.push(bytes[2]);
                false
            });
            assert_eq!(numbers, [number], "{backend}");
        }
    }
}

#[test]
fn lazy_datagrams_wake_no_one_and_are_never_said_to_have_waited_longer_than_they_did() {
    const WAIT: Duration = Duration::from_millis(30);
    for backend in backends() {
        let (mut shard, _other) = Shard::new(backend, Duration::ZERO);
        // The kernel starts to stamp datagrams a moment after it is first asked to.
        std::thread::sleep(WAIT);
        let before = Time::now();
        (0..100).for_each(|number| shard.send(MARK.lazy, number));
        shard.io.wait(Some(WAIT), || false).unwrap();
        shard.io.receive_until(|_, _, _| panic!("a lazy datagram was read early")).unwrap();
        std::thread::sleep(WAIT);
        let mut numbers = Vec::new();
        while Time::now() >= shard.io.lazy_deadline() && numbers.len() < 100 {
            let now = Time::now();
            shard.io.read_lazy(now).unwrap().for_each(drop);
            shard.io.receive_lazy(now, |_, waited, bytes| {
                assert!(waited <= now.since(before), "{backend}: {waited:?}");
                numbers.push((bytes[2], waited));
                numbers.len() % 7 == 0
            });
        }
        assert!(numbers.iter().map(|it| it.0).eq(0..100), "{backend}: {numbers:?}");
        assert!(numbers.iter().all(|it| it.1 >= WAIT), "{backend}: {numbers:?}");
    }
}
