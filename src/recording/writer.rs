//! Writing flows to one MCAP file.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use mcap::records::{MessageHeader, Metadata};
use mcap::write::NoSeek;
use mcap::{Compression, McapError, WriteOptions};

use super::disk::Disk;
use super::room::Room;
use super::{LIBRARY, channel};
use crate::{FlowInfo, Message};

/// A chunk indexes each of its channels, so it is given room for several messages of each.
const CHUNK_BYTES_PER_CHANNEL: usize = 2 << 10;
const LEAST_CHUNK_BYTES: usize = 1 << 20;
const MOST_CHUNK_BYTES: usize = 8 << 20;
/// What a message's record has besides its payload.
const MESSAGE_OVERHEAD_BYTES: usize = 31;
/// The index stays in memory until the file is finished. These are estimates of its parts.
const INDEX_BYTES_PER_CHUNK: u64 = 256;
const INDEX_BYTES_PER_CHANNEL: u64 = 24;
const MOST_INDEX_BYTES: u64 = 128 << 20;
/// The most that a message takes besides its payload, with its entries in the chunk's index.
const MESSAGE_ROOM_BYTES: u64 = 128;
/// The same for a channel or a schema besides its texts.
const DEFINITION_ROOM_BYTES: usize = 64;
/// Kept free for the last chunk's head, a small metadata record and the summary's fixed parts.
const ENDING_ROOM_BYTES: u64 = 8 << 10;
/// Ids have 16 bits, and the `mcap` crate gives out neither the first nor, safely, the last.
const MOST_CHANNELS: usize = u16::MAX as usize - 1;

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Format(#[from] McapError),
}

/// A message's times, in nanoseconds since 1970.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    pub published: u64,
    pub received: u64,
}

pub struct Writer {
    encoder: mcap::Writer<NoSeek<Spool>>,
    spool: Spool,
    disk: Disk,
    room: Room,
    /// The most that what the encoder holds can add to the file.
    unflushed_bytes: u64,
    /// Of the channels and schemas, which the summary repeats.
    definition_bytes: u64,
    last_schema: u16,
    /// The latest flow of each name, and its channel.
    flows: HashMap<Arc<str>, (Arc<FlowInfo>, u16)>,
    /// For each channel id, whether the open chunk has a message of it.
    is_in_chunk: Vec<bool>,
    chunk_bytes: usize,
    index_bytes: u64,
    file_bytes: u64,
}

impl Writer {
    /// `file` must be empty.
    pub fn new(file: File, compression: Option<Compression>) -> Result<Writer, WriteError> {
        let (spool, mut room) = (Spool::default(), Room::new(&file)?);
        room.reserve(ENDING_ROOM_BYTES)?;
        let encoder = WriteOptions::new()
            .library(format!("{LIBRARY} {}", env!("CARGO_PKG_VERSION")))
            .compression(compression)
            .compression_level(1)
            .compression_threads(0)
            .chunk_size(None)
            .disable_seeking(true)
            .create(NoSeek::new(spool.clone()))?;
        let mut writer = Writer {
            encoder,
            spool,
            disk: Disk::start(file)?,
            room,
            unflushed_bytes: 0,
            definition_bytes: 0,
            last_schema: 0,
            flows: HashMap::new(),
            is_in_chunk: vec![false],
            chunk_bytes: 0,
            index_bytes: 0,
            file_bytes: 0,
        };
        writer.flush().map(|()| writer)
    }

    /// Gives the flow a channel. One that comes back as it was keeps the channel that it had.
    /// `None` if the file has no channel left, in which case its other flows can go on.
    pub fn add_flow(&mut self, flow: &Arc<FlowInfo>) -> Result<Option<u16>, WriteError> {
        match self.flows.get_mut(&flow.name) {
            Some((known, id)) if Arc::ptr_eq(known, flow) => return Ok(Some(*id)),
            Some((known, id)) if known == flow => {
                *known = flow.clone();
                return Ok(Some(*id));
            }
            _ if self.is_in_chunk.len() > MOST_CHANNELS => return Ok(None),
            _ => {}
        }
        let (encoding, metadata) = (channel::message_encoding(flow), channel::metadata(flow));
        let texts = metadata.iter().map(|(key, value)| key.len() + value.len() + 8).sum::<usize>();
        let channel_bytes = DEFINITION_ROOM_BYTES + flow.name.len() + encoding.len() + texts;
        let schema_bytes = channel::schema(flow).map_or(0, |it| {
            DEFINITION_ROOM_BYTES
                + it.name.len()
                + it.definition_encoding.len()
                + it.definition.len()
        });
        self.make_room(2 * (channel_bytes + schema_bytes) as u64)?;
        let schema = channel::schema(flow).map_or(Ok(0), |schema| {
            self.encoder.add_schema(&schema.name, &schema.definition_encoding, &schema.definition)
        })?;
        let added = channel_bytes + if schema > self.last_schema { schema_bytes } else { 0 };
        self.last_schema = self.last_schema.max(schema);
        self.definition_bytes += added as u64;
        self.unflushed_bytes += added as u64;
        let id = self.encoder.add_channel(schema, &flow.name, encoding, &metadata)?;
        self.is_in_chunk.resize(self.is_in_chunk.len().max(usize::from(id) + 1), false);
        self.flows.insert(flow.name.clone(), (flow.clone(), id));
        Ok(Some(id))
    }

    /// False if the file has no channel left for the flow.
    pub fn write(&mut self, message: &Message, stamp: Stamp) -> Result<bool, WriteError> {
        let Some(channel_id) = self.add_flow(&message.flow)? else { return Ok(false) };
        let payload = &message.payload;
        self.make_room(MESSAGE_ROOM_BYTES + payload.len() as u64)?;
        self.unflushed_bytes += MESSAGE_ROOM_BYTES + payload.len() as u64;
        let header = MessageHeader {
            channel_id,
            sequence: message.sequence as u32,
            log_time: stamp.received,
            publish_time: stamp.published,
        };
        self.encoder.write_to_known_channel(&header, payload)?;
        if !std::mem::replace(&mut self.is_in_chunk[usize::from(channel_id)], true) {
            self.index_bytes += INDEX_BYTES_PER_CHANNEL;
        }
        self.chunk_bytes += MESSAGE_OVERHEAD_BYTES + payload.len();
        let room = self.flows.len() * CHUNK_BYTES_PER_CHANNEL;
        if self.chunk_bytes >= room.clamp(LEAST_CHUNK_BYTES, MOST_CHUNK_BYTES) {
            self.flush()?;
        }
        Ok(true)
    }

    /// Ends the open chunk and starts it on its way to disk.
    pub fn flush(&mut self) -> Result<(), WriteError> {
        self.encoder.flush()?;
        let records = self.spool.0.take();
        self.file_bytes += records.len() as u64;
        self.index_bytes += if records.is_empty() { 0 } else { INDEX_BYTES_PER_CHUNK };
        (self.chunk_bytes, self.unflushed_bytes) = (0, 0);
        self.is_in_chunk.fill(false);
        Ok(self.disk.append(records)?)
    }

    /// Sets aside the space for `bytes` more, and for finishing the file after them. If there is
    /// too little, the file can still be finished.
    fn make_room(&mut self, bytes: u64) -> Result<(), WriteError> {
        // Compression makes noise a little longer.
        let unflushed = (self.unflushed_bytes + bytes) * 65 / 64;
        let ending = self.index_bytes + self.definition_bytes + ENDING_ROOM_BYTES;
        match self.room.reserve(self.file_bytes + unflushed + ending) {
            // The open chunk may well take less than it is reckoned at.
            Err(_) if self.unflushed_bytes > 0 => self.flush().and_then(|()| self.make_room(bytes)),
            reserved => Ok(reserved?),
        }
    }

    /// The size so far, without the open chunk.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    /// Whether the recording should go on in another file, for this one's index to leave memory.
    pub fn is_full(&self) -> bool {
        self.index_bytes >= MOST_INDEX_BYTES
    }

    /// There is always room for one record of up to 4 KiB.
    pub fn add_metadata(
        &mut self,
        name: &str,
        metadata: BTreeMap<String, String>,
    ) -> Result<(), WriteError> {
        let bytes: usize = metadata.iter().map(|(key, value)| key.len() + value.len()).sum();
        if let beyond @ 1.. = (bytes as u64).saturating_sub(ENDING_ROOM_BYTES / 2) {
            self.make_room(beyond)?;
        }
        Ok(self.encoder.write_metadata(&Metadata { name: name.into(), metadata })?)
    }

    /// Adds the summary and waits for the disk.
    pub fn finish(mut self) -> Result<(), WriteError> {
        self.flush()?;
        self.encoder.finish()?;
        self.disk.finish(self.spool.0.take())?;
        Ok(self.room.release()?)
    }
}

/// Collects the encoder's output, so that only whole records go to the disk.
#[derive(Clone, Default)]
struct Spool(Rc<RefCell<Vec<u8>>>);

impl io::Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
