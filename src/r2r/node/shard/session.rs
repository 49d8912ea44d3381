//! A logged-in unit as its home shard knows it, and the replacing of its key.

use std::time::Duration;

use super::awaited::Share;
use crate::r2r::cipher::{self, Key, Keyring};
use crate::r2r::drops::DropReason;
use crate::r2r::login::{KeyWrapper, WrappedKey};
use crate::r2r::node::channel::{Admission, UnitRoute};
use crate::r2r::profile::KEY_GRACE;
use crate::r2r::wire::{Header, Writer};
use crate::r2r::{Command, Id, Permission, Priority, tag};
use crate::time::Time;

/// A new key is offered again after this long or this many messages. Traffic drives the resends:
/// a key is used up only with traffic, and a unit's keepalives are traffic too.
const REOFFER_AFTER: Duration = Duration::from_millis(100);
const REOFFER_AFTER_MESSAGES: u8 = 64;

pub struct UnitSession {
    pub route: UnitRoute,
    pub permission: Permission,
    pub plain_allowed: bool,
    pub heard_at: Time,
    pub share: Share,
    pub login: u64,
    pub keys: Keyring,
    key_since: Time,
    wrapper: Box<KeyWrapper>,
    offer: Option<Box<Offer>>,
}

/// A key that the unit has not used yet.
struct Offer {
    key: Box<Key>,
    wrapped: WrappedKey,
    made_at: Time,
    due_at: Time,
    messages: u8,
    sends: u8,
}

impl UnitSession {
    pub fn new(now: Time, admission: Admission) -> UnitSession {
        UnitSession {
            route: admission.route,
            permission: admission.permission,
            plain_allowed: admission.plain_allowed,
            heard_at: now,
            share: Share::default(),
            login: admission.login,
            keys: Keyring::new(admission.key),
            key_since: now,
            wrapper: admission.wrapper,
            offer: None,
        }
    }

    /// The first message that opens under an offered key puts that key to use.
    pub fn open(&mut self, now: Time, message: &mut [u8], at: usize) -> Result<usize, DropReason> {
        let named = cipher::key_number(message, at);
        let Some(offer) = self.offer.as_mut().filter(|offer| named == Some(offer.key.number()))
        else {
            return self.keys.open(now, message, at);
        };
        let length = offer.key.open(message, at)?;
        self.keys.replace(now, self.offer.take().expect("it was just used").key);
        self.key_since = now;
        Ok(length)
    }

    /// The request that issues a new key, if one is due. Call it for each encrypted message.
    pub fn poll_offer(&mut self, now: Time, unit: Id, lifetime: Duration) -> Option<Vec<u8>> {
        if !self.keys.current.is_due_for_renewal() && now < self.key_since + lifetime {
            return None;
        }
        let number = self.keys.current.number().checked_add(1)?;
        let offer = self.offer.get_or_insert_with(|| {
            let (key, wrapped) = self.wrapper.issue(number);
            Box::new(Offer { key, wrapped, made_at: now, due_at: now, messages: 0, sends: 0 })
        });
        offer.messages += 1;
        if now < offer.due_at && offer.messages < REOFFER_AFTER_MESSAGES {
            return None;
        }
        let mut header = Header::request(unit.with_unit(0), unit, Command::Transfer, number);
        header.set_priority(Priority::High);
        header.set_resends(offer.sends);
        (offer.due_at, offer.messages) = (now + REOFFER_AFTER, 0);
        offer.sends = offer.sends.saturating_add(1);
        Some(Writer::new(&header).field(tag::MESSAGE_KEY, &offer.wrapped).finish())
    }

    pub fn ignores_offer(&self, now: Time) -> bool {
        self.offer.as_ref().is_some_and(|offer| offer.sends > 8 && now >= offer.made_at + KEY_GRACE)
    }
}
