//! What the client is looking for, and the pace of the rounds of hellos with which it looks.

use std::time::Duration;

use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// There is no connection, or its flows are paused. Any hub will do.
    AnyHub,
    /// The connection's path has fallen silent. Any other path to the same hub will do.
    OtherPath,
    /// The connection's path answers. It would move only to one that is preferred.
    BetterPath,
    /// The client has closed.
    Nothing,
}

struct Pace {
    /// The head start that each address has over the next.
    stagger: Duration,
    first_pause: Duration,
    growth: f64,
    longest_pause: Duration,
}

impl Search {
    fn pace(self) -> Pace {
        let (stagger, first_pause, growth, longest_pause) = match self {
            // A hub that returns has its flows back within three seconds.
            Search::AnyHub | Search::Nothing => (100, 500, 1.3, 2000),
            // Commands are being lost, and a poor choice can be put right later.
            Search::OtherPath => (20, 200, 1.3, 2000),
            // This may go on for days.
            Search::BetterPath => (20, 1000, 1.1, 10_000),
        };
        let [stagger, first_pause, longest_pause] =
            [stagger, first_pause, longest_pause].map(Duration::from_millis);
        Pace { stagger, first_pause, growth, longest_pause }
    }
}

pub struct Rounds {
    search: Search,
    /// Never, while no address is worth a hello.
    next: Time,
    last: Time,
    pause: Duration,
    random: fastrand::Rng,
}

impl Rounds {
    /// A new client's first round is due at once.
    pub fn new(now: Time, random: fastrand::Rng) -> Rounds {
        let search = Search::AnyHub;
        Rounds { search, next: now, last: now, pause: search.pace().first_pause, random }
    }

    #[inline]
    pub fn search(&self) -> Search {
        self.search
    }

    pub fn deadline(&self) -> Time {
        self.next
    }

    pub fn begin(&mut self, now: Time, search: Search) {
        (self.search, self.pause) = (search, search.pace().first_pause);
        self.next = match search {
            // A whole fleet loses its hub at one moment, so even the first try is spread out.
            Search::AnyHub => now + (self.pause / 2).mul_f64(self.random.f64()),
            Search::OtherPath => now,
            Search::BetterPath => now + self.pause,
            Search::Nothing => Time::NEVER,
        };
        self.last = self.next;
    }

    pub fn start_round(&mut self, now: Time) {
        (self.last, self.next) = (now, Time::NEVER);
    }

    /// When the address at this place in the round has its turn, given the turn of the one before.
    pub fn turn(&self, place: usize, previous: Option<Time>) -> Time {
        let stagger = self.search.pace().stagger;
        let after_previous = previous.map_or(Time::LONG_AGO, |turn| turn + stagger);
        after_previous.max(self.last + stagger * place as u32)
    }

    /// Sets the next round, unless it is set.
    pub fn follow(&mut self, last_turn: Time) {
        if self.next == Time::NEVER {
            let Pace { growth, longest_pause, .. } = self.search.pace();
            self.next = last_turn + self.pause.mul_f64(0.6 + 0.4 * self.random.f64());
            self.pause = self.pause.mul_f64(growth).min(longest_pause);
        }
    }

    /// Goes back to the first pace.
    pub fn hurry(&mut self, now: Time) {
        self.pause = self.search.pace().first_pause;
        self.next = self.next.min(now + self.pause);
    }
}
