//! The bridge's participant in a DDS domain: [`rtps`](crate::rtps) with sockets and a clock.

pub mod cdr;
mod endpoints;
mod graph;
mod network;
mod pacer;
mod rpc;
mod sockets;

use std::net::{SocketAddr, SocketAddrV4};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::net::UdpSocket;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

pub use self::endpoints::{Reader, Writer};
pub use self::graph::{Graph, User};
pub use self::network::Network;
pub use self::rpc::{Caller, Replier, Repliers, Requester};
use self::sockets::Sockets;
use crate::bridge::Side;
use crate::routes::sleep_until;
pub use crate::rtps::{Guid, Profile, Sample};
use crate::rtps::{Participant, Prefix, Site};

const ANNOUNCE_INTERVAL: Duration = Duration::from_secs(2);
/// Endpoints come many at a time, so the graph waits for the rest.
const GRAPH_DELAY: Duration = Duration::from_millis(5);

pub struct Domain {
    state: Mutex<State>,
    sockets: Sockets,
    graph: watch::Sender<Arc<Graph>>,
    graph_changed: Notify,
    deadline_changed: Notify,
}

struct State {
    participant: Participant,
    /// When the timer's task wakes.
    deadline: Option<Instant>,
}

impl Domain {
    pub fn join(network: &Network, side: Side) -> anyhow::Result<Arc<Domain>> {
        let (sockets, receivers) =
            Sockets::open(network.clone()).with_context(|| format!("cannot join {network}"))?;
        // Bridges exchange no data with each other, which is what prevents loops.
        let site = Site { is_partner: |it| side_of(it).is_none(), reach: sockets::reach };
        let participant = Participant::new(new_prefix(side), network.domain.into(), site);
        let domain = Arc::new(Domain {
            state: Mutex::new(State { participant, deadline: None }),
            sockets,
            graph: watch::Sender::default(),
            graph_changed: Notify::new(),
            deadline_changed: Notify::new(),
        });
        for socket in receivers {
            tokio::spawn(domain.clone().receive(UdpSocket::from_std(socket)?));
        }
        tokio::spawn(domain.clone().announce());
        tokio::spawn(domain.clone().find_static_peers());
        tokio::spawn(domain.clone().run_timers());
        tokio::spawn(domain.clone().follow_graph());
        Ok(domain)
    }

    /// Tells the nodes, so that they need not wait for its lease to run out.
    pub fn leave(&self) {
        self.with(|participant, _| {
            let farewell = participant.announcement(None);
            participant
                .peer_addresses()
                .for_each(|peer| self.sockets.pacer.send(peer, farewell.clone()));
        })
    }

    pub fn graph(&self) -> Arc<Graph> {
        self.graph.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Graph>> {
        self.graph.subscribe()
    }

    /// Waits until the graph is as wanted.
    pub async fn until(&self, mut is_so: impl FnMut(&Graph) -> bool) {
        _ = self.watch().wait_for(|graph| is_so(graph)).await;
    }

    /// Does something to the participant, and then all that it asks for.
    fn with<T>(&self, act: impl FnOnce(&mut Participant, Instant) -> T) -> T {
        let State { participant, deadline } = &mut *self.state.lock().unwrap();
        let now = Instant::now();
        let outcome = act(participant, now);
        while let Some(peer) = participant.poll_newcomer() {
            self.sockets.announce_to(peer, |address| participant.announcement(Some(address)));
        }
        let next = participant.handle_timeout(now);
        participant
            .poll_datagrams()
            .for_each(|(to, datagram)| self.sockets.pacer.send(to, datagram));
        if next.is_some_and(|next| deadline.is_none_or(|deadline| next < deadline)) {
            *deadline = next;
            self.deadline_changed.notify_one();
        }
        if participant.poll_change() {
            self.graph_changed.notify_one();
        }
        outcome
    }

    async fn receive(self: Arc<Self>, socket: UdpSocket) {
        let mut buffer = vec![0; 1 << 16];
        loop {
            if let Ok((length, SocketAddr::V4(from))) = socket.recv_from(&mut buffer).await
                && self.sockets.is_in_range(*from.ip())
            {
                self.with(|it, now| it.handle_datagram(now, *from.ip(), &buffer[..length]));
            }
        }
    }

    async fn run_timers(self: Arc<Self>) {
        loop {
            let deadline = self.state.lock().unwrap().deadline;
            tokio::select! {
                () = sleep_until(deadline.map(Into::into)) => {
                    self.state.lock().unwrap().deadline = None;
                    self.with(|_, _| {});
                }
                () = self.deadline_changed.notified() => {}
            }
        }
    }

    async fn announce(self: Arc<Self>) {
        loop {
            let peers: Vec<SocketAddrV4> = self.with(|participant, _| {
                participant.age_peers(ANNOUNCE_INTERVAL);
                participant.peer_addresses().collect()
            });
            let announcement =
                |address| self.state.lock().unwrap().participant.announcement(Some(address));
            self.sockets.announce(peers, announcement);
            sleep(ANNOUNCE_INTERVAL).await;
        }
    }

    /// A name may resolve only once the network is up.
    async fn find_static_peers(self: Arc<Self>) {
        while self.sockets.resolve_static_peers().await {
            sleep(5 * ANNOUNCE_INTERVAL).await;
        }
    }

    /// Makes the graph anew after each change, for at most a tenth of the time.
    async fn follow_graph(self: Arc<Self>) {
        loop {
            self.graph_changed.notified().await;
            sleep(GRAPH_DELAY).await;
            let started = Instant::now();
            let endpoints: Vec<_> =
                self.state.lock().unwrap().participant.endpoints().cloned().collect();
            self.graph.send_replace(Arc::new(Graph::new(endpoints)));
            sleep((9 * started.elapsed()).min(ANNOUNCE_INTERVAL / 4)).await;
        }
    }
}

/// No vendor's number, a mark for other bridges to know it by, and a random part.
fn new_prefix(side: Side) -> Prefix {
    let mut prefix = *b"\0\0fhb?......";
    prefix[5] = side as u8;
    fastrand::fill(&mut prefix[6..]);
    prefix
}

/// `None` if the participant is no bridge.
fn side_of(prefix: Prefix) -> Option<Side> {
    let side = *prefix.strip_prefix(b"\0\0fhb")?.first()?;
    Some(if side == Side::Robot as u8 { Side::Robot } else { Side::Console })
}
