//! One direction of a link: a bounded FIFO, a rate, loss, and then delay.
//! It reads no clock. Times count from the link's start.

use std::collections::VecDeque;
use std::time::Duration;

use super::Spec;

pub struct Queue {
    spec: Spec,
    random: fastrand::Rng,
    /// When all that has been accepted will have been sent.
    idle_at: Duration,
    /// With their times of arrival, which ascend.
    packets: VecDeque<(Duration, Vec<u8>)>,
}

impl Queue {
    pub fn new(spec: Spec, random: fastrand::Rng) -> Queue {
        Queue { spec, random, idle_at: Duration::ZERO, packets: VecDeque::new() }
    }

    pub fn push(&mut self, now: Duration, packet: &[u8]) {
        let turn = self.idle_at.max(now);
        if turn - now > self.spec.queue {
            return;
        }
        let seconds = packet.len() as f64 / self.spec.bytes_per_second_at(turn);
        self.idle_at = turn + Duration::from_secs_f64(seconds);
        // As on a radio, a packet that is lost has used its time on the link.
        if self.random.f64() < self.spec.loss {
            return;
        }
        let arrival =
            self.idle_at + self.spec.rtt / 2 + self.spec.jitter.mul_f64(self.random.f64());
        let previous = self.packets.back().map_or(Duration::ZERO, |packet| packet.0);
        self.packets.push_back((arrival.max(previous), packet.into()));
    }

    pub fn next_arrival(&self) -> Option<Duration> {
        self.packets.front().map(|packet| packet.0)
    }

    /// A packet that has arrived, and when it did.
    pub fn pop(&mut self, now: Duration) -> Option<(Duration, Vec<u8>)> {
        self.next_arrival().filter(|&arrival| arrival <= now)?;
        self.packets.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers numbered packets of 1,000 bytes, and gives each arrival's millisecond and number.
    fn carry(link: &str, count: u32, interval_micros: u32) -> Vec<(u32, u32)> {
        let mut queue = Queue::new(link.parse().unwrap(), fastrand::Rng::with_seed(1));
        for number in 0..count {
            let now = Duration::from_micros((number * interval_micros).into());
            queue.push(now, &number.to_le_bytes().repeat(250));
        }
        assert_eq!(queue.pop(Duration::ZERO), None);
        let arrivals = std::iter::from_fn(|| queue.pop(Duration::MAX));
        let number = |packet: Vec<u8>| u32::from_le_bytes(*packet.first_chunk().unwrap());
        arrivals.map(|(time, packet)| (time.as_millis() as u32, number(packet))).collect()
    }

    #[test]
    fn a_burst_leaves_at_the_rate_and_loses_its_tail() {
        let arrivals = carry("rtt=100ms,rate=8mbit,queue=3ms", 10, 0);
        assert_eq!(arrivals, [(51, 0), (52, 1), (53, 2), (54, 3)]);
    }

    #[test]
    fn jitter_is_bounded_and_keeps_the_order() {
        let arrivals = carry("rtt=20ms,jitter=30ms", 1000, 5000);
        assert!(arrivals.is_sorted() && arrivals.iter().map(|it| it.1).eq(0..1000));
        let delays = || arrivals.iter().map(|(time, number)| time - number * 5);
        assert!(matches!((delays().min(), delays().max()), (Some(10..15), Some(39..=40))));
    }

    #[test]
    fn a_full_link_delivers_its_swinging_rate_less_its_loss() {
        let arrivals = carry("rate=8mbit..800kbit,swing=1s,loss=20%", 20_000, 200);
        for (second, expected) in [(0, 800), (1, 80), (2, 800), (3, 80)] {
            let count = arrivals.iter().filter(|it| it.0 / 1000 == second).count();
            assert!(count.abs_diff(expected) < expected / 8, "{count} in second {second}");
        }
    }
}
