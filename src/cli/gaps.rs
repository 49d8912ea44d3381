//! Gaps in reliable flows, which make `sub` and `record` exit with 1.

use std::sync::Arc;

use super::terminal::is_closed_stdout;
use crate::FlowInfo;

#[derive(Default)]
pub struct Gaps {
    count: u64,
    first: Option<Arc<str>>,
}

impl Gaps {
    /// Some of this flow's messages are missing.
    pub fn note(&mut self, flow: &FlowInfo) {
        if flow.qos.is_reliable() {
            self.count += 1;
            self.first.get_or_insert_with(|| flow.name.clone());
        }
    }

    /// The command's result. A reader of stdout that has had enough is no failure, and hides none.
    pub fn check_after(&self, outcome: anyhow::Result<()>) -> anyhow::Result<()> {
        outcome.or_else(|error| if is_closed_stdout(&error) { Ok(()) } else { Err(error) })?;
        match (&self.first, self.count) {
            (None, _) => Ok(()),
            (Some(flow), 1) => anyhow::bail!("the reliable flow {flow} had a gap"),
            (Some(flow), count) => {
                anyhow::bail!("reliable flows had {count} gaps, the first in {flow}")
            }
        }
    }
}
