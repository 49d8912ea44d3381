//! Keeps few messages open at once, so that those that are begun get finished.
//!
//! A message that goes in fragments needs a slot. A priority has one slot for each range of sizes,
//! and separate ones for reliable messages, so a message waits only for others that are like it.

use std::collections::VecDeque;

use crate::flow::{FlowKind, Outbound};
use crate::wire::frame::{FlowId, MAX_MESSAGE_BYTES};

/// Where each range of sizes but the last ends.
const RANGES: [usize; 3] = [16 << 10, 256 << 10, 4 << 20];
/// The messages that a connection may have begun before they had all come. Each lets go of its slot
/// while it waits for more, so they need a bound of their own.
const INCOMPLETE_BYTES: usize = MAX_MESSAGE_BYTES;

pub fn size_range(bytes: usize) -> usize {
    RANGES.partition_point(|&end| end < bytes)
}

pub const SIZE_RANGES: usize = RANGES.len() + 1;

#[derive(Default)]
pub struct Slots {
    all: Vec<Slot>,
    incomplete: Vec<(FlowId, u32)>,
}

struct Slot {
    key: u8,
    is_taken: bool,
    /// It may list flows that wait for it no longer.
    line: VecDeque<FlowId>,
}

impl Slots {
    /// Whether the flow may begin its message. If it has to wait for the slot, it is put in line.
    pub fn claim(&mut self, flow: &mut Outbound, bytes: u32, is_complete: bool) -> bool {
        // These are too few, or their messages too small, to crowd each other.
        if matches!(flow.kind, FlowKind::Command | FlowKind::Control) {
            return true;
        }
        let begun: usize = self.incomplete.iter().map(|it| it.1 as usize).sum();
        if !is_complete && begun + bytes as usize > INCOMPLETE_BYTES {
            return false;
        }
        let group = flow.priority as usize * 2 + usize::from(flow.kind.is_reliable());
        let key = (group * SIZE_RANGES + size_range(bytes as usize)) as u8;
        if flow.slot != Some(key) {
            self.release(flow);
            let slot = self.slot(key);
            if slot.is_taken || !slot.line.is_empty() {
                if flow.awaited_slot.replace(key) != Some(key) {
                    slot.line.push_back(flow.id);
                }
                return false;
            }
            (slot.is_taken, flow.slot, flow.awaited_slot) = (true, Some(key), None);
        }
        true
    }

    pub fn handle_opened_incomplete(&mut self, flow: FlowId, bytes: u32) {
        self.incomplete.push((flow, bytes));
    }

    /// Its message is at an end.
    pub fn handle_finished(&mut self, flow: &mut Outbound) {
        self.incomplete.retain(|it| it.0 != flow.id);
        self.release(flow);
    }

    #[inline]
    pub fn release(&mut self, flow: &mut Outbound) {
        if let Some(key) = flow.slot.take() {
            self.slot(key).is_taken = false;
        }
    }

    /// The first in line for a slot that is free.
    #[inline]
    pub fn poll_line(&mut self) -> Option<(FlowId, u8)> {
        let mut free = self.all.iter_mut().filter(|slot| !slot.is_taken);
        free.find_map(|slot| Some((slot.line.pop_front()?, slot.key)))
    }

    /// Gives it the slot that it was in line for, if it still waits for that.
    pub fn grant(&mut self, flow: &mut Outbound, key: u8) {
        if flow.awaited_slot.take_if(|awaited| *awaited == key).is_some() {
            (self.slot(key).is_taken, flow.slot) = (true, Some(key));
        }
    }

    pub fn trim(&mut self) {
        self.all.retain(|slot| slot.is_taken || !slot.line.is_empty());
        self.all.shrink_to_fit();
        self.incomplete.shrink_to_fit();
    }

    fn slot(&mut self, key: u8) -> &mut Slot {
        let index = self.all.iter().position(|slot| slot.key == key).unwrap_or_else(|| {
            self.all.push(Slot { key, is_taken: false, line: VecDeque::new() });
            self.all.len() - 1
        });
        &mut self.all[index]
    }
}
