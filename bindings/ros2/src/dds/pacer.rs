//! Sends no faster than each receiver takes. A node's socket holds 208 KiB by default, so an image
//! that is sent in one burst is lost.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{SocketAddrV4, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use bytes::BufMut;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink};

use super::sockets::interfaces;

/// How much may wait in a receiver's socket.
const WINDOW_BYTES: usize = 112 << 10;
/// What the kernel counts for a datagram beyond its length.
const OVERHEAD_BYTES: usize = 1200;
/// A socket on another host cannot be watched, and gets a window this often: about 500 Mbit/s.
const REMOTE_INTERVAL: Duration = Duration::from_micros(1700);
const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// What waits for a receiver is dropped once it has taken nothing for this long.
const PATIENCE: Duration = Duration::from_millis(500);
const BACKLOG_BYTES: usize = 32 << 20;
const MAX_RECEIVERS: usize = 8192;

pub struct Pacer {
    link: Link,
    receivers: Mutex<Receivers>,
    has_backlog: Condvar,
}

struct Link {
    socket: UdpSocket,
    diagnostics: Option<OwnedFd>,
}

#[derive(Default)]
struct Receivers {
    all: HashMap<SocketAddrV4, Receiver>,
    behind: Vec<SocketAddrV4>,
}

struct Receiver {
    is_local: bool,
    /// What can be sent before its socket is looked at again.
    credit: usize,
    last_credit: Instant,
    blocked_since: Option<Instant>,
    backlog: VecDeque<Vec<u8>>,
    backlog_bytes: usize,
}

impl Pacer {
    pub fn start(socket: UdpSocket) -> Arc<Pacer> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        let diagnostics = rustix::net::socket(family, SocketType::DGRAM, protocol).ok();
        let (link, receivers, has_backlog) =
            (Link { socket, diagnostics }, Mutex::default(), Condvar::new());
        let pacer = Arc::new(Pacer { link, receivers, has_backlog });
        let shared = pacer.clone();
        std::thread::spawn(move || shared.send_backlogs());
        pacer
    }

    /// It never waits, and keeps each receiver's datagrams in order.
    pub fn send(&self, to: SocketAddrV4, datagram: Vec<u8>) {
        let Receivers { all, behind } = &mut *self.receivers.lock().unwrap();
        if all.len() == MAX_RECEIVERS {
            all.retain(|_, receiver| !receiver.backlog.is_empty());
        }
        let receiver = all.entry(to).or_insert_with(|| Receiver {
            is_local: interfaces().any(|ip| ip == *to.ip()),
            credit: WINDOW_BYTES,
            last_credit: Instant::now(),
            blocked_since: None,
            backlog: VecDeque::new(),
            backlog_bytes: 0,
        });
        if receiver.backlog_bytes < BACKLOG_BYTES {
            receiver.backlog_bytes += datagram.len();
            receiver.backlog.push_back(datagram);
        }
        if receiver.backlog.len() == 1 && !receiver.flush(to, &self.link) {
            behind.push(to);
            self.has_backlog.notify_one();
        }
    }

    pub fn send_now(&self, to: SocketAddrV4, datagram: &[u8]) {
        _ = self.link.socket.send_to(datagram, to);
    }

    fn send_backlogs(&self) {
        let mut interval = POLL_INTERVAL;
        loop {
            let receivers = self.receivers.lock().unwrap();
            let mut receivers =
                self.has_backlog.wait_while(receivers, |it| it.behind.is_empty()).unwrap();
            let (Receivers { all, behind }, started) = (&mut *receivers, Instant::now());
            interval = (interval * 2).min(REMOTE_INTERVAL);
            behind.retain(|&to| {
                all.get_mut(&to).is_some_and(|receiver| {
                    let is_done = receiver.flush(to, &self.link);
                    if receiver.last_credit >= started {
                        interval = POLL_INTERVAL;
                    }
                    !is_done
                })
            });
            drop(receivers);
            std::thread::sleep(interval);
        }
    }
}

impl Receiver {
    /// Sends at most one new window. Says whether nothing is left.
    fn flush(&mut self, to: SocketAddrV4, link: &Link) -> bool {
        let mut may_renew = true;
        while let Some(datagram) = self.backlog.pop_front() {
            let cost = datagram.len() + OVERHEAD_BYTES;
            let has_credit = self.credit >= cost
                || (std::mem::take(&mut may_renew) && self.renew(to, link, cost));
            let is_blocked = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
            if !has_credit || link.socket.send_to(&datagram, to).is_err_and(is_blocked) {
                self.backlog.push_front(datagram);
                if self.blocked_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                    (self.backlog, self.backlog_bytes) = Default::default();
                }
                break;
            }
            self.credit -= cost;
            self.backlog_bytes -= datagram.len();
            self.blocked_since = None;
        }
        self.backlog.is_empty()
    }

    /// Says whether the credit now covers `cost`.
    fn renew(&mut self, to: SocketAddrV4, link: &Link, cost: usize) -> bool {
        self.credit = match self.is_local.then(|| link.queued_bytes(to)).flatten() {
            Some(queued) => WINDOW_BYTES.saturating_sub(queued),
            None if self.last_credit.elapsed() >= REMOTE_INTERVAL => WINDOW_BYTES,
            None => 0,
        };
        if self.credit >= cost {
            self.last_credit = Instant::now();
        }
        self.credit >= cost
    }
}

impl Link {
    /// What waits in the UDP socket at this address, by sock_diag(7).
    fn queued_bytes(&self, address: SocketAddrV4) -> Option<usize> {
        const SOCK_DIAG_BY_FAMILY: u16 = 20;
        const RECEIVE_QUEUE_OFFSET: usize = 72;
        let mut request = Vec::with_capacity(72);
        // nlmsghdr: the length, the type, NLM_F_REQUEST, and no sequence number or port.
        request.put_u32_ne(72);
        request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
        request.put_u16_ne(1);
        request.put_u64(0);
        // inet_diag_req_v2: AF_INET, UDP, any state, two ports, two addresses and no cookie.
        request.put_slice(&[2, 17, 0, 0, 0xff, 0xff, 0xff, 0xff, 0, 0]);
        request.put_u16(address.port());
        for _ in 0..2 {
            request.put_slice(&address.ip().octets());
            request.put_bytes(0, 12);
        }
        request.put_u32(0);
        request.put_u64(u64::MAX);

        let (socket, mut reply) = (self.diagnostics.as_ref()?, [0; 512]);
        rustix::net::send(socket, &request, SendFlags::empty()).ok()?;
        rustix::net::recv(socket, &mut reply, RecvFlags::DONTWAIT).ok()?;
        let queued = u32::from_ne_bytes(*reply[RECEIVE_QUEUE_OFFSET..].first_chunk()?);
        (reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes()).then_some(queued as usize)
    }
}
