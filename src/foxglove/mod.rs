//! Serves live flows to Foxglove and Lichtblick, in their WebSocket protocol. To the hub it is an
//! ordinary client that only subscribes.

mod access;
mod catalog;
mod channels;
mod outbox;
mod protocol;
mod viewer;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;
use tungstenite::protocol::WebSocketConfig;

pub use access::{Access, parse_origin};

use crate::Client;
use crate::engine::tls::Certificate;
use catalog::Listing;

const MOST_VIEWERS: usize = 64;
/// A connection must finish its handshake before this many later ones have come.
const MOST_OPENING: usize = 256;
const OPENING_TIME: Duration = Duration::from_secs(5);
const MOST_REQUEST_BYTES: usize = 1 << 20;
/// What has been written can no longer expire, so little may wait in the socket or before it.
const UNSENT_BYTES: usize = 16 << 10;
/// A viewer that takes nothing for this long has gone.
const SILENCE: Duration = Duration::from_secs(60);

pub struct Server {
    pub client: Client,
    pub patterns: Vec<String>,
    pub access: Access,
    pub certificate: Option<Arc<Certificate>>,
    /// Tells the user of viewers that come, go or are refused.
    pub note: fn(String),
}

struct Shared {
    server: Server,
    /// It is kept up to date only while it has receivers.
    listing: watch::Sender<Listing>,
    wanted: tokio::sync::Notify,
    places: Semaphore,
}

impl Server {
    /// Runs in a `LocalSet`, until it is dropped.
    pub async fn run(self, listener: TcpListener) {
        let (listing, places) = (watch::Sender::default(), Semaphore::new(MOST_VIEWERS));
        let shared = Rc::new(Shared { server: self, listing, wanted: Default::default(), places });
        let Server { client, patterns, .. } = &shared.server;
        let following = catalog::follow(client, patterns, &shared.listing, &shared.wanted);
        tokio::join!(following, accept(listener, shared.clone()));
    }

    /// Fails if the hub would give it no catalog.
    pub async fn check(&self) -> anyhow::Result<()> {
        catalog::check(&self.client, &self.patterns).await
    }
}

async fn accept(listener: TcpListener, shared: Rc<Shared>) {
    let mut opening = std::collections::VecDeque::<JoinHandle<()>>::new();
    loop {
        let (socket, remote) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                (shared.server.note)(format!("cannot accept a viewer: {error}"));
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        if opening.len() == MOST_OPENING {
            opening.pop_front().inspect(|oldest| oldest.abort());
        }
        let shared = shared.clone();
        opening.push_back(spawn_local(async move {
            let opened = timeout(OPENING_TIME, open(socket, shared.clone())).await;
            if let Err(error) = opened.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                (shared.server.note)(format!("refused {remote}: {error}"));
            }
        }));
        tokio::task::yield_now().await;
    }
}

async fn open(socket: TcpStream, shared: Rc<Shared>) -> anyhow::Result<()> {
    let (remote, options) = (socket.peer_addr()?, SockRef::from(&socket));
    options.set_tcp_nodelay(true)?;
    options.set_tcp_notsent_lowat(UNSENT_BYTES as u32)?;
    options.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(SILENCE / 4).with_interval(SILENCE / 4),
    )?;
    options.set_tcp_user_timeout(Some(SILENCE))?;
    match &shared.server.certificate {
        Some(certificate) => upgrade(certificate.accept(socket).await?, remote, shared).await,
        None => upgrade(socket, remote, shared).await,
    }
}

async fn upgrade(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    remote: std::net::SocketAddr,
    shared: Rc<Shared>,
) -> anyhow::Result<()> {
    let config = WebSocketConfig::default()
        .max_message_size(Some(MOST_REQUEST_BYTES))
        .max_frame_size(Some(MOST_REQUEST_BYTES));
    let mut refusal = None;
    let handshake = access::Handshake { access: &shared.server.access, refusal: &mut refusal };
    let socket = tokio_tungstenite::accept_hdr_async_with_config(stream, handshake, Some(config));
    let mut socket =
        socket.await.map_err(|error| refusal.map_or(error.into(), anyhow::Error::msg))?;
    spawn_local(async move {
        let note = shared.server.note;
        let Ok(_place) = shared.places.try_acquire() else {
            let why = format!("{MOST_VIEWERS} viewers are connected already");
            note(format!("refused {remote}: {why}"));
            _ = timeout(OPENING_TIME, socket.close(Some(protocol::try_later(why)))).await;
            return;
        };
        note(format!("a viewer at {remote} has connected"));
        let listing = shared.listing.subscribe();
        shared.wanted.notify_one();
        let dropped = viewer::serve(socket, &shared.server.client, listing).await;
        note(format!("the viewer at {remote} has left; {dropped} messages were dropped for it"));
    });
    Ok(())
}
