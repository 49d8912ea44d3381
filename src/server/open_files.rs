//! The limit on open files. Checked before a start, since SQLite and tokio hide the cause.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::config::Config;

/// The runtimes, the registry's connections and HTTP, with room to save a hold.
const FOR_THE_HUB: u64 = 39;
const FOR_A_SHARD: u64 = 7;
const FOR_R2R: u64 = 7;
const FOR_A_FEDERATION: u64 = 9;
/// Its listener and runtime, and a few connections.
const FOR_WEBSOCKET: u64 = 16;

/// Raises the soft limit if it is too low for this hub, and the hard one allows.
pub fn ensure(config: &Config) -> anyhow::Result<()> {
    let needed = needed(config);
    let is_low = |limit: &u64| *limit < needed;
    let limit = getrlimit(Resource::Nofile).current.filter(is_low).and_then(|_| raise());
    let Some(limit) = limit.filter(is_low) else { return Ok(()) };
    anyhow::bail!(
        "the limit on open files is {limit}, and this hub needs at least {needed}; raise it with \
         `ulimit -n`, or with LimitNOFILE= under systemd"
    )
}

/// How many WebSocket connections leave room for the rest of the hub, R2R's and HTTP's included.
pub fn for_websocket(config: &Config) -> usize {
    let spare = raise().unwrap_or(u64::MAX).saturating_sub(needed(config));
    usize::try_from(spare / 2).unwrap_or(usize::MAX).max(4)
}

fn needed(config: &Config) -> u64 {
    let shards = config.hub.shards.min(crate::hub::MAX_SHARDS) as u64;
    let r2r = config.r2r.listen.map_or(0, |_| FOR_R2R + shards);
    let federation = if config.nats.urls.is_empty() { 0 } else { FOR_A_FEDERATION };
    let websocket = config.websocket.listen.map_or(0, |_| FOR_WEBSOCKET + shards);
    FOR_THE_HUB + FOR_A_SHARD * shards + r2r + federation + websocket
}

/// Raises the soft limit, which is usually 1,024, as far as it goes, and gives the new one.
pub fn raise() -> Option<u64> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).map_or(current, |()| maximum)
}
