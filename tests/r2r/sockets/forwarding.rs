//! Units that reach each other, across transports, shards and restarts.

use std::io::Write;
use std::net::UdpSocket;

use flowhub::r2r::client::{Client, Options};
use flowhub::r2r::unit::Action;
use flowhub::r2r::wire::Message;
use flowhub::r2r::{Cipher, Reason, Secret, tag};
use flowhub_test_support::no_uring::without_uring;
use flowhub_test_support::process::{Signal, eventually};
use flowhub_test_support::r2r::world::{DATA, fields, millis, noise};
use flowhub_test_support::relay::{Faults, Relay};
use serde_json::json;

use super::{Node, Puppet, on_both_back_ends, reason};

#[test]
fn every_unit_reaches_every_other_whatever_its_transport_shard_and_cipher() {
    on_both_back_ends(|node| {
        let join = |number: usize| {
            let options = node.enroll(number, number.is_multiple_of(2));
            Client::connect(Options { cipher: Cipher::ALL[number / 2 % 2], ..options }).unwrap()
        };
        let units: Vec<_> = (0..4).map(join).collect();
        let mut seed = 0;
        for sender in &units {
            for receiver in &units {
                seed += 1;
                let (id, value) = (receiver.id().unwrap(), fields(DATA, noise(seed, 40_000)));
                sender.transfer(id, value.clone()).unwrap();
                assert_eq!(receiver.get(DATA).unwrap().unwrap(), value[0].value);
                assert_eq!(sender.retrieve(id, &[DATA]).unwrap(), value);
                sender.delete(id, &[DATA]).unwrap();
                assert_eq!(receiver.get(DATA).unwrap(), None);
            }
        }
        assert_eq!((node.count("online"), node.count("tcp_connections")), (4, 2));
        drop(units);
        node.wait_for_count("online", 0);
        node.wait_for_count("tcp_connections", 0);
    });
}

#[test]
fn tcp_works_where_io_uring_is_refused() {
    let node = without_uring(libc::EPERM, || Node::start(&[]));
    assert_eq!(node.hub.stats()["io"], "portable");
    let (on_tcp, on_udp) = (node.join(1, true), node.join(2, false));
    on_tcp.transfer(on_udp.id().unwrap(), fields(DATA, "over")).unwrap();
    assert_eq!(on_udp.get(DATA).unwrap().unwrap(), "over");
}

#[test]
fn plain_messages_cross_shards_byte_for_byte_and_bad_ones_are_counted() {
    on_both_back_ends(|node| {
        let [mut sender, mut receiver] = [1, 2].map(|n| Puppet::join(node.enroll(n, false)));
        for length in [0, 1, 1205] {
            let message = sender.plain_transfer(receiver.id, &noise(1, length));
            sender.socket.write_all(&message).unwrap();
            assert_eq!(receiver.receive(), message);
        }
        assert_eq!(node.count("delivered"), 3);

        let forged = sender.plain_transfer(receiver.id, b"sent from another address");
        receiver.socket.write_all(&forged).unwrap();
        let code = Message::parse(&receiver.receive()).unwrap().result();
        assert_eq!(code, Some(Reason::NotLoggedIn as u8));
        for garbage in [&b""[..], b"x", &forged[..forged.len() - 1], &noise(1, 60_000)] {
            sender.socket.send(garbage).unwrap();
        }
        node.wait_for_count("drops/malformed", 4);
        assert_eq!((node.count("drops/forged_sender"), node.count("delivered")), (1, 3));
    });
}

#[test]
fn each_transfer_runs_once_over_a_bad_radio() {
    let node = Node::start(&[]);
    let relay = Relay::start(node.address, Faults::BAD_RADIO, 1);
    let sender = Client::connect(Options { node: relay.address, ..node.enroll(1, false) }).unwrap();
    let (seen, transfers) = std::sync::mpsc::channel();
    let receiver = Client::connect_with(node.enroll(2, true), move |_, action| {
        let Action::Transfer(fields) = action else { panic!("{action:?}") };
        seen.send(fields[0].value[0]).unwrap();
        Ok(())
    });
    let (receiver, sender) = (receiver.unwrap(), &sender);
    let id = receiver.id().unwrap();
    std::thread::scope(|scope| {
        for number in 0..20 {
            scope.spawn(move || sender.transfer(id, fields(DATA, [number; 3000])).unwrap());
        }
    });
    let mut transfers: Vec<u8> = transfers.try_iter().collect();
    transfers.sort();
    assert_eq!(transfers, Vec::from_iter(0..20));
    assert!(relay.to_hub().lost > 0 && relay.to_client().lost > 0);
}

#[test]
fn units_find_each_other_again_after_the_hub_restarts() {
    on_both_back_ends(|mut node| {
        let mut options = node.enroll(1, true);
        options.description.functions = vec!["lift".parse().unwrap()];
        let (lifter, caller) = (Client::connect(options).unwrap(), node.join(2, false));
        let id = lifter.id().unwrap();
        lifter.set(DATA, "ready").unwrap();
        for signal in [Signal::TERM, Signal::KILL] {
            node.hub.process.signal(signal);
            assert_eq!(node.hub.process.finish().status.success(), signal == Signal::TERM);
            node.restart();
            let answer = eventually("an answer", || caller.retrieve(id, &[DATA]).ok());
            assert_eq!(answer, fields(DATA, "ready"));
            assert_eq!(caller.find(&"lift".parse().unwrap()).unwrap(), [id]);
        }
        drop(lifter);
        assert_eq!(reason(caller.delete(id, &[DATA])), Reason::ReceiverOffline);
    });
}

#[test]
fn a_restarted_unit_keeps_its_id_and_settings_and_its_requests_are_new() {
    let node = Node::start(&[]);
    let state_file = Some(node.hub.directory.path().join("unit.state"));
    let options = Options { state_file, ..node.enroll(1, false) };
    let (unit, target) = (Client::connect(options.clone()).unwrap(), node.join(2, false));
    let (id, target_id) = (unit.id().unwrap(), target.id().unwrap());
    let setting = json!({ "unit": id, "fields": [{ "tag": "0x0002", "value": "named" }] });
    node.call("/r2r/configure", setting);
    unit.transfer(target_id, fields(DATA, "first run")).unwrap();
    drop(unit);

    let unit = Client::connect(options).unwrap();
    assert_eq!((unit.id().unwrap(), unit.get(tag::NAME).unwrap().unwrap()), (id, "named".into()));
    unit.transfer(target_id, fields(DATA, "second run")).unwrap();
    assert_eq!(target.get(DATA).unwrap().unwrap(), "second run");
}

#[test]
fn a_failed_login_names_its_cause() {
    let node = Node::start(&[]);
    let mut options = node.enroll(1, false);
    options.secret.secret = Secret::generate();
    assert_eq!(reason(Client::connect(options.clone())), Reason::PermissionDenied);
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let options =
        Options { node: silent.local_addr().unwrap(), connect_timeout: millis(50), ..options };
    assert!(Client::connect(options).err().unwrap().to_string().contains("--r2r"));
}

#[test]
fn a_unit_that_hears_nothing_tries_from_a_new_port() {
    let (node, router) = (Node::start(&[]), UdpSocket::bind("127.0.0.1:0").unwrap());
    let options = Options { node: router.local_addr().unwrap(), ..node.enroll(1, false) };
    let joining = std::thread::spawn(|| Client::connect(options).map(|unit| unit.is_logged_in()));
    router.set_read_timeout(Some(millis(10))).unwrap();
    let (mut buffer, mut stuck, mut unit) = ([0; 2048], None, None);
    while !joining.is_finished() {
        let Ok((length, from)) = router.recv_from(&mut buffer) else { continue };
        if from == node.address {
            router.send_to(&buffer[..length], unit.unwrap()).unwrap();
        } else if *stuck.get_or_insert(from) != from {
            unit = Some(from);
            router.send_to(&buffer[..length], node.address).unwrap();
        }
    }
    assert!(joining.join().unwrap().unwrap());
}
