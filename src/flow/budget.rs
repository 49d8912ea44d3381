//! Bounds the memory of messages that are incomplete or waiting for an earlier one.

use crate::wire::datagram::ConnectionId;
use crate::wire::frame::ChannelId;

type Holder = (ConnectionId, ChannelId);

pub struct Budget {
    /// By other flows and by commands. Each have the whole limit, so that none crowds out a command.
    used_bytes: [usize; 2],
    limit_bytes: usize,
    /// A budget full of half-received reliable messages would never empty, so one flow at a
    /// time may go past the limit to finish its message.
    overdrawn_by: Option<Holder>,
}

impl Budget {
    pub fn new(limit_bytes: usize) -> Budget {
        Budget { used_bytes: [0; 2], limit_bytes, overdrawn_by: None }
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.iter().sum()
    }

    fn is_full(&self, for_commands: bool) -> bool {
        self.used_bytes[usize::from(for_commands)] >= self.limit_bytes
    }

    fn overdraw(&mut self, holder: Holder) -> bool {
        *self.overdrawn_by.get_or_insert(holder) == holder
    }
}

/// A connection's budget, and its endpoint's.
pub struct Budgets<'a> {
    pub connection: &'a mut Budget,
    pub endpoint: &'a mut Budget,
    pub for_commands: bool,
}

impl Budgets<'_> {
    pub(super) fn have_room(&self) -> bool {
        !self.connection.is_full(self.for_commands) && !self.endpoint.is_full(self.for_commands)
    }

    /// The connection's turn comes first, so whoever has the endpoint's waits for no one.
    pub(super) fn overdraw(&mut self, holder: Holder) -> bool {
        self.connection.overdraw(holder)
            && (!self.endpoint.is_full(self.for_commands) || self.endpoint.overdraw(holder))
    }

    pub(super) fn end_overdraft(&mut self, holder: Holder) {
        self.connection.overdrawn_by.take_if(|current| *current == holder);
        self.endpoint.overdrawn_by.take_if(|current| *current == holder);
    }

    pub(super) fn charge(&mut self, bytes: usize) {
        self.connection.used_bytes[usize::from(self.for_commands)] += bytes;
        self.endpoint.used_bytes[usize::from(self.for_commands)] += bytes;
    }

    pub(super) fn refund(&mut self, bytes: usize) {
        self.connection.used_bytes[usize::from(self.for_commands)] -= bytes;
        self.endpoint.used_bytes[usize::from(self.for_commands)] -= bytes;
    }
}
