//! A TCP connection that never blocks, with or without TLS.

use std::io::{BufRead, ErrorKind, Write};
use std::net::TcpStream;

use anyhow::{Context, bail};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustls::ClientConnection;

use crate::target::ClientCounters;

pub struct Stream {
    pub socket: TcpStream,
    /// What the caller has written, of which the first `taken` bytes have gone.
    pub output: Vec<u8>,
    taken: usize,
    tls: Option<Box<ClientConnection>>,
    /// The server sends one line in the clear before TLS begins.
    awaits_line: bool,
}

impl Stream {
    pub fn new(socket: TcpStream, tls: Option<ClientConnection>, greets_in_clear: bool) -> Stream {
        let mut tls = tls.map(Box::new);
        tls.iter_mut().for_each(|tls| tls.set_buffer_limit(None));
        let awaits_line = greets_in_clear && tls.is_some();
        Stream { socket, output: Vec::new(), taken: 0, tls, awaits_line }
    }

    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.output.len() - self.taken
    }

    /// Makes at most one system call. True if more waits for room in the socket.
    pub fn send(&mut self, counters: &mut ClientCounters) -> anyhow::Result<bool> {
        let written = match &mut self.tls {
            _ if self.awaits_line => return Ok(false),
            None if self.output.is_empty() => return Ok(false),
            None => self.socket.write(&self.output[self.taken..]).inspect(|it| self.taken += it),
            Some(tls) => {
                if !tls.wants_write() {
                    tls.writer().write_all(&self.output)?;
                    self.output.clear();
                }
                if !tls.wants_write() {
                    return Ok(false);
                }
                tls.write_tls(&mut self.socket)
            }
        };
        match written {
            Ok(bytes) => {
                counters.packets_sent += 1;
                counters.bytes_sent += bytes as u64;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error).context("cannot write to the server"),
        }
        // Moving the rest up after each write would copy a large message many times.
        if self.taken >= self.unsent_bytes() {
            self.output.drain(..std::mem::take(&mut self.taken));
        }
        Ok(!self.output.is_empty() || self.tls.as_ref().is_some_and(|tls| tls.wants_write()))
    }

    /// Adds to `input` with one system call. That reads as much as `input` has room for or, with
    /// TLS, as much as `records` has.
    pub fn receive(
        &mut self,
        input: &mut Vec<u8>,
        records: &mut Vec<u8>,
        counters: &mut ClientCounters,
    ) -> anyhow::Result<()> {
        records.clear();
        let into = if self.tls.is_some() { &mut *records } else { &mut *input };
        match rustix::net::recv(&self.socket, spare_capacity(into), RecvFlags::empty()) {
            Ok((0, _)) => bail!("the server closed a connection"),
            Ok((bytes, _)) => counters.bytes_received += bytes as u64,
            Err(Errno::AGAIN) => return Ok(()),
            Err(error) => return Err(error).context("cannot read from the server"),
        }
        counters.packets_received += 1;
        let Some(tls) = &mut self.tls else { return Ok(()) };
        if self.awaits_line {
            self.awaits_line = !records.ends_with(b"\n");
            return Ok(());
        }
        let mut rest = &records[..];
        while tls.read_tls(&mut rest)? > 0 {
            tls.process_new_packets().context("TLS with the server failed")?;
            let mut reader = tls.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                input.extend_from_slice(chunk);
                let length = chunk.len();
                reader.consume(length);
            }
            // Reading from an empty slice would be taken for the end of the stream.
            if rest.is_empty() {
                break;
            }
        }
        Ok(())
    }
}
