//! What to do when the kernel refuses a run. No refusal is remembered, so one bad route or peer
//! changes nothing for the next send.

use std::io;
use std::net::UdpSocket;

use rustix::io::Errno;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};

use super::{SystemCall, Tally};
use crate::net::{BASE_DATAGRAM_BYTES, Transmit};

/// A socket's options and its way of sending.
pub struct Port<Call> {
    call: Call,
    is_ipv6: bool,
    has_gso: bool,
    /// The whole send buffer, which only urgent datagrams may fill.
    buffer_bytes: usize,
    pub tally: Tally,
}

/// The send buffer has no room.
struct Full;

impl<Call: SystemCall> Port<Call> {
    pub fn new(socket: &UdpSocket, call: Call, has_gso: bool) -> io::Result<Self> {
        let is_ipv6 = socket.local_addr()?.is_ipv6();
        let buffer_bytes = sockopt::socket_send_buffer_size(socket)?;
        let port = Port { call, is_ipv6, has_gso, buffer_bytes, tally: Tally::default() };
        port.allow_fragments(socket, false)?;
        port.open_reserve(socket, false)?;
        Ok(port)
    }

    /// Sends runs that are all urgent or all not, and returns what found the buffer full.
    #[inline]
    pub fn send<'r, 'a>(
        &mut self,
        socket: &UdpSocket,
        runs: &'r mut [Transmit<'a>],
    ) -> &'r mut [Transmit<'a>] {
        let mut unsent = self.send_until_full(socket, runs);
        if unsent.first().is_some_and(|run| run.urgent) && self.open_reserve(socket, true).is_ok() {
            unsent = self.send_until_full(socket, unsent);
            self.open_reserve(socket, false).expect("the option has just been set");
        }
        unsent
    }

    #[inline]
    fn send_until_full<'r, 'a>(
        &mut self,
        socket: &UdpSocket,
        mut runs: &'r mut [Transmit<'a>],
    ) -> &'r mut [Transmit<'a>] {
        while !runs.is_empty() {
            let outcome = if self.has_gso {
                self.call(socket, runs).or_else(|cause| self.recover(socket, &mut runs[0], cause))
            } else {
                self.send_apart(socket, &mut runs[0]).map(|()| 1)
            };
            let Ok(count) = outcome else { break };
            runs = &mut runs[count..];
        }
        runs
    }

    #[inline]
    fn call(&mut self, socket: &UdpSocket, runs: &[Transmit]) -> Result<usize, Errno> {
        let count = self.call.send(socket, self.is_ipv6, runs)?;
        let datagrams = runs[..count].iter().map(|run| run.datagrams().len() as u64);
        self.tally.sent += datagrams.sum::<u64>();
        Ok(count)
    }

    /// Settles one refused run. A route without GSO, a bad destination and, on older kernels, a
    /// narrow path give a run the same errors, so only its single datagrams can tell them apart.
    #[cold]
    fn recover(
        &mut self,
        socket: &UdpSocket,
        run: &mut Transmit,
        cause: Errno,
    ) -> Result<usize, Full> {
        match cause {
            Errno::AGAIN => return Err(Full),
            Errno::IO | Errno::INVAL | Errno::MSGSIZE => self.send_apart(socket, run)?,
            _ => self.tally.count_failure(run, cause),
        }
        Ok(1)
    }

    /// Sends a run without GSO, and leaves in it what found the buffer full.
    fn send_apart(&mut self, socket: &UdpSocket, run: &mut Transmit) -> Result<(), Full> {
        let is_run = run.datagrams().len() > 1;
        let mut outcome = self.send_each(socket, run);
        self.tally.gso_fallbacks += u64::from(is_run && outcome.is_ok());
        if outcome == Err(Errno::MSGSIZE) {
            self.tally.note_too_large(run.datagrams().next().unwrap_or_default());
            outcome = self.send_too_large(socket, run);
        }
        match outcome {
            Err(Errno::AGAIN) => return Err(Full),
            Err(cause) => self.tally.count_failure(run, cause),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Handshakes, R2R and peers without path MTU discovery cannot go below the base size, so such
    /// datagrams leave in fragments. A larger one must not, or a probe would seem to fit.
    fn send_too_large(&mut self, socket: &UdpSocket, run: &mut Transmit) -> Result<(), Errno> {
        let large = run.datagrams().take_while(|datagram| datagram.len() > BASE_DATAGRAM_BYTES);
        run.bytes = &run.bytes[large.map(<[u8]>::len).sum()..];
        if run.bytes.is_empty() {
            return Ok(());
        }
        self.allow_fragments(socket, true)?;
        let outcome = self.send_each(socket, run);
        self.allow_fragments(socket, false).expect("the option has just been set");
        outcome
    }

    /// Takes datagrams off the front of `run` until one is refused.
    fn send_each(&mut self, socket: &UdpSocket, run: &mut Transmit) -> Result<(), Errno> {
        for bytes in run.datagrams() {
            self.call(socket, &[Transmit { bytes, ..*run }])?;
            run.bytes = &run.bytes[bytes.len()..];
        }
        Ok(())
    }

    /// `DO`, unlike `PROBE`, heeds what routers report of a path. An IPv6 socket uses the IPv4
    /// option for its IPv4 peers.
    fn allow_fragments(&self, socket: &UdpSocket, are_allowed: bool) -> Result<(), Errno> {
        let (ipv4, ipv6) = match are_allowed {
            true => (Ipv4PathMtuDiscovery::DONT, Ipv6PathMtuDiscovery::DONT),
            false => (Ipv4PathMtuDiscovery::DO, Ipv6PathMtuDiscovery::DO),
        };
        if self.is_ipv6 {
            sockopt::set_ipv6_mtu_discover(socket, ipv6)?;
        }
        sockopt::set_ip_mtu_discover(socket, ipv4)
    }

    /// A third of the buffer is kept back, which even by default is more than the one run by which
    /// the kernel lets a sender overshoot. The kernel doubles the size that it is given.
    fn open_reserve(&self, socket: &UdpSocket, is_open: bool) -> Result<(), Errno> {
        let bytes = if is_open { self.buffer_bytes } else { self.buffer_bytes / 3 * 2 };
        sockopt::set_socket_send_buffer_size_force(socket, bytes / 2)
            .or_else(|_| sockopt::set_socket_send_buffer_size(socket, bytes / 2))
    }
}
