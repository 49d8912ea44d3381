//! Spares a sender most of its ACKs while it uses a small part of a fast link.
//!
//! Such a sender never tests its window, so that stays small and asks for an ACK every few
//! messages. But a burst that is back within a round trip shows that the link carries at least that
//! much in that time.

use std::time::Duration;

use super::{LEAST_WINDOW, SHORT_QUEUE};

/// A link may slow down, or let only bursts through at speed. No more than this then queues unseen.
const MOST_WINDOW: u32 = 8 * LEAST_WINDOW;
/// What a sample leaves of the best before it. Most understate the link, by the two ends' own work.
const KEPT_SHARE: f32 = 0.875;

#[derive(Default)]
pub struct Trickle {
    link_rate: f32,
    /// What may be unacknowledged beyond the window.
    pub extra_bytes: u32,
}

impl Trickle {
    /// For a datagram that ended the first `burst_bytes` of its burst.
    pub fn handle_sample(&mut self, burst_bytes: f64, round_trip: Duration) {
        let kept = if round_trip < SHORT_QUEUE { self.link_rate * KEPT_SHARE } else { 0.0 };
        self.link_rate = kept.max((burst_bytes / round_trip.as_secs_f64().max(1e-6)) as f32);
    }

    /// A trickle may have as much unacknowledged as would make only a short queue.
    pub fn update(&mut self, is_trickle: bool, window: u32) {
        let bytes = if is_trickle { self.link_rate * SHORT_QUEUE.as_secs_f32() } else { 0.0 };
        self.extra_bytes = (bytes as u32).min(MOST_WINDOW).saturating_sub(window);
    }

    /// In bytes a second.
    #[inline]
    pub fn link_rate(&self) -> f64 {
        self.link_rate.into()
    }
}
