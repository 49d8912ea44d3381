//! Judges each delivery against the truth, which every payload carries within it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use flowhub::time::Time;
use flowhub::{CloseReason, Credential, FlowClose, FlowInfo, Gap, Message, Role};

use crate::apps::Writer;

pub const SMALLEST_PAYLOAD: usize = 24;

/// Who published a message, as which of theirs, and when in true time.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub writer: usize,
    pub number: u64,
    pub published: Time,
}

impl Stamp {
    pub fn payload(&self, bytes: usize) -> Vec<u8> {
        let head = [self.writer as u64, self.number, self.published.nanos() as u64]
            .map(u64::to_le_bytes)
            .concat();
        // Its period is odd, so that a fragment in the wrong place shows.
        let mut payload = [&head[..], &[0xa5; 7]].concat().repeat(bytes / 31 + 1);
        payload.truncate(bytes.max(SMALLEST_PAYLOAD));
        payload
    }

    fn read(payload: &[u8]) -> Stamp {
        let word = |index: usize| u64::from_le_bytes(payload[index * 8..][..8].try_into().unwrap());
        let stamp = Stamp {
            writer: word(0) as usize,
            number: word(1),
            published: Time::from_nanos(word(2) as i64),
        };
        assert!(stamp.payload(payload.len()) == payload, "a damaged message was delivered");
        stamp
    }
}

/// One subscription's view.
#[derive(Default)]
pub struct Oracle {
    last_numbers: HashMap<usize, u64>,
    /// By flow name: the gaps since its last message, as the fewest and most that they explain.
    excused: HashMap<Arc<str>, (u64, u64)>,
    /// For a name with several writers: counted gaps that may be those of one that is not heard now.
    unclaimed: HashMap<Arc<str>, u64>,
}

impl Oracle {
    pub fn handle_gap(&mut self, gap: &Gap) {
        let (fewest, most) = self.excused.entry(gap.flow.name.clone()).or_default();
        *fewest += gap.count.unwrap_or(0);
        *most = most.saturating_add(gap.count.unwrap_or(u64::MAX));
    }

    /// Any number of the flow's messages may be missing before its next.
    pub fn excuse(&mut self, flow: &FlowInfo) {
        self.excused.entry(flow.name.clone()).or_default().1 = u64::MAX;
    }

    /// A hub that is cut off from a latched flow's publisher serves the last value that it has, as a
    /// flow of one message. The live flow that follows starts at its own last value.
    pub fn handle_close(&mut self, flow: &FlowInfo, close: &FlowClose) {
        if flow.qos.latched
            && (close.reason, close.final_sequence) == (CloseReason::PublisherStopped, Some(1))
        {
            self.excuse(flow);
        }
    }

    pub fn judge(
        &mut self,
        now: Time,
        message: &Message,
        reader: &Credential,
        writers: &[Writer],
    ) -> Stamp {
        let (stamp, flow) = (Stamp::read(&message.payload), &message.flow);
        let writer = &writers[stamp.writer];
        assert_eq!(
            (&*flow.name, &*flow.publisher),
            (&*writer.name, &*writer.identity),
            "a message was delivered on the wrong flow"
        );
        let is_under = |identity: &str| flow.name.starts_with(&format!("/{identity}/"));
        let may_read = reader.role != Role::Robot
            || is_under(&reader.name)
            || is_under("fleet")
            || flow.name.contains("/shared/");
        let may_write = writer.role == Role::Operator
            || (writer.role == Role::Robot
                && is_under(&writer.identity)
                && !flow.name.ends_with("/cmd_vel"));
        assert!(
            may_read && may_write,
            "an unauthorised message was delivered on {} to {}",
            flow.name,
            reader.name
        );

        let age = now.since(stamp.published);
        let ttl =
            [writer.qos.ttl, flow.qos.ttl].into_iter().flatten().min().unwrap_or(Duration::MAX);
        assert!(age <= ttl, "a stale message was delivered on {}: {age:?} old", flow.name);
        assert!(
            message.age + age / 2000 + Duration::from_micros(1) >= age,
            "an age of {age:?} was given as {:?}",
            message.age
        );

        let (mut fewest, mut most) = self.excused.remove(&flow.name).unwrap_or_default();
        if most > 0 && writers.iter().filter(|it| it.name == writer.name).count() > 1 {
            let unclaimed = self.unclaimed.entry(flow.name.clone()).or_default();
            most = most.saturating_add(*unclaimed);
            *unclaimed += std::mem::take(&mut fewest);
        }
        if let Some(last) = self.last_numbers.insert(stamp.writer, stamp.number) {
            // A latched value comes again with each new flow.
            let is_kept = stamp.number + u64::from(flow.qos.keep_last) > last;
            let is_repeat = flow.qos.latched && is_kept && (most > 0 || message.sequence == 1);
            assert!(
                stamp.number > last || is_repeat,
                "a duplicate or out-of-order message was delivered on {}: {} after {last}",
                flow.name,
                stamp.number
            );
            let missed = stamp.number.saturating_sub(last + 1);
            if let Some(unclaimed) = self.unclaimed.get_mut(&flow.name) {
                most = most.max(*unclaimed);
                *unclaimed -= missed.min(*unclaimed);
            }
            let is_explained = missed <= most && (missed >= fewest || most == u64::MAX);
            assert!(
                !flow.qos.is_reliable() || is_explained,
                "{missed} of {} went missing before {}, with gaps of {fewest} to {most}",
                flow.name,
                stamp.number
            );
        }
        stamp
    }
}
