//! A recording's messages in the order of their log times, in bounded memory.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::block::{BlockReader, Item};
use super::file::check_damage;
use super::{ReadError, Recording};

/// The most that is held to put overlapping blocks in order. Past it, order gives way.
const HELD_BYTES: usize = 256 << 20;

/// One message. Those with the same log time keep their order in the file.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// Nanoseconds, usually since 1970.
    pub log_time: u64,
    /// Its block's offset, and its number among those read.
    place: (u64, u64),
    pub channel: u16,
    /// The length of the payload in the file.
    pub bytes: u64,
    /// Empty if the message is larger than a flow can carry.
    pub payload: Vec<u8>,
}

impl Entry {
    fn cost(&self) -> usize {
        size_of::<Entry>() + self.payload.len()
    }
}

/// What a timeline could not give as it should.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Omissions {
    pub damaged_chunks: u64,
    /// Where the first damage was met, and what it is.
    pub first_damage: Option<String>,
    /// Messages whose channel or schema record is missing.
    pub undescribed: u64,
    /// Messages that were given after a later one.
    pub out_of_order: u64,
}

pub struct Timeline<'a> {
    recording: &'a Recording,
    next_block: usize,
    /// The block that is partly read, and its offset.
    reading: Option<(BlockReader<'a>, u64)>,
    held: BinaryHeap<Reverse<Entry>>,
    held_bytes: usize,
    read: u64,
    latest: u64,
    omissions: Omissions,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(recording: &'a Recording) -> Timeline<'a> {
        Timeline {
            recording,
            next_block: 0,
            reading: None,
            held: BinaryHeap::new(),
            held_bytes: 0,
            read: 0,
            latest: 0,
            omissions: Omissions::default(),
        }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>, ReadError> {
        while self.held_bytes < HELD_BYTES && self.has_block_due() {
            self.read_block()?;
        }
        let Some(Reverse(entry)) = self.held.pop() else {
            self.check_whole();
            return Ok(None);
        };
        self.held_bytes -= entry.cost();
        self.omissions.out_of_order += u64::from(entry.log_time < self.latest);
        self.latest = self.latest.max(entry.log_time);
        Ok(Some(entry))
    }

    pub fn omissions(&self) -> &Omissions {
        &self.omissions
    }

    /// Damage between the chunks can hide whole ones, and then no checksum fails.
    fn check_whole(&mut self) {
        let counts = self.recording.channels().values().map(|channel| channel.messages);
        let missing = counts.fold(0, u64::saturating_add).saturating_sub(self.read);
        let damage = match self.recording.broken_at {
            Some(offset) => format!("at byte {offset}: what follows cannot be read"),
            None if missing > 0 => format!("so that {missing} of its messages cannot be found"),
            None => return,
        };
        if self.omissions.first_damage.is_none() {
            (self.omissions.first_damage, self.omissions.damaged_chunks) = (Some(damage), 1);
        }
    }

    fn has_block_due(&mut self) -> bool {
        let earliest = self.held.peek().map_or(u64::MAX, |Reverse(entry)| entry.log_time);
        if self.reading.is_none()
            && let Some(block) = self.recording.blocks.get(self.next_block)
            && block.earliest <= earliest
        {
            self.reading = Some((block.read(&self.recording.file), block.start));
            self.next_block += 1;
        }
        self.reading.is_some()
    }

    /// Reads to the block's end if there is room, so that a bad checksum withholds all of it.
    fn read_block(&mut self) -> Result<(), ReadError> {
        let Some((mut reader, offset)) = self.reading.take() else { return Ok(()) };
        let (mut entries, mut cost) = (Vec::new(), 0);
        let is_finished = loop {
            match reader.next_item() {
                Ok(Some(Item::Message { channel, log_time, bytes, payload })) => {
                    if !self.recording.channels().contains_key(&channel) {
                        self.omissions.undescribed += 1;
                        continue;
                    }
                    self.read += 1;
                    let place = (offset, self.read);
                    let entry = Entry { log_time, place, channel, bytes, payload };
                    cost += entry.cost();
                    entries.push(Reverse(entry));
                    if cost >= HELD_BYTES / 2 {
                        break false;
                    }
                }
                Ok(Some(_)) => {}
                Ok(None) => break true,
                Err(error) => {
                    let damage = check_damage(error, &self.recording.path)?;
                    self.omissions.damaged_chunks += 1;
                    self.omissions
                        .first_damage
                        .get_or_insert(format!("at byte {offset}: {damage}"));
                    return Ok(());
                }
            }
        };
        self.held.extend(entries);
        self.held_bytes += cost;
        self.reading = (!is_finished).then_some((reader, offset));
        Ok(())
    }
}
