//! The sockets that the client's driver should have open.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use crate::net::{Carrier, Path, Route, SocketId};
use crate::time::Time;
use crate::websocket::Url;

/// An answer to a hello is taken for this long, since a busy hub or a bad link answers late.
pub const ANSWER_TIME: Duration = Duration::from_secs(8);
/// How long a socket that is no longer needed takes what was already on its way.
const LINGER: Duration = Duration::from_secs(2);

/// Where a socket leads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Udp(SocketAddr),
    /// A WebSocket, by its URL.
    Tunnel(Arc<str>),
}

impl Target {
    /// `None` for an entry of a list of hubs that has to be looked up.
    pub fn parse(hub: &str) -> Option<Target> {
        let tunnel = || Url::is_meant(hub).then(|| Target::Tunnel(hub.into()));
        hub.parse().ok().map(Target::Udp).or_else(tunnel)
    }

    pub fn is_tunnel(&self) -> bool {
        matches!(self, Target::Tunnel(_))
    }

    /// How long a socket may hear nothing before the next hello leaves by a new one. A router can
    /// keep a bad entry for a port for as long as it is used. A tunnel takes time to set up.
    fn patience(&self) -> Duration {
        Duration::from_millis(if self.is_tunnel() { 10_000 } else { 1500 })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Target::Udp(address) => address.fmt(formatter),
            Target::Tunnel(url) => url.fmt(formatter),
        }
    }
}

pub struct Socket {
    pub id: SocketId,
    pub target: Target,
    /// When it was opened, or a hello on it was last answered.
    heard: Time,
    /// Never, while the connection is on it.
    closes: Time,
}

impl Socket {
    /// A tunnel's remote address is known only once something has come through it.
    pub fn path(&self, from: Option<SocketAddr>) -> Path {
        let (remote, carrier) = match self.target {
            Target::Udp(address) => (address, Carrier::Udp),
            Target::Tunnel(_) => {
                (from.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()), Carrier::WebSocket)
            }
        };
        Path { remote, local: None, carrier, socket: self.id }
    }

    pub fn route(&self, from: SocketAddr) -> Route {
        Route::Udp(self.path(Some(from)))
    }
}

#[derive(Default)]
pub struct Sockets {
    open: Vec<Socket>,
    next_id: SocketId,
    has_changed: bool,
}

impl Sockets {
    pub fn get(&self, id: SocketId) -> Option<&Socket> {
        self.open.iter().find(|socket| socket.id == id)
    }

    /// The socket for the next hello. It is never the connection's, whose heartbeats test that.
    pub fn for_hello(&mut self, now: Time, target: &Target) -> &Socket {
        let is_fit = |it: &Socket| {
            it.target == *target && it.closes != Time::NEVER && now < it.heard + target.patience()
        };
        let index = self.open.iter().rposition(is_fit).unwrap_or_else(|| {
            while self.get(self.next_id).is_some() {
                self.next_id = self.next_id.wrapping_add(1);
            }
            let (id, target) = (self.next_id, target.clone());
            self.open.push(Socket { id, target, heard: now, closes: now });
            (self.next_id, self.has_changed) = (id.wrapping_add(1), true);
            self.open.len() - 1
        });
        self.open[index].closes = now + ANSWER_TIME;
        &self.open[index]
    }

    pub fn handle_answer(&mut self, now: Time, id: SocketId) {
        self.open.iter_mut().filter(|it| it.id == id).for_each(|socket| socket.heard = now);
    }

    /// Keeps the connection's socket, and closes all others soon.
    pub fn keep_only(&mut self, now: Time, kept: SocketId) {
        for socket in &mut self.open {
            socket.closes =
                if socket.id == kept { Time::NEVER } else { socket.closes.min(now + LINGER) };
        }
    }

    /// The connection has ended. Its socket may be stuck, so no hello will use it.
    pub fn release(&mut self, now: Time, id: SocketId) {
        for socket in self.open.iter_mut().filter(|socket| socket.id == id) {
            (socket.heard, socket.closes) = (Time::LONG_AGO, now + LINGER);
        }
    }

    pub fn close(&mut self, is_closed: impl Fn(&Socket) -> bool) {
        self.has_changed |= self.open.extract_if(.., |socket| is_closed(socket)).count() > 0;
    }

    pub fn expire(&mut self, now: Time) {
        self.close(|socket| now >= socket.closes);
    }

    pub fn deadline(&self) -> Time {
        self.open.iter().map(|socket| socket.closes).fold(Time::NEVER, Time::min)
    }

    #[inline]
    pub fn take_changes(&mut self) -> Option<Vec<(SocketId, Target)>> {
        let all = |open: &[Socket]| open.iter().map(|it| (it.id, it.target.clone())).collect();
        std::mem::take(&mut self.has_changed).then(|| all(&self.open))
    }
}
