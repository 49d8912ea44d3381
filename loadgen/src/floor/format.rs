//! The floor's datagrams. Each holds frames back to back, and may be sealed as the hub's are.
//!
//! A frame is its payload's length, its [`Frame::parts`] and its audience, each of 16 bits and
//! little-endian, and then the payload.

use flowhub::net::{Outbox, Path, Route};
use flowhub::session::handshake::preferred_ciphers;
use flowhub::session::keys::{Opener, Sealer, Secrets};
use flowhub::wire::datagram::{Ask, ConnectionId, HEADER_BYTES, Header, TAG_BYTES};

pub const FRAME_HEADER_BYTES: usize = 6;

/// Names a set of subscribers.
pub type Audience = u16;

/// Starts a datagram that lists its sender's audiences. The relay echoes it, and a repeat changes
/// nothing. No frame is so long, and no sealed datagram has this version.
pub const SUBSCRIBE: &[u8] = &[0xff; 2];
/// What such a datagram holds on any path.
pub const MOST_AUDIENCES: usize = 600;

/// What the relay and its clients must agree on.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Format {
    #[arg(long)]
    pub sealed: bool,
    #[arg(long)]
    pub datagram_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame<'a> {
    /// How many parts of its message came before, or [`Frame::PART`] if more of it follows.
    pub parts: u16,
    pub audience: Audience,
    pub payload: &'a [u8],
}

/// Fills datagrams with frames.
pub struct Packer {
    sealer: Option<Sealer>,
    /// What one datagram holds of frames, and what is left of that in the last.
    capacity_bytes: usize,
    left_bytes: usize,
    /// The datagrams so far, and the lengths of all but the last.
    packed: Vec<u8>,
    lengths: Vec<usize>,
}

pub struct Unpacker(Option<Opener>);

impl Format {
    /// Everyone has this key and repeats its nonces. Only the cost matters, as payloads are filler.
    fn secrets(self) -> Option<Secrets> {
        let (cipher, key) = (preferred_ciphers()[0], [0; 32]);
        self.sealed.then_some(Secrets { cipher, rekey_bits: 63, sending: key, receiving: key })
    }
}

impl Frame<'_> {
    pub const PART: u16 = u16::MAX;

    #[inline]
    pub fn length(&self) -> usize {
        FRAME_HEADER_BYTES + self.payload.len()
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        let header = [self.payload.len() as u16, self.parts, self.audience];
        out.extend_from_slice(header.map(u16::to_le_bytes).as_flattened());
        out.extend_from_slice(self.payload);
    }
}

pub fn subscription(audiences: &[Audience]) -> Vec<u8> {
    SUBSCRIBE.iter().copied().chain(audiences.iter().flat_map(|it| it.to_le_bytes())).collect()
}

/// `None` unless the datagram is a subscription.
#[inline]
pub fn audiences(datagram: &[u8]) -> Option<impl Iterator<Item = Audience> + use<'_>> {
    Some(datagram.strip_prefix(SUBSCRIBE)?.as_chunks().0.iter().map(|&it| u16::from_le_bytes(it)))
}

/// Stops at a frame that is cut short.
#[inline]
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    std::iter::from_fn(move || {
        let (header, rest) = bytes.split_first_chunk::<FRAME_HEADER_BYTES>()?;
        let [length, parts, audience] =
            [0, 2, 4].map(|at| u16::from_le_bytes([header[at], header[at + 1]]));
        let (payload, rest) = rest.split_at_checked(length.into())?;
        bytes = rest;
        Some(Frame { parts, audience, payload })
    })
}

impl Packer {
    pub fn new(format: Format) -> Packer {
        let mut sealer = format.secrets().map(|secrets| Sealer::new(&secrets));
        sealer.iter_mut().for_each(Sealer::get_ready);
        let overhead_bytes = if format.sealed { HEADER_BYTES + TAG_BYTES } else { 0 };
        let capacity_bytes = format.datagram_bytes - overhead_bytes;
        Packer { sealer, capacity_bytes, left_bytes: 0, packed: Vec::new(), lengths: Vec::new() }
    }

    pub fn largest_payload_bytes(&self) -> usize {
        self.capacity_bytes - FRAME_HEADER_BYTES
    }

    /// The payload that would fill the last datagram, or else a new one.
    pub fn filling_bytes(&self) -> usize {
        match self.left_bytes.saturating_sub(FRAME_HEADER_BYTES) {
            0 => self.largest_payload_bytes(),
            bytes => bytes,
        }
    }

    /// Leaves out a frame that no datagram can hold.
    #[inline]
    pub fn push(&mut self, frame: Frame) {
        if frame.length() > self.left_bytes {
            if frame.length() > self.capacity_bytes {
                return;
            }
            self.close();
            self.left_bytes = self.capacity_bytes;
            if self.sealer.is_some() {
                self.packed.extend_from_slice(&[0; HEADER_BYTES]);
            }
        }
        self.left_bytes -= frame.length();
        frame.write(&mut self.packed);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.packed.is_empty()
    }

    /// Queues what has been pushed, and starts afresh.
    #[inline]
    pub fn finish(&mut self, path: Path, outbox: &mut Outbox) {
        if self.packed.is_empty() {
            return;
        }
        self.close();
        let buffer = std::mem::replace(&mut self.packed, outbox.buffer());
        let mut lengths = self.lengths.iter();
        outbox.push_sealing(&Route::Udp(path), false, buffer, |rest| {
            let length = *lengths.next().expect("each datagram was closed");
            if let Some(sealer) = &mut self.sealer {
                sealer.seal(ConnectionId(0), Ask::Nothing, &mut rest[..length]);
            }
            length
        });
        self.lengths.clear();
        self.left_bytes = 0;
    }

    fn close(&mut self) {
        if self.packed.is_empty() {
            return;
        }
        let mut length = self.capacity_bytes - self.left_bytes;
        if self.sealer.is_some() {
            self.packed.extend_from_slice(&[0; TAG_BYTES]);
            length += HEADER_BYTES + TAG_BYTES;
        }
        self.lengths.push(length);
    }
}

impl Unpacker {
    pub fn new(format: Format) -> Unpacker {
        Unpacker(format.secrets().map(|secrets| Opener::new(&secrets)))
    }

    /// A datagram that does not open has no frames.
    #[inline]
    pub fn frames<'a>(&mut self, datagram: &'a mut [u8]) -> impl Iterator<Item = Frame<'a>> {
        let opened = match &mut self.0 {
            None => Some(&*datagram),
            Some(opener) => Header::parse(datagram)
                .map(|(_, header)| header.counter_low())
                .and_then(|counter| opener.open(counter.into(), datagram)),
        };
        frames(opened.unwrap_or_default())
    }
}
