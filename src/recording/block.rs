//! Blocks: the stretches of a file that hold messages, each of which can be read by itself.

use std::fs::File;
use std::io::{self, BufReader, Chain, Cursor, Read};
use std::os::unix::fs::FileExt;

use mcap::McapResult;
use mcap::records::{Record, op};
use mcap::sans_io::{LinearReadEvent, LinearReader, LinearReaderOptions};

/// A record starts with its opcode and its length.
pub const RECORD_HEAD_BYTES: u64 = 9;
/// Far past the largest message that a flow carries. A longer record is taken for damage.
pub const MAX_RECORD_BYTES: usize = 512 << 20;
const MAX_COMPRESSION_NAME_BYTES: u32 = 64;

/// A chunk, or a run of messages that lie outside chunks.
#[derive(Clone, Debug)]
pub struct Block {
    /// Where its records, compressed or not, begin and end in the file.
    pub start: u64,
    pub end: u64,
    /// No message in it has an earlier log time.
    pub earliest: u64,
    /// What goes before a chunk's records. Empty for a run of messages.
    pub head: Vec<u8>,
    /// The file ends inside it.
    pub is_cut: bool,
}

impl Block {
    /// Reads the header of the chunk whose body is at `offset`, and leaves `body` just after it.
    ///
    /// The header is rewritten to describe only the bytes that are there, so that a chunk which
    /// its writer never finished gives up its whole messages.
    pub fn chunk(body: &mut io::Take<impl Read>, offset: u64, is_cut: bool) -> io::Result<Block> {
        let available = body.limit();
        let earliest = read_array(body)?;
        let latest_and_size: [u8; 16] = read_array(body)?;
        let checksum: [u8; 4] = read_array(body)?;
        let name_bytes = u32::from_le_bytes(read_array(body)?);
        if name_bytes > MAX_COMPRESSION_NAME_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut compression = vec![0; name_bytes as usize];
        body.read_exact(&mut compression)?;
        let size = u64::from_le_bytes(read_array(body)?).min(body.limit());
        let header_bytes = available - body.limit();
        let head = [
            &[op::CHUNK][..],
            &(header_bytes + size).to_le_bytes(),
            &earliest,
            &latest_and_size,
            &if is_cut { [0; 4] } else { checksum },
            &name_bytes.to_le_bytes(),
            &compression,
            &size.to_le_bytes(),
        ];
        let start = offset + header_bytes;
        let earliest = u64::from_le_bytes(earliest);
        Ok(Block { start, end: start + size, earliest, head: head.concat(), is_cut })
    }

    pub fn read<'a>(&'a self, file: &'a File) -> BlockReader<'a> {
        let options = LinearReaderOptions::default()
            .with_skip_start_magic(true)
            .with_skip_end_magic(true)
            .with_validate_chunk_crcs(true)
            .with_record_length_limit(MAX_RECORD_BYTES);
        let section = Section { file, position: self.start, end: self.end };
        BlockReader {
            source: Cursor::new(&self.head[..]).chain(BufReader::with_capacity(64 << 10, section)),
            parser: LinearReader::new_with_options(options),
            is_cut: self.is_cut,
        }
    }
}

pub fn read_array<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes).map(|()| bytes)
}

/// Gives a block's schemas, channels and messages. A checksum fails only after the last of them.
pub struct BlockReader<'a> {
    source: Chain<Cursor<&'a [u8]>, BufReader<Section<'a>>>,
    parser: LinearReader,
    is_cut: bool,
}

impl BlockReader<'_> {
    pub fn next_record(&mut self) -> McapResult<Option<Record<'static>>> {
        while let Some(event) = self.parser.next_event() {
            match event {
                Ok(LinearReadEvent::ReadRequest(wanted)) => {
                    let count = self.source.read(self.parser.insert(wanted.min(64 << 10)))?;
                    self.parser.notify_read(count);
                }
                Ok(LinearReadEvent::Record { opcode, data }) => {
                    if matches!(opcode, op::SCHEMA | op::CHANNEL | op::MESSAGE) {
                        return Ok(Some(mcap::parse_record(opcode, data)?.into_owned()));
                    }
                }
                Err(_) if self.is_cut => break,
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}

struct Section<'a> {
    file: &'a File,
    position: u64,
    end: u64,
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.end - self.position).min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}
