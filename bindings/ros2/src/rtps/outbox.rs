//! Datagrams that wait to be sent. Small submessages for one participant share a datagram.

use std::net::SocketAddrV4;

use super::{Prefix, Remote, wire};

/// Sharing never makes a datagram too large for an Ethernet frame.
const SHARED_BYTES: usize = 1400;

pub struct Outbox {
    sender: Prefix,
    last_receiver: Prefix,
    pub datagrams: Vec<(SocketAddrV4, Vec<u8>)>,
}

impl Outbox {
    pub fn new(sender: Prefix) -> Outbox {
        Outbox { sender, last_receiver: [0; 12], datagrams: Vec::new() }
    }

    /// `write` adds submessages that stay together.
    pub fn put(&mut self, to: Remote, write: impl FnOnce(&mut Vec<u8>)) {
        let mut datagram = wire::header(self.sender, Some(to.guid.prefix));
        let header_bytes = datagram.len();
        write(&mut datagram);
        match self.datagrams.last_mut() {
            Some((address, last))
                if (*address, self.last_receiver) == (to.address, to.guid.prefix)
                    && last.len() + datagram.len() <= SHARED_BYTES =>
            {
                last.extend(&datagram[header_bytes..])
            }
            _ => self.datagrams.push((to.address, datagram)),
        }
        self.last_receiver = to.guid.prefix;
    }
}
