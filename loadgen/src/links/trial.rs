//! What a row measures with: fresh links of its kind, and hubs behind them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::log::Log;
use super::rows::Row;
use super::traffic::{Flow, Traffic};
use crate::cli::setup::Bench;
use crate::emulator::Emulator;

pub struct Trial<'a> {
    pub row: &'a Row,
    pub bench: Bench,
    /// The bits of the largest `f64` so far. Those of positive numbers are in the same order.
    late_share: AtomicU64,
}

impl<'a> Trial<'a> {
    pub fn new(row: &'a Row, bench: Bench) -> Trial<'a> {
        Trial { row, bench, late_share: AtomicU64::new(0) }
    }

    pub fn on_link<T>(
        &self,
        work: impl FnOnce(&Arc<Emulator>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let link = Arc::new(Emulator::start(self.row.link.parse()?, self.bench.seed)?);
        let result = work(&link);
        self.late_share.fetch_max(link.late_share().to_bits(), Ordering::Relaxed);
        result
    }

    /// Each of `senders` is the flows of one connection.
    pub fn play(
        &self,
        link: &Emulator,
        senders: &[Vec<Flow>],
        warm_up: Duration,
    ) -> anyhow::Result<Log> {
        Traffic::connect(self, link, senders)?.play(warm_up, self.row.duration.0)
    }

    /// Of the worst of its links.
    pub fn late_share(&self) -> f64 {
        f64::from_bits(self.late_share.load(Ordering::Relaxed))
    }
}
