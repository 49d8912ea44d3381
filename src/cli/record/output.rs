//! The file that a recording goes to, and the further ones when it is split.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use mcap::Compression;

use super::budget::{self, Budget};
use super::latches::Latches;
use super::topics::Topics;
use crate::recording::{Options, Space, Stamp, Writer};
use crate::{FlowInfo, Message};

pub const NO_CHANNEL: &str =
    "an MCAP file holds at most 65,534 flows; use several recorders with narrower patterns";

#[derive(Clone, clap::Args)]
#[group(id = "output")]
pub struct Args {
    /// The MCAP file to write
    #[arg(long, short, value_name = "F")]
    pub out: PathBuf,

    /// Overwrite the file if it exists
    #[arg(long)]
    force: bool,

    /// Go on in a new file, NAME.1.mcap and so on, after this many MiB
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    split: Option<u32>,

    /// Go on in a new file after this long
    #[arg(long, value_name = "D", value_parser = parse_split_time)]
    split_time: Option<Duration>,

    /// Stop before the files together take more than this, such as 20GB
    #[arg(long, value_name = "SIZE", value_parser = budget::parse_limit)]
    max_size: Option<u64>,

    /// At --max-size, delete this recording's oldest file and go on
    #[arg(long, requires = "max_size")]
    delete_oldest: bool,

    /// Stop when the disk has only this much free [default: 5% of it, and at most 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = budget::parse_size)]
    reserve: Option<u64>,

    /// How chunks are compressed
    #[arg(long, value_enum, default_value_t = ChunkCompression::Zstd)]
    compression: ChunkCompression,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ChunkCompression {
    Zstd,
    Lz4,
    None,
}

pub struct Output {
    writer: Writer,
    options: Options,
    /// The first file, if it is a pipe or the like.
    stream: Option<File>,
    first: PathBuf,
    current: PathBuf,
    number: u32,
    split_bytes: u64,
    split_time: Duration,
    /// The size of the current file's repeats, which do not count towards a split.
    repeated_bytes: u64,
    /// The log times of the current file's first and last messages.
    span: Option<(u64, u64)>,
    budget: Budget,
    latches: Latches,
    topics: Topics,
}

fn parse_split_time(text: &str) -> Result<Duration, &'static str> {
    let time = crate::units::parse_duration(text).ok().filter(|time| time.as_secs() > 0);
    time.ok_or("give a time of 1s or more, such as 10m")
}

impl Args {
    /// Refuses at once what [`Output::create`] would refuse after connecting.
    pub fn check(&self) -> anyhow::Result<()> {
        let path = &self.out;
        anyhow::ensure!(!path.is_dir(), "{} is a directory; give a file's name", path.display());
        anyhow::ensure!(
            !self.delete_oldest
                || !(is_stdout(path) || path.metadata().is_ok_and(|it| !it.is_file())),
            "--delete-oldest needs --out to be a regular file"
        );
        match path.symlink_metadata() {
            Ok(_) if !self.force => Err(cannot_create(path, ErrorKind::AlreadyExists.into())),
            _ => Ok(()),
        }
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
    pub fn create(args: &Args, is_ros2: bool) -> anyhow::Result<Output> {
        let (path, is_new) = (&*args.out, !args.force);
        let file =
            File::options().write(true).create(true).create_new(is_new).truncate(false).open(path);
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
        let compression = match args.compression {
            ChunkCompression::Zstd => Some(Compression::Zstd),
            ChunkCompression::Lz4 => Some(Compression::Lz4),
            ChunkCompression::None => None,
        };
        let budget = Budget::new(args.max_size, args.delete_oldest);
        let space = Space { reserve_bytes: args.reserve, step_bytes: budget.step_bytes() };
        let options = Options { compression, space, is_ros2 };
        let split_bytes = args.split.map_or(u64::MAX, |mebibytes| u64::from(mebibytes) << 20);
        Ok(Output {
            writer: start(file, path, options, is_new)?,
            options,
            stream,
            first: path.into(),
            current: path.into(),
            number: 0,
            split_bytes: split_bytes.min(budget.most_file_bytes()),
            split_time: args.split_time.unwrap_or(Duration::MAX),
            repeated_bytes: 0,
            span: None,
            budget,
            latches: Latches::default(),
            topics: Topics::new(is_ros2),
        })
    }

    /// For a flow that has just opened.
    pub fn add_flow(&mut self, flow: &Arc<FlowInfo>) -> anyhow::Result<()> {
        self.latches.forget(&flow.name);
        self.channel(flow, 0).map(drop)
    }

    /// False if the file has no channel left for the message's flow.
    pub fn write(&mut self, message: &Message, stamp: Stamp) -> anyhow::Result<bool> {
        if let Some((first, last)) = self.span
            && (self.writer.is_full()
                || self.writer.file_bytes() - self.repeated_bytes >= self.split_bytes
                || Duration::from_nanos(stamp.received - first) >= self.split_time)
        {
            self.split()?;
            self.repeat_latched(last, stamp.received)?;
        }
        let is_written = self.append(message, stamp)?;
        if is_written {
            self.span = Some((self.span.map_or(stamp.received, |span| span.0), stamp.received));
            self.latches.keep(message, stamp);
        }
        Ok(is_written)
    }

    /// What the user should know of the files.
    pub fn notes(&self) -> impl Iterator<Item = String> + use<> {
        self.topics.note().into_iter().chain(self.latches.note()).chain(self.budget.note())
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
        self.budget.finished_bytes() + self.writer.file_bytes()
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
        let oldest = self.budget.oldest().map(|oldest| format!("{} through ", oldest.display()));
        Ok(format!("{}{}", oldest.unwrap_or_default(), self.current.display()))
    }

    /// The flow's channel, with room for a payload of this size.
    fn channel(&mut self, flow: &Arc<FlowInfo>, bytes: usize) -> anyhow::Result<Option<u16>> {
        self.budget.make_room(&mut self.writer, bytes as u64)?;
        self.writer
            .add_flow(flow, || self.topics.of(flow))
            .with_context(|| cannot_write(&self.current))
    }

    fn append(&mut self, message: &Message, stamp: Stamp) -> anyhow::Result<bool> {
        let Some(channel) = self.channel(&message.flow, message.payload.len())? else {
            return Ok(false);
        };
        self.writer.write(channel, message, stamp).with_context(|| cannot_write(&self.current))?;
        Ok(true)
    }

    /// So that the file can be viewed by itself. They keep their sequences and publish times.
    fn repeat_latched(&mut self, previous_end: u64, now: u64) -> anyhow::Result<()> {
        for (message, published) in self.latches.in_force(now) {
            self.append(&message, Stamp { published, received: now })?;
        }
        self.writer.end_repeats(previous_end).with_context(|| cannot_write(&self.current))?;
        self.repeated_bytes = self.writer.file_bytes();
        Ok(())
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
        let next = start(file, &path, self.options, true)?;
        (self.stream, self.span, self.repeated_bytes) = (None, None, 0);
        let full = std::mem::replace(&mut self.current, path);
        let finished = std::mem::replace(&mut self.writer, next).finish();
        self.budget.add(finished.with_context(|| cannot_write(&full))?, full);
        Ok(())
    }
}

/// A file that `is_new` is not left behind if nothing can be written to it.
fn start(file: File, path: &Path, options: Options, is_new: bool) -> anyhow::Result<Writer> {
    let writer = Writer::new(file, options);
    if writer.is_err() && is_new {
        _ = std::fs::remove_file(path);
    }
    writer.with_context(|| format!("cannot start {}", path.display()))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}, which keeps only what came before", path.display())
}
