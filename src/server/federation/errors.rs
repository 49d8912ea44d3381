//! The errors that NATS reports by itself, such as a permission that is missing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// How long an error counts as a problem after it last came.
const LIFETIME: Duration = Duration::from_secs(15);
const RESUBSCRIBE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_TEXTS: usize = 8;
const MAX_TEXT_CHARS: usize = 300;

#[derive(Default)]
pub struct NatsErrors {
    /// When each text last came.
    seen: BTreeMap<String, Instant>,
    pub total: u64,
}

impl NatsErrors {
    #[cfg(feature = "nats")]
    pub fn handle_event(&mut self, now: Instant, event: async_nats::Event) {
        use async_nats::{ClientError, Event};
        match event {
            // A server hangs up on a slow consumer, so a new connection does not mend that.
            Event::Connected => self.seen.retain(|text, _| has(text, "slow consumer")),
            Event::SlowConsumer(_) => {
                self.add(now, "this hub is a slow consumer, and lost packets")
            }
            Event::ServerError(error) => self.add(now, &error.to_string()),
            Event::ClientError(ClientError::Other(cause)) => {
                self.add(now, &format!("cannot connect: {cause}"));
            }
            Event::ClientError(error) => self.add(now, &error.to_string()),
            Event::LameDuckMode => tracing::info!("the NATS server is about to shut down"),
            _ => {}
        }
    }

    pub fn current(&self, now: Instant) -> impl Iterator<Item = &String> {
        self.seen.iter().filter(move |(_, at)| now < **at + LIFETIME).map(|(text, _)| text)
    }

    /// Whether NATS refuses a subject on which hubs reach each other.
    pub fn is_cut_off(&self, now: Instant) -> bool {
        self.current(now).any(|text| has(text, "permissions violation") && has(text, ".to."))
    }

    /// True now and then while a subscription is refused, which NATS says only once a connection.
    pub fn should_reconnect(&mut self, now: Instant) -> bool {
        let is_due = |(text, at): &(&String, &mut Instant)| {
            has(text, "violation for subscription") && now >= **at + RESUBSCRIBE_INTERVAL
        };
        self.seen.iter_mut().filter(is_due).map(|(_, at)| *at = now).count() > 0
    }

    fn add(&mut self, now: Instant, text: &str) {
        let text = text.trim_start_matches("nats: ").replace(char::is_control, " ");
        let text: String = text.chars().take(MAX_TEXT_CHARS).collect();
        self.total += 1;
        self.seen.retain(|_, at| now < *at + LIFETIME);
        if !self.seen.contains_key(&text) {
            tracing::warn!("NATS reports: {text}");
            if self.seen.len() == MAX_TEXTS {
                return;
            }
        }
        self.seen.insert(text, now);
    }
}

fn has(text: &str, words: &str) -> bool {
    text.to_lowercase().contains(words)
}

#[cfg(all(test, feature = "nats"))]
mod tests {
    use async_nats::{Event, ServerError};

    use super::*;

    #[test]
    fn a_slow_consumer_is_a_problem_for_a_while_even_on_a_new_connection() {
        let (now, mut errors) = (Instant::now(), NatsErrors::default());
        errors.handle_event(now, Event::SlowConsumer(1));
        errors.handle_event(now, Event::ServerError(ServerError::AuthorizationViolation));
        assert_eq!(errors.current(now).count(), 2);
        errors.handle_event(now, Event::Connected);
        assert!(errors.current(now).eq(["this hub is a slow consumer, and lost packets"]));
        assert_eq!((errors.current(now + LIFETIME).count(), errors.total), (0, 2));
    }
}
