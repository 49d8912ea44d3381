//! Opening one file of a recording: where its messages lie, and which channels it has.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mcap::McapError;
use mcap::records::{self, Record, op};

use super::block::{Block, Item, MAX_DEFINITION_BYTES, RECORD_HEAD_BYTES, read_array};
use super::channel::Channels;
use super::directory::BagMetadata;
use super::unpack::unpack;
use super::{CONTINUATION_RECORD, Channel, LIBRARY, LOSS_RECORD, PREVIOUS_END_KEY, ros2};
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

impl ReadError {
    pub(super) fn unusable(path: &Path, problem: impl Into<String>) -> ReadError {
        ReadError::Unusable { path: path.into(), problem: problem.into() }
    }
}

/// One file of a recording.
pub struct Part {
    pub path: PathBuf,
    /// As it is stored.
    pub bytes: u64,
    pub is_ros2: bool,
    /// It ends early, or its recorder never closed it.
    pub is_cut_off: bool,
    /// Where the records stop making sense, in a file that still has its end.
    pub broken_at: Option<u64>,
    /// What its recorder says that it lacks.
    pub loss: Option<BTreeMap<String, String>>,
    /// The log times of its first and last messages.
    pub(super) span: Option<RangeInclusive<u64>>,
    /// The recording's id for each of the file's own.
    pub(super) channels: HashMap<u16, u32>,
    /// `None` if it does not say whether rosbag2 compressed each of its messages.
    pub(super) compresses_messages: Option<bool>,
    file: Option<Arc<File>>,
}

pub(super) struct Scanned {
    pub part: Part,
    pub blocks: Vec<Block>,
    /// For a later file of a split recording: the last log time of the file before, and how many
    /// blocks at the start only repeat latched messages.
    pub continues: Option<(u64, usize)>,
}

impl Part {
    pub(super) fn open(
        path: &Path,
        channels: &mut Channels,
        stays_open: bool,
    ) -> Result<Scanned, ReadError> {
        let failed = |cause| ReadError::Io { path: path.into(), cause };
        let unusable = |problem: &str| ReadError::unusable(path, problem);
        let stored = std::fs::metadata(path).map_err(failed)?;
        if !stored.is_file() {
            return Err(unusable("is not a regular file; save the recording to one first"));
        }
        let file = File::open(path).map_err(failed)?;
        let unpacked = unpack(&file, path)?;
        let stays_open = stays_open || unpacked.is_some();
        let file = Arc::new(unpacked.unwrap_or(file));
        let (file_bytes, mut source) =
            (file.metadata().map_err(failed)?.len(), BufReader::new(&*file));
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
        let last_record = scan.walk(&mut source, file_bytes).map_err(failed)?;
        let is_broken = !scan.has_footer && has_ending(&file, file_bytes).map_err(failed)?;
        if scan.is_over_limit {
            return Err(unusable("has a schema or a channel that is over the limit of 64 MiB"));
        }
        let Contents { counts, span } = match scan.contents_from_summary() {
            Some(contents) => contents,
            None => read_blocks(&mut scan.blocks, &file, path, &mut scan.definitions)?,
        };
        if let Some(conflict) = &scan.definitions.conflict {
            return Err(unusable(&format!(
                "is damaged: it has two different records of {conflict}"
            )));
        }
        let part = Part {
            path: path.into(),
            bytes: stored.len(),
            is_ros2: scan.is_ros2,
            // Our writer keeps a footer in place at all times, and adds the summary last.
            is_cut_off: !is_broken
                && (!scan.has_footer || (scan.is_own && scan.statistics.is_none())),
            broken_at: is_broken.then_some(last_record),
            loss: scan.loss,
            span,
            channels: scan.definitions.describe(&counts, channels),
            compresses_messages: if scan.is_own { Some(false) } else { scan.compresses_messages },
            file: stays_open.then(|| file.clone()),
        };
        Ok(Scanned { part, blocks: scan.blocks, continues: scan.continues })
    }

    pub(super) fn file(&self) -> Result<Arc<File>, ReadError> {
        let opened = self.file.clone().map_or_else(|| File::open(&self.path).map(Arc::new), Ok);
        opened.map_err(|cause| ReadError::Io { path: self.path.clone(), cause })
    }
}

impl Scanned {
    pub fn drop_repeats(&mut self, channels: &mut BTreeMap<u32, Channel>) -> Result<(), ReadError> {
        let mut repeats = Vec::from_iter(self.blocks.drain(..self.continues.map_or(0, |it| it.1)));
        let (part, definitions) = (&self.part, &mut Definitions::default());
        for (id, count) in read_blocks(&mut repeats, &part.file()?, &part.path, definitions)?.counts
        {
            let channel = part.channels.get(&id).and_then(|id| channels.get_mut(id));
            channel.into_iter().for_each(|it| it.messages = it.messages.saturating_sub(count));
        }
        Ok(())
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
    is_ros2: bool,
    is_over_limit: bool,
    loss: Option<BTreeMap<String, String>>,
    continues: Option<(u64, usize)>,
    compresses_messages: Option<bool>,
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
                let time = u64::from_le_bytes(read_array(body)?);
                match self.blocks.last_mut() {
                    Some(run) if run.chunk.is_none() && end - run.start <= RUN_BYTES => {
                        (run.end, run.earliest) = (end, run.earliest.min(time));
                        run.latest = run.latest.max(time);
                    }
                    _ => self.blocks.push(Block {
                        start,
                        end,
                        earliest: time,
                        latest: time,
                        channels: Vec::new(),
                        chunk: None,
                        is_cut,
                    }),
                }
            }
            op::MESSAGE_INDEX => {
                let channel = u16::from_le_bytes(read_array(body)?);
                let chunk = self.blocks.last_mut().filter(|block| block.chunk.is_some());
                chunk.into_iter().for_each(|chunk| chunk.channels.push(channel));
            }
            // One that is too long or damaged costs no message.
            op::METADATA if body.limit() <= MAX_DEFINITION_BYTES => {
                let mut bytes = Vec::new();
                body.read_to_end(&mut bytes)?;
                if let Ok(Record::Metadata(record)) = mcap::parse_record(opcode, &bytes) {
                    self.note_metadata(record);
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
                    Record::Header(header) => {
                        self.is_own = header.library.starts_with(LIBRARY);
                        self.is_ros2 = header.profile == ros2::PROFILE;
                    }
                    Record::Statistics(statistics) => self.statistics = Some(statistics),
                    record => self.definitions.add(record),
                }
            }
            op::FOOTER => self.has_footer = true,
            _ => {}
        }
        Ok(())
    }

    fn note_metadata(&mut self, records::Metadata { name, metadata }: records::Metadata) {
        match &*name {
            LOSS_RECORD => self.loss = Some(metadata),
            CONTINUATION_RECORD => {
                let end = metadata.get(PREVIOUS_END_KEY).and_then(|time| time.parse().ok());
                self.continues = end.map(|end| (end, self.blocks.len()));
            }
            "rosbag2" => {
                let bag =
                    metadata.get("serialized_metadata").and_then(|it| BagMetadata::parse(it).ok());
                self.compresses_messages = bag.map(|bag| bag.compresses_messages);
            }
            _ => {}
        }
    }

    /// Each part of a summary is optional, so it serves only if it accounts for every message.
    fn contents_from_summary(&self) -> Option<Contents> {
        let statistics = self.statistics.as_ref()?;
        let counts = &statistics.channel_message_counts;
        let total = counts.values().try_fold(0u64, |total, count| total.checked_add(*count))?;
        let span = statistics.message_start_time..=statistics.message_end_time;
        let is_whole = total == statistics.message_count
            && !span.is_empty()
            && counts.keys().all(|id| self.definitions.is_complete(*id));
        is_whole
            .then(|| Contents { counts: counts.clone(), span: Some(span).filter(|_| total > 0) })
    }
}

#[derive(Default)]
struct Contents {
    counts: BTreeMap<u16, u64>,
    span: Option<RangeInclusive<u64>>,
}

/// It also corrects what the blocks say of themselves, since their writer may not have finished that.
fn read_blocks(
    blocks: &mut [Block],
    file: &Arc<File>,
    path: &Path,
    definitions: &mut Definitions,
) -> Result<Contents, ReadError> {
    let mut contents = Contents::default();
    for block in blocks {
        let (mut reader, mut records, mut latest) = (block.read(file.clone()), Vec::new(), 0);
        loop {
            match reader.next_item() {
                Ok(Some(Item::Message { channel, log_time, .. })) => {
                    *contents.counts.entry(channel).or_default() += 1;
                    let (first, last) =
                        contents.span.map_or((log_time, log_time), |it| it.into_inner());
                    contents.span = Some(first.min(log_time)..=last.max(log_time));
                    latest = latest.max(log_time);
                }
                Ok(Some(Item::Definition(definition))) => records.push(definition),
                Ok(None) => break,
                // The timeline meets the damage again, and reports it.
                Err(error) => break check_damage(error, path).map(|_| records.clear())?,
            }
        }
        (block.latest, block.channels) = (latest, Vec::new());
        records.into_iter().for_each(|record| definitions.add(record));
    }
    Ok(contents)
}

#[derive(Default)]
struct Definitions {
    schemas: HashMap<u16, Schema>,
    channels: BTreeMap<u16, records::Channel>,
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

    /// Gives the recording's id for each of the file's.
    fn describe(&self, counts: &BTreeMap<u16, u64>, all: &mut Channels) -> HashMap<u16, u32> {
        let (mut shared, mut ids) = (HashMap::new(), HashMap::new());
        for record in self.channels.values().filter(|record| self.is_complete(record.id)) {
            let key = (record.schema_id, &record.message_encoding);
            let schema = shared.entry(key).or_insert_with(|| {
                let schema = self.schemas.get(&record.schema_id).cloned().unwrap_or_default();
                all.share(Schema { encoding: record.message_encoding.clone(), ..schema })
            });
            let messages = counts.get(&record.id).copied().unwrap_or(0);
            ids.insert(record.id, all.add(record.clone(), schema, messages));
        }
        ids
    }
}
