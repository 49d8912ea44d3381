//! What lies between WebSocket frames and the socket: TLS, or nothing.

use std::io::{self, ErrorKind, Read, Write};

use super::lane::Lane;
use crate::time::Time;

pub type Tls = Option<rustls::Connection>;

/// The socket as tungstenite sees it, for the length of one read. It makes no system call.
pub struct Layers<'a> {
    pub now: Time,
    /// What the socket gave.
    pub received: &'a [u8],
    pub tls: &'a mut Tls,
    /// For the answers to pings and to a close.
    pub answers: &'a mut Lane,
}

impl Read for Layers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = self.tls else {
            return match self.received.read(buffer)? {
                0 => Err(ErrorKind::WouldBlock.into()),
                count => Ok(count),
            };
        };
        loop {
            match tls.reader().read(buffer) {
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock && !self.received.is_empty() =>
                {
                    tls.read_tls(&mut self.received)?;
                    tls.process_new_packets().map_err(io::Error::other)?;
                }
                outcome => return outcome,
            }
        }
    }
}

impl Write for Layers<'_> {
    fn write(&mut self, frame: &[u8]) -> io::Result<usize> {
        self.answers.push_frame(self.now, frame);
        Ok(frame.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Appends `frames` to `wire` as the socket is to have them, after whatever TLS itself has to say.
pub fn wrap(tls: &mut Tls, frames: &[u8], wire: &mut Vec<u8>) -> io::Result<()> {
    let Some(tls) = tls else { return wire.write_all(frames) };
    tls.writer().write_all(frames)?;
    while tls.wants_write() {
        tls.write_tls(wire)?;
    }
    Ok(())
}
