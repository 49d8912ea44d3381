//! The hub's and the client's sockets on narrow, broken and slow links.

use flowhub::client::socket::Socket;
use flowhub::identity::SecretKey;
use flowhub::net::TooLarge;
use flowhub::{Client, Credential, Role};
use flowhub_test_support::namespace::{enter_namespace, shell};

use super::*;

fn lengths_received(peer: &UdpSocket, count: usize) -> Vec<usize> {
    (0..count).map(|_| peer.recv(&mut [0; 9000]).unwrap()).collect()
}

fn run_of(to: SocketAddr, urgent: bool, lengths: &[usize], outbox: &mut Outbox) {
    outbox.push(to.into(), urgent, vec![7; lengths.iter().sum()], lengths.iter().copied());
}

#[test]
#[ignore = "needs root"]
fn as_root_what_is_too_large_is_reported_and_leaves_in_fragments_only_up_to_the_base_size() {
    let narrow = "ip link set lo mtu 1400; ip route add local 127.0.0.2 dev lo mtu 576 table local";
    if !enter_namespace(narrow) {
        return;
    }
    for (from, to) in
        [("0.0.0.0:0", "127.0.0.2:0"), ("[::]:0", "127.0.0.2:0"), ("[::]:0", "[::1]:0")]
    {
        let (mut hub, _) = group(Backend::Portable, from, 1);
        let (client, peer) = (Socket::new(from.starts_with('[')).unwrap(), peer(to));
        let address = peer.local_addr().unwrap();
        for is_hub in [true, false] {
            let mut outbox = Outbox::default();
            for lengths in [&[1232, 1232, 9][..], &[1500, 1500, 8], &[1500], &[1232], &[548, 548]] {
                run_of(address, false, lengths, &mut outbox);
            }
            if is_hub {
                hub.send(0, &outbox);
                assert!(hub.report_too_large(0, &mut outbox));
            } else {
                assert!(client.send(&mut outbox) <= Time::now());
            }
            assert_eq!(lengths_received(&peer, 7), [1232, 1232, 9, 8, 1232, 548, 548]);
            let refused =
                if address.is_ipv4() { &[1232, 1500, 1500, 1232][..] } else { &[1500; 2] };
            let refused = refused.iter().map(|&bytes| TooLarge { head: [7; 10], bytes });
            assert_eq!(outbox.too_large, Vec::from_iter(refused), "{from} to {to}");
        }
        assert_eq!((hub.counters().send_failures, client.send_failures().datagrams), (0, 0));

        let mut never_drained = Outbox::default();
        for _ in 0..2000 {
            run_of(address, false, &[1500], &mut never_drained);
            client.send(&mut never_drained);
        }
        assert_eq!(never_drained.too_large.len(), 1024);
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_a_blackhole_route_is_counted_and_named_and_changes_nothing_afterwards() {
    if !enter_namespace("ip route add blackhole 192.0.2.1") {
        return;
    }
    let (client, mut outbox) = (Socket::new(false).unwrap(), Outbox::default());
    run_of("192.0.2.1:9".parse().unwrap(), false, &[100; 3], &mut outbox);
    client.send(&mut outbox);
    let failures = client.send_failures();
    assert_eq!(failures.datagrams, 3);
    assert_eq!(failures.last_cause.unwrap().raw_os_error(), Some(libc::EINVAL));

    // GRO hands a run over whole only if it was sent so.
    let bound = io::bind(LOOPBACKS[0].parse().unwrap(), 1, None).unwrap();
    run_of(bound.address, false, &[100; 3], &mut outbox);
    client.send(&mut outbox);
    bound.sockets[0].set_nonblocking(false).unwrap();
    assert_eq!(lengths_received(&bound.sockets[0], 1), [300]);
    assert_eq!(socket2::SockRef::from(&client).tos_v4().unwrap(), 0);

    let credential = Credential {
        name: "amr-1".into(),
        role: Role::Robot,
        secret: SecretKey::generate(),
        hub_key: SecretKey::generate().public(),
        hubs: vec!["198.51.100.1:6470".into()],
    };
    let error = Client::start(&credential).unwrap().wait_connected(Duration::from_secs(2));
    assert!(error.unwrap_err().to_string().contains("cannot send: Network is unreachable"));
}

#[test]
#[ignore = "needs root"]
fn as_root_a_burst_waits_for_room_in_the_send_buffer_and_a_command_does_not() {
    const BURST: usize = 600;
    if !enter_namespace("tc qdisc add dev lo root tbf rate 200mbit burst 2k limit 10m") {
        return;
    }
    let (mut receiver, address) = group(Backend::Portable, LOOPBACKS[0], 1);
    let socket = peer(LOOPBACKS[0]);
    socket2::SockRef::from(&socket).set_send_buffer_size(212_992).unwrap();
    let mut hub = start(Backend::Portable, vec![socket]);
    let send = |hub: &mut Io, urgent, lengths: &[usize]| {
        let mut outbox = Outbox::default();
        run_of(address, urgent, lengths, &mut outbox);
        hub.send(0, &outbox);
        hub.counters().datagrams_sent as usize
    };
    let ahead = send(&mut hub, false, &[BASE_DATAGRAM_BYTES; BURST]);
    assert!(ahead < BURST);
    assert!(send(&mut hub, true, &[1]) > ahead);
    while hub.counters().datagrams_sent + hub.counters().send_failures <= BURST as u64 {
        hub.wait(None, || false).unwrap();
    }
    assert_eq!(hub.counters().send_failures, 0);
    let command = take(&mut receiver, BURST + 1).iter().position(|taken| taken.2.len() == 1);
    assert_eq!(command, Some(ahead));

    shell("tc qdisc change dev lo root tbf rate 8kbit burst 2k limit 10m");
    send(&mut hub, false, &[BASE_DATAGRAM_BYTES; BURST]);
    while hub.counters().datagrams_sent + hub.counters().send_failures <= 2 * BURST as u64 {
        hub.wait(None, || false).unwrap();
    }
    assert!(hub.counters().send_failures > 0, "what waits too long is counted");
}
