//! A connection's publications and calls, by the numbers that its client gave them.

use std::collections::BTreeMap;

use crate::wire::control::RequestId;

#[derive(Default)]
pub struct Requests {
    /// Publish requests that are within the limits, and wait for their names.
    reserved: BTreeMap<RequestId, Reservation>,
    reserved_publications: usize,
    /// The generation of each granted publication. Those that have ended are swept out later.
    granted: BTreeMap<RequestId, u64>,
    /// The hub's number for each open call.
    pub calls: BTreeMap<RequestId, u64>,
}

/// The limits that a publish request counts against while it waits, so that no holder is evicted
/// for a claimant that is then refused. It needs no room where the holder will leave it some.
#[derive(Clone, Copy)]
pub struct Reservation {
    pub of_connection: bool,
    pub of_identity: bool,
    pub of_hub: bool,
}

impl Requests {
    pub fn is_reserved(&self, request: RequestId) -> bool {
        self.reserved.contains_key(&request)
    }

    pub fn reserved(&self) -> impl ExactSizeIterator<Item = RequestId> {
        self.reserved.keys().copied()
    }

    pub fn reserved_publications(&self) -> usize {
        self.reserved_publications
    }

    pub fn reserve(&mut self, request: RequestId, reservation: Reservation) {
        self.reserved_publications += usize::from(reservation.of_connection);
        self.reserved.insert(request, reservation);
    }

    pub fn release(&mut self, request: RequestId) -> Option<Reservation> {
        let reservation = self.reserved.remove(&request)?;
        self.reserved_publications -= usize::from(reservation.of_connection);
        if self.reserved.is_empty() {
            // An emptied map keeps its last node, and most connections never ask again.
            self.reserved = BTreeMap::new();
        }
        Some(reservation)
    }

    /// `open` is how many publications the connection has, and `is_open` tells them by generation.
    pub fn record_grant(
        &mut self,
        (request, generation): (RequestId, u64),
        open: usize,
        is_open: impl Fn(u64) -> bool,
    ) {
        if self.granted.len() > 2 * open {
            self.granted.retain(|_, generation| is_open(*generation));
        }
        self.granted.insert(request, generation);
    }

    pub fn generation(&self, request: RequestId) -> Option<u64> {
        self.granted.get(&request).copied()
    }

    /// Among them are those of all its open publications.
    pub fn generations(&self) -> impl Iterator<Item = u64> {
        self.granted.values().copied()
    }
}
