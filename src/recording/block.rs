//! Blocks: the stretches of a file that hold messages, each of which can be read by itself.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use mcap::records::{Record, op};
use mcap::{McapError, McapResult};

use crate::wire::frame::MAX_MESSAGE_BYTES;

/// A record starts with its opcode and its length.
pub const RECORD_HEAD_BYTES: u64 = 9;
/// Of a schema, a channel or the like. A flow carries a thousandth of this.
pub const MAX_DEFINITION_BYTES: u64 = 64 << 20;
const MAX_COMPRESSION_NAME_BYTES: u32 = 64;
const BUFFER_BYTES: usize = 64 << 10;

/// A chunk, or a run of messages that lie outside chunks.
#[derive(Clone, Debug)]
pub struct Block {
    /// Where its records, compressed or not, begin and end in the file.
    pub start: u64,
    pub end: u64,
    /// No message in it has an earlier log time.
    pub earliest: u64,
    /// Nor a later one.
    pub latest: u64,
    /// The channels that have messages in it, by its index. Empty if it has no index.
    pub channels: Vec<u16>,
    /// `None` for a run of messages.
    pub chunk: Option<Chunk>,
    /// The file ends inside it.
    pub is_cut: bool,
}

#[derive(Clone, Debug)]
pub struct Chunk {
    compression: String,
    uncompressed_bytes: u64,
    /// Zero if there is none.
    checksum: u32,
}

pub enum Item {
    Definition(Record<'static>),
    /// A payload that no flow can carry is passed over, and left empty.
    Message {
        channel: u16,
        sequence: u32,
        log_time: u64,
        publish_time: u64,
        bytes: u64,
        payload: Vec<u8>,
    },
}

impl Block {
    /// Reads the header of the chunk whose body is at `offset`, and leaves `body` just after it.
    /// A chunk that its writer never finished still gives up its whole messages.
    pub fn chunk(body: &mut io::Take<impl Read>, offset: u64, is_cut: bool) -> io::Result<Block> {
        let available = body.limit();
        let earliest = u64::from_le_bytes(read_array(body)?);
        let latest = u64::from_le_bytes(read_array(body)?);
        let uncompressed_bytes = u64::from_le_bytes(read_array(body)?);
        let checksum = u32::from_le_bytes(read_array(body)?);
        let name_bytes = u32::from_le_bytes(read_array(body)?);
        if name_bytes > MAX_COMPRESSION_NAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let compression = String::from_utf8_lossy(&read_vec(body, name_bytes.into())?).into();
        let size = u64::from_le_bytes(read_array(body)?).min(body.limit());
        let start = offset + available - body.limit();
        let chunk = Some(Chunk { compression, uncompressed_bytes, checksum });
        Ok(Block {
            start,
            end: start + size,
            earliest,
            latest,
            channels: Vec::new(),
            chunk,
            is_cut,
        })
    }

    pub fn read(&self, file: Arc<File>) -> BlockReader<'_> {
        BlockReader { block: self, file, records: None }
    }

    fn records(&self, file: Arc<File>) -> McapResult<Records> {
        let section = Section { file, position: self.start, end: self.end };
        let source: Box<dyn Read> = match &self.chunk {
            Some(Chunk { compression, uncompressed_bytes, .. }) if !compression.is_empty() => {
                match compression.as_str() {
                    "zstd" => Box::new(zstd::Decoder::new(section)?.take(*uncompressed_bytes)),
                    "lz4" => Box::new(lz4::Decoder::new(section)?.take(*uncompressed_bytes)),
                    _ => return Err(McapError::UnsupportedCompression(compression.clone())),
                }
            }
            _ => Box::new(section),
        };
        let summed = Summed { source, bytes: 0, hasher: crc32fast::Hasher::new() };
        Ok(BufReader::with_capacity(BUFFER_BYTES, summed))
    }
}

pub fn read_array<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes)
}

fn read_vec(source: &mut impl Read, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    source.read_exact(&mut bytes).map(|()| bytes)
}

/// Gives a block's schemas, channels and messages. A checksum fails only after the last of them.
pub struct BlockReader<'a> {
    block: &'a Block,
    file: Arc<File>,
    records: Option<Records>,
}

type Records = BufReader<Summed>;

impl BlockReader<'_> {
    pub fn next_item(&mut self) -> McapResult<Option<Item>> {
        match self.try_next() {
            Err(McapError::Io(cause)) if self.block.is_cut && cause.raw_os_error().is_none() => {
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn try_next(&mut self) -> McapResult<Option<Item>> {
        let records = match &mut self.records {
            Some(records) => records,
            None => self.records.insert(self.block.records(self.file.clone())?),
        };
        while !records.fill_buf()?.is_empty() {
            let [opcode] = read_array(records)?;
            let length = u64::from_le_bytes(read_array(records)?);
            let mut body = records.by_ref().take(length);
            let item = read_item(opcode, &mut body)?;
            io::copy(&mut body, &mut io::sink())?;
            if body.limit() > 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            } else if item.is_some() {
                return Ok(item);
            }
        }
        let Some(chunk) = self.block.chunk.as_ref().filter(|_| !self.block.is_cut) else {
            return Ok(None);
        };
        let Summed { bytes, hasher, .. } = records.get_ref();
        let (saved, calculated) = (chunk.checksum, hasher.clone().finalize());
        if !chunk.compression.is_empty() && *bytes != chunk.uncompressed_bytes {
            return Err(McapError::UnexpectedEoc);
        } else if saved != 0 && saved != calculated {
            return Err(McapError::BadChunkCrc { saved, calculated });
        }
        Ok(None)
    }
}

fn read_item(opcode: u8, body: &mut io::Take<impl Read>) -> McapResult<Option<Item>> {
    match (opcode, body.limit()) {
        (op::MESSAGE, _) => {
            let channel = u16::from_le_bytes(read_array(body)?);
            let sequence = u32::from_le_bytes(read_array(body)?);
            let log_time = u64::from_le_bytes(read_array(body)?);
            let publish_time = u64::from_le_bytes(read_array(body)?);
            let bytes = body.limit();
            let payload = read_vec(body, if bytes > MAX_MESSAGE_BYTES as u64 { 0 } else { bytes })?;
            Ok(Some(Item::Message { channel, sequence, log_time, publish_time, bytes, payload }))
        }
        (op::SCHEMA | op::CHANNEL, length) if length > MAX_DEFINITION_BYTES => {
            Err(io::Error::other("a schema or a channel is over the limit of 64 MiB").into())
        }
        (op::SCHEMA | op::CHANNEL, length) => {
            let record = mcap::parse_record(opcode, &read_vec(body, length)?)?.into_owned();
            Ok(Some(Item::Definition(record)))
        }
        _ => Ok(None),
    }
}

/// Keeps the length and the checksum of what is read.
struct Summed {
    source: Box<dyn Read>,
    bytes: u64,
    hasher: crc32fast::Hasher,
}

impl Read for Summed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bytes += count as u64;
        self.hasher.update(&buffer[..count]);
        Ok(count)
    }
}

struct Section {
    file: Arc<File>,
    position: u64,
    end: u64,
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.end - self.position).min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}
