//! The open sockets of a client: one for the connection, and one for each path that is being tried.
//! So a path that is stuck fills no send buffer but its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::core::{Core, Target};
use super::socket::{ReceiveBuffer, SendFailures, Socket};
use super::tunnel::{self, Change, Resolver, Tunnel};
use crate::net::SocketId;
use crate::time::Time;

#[derive(Default)]
pub struct Sockets {
    open: Vec<OpenSocket>,
    resolver: Arc<Resolver>,
    /// Whether the driver's thread has yet to learn of a change.
    has_changed: bool,
    failed_datagrams: u64,
    last_failure: Option<rustix::io::Errno>,
}

/// The driver's thread has copies, to wait on without the lock.
#[derive(Clone)]
pub struct OpenSocket {
    id: SocketId,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Udp(Arc<Socket>),
    Tunnel(Arc<Tunnel>),
}

impl Sockets {
    /// Looks up the hosts of any tunnels now, since the resolver may be gone when one is needed.
    pub fn new(hubs: &[String]) -> Sockets {
        let sockets = Sockets::default();
        let hops = hubs.iter().flat_map(|hub| hub.parse()).flat_map(|url| tunnel::first_hop(&url));
        hops.for_each(|(authority, _)| sockets.resolver.refresh(&authority));
        sockets
    }

    /// Opens and closes sockets as the core wishes, and sends its outbox. Says when the driver's
    /// thread must run at the latest.
    #[inline]
    pub fn send(&mut self, now: Time, core: &mut Core) -> Time {
        if let Some(wanted) = core.take_socket_changes() {
            self.change(now, wanted, core);
        }
        let mut again = if self.has_changed { now } else { Time::NEVER };
        for OpenSocket { id, kind } in &self.open {
            let socket = match kind {
                Kind::Udp(socket) => socket,
                Kind::Tunnel(tunnel) => {
                    let runs = core.outbox().transmits().filter(|run| run.path.socket == *id);
                    self.failed_datagrams += tunnel.send(runs);
                    continue;
                }
            };
            let sent = socket.send_chosen(core.outbox(), |path| path.socket == *id);
            again = again.min(sent.again);
            if let Some((datagrams, cause)) = sent.failure {
                self.failed_datagrams += datagrams;
                self.last_failure = Some(cause);
                let cause = format!("this machine cannot send: {}", io::Error::from(cause));
                core.handle_send_failure(*id, &cause);
            }
        }
        core.outbox().clear();
        again
    }

    /// All that are open, if that has changed since the last call.
    pub fn take_changes(&mut self) -> Option<Vec<OpenSocket>> {
        std::mem::take(&mut self.has_changed).then(|| self.open.clone())
    }

    pub fn send_failures(&self) -> SendFailures {
        let last_cause = self.last_failure.map(Into::into);
        SendFailures { datagrams: self.failed_datagrams, last_cause }
    }

    #[cold]
    fn change(&mut self, now: Time, wanted: Vec<(SocketId, Target)>, core: &mut Core) {
        self.has_changed = true;
        self.open.retain(|open| wanted.iter().any(|(id, _)| *id == open.id));
        for (id, target) in wanted {
            if self.open.iter().all(|open| open.id != id) {
                match open(&target, &self.resolver, core) {
                    Ok(kind) => self.open.push(OpenSocket { id, kind }),
                    Err(error) => {
                        let cause = format!("this machine cannot open a socket: {error}");
                        core.handle_socket_failure(now, id, &cause);
                    }
                }
            }
        }
    }
}

fn open(target: &Target, resolver: &Arc<Resolver>, core: &mut Core) -> io::Result<Kind> {
    match target {
        Target::Udp(address) => {
            let socket = Socket::new(address.is_ipv6())?;
            core.set_socket_bytes(socket.receive_buffer_bytes()?);
            Ok(Kind::Udp(Arc::new(socket)))
        }
        Target::Tunnel(url) => {
            Tunnel::open(url.parse().map_err(io::Error::other)?, resolver.clone()).map(Kind::Tunnel)
        }
    }
}

impl OpenSocket {
    /// Hands the core what has arrived. True if more may be waiting.
    pub fn receive(&self, buffer: &mut ReceiveBuffer, core: &mut Core) -> bool {
        let handle = |now, from, datagram: &mut [u8]| core.handle_datagram(now, from, datagram);
        let change = match &self.kind {
            Kind::Udp(socket) => return socket.receive(buffer, handle),
            Kind::Tunnel(tunnel) => tunnel.receive(&mut buffer.0, handle),
        };
        match change {
            Some(Change::Opened) => core.handle_socket_ready(Time::now(), self.id),
            Some(Change::Failed(cause)) => core.handle_socket_failure(Time::now(), self.id, &cause),
            None => {}
        }
        false
    }
}

impl AsFd for OpenSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.kind {
            Kind::Udp(socket) => socket.as_fd(),
            Kind::Tunnel(tunnel) => tunnel.as_fd(),
        }
    }
}
