//! A third socket for each shard, for heartbeats and ACKs that can wait. It is read from time to time,
//! so that many share one wake-up.

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::time::Duration;

use libc::c_int;
use rustix::time::{ClockId, clock_gettime};

use super::inbox::{Inbox, SO_TIMESTAMPNS_NEW};
use super::read::ReadMany;
use super::socket::Socket;
use super::sys;
use crate::net::Path;
use crate::time::Time;
use crate::wire::datagram::LONGEST_LAZY_WAIT;

const SLOTS: usize = 64;
/// What a read should bring: enough to make its wake-up cheap, and no more, since answering them
/// holds up other traffic.
const USUAL_BATCH: u32 = 32;

pub struct Lazy {
    pub socket: Socket,
    pub inbox: Inbox,
    reads: ReadMany,
    last_read: Time,
    interval: Duration,
    /// How far the wall clock was ahead of ours when the socket was last found empty.
    wall_lead_nanos: i64,
    /// The least that it can have been when the datagrams in the inbox came.
    least_lead_nanos: i64,
}

impl Lazy {
    pub fn new(socket: UdpSocket) -> io::Result<Lazy> {
        // Where the kernel gives no time, a heartbeat's wait passes for a longer round trip.
        let _ = sys::set_option(&socket, libc::SOL_SOCKET, SO_TIMESTAMPNS_NEW, 1 as c_int);
        let lead_nanos = wall_lead_nanos();
        Ok(Lazy {
            socket: Socket::new(socket)?,
            inbox: Inbox::new(SLOTS)?,
            reads: ReadMany::new(SLOTS),
            last_read: Time::now(),
            interval: LONGEST_LAZY_WAIT,
            wall_lead_nanos: lead_nanos,
            least_lead_nanos: lead_nanos,
        })
    }

    /// A socket that `is_watched` needs no read until something comes.
    #[inline]
    pub fn deadline(&self, is_watched: bool) -> Time {
        match (self.inbox.is_empty(), is_watched) {
            (false, _) => self.last_read,
            (true, false) => self.last_read + self.interval,
            (true, true) => Time::NEVER,
        }
    }

    /// True if so few come that waking for each would cost less than looking for them.
    pub fn read(&mut self, now: Time) -> io::Result<bool> {
        if !self.inbox.is_empty() {
            return Ok(false);
        }
        let before = wall_lead_nanos();
        self.inbox.reset();
        self.reads.prepare(&self.inbox);
        self.reads.read(self.socket.udp.as_raw_fd(), 0, &mut self.inbox)?;
        // The kernel stamps by the wall clock, which may have been set or slewed meanwhile. A wait
        // must never seem longer than it was, or a stale command could pass for fresh.
        self.least_lead_nanos = self.wall_lead_nanos.min(before).min(wall_lead_nanos());
        let batch = self.inbox.batch();
        self.wall_lead_nanos = if batch.has_backlog { self.least_lead_nanos } else { before };
        let elapsed = now.since(std::mem::replace(&mut self.last_read, now));
        // An early read says little of how many come.
        if elapsed < self.interval && !batch.has_backlog {
            return Ok(false);
        }
        self.interval = match batch.has_backlog {
            true => Duration::ZERO,
            false => {
                (elapsed * USUAL_BATCH / (batch.arrivals as u32).max(1)).min(LONGEST_LAZY_WAIT)
            }
        };
        Ok(!batch.has_backlog && LONGEST_LAZY_WAIT * batch.arrivals as u32 * 2 < elapsed)
    }

    /// Gives each datagram with the least time that it has waited by `now`, until `handle` returns
    /// true. It returns how many.
    #[inline]
    pub fn hand_out(
        &mut self,
        now: Time,
        mut handle: impl FnMut(Path, Duration, &mut [u8]) -> bool,
    ) -> u64 {
        let (mut count, mut has_had_enough) = (0, false);
        while let Some(stamp) = self.inbox.next_stamp().filter(|_| !has_had_enough) {
            let arrived = stamp.plus_nanos(-self.least_lead_nanos);
            self.inbox.hand_out(|_, path, datagram| {
                count += 1;
                has_had_enough = handle(path, now.since(arrived), datagram) || count == SLOTS;
                std::ops::ControlFlow::Break(())
            });
        }
        count as u64
    }
}

/// It errs low, since the wall clock is read first.
fn wall_lead_nanos() -> i64 {
    let wall = clock_gettime(ClockId::Realtime);
    wall.tv_sec * 1_000_000_000 + wall.tv_nsec - Time::now().nanos()
}
