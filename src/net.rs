//! What protocol code and socket code hand each other: addresses, and datagrams ready to send.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

/// The largest UDP payload sent. It fits IPv6's minimum MTU, so no path fragments it.
pub const MAX_DATAGRAM_BYTES: usize = 1232;

/// The most datagrams in one [`Transmit`]: a GSO send holds at most 65,507 bytes.
pub const MAX_RUN_DATAGRAMS: usize = 53;

/// The DSCP of urgent datagrams. Wi-Fi maps CS6 and up to its voice queue, but networks reserve
/// those for routing; Expedited Forwarding gets the voice or video queue and is let through.
pub const URGENT_DSCP: u8 = 46;

/// Both ends of a datagram's trip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub remote: SocketAddr,
    /// The address that was called, where a socket has several. Replies leave from it.
    pub local: Option<IpAddr>,
}

impl From<SocketAddr> for Path {
    fn from(remote: SocketAddr) -> Path {
        Path { remote, local: None }
    }
}

/// A run of datagrams to one peer, back to back. All but the last are `segment_bytes` long.
#[derive(Clone, Copy, Debug)]
pub struct Transmit<'a> {
    pub path: Path,
    pub bytes: &'a [u8],
    pub segment_bytes: usize,
    pub urgent: bool,
}

impl<'a> Transmit<'a> {
    pub fn datagrams(&self) -> std::slice::Chunks<'a, u8> {
        self.bytes.chunks(self.segment_bytes)
    }
}

/// The datagrams of one duty cycle. It lends buffers and takes them back filled, so that a
/// payload is sent from where it was packed and the steady state allocates nothing.
#[derive(Default)]
pub struct Outbox {
    filled: Vec<Vec<u8>>,
    runs: Vec<Run>,
    spare: Vec<Vec<u8>>,
}

struct Run {
    path: Path,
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
        self.push_sealing(path, urgent, buffer, |rest| lengths.next().unwrap_or(rest.len()));
    }

    /// As [`push`](Outbox::push), for datagrams that are not finished yet. `seal` gets the rest
    /// of the buffer, finishes the datagram at its start, and returns that one's length.
    #[inline]
    pub fn push_sealing(
        &mut self,
        path: Path,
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
            match self.runs.last_mut() {
                Some(run) if run.buffer == index && run.can_take(length) => {
                    run.range.end = range.end;
                }
                _ => self.runs.push(Run {
                    path,
                    buffer: index,
                    range,
                    segment_bytes: length,
                    urgent,
                }),
            }
        }
        self.filled.push(buffer);
    }

    /// Queues a copy of one datagram.
    pub fn push_copy(&mut self, path: Path, urgent: bool, datagram: &[u8]) {
        let mut buffer = self.buffer();
        buffer.extend_from_slice(datagram);
        self.push(path, urgent, buffer, [datagram.len()]);
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn transmits(&self) -> impl ExactSizeIterator<Item = Transmit<'_>> {
        self.runs.iter().map(|run| run.transmit(&self.filled))
    }

    /// Leaves out each run that `take` has dealt with.
    pub fn divert(&mut self, mut take: impl FnMut(Transmit) -> bool) {
        self.runs.retain(|run| !take(run.transmit(&self.filled)));
        if self.runs.is_empty() && !self.filled.is_empty() {
            self.clear();
        }
    }

    /// Forgets what was sent.
    pub fn clear(&mut self) {
        self.runs.clear();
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

impl Run {
    #[inline]
    fn transmit<'a>(&self, filled: &'a [Vec<u8>]) -> Transmit<'a> {
        let Run { path, segment_bytes, urgent, .. } = *self;
        Transmit { path, bytes: &filled[self.buffer][self.range.clone()], segment_bytes, urgent }
    }

    fn can_take(&self, length: usize) -> bool {
        length <= self.segment_bytes
            && self.range.len().is_multiple_of(self.segment_bytes)
            && self.range.len() < self.segment_bytes * MAX_RUN_DATAGRAMS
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
}
