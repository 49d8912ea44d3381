//! The floor: a bare relay on the hub's I/O layer, with no protocol and no encryption. What it
//! costs is what the kernel costs, so the hub is judged against it.
//!
//! | Datagram | Meaning |
//! |---|---|
//! | [`SUBSCRIBE`] | Send me every frame. The relay echoes it, and a repeat changes nothing |
//! | Frames, back to back | Each is a 16-bit little-endian length, then that many bytes |

use flowhub::engine::io::Io;
use flowhub::net::{BASE_DATAGRAM_BYTES, Outbox, Path};

/// Too short to be a frame.
pub const SUBSCRIBE: &[u8] = b"S";

pub const FRAME_HEADER_BYTES: usize = 2;
pub const MAX_PAYLOAD_BYTES: usize = BASE_DATAGRAM_BYTES - FRAME_HEADER_BYTES;

/// Appends a frame. The caller keeps each datagram within [`BASE_DATAGRAM_BYTES`].
pub fn push_frame(datagram: &mut Vec<u8>, payload: &[u8]) {
    assert!(payload.len() <= MAX_PAYLOAD_BYTES);
    datagram.extend_from_slice(&(payload.len() as u16).to_le_bytes());
    datagram.extend_from_slice(payload);
}

/// Counts a frame into the last of the datagrams with these lengths, or else into a new one.
#[inline]
pub fn pack(lengths: &mut Vec<usize>, payload: &[u8]) -> usize {
    let frame_bytes = FRAME_HEADER_BYTES + payload.len();
    match lengths.last_mut() {
        Some(last) if *last + frame_bytes <= BASE_DATAGRAM_BYTES => *last += frame_bytes,
        _ => lengths.push(frame_bytes),
    }
    frame_bytes
}

/// The payloads in a datagram, up to any frame that is cut short.
pub fn payloads(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = datagram.split_first_chunk()?;
        let (payload, rest) = rest.split_at_checked(u16::from_le_bytes(*length).into())?;
        datagram = rest;
        Some(payload)
    })
}

/// Relays on this thread for as long as the process runs.
pub fn run(mut io: Io) -> anyhow::Result<()> {
    let mut relay = Relay::default();
    loop {
        io.wait(None, || false)?;
        io.receive(|_, path, datagram| relay.handle(path, datagram))?;
        relay.flush();
        io.send(0, &relay.outbox);
        relay.outbox.clear();
    }
}

#[derive(Default)]
struct Relay {
    subscribers: Vec<Path>,
    /// This batch's frames, and the lengths of the datagrams that they make.
    packed: Vec<u8>,
    lengths: Vec<usize>,
    outbox: Outbox,
}

impl Relay {
    fn handle(&mut self, path: Path, datagram: &[u8]) {
        if datagram == SUBSCRIBE {
            if !self.subscribers.contains(&path) {
                self.subscribers.push(path);
            }
            self.outbox.push_copy(path, false, SUBSCRIBE);
        } else if datagram.len() <= BASE_DATAGRAM_BYTES {
            let whole_bytes = payloads(datagram).map(|it| pack(&mut self.lengths, it)).sum();
            self.packed.extend_from_slice(&datagram[..whole_bytes]);
        }
    }

    fn flush(&mut self) {
        if self.packed.is_empty() {
            return;
        }
        if let Some((&last, others)) = self.subscribers.split_last() {
            for &path in others {
                let mut copy = self.outbox.buffer();
                copy.extend_from_slice(&self.packed);
                self.outbox.push(path, false, copy, self.lengths.iter().copied());
            }
            let packed = std::mem::replace(&mut self.packed, self.outbox.buffer());
            self.outbox.push(last, false, packed, self.lengths.iter().copied());
        }
        self.packed.clear();
        self.lengths.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::time::Duration;

    use flowhub::engine::io::{Backend, Settings, Waker};

    use super::*;

    #[test]
    fn every_subscriber_gets_every_frame_once_in_packed_datagrams() {
        for backend in [Backend::Auto, Backend::Portable] {
            let bound = flowhub::engine::io::bind(([127, 0, 0, 1], 0).into(), 1, None).unwrap();
            let [publisher, subscribers @ ..] = [(); 3].map(|()| {
                let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
                socket.connect(bound.address).unwrap();
                socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
                socket
            });
            // All is queued before the relay starts, so that it has something to pack.
            for subscriber in subscribers.iter().chain(&subscribers) {
                subscriber.send(SUBSCRIBE).unwrap();
            }
            publisher.send(&[200, 0, 1]).unwrap();
            let sent: Vec<_> = (0..50).map(|index| vec![index; 128]).collect();
            for payload in &sent {
                let mut datagram = Vec::new();
                push_frame(&mut datagram, payload);
                publisher.send(&datagram).unwrap();
            }
            let (waker, mut datagrams) = (Waker::new().unwrap(), 0);
            let io = move || Io::new(backend, bound.sockets, None, waker, Settings::default());
            std::thread::spawn(|| run(io().unwrap()));
            for subscriber in &subscribers {
                let (mut received, mut datagram) = (Vec::new(), [0; BASE_DATAGRAM_BYTES]);
                while received.len() < sent.len() {
                    let length = subscriber.recv(&mut datagram).unwrap();
                    datagrams += 1;
                    received.extend(payloads(&datagram[..length]).map(Vec::from));
                }
                assert_eq!(received, sent);
            }
            assert!(datagrams < 30);
        }
    }
}
