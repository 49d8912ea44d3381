//! The file that a recording goes to, and the further ones when it is split.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use mcap::Compression;

use crate::recording::{Stamp, Writer};
use crate::{FlowInfo, Message};

pub const NO_CHANNEL: &str =
    "an MCAP file holds at most 65,534 flows; use several recorders with narrower patterns";

pub struct Output {
    writer: Writer,
    /// The first file, if it is a pipe or the like.
    stream: Option<File>,
    first: PathBuf,
    current: PathBuf,
    number: u32,
    compression: Option<Compression>,
    split_bytes: Option<u64>,
    earlier_bytes: u64,
}

/// Refuses at once what [`Output::create`] would refuse after connecting.
pub fn check_free(path: &Path, force: bool) -> anyhow::Result<()> {
    anyhow::ensure!(!path.is_dir(), "{} is a directory; give a file's name", path.display());
    match path.symlink_metadata() {
        Ok(_) if !force => Err(cannot_create(path, ErrorKind::AlreadyExists.into())),
        _ => Ok(()),
    }
}

pub fn is_stdout(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    identity(path).is_some_and(|out| identity(Path::new("/dev/stdout")) == Some(out))
}

fn cannot_create(path: &Path, cause: io::Error) -> anyhow::Error {
    match cause.kind() {
        ErrorKind::AlreadyExists => {
            anyhow!("{} exists; choose another name, or overwrite it with --force", path.display())
        }
        _ => anyhow!("cannot create {}: {cause}", path.display()),
    }
}

impl Output {
    pub fn create(
        path: &Path,
        force: bool,
        compression: Option<Compression>,
        split_bytes: Option<u64>,
    ) -> anyhow::Result<Output> {
        let file =
            File::options().write(true).create(true).create_new(!force).truncate(false).open(path);
        let file = file.map_err(|cause| cannot_create(path, cause))?;
        let stream = (!file.metadata()?.is_file()).then(|| file.try_clone()).transpose()?;
        if stream.is_none() {
            let is_held = matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock));
            anyhow::ensure!(
                !is_held,
                "another recorder is writing {}; stop it first",
                path.display()
            );
            file.set_len(0).map_err(|cause| cannot_create(path, cause))?;
        }
        Ok(Output {
            writer: Writer::new(file, compression).with_context(|| cannot_write(path))?,
            stream,
            first: path.into(),
            current: path.into(),
            number: 0,
            compression,
            split_bytes,
            earlier_bytes: 0,
        })
    }

    pub fn add_flow(&mut self, flow: &Arc<FlowInfo>) -> anyhow::Result<()> {
        self.writer.add_flow(flow).map(drop).with_context(|| cannot_write(&self.current))
    }

    /// False if the file has no channel left for the message's flow.
    pub fn write(&mut self, message: &Message, stamp: Stamp) -> anyhow::Result<bool> {
        if self.writer.is_full()
            || self.split_bytes.is_some_and(|most| self.writer.file_bytes() >= most)
        {
            self.split()?;
        }
        self.writer.write(message, stamp).with_context(|| cannot_write(&self.current))
    }

    /// Fails if a pipe's reader has left, even with nothing to write.
    pub fn flush(&mut self) -> anyhow::Result<()> {
        if self.stream.as_ref().is_some_and(crate::cli::terminal::has_no_reader) {
            let broken = io::Error::from(ErrorKind::BrokenPipe);
            return Err(broken).with_context(|| cannot_write(&self.current));
        }
        self.writer.flush().with_context(|| cannot_write(&self.current))
    }

    pub fn bytes(&self) -> u64 {
        self.earlier_bytes + self.writer.file_bytes()
    }

    pub fn add_metadata(
        &mut self,
        name: &str,
        metadata: BTreeMap<String, String>,
    ) -> anyhow::Result<()> {
        self.writer.add_metadata(name, metadata).with_context(|| cannot_write(&self.current))
    }

    /// Names the files that were written.
    pub fn finish(self) -> anyhow::Result<String> {
        self.writer.finish().with_context(|| cannot_write(&self.current))?;
        Ok(match self.first == self.current {
            true => self.first.display().to_string(),
            false => format!("{} through {}", self.first.display(), self.current.display()),
        })
    }

    /// A number that is in use is passed over, even with `--force`, which named only the first.
    fn split(&mut self) -> anyhow::Result<()> {
        let (file, path) = loop {
            self.number += 1;
            let path = self.first.with_extension(format!("{}.mcap", self.number));
            match File::create_new(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => break (created.map_err(|cause| cannot_create(&path, cause))?, path),
            }
        };
        let next =
            Writer::new(file, self.compression).inspect_err(|_| _ = std::fs::remove_file(&path));
        let next = next.with_context(|| format!("cannot start {}", path.display()))?;
        self.stream = None;
        self.earlier_bytes += self.writer.file_bytes();
        let full = std::mem::replace(&mut self.current, path);
        std::mem::replace(&mut self.writer, next).finish().with_context(|| cannot_write(&full))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}, which keeps only what came before", path.display())
}
