//! Seeded property tests of everything that reads a peer's bytes or a person's text.

use flowhub::r2r::cipher::{Key, Side};
use flowhub::r2r::login::{self, Login, Welcome};
use flowhub::r2r::stream::Deframer;
use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{
    Cipher, Command, Field, Function, Id, Permission, Protection, Request, Secret, SecretFile,
    Serial, Tag, roster, tag,
};
use flowhub_test_support::r2r::raw::Raw;
use flowhub_test_support::r2r::world::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

type Tlvs = Vec<(u16, Vec<u8>)>;

fn tlvs() -> impl Strategy<Value = Tlvs> {
    vec((0..0xE000_u16, vec(any::<u8>(), 0..100)), 0..8)
}

fn write(tlvs: &Tlvs, envelope_from: Option<usize>) -> Vec<u8> {
    let node = Id::of_node(1).unwrap();
    let writer = Writer::new(&Header::request(node.with_unit(1), node, Command::Transfer, 1));
    let add = |writer: Writer, (tag, value): &(u16, Vec<u8>)| writer.field(Tag(*tag), value);
    let (clear, secret) = tlvs.split_at(envelope_from.unwrap_or(tlvs.len()));
    let writer = clear.iter().fold(writer, add);
    match envelope_from {
        Some(_) => secret.iter().fold(writer.envelope(tag::PARTLY_ENCRYPTED), add).finish(),
        None => writer.finish(),
    }
}

fn read(bytes: &[u8]) -> Tlvs {
    Message::parse(bytes).unwrap().fields().map(|(tag, value)| (tag.0, value.to_vec())).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_message_reads_back_and_no_prefix_of_it_parses(tlvs in tlvs(), cut: Index) {
        let mut bytes = write(&tlvs, None);
        prop_assert_eq!(read(&bytes), tlvs);
        bytes.truncate(cut.index(bytes.len()));
        if let length @ 22.. = bytes.len() {
            Header::of_mut(&mut bytes).length = (length as u16).into();
        }
        prop_assert!(Message::parse(&bytes).is_err());
    }

    #[test]
    fn what_parses_is_accounted_for_to_the_byte(tlvs in tlvs(), at: Index, byte: u8) {
        let mut bytes = write(&tlvs, None);
        *at.get_mut(&mut bytes) = byte;
        if let Some(message) = Message::parse(&bytes).ok().filter(|m| !m.is_encrypted()) {
            let body: usize = message.fields().map(|(_, value)| 4 + value.len()).sum();
            prop_assert_eq!((23 + body, message.fields().count()), (bytes.len(), bytes[22].into()));
        }
    }

    #[test]
    fn sealing_and_opening_gives_the_message_back(tlvs in tlvs(), from: Index, cipher in 0..2_usize) {
        let open = write(&tlvs, Some(from.index(tlvs.len() + 1)));
        let at = Message::parse(&open).unwrap().envelope_at().unwrap();
        let key = |side| Key::new(side, Cipher::ALL[cipher], 1, &[9; 32]);
        let mut bytes = open.clone();
        key(Side::Unit).seal(&mut bytes, at).unwrap();
        prop_assert_eq!(Message::parse(&bytes).unwrap().envelope_at(), Some(at));
        let short = at + from.index(bytes.len() - at);
        prop_assert!(key(Side::Node).open(&mut bytes.clone()[..short], at).is_err());
        let length = key(Side::Node).open(&mut bytes, at).unwrap();
        prop_assert_eq!((&bytes[..length], read(&open)), (&open[..], tlvs));
    }

    #[test]
    fn a_stream_gives_the_same_messages_however_it_is_cut(all in vec(tlvs(), 1..5), step in 1..99_usize) {
        let messages: Vec<_> = all.iter().map(|tlvs| write(tlvs, None)).collect();
        let (mut deframer, mut found) = (Deframer::default(), Vec::new());
        for mut piece in messages.concat().chunks(step) {
            found.extend(std::iter::from_fn(|| deframer.next(&mut piece).unwrap()));
        }
        prop_assert_eq!((found, deframer.is_mid_message()), (messages, false));
    }

    #[test]
    fn a_login_reads_back_and_any_change_breaks_its_proof(name in "[ -~]{0,64}", at: Index, bit in 0..8_u8) {
        let description = login::Description { name, ..Default::default() };
        let (run, nonce, challenge) = ([1; 8], [2; 16], [3; 24]);
        let login = Login { serial: serial(1), description, cipher: Cipher::AesGcm, run, nonce, challenge };
        let header = Header::request(Id::UNREGISTERED, Id::of_node(1).unwrap(), Command::Create, 1);
        let secret = Secret::from_bytes([4; 32]);
        let mut bytes = login.write(&header, &secret);
        let message = Message::parse(&bytes).unwrap();
        prop_assert_eq!((Login::read(&message), Welcome::read(&message)), (Some(login), None));
        prop_assert!(login::is_proven(&bytes, &secret));
        *at.get_mut(&mut bytes) ^= 1_u8 << bit;
        prop_assert!(!login::is_proven(&bytes, &secret));
    }

    #[test]
    fn names_that_parse_print_as_they_parse(text in "(0x)?[0-9a-fA-FİÉ ,;]{0,24}") {
        fn check<T: std::str::FromStr + ToString + PartialEq>(text: &str) -> bool {
            text.parse::<T>().ok().is_none_or(|name| name.to_string().parse().ok() == Some(name))
        }
        prop_assert!(check::<Id>(&text) && check::<Tag>(&text));
        prop_assert!(check::<Serial>(&text) && check::<Function>(&text));
    }

    #[test]
    fn any_text_file_gives_a_result_or_one_line(
        text in "(serial|functions|secret|TEST0{17}[12]|[,;\t\"'=#\r\n é\u{feff}]){0,30}",
    ) {
        let errors = [roster::parse(text.as_bytes()).err().map(|e| e.to_string()), SecretFile::parse(&text).err()];
        prop_assert!(errors.iter().flatten().all(|error| !error.contains('\n')), "{errors:?}");
    }
}

#[test]
fn any_fields_survive_splitting() {
    let (mut world, a, b) = World::pair();
    for case in 0..150 {
        let random = &mut world.random;
        let (count, longest) = [(600_u16, 2), (6, 1170), (3, 5000)][case % 3];
        let field = |index| Field::new(Tag(0x1000 + index), noise(1, random.usize(..longest)));
        let sent: Vec<_> = (0..count).map(field).collect();
        let partial = Protection::Partial { clear_fields: random.usize(..=sent.len()) };
        let protection = [Protection::Plain, partial, Protection::Full][random.usize(..3)];
        world.request(a, Request { protection, ..Request::transfer(b, sent.clone()) }).unwrap();
        assert_eq!(world.robot(b).transfers.pop(), Some((a, sent)), "case {case}");
    }
}

/// A logged-in unit gets past every check of the sender, and so reaches all the state machines.
#[test]
fn no_message_from_a_logged_in_unit_breaks_the_node_or_another_unit() {
    let (mut world, a, b) = World::pair();
    let mut raw = Raw::join(&mut world, Permission::Full, true);
    let tags = [DATA, tag::RESULT, tag::FUNCTION_QUERY, tag::UPGRADE, tag::TIME, tag::MESSAGE_KEY];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let asked = world.sent.iter().rev().take(20).find(|sent| sent.peer == raw.address);
        let asked = asked.map(|sent| *Header::peek(&sent.bytes).unwrap());
        let mut header = match asked.filter(|header| !header.is_reply() && random.bool()) {
            Some(request) => request.reply(raw.id),
            None => {
                let receiver = [world.node, a, raw.id][random.usize(..3)];
                Header::request(
                    raw.id,
                    receiver,
                    Command::ALL[random.usize(2..5)],
                    random.u32(..400),
                )
            }
        };
        header.status = (random.u16(..) & 0x2FC0).into();
        let count = [1, 1, 2, 3, u16::MAX][random.usize(..5)];
        header.set_segment(random.u16(..count), count);
        let (writer, encrypted) = (Writer::new(&header), random.bool());
        let writer = if encrypted { writer.envelope(tag::FULLY_ENCRYPTED) } else { writer };
        let message = (0..random.u8(..3))
            .fold(writer, |w, _| {
                w.field(tags[random.usize(..6)], &vec![random.u8(..0x20); random.usize(..3)])
            })
            .finish();
        let message = if encrypted { raw.seal(message) } else { message };
        world.inject(raw.address, &message);
        if random.u8(..20) == 0 {
            world.robot(a).unit.request(Request::retrieve(raw.id, &[DATA])).unwrap();
        }
        world.run_for(millis(1));
    }
    world.run_for(seconds(200));
    assert_eq!(world.request(a, Request::probe(b)), Ok(vec![]));
    assert_eq!((world.control.footprint().held_bytes, world.robot(a).unit.is_idle()), (0, true));
}
