//! rosbag2's other forms of file, each of which is turned into a temporary MCAP file: one that is
//! compressed as a whole, and a SQLite database.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use mcap::records::MessageHeader;
use mcap::write::NoSeek;
use rusqlite::{Connection, OpenFlags};
use tempfile::NamedTempFile;

use super::room::{Room, Space};
use super::{ReadError, ros2};

pub const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

type Failure = Box<dyn std::error::Error>;

/// `None` if the file needs no unpacking. The result has no name, so nothing is left behind.
pub fn unpack(file: &File, path: &Path) -> Result<Option<File>, ReadError> {
    let unpacked = if starts_with(file, ZSTD_MAGIC) {
        decompress(file)
    } else if starts_with(file, SQLITE_MAGIC) {
        convert(path)
    } else {
        return Ok(None);
    };
    unpacked.map(Some).map_err(|error| {
        let is_full = |it: &io::Error| it.kind() == io::ErrorKind::StorageFull;
        let mut causes = std::iter::successors(Some(&*error), |error| error.source());
        let problem = match causes.any(|cause| cause.downcast_ref().is_some_and(is_full)) {
            true => format!(
                "does not fit into {} when it is unpacked; set TMPDIR to a larger disk",
                std::env::temp_dir().display()
            ),
            false => format!("cannot be unpacked: {error}"),
        };
        ReadError::unusable(path, problem)
    })
}

fn starts_with(file: &File, magic: &[u8]) -> bool {
    let mut start = vec![0; magic.len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == magic
}

fn decompress(file: &File) -> Result<File, Failure> {
    let mut decoder = zstd::Decoder::new(file)?;
    let mut start = Vec::new();
    decoder.by_ref().take(SQLITE_MAGIC.len() as u64).read_to_end(&mut start)?;
    let mut source = start.as_slice().chain(decoder);
    if start == SQLITE_MAGIC {
        let database = NamedTempFile::new()?;
        io::copy(&mut source, &mut Scratch::new(database.as_file())?)?;
        return convert(database.path());
    } else if !start.starts_with(mcap::MAGIC) {
        return Err("it holds neither an MCAP file nor a rosbag2 database".into());
    }
    let unpacked = tempfile::tempfile()?;
    match io::copy(&mut source, &mut Scratch::new(&unpacked)?) {
        // It then reads as any other file that was cut off.
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
        copied => _ = copied?,
    }
    rewound(unpacked)
}

fn convert(path: &Path) -> Result<File, Failure> {
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let converted = tempfile::tempfile()?;
    let options = mcap::WriteOptions::new().profile(ros2::PROFILE).compression(None);
    let sink = NoSeek::new(BufWriter::new(Scratch::new(&converted)?));
    let mut writer = options.disable_seeking(true).create(sink)?;

    let (definitions, mut channels) = (definitions(&database)?, HashMap::new());
    let mut topics = database.prepare("SELECT * FROM topics")?;
    let mut rows = topics.query([])?;
    while let Some(row) = rows.next()? {
        let text = |column| row.get::<_, String>(column);
        let type_name = text("type")?;
        let (language, definition) = definitions.get(&type_name).cloned().unwrap_or_default();
        let schema = writer.add_schema(&type_name, &language, definition.as_bytes())?;
        let metadata =
            BTreeMap::from_iter(text(ros2::QOS_KEY).map(|qos| (ros2::QOS_KEY.into(), qos)));
        let channel = writer.add_channel(
            schema,
            &text("name")?,
            &text("serialization_format")?,
            &metadata,
        )?;
        channels.insert(row.get::<_, i64>("id")?, channel);
    }
    let mut messages =
        database.prepare("SELECT topic_id, timestamp, data FROM messages ORDER BY id")?;
    let mut rows = messages.query([])?;
    while let Some(row) = rows.next()? {
        let channel_id = *channels.get(&row.get(0)?).ok_or("it has a message of no topic")?;
        let log_time = row.get(1)?;
        let header = MessageHeader { channel_id, sequence: 0, log_time, publish_time: log_time };
        writer.write_to_known_channel(&header, row.get_ref(2)?.as_bytes()?)?;
    }
    writer.finish()?;
    writer.into_inner().flush()?;
    rewound(converted)
}

/// The language and the text of each type. Releases before Iron keep none.
fn definitions(database: &Connection) -> rusqlite::Result<HashMap<String, (String, String)>> {
    if !database.table_exists(None, "message_definitions")? {
        return Ok(HashMap::new());
    }
    let query = "SELECT topic_type, encoding, encoded_message_definition FROM message_definitions";
    let mut statement = database.prepare(query)?;
    statement.query_map([], |row| Ok((row.get(0)?, (row.get(1)?, row.get(2)?))))?.collect()
}

fn rewound(mut file: File) -> Result<File, Failure> {
    file.rewind()?;
    // The space that was set aside and not used is given back.
    file.set_len(file.metadata()?.len())?;
    Ok(file)
}

/// Writes a temporary file, and leaves its disk a reserve.
struct Scratch<'a> {
    file: &'a File,
    room: Room,
    bytes: u64,
}

impl Scratch<'_> {
    fn new(file: &File) -> io::Result<Scratch<'_>> {
        Ok(Scratch { file, room: Room::new(file, Space::default())?, bytes: 0 })
    }
}

impl Write for Scratch<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room.reserve(self.bytes + bytes.len() as u64)?;
        self.file.write(bytes).inspect(|count| self.bytes += *count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
