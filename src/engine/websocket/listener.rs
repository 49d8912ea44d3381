//! Takes TCP connections through TLS and the HTTP upgrade, away from the shards.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tungstenite::handshake::machine::TryParse;
use tungstenite::handshake::server::{Request, create_response, write_response};

use super::Accepted;
use crate::engine::io::IoError;
use crate::engine::mailboxes::{Mailboxes, ShardInput};
use crate::engine::thread::TaskThread;
use crate::engine::tls::Certificate;
use crate::net::{Carrier, Path};
use crate::time::Time;
use crate::websocket::{MAX_HEAD_BYTES, OPENING_TIME, Role, Stream};

/// A connection must finish its upgrade before this many later ones have come. So those that stall
/// make way for new ones, and keep no one out.
const MAX_OPENING: usize = 4096;

const REFUSAL: &str = "HTTP/1.1 426 Upgrade Required\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nConnection: close\r\nContent-Type: text/plain\r\n\r\n\
    This is a flowhub hub's address for WebSocket. A reverse proxy must pass the upgrade on.\n";

pub struct Listener {
    socket: std::net::TcpListener,
    /// With the real port, if 0 was asked for.
    pub address: SocketAddr,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> Result<Listener, IoError> {
        let bind = || {
            let socket =
                Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.bind(&address.into())?;
            socket.listen(MAX_OPENING as i32)?;
            let socket = std::net::TcpListener::from(socket);
            Ok(Listener { address: socket.local_addr()?, socket })
        };
        bind().map_err(|cause: io::Error| {
            let remedy = match cause.kind() {
                ErrorKind::PermissionDenied => "a port below 1024 needs CAP_NET_BIND_SERVICE",
                _ => "choose another address with --websocket",
            };
            IoError::Bind { address, cause, remedy }
        })
    }

    /// Holds at most `connections` open at once, counting those that the shards have.
    pub fn spawn(
        self,
        connections: usize,
        certificate: Option<Arc<Certificate>>,
        mailboxes: Arc<Mailboxes>,
    ) -> io::Result<TaskThread> {
        TaskThread::spawn("websocket", async move |stopped| {
            let listener = TcpListener::from_std(self.socket).expect("it is a listening socket");
            let accepting = accept(listener, connections, certificate, mailboxes);
            accepting.or(async { _ = stopped.await }).await;
        })
    }
}

async fn accept(
    listener: TcpListener,
    connections: usize,
    certificate: Option<Arc<Certificate>>,
    mailboxes: Arc<Mailboxes>,
) {
    let places = Arc::new(Semaphore::new(connections));
    let mut opening = VecDeque::<tokio::task::JoinHandle<()>>::new();
    for shard in (0..mailboxes.shards.len()).cycle() {
        let (socket, remote) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a WebSocket connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        while (opening.len() >= MAX_OPENING || places.available_permits() == 0)
            && let Some(oldest) = opening.pop_front()
        {
            oldest.abort();
            _ = oldest.await;
        }
        let Ok(place) = places.clone().try_acquire_owned() else {
            tracing::warn!("refused a WebSocket connection, since all {connections} are in use");
            continue;
        };
        let (certificate, mailboxes) = (certificate.clone(), mailboxes.clone());
        let open = async move {
            let opened = tokio::time::timeout(OPENING_TIME, open(socket, certificate)).await;
            match opened.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok((stream, path)) => {
                    let accepted = Box::new(Accepted::new(Time::now(), stream, path, place));
                    mailboxes.tell_shards([(shard, ShardInput::Stream(accepted))]);
                }
                Err(error) => tracing::debug!(from = %remote, "no WebSocket was opened: {error}"),
            }
        };
        opening.push_back(tokio::spawn(open.boxed()));
        // Those that are under way come first, or a crowd would push them all out.
        tokio::task::yield_now().await;
    }
}

async fn open(
    mut socket: TcpStream,
    certificate: Option<Arc<Certificate>>,
) -> io::Result<(Stream, Path)> {
    socket.set_nodelay(true)?;
    let (mut remote, local) = (socket.peer_addr()?, socket.local_addr()?.ip().to_canonical());
    remote.set_ip(remote.ip().to_canonical());
    let (socket, tls) = match certificate {
        Some(certificate) => {
            let mut secured = certificate.accept(socket).await?;
            upgrade(&mut secured).await?;
            let (socket, tls) = secured.into_inner();
            (socket, Some(tls.into()))
        }
        None => {
            upgrade(&mut socket).await?;
            (socket, None)
        }
    };
    let path = Path { local: Some(local), carrier: Carrier::WebSocket, ..remote.into() };
    Ok((Stream::new(socket.into_std()?, tls, Role::Server)?, path))
}

async fn upgrade(link: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    let mut head = Vec::with_capacity(1024);
    let response = loop {
        let room = (MAX_HEAD_BYTES - head.len()) as u64;
        if (&mut *link).take(room).read_buf(&mut head).await? == 0 {
            return Err(io::Error::other("the request was cut short, or too long"));
        }
        match Request::try_parse(&head) {
            Ok(None) => {}
            Ok(Some((length, request))) if length == head.len() => break create_response(&request),
            Ok(Some(_)) => return Err(io::Error::other("data came before the upgrade")),
            Err(error) => break Err(error),
        }
    };
    head.clear();
    let written = response.and_then(|response| write_response(&mut head, &response));
    link.write_all(if written.is_ok() { &head } else { REFUSAL.as_bytes() }).await?;
    if let Err(error) = written {
        link.shutdown().await?;
        return Err(io::Error::other(error));
    }
    link.flush().await
}
