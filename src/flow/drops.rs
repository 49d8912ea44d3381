//! One flow's drops at one end of a hop, and the reports of them that the two ends exchange.

use std::time::Duration;

use crate::ledger::{DropReason, Drops, Ledger};
use crate::time::Time;
use crate::wire::control::FlowReport;

/// More than a client can drop in a second, so that a wrong count cannot swamp the totals.
const MOST_REPORTED: u32 = 1 << 26;
/// A first drop is reported at once, and later ones this often.
pub const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// The reports that a hub passes on have waited once already, so this only bounds their rate.
const PASSING_INTERVAL: Duration = Duration::from_millis(50);

/// It takes memory only once the flow has dropped something.
#[derive(Default)]
pub struct FlowDrops(Option<Box<Counts>>);

#[derive(Default)]
struct Counts {
    own: Drops,
    /// Apart, since most flows that drop anything only lack a subscriber.
    reports: Option<Box<Reports>>,
}

#[derive(Default)]
struct Reports {
    from_peer: Drops,
    unreported: Drops,
    has_unreported: bool,
    is_passing_on: bool,
    is_scheduled: bool,
    last_sent: Option<Time>,
}

impl FlowDrops {
    /// Counts for the flow and in `ledger` alike.
    #[cold]
    pub fn count(&mut self, ledger: &mut Ledger, reason: DropReason, count: u64) {
        if count == 0 {
            return;
        }
        self.0.get_or_insert_default().own.add(reason, count);
        ledger.drops.add(reason, count);
        let was_wanted = !matches!(reason, DropReason::NoSubscriber | DropReason::Downsampled);
        if reason.ends_message() && was_wanted {
            self.add_unreported(reason, count);
        }
    }

    /// Records what the other end of the hop says that it has dropped.
    pub fn add_from_peer(&mut self, report: &FlowReport) {
        self.reports().from_peer += &Drops::from(report);
    }

    /// Includes drops from earlier on the flow's way in the next report.
    pub fn pass_on(&mut self, report: &FlowReport) {
        let reports = self.reports();
        reports.is_scheduled &= std::mem::replace(&mut reports.is_passing_on, true);
        Drops::from(report).iter().for_each(|(reason, count)| self.add_unreported(reason, count));
    }

    /// When the next report is due. It is given once for each report, so the caller must keep it.
    #[inline]
    pub fn poll_schedule(&mut self) -> Option<Time> {
        let reports = self.0.as_mut()?.reports.as_mut().filter(|it| it.has_unreported)?;
        let interval = if reports.is_passing_on { PASSING_INTERVAL } else { REPORT_INTERVAL };
        let due = reports.last_sent.map_or(Time::LONG_AGO, |sent| sent + interval);
        (!std::mem::replace(&mut reports.is_scheduled, true)).then_some(due)
    }

    /// What has been dropped since the last report, if anything.
    pub fn take_report(&mut self, now: Time) -> Option<FlowReport> {
        let reports = self.0.as_mut()?.reports.as_mut().filter(|it| it.has_unreported)?;
        (reports.has_unreported, reports.is_passing_on, reports.is_scheduled) = Default::default();
        reports.last_sent = Some(now);
        Some(FlowReport::from(&std::mem::take(&mut reports.unreported)))
    }

    /// `None` if this end has dropped nothing.
    pub fn own(&self) -> Option<Box<Drops>> {
        self.0.as_ref().map(|counts| Box::new(counts.own))
    }

    pub fn at_peer(&self) -> Option<Box<Drops>> {
        Some(Box::new(self.0.as_ref()?.reports.as_ref()?.from_peer))
    }

    fn add_unreported(&mut self, reason: DropReason, count: u64) {
        let reports = self.reports();
        reports.unreported.add(reason, count);
        reports.has_unreported = true;
    }

    fn reports(&mut self) -> &mut Reports {
        self.0.get_or_insert_default().reports.get_or_insert_default()
    }
}

impl From<&Drops> for FlowReport {
    fn from(drops: &Drops) -> FlowReport {
        let messages = drops.iter().filter(|(reason, _)| reason.ends_message());
        let entry = |(reason, count): (DropReason, u64)| {
            (reason.name().into(), count.try_into().unwrap_or(u32::MAX))
        };
        FlowReport { drops: messages.map(entry).collect() }
    }
}

impl From<&FlowReport> for Drops {
    /// A reason that only the peer knows still cost its messages.
    fn from(report: &FlowReport) -> Drops {
        let mut drops = Drops::default();
        for (name, &count) in &report.drops {
            let known = DropReason::ALL.iter().find(|it| it.name() == name && it.ends_message());
            drops.add(known.copied().unwrap_or(DropReason::Lost), count.min(MOST_REPORTED).into());
        }
        drops
    }
}
