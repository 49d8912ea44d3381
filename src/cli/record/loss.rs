//! What was published during a recording and is not in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::engine::stats::{OPERATION, Stats};
use crate::wire::control::CloseCause;
use crate::{Client, DropReason, Drops, FlowClose, FlowInfo, Gap, Message};

pub const METADATA_NAME: &str = "flowhub.loss";
/// The file has the rest.
const MOST_LINES: usize = 20;
const MOST_DOUBTS: usize = 10_000;
const BEST_EFFORT: &str = "best-effort messages that were lost or came too late";
/// The ways in which a best-effort message that someone wanted can end.
const UNWANTED_DROPS: [DropReason; 8] = [
    DropReason::Lost,
    DropReason::Expired,
    DropReason::RateLimited,
    DropReason::NotActive,
    DropReason::QueueFull,
    DropReason::RingFull,
    DropReason::OverQuota,
    DropReason::Held,
];

#[derive(Default)]
pub struct Loss {
    /// By flow and reason.
    counts: BTreeMap<(Arc<str>, String), u64>,
    /// Reasons to think that more is missing, by an amount that no one knows.
    doubts: BTreeSet<String>,
    /// The last sequence of each best-effort flow that is open.
    sequences: HashMap<Arc<str>, u64>,
    saw_best_effort: bool,
    hub_drops_before: Option<Drops>,
}

impl Loss {
    pub fn start(client: &Client) -> Loss {
        Loss { hub_drops_before: hub_drops(client), ..Loss::default() }
    }

    pub fn note_open(&mut self, flow: &FlowInfo) {
        self.saw_best_effort |= !flow.qos.is_reliable();
    }

    pub fn note_message(&mut self, message: &Message) {
        if !message.flow.qos.is_reliable() {
            let name = &message.flow.name;
            let last = self.sequences.insert(name.clone(), message.sequence).unwrap_or(0);
            self.count(name, message.sequence.saturating_sub(last + 1), BEST_EFFORT);
        }
    }

    pub fn note_close(&mut self, flow: &FlowInfo, close: &FlowClose) {
        if !flow.qos.is_reliable() {
            // No one knows how far its publisher got. A reliable flow says so with a gap.
            if close.cause == Some(CloseCause::ConnectionLost) {
                self.doubt(format!("{} was cut off: its publisher is gone", flow.name));
            }
            let last = self.sequences.remove(&flow.name).unwrap_or(0);
            let tail = close.final_sequence.unwrap_or(0).saturating_sub(last);
            self.count(&flow.name, tail, BEST_EFFORT);
        }
    }

    pub fn note_gap(&mut self, gap: &Gap) {
        match gap.count {
            Some(count) => self.count(&gap.flow.name, count, &gap.reason.to_string()),
            None => self.doubt(format!("{} was cut off: {}", gap.flow.name, gap.reason)),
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

    /// The hub numbers what it sends, so what it drops first leaves no hole in the sequence.
    fn note_hub_drops(&mut self, client: &Client) {
        let rises = self.hub_drops_before.and_then(|before| {
            let after = hub_drops(client)?;
            let rise = |reason| Some((reason, after.get(reason).checked_sub(before.get(reason))?));
            UNWANTED_DROPS.into_iter().map(rise).collect::<Option<Vec<_>>>()
        });
        if rises.is_none() && self.saw_best_effort {
            self.doubt("the hub did not say whether it dropped best-effort messages".into());
        }
        for (reason, count) in rises.into_iter().flatten() {
            // A flow that is held is not even offered.
            if count > 0 && (self.saw_best_effort || reason == DropReason::Held) {
                self.doubt(format!(
                    "the hub counted {count} as {reason} ({}), of these flows or others; \
                     see `flowhub flows --reason {reason}`",
                    reason.meaning()
                ));
            }
        }
    }

    pub fn report(mut self, client: &Client) -> Report {
        // No later sequence shows what was dropped at the very end of a flow that is still open.
        let unplaced = unwanted(&client.ledger().drops).saturating_sub(self.total());
        self.count(&"flows still open".into(), unplaced, BEST_EFFORT);
        self.note_hub_drops(client);
        let counted = self
            .counts
            .iter()
            .map(|((flow, reason), count)| format!("lost {count} of {flow}: {reason}"));
        let doubted = self.doubts.iter().map(|reason| format!("more may be missing: {reason}"));
        Report {
            lost: self.total(),
            is_certain: self.doubts.is_empty(),
            details: counted.chain(doubted).collect(),
        }
    }
}

fn unwanted(drops: &Drops) -> u64 {
    UNWANTED_DROPS.into_iter().map(|reason| drops.get(reason)).sum()
}

/// `None` if the hub is away, or the role may not ask.
fn hub_drops(client: &Client) -> Option<Drops> {
    let json = client.call(OPERATION, serde_json::Value::Null, Duration::from_secs(2)).ok()?;
    Some(serde_json::from_value::<Stats>(json).ok()?.ledger.drops)
}

pub struct Report {
    lost: u64,
    is_certain: bool,
    details: Vec<String>,
}

impl Report {
    pub fn headline(&self) -> String {
        match (self.lost, self.is_certain) {
            (0, true) => "none lost".into(),
            (0, false) => "some may be missing".into(),
            (lost, true) => format!("{lost} lost"),
            (lost, false) => format!("at least {lost} lost"),
        }
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let rest = self.details.len().checked_sub(MOST_LINES + 1).map(|rest| {
            format!("and {} more, listed in the file's {METADATA_NAME} record", rest + 1)
        });
        self.details.iter().take(MOST_LINES).cloned().chain(rest)
    }

    pub fn metadata(&self) -> BTreeMap<String, String> {
        [
            ("lost".into(), self.lost.to_string()),
            ("certain".into(), self.is_certain.to_string()),
            ("details".into(), self.details.join("\n")),
        ]
        .into()
    }
}
