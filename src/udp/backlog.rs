//! Runs that found the send buffer full, and wait in order for room.

use std::collections::VecDeque;
use std::net::UdpSocket;
use std::time::Duration;

use rustix::io::Errno;

use super::port::Port;
use super::{SystemCall, Tally};
use crate::net::{Path, Transmit};
use crate::time::Time;

const MAX_BYTES: usize = 4 << 20;
/// A buffer that stays full for longer is behind a slow link, where waiting only adds delay.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Backlog {
    runs: VecDeque<Waiting>,
    bytes: usize,
}

struct Waiting {
    path: Path,
    bytes: Vec<u8>,
    segment_bytes: usize,
    urgent: bool,
    give_up: Time,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    #[cold]
    pub fn push(&mut self, run: Transmit, tally: &mut Tally) {
        if self.bytes >= MAX_BYTES {
            return tally.count_failure(&run, Errno::AGAIN);
        }
        let Transmit { path, bytes, segment_bytes, urgent } = run;
        let give_up = Time::now() + LONGEST_WAIT;
        self.bytes += size_of::<Waiting>() + bytes.len();
        self.runs.push_back(Waiting { path, bytes: bytes.into(), segment_bytes, urgent, give_up });
    }

    /// Sends as much as there is room for.
    #[inline]
    pub fn send(&mut self, socket: &UdpSocket, port: &mut Port<impl SystemCall>) {
        while let Some(first) = self.runs.front_mut() {
            let Waiting { path, ref bytes, segment_bytes, urgent, give_up } = *first;
            let run = Transmit { path, bytes, segment_bytes, urgent };
            if Time::now() >= give_up {
                port.tally.count_failure(&run, Errno::AGAIN);
            } else if let [unsent] = port.send(socket, &mut [run]) {
                let sent_bytes = bytes.len() - unsent.bytes.len();
                first.bytes.drain(..sent_bytes);
                self.bytes -= sent_bytes;
                return;
            }
            self.bytes -= size_of::<Waiting>() + bytes.len();
            self.runs.pop_front();
        }
    }
}
