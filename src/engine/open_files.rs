//! The limit on open files. Checked before a start, since SQLite and tokio hide the cause.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Config;

/// The runtimes, the registry's connections and HTTP, with room to save a hold.
const FOR_THE_HUB: u64 = 36;
const FOR_A_SHARD: u64 = 4;
const FOR_R2R: u64 = 7;
const FOR_A_FLEET: u64 = 9;

#[derive(Debug, thiserror::Error)]
#[error(
    "the limit on open files is {limit}, and this hub needs at least {needed}; raise it with \
     `ulimit -n`, or with LimitNOFILE= under systemd"
)]
pub struct TooFewFiles {
    limit: u64,
    needed: u64,
}

/// Raises the soft limit if it is too low for this hub, and the hard one allows.
pub fn ensure(config: &Config) -> Result<(), TooFewFiles> {
    let shards = config.hub.shards.min(crate::hub::MAX_SHARDS) as u64;
    let r2r = config.r2r.listen.map_or(0, |_| FOR_R2R + shards);
    let fleet = if config.nats.urls.is_empty() { 0 } else { FOR_A_FLEET };
    let needed = FOR_THE_HUB + FOR_A_SHARD * shards + r2r + fleet;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let Some(limit) = current.filter(|limit| *limit < needed) else { return Ok(()) };
    let is_raised = maximum.is_none_or(|maximum| maximum >= needed)
        && setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_ok();
    if is_raised { Ok(()) } else { Err(TooFewFiles { limit, needed }) }
}
