//! TCP peers that stall, break off or come in a crowd.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use flowhub::r2r::wire::{Header, Writer};
use flowhub::r2r::{Command, Id, Request};
use flowhub_test_support::process::{PATIENCE, eventually};
use flowhub_test_support::r2r::world::{DATA, fields};

use super::{Node, Puppet, on_both_back_ends};

fn open(node: &Node) -> TcpStream {
    let stream = TcpStream::connect(node.address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn open_files(node: &Node) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", node.hub.process.id())).unwrap().count()
}

fn from_a_stranger() -> Vec<u8> {
    let node = Id::of_node(1).unwrap();
    let header = Header::request(node.with_unit(9), node, Command::Transfer, 1);
    Writer::new(&header).field(DATA, b"some value").finish()
}

#[test]
fn a_stream_cut_at_any_byte_is_counted_and_leaves_nothing_open() {
    on_both_back_ends(|node| {
        let mut receiver = Puppet::join(node.enroll(1, false));
        let (options, files) = (node.enroll(2, true), open_files(&node));
        let length = from_a_stranger().len();
        for cut in 1..length {
            let mut sender = Puppet::join(options.clone());
            let message = sender.plain_transfer(receiver.id, b"some value");
            sender.socket.write_all(&message[..cut]).unwrap();
        }
        node.wait_for_count("drops/stream_closed", length as u64 - 1);
        assert_eq!(["tcp_connections", "online", "delivered"].map(|c| node.count(c)), [0, 1, 0]);
        eventually("the sockets to close", || (open_files(&node) <= files).then_some(()));

        let mut sender = Puppet::join(options);
        sender.socket.set_tcp_nodelay(true).unwrap();
        let message = sender.plain_transfer(receiver.id, b"a byte at a time");
        message.iter().for_each(|&byte| sender.socket.write_all(&[byte]).unwrap());
        assert_eq!(receiver.receive(), message);
    });
}

#[test]
fn a_crowd_of_stalled_strangers_holds_up_no_one_and_is_closed() {
    on_both_back_ends(|node| {
        let (files, message) = (open_files(&node), from_a_stranger());
        let stall = |number: usize| {
            let mut stream = open(&node);
            stream.write_all(&message[..number % message.len()]).unwrap();
            stream
        };
        let strangers: Vec<_> = (0..200).map(stall).collect();
        let unit = node.join(1, true);
        unit.request(Request::probe(unit.node())).unwrap();
        for mut stranger in strangers {
            assert_eq!(stranger.read(&mut [0]).unwrap(), 0);
        }
        assert_eq!((node.count("drops/stream_stalled"), node.count("tcp_connections")), (200, 1));
        eventually("the sockets to close", || (open_files(&node) <= files + 1).then_some(()));
    });
}

#[test]
fn a_unit_that_stops_reading_has_a_bounded_queue_and_holds_up_no_one() {
    on_both_back_ends(|node| {
        let (on_tcp, on_udp) = (node.join(1, true), node.join(2, false));
        let mut sender = Puppet::join(node.enroll(3, true));
        let files = open_files(&node);
        let mut deaf = Puppet::join(node.enroll(4, true));
        deaf.socket.set_recv_buffer_size(4096).unwrap();
        eventually("a full queue", || {
            let sign_of_life = deaf.plain_transfer(on_udp.node(), b"");
            deaf.socket.write_all(&sign_of_life).unwrap();
            let burst = (0..500).flat_map(|_| sender.plain_transfer(deaf.id, &[0; 1200]));
            let burst: Vec<_> = burst.collect();
            sender.socket.write_all(&burst).unwrap();
            (node.count("drops/stream_backlog") > 0).then_some(())
        });
        on_udp.transfer(on_tcp.id().unwrap(), fields(DATA, "still served")).unwrap();

        // The node closes it for this while a write to it is blocked.
        deaf.socket.write_all(&[0xFF; 64]).unwrap();
        node.wait_for_count("drops/malformed", 1);
        eventually("its socket to close", || (open_files(&node) <= files).then_some(()));
    });
}

#[test]
fn a_burst_over_tcp_is_slowed_and_arrives_whole() {
    on_both_back_ends(|node| {
        let mut unit = Puppet::join(node.enroll(1, true));
        let (node_id, count) = (unit.id.with_unit(0), 30_000);
        let probe = |_| {
            let mut header = unit.header(node_id);
            header.set(flowhub::r2r::profile::status::ENABLE, false);
            Writer::new(&header).finish()
        };
        let burst: Vec<_> = (0..count).flat_map(probe).collect();
        unit.socket.write_all(&burst).unwrap();
        node.wait_for_count("delivered", count);
        assert_eq!(node.count("drops/shard_backlog"), 0);
        unit.socket.shutdown(Shutdown::Both).unwrap();
        node.wait_for_count("online", 0);
    });
}
