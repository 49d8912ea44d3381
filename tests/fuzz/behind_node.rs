//! The R2R node behind a login, beside a real unit that the input's messages also reach. Afterwards
//! the real unit must still be served, and nothing may be left held.

use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{Command, Id, Permission, Request, Tag, tag};
use flowhub_test_support::r2r::raw::{Raw, stranger};
use flowhub_test_support::r2r::world::{DATA, World, fields, millis, seconds};

use crate::input::{Step, step, steps};

/// The body is a message whose length and sender are put right. The choice is of its receiver.
const REQUEST: u8 = 0;
/// The same, made the reply to the last request that came.
const REPLY: u8 = 1;
/// The real unit asks something.
const BE_ASKED: u8 = 2;
const WAIT: u8 = 3;
const DATAGRAM: u8 = 4;
const STREAM: u8 = 5;

pub fn run(input: &[u8]) {
    let mut world = World::new(1);
    let real = world.join(|_, _| {});
    let mut raw = Raw::join(&mut world, Permission::Full, true);
    let stream = world.control.open_stream(world.now, stranger(1)).unwrap();
    for Step { action, choice, mut body } in steps(input) {
        match action % (STREAM + 1) {
            action @ (REQUEST | REPLY) if Header::peek(&body).is_ok() => {
                let sent = world.sent.iter().filter(|sent| sent.peer == raw.address);
                let mut headers = sent.filter_map(|sent| Header::peek(&sent.bytes).ok());
                let asked = headers.rfind(|header| action == REPLY && !header.is_reply());
                body.truncate(1100);
                let length = body.len() as u16;
                let header = Header::of_mut(&mut body);
                header.receiver =
                    [world.node, real, raw.id, header.receiver][usize::from(choice % 4)];
                asked.into_iter().for_each(|asked| *header = asked.reply(raw.id));
                (header.length, header.sender) = (length.into(), raw.id);
                if let Some(at) =
                    Message::parse(&body).ok().and_then(|message| message.envelope_at())
                {
                    _ = raw.key.seal(&mut body, at);
                }
                world.inject(raw.address, &body);
            }
            BE_ASKED if choice % 2 == 0 => {
                _ = world.robots[0]
                    .unit
                    .request(Request::transfer(raw.id, fields(DATA, [0; 3000])));
            }
            BE_ASKED => _ = world.robots[0].unit.request(Request::retrieve(raw.id, &[DATA])),
            WAIT => world.run_for(millis(u64::from(choice) * 8)),
            STREAM if world.closed_streams.is_empty() => {
                world.control.handle_stream_bytes(world.now, stream, &body);
            }
            _ => world.inject(raw.address, &body),
        }
        world.run_for(millis(8));
    }
    world.run_for(seconds(1));
    assert_eq!(world.request(real, Request::probe(world.node)), Ok(vec![]));
    // Its heartbeats would be most of the work.
    world.robots.clear();
    world.run_for(seconds(200));
    let left = world.control.footprint();
    let counts = [left.online, left.streams, left.requests, left.storage_backlog, left.held_bytes];
    assert_eq!(counts, [0; 5], "{left:?}");
    assert!(world.shards.iter().all(|shard| shard.logged_in() == 0));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let node = Id::of_node(1).unwrap();
    let header = |command, counter| {
        let mut header = Header::request(node.with_unit(2), node, command, counter);
        header.set_permission(Permission::Full);
        header
    };
    let values: [(Tag, &[u8]); 9] = [
        (DATA, b"value"),
        (tag::NAME, b"amr"),
        (tag::FUNCTIONS, b"lift,battery"),
        (tag::FUNCTION_QUERY, b"lift"),
        (tag::TIME, &[0x7f; 8]),
        (tag::RESEND_LIMIT, &[3]),
        (tag::UPGRADE, &[1; 40]),
        (tag::MESSAGE_KEY, &[1; 52]),
        (tag::RESULT, &[0]),
    ];
    let mut seeds = Vec::new();
    for (tag, value) in values {
        let message = |header: Header| {
            Writer::new(&header).envelope(tag::FULLY_ENCRYPTED).field(tag, value).finish()
        };
        let mut alarm = header(Command::Transfer, 9);
        alarm.set(flowhub::r2r::profile::status::ALARM, true);
        let segment = |index| {
            let mut header = header(Command::Transfer, 10);
            header.set_segment(index, 2);
            header
        };
        let [create, log_out, rest @ ..] = Command::ALL.map(|it| header(it, it as u32));
        let headers = [&rest[..], &[alarm, segment(1), segment(0), create, log_out]].concat();
        for receiver in 0..2 {
            seeds.push(
                headers.iter().flat_map(|&it| step(REQUEST, receiver, message(it))).collect(),
            );
        }
        let reply = step(REPLY, 0, message(alarm));
        seeds.push(
            [&reply[..], &step(BE_ASKED, value[0], ""), &reply, &step(WAIT, 99, "")].concat(),
        );
    }
    let plain = Writer::new(&header(Command::Transfer, 1)).field(DATA, b"value").finish();
    seeds.push([REQUEST, DATAGRAM, STREAM].map(|action| step(action, 1, &plain)).concat());
    seeds
}
