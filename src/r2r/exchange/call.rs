//! One request under way: which segments are unanswered, when to resend, and the answer so far.

use std::time::Duration;

use super::readings::check_answer;
use super::segments::{Assembly, Split};
use super::{Field, Refusal, RequestError, Ticket};
use crate::r2r::drops::DropReason;
use crate::r2r::profile::{
    FIRST_RESEND_AFTER, SEGMENT_SPAN, SEGMENT_WINDOW, STALL_LIMIT, WORK_LIMIT, status,
};
use crate::r2r::wire::{Header, Message, Writer};
use crate::r2r::{Command, Reason, tag};
use crate::time::Time;

const MIN_RESEND_AFTER: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const MAX_ROUND_TRIP: Duration = Duration::from_secs(2);
/// A receiver that is still at work is asked again after as long as it has taken, within these.
const LEAST_POLL_GAP: Duration = Duration::from_millis(25);
const MOST_POLL_GAP: Duration = Duration::from_millis(250);

pub type Outcome = Result<Vec<Field>, RequestError>;

pub struct Call {
    pub ticket: Ticket,
    pub header: Header,
    pub request: Split,
    pub encrypted: bool,
    pub over_tcp: bool,
    pub round_trip: Option<Duration>,
    /// Requests to the same receiver that started since this one last made progress.
    pub overtakes: usize,
    pub wake_at: Time,
    pub was_sent: bool,
    /// When the time that starts the request was right.
    pub stamped_at: Option<Time>,
    phase: Phase,
    /// The first segment of this phase that was never sent.
    next_index: u16,
    /// In order of index.
    unanswered: Vec<Unanswered>,
    progress_at: Time,
    /// The last failure that a resend might cure.
    last_refusal: Option<Refusal>,
}

enum Phase {
    Sending,
    /// The receiver has it all, and is at work.
    Waiting {
        since: Time,
    },
    Fetching(Assembly),
}

struct Unanswered {
    index: u16,
    sends: u16,
    first_sent_at: Time,
    due_at: Time,
}

/// How many of a request's segments have arrived.
pub struct Progress {
    pub arrived: u16,
    pub segments: u16,
}

pub enum Step {
    Send(Vec<u8>),
    Sleep(Time),
    Fail(RequestError),
}

impl Call {
    pub fn new(ticket: Ticket, header: Header, request: Split, encrypted: bool) -> Call {
        Call {
            ticket,
            header,
            request,
            encrypted,
            over_tcp: false,
            round_trip: None,
            overtakes: 0,
            wake_at: Time::NEVER,
            was_sent: false,
            stamped_at: None,
            phase: Phase::Sending,
            next_index: 0,
            unanswered: Vec::new(),
            progress_at: Time::NEVER,
            last_refusal: None,
        }
    }

    pub fn progress(&self) -> Progress {
        let segments = self.request.count();
        let is_sending = matches!(self.phase, Phase::Sending);
        let arrived =
            if is_sending { self.next_index - self.unanswered.len() as u16 } else { segments };
        Progress { arrived, segments }
    }

    /// `header` is this call's, with the sender's present ID and permission.
    pub fn step(&mut self, now: Time, mut header: Header, resend_limit: u8) -> Step {
        self.progress_at = self.progress_at.min(now);
        let Some(slot) = self.due_segment(now) else {
            return Step::Sleep(self.unanswered.iter().map(|it| it.due_at).min().unwrap_or(now));
        };
        let resend_after = self.resend_after(self.unanswered[slot].sends);
        let segment = &mut self.unanswered[slot];
        let overdue = matches!(self.phase, Phase::Waiting { since } if now > since + WORK_LIMIT);
        if segment.sends > resend_limit.into() || now > self.progress_at + STALL_LIMIT || overdue {
            // That refusal stopped the last copy, but perhaps not those before it.
            let unsure =
                |last: Refusal| Refusal::new(last.reason, "it may or may not have run").into();
            return Step::Fail(self.last_refusal.take().map_or(RequestError::GaveUp, unsure));
        }
        header.set_resends(segment.sends as u8);
        segment.sends += 1;
        segment.due_at = now + resend_after;
        self.was_sent = true;
        if let Some(stamped_at) = &mut self.stamped_at {
            self.request.advance_time(now.micros() - std::mem::replace(stamped_at, now).micros());
        }
        let answer_count = match &self.phase {
            Phase::Sending => return Step::Send(self.request.write(header, segment.index)),
            Phase::Waiting { .. } => 1,
            Phase::Fetching(answer) => answer.count(),
        };
        header.set(status::ACKNOWLEDGEMENT, true);
        header.set_segment(segment.index, answer_count);
        let writer = Writer::new(&header);
        let writer = if self.encrypted { writer.envelope(tag::FULLY_ENCRYPTED) } else { writer };
        Step::Send(writer.finish())
    }

    /// Takes a reply that carries this call's counter, and gives the outcome once there is one.
    pub fn handle_reply(
        &mut self,
        now: Time,
        reply: &Message,
        max_bytes: usize,
    ) -> Result<Option<Outcome>, DropReason> {
        let header = reply.header;
        let is_genuine = reply.is_encrypted() || !self.encrypted;
        if header.has(status::WHOLE) && !header.has(status::ACKNOWLEDGEMENT) {
            let value = reply.field(tag::RESULT).ok_or(DropReason::Malformed)?;
            // Fields may follow this one failure, so it is read as an answer.
            if let Err(refusal) = Refusal::check(value)
                && refusal.reason != Reason::UnsupportedTag
            {
                return self.handle_refusal(now, refusal, is_genuine);
            }
        }
        if !is_genuine || header.sender != self.header.receiver {
            return Err(DropReason::UnaskedReply);
        }
        self.over_tcp |= header.has(status::OVER_TCP);
        if header.has(status::ACKNOWLEDGEMENT) {
            self.handle_receipt(now, header);
            return Ok(None);
        }
        if !matches!(self.phase, Phase::Fetching(_)) {
            if header.segment_index != 0 {
                return Err(DropReason::UnaskedReply);
            }
            if self.request.count() == 1 {
                self.note_answered(now, header);
            }
            self.note_progress(now);
            self.unanswered.clear();
            self.next_index = 1;
            self.phase = Phase::Fetching(Assembly::new(header.segment_count.get()));
        } else if !self.note_answered(now, header) {
            return Ok(None);
        }
        let Phase::Fetching(answer) = &mut self.phase else { unreachable!("set above") };
        let added =
            if answer.fits(header) { answer.add(reply, max_bytes) } else { Err(Reason::Malformed) };
        if let Err(reason) = added {
            return Ok(Some(Err(reason.into())));
        }
        let fields = answer.is_complete().then(|| answer.take_fields());
        Ok(fields.map(|fields| self.read_answer(fields).map_err(Into::into)))
    }

    fn read_answer(&self, mut fields: Vec<Field>) -> Result<Vec<Field>, Refusal> {
        if fields.first().is_none_or(|field| field.tag != tag::RESULT) {
            return Err(Reason::Malformed.into());
        }
        let is_retrieve =
            self.header.command == Command::Retrieve as u8 && self.header.has(status::ENABLE);
        let Err(refusal) = Refusal::check(&fields.remove(0).value) else {
            if is_retrieve {
                check_answer(self.request.fields(), &fields)?;
            }
            return Ok(fields);
        };
        if let [Field { tag: tag::MISSING, .. }, readings @ ..] = &fields[..]
            && is_retrieve
        {
            check_answer(self.request.fields(), readings)?;
            return Err(Refusal { rest: fields, ..refusal });
        }
        Err(refusal)
    }

    fn handle_refusal(
        &mut self,
        now: Time,
        refusal: Refusal,
        is_genuine: bool,
    ) -> Result<Option<Outcome>, DropReason> {
        let is_first_try = matches!(self.phase, Phase::Sending)
            && self.progress().arrived == 0
            && self.unanswered.iter().all(|segment| segment.sends <= 1);
        match refusal.reason {
            // Only the first resend is at once, or a lasting fault would use them all up in a burst.
            Reason::DecryptionError => {
                if let [segment @ Unanswered { sends: 1, .. }] = &mut self.unanswered[..] {
                    segment.due_at = now;
                }
            }
            Reason::NotLoggedIn => return Ok(None),
            _ if !is_genuine => return Err(DropReason::UnaskedReply),
            Reason::Busy => {}
            // An earlier copy may have run, and the receiver may be back in time to say so.
            Reason::ReceiverOffline if !is_first_try => {}
            _ => return Ok(Some(Err(refusal.into()))),
        }
        self.last_refusal = Some(refusal);
        Ok(None)
    }

    fn handle_receipt(&mut self, now: Time, header: &Header) {
        let since = match self.phase {
            Phase::Sending => {
                self.note_answered(now, header);
                if !self.unanswered.is_empty() || self.next_index < self.request.count() {
                    return;
                }
                self.phase = Phase::Waiting { since: now };
                now
            }
            Phase::Waiting { since } => {
                self.note_progress(now);
                since
            }
            Phase::Fetching(_) => return,
        };
        let due_at = now + now.since(since).clamp(LEAST_POLL_GAP, MOST_POLL_GAP);
        self.unanswered = vec![Unanswered { index: 0, sends: 0, first_sent_at: due_at, due_at }];
    }

    /// Ends the segment that a reply answers, if it is still out.
    fn note_answered(&mut self, now: Time, reply: &Header) -> bool {
        let Some(slot) = self.unanswered.iter().position(|it| reply.segment_index == it.index)
        else {
            return false;
        };
        let segment = self.unanswered.remove(slot);
        // Over UDP the echoed count tells which copy was answered.
        if segment.sends == 1 || (reply.retransmissions == 0 && !self.over_tcp) {
            let sample = now.since(segment.first_sent_at).min(MAX_ROUND_TRIP);
            self.round_trip = Some(self.round_trip.map_or(sample, |old| (old * 7 + sample) / 8));
        }
        self.note_progress(now);
        true
    }

    fn note_progress(&mut self, now: Time) {
        self.progress_at = now;
        self.overtakes = 0;
        self.last_refusal = None;
    }

    /// A segment that is due again, or else a new one if the window has room.
    fn due_segment(&mut self, now: Time) -> Option<usize> {
        if let Some(slot) = self.unanswered.iter().position(|segment| segment.due_at <= now) {
            return Some(slot);
        }
        let count = match &self.phase {
            Phase::Sending => self.request.count(),
            Phase::Waiting { .. } => 0,
            Phase::Fetching(answer) => answer.count(),
        };
        let index = self.next_index;
        if index >= count || self.unanswered.len() >= SEGMENT_WINDOW {
            return None;
        }
        if self.unanswered.first().is_some_and(|it| usize::from(index - it.index) >= SEGMENT_SPAN) {
            return None;
        }
        self.next_index += 1;
        self.unanswered.push(Unanswered { index, sends: 0, first_sent_at: now, due_at: now });
        Some(self.unanswered.len() - 1)
    }

    fn resend_after(&self, sends: u16) -> Duration {
        // TCP repairs its own losses, so a resend there is only for a drop further on.
        let least = if self.over_tcp { FIRST_RESEND_AFTER } else { MIN_RESEND_AFTER };
        let first = self.round_trip.map_or(FIRST_RESEND_AFTER, |trip| (trip * 2).max(least));
        (first * (1 << sends.min(5))).min(MAX_BACKOFF).max(first)
    }
}
