//! The paced datagrams that await an ACK, and the reliable data that each carried.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::ack_requests::{AckRequests, Content, SLOW_PROBE, Savings};
use super::congestion::{Congestion, Departure, Sample};
use super::mtu::Mtu;
use crate::flow::{FlowKind, Span};
use crate::net::Route;
use crate::time::Time;
use crate::wire::datagram::Ask;
use crate::wire::frame::FlowId;
use crate::wire::signal::Ack;

/// Within the peer's replay window, from which its ACKs are made.
const MAX_DATAGRAMS: usize = 3500;
const MAX_ACK_DELAY: Duration = Duration::from_millis(100);
/// How long a link counts as lossy after a loss, and for how many datagrams a new one does.
const LOSS_MEMORY: Duration = Duration::from_secs(30);
const FIRST_DATAGRAMS: u64 = 64;
/// On a link that loses nothing, a smaller message is not worth an ACK of its own. If it is
/// best-effort, it is not repaired either.
pub const LARGE_BYTES: u32 = 16 << 10;
/// Where nothing gets lost, a quicker probe would only make the sender wake for its timer.
const CLEAN_PROBE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum SentFrame {
    Data(FlowKind, Span),
    Credit,
}

impl SentFrame {
    #[inline]
    fn content(self) -> Content {
        match self {
            SentFrame::Data(FlowKind::Control, _) => Content::Pressing,
            SentFrame::Data(_, span) if span.end_offset() >= LARGE_BYTES => Content::Bulk,
            SentFrame::Data(..) => Content::Messages,
            SentFrame::Credit => Content::Credit,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Acknowledged,
    Lost,
}

/// Is told what became of each frame.
pub type Report<'a> = dyn FnMut(FlowId, SentFrame, Outcome) + 'a;

struct Datagram {
    counter: u64,
    sent: Time,
    /// Zero once its outcome is known.
    bytes: u16,
    ask: Ask,
    is_mtu_probe: bool,
    frame_count: u16,
    first_frame: u32,
    departure: Departure,
}

/// What is special about the last of the datagrams that are sealed together.
#[derive(Clone, Copy, PartialEq)]
pub enum Tail {
    Plain,
    AsksForAck,
    MtuProbe,
}

/// What an ACK is judged by.
pub struct AckTimes {
    pub now: Time,
    pub hub_now: Time,
    /// How long it is known to have lain unread.
    pub waited: Duration,
    /// Round trips of datagrams that were sent before this are ignored.
    pub trusted: Time,
    /// When this end was last held up, and ACKs may have lain unread.
    pub stall: Range<Time>,
}

pub struct Flight {
    pub congestion: Congestion,
    pub mtu: Mtu,
    datagrams: VecDeque<Datagram>,
    /// With the number of the datagram among those being packed, until it is sealed.
    frames: VecDeque<(FlowId, SentFrame, u32)>,
    frames_start: u32,
    frames_sealed: u32,
    pub requests: AckRequests,
    acknowledged_end: u64,
    last_loss: Time,
    pub sent_datagrams: u64,
    pub lost_datagrams: u64,
}

impl Flight {
    pub fn new(congestion: Congestion, mtu: Mtu, savings: Savings) -> Flight {
        Flight {
            congestion,
            mtu,
            last_loss: Time::LONG_AGO,
            datagrams: VecDeque::new(),
            frames: VecDeque::new(),
            frames_start: 0,
            frames_sealed: 0,
            requests: AckRequests::new(savings),
            acknowledged_end: 0,
            sent_datagrams: 0,
            lost_datagrams: 0,
        }
    }

    #[inline]
    pub fn allowance(&self, now: Time, overdraft: u32) -> usize {
        if self.is_full() { 0 } else { self.congestion.allowance(now, overdraft) }
    }

    /// Whether it has lost datagrams lately, or has had no chance to.
    #[inline]
    pub fn may_be_lossy(&self, now: Time) -> bool {
        self.sent_datagrams < FIRST_DATAGRAMS || now < self.last_loss + LOSS_MEMORY
    }

    /// The oldest record, and the place of the next.
    #[inline]
    pub fn prefetch(&self, prefetch: impl Fn(*const u8) + Copy) {
        crate::cache::prefetch_value(self.datagrams.front(), prefetch);
        crate::cache::prefetch_next(&self.datagrams, prefetch);
    }

    pub fn is_full(&self) -> bool {
        self.datagrams.len() >= MAX_DATAGRAMS
    }

    /// Whether a lazy ACK may have to be read before there is room for more.
    #[inline]
    pub fn needs_lazy_ack(&self) -> bool {
        self.requests.awaits_lazy() && self.congestion.is_filling()
    }

    /// Notes what went into the `packed`th of the datagrams that are not sealed yet.
    #[inline]
    pub fn record_frame(&mut self, packed: u32, flow: FlowId, frame: SentFrame) {
        self.frames.push_back((flow, frame, packed));
    }

    /// Records the `packed`th datagram. `seal` is told what to ask for, and gives the counter.
    #[inline]
    pub fn record_sent(
        &mut self,
        now: Time,
        packed: u32,
        bytes: usize,
        tail: Tail,
        seal: impl FnOnce(Ask) -> u64,
    ) {
        let first_frame = self.frames_sealed;
        let unsealed = self.frames.range(first_frame.wrapping_sub(self.frames_start) as usize..);
        let frames = unsealed.take_while(|frame| frame.2 == packed).map(|frame| frame.1.content());
        let frame_count = frames.clone().count() as u16;
        self.frames_sealed = first_frame.wrapping_add(frame_count.into());
        let least = if tail == Tail::Plain { Content::Plain } else { Content::Pressing };
        let (datagram, is_clean) =
            ((frames.fold(least, Ord::max), bytes as u32), !self.may_be_lossy(now));
        let ask = self.requests.handle_sent(now, datagram, is_clean, &self.congestion);
        let (counter, bytes) = (seal(ask), bytes as u16);
        self.datagrams.push_back(Datagram {
            counter,
            sent: now,
            bytes,
            ask,
            is_mtu_probe: tail == Tail::MtuProbe,
            frame_count,
            first_frame,
            departure: self.congestion.handle_sent(now, bytes.into()),
        });
        self.sent_datagrams += 1;
    }

    /// False if the ACK is malformed.
    pub fn handle_ack(&mut self, times: AckTimes, body: &[u8], report: &mut Report) -> bool {
        let AckTimes { now, hub_now, waited, trusted, stall } = times;
        let Some((ack, ranges)) = Ack::parse(body) else { return false };
        let timed = self.datagrams.get(self.index_of(ack.asked_by.get())).filter(|datagram| {
            datagram.counter == ack.asked_by.get() && datagram.bytes > 0 && datagram.sent >= trusted
        });
        let delay = Duration::from_micros(ack.delay_micros.get().into()) + waited;
        // A long delay is measured on the peer's clock, and its error would pass for a short trip.
        if let Some(&Datagram { sent, departure, .. }) = timed
            && delay <= MAX_ACK_DELAY.min(now.since(sent))
        {
            let sample = Sample { sent, round_trip: now.since(sent) - delay, departure };
            self.congestion.handle_sample(
                now,
                hub_now,
                sample,
                stall.end.since(stall.start.max(sent)),
            );
        }
        // An ACK repeats what earlier ones said, and the oldest of its runs say nothing new.
        let oldest = self.datagrams.front().map_or(u64::MAX, |datagram| datagram.counter);
        for range in ranges.take_while(|range| *range.end() >= oldest) {
            let (start, end) = (self.index_of(*range.start()), self.index_of(range.end() + 1));
            for index in start..end {
                self.acknowledged_end =
                    self.acknowledged_end.max(self.datagrams[index].counter + 1);
                if self.settle(now, index, Outcome::Acknowledged, report) {
                    self.requests.forget_probes();
                }
            }
        }
        self.detect_losses(now, report);
        self.requests.handle_ack(self.congestion.in_flight(), self.datagrams.len());
        true
    }

    /// A datagram is lost once a later one is acknowledged and it has had time to catch up.
    pub fn detect_losses(&mut self, now: Time, report: &mut Report) {
        while let Some(oldest) = self.datagrams.front() {
            // A peer that never acknowledges must not make probes pile up.
            let crowded_out = self.datagrams.len() > 2 * MAX_DATAGRAMS;
            if oldest.bytes > 0 && !crowded_out && now < self.loss_deadline() {
                break;
            }
            let Datagram { sent, is_mtu_probe, .. } = *oldest;
            let is_lost = self.settle(now, 0, Outcome::Lost, report);
            if !is_mtu_probe {
                self.congestion.count_outcome(now, sent, is_lost);
            }
            self.remove_oldest();
        }
        self.congestion.update(now);
    }

    /// What is in flight on the old path is given up. That is no loss, on either path.
    pub fn handle_new_path(&mut self, now: Time, round_trip: Duration, report: &mut Report) {
        let lost_datagrams = self.lost_datagrams;
        while !self.datagrams.is_empty() {
            self.settle(now, 0, Outcome::Lost, report);
            self.remove_oldest();
        }
        self.lost_datagrams = lost_datagrams;
        self.requests.forget_probes();
        self.congestion.handle_new_path(now, round_trip);
        self.mtu.handle_new_path();
    }

    #[inline]
    pub fn loss_deadline(&self) -> Time {
        match self.datagrams.front() {
            Some(oldest) if oldest.counter < self.acknowledged_end => {
                oldest.sent + self.congestion.loss_delay()
            }
            _ => Time::NEVER,
        }
    }

    /// When to send an empty datagram whose ACK will show what became of the tail, or give congestion
    /// control a round trip. A stream repairs itself, so there only drops before the socket count.
    #[inline]
    pub fn probe_deadline(&self, route: &Route) -> Time {
        let for_tail = self.requests.probe_deadline(|| {
            self.congestion.probe_delay().max(match route.is_stream() {
                true => SLOW_PROBE,
                false if self.may_be_lossy(self.requests.last) => Duration::ZERO,
                false => CLEAN_PROBE,
            })
        });
        for_tail.min(self.congestion.sample_deadline(self.requests.last))
    }

    /// Those that a peer has left unacknowledged through several probes. No ACK proves them lost.
    pub fn overdue_datagrams(&self) -> u64 {
        let unsettled = self.datagrams.iter().filter(|datagram| datagram.bytes > 0);
        if self.requests.is_overdue() { unsettled.count() as u64 } else { 0 }
    }

    /// Gives back what a burst made the records grow to.
    pub fn trim(&mut self) {
        self.datagrams.shrink_to(self.datagrams.len() * 2);
        self.frames.shrink_to(self.frames.len() * 2);
    }

    #[inline]
    fn remove_oldest(&mut self) {
        let frame_count = self.datagrams.pop_front().map_or(0, |oldest| oldest.frame_count);
        self.frames.drain(..usize::from(frame_count));
        self.frames_start = self.frames_start.wrapping_add(frame_count.into());
    }

    fn index_of(&self, counter: u64) -> usize {
        self.datagrams.partition_point(|datagram| datagram.counter < counter)
    }

    /// False if its outcome was known already.
    fn settle(&mut self, now: Time, index: usize, outcome: Outcome, report: &mut Report) -> bool {
        let datagram = &mut self.datagrams[index];
        let bytes = std::mem::take(&mut datagram.bytes);
        if bytes == 0 {
            return false;
        }
        self.requests.handle_outcome(datagram.ask);
        let first = datagram.first_frame.wrapping_sub(self.frames_start) as usize;
        for &(flow, frame, _) in self.frames.range(first..first + usize::from(datagram.frame_count))
        {
            report(flow, frame, outcome);
        }
        let is_lost = outcome == Outcome::Lost;
        if datagram.is_mtu_probe {
            self.congestion.forget(bytes.into());
            self.mtu.handle_probe(now, bytes, is_lost);
            return true;
        }
        self.mtu.handle_outcome(datagram.counter, bytes, is_lost);
        if is_lost {
            self.congestion.forget(bytes.into());
            (self.lost_datagrams, self.last_loss) = (self.lost_datagrams + 1, now);
        } else {
            self.congestion.handle_acknowledged(bytes.into());
        }
        true
    }
}
