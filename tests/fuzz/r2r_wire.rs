//! R2R's formats: messages, logins, the stream's framing and the cipher's envelope.

use flowhub::r2r::cipher::{self, Key, Side};
use flowhub::r2r::login::{self, Description, Login, Welcome};
use flowhub::r2r::stream::Deframer;
use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{Cipher, Command, Id, Secret, tag};
use flowhub_test_support::r2r::world::{DATA, OTHER, serial};

fn key(side: Side, cipher: Cipher) -> Box<Key> {
    Key::new(side, cipher, 1, &[9; 32])
}

pub fn run(input: &[u8]) {
    let piece_bytes = 1 + usize::from(input.last().copied().unwrap_or(0));
    let messages = deframe(input, usize::MAX);
    assert_eq!(deframe(input, piece_bytes), messages);
    messages.iter().filter(|message| message.len() < input.len()).for_each(|message| read(message));
    read(input);
    // A mutation that changes the length would otherwise always end at the header.
    if let Ok(length) = u16::try_from(input.len())
        && Header::peek(input).is_ok_and(|header| header.length.get() != length)
    {
        let mut mended = input.to_vec();
        Header::of_mut(&mut mended).length = length.into();
        read(&mended);
    }
}

fn deframe(stream: &[u8], piece_bytes: usize) -> Vec<Vec<u8>> {
    let (mut deframer, mut messages) = (Deframer::default(), Vec::new());
    for mut piece in stream.chunks(piece_bytes) {
        while let Some(message) = deframer.next(&mut piece).transpose() {
            let Ok(message) = message else { return messages };
            messages.push(message);
        }
    }
    messages
}

fn read(bytes: &[u8]) {
    let Ok(message) = Message::parse(bytes) else { return };
    _ = (Login::read(&message), Welcome::read(&message), message.result());
    login::is_proven(bytes, &Secret::from_bytes([4; 32]));
    let field_bytes: usize = message.fields().map(|(_, value)| 4 + value.len()).sum();
    let Some(at) = message.envelope_at() else {
        let is_bare = message.header.command == Command::LogOut as u8 && field_bytes == 0;
        return assert!(is_bare || size_of::<Header>() + 1 + field_bytes == bytes.len());
    };
    cipher::key_number(bytes, at);
    for cipher in Cipher::ALL {
        _ = key(Side::Node, cipher).open(&mut bytes.to_vec(), at);
        let mut sealed = bytes.to_vec();
        if key(Side::Unit, cipher).seal(&mut sealed, at).is_ok()
            && let Ok(length) = key(Side::Node, cipher).open(&mut sealed, at)
        {
            assert_eq!(&sealed[..length], bytes);
            Message::parse(&sealed[..length]).unwrap().fields().for_each(drop);
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let node = Id::of_node(1).unwrap();
    let header = Header::request(node.with_unit(1), node, Command::Transfer, 1);
    let functions = vec!["battery".parse().unwrap(), "lift".parse().unwrap()];
    let login = Login {
        serial: serial(1),
        description: Description { name: "amr".into(), functions, ..Description::default() },
        cipher: Cipher::AesGcm,
        run: [1; 8],
        nonce: [2; 16],
        challenge: [3; 24],
    };
    let writer = || Writer::new(&header).field(DATA, b"clear");
    let open = writer().envelope(tag::PARTLY_ENCRYPTED).field(OTHER, b"secret").finish();
    let mut seeds = vec![
        writer().finish(),
        writer().finish().repeat(3),
        Writer::new(&header.reply(node)).result(true, 0),
        login.write(&header, &Secret::from_bytes([4; 32])),
        open.clone(),
    ];
    let at = Message::parse(&open).unwrap().envelope_at().unwrap();
    for cipher in Cipher::ALL {
        let mut sealed = open.clone();
        key(Side::Unit, cipher).seal(&mut sealed, at).unwrap();
        seeds.push(sealed);
    }
    seeds
}
