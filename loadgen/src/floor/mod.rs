//! The floor: a bare relay on the hub's I/O layer, with no protocol. What it costs is what the
//! kernel costs, so the hub is judged against it. The sealed floor also opens and seals each
//! datagram, with the hub's cipher.

pub mod format;

use flowhub::engine::io::Io;
use flowhub::net::Outbox;

use format::{Format, Packer, Unpacker};

/// Asks for every frame. The relay echoes it, and a repeat changes nothing. It is too short to be
/// a frame.
pub const SUBSCRIBE: &[u8] = b"S";

/// Relays on this thread for as long as the process runs.
pub fn run(mut io: Io, format: Format) -> anyhow::Result<()> {
    let (mut packer, mut unpacker) = (Packer::new(format), Unpacker::new(format));
    let (mut subscribers, mut outbox) = (Vec::new(), Outbox::default());
    loop {
        io.wait(None, || false)?;
        io.receive(|_, path, datagram| {
            if datagram != SUBSCRIBE {
                return unpacker.frames(datagram).for_each(|frame| packer.push(frame));
            } else if !subscribers.contains(&path) {
                subscribers.push(path);
            }
            outbox.push_copy(path, false, SUBSCRIBE);
        })?;
        packer.finish(&subscribers, &mut outbox);
        io.send(0, &outbox);
        outbox.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::time::Duration;

    use flowhub::engine::io::{Backend, Settings, Waker};

    use super::format::Frame;
    use super::*;

    #[test]
    fn every_subscriber_gets_every_frame_once_in_packed_datagrams() {
        for (backend, sealed) in [(Backend::Auto, true), (Backend::Portable, false)] {
            let format = Format { sealed, datagram_bytes: 1232 };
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
            publisher.send(&[200, 0, 0, 0, 1]).unwrap();
            let sent: Vec<_> = (0..50).map(|index| vec![index; 128]).collect();
            let (mut packer, mut outbox) = (Packer::new(format), Outbox::default());
            for payload in &sent {
                packer.push(Frame { parts: 0, payload });
                packer.finish(&[bound.address.into()], &mut outbox);
            }
            let queued = outbox.transmits().flat_map(|transmit| transmit.datagrams());
            for (datagram, payload) in queued.zip(&sent) {
                assert_eq!(datagram.windows(128).any(|bytes| bytes == payload), !sealed);
                publisher.send(datagram).unwrap();
            }
            let (waker, mut datagrams) = (Waker::new().unwrap(), 0);
            let io = move || Io::new(backend, bound.sockets, None, waker, Settings::default());
            std::thread::spawn(move || run(io().unwrap(), format));
            for subscriber in &subscribers {
                let (mut received, mut datagram) = (Vec::new(), [0; 1232]);
                let mut unpacker = Unpacker::new(format);
                while received.len() < sent.len() {
                    let length = subscriber.recv(&mut datagram).unwrap();
                    datagrams += 1;
                    let frames = unpacker.frames(&mut datagram[..length]);
                    received.extend(frames.map(|frame| frame.payload.to_vec()));
                }
                assert_eq!(received, sent);
            }
            assert!(datagrams < 30);
        }
    }
}
