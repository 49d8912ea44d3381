//! A recording's messages in the order of their log times, in bounded memory.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::io::{self, Read};

use zstd::zstd_safe::{DCtx, ResetDirective};

use super::block::{Block, BlockReader, Item};
use super::file::check_damage;
use super::unpack::ZSTD_MAGIC;
use super::{Part, ReadError, Recording, ros2};
use crate::wire::frame::MAX_MESSAGE_BYTES;

/// The most that is held to put overlapping blocks in order. Past it, order gives way.
const HELD_BYTES: usize = 256 << 20;

/// One message. Those with the same log time keep their order in the file.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    /// Nanoseconds, usually since 1970.
    pub log_time: u64,
    /// Its file, its block's offset, and its number among those read.
    place: (usize, u64, u64),
    pub channel: u32,
    pub sequence: u32,
    pub publish_time: u64,
    /// The length of the payload. For a compressed one that is too large, a lower bound.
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
    /// Compressed messages that cannot be unpacked.
    pub damaged_messages: u64,
    /// Messages that were given after a later one.
    pub out_of_order: u64,
}

pub struct Timeline<'a> {
    recording: &'a Recording,
    next_block: usize,
    /// The block that is partly read, its file and its offset.
    reading: Option<(BlockReader<'a>, usize, u64)>,
    /// Blocks that end before this time are read only for the sake of these channels.
    start: (u64, HashSet<u32>),
    has_skipped: bool,
    decompressor: DCtx<'static>,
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
            start: Default::default(),
            has_skipped: false,
            decompressor: DCtx::create(),
            held: BinaryHeap::new(),
            held_bytes: 0,
            read: 0,
            latest: 0,
            omissions: Omissions::default(),
        }
    }

    /// Lets it leave out messages from before `time`, except those of the `kept` channels.
    pub fn seek(mut self, time: u64, kept: HashSet<u32>) -> Timeline<'a> {
        self.start = (time, kept);
        self
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>, ReadError> {
        while self.held_bytes < HELD_BYTES && self.has_block_due()? {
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
        let mut parts = self.recording.parts.iter();
        let damage = match parts.find_map(|part| Some((part, part.broken_at?))) {
            Some((part, offset)) => {
                format!("{}: what follows cannot be read", self.describe(part, offset))
            }
            None if missing > 0 && !self.has_skipped => {
                format!("so that {missing} of its messages cannot be found")
            }
            None => return,
        };
        if self.omissions.first_damage.is_none() {
            (self.omissions.first_damage, self.omissions.damaged_chunks) = (Some(damage), 1);
        }
    }

    fn has_block_due(&mut self) -> Result<bool, ReadError> {
        let earliest = self.held.peek().map_or(u64::MAX, |Reverse(entry)| entry.log_time);
        while self.reading.is_none()
            && let Some((index, block)) = self.recording.blocks.get(self.next_block)
            && block.earliest <= earliest
        {
            let part = &self.recording.parts[*index];
            match self.may_skip(part, block) {
                true => self.has_skipped = true,
                false => self.reading = Some((block.read(part.file()?), *index, block.start)),
            }
            self.next_block += 1;
        }
        Ok(self.reading.is_some())
    }

    fn may_skip(&self, part: &Part, block: &Block) -> bool {
        let (time, kept) = &self.start;
        let is_kept = |channel| part.channels.get(channel).is_some_and(|id| kept.contains(id));
        let may_have_kept = block.channels.is_empty() || block.channels.iter().any(is_kept);
        block.latest < *time && (kept.is_empty() || !may_have_kept)
    }

    /// Reads to the block's end if there is room, so that a bad checksum withholds all of it.
    fn read_block(&mut self) -> Result<(), ReadError> {
        let Some((mut reader, index, offset)) = self.reading.take() else { return Ok(()) };
        let part = &self.recording.parts[index];
        let (mut entries, mut cost) = (Vec::new(), 0);
        let is_finished = loop {
            match reader.next_item() {
                Ok(Some(Item::Message {
                    channel,
                    sequence,
                    log_time,
                    publish_time,
                    bytes,
                    payload,
                })) => {
                    let Some(&channel) = part.channels.get(&channel) else {
                        self.omissions.undescribed += 1;
                        continue;
                    };
                    self.read += 1;
                    let place = (index, offset, self.read);
                    let mut entry =
                        Entry { log_time, place, channel, sequence, publish_time, bytes, payload };
                    if self.is_compressed(part, &entry) && self.decompress(&mut entry).is_err() {
                        self.omissions.damaged_messages += 1;
                        continue;
                    }
                    cost += entry.cost();
                    entries.push(Reverse(entry));
                    if cost >= HELD_BYTES / 2 {
                        break false;
                    }
                }
                Ok(Some(_)) => {}
                Ok(None) => break true,
                Err(error) => {
                    let damage = check_damage(error, &part.path)?;
                    let place = self.describe(part, offset);
                    self.omissions.damaged_chunks += 1;
                    self.omissions.first_damage.get_or_insert(format!("{place}: {damage}"));
                    return Ok(());
                }
            }
        };
        self.held.extend(entries);
        self.held_bytes += cost;
        self.reading = (!is_finished).then_some((reader, index, offset));
        Ok(())
    }

    /// A file that is taken out of its directory may not say. No CDR message starts as zstd does.
    fn is_compressed(&self, part: &Part, entry: &Entry) -> bool {
        let schema = || self.recording.channels()[&entry.channel].schema.as_ref();
        let is_cdr = || schema().is_some_and(|schema| schema.encoding == ros2::ENCODING);
        entry.payload.starts_with(ZSTD_MAGIC) && part.compresses_messages.unwrap_or_else(is_cdr)
    }

    fn decompress(&mut self, entry: &mut Entry) -> io::Result<()> {
        _ = self.decompressor.reset(ResetDirective::SessionOnly);
        let (compressed, mut payload) = (&entry.payload[..], Vec::new());
        let decoder = zstd::Decoder::with_context(compressed, &mut self.decompressor);
        entry.bytes = decoder.take(MAX_MESSAGE_BYTES as u64 + 1).read_to_end(&mut payload)? as u64;
        entry.payload = if payload.len() > MAX_MESSAGE_BYTES { Vec::new() } else { payload };
        Ok(())
    }

    fn describe(&self, part: &Part, offset: u64) -> String {
        match self.recording.parts.len() {
            1 => format!("at byte {offset}"),
            _ => format!("at byte {offset} of {}", part.path.display()),
        }
    }
}
