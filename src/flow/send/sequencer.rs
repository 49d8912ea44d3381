//! Decides whether a message may start, gives it its sequence, and sends again what is lost.

use super::Writer;
use super::unconfirmed::{Extent, Span, Unconfirmed};
use crate::flow::rate::{Downsampler, RateWindow};
use crate::flow::{Body, Entry, FlowDrops, MAX_GAP, Messages, Ttl, WINDOW_BYTES, cost};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::packed::Packed;
use crate::wire::qos::Qos;
use crate::wire::signal::{GapReason, Skip};

/// With [`MAX_GAP`], it keeps the sequences in flight less than 2^31 apart.
const MAX_SEQUENCE_SPREAD: u64 = 1 << 30;

/// A best-effort repair has time for one try, so it goes twice, or three times on a very lossy link.
const MOST_SPARES: u8 = 2;

pub struct Sequencer {
    pub ttl: Ttl,
    pub last_sequence: u64,
    pub downsampler: Option<Box<Downsampler>>,
    pub reliable: Option<Box<Reliable>>,
    pub unconfirmed: Option<Box<Unconfirmed>>,
    pub drops: FlowDrops,
}

pub struct Reliable {
    /// That of sequence 1.
    pub position: u64,
    credit_used: u64,
    pub credit_limit: u64,
    /// The receiver's limit, which what was queued before the grant could otherwise exceed.
    rate: Option<Box<RateWindow>>,
    /// The messages that were left out since the last one that was begun.
    pub gap: Option<(u64, GapReason)>,
    /// The receiver has asked for a pause, which ends by then.
    pub paused_until: Time,
    pub progress: Progress,
}

/// How a reliable flow's receiver is getting on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub messages: u64,
    pub bytes: u64,
    /// The last acknowledgement, or when there was first something to acknowledge.
    pub at: Time,
}

impl Reliable {
    /// False if a gap with another reason has to be sent first.
    pub fn add_gap(&mut self, count: u64, reason: GapReason) -> bool {
        let (total, same) = self.gap.get_or_insert((0, reason));
        *total += if *same == reason { count } else { 0 };
        *same == reason
    }

    /// Takes a message's credit, if it has both that and its turn.
    #[inline]
    fn admit(&mut self, origin: Time, length: usize, now: Time) -> bool {
        let is_admitted = self.credit_used < self.credit_limit
            && self.rate.as_mut().is_none_or(|rate| rate.admit_in_turn(origin, now));
        self.credit_used += if is_admitted { cost(length) } else { 0 };
        is_admitted
    }
}

impl Sequencer {
    pub fn new(grant: &Qos) -> Sequencer {
        let reliable = || Reliable {
            position: 1,
            credit_used: 0,
            credit_limit: WINDOW_BYTES,
            rate: grant.max_rate_hz.map(|_| Box::new(RateWindow::policing(grant))),
            gap: None,
            paused_until: Time::LONG_AGO,
            progress: Progress::default(),
        };
        Sequencer {
            ttl: Ttl::new(grant.ttl),
            last_sequence: 0,
            downsampler: None,
            reliable: grant.is_reliable().then(|| Box::new(reliable())),
            unconfirmed: None,
            drops: FlowDrops::default(),
        }
    }

    /// The oldest span of which some is unconfirmed.
    #[inline]
    pub fn oldest(&self) -> Option<&Span> {
        Some(&self.unconfirmed.as_ref()?.records().front()?.span)
    }

    /// Whether there is credit for more, though perhaps not yet the turn.
    #[inline]
    pub fn has_credit(&self) -> bool {
        self.reliable.as_ref().is_none_or(|it| it.credit_used < it.credit_limit)
            && self
                .oldest()
                .is_none_or(|it| self.last_sequence - it.sequence <= MAX_SEQUENCE_SPREAD)
    }

    /// Writes runs, each with its origin and time of arrival, for as long as their messages may go
    /// whole. The first message has `index`. Gives how many it is done with.
    #[inline(always)]
    pub fn send_whole<'a>(
        &mut self,
        index: u64,
        runs: impl Iterator<Item = (Time, Time, Messages<'a>)>,
        out: &mut Writer,
    ) -> u32 {
        let (first, mut count, mut spans) = (self.last_sequence + 1, 0, 0);
        'runs: for (origin, arrived, mut messages) in runs {
            while let Some(bytes) = messages.next() {
                let length = bytes.len();
                if !out.fits(length)
                    || !out.has_room(length)
                    || self.ttl.has_expired(origin, out.now)
                    || self.reliable.as_mut().is_some_and(|it| !it.admit(origin, length, out.now))
                {
                    break 'runs;
                }
                let (index, sequence) = (index + u64::from(count), self.last_sequence + 1);
                if self.downsampler.as_mut().is_some_and(|it| !it.admit(origin)) {
                    self.drops.count(out.ledger, DropReason::Downsampled, 1);
                    count += 1;
                    continue;
                }
                out.message(sequence, origin, bytes);
                let (more, more_cost) = self.send_more(&mut messages.packed, out);
                let (sent, cost) = (1 + more, (cost(length) + more_cost) as u32);
                out.count_sent(arrived, sent);
                self.last_sequence += u64::from(sent);
                count += sent;
                if self.reliable.is_none() {
                    continue;
                }
                match out.open_span().filter(|_| spans > 0) {
                    Some(Span { extent: Extent::Messages(before), cost: total, .. }) => {
                        (*before, *total) = (*before + sent, *total + cost)
                    }
                    _ => {
                        out.track(Span { index, sequence, extent: Extent::Messages(sent), cost });
                        spans += 1;
                    }
                }
            }
        }
        if spans > 0 {
            let span = Span { index, sequence: first, extent: Extent::Messages(count), cost: 0 };
            self.unconfirmed.get_or_insert_default().push(span, spans);
        } else if let Some(unconfirmed) =
            self.unconfirmed.as_mut().filter(|_| self.reliable.is_none())
        {
            // These will arrive first, and the receiver then drops what is older.
            unconfirmed.forget_before(if self.last_sequence >= first { first } else { 0 });
        }
        count
    }

    /// Sends the messages that can follow the last one with no decision for each.
    #[inline(always)]
    fn send_more(&mut self, rest: &mut Packed, out: &mut Writer) -> (u32, u64) {
        if rest.0.is_empty() || !out.makes_runs() || self.downsampler.is_some() {
            return (0, 0);
        }
        match self.reliable.as_deref_mut() {
            None => out.extend_run(rest, u64::MAX),
            Some(Reliable { rate: Some(_), .. }) => (0, 0),
            Some(Reliable { credit_used, credit_limit, .. }) => {
                let (count, cost) = out.extend_run(rest, credit_limit.saturating_sub(*credit_used));
                *credit_used += cost;
                (count, cost)
            }
        }
    }

    /// Begins a message that goes in fragments. False if it has no credit or turn yet.
    pub fn open(&mut self, index: u64, entry: &Entry, length: u32, out: &mut Writer) -> bool {
        if self
            .reliable
            .as_mut()
            .is_some_and(|it| !it.admit(entry.origin, length as usize, out.now))
        {
            return false;
        }
        self.downsampler.iter_mut().for_each(|it| _ = it.admit(entry.origin));
        self.last_sequence += 1;
        out.count_sent(entry.arrived, 1);
        let extent = Extent::Fragment { offset: 0, length };
        let span = Span { index, sequence: self.last_sequence, extent, cost: 0 };
        self.unconfirmed.get_or_insert_default().push(span, 1);
        true
    }

    /// Writes the gap that waits, or as much as one skip may stand for. False if there is no room.
    pub fn send_gap(&mut self, index: u64, out: &mut Writer) -> bool {
        let Some(reliable) = &mut self.reliable else { return true };
        let Some((left, reason)) = reliable.gap else { return true };
        if !out.has_room(size_of::<Skip>()) {
            return false;
        }
        let count = left.min(MAX_GAP.into());
        reliable.gap = (left > count).then_some((left - count, reason));
        reliable.credit_used += cost(0);
        let extent = Extent::Skip(count as u32, reason);
        let span = Span { index, sequence: self.last_sequence + 1, extent, cost: cost(0) as u32 };
        self.last_sequence += count;
        out.skip(span.sequence, count as u32, reason, None);
        out.track(span);
        self.unconfirmed.get_or_insert_default().push(span, 1);
        true
    }

    /// Why a message that has been begun is not worth finishing, if it is not.
    #[inline]
    pub fn is_void(&self, entry: &Entry, body: Body, now: Time) -> Option<GapReason> {
        body.abandoned().or(self.ttl.has_expired(entry.origin, now).then_some(GapReason::Expired))
    }

    /// Writes one frame of a span that was lost, and puts the rest back. False if there is no room.
    pub fn resend(
        &mut self,
        (mut span, copy): (Span, u8),
        message: Option<(&Entry, Body)>,
        out: &mut Writer,
    ) -> bool {
        if copy == MOST_SPARES && !out.link.is_very_lossy {
            return true;
        }
        let is_spare = copy > 0;
        let void = message.and_then(|(entry, body)| self.is_void(entry, body, out.now));
        let unconfirmed = self.unconfirmed.as_mut().expect("it has a span to send again");
        if void.is_some() && self.reliable.is_none() {
            unconfirmed.forget_before(span.sequence + 1);
            return true;
        }
        let mut split_off = |rest: Span| {
            unconfirmed.put_back(rest, copy);
            if !is_spare {
                unconfirmed.add_span(rest.sequence);
            }
        };
        if let Extent::Messages(count @ 2..) = span.extent {
            let (index, sequence) = (span.index + 1, span.sequence + 1);
            split_off(Span { index, sequence, extent: Extent::Messages(count - 1), ..span });
            (span.extent, span.cost) = (Extent::Messages(1), 0);
        }
        let is_written = match (span.extent, message, void) {
            (Extent::Skip(..), ..) | (_, _, Some(_)) if !out.has_room(size_of::<Skip>()) => false,
            (Extent::Skip(count, reason), ..) => {
                out.skip(span.sequence, count, reason, None);
                true
            }
            (_, Some((_, body)), Some(reason)) => {
                out.skip(span.sequence, 1, reason, Some(body.message_bytes()));
                true
            }
            (Extent::Messages(_), Some((entry, Body::Whole(bytes))), _)
                if out.fits(bytes.len()) =>
            {
                out.has_room(bytes.len()) && {
                    out.message(span.sequence, entry.origin, bytes);
                    true
                }
            }
            // A message that went whole needs fragments if its path has narrowed since.
            (extent, Some((entry, body)), _) => {
                let (offset, left) = match extent {
                    Extent::Fragment { offset, length } => (offset, length),
                    _ => (0, body.message_bytes()),
                };
                out.fragment_length(left).is_some_and(|length| {
                    if length < left {
                        let extent =
                            Extent::Fragment { offset: offset + length, length: left - length };
                        split_off(Span { extent, cost: 0, ..span });
                    }
                    span.extent = Extent::Fragment { offset, length };
                    out.fragment(span.sequence, entry.origin, body, offset..offset + length);
                    true
                })
            }
            (_, None, _) => unreachable!("a message stays until all of it is confirmed"),
        };
        if !is_written {
            unconfirmed.put_back(span, copy);
        } else if !is_spare {
            out.track(span);
        }
        is_written
    }

    pub fn handle_acknowledged(&mut self, now: Time, span: Span) {
        let Some(unconfirmed) = &mut self.unconfirmed else { return };
        let is_done = unconfirmed.settle(span.sequence);
        let Some(Reliable { progress, .. }) = self.reliable.as_deref_mut() else {
            // The receiver has dropped what is older.
            return unconfirmed.forget_before(if is_done { span.sequence } else { 0 });
        };
        progress.messages += match span.extent {
            Extent::Messages(count) => count.into(),
            _ => u64::from(is_done),
        };
        (progress.bytes, progress.at) = (progress.bytes + u64::from(span.cost), now);
    }

    pub fn handle_lost(&mut self, span: Span) {
        let spares = if self.reliable.is_none() { MOST_SPARES } else { 0 };
        self.unconfirmed.iter_mut().for_each(|it| it.handle_lost(span, spares));
    }
}
