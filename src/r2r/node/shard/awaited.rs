//! The forwarded requests that may still draw a reply.

use std::time::Duration;

use rustc_hash::{FxHashMapSeed, FxSeededState};

use crate::identity::random_bytes;
use crate::r2r::Id;
use crate::r2r::profile::REPLY;
use crate::r2r::wire::Header;
use crate::time::Time;

/// A request is awaited for one to two of these, counted from its last segment or resend.
const GENERATION: Duration = Duration::from_secs(5);
/// In one generation. A receiver that does not answer thus fills only its own share.
const MAX_PER_RECEIVER: u32 = 8192;
const MAX_PER_SHARD: usize = 200_000;

/// Two generations, so that expiry is one swap and a message needs no timer.
pub struct Awaited {
    current: FxHashMapSeed<Key, u32>,
    previous: FxHashMapSeed<Key, u32>,
    generation: u32,
    pub expire_at: Time,
}

/// One receiver's entries in the generation that it last added to.
#[derive(Default)]
pub struct Share {
    generation: u32,
    entries: u32,
}

#[derive(PartialEq, Eq, Hash)]
struct Key(u64, u64);

impl Key {
    #[inline]
    fn new(requester: Id, responder: Id, header: &Header, encrypted: bool) -> Key {
        let command = header.command & !REPLY;
        let kind = u32::from_be_bytes([0, encrypted.into(), command, header.sequence]);
        let join = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        Key(join(requester.bits(), responder.bits()), join(kind, header.counter.get()))
    }
}

impl Awaited {
    pub fn new() -> Awaited {
        let hasher = || FxSeededState::with_seed(usize::from_ne_bytes(random_bytes()));
        Awaited {
            current: FxHashMapSeed::with_hasher(hasher()),
            previous: FxHashMapSeed::with_hasher(hasher()),
            generation: 0,
            expire_at: Time::NEVER,
        }
    }

    /// Allows one reply to this message. Gives false if there is no room.
    #[inline]
    pub fn add(&mut self, now: Time, share: &mut Share, request: &Header, encrypted: bool) -> bool {
        if share.generation != self.generation {
            *share = Share { generation: self.generation, entries: 0 };
        }
        if share.entries >= MAX_PER_RECEIVER || self.current.len() >= MAX_PER_SHARD {
            return false;
        }
        let key = Key::new(request.sender, request.receiver, request, encrypted);
        let replies = self.current.entry(key).or_default();
        share.entries += u32::from(*replies == 0);
        *replies = replies.saturating_add(1);
        if self.expire_at == Time::NEVER {
            self.expire_at = now + GENERATION;
        }
        true
    }

    /// Uses up one allowed reply, if there is one.
    #[inline]
    pub fn take(&mut self, share: &mut Share, reply: &Header, encrypted: bool) -> bool {
        for (table, is_current) in [(&mut self.current, true), (&mut self.previous, false)] {
            let key = Key::new(reply.receiver, reply.sender, reply, encrypted);
            let Some(replies) = table.get_mut(&key) else { continue };
            *replies -= 1;
            if *replies == 0 {
                table.remove(&key);
                share.entries = share.entries.saturating_sub(is_current.into());
            }
            return true;
        }
        false
    }

    pub fn handle_timeout(&mut self, now: Time) {
        if now < self.expire_at {
            return;
        }
        std::mem::swap(&mut self.current, &mut self.previous);
        self.current.clear();
        self.generation = self.generation.wrapping_add(1);
        self.expire_at = if self.previous.is_empty() { Time::NEVER } else { now + GENERATION };
    }

    pub fn len(&self) -> usize {
        self.current.len() + self.previous.len()
    }
}
