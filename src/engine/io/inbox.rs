//! The receive buffers of both back ends, and the datagrams that wait in them.
//!
//! Any slot may get a 64 KiB GRO run, but most get a few hundred bytes. Every fill starts again
//! at slot 0, so the same few cache lines are reused and untouched pages never become resident.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::{ControlFlow, Range};

use libc::c_int;

use super::gather::Batch;
use super::sys::Pages;
use crate::net::Path;
use crate::time::Time;
use crate::udp::{CONTROL_HEADER_BYTES, WORD_BYTES};

pub const SLOTS: usize = 128;

// A slot has the layout that multishot `recvmsg` writes, with the payload on a cache line.
pub const NAME: Range<usize> = 16..48;
pub const CONTROL: Range<usize> = 48..192;
pub const PAYLOAD: Range<usize> = 192..192 + (64 << 10);

/// The form with 64-bit seconds on every machine, which `libc` has only for some.
pub const SO_TIMESTAMPNS_NEW: c_int = 64;

/// An odd number of cache lines, so that the starts of the slots fall in different cache sets.
const STRIDE_BYTES: usize = PAYLOAD.end + 2 * 64;

/// About what a fill should hold at most, so that it is still cached when it is handled.
const FILL_BYTES: usize = 256 << 10;

pub struct Inbox {
    pages: Pages,
    arrivals: Vec<Arrival>,
    slots: usize,
    handed_out: usize,
    batch: Batch,
    open_slots: usize,
    /// Short tags of the last two different senders.
    recent_peers: [u32; 2],
    /// Receives that have failed or were cut short, since the start.
    pub failures: u64,
}

/// One datagram, or a GRO run from one peer.
struct Arrival {
    socket: usize,
    slot: usize,
    path: Path,
    /// The part of the payload that has not been handed out.
    rest: Range<usize>,
    segment_bytes: usize,
    /// When it came by the wall clock, or never if the socket does not say.
    stamp: Time,
}

/// What the kernel reported about a slot that it filled.
pub struct Filled {
    pub control_bytes: usize,
    pub payload_bytes: usize,
    pub flags: c_int,
}

impl Inbox {
    pub fn new(slots: usize) -> io::Result<Inbox> {
        Ok(Inbox {
            pages: Pages::new(slots * STRIDE_BYTES)?,
            arrivals: Vec::with_capacity(slots),
            slots,
            handed_out: 0,
            batch: Batch::default(),
            open_slots: slots,
            recent_peers: [0; 2],
            failures: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.handed_out == self.arrivals.len()
    }

    /// Frees every slot for the next fill.
    pub fn reset(&mut self) {
        self.open_slots = match self.batch.bytes {
            bytes if bytes < FILL_BYTES / 2 => self.slots,
            bytes => (FILL_BYTES * self.batch.arrivals).div_ceil(bytes).min(self.slots),
        };
        self.arrivals.clear();
        self.handed_out = 0;
        self.batch = Batch::default();
    }

    /// How many slots this fill may use: few, while they are being filled with long runs.
    pub fn open_slots(&self) -> usize {
        self.open_slots
    }

    /// What this fill has brought so far.
    pub fn batch(&self) -> Batch {
        self.batch
    }

    /// Notes that the fill stopped while the kernel may have had more.
    pub fn mark_backlog(&mut self) {
        self.batch.has_backlog = true;
    }

    /// Where the kernel is to write a slot.
    #[inline]
    pub fn slot_pointer(&self, slot: usize) -> *mut u8 {
        assert!(slot < self.slots);
        self.pages.start().wrapping_add(slot * STRIDE_BYTES)
    }

    #[inline]
    pub fn slot(&mut self, slot: usize) -> &mut [u8; PAYLOAD.end] {
        // SAFETY: the slot lies within the mapping. The kernel writes to it only during a back
        // end's system call, which holds the inbox mutably and so cannot overlap this borrow.
        unsafe { &mut *self.slot_pointer(slot).cast() }
    }

    /// Queues a slot that the kernel filled, unless it was cut short.
    #[inline]
    pub fn accept(&mut self, socket: usize, slot: usize, filled: Filled) {
        let memory = self.slot(slot);
        let is_whole = filled.flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) == 0;
        let Some(remote) = parse_name(&memory[NAME]).filter(|_| is_whole) else {
            self.failures += 1;
            return;
        };
        let bytes = filled.payload_bytes.min(PAYLOAD.len());
        let (path, rest, stamp) = (remote.into(), 0..bytes, Time::NEVER);
        let mut arrival = Arrival { socket, slot, path, rest, segment_bytes: bytes, stamp };
        arrival.read_control(&memory[CONTROL][..filled.control_bytes]);
        self.arrivals.push(arrival);

        self.batch.arrivals += 1;
        self.batch.bytes += bytes;
        let peer = tag(remote);
        if !self.recent_peers.contains(&peer) {
            self.batch.crowd_arrivals += 1;
            self.recent_peers = [peer, self.recent_peers[0]];
        }
    }

    /// The first datagram of each arrival on `socket` that has not been handed out.
    #[inline]
    pub fn waiting(&self, socket: usize) -> impl Iterator<Item = &[u8]> + Clone {
        let arrivals = self.arrivals[self.handed_out..].iter();
        arrivals.filter(move |arrival| arrival.socket == socket).map(|arrival| {
            let start =
                self.slot_pointer(arrival.slot).wrapping_add(PAYLOAD.start + arrival.rest.start);
            let length = arrival.segment_bytes.min(arrival.rest.len());
            // SAFETY: it lies within the slot, to which nothing writes while the inbox is borrowed.
            unsafe { std::slice::from_raw_parts(start.cast_const(), length) }
        })
    }

    /// That of the next datagram to be handed out. A run has only its first one's.
    pub fn next_stamp(&self) -> Option<Time> {
        let Arrival { rest, stamp, .. } = self.arrivals.get(self.handed_out)?;
        Some(if rest.start == 0 { *stamp } else { Time::NEVER })
    }

    /// Hands out datagrams until `handle` breaks, even within a run.
    #[inline]
    pub fn hand_out(&mut self, mut handle: impl FnMut(usize, Path, &mut [u8]) -> ControlFlow<()>) {
        while let Some(arrival) = self.arrivals.get_mut(self.handed_out) {
            let Arrival { socket, slot, path, rest: Range { start, end }, segment_bytes, .. } =
                *arrival;
            let datagram = start..end.min(start + segment_bytes);
            arrival.rest.start = datagram.end;
            self.handed_out += usize::from(datagram.end == end);
            if handle(socket, path, &mut self.slot(slot)[PAYLOAD][datagram]).is_break() {
                break;
            }
        }
    }
}

impl Arrival {
    /// Takes the GRO segment size, the called address and the time from the control messages.
    #[inline]
    fn read_control(&mut self, mut control: &[u8]) {
        while control.len() >= CONTROL_HEADER_BYTES {
            let length = usize::from_ne_bytes(field(control, 0));
            let level = c_int::from_ne_bytes(field(control, WORD_BYTES));
            let kind = c_int::from_ne_bytes(field(control, WORD_BYTES + 4));
            let Some(data) = control.get(CONTROL_HEADER_BYTES..length) else { return };
            match (level, kind) {
                (libc::SOL_UDP, libc::UDP_GRO) => {
                    self.segment_bytes = u32::from_ne_bytes(field(data, 0)).max(1) as usize;
                }
                (libc::SOL_IP, libc::IP_PKTINFO) => {
                    self.path.local = Some(IpAddr::from(field::<4>(data, 4)));
                }
                (libc::SOL_IPV6, libc::IPV6_PKTINFO) => {
                    self.path.local = Some(Ipv6Addr::from(field::<16>(data, 0)).to_canonical());
                }
                (libc::SOL_SOCKET, SO_TIMESTAMPNS_NEW) => {
                    let [seconds, nanos] = [0, 8].map(|at| i64::from_ne_bytes(field(data, at)));
                    self.stamp = Time::from_nanos(seconds * 1_000_000_000 + nanos);
                }
                _ => {}
            }
            control = control.get(length.next_multiple_of(WORD_BYTES)..).unwrap_or_default();
        }
    }
}

/// Reads a `sockaddr_in` or `sockaddr_in6`.
#[inline]
fn parse_name(name: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(field(name, 2));
    match c_int::from(u16::from_ne_bytes(field(name, 0))) {
        libc::AF_INET => Some((field::<4>(name, 4), port).into()),
        libc::AF_INET6 => {
            let ip = Ipv6Addr::from(field::<16>(name, 8));
            let scope = u32::from_ne_bytes(field(name, 24));
            Some(match ip.to_ipv4_mapped() {
                Some(ip) => (ip, port).into(),
                None => SocketAddrV6::new(ip, port, 0, scope).into(),
            })
        }
        _ => None,
    }
}

/// Tells peers apart well enough for the gathering policy, where a collision is harmless.
#[inline]
fn tag(peer: SocketAddr) -> u32 {
    let low_bits = match peer.ip() {
        IpAddr::V4(ip) => ip.to_bits(),
        IpAddr::V6(ip) => ip.to_bits() as u32,
    };
    low_bits.rotate_left(16) ^ u32::from(peer.port())
}

#[inline]
fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    *bytes[offset..].first_chunk().expect("the kernel writes whole structures")
}
