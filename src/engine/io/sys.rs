//! Thin wrappers over the system calls that the safe crates lack.

use std::io;
use std::os::fd::AsRawFd;
use std::ptr;
use std::time::Duration;

use libc::c_int;

/// Zeroed, page-aligned memory that becomes resident a page at a time, as it is touched.
pub struct Pages {
    start: *mut u8,
    bytes: usize,
}

impl Pages {
    pub fn new(bytes: usize) -> io::Result<Pages> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the range was just mapped, and the advice changes no contents.
        unsafe { libc::madvise(start, bytes, libc::MADV_NOHUGEPAGE) };
        Ok(Pages { start: start.cast(), bytes })
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `new`, and it is not used again.
        unsafe { libc::munmap(self.start.cast(), self.bytes) };
    }
}

pub fn set_option<T>(socket: &impl AsRawFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    let (pointer, length) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads at most `length` bytes, all within `value`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The socket's wrapping count of dropped arrivals.
pub fn socket_drops(socket: &impl AsRawFd) -> Option<u32> {
    let mut values = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let mut length = size_of_val(&values) as libc::socklen_t;
    let (descriptor, pointer) = (socket.as_raw_fd(), values.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes, all within `values`.
    let result = unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_MEMINFO, pointer, &mut length)
    };
    (result == 0).then_some(values[libc::SK_MEMINFO_DROPS as usize])
}

/// Waits for one of `watched` to be readable. A signal ends the wait as a timeout does.
pub fn poll(watched: &mut [libc::pollfd], timeout: Option<Duration>) -> io::Result<()> {
    let timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: timeout.subsec_nanos() as _,
    });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: both pointers are valid for the call, and the count is the slice's length.
    if unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, timeout, ptr::null()) } >= 0 {
        return Ok(());
    }
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::Interrupted => Ok(()),
        error => Err(error),
    }
}

pub fn watch(descriptor: c_int) -> libc::pollfd {
    libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 }
}

pub fn empty_header() -> libc::mmsghdr {
    // SAFETY: it holds only integers and raw pointers, for which zero is valid.
    unsafe { std::mem::zeroed() }
}

/// Whether a receive error says that the socket can never be read, and not just this once.
pub fn is_fatal(errno: c_int) -> bool {
    use libc::{EACCES, EBADF, EFAULT, EINVAL, ENOSYS, ENOTSOCK, EOPNOTSUPP, EPERM};
    matches!(errno, EACCES | EBADF | EFAULT | EINVAL | ENOSYS | ENOTSOCK | EOPNOTSUPP | EPERM)
}
