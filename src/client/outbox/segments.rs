//! An outbox's files. Each is named by its stream and first position. It starts with how many of its
//! bytes are known to be synced, and then has messages back to back, each after its length and a checksum.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::wire::frame::MAX_MESSAGE_BYTES;

/// A file takes no further messages once it has this much.
const SEGMENT_BYTES: u64 = 4 << 20;
pub const HEAD_BYTES: u64 = 8;
const FIRST_OFFSET: u64 = size_of::<u64>() as u64;

pub struct Segments {
    path: PathBuf,
    /// It holds the lock, which ends with the process.
    directory: File,
    pub stream: u64,
    all: VecDeque<Segment>,
    /// The last of them, if it takes more.
    open: Option<File>,
    /// The position of the next message.
    pub end: u64,
}

struct Segment {
    first: u64,
    bytes: u64,
}

/// A message's position, and where it lies in its file.
#[derive(Clone, Copy)]
pub struct Place {
    pub position: u64,
    pub offset: u64,
}

fn checksum(message: &[u8]) -> [u8; 4] {
    // With the length, so that a block of zeros is no empty message.
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&(message.len() as u32).to_be_bytes());
    hasher.update(message);
    hasher.finalize().to_be_bytes()
}

/// `None` at the end, and for a message that is cut short or damaged.
fn read_message(file: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let (mut head, mut message) = (Vec::new(), Vec::new());
    file.take(HEAD_BYTES).read_to_end(&mut head)?;
    let Some((length, sum)) = head.split_first_chunk() else { return Ok(None) };
    let length = (u32::from_be_bytes(*length) as usize).min(MAX_MESSAGE_BYTES);
    file.take(length as u64).read_to_end(&mut message)?;
    Ok((message.len() == length && checksum(&message) == sum).then_some(message))
}

fn damaged(path: &Path) -> io::Error {
    let message = format!("{path:?} is damaged; move it away to go on without its messages");
    io::Error::new(ErrorKind::InvalidData, message)
}

impl Segments {
    /// One that holds nothing starts a new stream, so that a copy of it can repeat no position.
    pub fn open(path: PathBuf) -> io::Result<Segments> {
        let made = Vec::from_iter(path.ancestors().take_while(|it| !it.exists()));
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        for parent in made.into_iter().filter_map(Path::parent) {
            File::open(parent)?.sync_all()?;
        }
        let directory = File::open(&path)?;
        if directory.try_lock().is_err() {
            return Err(io::Error::new(ErrorKind::ResourceBusy, "another publisher is using it"));
        }
        let mut found = Vec::new();
        for entry in fs::read_dir(&path)? {
            let (name, bytes) = entry.and_then(|it| Ok((it.file_name(), it.metadata()?.len())))?;
            let parse = |(stream, first): (&str, &str)| {
                let first = first.parse().ok().filter(|it| (1..1 << 62).contains(it))?;
                Some((Segment { first, bytes }, u64::from_str_radix(stream, 16).ok()?))
            };
            found.extend(name.to_str().and_then(|name| name.split_once('-')).and_then(parse));
        }
        found.sort_by_key(|(segment, _)| segment.first);
        let stream = found.last().map_or_else(|| fastrand::u64(..), |last| last.1);
        if found.iter().any(|it| it.1 != stream) {
            return Err(damaged(&path));
        }
        let all = found.into_iter().map(|(segment, _)| segment).collect();
        let mut segments = Segments { path, directory, stream, all, open: None, end: 1 };
        segments.find_end()?;
        Ok(segments)
    }

    /// That of the oldest message.
    pub fn start(&self) -> Place {
        Place { position: self.all.front().map_or(self.end, |it| it.first), offset: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.all.iter().map(|segment| segment.bytes).sum()
    }

    /// Returns once they are on the disk. After an error none of them is.
    pub fn append(&mut self, messages: &[&[u8]]) -> io::Result<()> {
        if self.open.is_none() {
            let mut options = OpenOptions::new();
            let file = options
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(self.file(self.end))?;
            self.directory.sync_all()?;
            self.all.push_back(Segment { first: self.end, bytes: FIRST_OFFSET });
            self.open = Some(file);
        }
        let (file, last) = self.open.as_ref().zip(self.all.back_mut()).expect("it has one now");
        let mut bytes = Vec::new();
        for message in messages {
            bytes.extend((message.len() as u32).to_be_bytes().into_iter().chain(checksum(message)));
            bytes.extend_from_slice(message);
        }
        let written = file.write_all_at(&bytes, last.bytes).and_then(|()| file.sync_data());
        written.inspect_err(|_| _ = file.set_len(last.bytes))?;
        last.bytes += bytes.len() as u64;
        // Only now is it true. It does no harm if it is lost, or reaches the disk late.
        _ = file.write_all_at(&last.bytes.to_be_bytes(), 0);
        self.end += messages.len() as u64;
        self.open.take_if(|_| last.bytes >= SEGMENT_BYTES);
        Ok(())
    }

    /// Some messages from `place` on, each with the place of the next. There must be one.
    pub fn read(&self, mut place: Place, most_bytes: u64) -> io::Result<Vec<(Vec<u8>, Place)>> {
        let index = self.all.partition_point(|segment| segment.first <= place.position) - 1;
        let Segment { first, bytes } = self.all[index];
        place.offset = if place.position == first { FIRST_OFFSET } else { place.offset };
        let mut file = BufReader::new(File::open(self.file(first))?);
        let (end, mut messages) =
            (bytes.min(file.seek(SeekFrom::Start(place.offset))? + most_bytes), Vec::new());
        while messages.is_empty() || place.offset < end {
            let Some(message) = read_message(&mut file)? else {
                return if messages.is_empty() { Err(damaged(&self.path)) } else { Ok(messages) };
            };
            let offset = place.offset + HEAD_BYTES + message.len() as u64;
            place = Place { position: place.position + 1, offset };
            messages.push((message, place));
        }
        Ok(messages)
    }

    /// Deletes the files that have nothing from `position` on.
    pub fn release_before(&mut self, position: u64) -> io::Result<()> {
        while let Some(first) = self.all.front().map(|segment| segment.first)
            && self.all.get(1).map_or(self.end, |next| next.first) <= position
        {
            fs::remove_file(self.file(first))?;
            self.all.pop_front();
            self.open.take_if(|_| self.all.is_empty());
        }
        Ok(())
    }

    fn file(&self, first: u64) -> PathBuf {
        self.path.join(format!("{:016x}-{first:020}", self.stream))
    }

    /// A write that the power cut short leaves part of a message, whose publish call never returned.
    /// A synced message may have been sent, so its position must never be given to another.
    fn find_end(&mut self) -> io::Result<()> {
        let Some(Segment { first, .. }) = self.all.pop_back() else { return Ok(()) };
        let file = OpenOptions::new().read(true).write(true).open(self.file(first))?;
        let (mut reader, mut bytes) = (BufReader::new(&file), FIRST_OFFSET);
        let mut synced = Vec::new();
        reader.by_ref().take(FIRST_OFFSET).read_to_end(&mut synced)?;
        self.end = first;
        while let Some(message) = read_message(&mut reader)? {
            (self.end, bytes) = (self.end + 1, bytes + HEAD_BYTES + message.len() as u64);
        }
        if bytes < synced.try_into().map_or(0, u64::from_be_bytes) {
            return Err(damaged(&self.path));
        }
        file.set_len(bytes).and_then(|()| file.sync_all())?;
        self.all.push_back(Segment { first, bytes });
        self.open = Some(file);
        Ok(())
    }
}

impl Drop for Segments {
    /// A child process that is starting shares the descriptor, so closing it may not be enough.
    fn drop(&mut self) {
        _ = self.directory.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(segments: &Segments) -> Vec<Vec<u8>> {
        let (mut place, mut all) = (segments.start(), Vec::new());
        while place.position < segments.end {
            for (message, next) in segments.read(place, 10).unwrap() {
                all.push(message);
                place = next;
            }
        }
        all
    }

    #[test]
    fn a_write_that_was_cut_short_anywhere_leaves_the_whole_messages() {
        let messages: [&[u8]; 3] = [b"first", b"", b"third"];
        for length in 0..=42 {
            let directory = tempfile::tempdir().unwrap();
            let open = || Segments::open(directory.path().join("a/b")).unwrap();
            let mut segments = open();
            segments.append(&messages).unwrap();
            let file = OpenOptions::new().write(true).open(segments.file(1)).unwrap();
            file.write_all_at(&[0; 8], 0).unwrap();
            file.set_len(length).and_then(|()| file.set_len(length + 20 * (length % 2))).unwrap();
            let stream = segments.stream;
            drop(segments);

            let mut segments = open();
            segments.append(&[b"next"]).unwrap();
            let whole = [21, 29, 42].into_iter().filter(|&end| end <= length).count();
            assert_eq!(contents(&segments), [&messages[..whole], &[b"next"]].concat(), "{length}");
            assert_eq!(segments.stream, stream);
        }
    }

    #[test]
    fn damage_to_a_synced_message_is_refused_and_left_as_it_is() {
        for offset in FIRST_OFFSET as usize..34 {
            let directory = tempfile::tempdir().unwrap();
            let mut segments = Segments::open(directory.path().into()).unwrap();
            segments.append(&[b"first", b"other"]).unwrap();
            let path = segments.file(1);
            drop(segments);
            let mut bytes = fs::read(&path).unwrap();
            bytes[offset] ^= 1;
            fs::write(&path, &bytes).unwrap();

            let error = Segments::open(directory.path().into()).err().map(|it| it.kind());
            assert_eq!(error, Some(ErrorKind::InvalidData), "{offset}");
            assert_eq!(fs::read(&path).unwrap(), bytes);
        }
    }

    #[test]
    fn files_go_once_all_in_them_is_confirmed_and_the_next_run_has_a_new_stream() {
        let directory = tempfile::tempdir().unwrap();
        let open = || Segments::open(directory.path().into());
        let (mut segments, large) = (open().unwrap(), vec![1; SEGMENT_BYTES as usize]);
        assert_eq!(open().err().map(|it| it.kind()), Some(ErrorKind::ResourceBusy));
        [&large[..], b"a", b"b"].iter().for_each(|message| segments.append(&[message]).unwrap());
        assert_eq!(contents(&segments).len(), 3);
        segments.release_before(3).unwrap();
        assert_eq!(contents(&segments), [b"a", b"b"]);
        segments.release_before(4).unwrap();
        let stream = segments.stream;
        drop(segments);
        assert_ne!(open().unwrap().stream, stream);
    }
}
