//! The timing of a client's session: how long its subscriptions wait for flows that were cut off.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use crate::client::core::connection::{Connection, Handle};
use crate::time::Time;

/// More subscriptions than a connection may have.
const MOST_WITHDRAWALS: usize = 1 << 16;

#[derive(Default)]
pub struct Resuming {
    /// When the present connection began, and how long its hub keeps a session. The wait runs only
    /// while there is a hub, since a flow that goes on much later still shows what was lost.
    connection: Option<(Time, Duration)>,
    /// The subscriptions that wait, each with a time no later than its oldest cut.
    by_age: BTreeSet<(Time, Handle)>,
    waiting: HashSet<Handle>,
    /// Subscriptions that were closed out of the hub's reach, and that it may still keep messages for.
    withdrawals: Vec<Handle>,
}

impl Resuming {
    pub fn handle_connected(&mut self, now: Time, connection: &mut Connection) {
        self.connection = connection.session.as_ref().map(|session| (now, session.lifetime()));
        self.withdrawals.drain(..).for_each(|handle| connection.withdraw(now, handle));
    }

    pub fn handle_disconnect(&mut self) {
        self.connection = None;
    }

    pub fn withdraw(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        connection.withdraw(now, handle);
        if !connection.is_connected() && self.withdrawals.len() < MOST_WITHDRAWALS {
            self.withdrawals.push(handle);
        }
    }

    pub fn wait_for(&mut self, since: Time, subscription: Handle) {
        if self.waiting.insert(subscription) {
            self.by_age.insert((since, subscription));
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        let first = self.by_age.first().zip(self.connection);
        first.map_or(Time::NEVER, |(first, (began, lifetime))| first.0.max(began) + lifetime)
    }

    /// A subscription that may have waited long enough, for the flows that were cut by this time.
    #[inline]
    pub fn poll_overdue(&mut self, now: Time) -> Option<(Handle, Time)> {
        let (_, lifetime) = self.connection.filter(|_| self.deadline() <= now)?;
        let (_, subscription) = self.by_age.pop_first()?;
        self.waiting.remove(&subscription);
        Some((subscription, now - lifetime))
    }
}
