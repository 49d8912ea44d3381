//! What was published during a recording and is not in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::outage::{Outages, hub_stats};
use super::progress::{Progress, Shortfall};
use crate::cli::gaps::Gaps;
use crate::recording::LOSS_RECORD;
use crate::server::stats::Stats;
use crate::time::Time;
use crate::wire::control::CloseCause;
use crate::{Client, DropReason, FlowClose, FlowInfo, Gap, GapReason, Message};

/// The file has the rest.
const MOST_LINES: usize = 20;
const MOST_DOUBTS: usize = 10_000;
/// Of the details, where the disk has no room for them all.
const SHORT_DETAILS_BYTES: usize = 3 << 10;
const BEST_EFFORT: &str = "best-effort messages that were lost or came too late";
/// The ways in which a best-effort message that was sent to the recorder can end.
const OWN_DROPS: [DropReason; 4] =
    [DropReason::Lost, DropReason::Expired, DropReason::NotActive, DropReason::QueueFull];

#[derive(Default)]
pub struct Loss {
    /// By flow and reason.
    counts: BTreeMap<(Arc<str>, String), u64>,
    /// Reasons to think that more is missing, by an amount that no one knows.
    doubts: BTreeSet<String>,
    pub progress: Progress,
    pub outages: Outages,
    pub gaps: Gaps,
    /// Those of the counts that were dropped before they were sent to the recorder.
    never_sent: u64,
    held_before: Option<u64>,
}

impl Loss {
    pub fn start(client: &Client) -> Loss {
        let stats = hub_stats(client);
        let outages = Outages::watch(client, stats.as_ref());
        Loss { outages, held_before: stats.as_ref().map(held_commands), ..Loss::default() }
    }

    pub fn note_open(&mut self, flow: &Arc<FlowInfo>) {
        self.progress.open(flow);
        if !flow.qos.is_reliable() && !flow.reports_drops {
            self.doubt(format!(
                "the publisher of {}, or a hub on its way, does not report what it drops",
                flow.name
            ));
        }
    }

    pub fn note_message(&mut self, message: &Message, is_past_stop: bool) {
        let name = &message.flow.name;
        let passed_over = self.progress.advance(name, message.sequence, is_past_stop);
        if !message.flow.qos.is_reliable() {
            self.count(name, passed_over, BEST_EFFORT);
        }
    }

    pub fn note_close(&mut self, flow: &FlowInfo, close: &FlowClose) {
        let last = self.progress.close(&flow.name);
        if matches!(close.cause, Some(CloseCause::PolicyChanged | CloseCause::Held)) {
            self.doubt(format!("{} was closed: {close}", flow.name));
        }
        if !flow.qos.is_reliable() {
            // No one knows how far its publisher got. A reliable flow says so with a gap.
            if close.cause == Some(CloseCause::ConnectionLost) {
                self.doubt(format!("{} was cut off: its publisher is gone", flow.name));
            }
            let tail = close.final_sequence.unwrap_or(0).saturating_sub(last);
            self.count(&flow.name, tail, BEST_EFFORT);
        }
    }

    pub fn note_gap(&mut self, gap: &Gap) {
        self.gaps.note(&gap.flow);
        if gap.flow.qos.is_reliable() {
            self.progress.skip(&gap.flow.name, gap.count.unwrap_or(0));
        }
        if gap.reason == GapReason::Dropped {
            self.never_sent += gap.count.unwrap_or(0);
        }
        match gap.count {
            Some(count) => self.count(&gap.flow.name, count, &gap.reason.to_string()),
            None => self.doubt(format!("{} was cut off: {}", gap.flow.name, gap.reason)),
        }
    }

    pub fn note_shortfall(&mut self, flow: &Arc<str>, shortfall: &Shortfall) {
        match shortfall {
            Shortfall::Tail(count) => self.count(flow, *count, BEST_EFFORT),
            Shortfall::Waiting => self.doubt(format!("the hub still had some of {flow} to send")),
            Shortfall::TailInDoubt => {
                self.doubt(format!("the link lost datagrams after the last message of {flow}"))
            }
            Shortfall::Unheard | Shortfall::Paused => {
                self.doubt(format!("the publisher of {flow} was out of reach"))
            }
        }
    }

    pub fn count(&mut self, flow: &Arc<str>, messages: u64, reason: &str) {
        if messages > 0 {
            *self.counts.entry((flow.clone(), reason.into())).or_default() += messages;
        }
    }

    pub fn doubt(&mut self, reason: String) {
        if self.doubts.len() < MOST_DOUBTS {
            self.doubts.insert(reason);
        }
    }

    pub fn total(&self) -> u64 {
        self.counts.values().sum()
    }

    /// A held robot's commands are not even offered to it, so a recorder on it sees no trace of them.
    fn note_held_commands(&mut self, client: &Client) {
        let before = self.held_before.filter(|_| !self.outages.is_going_on());
        let Some((before, stats)) = before.and_then(|it| Some((it, hub_stats(client)?))) else {
            return;
        };
        self.outages.note_federation(&stats);
        if let count @ 1.. = held_commands(&stats).saturating_sub(before) {
            self.doubt(format!(
                "the hub counted {count} as held ({}), of these flows or others; \
                 see `flowhub flows --reason held`",
                DropReason::Held.meaning()
            ));
        }
    }

    /// No later sequence shows what was dropped at the very end of a flow that is still open.
    pub fn count_last_drops(&mut self, client: &Client) {
        let drops = client.ledger().drops;
        let dropped_here: u64 = OWN_DROPS.into_iter().map(|reason| drops.get(reason)).sum();
        let unplaced = dropped_here.saturating_sub(self.total() - self.never_sent);
        self.count(&"flows still open".into(), unplaced, BEST_EFFORT);
    }

    /// Adds the doubts that only the end of the recording shows.
    pub fn finish(&mut self, client: &Client) {
        self.note_held_commands(client);
        self.doubts.extend(self.outages.doubts(Time::now()));
    }

    pub fn headline(&self) -> String {
        headline(self.total(), self.doubts.is_empty())
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let rest =
            (self.counts.len() + self.doubts.len()).checked_sub(MOST_LINES + 1).map(|rest| {
                format!("and {} more, listed in the file's {LOSS_RECORD} record", rest + 1)
            });
        self.details().take(MOST_LINES).chain(rest)
    }

    pub fn metadata(&self, is_short: bool) -> BTreeMap<String, String> {
        let mut details = Vec::from_iter(self.details()).join("\n");
        if is_short && details.len() > SHORT_DETAILS_BYTES {
            let last =
                details.as_bytes()[..SHORT_DETAILS_BYTES].iter().rposition(|&it| it == b'\n');
            details.truncate(last.unwrap_or(0));
        }
        let mut metadata = BTreeMap::new();
        metadata.insert("lost".into(), self.total().to_string());
        metadata.insert("certain".into(), self.doubts.is_empty().to_string());
        metadata.insert("details".into(), details);
        metadata
    }

    fn details(&self) -> impl Iterator<Item = String> {
        let counts = self.counts.iter();
        let counted =
            counts.map(|((flow, reason), count)| format!("lost {count} of {flow}: {reason}"));
        counted.chain(self.doubts.iter().map(|reason| format!("more may be missing: {reason}")))
    }
}

pub fn headline(lost: u64, is_certain: bool) -> String {
    match (lost, is_certain) {
        (0, true) => "none lost".into(),
        (0, false) => "some may be missing".into(),
        (lost, true) => format!("{lost} lost"),
        (lost, false) => format!("at least {lost} lost"),
    }
}

fn held_commands(stats: &Stats) -> u64 {
    stats.ledger.drops.get(DropReason::Held)
}
