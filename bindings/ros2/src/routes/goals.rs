//! The goals that await their replies. A client ignores the status and feedback of a goal until it
//! has the reply, and the hub keeps no order between flows and calls, so those wait for it.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// How long a goal that gets no reply can hold up its action's topics.
const LONGEST_HOLD: Duration = Duration::from_secs(2);

/// By action and time of sending.
#[derive(Clone, Default)]
pub struct OpenGoals(watch::Sender<BTreeSet<(String, Instant)>>);

/// The goal is open until this is dropped.
pub struct OpenGoal(OpenGoals, (String, Instant));

impl OpenGoals {
    pub fn open(&self, action: &str) -> OpenGoal {
        let key = (action.to_owned(), Instant::now());
        self.0.send_modify(|goals| _ = goals.insert(key.clone()));
        OpenGoal(self.clone(), key)
    }

    /// Waits until the goals of this action that are open now have their replies.
    pub async fn answered(&self, action: &str) {
        let sent = (action.to_owned(), Instant::now() - LONGEST_HOLD)
            ..=(action.to_owned(), Instant::now());
        let last = self.0.borrow().range(sent.clone()).next_back().map(|(_, time)| *time);
        if let Some(last) = last {
            let mut goals = self.0.subscribe();
            _ = timeout_at(
                last + LONGEST_HOLD,
                goals.wait_for(|it| it.range(sent.clone()).next().is_none()),
            )
            .await;
        }
    }
}

impl Drop for OpenGoal {
    fn drop(&mut self) {
        self.0.0.send_modify(|goals| _ = goals.remove(&self.1));
    }
}
