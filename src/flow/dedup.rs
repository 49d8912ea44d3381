//! Tells a new sequence number from a repeated or an overtaken one.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    /// Newer than any so far.
    Fresh,
    Duplicate,
    /// Skipped when a newer one came, or too old to tell.
    Late,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DedupWindow {
    newest: u64,
    /// Bit n stands for `newest - n`.
    arrived: u64,
}

impl DedupWindow {
    pub const WIDTH: u64 = 64;

    #[inline]
    pub fn check(&self, sequence: u64) -> Seen {
        match self.newest.checked_sub(sequence) {
            None => Seen::Fresh,
            Some(age) if age < Self::WIDTH && self.arrived >> age & 1 == 1 => Seen::Duplicate,
            Some(_) => Seen::Late,
        }
    }

    /// Forgets all, and takes `newest` for the last that came.
    pub fn restart(&mut self, newest: u64) {
        *self = DedupWindow { newest, arrived: u64::MAX };
    }

    /// Records a [`Fresh`](Seen::Fresh) sequence, and returns how many it skipped.
    #[inline]
    pub fn commit(&mut self, sequence: u64) -> u64 {
        let step = sequence - self.newest;
        self.arrived = if step < Self::WIDTH { self.arrived << step | 1 } else { 1 };
        self.newest = sequence;
        step - 1
    }

    /// Records so many sequences that follow the newest directly.
    #[inline]
    pub fn commit_next(&mut self, count: u32) {
        self.arrived = !(!self.arrived).unbounded_shl(count);
        self.newest += u64::from(count);
    }

    #[inline]
    pub fn newest(&self) -> u64 {
        self.newest
    }
}
