//! One timeout that stays in the ring from wait to wait. A timeout of the wait's own would be set and
//! cancelled for each datagram, and in a virtual machine each change of the timer costs an exit.

use std::time::Duration;

use io_uring::types::Timespec;
use io_uring::{opcode, squeue};

use crate::time::Time;

const TIMEOUT: u64 = u64::MAX;
const UPDATE: u64 = u64::MAX - 1;
/// A deadline that has not moved seems to, by the time that a duty cycle took.
const SLACK: Duration = Duration::from_micros(100);
const LONGEST: Duration = Duration::from_secs(i32::MAX as u64);

pub struct Alarm {
    /// When the pending timeout ends.
    end: Time,
    /// The kernel reads it on submission.
    length: Box<Timespec>,
}

impl Alarm {
    pub fn new() -> Alarm {
        Alarm { end: Time::NEVER, length: Box::default() }
    }

    /// What to submit so that a wait ends within `length`, if it would not anyway. The entry points
    /// into the alarm.
    pub fn set(&mut self, length: Duration) -> Option<squeue::Entry> {
        // One that seems to be over may still be pending, since the ring's clock stops in a suspend.
        let now = Time::now();
        let end =
            Some(now + length).filter(|&end| end + SLACK < self.end || self.end + SLACK < now)?;
        *self.length = length.min(LONGEST).into();
        Some(match std::mem::replace(&mut self.end, end) {
            Time::NEVER => opcode::Timeout::new(&*self.length).build().user_data(TIMEOUT),
            _ => {
                let update = opcode::TimeoutUpdate::new(TIMEOUT, &*self.length).build();
                update.user_data(UPDATE).flags(squeue::Flags::SKIP_SUCCESS)
            }
        })
    }

    /// True if the completion was its own. An update fails only once the timeout has ended, whose
    /// own completion then ends the wait.
    #[inline]
    pub fn handle_completion(&mut self, user_data: u64) -> bool {
        if user_data == TIMEOUT {
            self.end = Time::NEVER;
        }
        matches!(user_data, TIMEOUT | UPDATE)
    }
}
