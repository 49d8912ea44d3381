//! Finds the largest datagram that a path carries, by probes as in RFC 8899.

use std::time::Duration;

use crate::net::{
    BASE_DATAGRAM_BYTES, JUMBO_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES, MIN_DATAGRAM_BYTES, Path,
};
use crate::time::Time;

/// What common paths leave for a UDP payload: tunnels, Ethernet, jumbo frames and loopback.
const SIZES: [u16; 14] = [
    MIN_DATAGRAM_BYTES as u16,
    972,
    1096,
    1172,
    BASE_DATAGRAM_BYTES as u16,
    1252,
    1332,
    1372,
    1452,
    ETHERNET_BYTES,
    4022,
    8952,
    JUMBO_DATAGRAM_BYTES as u16,
    MAX_DATAGRAM_BYTES as u16,
];
const ETHERNET_BYTES: u16 = 1472;
const BASE: u8 = 4;
const ETHERNET: u8 = 9;
const JUMBO: u8 = 12;
const NO_CEILING: u8 = SIZES.len() as u8;
const _: () = assert!(SIZES[BASE as usize] as usize == BASE_DATAGRAM_BYTES);
const _: () = assert!(SIZES[ETHERNET as usize] == ETHERNET_BYTES);
const _: () = assert!(SIZES[JUMBO as usize] as usize == JUMBO_DATAGRAM_BYTES);

const PROBE_TRIES: u8 = 3;
/// So many large datagrams lost in a row show that the path has narrowed. If it was chance, the
/// next probe undoes the step.
const BLACK_HOLE_LOSSES: u8 = 5;
/// How long a size that failed is left alone.
const REST: Duration = Duration::from_secs(60);
/// How often a path is checked while it carries large datagrams that are never acknowledged.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// In bytes a second. On a slower link, a command would wait too long behind a jumbo frame.
const JUMBO_RATE: f64 = 8e6;
/// A sender that is slower would lose more time by probes above the base size than it could gain.
const PROBING_PACE: f64 = 50e3;

/// What probes have shown of a path, in bytes of IP packet. Only common sizes are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MtuReading {
    /// The largest that got through.
    pub carried: u32,
    /// The smallest that did not.
    pub lost: Option<u32>,
    /// Whether no size between them is left to try.
    pub is_final: bool,
}

/// What keeps a sender's datagrams smaller than its path would.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The bytes a second that it may send, and that its link is known to carry.
    pub pace: f64,
    pub link_rate: f64,
    /// What it may send at once, or zero if its route takes no more than a jumbo frame.
    pub window_bytes: u32,
}

impl Limits {
    /// Beyond a jumbo frame. The last datagram may overdraw the window, and the receiver's socket
    /// holds only two windows. What follows it waits until the pacer has made up for it.
    #[inline]
    fn most_bytes(self) -> usize {
        let as_quick_as_jumbo = self.pace / JUMBO_RATE * JUMBO_DATAGRAM_BYTES as f64;
        (self.window_bytes as usize).min(as_quick_as_jumbo as usize)
    }
}

/// Sizes are indexes of [`SIZES`].
pub struct Mtu {
    is_fixed: bool,
    size: u8,
    /// The smallest that is known to fail.
    ceiling: u8,
    is_probing: bool,
    is_measuring: bool,
    failed_probes: u8,
    /// How many datagrams have been lost since one as large arrived, and the smallest of them.
    losses: (u8, u16),
    /// The counter and length of the last datagram that arrived and could have been smaller.
    last_arrival: (u64, u16),
    ceiling_until: Time,
    next_check: Time,
}

impl Mtu {
    /// It `is_fixed` for a peer that takes only the base size.
    pub fn new(is_fixed: bool) -> Mtu {
        Mtu {
            is_fixed,
            size: BASE,
            ceiling: NO_CEILING,
            is_probing: false,
            is_measuring: false,
            failed_probes: 0,
            losses: (0, u16::MAX),
            last_arrival: (0, 0),
            ceiling_until: Time::LONG_AGO,
            next_check: Time::LONG_AGO,
        }
    }

    #[inline]
    pub fn bytes(&self, limits: Limits) -> usize {
        let size =
            if limits.link_rate < JUMBO_RATE / 2.0 { self.size.min(ETHERNET) } else { self.size };
        match size {
            ..=JUMBO => SIZES[usize::from(size)].into(),
            _ => limits.most_bytes().clamp(JUMBO_DATAGRAM_BYTES, MAX_DATAGRAM_BYTES),
        }
    }

    /// The length of a probe to send now. Ask only while larger datagrams would be of use.
    pub fn poll_probe(&mut self, now: Time, limits: Limits) -> Option<usize> {
        if now >= self.ceiling_until {
            self.ceiling = NO_CEILING;
        }
        let ceiling = self.ceiling.min(match (limits.pace, limits.link_rate) {
            (..PROBING_PACE, _) => BASE + 1,
            (_, ..JUMBO_RATE) => ETHERNET + 1,
            _ if limits.most_bytes() < MAX_DATAGRAM_BYTES / 2 => JUMBO + 1,
            _ => NO_CEILING,
        });
        if self.is_fixed || self.is_probing || self.size + 1 >= ceiling {
            return None;
        }
        // The likeliest sizes come first.
        let untried = self.size + 1..ceiling;
        let likely = [ETHERNET, JUMBO].into_iter().find(|size| untried.contains(size));
        self.is_probing = true;
        Some(SIZES[usize::from(likely.unwrap_or(self.size.midpoint(ceiling)))].into())
    }

    /// The same for a sender of large urgent datagrams, whose loss nothing else would show.
    pub fn poll_check(&mut self, now: Time) -> Option<usize> {
        if self.is_fixed || self.is_probing || (now < self.next_check && self.failed_probes == 0) {
            return None;
        }
        self.next_check = now + CHECK_INTERVAL;
        if self.size == 0 {
            return self.poll_probe(now, Limits { pace: 0.0, link_rate: 0.0, window_bytes: 0 });
        }
        self.is_probing = true;
        Some(SIZES[usize::from(self.size.min(BASE))].into())
    }

    /// The same for a measurement, which takes no size on trust and heeds no rate.
    pub fn poll_measurement(&mut self, now: Time) -> Option<usize> {
        if !self.is_fixed && !std::mem::replace(&mut self.is_measuring, true) {
            self.size = 0;
        }
        self.poll_probe(now, Limits { pace: JUMBO_RATE, link_rate: JUMBO_RATE, window_bytes: 0 })
    }

    pub fn reading(&self, path: &Path) -> Option<MtuReading> {
        let packet = |size: u8| Some(packet_bytes((*SIZES.get(usize::from(size))?).into(), path));
        let (carried, lost) = (packet(self.size)?, packet(self.ceiling));
        let is_final = self.size + 1 >= self.ceiling.min(JUMBO + 1);
        self.is_measuring.then_some(MtuReading { carried, lost, is_final })
    }

    pub fn handle_probe(&mut self, now: Time, bytes: u16, is_lost: bool) {
        let size = size_for(bytes);
        self.is_probing = false;
        self.failed_probes =
            if is_lost && size < self.ceiling { self.failed_probes + 1 } else { 0 };
        if self.failed_probes == PROBE_TRIES && size <= self.size {
            (self.size, self.failed_probes) = (0, 0);
        } else if self.failed_probes == PROBE_TRIES {
            self.lower_ceiling(now, size);
        } else if !is_lost && size < self.ceiling {
            self.size = self.size.max(size);
        }
    }

    pub fn handle_outcome(&mut self, counter: u64, bytes: u16, is_lost: bool) {
        if self.is_fixed || bytes <= SIZES[0] {
            return;
        }
        let (count, smallest) = self.losses;
        if !is_lost {
            self.last_arrival = (counter, bytes);
            self.losses = if bytes >= smallest { (0, u16::MAX) } else { self.losses };
        } else if size_for(bytes) <= self.size
            && (counter > self.last_arrival.0 || bytes > self.last_arrival.1)
        {
            self.losses = (count + 1, smallest.min(bytes));
            if self.losses.0 == BLACK_HOLE_LOSSES {
                self.size = if size_for(self.losses.1) > BASE { BASE } else { 0 };
                self.losses = (0, u16::MAX);
            }
        }
    }

    /// This machine knows that the path does not carry so many bytes.
    pub fn handle_too_large(&mut self, now: Time, bytes: usize) {
        if !self.is_fixed {
            self.lower_ceiling(now, size_for(bytes as u16).max(1));
        }
    }

    pub fn handle_new_path(&mut self) {
        *self = Mtu::new(self.is_fixed);
    }

    fn lower_ceiling(&mut self, now: Time, size: u8) {
        (self.ceiling, self.ceiling_until) = (self.ceiling.min(size), now + REST);
        self.failed_probes = 0;
        if self.size >= self.ceiling {
            self.size = (self.ceiling - 1).min(BASE);
        }
    }
}

/// A datagram's length with its IP and UDP headers.
pub fn packet_bytes(datagram_bytes: usize, path: &Path) -> u32 {
    datagram_bytes as u32 + if path.remote.ip().to_canonical().is_ipv4() { 28 } else { 48 }
}

/// The smallest size that holds so many bytes.
fn size_for(bytes: u16) -> u8 {
    SIZES.partition_point(|&size| size < bytes) as u8
}
