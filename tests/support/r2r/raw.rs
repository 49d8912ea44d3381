//! A unit driven by hand, for messages that a well-behaved one never sends.

use std::net::SocketAddr;

use flowhub::r2r::cipher::Key;
use flowhub::r2r::login::{KeyWrapper, Login, Welcome};
use flowhub::r2r::wire::{Header, Message, Writer};
use flowhub::r2r::{Command, Id, Permission, Reason, SecretFile, tag, unit};

use super::world::{DATA, World, millis};

pub struct Raw {
    pub address: SocketAddr,
    pub id: Id,
    pub key: Box<Key>,
    /// The datagram that logged it in.
    pub login: Vec<u8>,
    counter: u32,
}

pub fn stranger(port: u16) -> SocketAddr {
    SocketAddr::from(([198, 51, 100, 1], port))
}

/// Sends one datagram, and gives what the node sends to that address.
pub fn exchange(world: &mut World, from: SocketAddr, bytes: &[u8]) -> Vec<Vec<u8>> {
    let start = world.sent.len();
    world.inject(from, bytes);
    world.run_for(millis(40));
    let replies = world.sent[start..].iter().filter(|sent| !sent.to_node && sent.peer == from);
    replies.map(|sent| sent.bytes.clone()).collect()
}

/// The result code of the only reply.
#[track_caller]
pub fn code(replies: &[Vec<u8>]) -> u8 {
    assert_eq!(replies.len(), 1);
    Message::parse(&replies[0]).unwrap().result().unwrap()
}

#[track_caller]
pub fn failure(replies: &[Vec<u8>]) -> Reason {
    Reason::from_code(code(replies)).unwrap()
}

/// Fetches a challenge, and gives the login that answers it with its bytes.
pub fn answer_challenge(
    world: &mut World,
    address: SocketAddr,
    config: &unit::Config,
) -> (Login, Vec<u8>) {
    let SecretFile { serial, node, secret } = &config.secret;
    let mut login = Login {
        serial: *serial,
        description: config.description.clone(),
        cipher: config.cipher,
        run: [1; 8],
        nonce: world.random.u128(..).to_be_bytes(),
        challenge: [0; 24],
    };
    let header = Header::request(config.id, *node, Command::Create, 1);
    let replies = exchange(world, address, &login.write(&header, secret));
    let challenge = Message::parse(&replies[0]).unwrap().field(tag::CHALLENGE).unwrap();
    login.challenge = challenge.try_into().unwrap();
    let bytes = login.write(&header, secret);
    (login, bytes)
}

impl Raw {
    pub fn join(world: &mut World, permission: Permission, allow_plain: bool) -> Raw {
        let config =
            world.enroll(|unit, _| (unit.permission, unit.allow_plain) = (permission, allow_plain));
        let address = stranger(world.random.u16(10_000..));
        Raw::log_in(world, address, &config)
    }

    pub fn log_in(world: &mut World, address: SocketAddr, config: &unit::Config) -> Raw {
        let (login, bytes) = answer_challenge(world, address, config);
        let replies = exchange(world, address, &bytes);
        let welcome = Welcome::read(&Message::parse(&replies[0]).unwrap()).unwrap();
        let key = KeyWrapper::new(&config.secret.secret, &login).unwrap(&welcome.key).unwrap();
        Raw { address, id: welcome.id, key, login: bytes, counter: 0 }
    }

    pub fn header(&mut self, receiver: Id, command: Command, permission: Permission) -> Header {
        self.counter += 1;
        let mut header = Header::request(self.id, receiver, command, self.counter);
        header.set_permission(permission);
        header
    }

    pub fn plain_transfer(&mut self, receiver: Id) -> Vec<u8> {
        let header = self.header(receiver, Command::Transfer, Permission::Write);
        Writer::new(&header).field(DATA, b"value").finish()
    }

    pub fn sealed_transfer(&mut self, receiver: Id) -> Vec<u8> {
        let header = self.header(receiver, Command::Transfer, Permission::Write);
        self.seal(
            Writer::new(&header).envelope(tag::FULLY_ENCRYPTED).field(DATA, b"value").finish(),
        )
    }

    pub fn seal(&mut self, mut message: Vec<u8>) -> Vec<u8> {
        let at = Message::parse(&message).unwrap().envelope_at().unwrap();
        self.key.seal(&mut message, at).unwrap();
        message
    }

    /// Sends one datagram, and gives the replies plain or open.
    pub fn send(&mut self, world: &mut World, bytes: &[u8]) -> Vec<Vec<u8>> {
        let mut replies = exchange(world, self.address, bytes);
        for reply in &mut replies {
            if let Some(at) = Message::parse(reply).unwrap().envelope_at() {
                let length = self.key.open(reply, at).unwrap();
                reply.truncate(length);
            }
        }
        replies
    }
}
