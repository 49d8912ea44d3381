//! Tells one wrong sequence number from a lasting change in a flow's numbering, much as RTP does.

/// The furthest ahead that a lone frame is believed.
pub const LONGEST_JUMP: u64 = 3000;
/// How many stray messages in a row are dropped before the next is believed.
const PROBATION: u8 = 2;

/// The current run of stray messages. The low bits of a sequence are enough to follow it.
#[derive(Clone, Copy, Default)]
pub struct Strays {
    last: u32,
    /// The flow's newest sequence during the run. A message that is in line moves it, and ends the run.
    newest: u32,
    count: u8,
}

impl Strays {
    /// Once the run is long enough to be believed, the number of its messages that were dropped.
    #[cold]
    pub fn record(&mut self, sequence: u64, newest: u64) -> Option<u64> {
        let (last, newest) = (sequence as u32, newest as u32);
        let step = u64::from(last.wrapping_sub(self.last));
        let count = match self.count > 0 && newest == self.newest && step <= LONGEST_JUMP {
            // A message's other fragments prove nothing.
            true => self.count + u8::from(step > 0),
            false => 1,
        };
        let is_believed = count > PROBATION;
        *self = if is_believed { Strays::default() } else { Strays { last, newest, count } };
        is_believed.then_some(PROBATION.into())
    }
}
