//! Wins a share of a link whose queue another protocol keeps full, as TCP does.
//!
//! Giving way to such a queue spares no command any delay, and leaves the sender next to nothing.
//! The pace at which the queue falls in a lull shows what share of the link all flowhub's senders
//! have. Each sets its window to bring that share to about half, and holds it until the next lull.

use super::DATAGRAM;
use super::delay::Delay;
use super::lull::Fall;

/// What flowhub's senders aim for in all, over what they leave to others. Lulls, losses and
/// headers take some of it back.
const AIM: f64 = 1.4;
/// The least delay that is blamed on a rival.
const LEAST_QUEUE: f64 = 0.015;
/// A rival's queue grows by this much from lull to lull, and a longer route does not.
const LEAST_CHANGE: f64 = 0.004;
/// A round trip that rises so quickly in a lull has taken a step.
const STEP_SLOPE: f64 = 0.15;
/// A delay that is the same after so many lulls is the path's own.
const STEADY_LULLS: u8 = 4;
/// How far one lull may raise the window, and how far if the queue was overflowing in it.
const MOST_RISES: (f64, f64) = (12.0, 1.25);
/// The most queue that a new claim sets out to add, since it may be a mistake.
const FIRST_STEP: f64 = 0.1;
/// The window gains at most this share of itself in a round trip, or in the time if that is longer.
const GROWTH: (f64, f64) = (1.5, 0.5);
/// The window's cut after a lull that showed no rival.
const RETREAT: f64 = 0.7;

/// It takes two lulls to be sure of a rival, and two to be sure that one has gone.
pub enum Rival {
    None,
    Suspected { left: f64, steady_lulls: u8 },
    There(Claim),
}

pub struct Claim {
    window: f64,
    goal: f64,
    /// The window grows only while the round trip is under this.
    ceiling: f64,
    /// The window at the last lull, and the round trip that was left.
    began: (f64, f64),
    /// Whether the last lull showed the rival again.
    is_confirmed: bool,
    has_lost_in_lull: bool,
}

impl Rival {
    pub fn is_suspected(&self) -> bool {
        !matches!(self, Rival::None)
    }

    pub fn is_there(&self) -> bool {
        matches!(self, Rival::There(_))
    }

    /// `window` and `target` are the sender's. True if the delay that is left is the path's own.
    pub fn handle_lull(&mut self, fall: &Fall, window: f64, target: f64, delay: &Delay) -> bool {
        let Fall { left, slopes: [first, second], doubt, depth } = *fall;
        // Only a rival that backs off makes a queue fall so quickly.
        if first.max(second) > 1.2 {
            return false;
        }
        let foreign = left - delay.least();
        let has_queue = foreign > LEAST_QUEUE.max(target * 0.7) + delay.lull_jitter() * 2.0;
        let is_shared = self.is_there() && second > doubt * 2.0;
        if depth == 0.0 || fall.has_drained() || fall.is_own() || !(has_queue || is_shared) {
            return self.retreat(fall);
        }
        // Traffic that keeps to its own rate never gives way, so a larger window only adds delay.
        if let Rival::There(claim) = self
            && window > claim.began.0 * 1.2
            && left / claim.began.1 > window / claim.began.0
        {
            claim.cut(claim.began.0 / window * RETREAT);
            claim.began = (claim.window, left);
            return false;
        }
        let (step, most_rise) = match self {
            // If the route changed in this lull, the rest of that step would pass for a queue's growth.
            Rival::None if second < -STEP_SLOPE => return false,
            Rival::None => {
                *self = Rival::Suspected { left, steady_lulls: 1 };
                return false;
            }
            Rival::Suspected { left: before, steady_lulls }
                if (left - *before).abs() < LEAST_CHANGE + delay.lull_jitter() * 3.0 =>
            {
                (*before, *steady_lulls) = (left, *steady_lulls + 1);
                let is_path = *steady_lulls > STEADY_LULLS;
                if is_path {
                    *self = Rival::None;
                }
                return is_path;
            }
            // Beside traffic that keeps to its own rate, flowhub's own queue takes several lulls to drain.
            Rival::Suspected { left: before, steady_lulls } if left < *before => {
                (*before, *steady_lulls) = (left, 1);
                return false;
            }
            Rival::Suspected { .. } => (foreign.min(FIRST_STEP), MOST_RISES.0),
            // A queue that overflows hides the start of its fall.
            Rival::There(claim) if claim.has_lost_in_lull => (left / 2.0, MOST_RISES.1),
            Rival::There(_) => (left / 2.0, MOST_RISES.0),
        };
        let share = (first.midpoint(second) / depth).max(0.01);
        let goal = window * (AIM * (1.0 - share).max(0.3) / share).min(most_rise);
        *self = Rival::There(Claim {
            window: window.min(goal),
            goal,
            ceiling: left + step,
            began: (window, left),
            is_confirmed: self.is_there(),
            has_lost_in_lull: false,
        });
        false
    }

    /// Gives the window to keep, if there is a rival.
    pub fn poll_window(&mut self, span: f64, is_held: bool, delay: &Delay) -> Option<f64> {
        let Rival::There(claim) = self else { return None };
        if is_held && delay.level() < claim.ceiling {
            let step = (claim.goal - claim.window).min(claim.window * GROWTH.0);
            claim.window += step * (span / delay.level().max(GROWTH.1)).min(1.0);
        }
        Some(claim.window)
    }

    /// The queue is full, so a larger window would only lose more.
    pub fn handle_loss(&mut self, is_near_lull: bool) {
        if let Rival::There(claim) = self {
            claim.window = (claim.window - DATAGRAM).max(DATAGRAM);
            claim.goal += (claim.window - claim.goal) / 4.0;
            claim.has_lost_in_lull |= is_near_lull;
        }
    }

    /// Only this share of what was sent got through.
    pub fn handle_overflow(&mut self, share: f64) {
        if let Rival::There(claim) = self {
            claim.cut(share);
        }
    }

    fn retreat(&mut self, fall: &Fall) -> bool {
        if let Rival::There(claim) = self
            && std::mem::take(&mut claim.is_confirmed)
        {
            claim.cut(RETREAT);
            return false;
        }
        let was_there = std::mem::replace(self, Rival::None).is_there();
        fall.has_drained() || (was_there && fall.is_own())
    }
}

impl Claim {
    fn cut(&mut self, share: f64) {
        self.window *= share;
        self.goal = self.window;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lulls are on a path of 75 ms, each with what was left and its second slope.
    fn finds_rival(lulls: [(f64, f64); 2]) -> bool {
        let (mut rival, delay) = (Rival::None, Delay::new(0.075));
        for (left, second) in lulls {
            let fall = Fall { left, slopes: [0.0, second], doubt: 0.05, depth: 0.5 };
            rival.handle_lull(&fall, 100_000.0, 0.01, &delay);
        }
        rival.is_there()
    }

    #[test]
    fn a_queue_that_grows_is_a_rival_and_a_route_that_changes_in_a_lull_is_none() {
        assert!(finds_rival([(0.11, -0.03), (0.17, -0.03)]));
        assert!(!finds_rival([(0.11, -0.35), (0.17, -0.03)]));
    }
}
