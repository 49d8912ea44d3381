//! TCP on tokio-uring or on plain tokio, behind one pair of types.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use tokio::io::Interest;
#[cfg(target_pointer_width = "64")]
use tokio_uring::buf::BoundedBuf;

use crate::engine::io::Backend;

pub enum Listener {
    #[cfg(target_pointer_width = "64")]
    Uring(tokio_uring::net::TcpListener),
    Portable(tokio::net::TcpListener),
}

/// Dropping it closes the connection, even with a read or write under way.
pub enum Stream {
    #[cfg(target_pointer_width = "64")]
    Uring(tokio_uring::net::TcpStream),
    Portable(tokio::net::TcpStream),
}

impl Listener {
    /// Call this inside the matching runtime.
    pub fn new(listener: std::net::TcpListener, backend: Backend) -> io::Result<Listener> {
        if backend == Backend::Uring {
            #[cfg(target_pointer_width = "64")]
            return Ok(Listener::Uring(tokio_uring::net::TcpListener::from_std(listener)));
        }
        listener.set_nonblocking(true)?;
        tokio::net::TcpListener::from_std(listener).map(Listener::Portable)
    }

    /// An IPv4 peer of a dual-stack socket has an IPv4 address.
    pub async fn accept(&self) -> io::Result<(Stream, SocketAddr)> {
        let (stream, mut remote) = match self {
            #[cfg(target_pointer_width = "64")]
            Listener::Uring(listener) => {
                listener.accept().await.map(|(stream, remote)| (Stream::Uring(stream), remote))?
            }
            Listener::Portable(listener) => listener
                .accept()
                .await
                .map(|(stream, remote)| (Stream::Portable(stream), remote))?,
        };
        remote.set_ip(remote.ip().to_canonical());
        Ok((stream, remote))
    }
}

impl Stream {
    /// Fills an empty buffer, up to its capacity. The end of the stream is an error.
    pub async fn read(&self, mut buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        match self {
            #[cfg(target_pointer_width = "64")]
            Stream::Uring(stream) => {
                let outcome;
                (outcome, buffer) = stream.read(buffer).await;
                outcome?
            }
            Stream::Portable(stream) => {
                stream.async_io(Interest::READABLE, || stream.try_read_buf(&mut buffer)).await?
            }
        };
        if buffer.is_empty() { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(buffer) }
    }

    /// Writes some of `buffer[from..]`, and says how much.
    pub async fn write(&self, buffer: Vec<u8>, from: usize) -> io::Result<(usize, Vec<u8>)> {
        match self {
            #[cfg(target_pointer_width = "64")]
            Stream::Uring(stream) => {
                let (outcome, slice) = stream.write(buffer.slice(from..)).submit().await;
                Ok((outcome?, slice.into_inner()))
            }
            Stream::Portable(stream) => {
                let write = || stream.try_write(&buffer[from..]);
                Ok((stream.async_io(Interest::WRITABLE, write).await?, buffer))
            }
        }
    }
}

#[cfg(target_pointer_width = "64")]
impl Drop for Stream {
    fn drop(&mut self) {
        // tokio-uring keeps the descriptor until its operations end, and this ends them.
        if let Stream::Uring(stream) = self {
            _ = stream.shutdown(std::net::Shutdown::Both);
        }
    }
}
