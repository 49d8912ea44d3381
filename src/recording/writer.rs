//! Writing flows to one MCAP file.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use mcap::records::{MessageHeader, Metadata, op};
use mcap::write::NoSeek;
use mcap::{Compression, McapError, WriteOptions};

use super::block::RECORD_HEAD_BYTES;
use super::disk::Disk;
use super::header::Header;
use super::room::{Room, Space};
use super::{CONTINUATION_RECORD, PREVIOUS_END_KEY, channel, ros2};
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

#[derive(Clone, Copy)]
pub struct Options {
    pub compression: Option<Compression>,
    pub space: Space,
    /// It will be given only ROS 2 flows. Otherwise the file is a ROS 2 bag for as long as that is so.
    pub is_ros2: bool,
}

pub struct Writer {
    header: Header,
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
    pub fn new(file: File, options: Options) -> Result<Writer, WriteError> {
        let Options { compression, space, is_ros2 } = options;
        let (spool, mut room) = (Spool::default(), Room::new(&file, space)?);
        room.reserve(ENDING_ROOM_BYTES)?;
        let mut encoder = WriteOptions::new()
            .calculate_data_section_crc(false)
            .profile(Header::texts(is_ros2)[0].as_str())
            .library(Header::texts(is_ros2)[1].as_str())
            .compression(compression)
            .compression_level(1)
            .compression_threads(0)
            .chunk_size(None)
            .disable_seeking(true)
            .create(NoSeek::new(spool.clone()))?;
        encoder.flush()?;
        let (start, may_change) = (spool.0.take(), file.metadata()?.is_file());
        let header = Header::new(is_ros2, may_change);
        debug_assert_eq!(start, header.bytes());
        let mut writer = Writer {
            header,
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
            file_bytes: start.len() as u64,
        };
        writer.disk.append(start)?;
        Ok(writer)
    }

    /// Gives the flow a channel. One that comes back as it was keeps the channel that it had.
    /// `None` if the file has no channel left, in which case its other flows can go on.
    pub fn add_flow(
        &mut self,
        flow: &Arc<FlowInfo>,
        topic: impl FnOnce() -> Arc<str>,
    ) -> Result<Option<u16>, WriteError> {
        match self.flows.get_mut(&flow.name) {
            Some((known, id)) if Arc::ptr_eq(known, flow) => return Ok(Some(*id)),
            Some((known, id)) if known == flow => {
                *known = flow.clone();
                return Ok(Some(*id));
            }
            _ if self.is_in_chunk.len() > MOST_CHANNELS => return Ok(None),
            _ => {}
        }
        let topic = topic();
        let (encoding, metadata) =
            (channel::message_encoding(flow), channel::metadata(flow, &topic));
        let texts = metadata.iter().map(|(key, value)| key.len() + value.len() + 8).sum::<usize>();
        let channel_bytes = DEFINITION_ROOM_BYTES + topic.len() + encoding.len() + texts;
        let schema_bytes = channel::schema(flow).map_or(0, |it| {
            DEFINITION_ROOM_BYTES
                + it.name.len()
                + it.definition_encoding.len()
                + it.definition.len()
        });
        self.make_room(2 * (channel_bytes + schema_bytes) as u64)?;
        if self.header.admit(ros2::is_message(flow.schema.as_deref())) {
            self.disk.replace_header(self.header.bytes())?;
        }
        let schema = channel::schema(flow).map_or(Ok(0), |schema| {
            self.encoder.add_schema(&schema.name, &schema.definition_encoding, &schema.definition)
        })?;
        let added = channel_bytes + if schema > self.last_schema { schema_bytes } else { 0 };
        self.last_schema = self.last_schema.max(schema);
        self.definition_bytes += added as u64;
        self.unflushed_bytes += added as u64;
        let id = self.encoder.add_channel(schema, &topic, encoding, &metadata)?;
        self.is_in_chunk.resize(self.is_in_chunk.len().max(usize::from(id) + 1), false);
        self.flows.insert(flow.name.clone(), (flow.clone(), id));
        Ok(Some(id))
    }

    pub fn write(
        &mut self,
        channel_id: u16,
        message: &Message,
        stamp: Stamp,
    ) -> Result<(), WriteError> {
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
        Ok(())
    }

    /// Says that all messages so far repeat latched ones of the file whose last log time is given.
    pub fn end_repeats(&mut self, previous_end: u64) -> Result<(), WriteError> {
        self.make_room(MESSAGE_ROOM_BYTES)?;
        let metadata = [(PREVIOUS_END_KEY.into(), previous_end.to_string())].into();
        self.add_metadata(CONTINUATION_RECORD, metadata).and_then(|()| self.flush())
    }

    /// Ends the open chunk and starts it on its way to disk.
    pub fn flush(&mut self) -> Result<(), WriteError> {
        self.encoder.flush()?;
        let records = self.spool.0.take();
        self.header.follow_with(&records);
        self.file_bytes += records.len() as u64;
        self.index_bytes += if records.is_empty() { 0 } else { INDEX_BYTES_PER_CHUNK };
        (self.chunk_bytes, self.unflushed_bytes) = (0, 0);
        self.is_in_chunk.fill(false);
        Ok(self.disk.append(records)?)
    }

    /// Sets aside the space for `bytes` more, and for finishing the file after them. If there is
    /// too little, the file can still be finished.
    fn make_room(&mut self, bytes: u64) -> Result<(), WriteError> {
        match self.room.reserve(self.most_bytes_after(bytes)) {
            // The open chunk may well take less than it is reckoned at.
            Err(_) if self.unflushed_bytes > 0 => self.flush().and_then(|()| self.make_room(bytes)),
            reserved => Ok(reserved?),
        }
    }

    /// The most that the finished file can take, with so many more bytes of records.
    pub fn most_bytes_after(&self, bytes: u64) -> u64 {
        // Compression makes noise a little longer.
        let unflushed = (self.unflushed_bytes + bytes) * 65 / 64;
        self.file_bytes + unflushed + self.index_bytes + self.definition_bytes + ENDING_ROOM_BYTES
    }

    /// The most that the open chunk can add to the file.
    pub fn unflushed_bytes(&self) -> u64 {
        self.unflushed_bytes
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

    /// Adds the summary and waits for the disk. Gives the file's size.
    pub fn finish(mut self) -> Result<u64, WriteError> {
        self.flush()?;
        self.encoder.finish()?;
        // The ending starts with the record that has the checksum of all before it.
        let mut ending = self.spool.0.take();
        debug_assert_eq!(ending[0], op::DATA_END);
        ending[RECORD_HEAD_BYTES as usize..][..4]
            .copy_from_slice(&self.header.data_checksum().to_le_bytes());
        let file_bytes = self.file_bytes + ending.len() as u64;
        self.disk.finish(ending)?;
        Ok(self.room.release().map(|()| file_bytes)?)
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
