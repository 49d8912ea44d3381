//! A TCP connection that blocks, and gives up at one deadline for all that it is asked.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{Domain, Socket, Type};

use crate::websocket::OPENING_TIME;

/// The head start that each of a host's addresses has over the next, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);

pub struct Tcp {
    pub socket: TcpStream,
    deadline: Instant,
}

impl Tcp {
    /// Takes the first of a host's addresses to answer.
    pub fn connect(addresses: Vec<SocketAddr>) -> io::Result<Tcp> {
        let mut addresses = addresses.into_iter();
        let deadline = Instant::now() + OPENING_TIME;
        let (mut attempts, mut failure) = (Vec::new(), ErrorKind::AddrNotAvailable.into());
        loop {
            let mut patience = STAGGER;
            match addresses.next().map(start) {
                Some(Ok(socket)) => attempts.push(socket),
                Some(Err(error)) => (failure, patience) = (error, Duration::ZERO),
                None if attempts.is_empty() => return Err(failure),
                None => {}
            }
            let Some(index) = first_to_end(&attempts, patience.min(time_left(deadline)?))? else {
                continue;
            };
            let socket = attempts.swap_remove(index);
            if let Some(error) = socket.take_error()? {
                failure = error;
                continue;
            }
            socket.set_nonblocking(false)?;
            socket.set_tcp_nodelay(true)?;
            return Ok(Tcp { socket: socket.into(), deadline });
        }
    }
}

impl Read for Tcp {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.socket.set_read_timeout(Some(time_left(self.deadline)?))?;
            match self.socket.read(buffer) {
                Err(it) if matches!(it.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                outcome => return outcome,
            }
        }
    }
}

impl Write for Tcp {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.set_write_timeout(Some(time_left(self.deadline)?))?;
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn start(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// The index of an attempt that has succeeded or failed.
fn first_to_end(attempts: &[Socket], patience: Duration) -> io::Result<Option<usize>> {
    let mut watched = Vec::from_iter(attempts.iter().map(|it| PollFd::new(it, PollFlags::OUT)));
    let timeout = Timespec::try_from(patience).unwrap_or_default();
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&timeout)))?;
    Ok(watched.iter().position(|it| !it.revents().is_empty()))
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
    left.ok_or_else(|| {
        io::Error::new(ErrorKind::TimedOut, format!("no answer in {OPENING_TIME:?}"))
    })
}
