//! The floor: a bare relay on the hub's I/O layer, with no protocol. What it costs is what the
//! kernel costs, so the hub is judged against it. The sealed floor also opens and seals each
//! datagram, with the hub's cipher.

pub mod format;
pub mod routes;

use flowhub::engine::io::Io;
use flowhub::net::{Outbox, Path};

use format::{Format, Packer, Unpacker};

/// Relays on this thread for as long as the process runs.
pub fn run(mut io: Io, format: Format) -> anyhow::Result<()> {
    let (mut unpacker, mut outbox) = (Unpacker::new(format), Outbox::default());
    let mut subscribers: Vec<(Path, Packer)> = Vec::new();
    // Both hold indexes of subscribers.
    let (mut audiences, mut to_flush) = (Vec::<Vec<usize>>::new(), Vec::new());
    loop {
        io.wait(None, || false)?;
        io.receive(|_, path, datagram| {
            if let Some(wanted) = format::audiences(datagram) {
                if subscribers.iter().all(|it| it.0 != path) {
                    for audience in wanted.map(usize::from) {
                        audiences.resize(audiences.len().max(audience + 1), Vec::new());
                        audiences[audience].push(subscribers.len());
                    }
                    subscribers.push((path, Packer::new(format)));
                }
                return outbox.push_copy(path, false, datagram);
            }
            for frame in unpacker.frames(datagram) {
                for &index in audiences.get(usize::from(frame.audience)).into_iter().flatten() {
                    let packer = &mut subscribers[index].1;
                    if packer.is_empty() {
                        to_flush.push(index);
                    }
                    packer.push(frame);
                }
            }
        })?;
        for index in to_flush.drain(..) {
            let (path, packer) = &mut subscribers[index];
            packer.finish(*path, &mut outbox);
        }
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
    fn each_subscriber_gets_its_audiences_frames_once_in_packed_datagrams() {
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
            let wanted: [&[u16]; 2] = [&[0, 1], &[1]];
            for (subscriber, wanted) in subscribers.iter().zip(wanted).cycle().take(4) {
                subscriber.send(&format::subscription(wanted)).unwrap();
            }
            publisher.send(&[200, 0, 0, 0, 1]).unwrap();
            let sent: Vec<_> = (0..50).map(|index| vec![index; 128]).collect();
            let (mut packer, mut outbox) = (Packer::new(format), Outbox::default());
            for payload in &sent {
                packer.push(Frame { parts: 0, audience: u16::from(payload[0] % 2), payload });
                packer.finish(bound.address.into(), &mut outbox);
            }
            let queued = outbox.transmits().flat_map(|transmit| transmit.datagrams());
            for (datagram, payload) in queued.zip(&sent) {
                assert_eq!(datagram.windows(128).any(|bytes| bytes == payload), !sealed);
                publisher.send(datagram).unwrap();
            }
            let (waker, mut datagrams) = (Waker::new().unwrap(), 0);
            let io = move || Io::new(backend, bound.sockets, None, waker, Settings::default());
            std::thread::spawn(move || run(io().unwrap(), format));
            for (subscriber, wanted) in subscribers.iter().zip(wanted) {
                let sent = sent.iter().filter(|it| wanted.contains(&u16::from(it[0] % 2)));
                let sent = Vec::from_iter(sent.cloned());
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
