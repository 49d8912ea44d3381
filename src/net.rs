//! What protocol code and socket code hand each other: addresses, and datagrams ready to send.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The UDP payload that a connection starts with, and that every peer takes. It fits IPv6's least MTU.
pub const BASE_DATAGRAM_BYTES: usize = 1232;
/// What an IPv4 path of 576 bytes carries.
pub const MIN_DATAGRAM_BYTES: usize = 548;
/// What a jumbo frame of 9,000 bytes carries.
pub const JUMBO_DATAGRAM_BYTES: usize = 8972;
/// What loopback carries, by IPv6 too. Only UDP takes more than a jumbo frame.
pub const MAX_DATAGRAM_BYTES: usize = 65_488;

/// The most that one GSO send holds, and so one [`Transmit`].
pub const MAX_RUN_DATAGRAMS: usize = 64;
const MAX_RUN_BYTES: usize = 65_507;

/// The DSCP of urgent datagrams. Wi-Fi maps CS6 and up to its voice queue, but networks reserve
/// those for routing; Expedited Forwarding gets the voice or video queue and is let through.
pub const URGENT_DSCP: u8 = 46;

/// Both ends of a datagram's trip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Path {
    pub remote: SocketAddr,
    /// The address that was called, where a socket has several. Replies leave from it.
    pub local: Option<IpAddr>,
    pub carrier: Carrier,
    /// Which of a client's sockets it leaves by.
    #[doc(hidden)]
    pub socket: SocketId,
}

/// What datagrams travel in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Carrier {
    #[default]
    Udp,
    /// The path's addresses are then those of a TCP connection, which may end at a proxy.
    WebSocket,
}

impl Path {
    /// Whether TCP carries it, and repairs what the network loses.
    #[inline]
    pub fn is_stream(&self) -> bool {
        self.carrier == Carrier::WebSocket
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Carrier::Udp => "udp",
            Carrier::WebSocket => "websocket",
        })
    }
}

pub type SocketId = u16;

impl From<SocketAddr> for Path {
    fn from(remote: SocketAddr) -> Path {
        Path { remote, local: None, carrier: Carrier::Udp, socket: 0 }
    }
}

/// A hub's number in its federation, from 1 to 1023.
pub type NodeId = u16;

/// The way that a connection's datagrams take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Udp(Path),
    /// Through the backbone, to another hub.
    Hub(NodeId),
}

impl Route {
    #[inline]
    pub fn is_stream(&self) -> bool {
        matches!(self, Route::Udp(path) if path.is_stream())
    }
}

/// With no letter it is a mistyped IP address or a bare port, which a resolver would accept.
pub fn is_host_name(host: &str) -> bool {
    host.bytes().any(|byte| byte.is_ascii_alphabetic())
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// A run of datagrams to one peer, back to back. All but the last are `segment_bytes` long.
#[derive(Clone, Copy, Debug)]
pub struct Transmit<'a, To = Path> {
    pub path: To,
    pub bytes: &'a [u8],
    pub segment_bytes: usize,
    pub urgent: bool,
}

impl<'a, To> Transmit<'a, To> {
    pub fn datagrams(&self) -> std::slice::Chunks<'a, u8> {
        self.bytes.chunks(self.segment_bytes)
    }
}

/// The datagrams of one duty cycle. It lends buffers and takes them back filled, so that a
/// payload is sent from where it was packed and the steady state allocates nothing.
#[derive(Default)]
pub struct Outbox {
    filled: Vec<Vec<u8>>,
    udp: Vec<Run<Path>>,
    spare: Vec<Vec<u8>>,
    to_hubs: Vec<Run<NodeId>>,
    /// What the socket found too large for its path. The protocol code takes these at its next flush.
    pub too_large: Vec<TooLarge>,
}

/// A datagram that could not leave in one piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TooLarge {
    /// Its first bytes, which name its connection.
    pub head: [u8; 10],
    pub bytes: usize,
}

impl TooLarge {
    pub fn new(datagram: &[u8]) -> TooLarge {
        TooLarge {
            head: datagram.first_chunk().copied().unwrap_or_default(),
            bytes: datagram.len(),
        }
    }
}

struct Run<To> {
    path: To,
    buffer: usize,
    range: Range<usize>,
    segment_bytes: usize,
    urgent: bool,
}

impl Outbox {
    /// Spare capacity kept between cycles; what a larger burst needed is freed.
    const SPARE_BYTES: usize = 4 << 20;

    /// An empty buffer to fill and [`push`](Outbox::push).
    pub fn buffer(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_default()
    }

    /// Queues the datagrams that lie back to back in `buffer`, given their non-zero lengths.
    pub fn push(
        &mut self,
        path: Path,
        urgent: bool,
        buffer: Vec<u8>,
        lengths: impl IntoIterator<Item = usize>,
    ) {
        let mut lengths = lengths.into_iter();
        let next_length = |rest: &mut [u8]| lengths.next().unwrap_or(rest.len());
        self.push_sealing(&Route::Udp(path), urgent, buffer, next_length);
    }

    /// As [`push`](Outbox::push), for datagrams that are not finished yet. `seal` gets the rest
    /// of the buffer, finishes the datagram at its start, and returns that one's length.
    #[inline]
    pub fn push_sealing(
        &mut self,
        route: &Route,
        urgent: bool,
        mut buffer: Vec<u8>,
        mut seal: impl FnMut(&mut [u8]) -> usize,
    ) {
        let index = self.filled.len();
        let mut start = 0;
        while start < buffer.len() {
            let length = seal(&mut buffer[start..]);
            let range = start..start + length;
            start = range.end;
            let run = Run { path: (), buffer: index, range, segment_bytes: length, urgent };
            match *route {
                Route::Udp(path) => run.append_to(&mut self.udp, path),
                Route::Hub(node) => run.append_to(&mut self.to_hubs, node),
            }
        }
        self.filled.push(buffer);
    }

    /// Queues one datagram, as part of the last run if GSO can send it with those.
    #[inline]
    pub fn push_one(&mut self, path: Path, urgent: bool, mut datagram: Vec<u8>) {
        let length = datagram.len();
        if let Some(run) = self.udp.last_mut()
            && (run.path, run.urgent) == (path, urgent)
            && run.range.end == self.filled[run.buffer].len()
            && run.can_take(length)
        {
            run.range.end += length;
            self.filled[run.buffer].append(&mut datagram);
            return self.spare.push(datagram);
        }
        self.push(path, urgent, datagram, [length]);
    }

    /// The same for a copy.
    pub fn push_copy(&mut self, path: Path, urgent: bool, datagram: &[u8]) {
        let mut buffer = self.buffer();
        buffer.extend_from_slice(datagram);
        self.push_one(path, urgent, buffer);
    }

    pub fn is_empty(&self) -> bool {
        self.udp.is_empty()
    }

    /// The datagrams for the UDP socket.
    pub fn transmits(&self) -> impl ExactSizeIterator<Item = Transmit<'_>> + Clone {
        self.udp.iter().map(|run| run.transmit(&self.filled))
    }

    /// Takes out the datagrams for other hubs. Call it before [`clear`](Outbox::clear).
    pub fn drain_to_hubs(&mut self, mut send: impl FnMut(Transmit<NodeId>)) {
        self.to_hubs.drain(..).for_each(|run| send(run.transmit(&self.filled)));
        if self.is_empty() && !self.filled.is_empty() {
            self.clear();
        }
    }

    /// Takes out the datagrams for streams, and leaves those for the UDP socket.
    pub fn drain_streams(&mut self, mut send: impl FnMut(Transmit)) {
        let for_streams = self.udp.extract_if(.., |run| run.path.is_stream());
        for_streams.for_each(|run| send(run.transmit(&self.filled)));
        if self.is_empty() && self.to_hubs.is_empty() {
            self.clear();
        }
    }

    /// Forgets what was sent.
    pub fn clear(&mut self) {
        self.udp.clear();
        self.to_hubs.clear();
        let mut kept_bytes = 0;
        while let Some(mut buffer) = self.filled.pop() {
            kept_bytes += buffer.capacity();
            if kept_bytes <= Self::SPARE_BYTES {
                buffer.clear();
                self.spare.push(buffer);
            }
        }
    }
}

impl Run<()> {
    /// Adds one datagram to the last run if GSO can send it with those, and else starts a run.
    #[inline]
    fn append_to<To: Copy>(self, runs: &mut Vec<Run<To>>, path: To) {
        let Run { buffer, range, segment_bytes, urgent, .. } = self;
        match runs.last_mut() {
            Some(run) if run.buffer == buffer && run.can_take(segment_bytes) => {
                run.range.end = range.end;
            }
            _ => runs.push(Run { path, buffer, range, segment_bytes, urgent }),
        }
    }
}

impl<To: Copy> Run<To> {
    #[inline]
    fn transmit<'a>(&self, filled: &'a [Vec<u8>]) -> Transmit<'a, To> {
        let Run { path, segment_bytes, urgent, .. } = *self;
        Transmit { path, bytes: &filled[self.buffer][self.range.clone()], segment_bytes, urgent }
    }

    fn can_take(&self, length: usize) -> bool {
        length <= self.segment_bytes
            && self.range.len().is_multiple_of(self.segment_bytes)
            && self.range.len() < self.segment_bytes * MAX_RUN_DATAGRAMS
            && self.range.len() + length <= MAX_RUN_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_datagrams_form_a_run_that_a_shorter_one_ends() {
        let path = Path::from(SocketAddr::from(([127, 0, 0, 1], 1)));
        let mut lengths = vec![10, 10, 4, 10, 20];
        lengths.extend([20; MAX_RUN_DATAGRAMS]);
        let mut outbox = Outbox::default();
        outbox.push(path, false, vec![0; lengths.iter().sum()], lengths);
        let runs: Vec<_> = outbox.transmits().map(|t| (t.segment_bytes, t.bytes.len())).collect();
        assert_eq!(runs, [(10, 24), (10, 10), (20, 20 * MAX_RUN_DATAGRAMS), (20, 20)]);
    }

    #[test]
    fn single_datagrams_share_a_run_only_with_their_like() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut outbox, mut pushed) = (Outbox::default(), Vec::new());
        for number in 0..1000 {
            let [port, urgent, is_short] = [(); 3].map(|()| random.u8(..10) == 0);
            let path = Path::from(SocketAddr::from(([127, 0, 0, 1], port.into())));
            let datagram = vec![number as u8; if is_short { 3 } else { 7 }];
            outbox.push_copy(path, urgent, &datagram);
            pushed.push((path, urgent, datagram));
        }
        let unpack = |run: Transmit| {
            Vec::from_iter(run.datagrams().map(|it| (run.path, run.urgent, it.to_vec())))
        };
        assert_eq!(Vec::from_iter(outbox.transmits().flat_map(unpack)), pushed);
        assert!(outbox.transmits().len() < 500);
    }
}
