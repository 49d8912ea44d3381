//! The paths to a hub in order of preference: which of them get a hello, and when the connection
//! moves.
//!
//! A hello is the only probe. It names the connection, so the answer says whether the path leads to
//! the connection's hub or to another, and it leaves the connection alone.

mod candidate;
mod names;
mod search;
mod sockets;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub use candidate::Obstacle;
pub use search::Search;
pub use sockets::{ANSWER_TIME, Target};

use crate::client::error::Error;
use crate::net::{Path, Route, SocketId};
use crate::time::Time;
use crate::websocket::Url;
use candidate::Candidate;
use names::Name;
use search::Rounds;
use sockets::Sockets;

/// The head start that UDP has over a tunnel.
const TUNNEL_DELAY: Duration = Duration::from_millis(500);
/// How long a preferred path must answer every hello before the connection returns to it.
const STEADY_TIME: Duration = Duration::from_secs(3);
/// That time doubles, up to the longest, whenever a path fails this soon after a return.
const RELAPSE_TIME: Duration = Duration::from_secs(10);
const LONGEST_STEADY_TIME: Duration = Duration::from_secs(48);
const MAX_ADDRESSES_OF_NAME: usize = 16;

/// A place in the list of hubs, with tunnels last. The addresses of one name share theirs.
type Rank = usize;

pub struct Paths {
    deadline: Time,
    rounds: Rounds,
    current: Option<Current>,
    /// By rank.
    candidates: Vec<Candidate>,
    names: Vec<Name>,
    sockets: Sockets,
    tunnels_from: Time,
    steady_time: Duration,
    last_return: Time,
}

/// The connection's path.
struct Current {
    socket: SocketId,
    rank: Rank,
    target: Target,
    has_failed: bool,
}

/// Where the connection is to go.
pub struct Move {
    pub route: Route,
    /// False if only the client's port changes.
    pub is_new_link: bool,
}

impl Paths {
    pub fn new(now: Time, hubs: Vec<String>, random: fastrand::Rng) -> Paths {
        let mut paths = Paths {
            deadline: now,
            rounds: Rounds::new(now, random),
            current: None,
            candidates: Vec::new(),
            names: Vec::new(),
            sockets: Sockets::default(),
            tunnels_from: now + TUNNEL_DELAY,
            steady_time: STEADY_TIME,
            last_return: Time::LONG_AGO,
        };
        paths.set_hubs(hubs);
        paths
    }

    /// Takes effect with the next round.
    pub fn set_hubs(&mut self, mut hubs: Vec<String>) {
        hubs.sort_by_key(|hub| Url::is_meant(hub));
        (self.candidates, self.names) = (Vec::with_capacity(hubs.len()), Vec::new());
        for (rank, hub) in hubs.iter().enumerate().filter(|(at, hub)| !hubs[..*at].contains(hub)) {
            match Target::parse(hub) {
                Some(target) => self.candidates.push(Candidate::new(rank, target)),
                None => self.names.push(Name::new(rank, hub[..].into())),
            }
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.deadline
    }

    #[inline]
    pub fn search(&self) -> Search {
        self.rounds.search()
    }

    /// Whether the connection's socket is known to be dead.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.current.as_ref().is_some_and(|current| current.has_failed)
    }

    /// Whether another entry of the list may lead to the connection's hub by UDP.
    pub fn has_spare(&self) -> bool {
        let is_spare = |it: &Candidate| !it.is_elsewhere && !it.target.is_tunnel();
        let spares = self.candidates.iter().filter(|it| is_spare(it)).map(|it| it.rank);
        let running = self.names.iter().filter(|it| it.outcome.is_none()).map(|it| it.rank);
        let current = self.current.as_ref().map(|current| current.rank);
        spares.chain(running).any(|rank| Some(rank) != current)
    }

    #[inline]
    pub fn prefetch(&self, prefetch: impl Fn(*const u8) + Copy) {
        crate::cache::prefetch_value(Some(&self.deadline), prefetch);
        crate::cache::prefetch_value(Some(&self.rounds), prefetch);
        crate::cache::prefetch_value(self.current.as_ref().map(|it| &it.has_failed), prefetch);
    }

    pub fn begin(&mut self, now: Time, search: Search) {
        if self.search() == Search::BetterPath {
            // On a tunnel, UDP has had its chance already.
            let is_on_tunnel = self.current.as_ref().is_some_and(|it| it.target.is_tunnel());
            self.tunnels_from = if is_on_tunnel { now } else { now + TUNNEL_DELAY };
        }
        for candidate in &mut self.candidates {
            candidate.due = Time::NEVER;
            candidate.forget_answers();
        }
        if let (Search::BetterPath, Some(current)) = (search, &self.current) {
            self.sockets.keep_only(now, current.socket);
        }
        self.rounds.begin(now, search);
        self.update_deadline();
    }

    /// Runs the timers. Call it until it gives no path on which to send a hello.
    pub fn poll_hello(&mut self, now: Time) -> Option<Path> {
        self.sockets.expire(now);
        let settled_on = self.settled_on();
        if self.search() != Search::Nothing {
            self.names.iter_mut().for_each(|name| name.handle_timeout(now, settled_on));
        }
        if now >= self.rounds.deadline() {
            self.rounds.start_round(now);
            self.give_turns(now, |candidate| candidate.due == Time::NEVER);
        }
        let path = self.candidates.iter_mut().find(|it| now >= it.due).map(|candidate| {
            candidate.handle_hello_sent(now);
            self.sockets.for_hello(now, &candidate.target).path(None)
        });
        self.update_deadline();
        path
    }

    #[inline]
    pub fn poll_lookup(&mut self) -> Option<Arc<str>> {
        self.names.iter_mut().find_map(Name::poll_lookup)
    }

    #[inline]
    pub fn take_socket_changes(&mut self) -> Option<Vec<(SocketId, Target)>> {
        self.sockets.take_changes()
    }

    /// A lookup that fails leaves the name its addresses.
    pub fn handle_lookup(&mut self, now: Time, name: &str, found: Result<Vec<SocketAddr>, String>) {
        let Some(name) = self.names.iter_mut().find(|it| *it.text == *name) else { return };
        name.handle_outcome(now, found.as_ref().map(drop).map_err(String::clone));
        if let Ok(addresses) = found {
            let rank = name.rank;
            let listed = addresses.into_iter().take(MAX_ADDRESSES_OF_NAME).map(Target::Udp);
            let listed: Vec<Target> = listed.collect();
            self.candidates.retain(|it| it.rank != rank || listed.contains(&it.target));
            let mut new = Vec::new();
            for target in listed {
                if !self.candidates.iter().any(|it| it.rank == rank && it.target == target) {
                    self.candidates.push(Candidate::new(rank, target.clone()));
                    new.push(target);
                }
            }
            self.candidates.sort_by_key(|candidate| candidate.rank);
            self.give_turns(now, |it| it.rank == rank && new.contains(&it.target));
        }
        self.update_deadline();
    }

    /// The route that a socket offers, while it is open.
    pub fn route(&self, socket: SocketId, from: SocketAddr) -> Option<Route> {
        self.sockets.get(socket).map(|socket| socket.route(from))
    }

    /// A new connection has come about on this socket.
    pub fn handle_connected(&mut self, now: Time, socket: SocketId) {
        self.candidates.iter_mut().for_each(|candidate| candidate.is_elsewhere = false);
        self.adopt(now, socket);
    }

    pub fn handle_disconnected(&mut self, now: Time) {
        if let Some(current) = self.current.take() {
            self.sockets.release(now, current.socket);
            self.update_deadline();
        }
    }

    /// The connection's hub has answered on this socket. `is_silent` is said of the present path.
    pub fn handle_same_hub(
        &mut self,
        now: Time,
        socket: SocketId,
        from: SocketAddr,
        is_silent: bool,
    ) -> Option<Move> {
        self.sockets.handle_answer(now, socket);
        let (route, target) = self.sockets.get(socket).map(|it| (it.route(from), &it.target))?;
        let candidate = self.candidates.iter_mut().find(|it| it.target == *target)?;
        let (steady_for, current) = (candidate.handle_answer(now), self.current.as_ref()?);
        let is_new_link = current.target != *target;
        if is_silent || current.has_failed {
            self.steady_time = match now < self.last_return + RELAPSE_TIME {
                true => (self.steady_time * 2).min(LONGEST_STEADY_TIME),
                false => STEADY_TIME,
            };
            self.last_return = Time::LONG_AGO;
        } else if candidate.rank >= current.rank || self.rounds.search() != Search::BetterPath {
            return None;
        } else if steady_for < self.steady_time {
            self.rounds.hurry(now);
            self.update_deadline();
            return None;
        } else {
            self.last_return = now;
        }
        self.adopt(now, socket);
        Some(Move { route, is_new_link })
    }

    /// A hub that does not have the connection has answered on this socket.
    pub fn handle_other_hub(&mut self, socket: SocketId) {
        self.candidates_of(socket).for_each(|candidate| candidate.is_elsewhere = true);
    }

    /// Gives the address, if its obstacle is a lasting one that it has not given before.
    pub fn handle_obstacle(
        &mut self,
        now: Time,
        socket: SocketId,
        obstacle: &Obstacle,
    ) -> Option<Target> {
        if *obstacle != Obstacle::WrongHub {
            self.sockets.handle_answer(now, socket);
        }
        let tell = |it: &mut Candidate| {
            it.handle_obstacle(now, obstacle.clone()).then(|| it.target.clone())
        };
        self.candidates_of(socket).filter_map(tell).last()
    }

    /// A tunnel has opened. It dropped the hello that it was opened for.
    pub fn handle_socket_ready(&mut self, now: Time, socket: SocketId) {
        let target = self.sockets.get(socket).map(|socket| &socket.target);
        let is_wanted = |it: &Candidate| Some(&it.target) == target && self.is_worth_a_hello(it);
        if let Some(index) = self.candidates.iter().position(is_wanted) {
            (self.candidates[index].due, self.deadline) = (now, now);
        }
    }

    /// This machine has refused to send on a socket, which may yet work.
    pub fn handle_send_failure(&mut self, socket: SocketId, cause: &str) {
        self.candidates_of(socket).for_each(|candidate| candidate.failure = Some(cause.into()));
    }

    pub fn handle_socket_failure(&mut self, now: Time, socket: SocketId, cause: &str) {
        self.handle_send_failure(socket, cause);
        self.sockets.close(|it| it.id == socket);
        if let Some(current) = self.current.as_mut().filter(|current| current.socket == socket) {
            current.has_failed = true;
            // Its address is now worth a hello too.
            self.rounds.hurry(now);
            self.deadline = now;
        }
    }

    /// The best account of why there is no connection, and whether every hub refuses for good.
    pub fn obstacle(&self) -> (Error, bool) {
        candidate::explain(&self.candidates, &self.names)
    }

    fn adopt(&mut self, now: Time, socket: SocketId) {
        let target = self.sockets.get(socket).expect("it has just answered").target.clone();
        let rank = self.candidates_of(socket).next().map_or(Rank::MAX, |candidate| candidate.rank);
        self.current = Some(Current { socket, rank, target, has_failed: false });
        self.sockets.keep_only(now, socket);
        self.update_deadline();
    }

    /// Two entries of the list may name one address.
    fn candidates_of(&mut self, socket: SocketId) -> impl Iterator<Item = &mut Candidate> {
        let target = self.sockets.get(socket).map(|socket| &socket.target);
        self.candidates.iter_mut().filter(move |candidate| Some(&candidate.target) == target)
    }

    fn settled_on(&self) -> Option<Rank> {
        self.current.as_ref().filter(|_| self.search() == Search::BetterPath).map(|it| it.rank)
    }

    fn is_worth_a_hello(&self, candidate: &Candidate) -> bool {
        match (self.search(), &self.current) {
            (Search::AnyHub, _) => true,
            (Search::Nothing, _) | (_, None) => false,
            _ if candidate.is_elsewhere => false,
            // Silence at the only address is likelier a busy hub, which hellos would burden further.
            (Search::OtherPath, Some(it)) => it.has_failed || candidate.target != it.target,
            (Search::BetterPath, Some(it)) => {
                candidate.rank < it.rank && candidate.target != it.target
            }
        }
    }

    /// Gives the chosen candidates their turns in this round.
    fn give_turns(&mut self, now: Time, is_chosen: impl Fn(&Candidate) -> bool) {
        let has_udp =
            !self.names.is_empty() || self.candidates.iter().any(|it| !it.target.is_tunnel());
        let (mut previous, mut tunnels) = (None, 0);
        for index in 0..self.candidates.len() {
            let candidate = &self.candidates[index];
            if is_chosen(candidate) && self.is_worth_a_hello(candidate) {
                // The rank keeps a place for a name whose lookup is still running.
                let turn = *previous.insert(self.rounds.turn(candidate.rank, previous).max(now));
                let waits = candidate.target.is_tunnel() && has_udp;
                // However many UDP addresses come before it, they have only that head start.
                let latest = (self.rounds.turn(tunnels, None) + TUNNEL_DELAY).max(now);
                tunnels += usize::from(waits);
                self.candidates[index].due =
                    if waits { turn.min(latest).max(self.tunnels_from) } else { turn };
            }
        }
        let turns = self.candidates.iter().map(|it| it.due).filter(|&due| due != Time::NEVER);
        if let Some(last_turn) = previous.or(turns.max()) {
            self.rounds.follow(last_turn);
        }
    }

    fn update_deadline(&mut self) {
        let names = self.names.iter().filter(|_| self.search() != Search::Nothing);
        let lookups = names.map(|name| name.deadline(self.settled_on()));
        let turns = self.candidates.iter().map(|candidate| candidate.due);
        let first = self.rounds.deadline().min(self.sockets.deadline());
        self.deadline = lookups.chain(turns).fold(first, Time::min);
    }
}
