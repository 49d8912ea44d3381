//! Bounds the parameters and results that wait in the hub, for each connection and in all.

use rustc_hash::FxHashMap;

use crate::hub::limits::Limits;
use crate::hub::message::ConnectionKey;
use crate::wire::body::LARGE_BYTES;
use crate::wire::frame::MAX_MESSAGE_BYTES;

pub struct Memory {
    limit_per_connection: u64,
    limit_in_all: u64,
    accounts: FxHashMap<ConnectionKey, Account>,
    total: u64,
}

#[derive(Default, PartialEq)]
struct Account {
    until_receipt: u64,
    until_released: u64,
}

/// What an open call holds.
#[must_use]
pub struct Charge {
    connection: ConnectionKey,
    bytes: u64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Full {
    #[error("the hub holds at most {0} bytes of calls for one connection")]
    Connection(u64),
    #[error("the hub holds at most {0} bytes of calls in all")]
    Hub(u64),
}

impl Memory {
    pub fn new(limits: Limits) -> Memory {
        let limit_in_all = limits.memory_bytes.map_or(u64::MAX, |bytes| bytes / 8);
        // One slow peer must leave room for the others, but the largest body should still fit.
        let share = (limit_in_all / 2).max(MAX_MESSAGE_BYTES as u64 * 3 / 2);
        let limit_per_connection = share.min(limits.backlog_bytes_per_connection / 2);
        Memory { limit_per_connection, limit_in_all, accounts: FxHashMap::default(), total: 0 }
    }

    pub fn charge(&mut self, connection: ConnectionKey, bytes: usize) -> Result<Charge, Full> {
        let bytes = bytes as u64;
        let account = self.accounts.get(&connection);
        let held = account.map_or(0, |it| it.until_receipt + it.until_released);
        // The last quarter is kept for small calls, so that large ones never get those refused.
        let usable = |limit: u64| if bytes < LARGE_BYTES as u64 { limit } else { limit / 4 * 3 };
        if held + bytes > usable(self.limit_per_connection) {
            return Err(Full::Connection(usable(self.limit_per_connection)));
        } else if self.total + bytes > usable(self.limit_in_all) {
            return Err(Full::Hub(usable(self.limit_in_all)));
        }
        self.accounts.entry(connection).or_default().until_released += bytes;
        self.total += bytes;
        Ok(Charge { connection, bytes })
    }

    pub fn release(&mut self, Charge { connection, bytes }: Charge) {
        self.credit(connection, bytes, |account| &mut account.until_released);
    }

    /// A body stays in its connection's queue even if its call ends, so only a receipt frees it.
    pub fn await_receipt(&mut self, Charge { connection, bytes }: Charge) {
        let account = self.accounts.entry(connection).or_default();
        account.until_released -= bytes;
        account.until_receipt += bytes;
    }

    pub fn handle_receipt(&mut self, connection: ConnectionKey, bytes: u64) {
        self.credit(connection, bytes, |account| &mut account.until_receipt);
    }

    pub fn forget(&mut self, connection: ConnectionKey) {
        let account = self.accounts.remove(&connection).unwrap_or_default();
        self.total -= account.until_receipt + account.until_released;
    }

    pub fn entries(&self) -> usize {
        self.accounts.len()
    }

    fn credit(&mut self, key: ConnectionKey, bytes: u64, part: fn(&mut Account) -> &mut u64) {
        let Some(account) = self.accounts.get_mut(&key) else { return };
        let bytes = bytes.min(*part(account));
        *part(account) -= bytes;
        self.total -= bytes;
        if *account == Account::default() {
            self.accounts.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::directory::peers::Peers;

    #[test]
    fn large_bodies_fill_a_connection_and_then_the_hub_but_leave_room_for_small_ones() {
        let mut memory = Memory::new(Limits { memory_bytes: Some(1 << 30), ..Limits::default() });
        let mut peers = Peers::new(1);
        let [a, b, c] = [0; 3].map(|_| peers.take_key(0).unwrap());
        for slow in [a, a, a, b, b, b] {
            let charge = memory.charge(slow, 16 << 20).unwrap();
            memory.await_receipt(charge);
        }
        assert_eq!(memory.charge(a, LARGE_BYTES).err(), Some(Full::Connection(48 << 20)));
        assert_eq!(memory.charge(c, LARGE_BYTES).err(), Some(Full::Hub(96 << 20)));
        let small = memory.charge(a, LARGE_BYTES - 1).unwrap();

        memory.handle_receipt(a, u64::MAX);
        memory.forget(b);
        assert_eq!(memory.total, LARGE_BYTES as u64 - 1);
        memory.release(small);
        assert_eq!((memory.total, memory.entries()), (0, 0));
    }
}
