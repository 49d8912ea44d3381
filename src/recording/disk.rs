//! The thread that puts a recording on disk, so that a slow disk does not delay receiving.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mcap::records::op;

/// Chunks that may wait for the disk before the recorder has to.
const QUEUED_CHUNKS: usize = 32;
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

enum Batch {
    Records(Vec<u8>),
    /// Takes the place of the first bytes.
    Header(Vec<u8>),
    Ending(Vec<u8>),
}

pub struct Disk {
    batches: SyncSender<Batch>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Disk {
    pub fn start(file: File) -> io::Result<Disk> {
        let (batches, received) = sync_channel(QUEUED_CHUNKS);
        let thread = std::thread::Builder::new().name("disk".into());
        Ok(Disk { batches, thread: Some(thread.spawn(move || store(file, &received))?) })
    }

    /// Takes whole records, or none. An error may be that of an earlier call.
    pub fn append(&mut self, records: Vec<u8>) -> io::Result<()> {
        self.batches.send(Batch::Records(records)).or_else(|_| self.join())
    }

    /// Only for a regular file.
    pub fn replace_header(&mut self, header: Vec<u8>) -> io::Result<()> {
        self.batches.send(Batch::Header(header)).or_else(|_| self.join())
    }

    /// Takes the rest of the file, and waits until all of it is on disk.
    pub fn finish(&mut self, ending: Vec<u8>) -> io::Result<()> {
        _ = self.batches.send(Batch::Ending(ending));
        self.join()
    }

    fn join(&mut self) -> io::Result<()> {
        let outcome = self.thread.take().and_then(|thread| thread.join().ok());
        outcome.unwrap_or_else(|| Err(io::Error::other("an earlier write failed")))
    }
}

/// Each batch is written with a provisional ending, which the next one overwrites. So the file
/// is valid between any two writes, and any MCAP reader opens what a killed recorder leaves.
fn store(mut file: File, batches: &Receiver<Batch>) -> io::Result<()> {
    let is_regular = file.metadata()?.is_file();
    let ending = if is_regular { provisional_ending() } else { Vec::new() };
    let (mut stored, mut synced, mut last_sync) = (0, 0, Instant::now());
    for batch in batches {
        let (bytes, length, is_last) = match batch {
            Batch::Records(records) if records.is_empty() => (records, 0, false),
            Batch::Records(records) => ([&records[..], &ending].concat(), records.len(), false),
            Batch::Ending(bytes) => (bytes, 0, true),
            Batch::Header(header) => {
                file.write_all_at(&header, 0).map(|()| (Vec::new(), 0, false))?
            }
        };
        if let Err(error) = file.write_all(&bytes) {
            // Even a full disk has room for this, since it was there before.
            _ = file.seek(SeekFrom::Start(stored)).and_then(|_| file.write_all(&ending));
            _ = file.set_len(stored + ending.len() as u64);
            return Err(error);
        }
        stored += length as u64;
        if is_regular {
            file.seek(SeekFrom::Start(stored))?;
            if is_last || (synced < stored && last_sync.elapsed() >= SYNC_INTERVAL) {
                file.sync_data()?;
                (synced, last_sync) = (stored, Instant::now());
            }
        }
        if is_last {
            break;
        }
    }
    Ok(())
}

/// A Data End and a Footer whose fields are all zero: no checksums and no summary.
fn provisional_ending() -> Vec<u8> {
    let zeroed = |opcode: u8, length: u64| {
        [&[opcode][..], &length.to_le_bytes(), &vec![0; length as usize]].concat()
    };
    [&zeroed(op::DATA_END, 4), &zeroed(op::FOOTER, 20), mcap::MAGIC].concat()
}
