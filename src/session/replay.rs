//! Which datagram counters have been accepted: the guard against replay, and the source of ACKs.

use crate::wire::signal::{AckRun, MAX_ACK_RUNS};

/// How far behind the newest counter a datagram may lag.
pub const WIDTH: u64 = 4096;
/// One word more than the width, since the newest word is only partly in use.
const WORDS: u64 = WIDTH / 64 + 1;

type Bitmap = [u64; WORDS as usize];

#[derive(Default)]
#[repr(C)]
pub struct ReplayWindow {
    /// One past the newest counter.
    end: u64,
    accepted: u64,
    /// Accepted, but with a frame that was turned away, and so never acknowledged.
    deferred: Option<Box<Bitmap>>,
    /// Made when a datagram first comes out of turn. Until then all before the end have been seen.
    seen: Option<Box<Bitmap>>,
}

fn word(counter: u64) -> usize {
    (counter / 64 % WORDS) as usize
}

impl ReplayWindow {
    /// The counter that would come next.
    #[inline]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// How many of the counters before the end have not come.
    pub fn missing(&self) -> u64 {
        self.end.saturating_sub(self.accepted)
    }

    #[inline]
    pub fn is_fresh(&self, counter: u64) -> bool {
        counter >= self.end
            || (self.end - counter <= WIDTH
                && self.seen_word(word(counter)) >> (counter % 64) & 1 == 0)
    }

    #[inline]
    pub fn word_of(&self, counter: u64) -> Option<&u64> {
        self.seen.as_ref().map(|seen| &seen[word(counter)])
    }

    /// Call only once the datagram has proved authentic.
    #[inline]
    pub fn commit(&mut self, counter: u64) {
        if counter != self.end && self.seen.is_none() {
            self.make_bitmap();
        }
        if counter >= self.end {
            let first_new = self.end.div_ceil(64);
            for index in (first_new..=counter / 64).take(WORDS as usize) {
                for bitmap in [&mut self.seen, &mut self.deferred].into_iter().flatten() {
                    bitmap[word(index * 64)] = 0;
                }
            }
            self.end = counter + 1;
        }
        self.accepted += 1;
        if let Some(seen) = &mut self.seen {
            seen[word(counter)] |= 1 << (counter % 64);
        }
    }

    #[cold]
    fn make_bitmap(&mut self) {
        let seen = self.seen.insert(Box::new([u64::MAX; WORDS as usize]));
        if !self.end.is_multiple_of(64) {
            seen[word(self.end)] = (1 << (self.end % 64)) - 1;
        }
    }

    #[inline]
    fn seen_word(&self, index: usize) -> u64 {
        self.seen.as_ref().map_or(u64::MAX, |seen| seen[index])
    }

    pub fn withhold_ack(&mut self, counter: u64) {
        let deferred = self.deferred.get_or_insert_with(|| Box::new([0; WORDS as usize]));
        deferred[word(counter)] |= 1 << (counter % 64);
    }

    /// The runs of an ACK whose newest counter is `end() - 1`.
    pub fn ack_runs(&self) -> impl Iterator<Item = AckRun> + '_ {
        let mut above = self.end;
        std::iter::from_fn(move || {
            let missing = self.run_below(above, false);
            let received = self.run_below(above - missing, true);
            above -= missing + received;
            let run =
                AckRun { missing: (missing as u16).into(), received: (received as u16).into() };
            (received > 0).then_some(run)
        })
        .take(MAX_ACK_RUNS)
    }

    /// How many counters directly below `above` are all acknowledged, or all not.
    fn run_below(&self, above: u64, acknowledged: bool) -> u64 {
        let floor = self.end.saturating_sub(WIDTH);
        if self.missing() == 0 && self.deferred.is_none() {
            return if acknowledged { above - floor } else { 0 };
        }
        let mut edge = above;
        while edge > floor {
            let index = word(edge - 1);
            let bits =
                self.seen_word(index) & !self.deferred.as_ref().map_or(0, |bits| bits[index]);
            let available = (edge - 1) % 64 + 1;
            let matching = if acknowledged { bits } else { !bits };
            let run = u64::from((matching << (64 - available)).leading_ones());
            edge -= run;
            if run < available {
                break;
            }
        }
        above - edge.max(floor)
    }
}
