//! Disk space that is set aside before it is needed, so that a file can always be finished.

use std::fs::File;
use std::io;

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

/// By default a twentieth of the disk stays free, or this if it is less.
const MOST_DEFAULT_RESERVE_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub struct Space {
    /// What stays free for the machine's other programs.
    pub reserve_bytes: Option<u64>,
    /// Taken beyond the need while there is plenty, so that the file system is seldom asked.
    pub step_bytes: u64,
}

impl Default for Space {
    fn default() -> Space {
        Space { reserve_bytes: None, step_bytes: 8 << 20 }
    }
}

pub struct Room {
    /// `None` for a pipe.
    file: Option<File>,
    space: Space,
    reserved_bytes: u64,
    most_bytes: u64,
}

impl Room {
    pub fn new(file: &File, space: Space) -> io::Result<Room> {
        let file = file.metadata()?.is_file().then(|| file.try_clone()).transpose()?;
        let limit = getrlimit(Resource::Fsize).current.filter(|_| file.is_some());
        Ok(Room { file, space, reserved_bytes: 0, most_bytes: limit.unwrap_or(u64::MAX) })
    }

    /// Makes sure that the file can grow to this size.
    pub fn reserve(&mut self, file_bytes: u64) -> io::Result<()> {
        if file_bytes > self.most_bytes {
            return Err(Errno::FBIG.into());
        }
        let start = self.reserved_bytes;
        let Some(file) = self.file.as_ref().filter(|_| file_bytes > start) else { return Ok(()) };
        let spare_bytes = self.spare_bytes(file, file_bytes - start)?;
        let extend = |end: u64| {
            match retry_on_intr(|| fallocate(file, FallocateFlags::KEEP_SIZE, start, end - start)) {
                Err(full @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(full),
                // Not every file system can set space aside.
                _ => Ok(end),
            }
        };
        let ample = self.most_bytes.min(file_bytes + self.space.step_bytes.min(spare_bytes));
        self.reserved_bytes = extend(ample).or_else(|_| extend(file_bytes))?;
        Ok(())
    }

    /// Gives back what the finished file did not use.
    pub fn release(self) -> io::Result<()> {
        self.file.map_or(Ok(()), |file| file.set_len(file.metadata()?.len()))
    }

    /// What the disk has beyond its reserve, once `wanted_bytes` are taken.
    fn spare_bytes(&self, file: &File, wanted_bytes: u64) -> io::Result<u64> {
        let Some(disk) = fstatvfs(file).ok().filter(|disk| disk.f_blocks > 0) else {
            return Ok(u64::MAX);
        };
        let [free, size] =
            [disk.f_bavail, disk.f_blocks].map(|it| it.saturating_mul(disk.f_frsize));
        let reserve = self.space.reserve_bytes.unwrap_or(MOST_DEFAULT_RESERVE_BYTES.min(size / 20));
        free.checked_sub(reserve + wanted_bytes).ok_or_else(|| {
            let reserve = indicatif::BinaryBytes(reserve);
            let problem = format!("No space left on the disk beyond its reserve of {reserve}");
            io::Error::new(io::ErrorKind::StorageFull, problem)
        })
    }
}
