//! The messages between `--start` and `--end`, after the latched ones that were in force at the start.

use std::collections::{HashMap, VecDeque};
use std::ops::RangeInclusive;

use crate::flow::BEST_EFFORT_BYTES;
use crate::recording::{Entry, Omissions, ReadError, Recording, Timeline};

pub struct Excerpt<'a> {
    timeline: Timeline<'a>,
    window: RangeInclusive<u64>,
    /// For each latched channel, its flow and how many messages that keeps.
    latched: HashMap<u32, (usize, usize)>,
    /// By flow, the latest messages from before the start, and their bytes.
    earlier: HashMap<usize, (VecDeque<Entry>, u64)>,
    ready: VecDeque<Entry>,
    has_ended: bool,
}

impl<'a> Excerpt<'a> {
    pub fn new(
        recording: &'a Recording,
        window: RangeInclusive<u64>,
        latched: HashMap<u32, (usize, usize)>,
    ) -> Excerpt<'a> {
        let timeline =
            recording.timeline().seek(*window.start(), latched.keys().copied().collect());
        let (earlier, ready) = Default::default();
        Excerpt { timeline, window, latched, earlier, ready, has_ended: false }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>, ReadError> {
        while self.ready.is_empty() && !self.has_ended {
            match self.timeline.next_entry()?.filter(|it| it.log_time <= *self.window.end()) {
                Some(entry) if entry.log_time < *self.window.start() => self.keep(entry),
                entry => {
                    self.has_ended = entry.is_none();
                    self.release_earlier();
                    self.ready.extend(entry);
                }
            }
        }
        Ok(self.ready.pop_front())
    }

    pub fn omissions(&self) -> &Omissions {
        self.timeline.omissions()
    }

    fn keep(&mut self, entry: Entry) {
        let Some(&(flow, depth)) = self.latched.get(&entry.channel) else { return };
        let (kept, bytes) = self.earlier.entry(flow).or_default();
        // The hub would keep no more.
        while kept.len() >= depth || *bytes > BEST_EFFORT_BYTES {
            *bytes -= kept.pop_front().map_or(0, |oldest| oldest.payload.len() as u64);
        }
        *bytes += entry.payload.len() as u64;
        kept.push_back(entry);
    }

    fn release_earlier(&mut self) {
        let mut earlier =
            Vec::from_iter(std::mem::take(&mut self.earlier).into_values().flat_map(|kept| kept.0));
        earlier.sort_unstable();
        earlier.iter_mut().for_each(|entry| entry.log_time = *self.window.start());
        self.ready.extend(earlier);
    }
}
