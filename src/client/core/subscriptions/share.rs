//! What a group's member tells the hub of a reliable flow, so that another can go on from there.

use std::time::Duration;

use super::Subscriptions;
use super::feeds::{Feed, Stage};
use crate::client::core::connection::{Connection, Handle};
use crate::time::Time;
use crate::wire::control::{Control, FlowClose};
use crate::wire::frame::FlowId;
use crate::wire::position::Taken;

/// The hub hears of finished messages this much later, so that many share one report.
const REPORT_DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Share {
    /// The last position that the application has finished with.
    finished: u64,
    /// It has been given messages, and has not asked for more since.
    pub is_in_hand: bool,
    is_recalled: bool,
    is_due: bool,
    /// It has ended for this member, and what is unread is another's.
    pub is_given_back: bool,
    /// It has ended with this member's connection, and may go on with another member.
    pub is_cut_off: bool,
}

/// The feeds of all of a client's groups that need another look.
#[derive(Default)]
pub struct Shares {
    pub in_hand: Vec<FlowId>,
    due: Vec<FlowId>,
    pub report_at: Option<Time>,
}

impl Subscriptions {
    /// The application asks for more, and so has finished with what it was given.
    #[cold]
    pub fn finish_given(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let mut in_hand = std::mem::take(&mut self.feeds.shares.in_hand);
        in_hand.retain(|&flow| {
            let Some(index) = self.feeds.find(flow) else { return false };
            let feed = &mut self.feeds.all[index];
            let is_its = feed.subscription == handle;
            if let Some(share) = feed.share.as_mut().filter(|_| is_its) {
                share.is_in_hand = false;
                self.update_share(now, index, connection);
            }
            !is_its
        });
        self.feeds.shares.in_hand = in_hand;
    }

    pub fn is_in_group(&self, handle: Handle) -> bool {
        self.all.get(&handle).is_some_and(|it| it.request.group.is_some())
    }

    /// The hub wants a flow for another member.
    pub fn handle_recall(&mut self, now: Time, flow: FlowId, connection: &mut Connection) {
        if let Some(index) = self.feeds.find(flow) {
            self.feeds.all[index].share.iter_mut().for_each(|share| share.is_recalled = true);
            self.update_share(now, index, connection);
        }
    }

    /// Notes how far the application has got, unless it is still at work on the flow.
    pub(super) fn update_share(&mut self, now: Time, index: usize, connection: &mut Connection) {
        let Feed { share: Some(share), place, unread, taken, flow, stage, .. } =
            &mut self.feeds.all[index]
        else {
            return;
        };
        if share.is_in_hand || *stage == Stage::Ended {
            return;
        }
        // Until it has seen the flow open, what the flow repeats may be unread in an earlier one.
        let through =
            place.as_ref().zip(*taken).map(|(it, taken)| it.passed((*unread > 0).then_some(taken)));
        share.finished = share.finished.max(through.unwrap_or(0));
        let flow = *flow;
        if share.is_recalled {
            self.report_finished(now, index, connection);
            self.reject_feed(now, flow, FlowClose::handed_over(), connection);
        } else if place.as_ref().is_some_and(|it| it.reported < share.finished) && !share.is_due {
            share.is_due = true;
            self.feeds.shares.due.push(flow);
            self.feeds.shares.report_at.get_or_insert(now + REPORT_DELAY);
        }
    }

    pub(super) fn report_due_shares(&mut self, now: Time, connection: &mut Connection) {
        if self.feeds.shares.report_at.take_if(|due| *due <= now).is_some() {
            for flow in std::mem::take(&mut self.feeds.shares.due) {
                self.feeds
                    .find(flow)
                    .inspect(|&index| self.report_finished(now, index, connection));
            }
        }
    }

    pub(super) fn report_finished(&mut self, now: Time, index: usize, connection: &mut Connection) {
        let Feed { share: Some(share), place: Some(place), flow, .. } = &mut self.feeds.all[index]
        else {
            return;
        };
        share.is_due = false;
        if place.reported < share.finished {
            place.reported = share.finished;
            let taken = Taken { through: share.finished, ..place.taken(None) };
            connection.send(now, *flow, &Control::Taken(taken));
        }
    }
}
