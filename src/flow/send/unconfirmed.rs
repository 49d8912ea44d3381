//! What a flow has sent and may have to send again.

use std::collections::VecDeque;

use crate::wire::signal::GapReason;

/// What one datagram carried of a flow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub(super) index: u64,
    pub(super) sequence: u64,
    pub(super) extent: Extent,
    /// For the measure of a subscriber's progress.
    pub(super) cost: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Extent {
    Messages(u32),
    Fragment { offset: u32, length: u32 },
    Skip(u32, GapReason),
}

/// Messages that were begun together, one large message, or a skip.
pub(super) struct Record {
    pub span: Span,
    /// How many of its spans are in flight, wait to go again, or are still being written.
    pub spans: u32,
}

#[derive(Default)]
pub struct Unconfirmed {
    /// In order of sequence. The first has spans left, or is kept.
    records: VecDeque<Record>,
    /// Oldest first, since a receiver that is short of memory takes nothing else. Each with the
    /// number of its copy. No one waits for any but copy 0.
    resend: VecDeque<(Span, u8)>,
    /// If set, what has been acknowledged stays too, from this sequence on.
    pub(super) kept_from: Option<u64>,
}

impl Span {
    /// How far into its message a fragment reaches, or 0 for whole messages.
    #[inline]
    pub fn end_offset(&self) -> u32 {
        if let Extent::Fragment { offset, length } = self.extent { offset + length } else { 0 }
    }

    fn position(&self) -> (u64, u32) {
        (self.sequence, if let Extent::Fragment { offset, .. } = self.extent { offset } else { 0 })
    }
}

impl Record {
    fn end_sequence(&self) -> u64 {
        match self.span.extent {
            Extent::Messages(count) | Extent::Skip(count, _) => {
                self.span.sequence + u64::from(count)
            }
            Extent::Fragment { .. } => self.span.sequence + 1,
        }
    }

    /// The index after its last message.
    pub fn end(&self) -> u64 {
        self.span.index
            + match self.span.extent {
                Extent::Messages(count) => count.into(),
                Extent::Fragment { .. } => 1,
                Extent::Skip(..) => 0,
            }
    }
}

impl Unconfirmed {
    #[inline]
    pub(super) fn records(&self) -> &VecDeque<Record> {
        &self.records
    }

    #[inline]
    pub(super) fn push(&mut self, span: Span, spans: u32) {
        self.records.push_back(Record { span, spans });
    }

    /// Another span of the record with this sequence is under way.
    #[inline]
    pub(super) fn add_span(&mut self, sequence: u64) {
        self.find(sequence).into_iter().for_each(|record| record.spans += 1);
    }

    /// One of its spans is done with. True if that was its last.
    #[inline]
    pub(super) fn settle(&mut self, sequence: u64) -> bool {
        let is_done = self.find(sequence).is_some_and(|record| {
            record.spans -= 1;
            record.spans == 0
        });
        self.forget_before(0);
        is_done
    }

    /// Gives up the records before this sequence.
    #[inline]
    pub(super) fn forget_before(&mut self, sequence: u64) {
        let is_kept = |it: &Record| self.kept_from.is_some_and(|from| it.end_sequence() > from);
        while let Some(first) = self.records.front()
            && ((first.spans == 0 && !is_kept(first)) || first.span.sequence < sequence)
        {
            self.records.pop_front();
        }
    }

    pub(super) fn handle_lost(&mut self, span: Span, spares: u8) {
        if self.find(span.sequence).is_some() {
            let place = self.resend.partition_point(|(it, _)| it.position() <= span.position());
            (0..=spares).rev().for_each(|copy| self.resend.insert(place, (span, copy)));
        }
    }

    #[inline]
    pub(super) fn next_resend(&mut self) -> Option<(Span, u8)> {
        while let Some((span, copy)) = self.resend.pop_front() {
            if self.find(span.sequence).is_some() {
                return Some((span, copy));
            }
        }
        None
    }

    /// For what did not fit.
    pub(super) fn put_back(&mut self, span: Span, copy: u8) {
        self.resend.push_front((span, copy));
    }

    #[inline]
    fn find(&mut self, sequence: u64) -> Option<&mut Record> {
        let after = self.records.partition_point(|record| record.span.sequence <= sequence);
        self.records.get_mut(after.checked_sub(1)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_loss_is_sent_again_first() {
        let span = |(sequence, offset)| {
            let extent = Extent::Fragment { offset, length: 500 };
            Span { index: sequence, sequence, extent, cost: 0 }
        };
        let mut unconfirmed = Unconfirmed::default();
        (1..=2).for_each(|sequence| unconfirmed.push(span((sequence, 0)), 2));
        for position in [(2, 0), (1, 500), (2, 500), (1, 0)] {
            unconfirmed.handle_lost(span(position), 0);
        }
        let resent = std::iter::from_fn(|| Some(unconfirmed.next_resend()?.0.position()));
        assert_eq!(Vec::from_iter(resent), [(1, 0), (1, 500), (2, 0), (2, 500)]);
    }
}
