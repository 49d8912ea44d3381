//! The `[timers]` table. Each client is told them in its welcome.

use std::time::Duration;

use serde::Deserialize;

use crate::units;
use crate::wire::hello;

const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(10);
const LONGEST_SILENCE: Duration = Duration::from_secs(3600);
const LONGEST_SESSION: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timers {
    #[serde(deserialize_with = "units::duration")]
    pub heartbeat: Duration,
    #[serde(deserialize_with = "units::duration")]
    pub degraded_after: Duration,
    #[serde(deserialize_with = "units::duration")]
    pub closed_after: Duration,
    #[serde(deserialize_with = "units::duration")]
    pub session: Duration,
}

impl Default for Timers {
    fn default() -> Timers {
        let usual = hello::Timers::default();
        let [heartbeat, degraded_after, closed_after] =
            [usual.heartbeat_ms, usual.degraded_after_ms, usual.closed_after_ms]
                .map(|millis| Duration::from_millis(millis.into()));
        Timers { heartbeat, degraded_after, closed_after, session: usual.session() }
    }
}

impl Timers {
    pub(super) fn check(&self) -> Result<(), String> {
        let Timers { heartbeat, degraded_after, closed_after, session } = *self;
        Err(if heartbeat < SHORTEST_HEARTBEAT {
            format!("timers.heartbeat is {heartbeat:?}; make it {SHORTEST_HEARTBEAT:?} or more")
        } else if degraded_after / 2 < heartbeat {
            format!(
                "timers.degraded_after is {degraded_after:?}, so one late heartbeat would pause \
                 a client; make it at least twice the heartbeat of {heartbeat:?}"
            )
        } else if closed_after.as_millis() <= degraded_after.as_millis() {
            format!(
                "timers.closed_after is {closed_after:?}; make it longer than degraded_after, \
                 which is {degraded_after:?}"
            )
        } else if closed_after > LONGEST_SILENCE {
            format!("timers.closed_after is {closed_after:?}; make it 1h or less")
        } else if session > LONGEST_SESSION {
            format!("timers.session is {session:?}; make it 24h or less")
        } else {
            return Ok(());
        })
    }

    pub(super) fn for_wire(&self) -> hello::Timers {
        let [heartbeat_ms, degraded_after_ms, closed_after_ms, session_ms] =
            [self.heartbeat, self.degraded_after, self.closed_after, self.session]
                .map(|duration| duration.as_millis() as u32);
        hello::Timers {
            heartbeat_ms,
            degraded_after_ms,
            closed_after_ms,
            session_ms,
            ..Default::default()
        }
    }
}
