//! Opening a recording: where its messages lie, and which channels it has.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mcap::McapError;
use mcap::records::{self, Record, op};

use super::block::{Block, Item, MAX_DEFINITION_BYTES, RECORD_HEAD_BYTES, read_array};
use super::{Channel, LIBRARY, Timeline};
use crate::Schema;

/// Messages outside chunks are gathered into blocks of about this size.
const RUN_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} {problem}", path.display())]
    Unusable { path: PathBuf, problem: String },
}

/// An MCAP file. It needs no summary or index, and may have been cut off anywhere.
pub struct Recording {
    pub(super) file: File,
    pub(super) path: PathBuf,
    /// By their earliest messages.
    pub(super) blocks: Vec<Block>,
    channels: BTreeMap<u16, Channel>,
    is_cut_off: bool,
    /// Where the records stop making sense, in a file that still has its end.
    pub(super) broken_at: Option<u64>,
}

impl Recording {
    /// Reads the head of each chunk and, only if the file has no summary, their contents too.
    pub fn open(path: &Path) -> Result<Recording, ReadError> {
        let failed = |cause| ReadError::Io { path: path.into(), cause };
        let unusable =
            |problem: &str| ReadError::Unusable { path: path.into(), problem: problem.into() };
        let metadata = std::fs::metadata(path).map_err(failed)?;
        if metadata.is_dir() {
            return Err(unusable("is a directory; give one of the .mcap files in it"));
        } else if !metadata.is_file() {
            return Err(unusable("is not a regular file; save the recording to one first"));
        }
        let file = File::open(path).map_err(failed)?;
        let mut source = BufReader::new(&file);
        let mut magic = Vec::new();
        source.by_ref().take(mcap::MAGIC.len() as u64).read_to_end(&mut magic).map_err(failed)?;
        if magic.is_empty() {
            return Err(unusable("is empty"));
        } else if magic != mcap::MAGIC {
            return Err(unusable(
                "is not an MCAP file; unpack it, or convert it with `mcap convert`",
            ));
        }

        let mut scan = Scan::default();
        let last_record = scan.walk(&mut source, metadata.len()).map_err(failed)?;
        let is_broken = !scan.has_footer && has_ending(&file, metadata.len()).map_err(failed)?;
        if scan.is_over_limit {
            return Err(unusable("has a schema or a channel that is over the limit of 64 MiB"));
        }
        let counts = match scan.counts_from_summary() {
            Some(counts) => counts,
            None => scan.read_blocks(&file, path)?,
        };
        if let Some(conflict) = &scan.definitions.conflict {
            return Err(unusable(&format!(
                "is damaged: it has two different records of {conflict}"
            )));
        }
        scan.blocks.sort_unstable_by_key(|block| (block.earliest, block.start));
        Ok(Recording {
            channels: scan.definitions.describe(&counts),
            // Our writer keeps a footer in place at all times, and adds the summary last.
            is_cut_off: !is_broken
                && (!scan.has_footer || (scan.is_own && scan.statistics.is_none())),
            broken_at: is_broken.then_some(last_record),
            blocks: scan.blocks,
            path: path.into(),
            file,
        })
    }

    /// By their ids in the file.
    pub fn channels(&self) -> &BTreeMap<u16, Channel> {
        &self.channels
    }

    /// Whether the file ends early, or its recorder never closed it.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    pub fn timeline(&self) -> Timeline<'_> {
        Timeline::new(self)
    }
}

/// Whether the file ends as a finished one does, apart from starting that way.
fn has_ending(file: &File, file_bytes: u64) -> io::Result<bool> {
    let mut last = vec![0; mcap::MAGIC.len()];
    let offset = file_bytes.saturating_sub(last.len() as u64);
    file.read_exact_at(&mut last, offset).map(|()| offset > 0 && last == mcap::MAGIC)
}

/// Tells a failure that ends the reading from damage, which costs only one block.
pub(super) fn check_damage(error: McapError, path: &Path) -> Result<McapError, ReadError> {
    match error {
        McapError::Io(cause) if cause.raw_os_error().is_some() => {
            Err(ReadError::Io { path: path.into(), cause })
        }
        McapError::UnsupportedCompression(name) => Err(ReadError::Unusable {
            path: path.into(),
            problem: format!("is compressed with {name:?}; only zstd and lz4 can be read"),
        }),
        damage => Ok(damage),
    }
}

#[derive(Default)]
struct Scan {
    blocks: Vec<Block>,
    definitions: Definitions,
    statistics: Option<records::Statistics>,
    has_footer: bool,
    is_own: bool,
    is_over_limit: bool,
}

impl Scan {
    /// Steps from record to record, as far as they make sense. Gives the offset of the last.
    fn walk(&mut self, source: &mut BufReader<&File>, file_bytes: u64) -> io::Result<u64> {
        let mut offset = mcap::MAGIC.len() as u64;
        let mut last = offset;
        while !self.has_footer && offset + RECORD_HEAD_BYTES <= file_bytes {
            last = offset;
            let [opcode] = read_array(source)?;
            let claimed = u64::from_le_bytes(read_array(source)?);
            let length = claimed.min(file_bytes - offset - RECORD_HEAD_BYTES);
            // No record has opcode 0, but a power cut can leave a tail of zeros.
            if opcode == 0 || (length < claimed && opcode != op::CHUNK) {
                break;
            }
            let mut body = source.by_ref().take(length);
            match self.note(opcode, offset, &mut body, length < claimed) {
                Err(error) if error.raw_os_error().is_none() => break,
                noted => noted?,
            }
            let unread = body.limit();
            source.seek_relative(unread as i64)?;
            offset += RECORD_HEAD_BYTES + length;
        }
        Ok(last)
    }

    fn note(
        &mut self,
        opcode: u8,
        start: u64,
        body: &mut io::Take<impl Read>,
        is_cut: bool,
    ) -> io::Result<()> {
        let end = start + RECORD_HEAD_BYTES + body.limit();
        match opcode {
            op::CHUNK => self.blocks.push(Block::chunk(body, start + RECORD_HEAD_BYTES, is_cut)?),
            op::MESSAGE => {
                let _channel_and_sequence: [u8; 6] = read_array(body)?;
                let earliest = u64::from_le_bytes(read_array(body)?);
                match self.blocks.last_mut() {
                    Some(run) if run.chunk.is_none() && end - run.start <= RUN_BYTES => {
                        (run.end, run.earliest) = (end, run.earliest.min(earliest));
                    }
                    _ => self.blocks.push(Block { start, end, earliest, chunk: None, is_cut }),
                }
            }
            op::HEADER | op::SCHEMA | op::CHANNEL | op::STATISTICS => {
                if body.limit() > MAX_DEFINITION_BYTES {
                    self.is_over_limit = true;
                    return Ok(());
                }
                let mut bytes = Vec::new();
                body.read_to_end(&mut bytes)?;
                match mcap::parse_record(opcode, &bytes).map_err(io::Error::other)? {
                    Record::Header(header) => self.is_own = header.library.starts_with(LIBRARY),
                    Record::Statistics(statistics) => self.statistics = Some(statistics),
                    record => self.definitions.add(record),
                }
            }
            op::FOOTER => self.has_footer = true,
            _ => {}
        }
        Ok(())
    }

    /// Each part of a summary is optional, so it serves only if it accounts for every message.
    fn counts_from_summary(&self) -> Option<BTreeMap<u16, u64>> {
        let statistics = self.statistics.as_ref()?;
        let counts = &statistics.channel_message_counts;
        let total = counts.values().try_fold(0u64, |total, count| total.checked_add(*count))?;
        let is_whole = total == statistics.message_count
            && counts.keys().all(|id| self.definitions.is_complete(*id));
        is_whole.then(|| counts.clone())
    }

    fn read_blocks(&mut self, file: &File, path: &Path) -> Result<BTreeMap<u16, u64>, ReadError> {
        let mut counts = BTreeMap::new();
        for block in &self.blocks {
            let (mut reader, mut definitions) = (block.read(file), Vec::new());
            loop {
                match reader.next_item() {
                    Ok(Some(Item::Message { channel, .. })) => {
                        *counts.entry(channel).or_default() += 1
                    }
                    Ok(Some(Item::Definition(definition))) => definitions.push(definition),
                    Ok(None) => break,
                    // The timeline meets the damage again, and reports it.
                    Err(error) => break check_damage(error, path).map(|_| definitions.clear())?,
                }
            }
            definitions.into_iter().for_each(|record| self.definitions.add(record));
        }
        Ok(counts)
    }
}

#[derive(Default)]
struct Definitions {
    schemas: HashMap<u16, Schema>,
    channels: HashMap<u16, records::Channel>,
    conflict: Option<String>,
}

impl Definitions {
    fn add(&mut self, record: Record) {
        match record {
            Record::Schema { header, data } if header.id != 0 => {
                let schema = Schema {
                    name: header.name,
                    encoding: String::new(),
                    definition_encoding: header.encoding,
                    definition: data.into_owned(),
                };
                if *self.schemas.entry(header.id).or_insert_with(|| schema.clone()) != schema {
                    self.conflict = Some(format!("schema {}", header.id));
                }
            }
            Record::Channel(channel)
                if *self.channels.entry(channel.id).or_insert_with(|| channel.clone())
                    != channel =>
            {
                self.conflict = Some(format!("channel {}", channel.id));
            }
            _ => {}
        }
    }

    fn is_complete(&self, channel: u16) -> bool {
        let schema = self.channels.get(&channel).map(|channel| channel.schema_id);
        schema.is_some_and(|id| id == 0 || self.schemas.contains_key(&id))
    }

    fn describe(&self, counts: &BTreeMap<u16, u64>) -> BTreeMap<u16, Channel> {
        // A fleet's thousands of channels have few schemas between them.
        let (mut shared, mut described) = (HashMap::new(), BTreeMap::new());
        for record in self.channels.values().filter(|record| self.is_complete(record.id)) {
            let key = (record.schema_id, &record.message_encoding);
            let schema = shared.entry(key).or_insert_with(|| {
                let schema = self.schemas.get(&record.schema_id).cloned().unwrap_or_default();
                Arc::new(Schema { encoding: record.message_encoding.clone(), ..schema })
            });
            let messages = counts.get(&record.id).copied().unwrap_or(0);
            described.insert(record.id, Channel::new(record, schema.clone(), messages));
        }
        described
    }
}
