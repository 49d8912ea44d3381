//! When each message is due. Flows of one period are sorted by phase once and then played in
//! laps, so finding the next message does not get dearer as the fleet grows.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use crate::plan::{Plan, Timing, Trace};

/// All that sending one message takes, so that the plan itself is not read.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The index among this thread's clients.
    pub client: u32,
    pub publication: u32,
    pub bytes: u32,
    pub audience: u32,
    pub kind: u16,
    /// The robot whose absences it follows, if that one has any.
    pub follows: Option<u32>,
}

struct Track {
    lap_nanos: i64,
    messages: Messages,
    next: usize,
    lap_start: i64,
}

enum Messages {
    /// With their offsets into the lap, ascending.
    Listed(Vec<(i64, Message)>),
    /// One flow. All robots share its trace, so a long recording costs memory only once.
    Recorded(Message, Arc<Trace>),
}

pub struct Schedule {
    tracks: Vec<Track>,
    due: BinaryHeap<Reverse<(i64, usize)>>,
    end: i64,
    pub saturating: Vec<Message>,
}

impl Schedule {
    pub fn new(plan: &Plan, clients: &[usize], random: &mut fastrand::Rng) -> Schedule {
        let (mut by_period, mut saturating) = (BTreeMap::<i64, Vec<_>>::new(), Vec::new());
        let mut recorded = Vec::new();
        for (client, &index) in clients.iter().enumerate() {
            for (publication, flow) in plan.clients[index].publications.iter().enumerate() {
                let is_steady = plan.clients[flow.robot].absences.is_empty();
                let message = Message {
                    client: client as u32,
                    publication: publication as u32,
                    bytes: flow.timing.largest_bytes() as u32,
                    audience: flow.audience,
                    kind: flow.kind,
                    follows: (!is_steady).then_some(flow.robot as u32),
                };
                match flow.timing {
                    Timing::Periodic { period_nanos, .. } => {
                        let phase = random.i64(0..period_nanos);
                        by_period.entry(period_nanos).or_default().push((phase, message));
                    }
                    Timing::Saturating { .. } => saturating.push(message),
                    Timing::Recorded(ref trace) => {
                        let seed = plan.seed.rotate_left(32) ^ flow.robot as u64;
                        let phase = fastrand::Rng::with_seed(seed).i64(0..trace.lap_nanos);
                        recorded.push(Track::recorded(message, trace, phase));
                    }
                }
            }
        }
        let tracks = by_period.into_iter().map(|(lap_nanos, mut messages)| {
            messages.sort_unstable_by_key(|&(phase, message)| {
                (phase, message.client, message.publication)
            });
            Track { lap_nanos, messages: Messages::Listed(messages), next: 0, lap_start: 0 }
        });
        let tracks: Vec<_> = tracks.chain(recorded).collect();
        let due = tracks.iter().enumerate().map(|(index, track)| Reverse((track.peek().0, index)));
        Schedule { due: due.collect(), tracks, end: plan.measured.end, saturating }
    }

    #[inline]
    pub fn next_due(&self) -> Option<i64> {
        self.due.peek().map(|first| first.0.0).filter(|&due| due < self.end)
    }

    /// The next message that is due by `now`, with its planned time.
    #[inline]
    pub fn pop(&mut self, now: i64) -> Option<(i64, Message)> {
        let planned = self.next_due().filter(|&due| due <= now)?;
        let mut first: PeekMut<_> = self.due.peek_mut()?;
        let track = &mut self.tracks[first.0.1];
        let (_, message) = track.peek();
        track.move_to(track.next + 1);
        first.0.0 = track.peek().0;
        Some((planned, message))
    }
}

impl Track {
    fn recorded(message: Message, trace: &Arc<Trace>, phase: i64) -> Track {
        let messages = Messages::Recorded(message, trace.clone());
        let mut track = Track { lap_nanos: trace.lap_nanos, messages, next: 0, lap_start: -phase };
        track.move_to(trace.messages.partition_point(|message| message.0 < phase));
        track
    }

    #[inline]
    fn move_to(&mut self, next: usize) {
        let count = match &self.messages {
            Messages::Listed(messages) => messages.len(),
            Messages::Recorded(_, trace) => trace.messages.len(),
        };
        self.next = next;
        if next == count {
            self.next = 0;
            self.lap_start += self.lap_nanos;
        }
    }

    /// The next message, with its planned time.
    #[inline]
    fn peek(&self) -> (i64, Message) {
        let (offset, message) = match &self.messages {
            Messages::Listed(messages) => messages[self.next],
            Messages::Recorded(message, trace) => {
                let (offset, bytes) = trace.messages[self.next];
                (offset, Message { bytes, ..*message })
            }
        };
        (self.lap_start + offset, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recorded_robots_keep_sizes_and_timing_across_flows_and_start_at_different_places() {
        const LAP: i64 = 1_000_000_000;
        let traces = [vec![(0, 20), (10, 30), (700_000_000, 40)], vec![(15, 50)]];
        let mut scenario = crate::scenario::load("quadruped").unwrap();
        scenario.consoles.truncate(1);
        scenario.robots[0].flows.truncate(2);
        for (flow, messages) in scenario.flows_mut().zip(traces.clone()) {
            flow.trace = Some(Arc::new(Trace::new(LAP, messages)));
        }
        let plan = scenario.plan("", 1).unwrap();
        let clients = Vec::from_iter(0..plan.clients.len());
        let mut schedule = Schedule::new(&plan, &clients, &mut fastrand::Rng::with_seed(1));
        let mut phases = BTreeMap::<_, Vec<_>>::new();
        while let Some((time, message)) = schedule.pop(i64::MAX) {
            let sent = traces[message.publication as usize].iter().find(|it| it.1 == message.bytes);
            assert!(time >= 0);
            phases
                .entry(message.client)
                .or_default()
                .push((time - sent.unwrap().0).rem_euclid(LAP));
        }
        let expected = 4 * (plan.measured.end / LAP) as usize;
        assert!(phases.values().all(|all| *all == vec![all[0]; expected]), "{phases:?}");
        let tenths = phases.values().map(|all| all[0] * 10 / LAP);
        assert_eq!(std::collections::BTreeSet::from_iter(tenths).len(), 10);
    }

    #[test]
    fn each_flow_keeps_its_period_and_the_fleet_is_spread_out() {
        let mut scenario = crate::scenario::load("quadruped").unwrap();
        scenario.set_robot_count(20);
        let plan = scenario.plan("", 1).unwrap();
        let clients = Vec::from_iter(0..plan.clients.len());
        let mut schedule = Schedule::new(&plan, &clients, &mut fastrand::Rng::with_seed(1));
        assert!(schedule.pop(-1).is_none());
        let all = Vec::from_iter(std::iter::from_fn(|| schedule.pop(i64::MAX)));
        let planned = plan.planned_rate() * plan.measured.end as f64 / 1e9;
        assert!((all.len() as f64 - planned).abs() < 80.0, "{} of {planned}", all.len());
        assert!(all.windows(2).all(|pair| (0..3_000_000).contains(&(pair[1].0 - pair[0].0))));

        let mut last = BTreeMap::new();
        for (time, Message { client, publication, .. }) in all {
            let flow = &plan.clients[client as usize].publications[publication as usize];
            let Timing::Periodic { period_nanos, .. } = flow.timing else { unreachable!() };
            let before = last.insert((client, publication), time);
            assert!(before.is_none_or(|before| time - before == period_nanos));
        }
    }
}
