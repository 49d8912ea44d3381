//! A timer wheel with ticks of a millisecond. Timers are never cancelled; owners ignore stale ones.

use slab::Slab;

use crate::time::Time;

pub const TICK_NANOS: i64 = 1_000_000;
/// One turn outlasts the liveness timer, which is the one that every connection has.
const SLOTS: usize = 2048;
const END: u32 = u32::MAX;

pub struct Wheel<Key> {
    timers: Slab<Timer<Key>>,
    heads: Box<[u32; SLOTS]>,
    occupied: [u64; SLOTS / 64],
    /// The first tick that has not been run.
    next_tick: i64,
}

struct Timer<Key> {
    deadline: Time,
    key: Key,
    next: u32,
}

fn slot_of(tick: i64) -> usize {
    tick.rem_euclid(SLOTS as i64) as usize
}

impl<Key> Wheel<Key> {
    pub fn new(now: Time) -> Wheel<Key> {
        Wheel {
            timers: Slab::new(),
            heads: Box::new([END; SLOTS]),
            occupied: [0; SLOTS / 64],
            next_tick: now.nanos().div_euclid(TICK_NANOS),
        }
    }

    pub fn insert(&mut self, deadline: Time, key: Key) {
        let tick = deadline.nanos().saturating_add(TICK_NANOS - 1).div_euclid(TICK_NANOS);
        let slot = slot_of(tick.max(self.next_tick));
        let next = self.heads[slot];
        self.heads[slot] = self.timers.insert(Timer { deadline, key, next }) as u32;
        self.occupied[slot / 64] |= 1 << (slot % 64);
    }

    /// Moves the timers that are due into `fired`. None fires early, and none over a tick late.
    #[inline]
    pub fn advance(&mut self, now: Time, fired: &mut Vec<(Time, Key)>) {
        let end = now.nanos().div_euclid(TICK_NANOS) + 1;
        let start = std::mem::replace(&mut self.next_tick, end);
        for slot in (start.max(end - SLOTS as i64)..end).map(slot_of) {
            let mut index = std::mem::replace(&mut self.heads[slot], END);
            self.occupied[slot / 64] &= !(1 << (slot % 64));
            while index != END {
                let timer = self.timers.remove(index as usize);
                index = timer.next;
                if timer.deadline <= now {
                    fired.push((timer.deadline, timer.key));
                } else {
                    self.insert(timer.deadline, timer.key);
                }
            }
        }
    }

    /// The next tick whose slot has a timer, though perhaps one for a later turn.
    pub fn deadline(&self) -> Time {
        let mut tick = self.next_tick;
        while !self.timers.is_empty() {
            let slot = slot_of(tick);
            let ahead = self.occupied[slot / 64] >> (slot % 64);
            if ahead != 0 {
                return Time::from_nanos((tick + i64::from(ahead.trailing_zeros())) * TICK_NANOS);
            }
            tick += 64 - slot as i64 % 64;
        }
        Time::NEVER
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f22_timers_fire_on_time_over_many_turns_and_past_two_to_the_32_ticks() {
        let mut random = fastrand::Rng::with_seed(1);
        let start = Time::from_nanos(((1 << 32) - 3000) * TICK_NANOS + 17);
        let mut wheel = Wheel::new(start);
        (0..500).for_each(|key| wheel.insert(start.plus_nanos(random.i64(0..9_000_000_000)), key));
        let (mut fired, mut count) = (Vec::new(), 0);
        while wheel.deadline() < Time::NEVER {
            let now = wheel.deadline();
            wheel.advance(now, &mut fired);
            for (deadline, _) in fired.drain(..) {
                assert!(deadline <= now && now < deadline.plus_nanos(TICK_NANOS));
                count += 1;
            }
        }
        assert_eq!(count, 500);
    }
}
