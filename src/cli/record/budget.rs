//! The finished files of a recording, and the limit on what all its files take together.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use indicatif::BinaryBytes;

use crate::recording::{Space, Writer};
use crate::wire::qos::MAX_SCHEMA_BYTES;

const LEAST_LIMIT_BYTES: u64 = 1_000_000;
/// Kept free for what comes with a message: its schema twice over, and the start of another file.
const MARGIN_BYTES: u64 = 3 * MAX_SCHEMA_BYTES as u64;
/// Where the oldest files are deleted, there are at least about this many.
const LEAST_FILES: u64 = 8;

pub struct Budget {
    most_bytes: u64,
    deletes_oldest: bool,
    /// Oldest first, with their sizes.
    finished: VecDeque<(u64, PathBuf)>,
    finished_bytes: u64,
    deleted: u64,
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    crate::units::parse_bytes(text).ok_or("give a size such as 500MB or 20GiB")
}

pub fn parse_limit(text: &str) -> Result<u64, &'static str> {
    let bytes = Some(parse_size(text)?).filter(|&bytes| bytes >= LEAST_LIMIT_BYTES);
    bytes.ok_or("give 1MB or more, with its unit")
}

impl Budget {
    pub fn new(most_bytes: Option<u64>, deletes_oldest: bool) -> Budget {
        let (most_bytes, finished) = (most_bytes.unwrap_or(u64::MAX), VecDeque::new());
        Budget { most_bytes, deletes_oldest, finished, finished_bytes: 0, deleted: 0 }
    }

    /// How much may be set aside ahead of the need.
    pub fn step_bytes(&self) -> u64 {
        Space::default().step_bytes.min(self.most_bytes / 64)
    }

    pub fn most_file_bytes(&self) -> u64 {
        if self.deletes_oldest { self.most_bytes / LEAST_FILES } else { u64::MAX }
    }

    pub fn add(&mut self, bytes: u64, path: PathBuf) {
        self.finished_bytes += bytes;
        self.finished.push_back((bytes, path));
    }

    pub fn finished_bytes(&self) -> u64 {
        self.finished_bytes
    }

    pub fn oldest(&self) -> Option<&Path> {
        self.finished.front().map(|(_, path)| &**path)
    }

    /// Makes sure that the open file can take a payload of this size.
    pub fn make_room(&mut self, open: &mut Writer, bytes: u64) -> anyhow::Result<()> {
        let (most_bytes, spare_bytes) = (self.most_bytes, MARGIN_BYTES + self.step_bytes());
        let fits = |open: &Writer, others| {
            others + open.most_bytes_after(bytes) + spare_bytes <= most_bytes
        };
        // The open chunk may well take less than it is reckoned at, and a split is judged without it.
        if !fits(open, self.finished_bytes) || open.unflushed_bytes() > self.most_file_bytes() {
            open.flush()?;
        }
        // Nothing is deleted for a message that would not fit even then.
        let may_delete = self.deletes_oldest && fits(open, 0);
        while !fits(open, self.finished_bytes) {
            let Some((bytes, oldest)) = self.finished.front().filter(|_| may_delete) else {
                bail!("the recording has reached its --max-size of {}", BinaryBytes(most_bytes));
            };
            match std::fs::remove_file(oldest) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => {
                    removed.with_context(|| format!("cannot delete {}", oldest.display()))?
                }
            }
            (self.finished_bytes, self.deleted) = (self.finished_bytes - bytes, self.deleted + 1);
            self.finished.pop_front();
        }
        Ok(())
    }

    pub fn note(&self) -> Option<String> {
        (self.deleted > 0).then(|| {
            format!("the oldest {} files were deleted, to keep within --max-size", self.deleted)
        })
    }
}
