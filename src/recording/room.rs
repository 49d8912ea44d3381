//! Disk space that is set aside before it is needed, so that a file can always be finished.

use std::fs::File;
use std::io;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

/// Taken beyond the need while there is plenty, so that the file system is seldom asked.
const STEP_BYTES: u64 = 8 << 20;

pub struct Room {
    /// `None` for a pipe, and where the file system cannot set space aside.
    file: Option<File>,
    reserved_bytes: u64,
    most_bytes: u64,
}

impl Room {
    pub fn new(file: &File) -> io::Result<Room> {
        let file = file.metadata()?.is_file().then(|| file.try_clone()).transpose()?;
        let limit = getrlimit(Resource::Fsize).current.filter(|_| file.is_some());
        Ok(Room { file, reserved_bytes: 0, most_bytes: limit.unwrap_or(u64::MAX) })
    }

    /// Makes sure that the file can grow to this size.
    pub fn reserve(&mut self, file_bytes: u64) -> io::Result<()> {
        if file_bytes > self.most_bytes {
            return Err(Errno::FBIG.into());
        }
        let start = self.reserved_bytes;
        let Some(file) = self.file.as_ref().filter(|_| file_bytes > start) else { return Ok(()) };
        let extend = |end: u64| {
            retry_on_intr(|| fallocate(file, FallocateFlags::KEEP_SIZE, start, end - start))
                .map(|()| end)
        };
        match extend(self.most_bytes.min(file_bytes + STEP_BYTES)).or_else(|_| extend(file_bytes)) {
            Ok(end) => self.reserved_bytes = end,
            Err(full @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => return Err(full.into()),
            Err(_) => self.file = None,
        }
        Ok(())
    }

    /// Gives back what the finished file did not use.
    pub fn release(self) -> io::Result<()> {
        self.file.map_or(Ok(()), |file| file.set_len(file.metadata()?.len()))
    }
}
