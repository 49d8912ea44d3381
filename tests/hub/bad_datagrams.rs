//! Datagrams that no client sends, and more than the socket can hold.

use std::net::{SocketAddr, UdpSocket};

use flowhub::DropReason::{MalformedDatagram, Replayed, Unauthentic, UnknownConnection};
use flowhub::wire::datagram::{Header, Kind};
use flowhub::{DropReason, Event, Qos, Role};
use flowhub_test_support::process::{PATIENCE, Signal, connect, eventually};
use flowhub_test_support::relay::{Faults, Relay};

use crate::{next_text, on_each_hub, read_stats, via};

fn socket_to(hub: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind((hub.ip(), 0)).unwrap();
    socket.connect(hub).unwrap();
    socket
}

#[test]
fn bad_datagrams_are_counted_and_change_nothing() {
    on_each_hub(|hub| {
        let console = connect(&hub.operator());
        let subscriber = console.subscribe("/amr-7/log").unwrap();
        let relay = Relay::start(hub.address, Faults::NONE, 0);
        let robot = connect(&via(hub.state().enroll("amr-7", Role::Robot).unwrap(), relay.address));
        let publisher = robot.publisher("log", Qos::reliable()).unwrap();
        publisher.publish("before").unwrap();
        publisher.flush(PATIENCE).unwrap();
        assert_eq!(next_text(&subscriber), "before");

        let recorded = relay.to_hub().recorded;
        let hello = recorded[0].clone();
        let is_sealed =
            |datagram: &Vec<u8>| matches!(Header::parse(datagram), Some((Kind::Sealed, _)));
        let sealed: Vec<_> = recorded.into_iter().filter(is_sealed).collect();
        let changed = |offset: usize, byte: u8| {
            let mut datagram = sealed[0].clone();
            datagram[offset] = byte;
            datagram
        };
        let mut random = fastrand::Rng::with_seed(1);
        let mut noise = |head: &[u8], length: usize| -> Vec<u8> {
            head.iter()
                .copied()
                .chain(std::iter::repeat_with(|| random.u8(..)))
                .take(length)
                .collect()
        };
        // The counter's second byte: a counter that has not been used, under the present key.
        let forged = changed(7, 1);
        let cases: [(DropReason, Vec<Vec<u8>>); 9] = [
            (MalformedDatagram, (0..26).map(|length| sealed[0][..length].to_vec()).collect()),
            (MalformedDatagram, [65_489, 65_507].map(|bytes| noise(&forged, bytes)).into()),
            (MalformedDatagram, vec![changed(0, 2), changed(1, 15), hello[..511].to_vec()]),
            (MalformedDatagram, (1..40).map(|step| noise(&[0xff], step * 30)).collect()),
            (UnknownConnection, vec![changed(2, 200), changed(3, 200)]),
            (Unauthentic, (26..50).map(|length| noise(&forged[..10], length)).collect()),
            (Unauthentic, vec![forged.clone(), changed(6, 0x7f), changed(6, 0xff)]),
            (Unauthentic, vec![noise(&hello[..26], 512)]),
            (Replayed, sealed.clone()),
        ];
        let socket = socket_to(hub.address);
        let before = read_stats(&console);
        let mut expected = before.ledger.drops;
        for (reason, datagrams) in cases {
            datagrams.iter().for_each(|datagram| _ = socket.send(datagram).unwrap());
            expected.add(reason, datagrams.len() as u64);
            let counted = eventually(reason.name(), || {
                Some(read_stats(&console).ledger.drops.get(reason))
                    .filter(|&count| count >= expected.get(reason))
            });
            assert_eq!(counted, expected.get(reason), "{reason}");
        }
        let after = read_stats(&console);
        assert_eq!((after.sizes, after.ledger.received), (before.sizes, before.ledger.received));

        // A copied hello is answered, at no greater length, and displaces no one.
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send(&hello).unwrap();
        let mut reply = [0; 2000];
        for kind in [Kind::WrongHub, Kind::Welcome] {
            let length = socket.recv(&mut reply).unwrap();
            assert_eq!(Header::parse(&reply[..length]).unwrap().0, kind);
            assert!(length <= hello.len());
        }
        publisher.publish("after").unwrap();
        let message = subscriber.recv_timeout(PATIENCE).unwrap();
        assert_eq!((&*message.payload, message.sequence), (&b"after"[..], 2));
        let mut events = std::iter::from_fn(|| robot.try_next_event());
        assert!(!events.any(|event| matches!(event, Event::Disconnected(_))));
    });
}

#[test]
fn f20_a_burst_past_the_socket_buffer_is_counted_and_receiving_goes_on() {
    // 24 MB, against a buffer of at most 8 MiB.
    const BURST: u64 = 400;
    on_each_hub(|mut hub| {
        let console = connect(&hub.operator());
        let subscriber = console.subscribe("log").unwrap();
        let socket = socket_to(hub.address);
        hub.process.signal(Signal::STOP);
        std::thread::sleep(std::time::Duration::from_millis(50));
        (0..BURST).for_each(|_| _ = socket.send(&[0; 60_000]).unwrap());
        hub.process.signal(Signal::CONT);

        eventually("the whole burst to be accounted for", || {
            let stats = hub.stats();
            let dropped = stats["sockets"]["kernel_drops"].as_u64().unwrap();
            let seen = stats["drops"]["malformed_datagram"].as_u64().unwrap();
            (dropped > 0 && seen > 0 && dropped + seen >= BURST).then_some(())
        });
        hub.run(&["pub", "log", "still here"]).success();
        assert_eq!(next_text(&subscriber), "still here");
    });
}
