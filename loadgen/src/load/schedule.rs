//! When each message is due. Flows of one period are sorted by phase once and then played in
//! laps, so finding the next message does not get dearer as the fleet grows.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeMap, BinaryHeap};

use crate::plan::{Plan, Timing};

/// All that sending one message takes, so that the plan itself is not read.
#[derive(Clone, Copy, Debug)]
pub struct Beat {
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
    /// With their offsets into the lap, ascending.
    beats: Vec<(i64, Beat)>,
    next: usize,
    lap_start: i64,
}

pub struct Schedule {
    tracks: Vec<Track>,
    due: BinaryHeap<Reverse<(i64, usize)>>,
    end: i64,
    pub saturating: Vec<Beat>,
}

impl Schedule {
    pub fn new(plan: &Plan, clients: &[usize], random: &mut fastrand::Rng) -> Schedule {
        let (mut by_period, mut saturating) = (BTreeMap::<i64, Vec<_>>::new(), Vec::new());
        for (client, &index) in clients.iter().enumerate() {
            for (publication, flow) in plan.clients[index].publications.iter().enumerate() {
                let is_steady = plan.clients[flow.robot].absences.is_empty();
                let beat = Beat {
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
                        by_period.entry(period_nanos).or_default().push((phase, beat));
                    }
                    Timing::Saturating { .. } => saturating.push(beat),
                }
            }
        }
        let tracks = by_period.into_iter().map(|(lap_nanos, mut beats)| {
            beats.sort_by_key(|beat| beat.0);
            Track { lap_nanos, beats, next: 0, lap_start: 0 }
        });
        let tracks: Vec<_> = tracks.collect();
        let due = tracks.iter().enumerate().map(|(index, track)| Reverse((track.due(), index)));
        Schedule { due: due.collect(), tracks, end: plan.measured.end, saturating }
    }

    #[inline]
    pub fn next_due(&self) -> Option<i64> {
        self.due.peek().map(|first| first.0.0).filter(|&due| due < self.end)
    }

    /// The next message that is due by `now`, with its planned time.
    #[inline]
    pub fn pop(&mut self, now: i64) -> Option<(i64, Beat)> {
        let planned = self.next_due().filter(|&due| due <= now)?;
        let mut first: PeekMut<_> = self.due.peek_mut()?;
        let track = &mut self.tracks[first.0.1];
        let beat = track.beats[track.next].1;
        track.next += 1;
        if track.next == track.beats.len() {
            track.next = 0;
            track.lap_start += track.lap_nanos;
        }
        first.0.0 = track.due();
        Some((planned, beat))
    }
}

impl Track {
    fn due(&self) -> i64 {
        self.lap_start + self.beats[self.next].0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        for (time, Beat { client, publication, .. }) in all {
            let flow = &plan.clients[client as usize].publications[publication as usize];
            let Timing::Periodic { period_nanos, .. } = flow.timing else { unreachable!() };
            let before = last.insert((client, publication), time);
            assert!(before.is_none_or(|before| time - before == period_nanos));
        }
    }
}
