//! Puts requests together, hands each over once, and answers resends from memory.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::segments::{Assembly, Split};
use super::{Field, Protection, Refusal};
use crate::r2r::drops::DropReason::{self, Forgotten, Malformed, ReceiverBusy};
use crate::r2r::profile::{
    CONCURRENT_REQUESTS, REMEMBER_FOR, REMEMBERED_REQUESTS, STALE_COUNTER_SPAN, result, status,
};
use crate::r2r::wire::{Header, Message, Writer};
use crate::r2r::{Command, Id, Reason, cipher, tag};
use crate::time::Time;

/// Twice what a sender starts, since some that it gave up on linger here.
const MAX_UNFINISHED: usize = 2 * CONCURRENT_REQUESTS;
/// For unfinished requests, and again for kept answers.
const BUDGET_BYTES: usize = 160 << 20;
/// What an entry is charged besides its values.
const ENTRY_BYTES: usize = 256;
const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// Names a request that awaits its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Token {
    pub sender: Id,
    pub counter: u32,
}

pub struct Incoming {
    pub token: Token,
    pub header: Header,
    pub command: Command,
    /// Whether any segment had the alarm bit.
    pub alarm: bool,
    pub first_hash: u64,
    pub fields: Vec<Field>,
}

#[derive(Default)]
pub struct Responder {
    max_request_bytes: usize,
    peers: FxHashMap<Id, Peer>,
    request_bytes: usize,
    /// Answers that hold values, oldest first, with their sizes.
    kept: BTreeMap<(Time, Token), usize>,
    kept_bytes: usize,
    replies: VecDeque<Vec<u8>>,
    sweep_at: Time,
}

#[derive(Default)]
struct Peer {
    entries: BTreeMap<u32, Entry>,
    /// The counters of answered entries, oldest first.
    answered: VecDeque<u32>,
    /// The highest counter that was answered and then forgotten.
    floor: Option<u32>,
}

struct Entry {
    /// Of the latest message, which the next reply echoes.
    header: Header,
    encrypted: bool,
    alarm: bool,
    segment_count: u16,
    /// Of the first segment's TLVs, once it has come.
    first_hash: Option<u64>,
    heard_at: Time,
    charged_bytes: usize,
    state: State,
}

enum State {
    Assembling(Box<Assembly>),
    /// `reply_owed` holds until a resend has drawn a receipt; the sender then polls.
    Working {
        reply_owed: bool,
    },
    Bare {
        code: u8,
    },
    Answered {
        answer: Box<Split>,
        at: Time,
    },
}

impl Responder {
    pub fn new(max_request_bytes: usize) -> Responder {
        Responder { max_request_bytes, sweep_at: Time::NEVER, ..Responder::default() }
    }

    /// Takes a plain or open segment. Gives the request when it is whole, and then never again.
    pub fn handle_request(
        &mut self,
        now: Time,
        message: &Message,
    ) -> Result<Option<Incoming>, DropReason> {
        self.advance(now, message).inspect_err(|&reason| {
            let failure = Reason::for_drop(reason).expect("it has a failure code");
            self.reply_with(message, failure as u8);
        })
    }

    /// Answers a request that [`handle_request`](Responder::handle_request) gave.
    pub fn answer(&mut self, now: Time, token: Token, answer: Result<Vec<Field>, Refusal>) {
        debug_assert!(self.is_working(token), "a request is answered once");
        let Some(peer) = self.peers.get_mut(&token.sender) else { return };
        let Some(entry) = peer.entries.get_mut(&token.counter) else { return };
        let State::Working { reply_owed } = entry.state else { return };
        self.request_bytes -= std::mem::take(&mut entry.charged_bytes);
        entry.state = State::answered(now, answer, entry.encrypted);
        entry.heard_at = now;
        if reply_owed {
            self.replies.push_back(entry.reply(0));
        }
        if let State::Answered { answer, .. } = &entry.state {
            let bytes = answer.value_bytes() + size_of_val(answer.fields()) + ENTRY_BYTES;
            self.kept.insert((now, token), bytes);
            self.kept_bytes += bytes;
        }
        peer.answered.push_back(token.counter);
        if peer.answered.len() > REMEMBERED_REQUESTS {
            self.forget(Token { counter: self.peers[&token.sender].answered[0], ..token });
        }
        while self.kept_bytes > BUDGET_BYTES {
            let ((_, token), bytes) = self.kept.pop_first().expect("bytes are kept");
            self.kept_bytes -= bytes;
            self.entry(token).expect("it is kept").state = State::failed(Reason::Forgotten);
        }
    }

    /// Whether the request still awaits its answer.
    pub fn is_working(&mut self, token: Token) -> bool {
        self.entry(token).is_some_and(|entry| matches!(entry.state, State::Working { .. }))
    }

    /// Queues a reply that holds only a result, and remembers nothing.
    pub fn reply_with(&mut self, request: &Message, code: u8) {
        let header = request.header.reply(request.header.receiver);
        self.replies.push_back(Writer::new(&header).result(request.is_encrypted(), code));
    }

    pub fn poll_reply(&mut self) -> Option<Vec<u8>> {
        self.replies.pop_front()
    }

    pub fn deadline(&self) -> Time {
        self.sweep_at
    }

    pub fn handle_timeout(&mut self, now: Time) {
        if now < self.sweep_at {
            return;
        }
        // Work in hand stays charged until it is answered, which bounds what waits for it.
        self.forget_where(|_, entry| {
            now >= entry.heard_at + REMEMBER_FOR && !matches!(entry.state, State::Working { .. })
        });
        self.sweep_at = if self.peers.is_empty() { Time::NEVER } else { now + SWEEP_EVERY };
    }

    /// For a sender whose counters start afresh, and whose old messages cannot arrive.
    pub fn forget_sender(&mut self, sender: Id) {
        self.forget_where(|id, _| id == sender);
    }

    /// How many requests it holds, answered or not.
    pub fn remembered(&self) -> usize {
        self.peers.values().map(|peer| peer.entries.len()).sum()
    }

    pub fn held_bytes(&self) -> usize {
        self.request_bytes + self.kept_bytes
    }

    fn advance(&mut self, now: Time, message: &Message) -> Result<Option<Incoming>, DropReason> {
        let header = message.header;
        if !header.has(status::ENABLE) {
            self.reply_with(message, result::DONE);
            return Ok(None);
        }
        let token = Token { sender: header.sender, counter: header.counter.get() };
        if self.entry(token).is_none() {
            self.admit(now, token, message)?;
        }
        let peer = self.peers.get_mut(&token.sender).expect("it was admitted");
        let entry = peer.entries.get_mut(&token.counter).expect("it was admitted");
        if !entry.is_same_request(message) {
            return Err(DropReason::CounterReused);
        }
        let is_fetch = header.has(status::ACKNOWLEDGEMENT);
        let index = if is_fetch { header.segment_index.get() } else { 0 };
        match &mut entry.state {
            State::Assembling(_) if is_fetch => return Err(Forgotten),
            State::Assembling(assembly) if !assembly.fits(header) => return Err(Malformed),
            State::Assembling(_) if self.request_bytes > BUDGET_BYTES => return Err(ReceiverBusy),
            State::Answered { answer, .. } if index >= answer.count() => return Err(Malformed),
            State::Working { reply_owed } => *reply_owed = false,
            _ => {}
        }
        (entry.header, entry.heard_at) = (*header, now);
        if let State::Assembling(assembly) = &mut entry.state {
            entry.alarm |= header.has(status::ALARM);
            let added = assembly.add(message, self.max_request_bytes);
            let charged_bytes = assembly.held_bytes() + ENTRY_BYTES;
            self.request_bytes = self.request_bytes - entry.charged_bytes + charged_bytes;
            entry.charged_bytes = charged_bytes;
            if let Err(reason) = added {
                entry.state = State::Working { reply_owed: false };
                self.answer(now, token, Err(reason.into()));
                return Err(DropReason::TooLarge);
            }
            if assembly.is_complete() {
                let (fields, alarm) = (assembly.take_fields(), entry.alarm);
                let (header, command) = (*header, message.command);
                let first_hash = entry.first_hash.expect("the first segment has come");
                entry.state = State::Working { reply_owed: true };
                return Ok(Some(Incoming { token, header, command, alarm, first_hash, fields }));
            }
        }
        self.replies.push_back(entry.reply(index));
        Ok(None)
    }

    fn admit(&mut self, now: Time, token: Token, message: &Message) -> Result<(), DropReason> {
        let header = message.header;
        let peer = self.peers.get(&token.sender);
        let unfinished = peer.map_or(0, |peer| peer.entries.len() - peer.answered.len());
        let assembly = Assembly::new(header.segment_count.get());
        if header.has(status::ACKNOWLEDGEMENT)
            || !assembly.fits(header)
            || peer.is_some_and(|peer| peer.is_stale(token.counter))
        {
            return Err(Forgotten);
        }
        if unfinished >= MAX_UNFINISHED || self.request_bytes > BUDGET_BYTES {
            return Err(ReceiverBusy);
        }
        let entry = Entry {
            header: *header,
            encrypted: message.is_encrypted(),
            alarm: false,
            segment_count: header.segment_count.get(),
            first_hash: None,
            heard_at: now,
            charged_bytes: 0,
            state: State::Assembling(Box::new(assembly)),
        };
        self.peers.entry(token.sender).or_default().entries.insert(token.counter, entry);
        self.sweep_at = self.sweep_at.min(now + SWEEP_EVERY);
        Ok(())
    }

    fn entry(&mut self, token: Token) -> Option<&mut Entry> {
        self.peers.get_mut(&token.sender)?.entries.get_mut(&token.counter)
    }

    fn forget_where(&mut self, is_over: impl Fn(Id, &Entry) -> bool) {
        let mut tokens = Vec::new();
        for (&sender, peer) in &self.peers {
            let over = peer.entries.iter().filter(|(_, entry)| is_over(sender, entry));
            tokens.extend(over.map(|(&counter, _)| Token { sender, counter }));
        }
        tokens.into_iter().for_each(|token| self.forget(token));
    }

    fn forget(&mut self, token: Token) {
        let peer = self.peers.get_mut(&token.sender).expect("callers name an entry");
        let entry = peer.entries.remove(&token.counter).expect("callers name an entry");
        self.request_bytes -= entry.charged_bytes;
        if let State::Answered { at, .. } = entry.state {
            self.kept_bytes -= self.kept.remove(&(at, token)).expect("it is kept");
        }
        if let Some(place) = peer.answered.iter().position(|&counter| counter == token.counter) {
            peer.answered.remove(place);
            if !peer.is_stale(token.counter) {
                peer.floor = Some(token.counter);
            }
        }
        if peer.entries.is_empty() {
            self.peers.remove(&token.sender);
        }
    }
}

/// The same for each copy of a segment, although a time is brought up to date for each.
pub fn hash_fields(segment: &Message) -> u64 {
    cipher::fingerprint(segment.fields().filter(|field| field.0 != tag::TIME))
}

impl Peer {
    fn is_stale(&self, counter: u32) -> bool {
        self.floor.is_some_and(|floor| floor.wrapping_sub(counter) < STALE_COUNTER_SPAN)
    }
}

impl Entry {
    /// Tells a resend from another request with its counter, which must not get its answer.
    fn is_same_request(&mut self, message: &Message) -> bool {
        let header = message.header;
        if (self.header.command, self.encrypted) != (header.command, message.is_encrypted()) {
            return false;
        }
        if header.has(status::ACKNOWLEDGEMENT) {
            return true;
        }
        if header.segment_count != self.segment_count {
            return false;
        }
        header.segment_index != 0 || {
            let hash = hash_fields(message);
            *self.first_hash.get_or_insert(hash) == hash
        }
    }

    /// A receipt for the latest message, or once there is an answer, its segment `index`.
    fn reply(&self, index: u16) -> Vec<u8> {
        let mut header = self.header.reply(self.header.receiver);
        let code = match &self.state {
            State::Answered { answer, .. } => return answer.write(header, index),
            State::Bare { code } => *code,
            State::Assembling(_) | State::Working { .. } => {
                header.set(status::ACKNOWLEDGEMENT, true);
                header
                    .set_segment(self.header.segment_index.get(), self.header.segment_count.get());
                result::RECEIVED
            }
        };
        Writer::new(&header).result(self.encrypted, code)
    }
}

impl State {
    fn failed(reason: Reason) -> State {
        State::Bare { code: reason as u8 }
    }

    fn answered(at: Time, answer: Result<Vec<Field>, Refusal>, encrypted: bool) -> State {
        let fields = match answer {
            Ok(fields) if fields.is_empty() => return State::Bare { code: result::DONE },
            Ok(mut fields) => {
                fields.insert(0, Field::new(tag::RESULT, Bytes::from_static(&[result::DONE])));
                fields
            }
            Err(refusal) => refusal.into_fields(),
        };
        let protection = if encrypted { Protection::Full } else { Protection::Plain };
        (Split::new(fields, protection))
            .map_or_else(State::failed, |answer| State::Answered { answer: Box::new(answer), at })
    }
}
