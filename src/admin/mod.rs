//! The hub's HTTP side: metrics, health and the status page. It changes nothing in the hub, and
//! runs on the [`Observer`](crate::server::observer::Observer)'s thread.

mod access;
mod api;
mod cache;
mod history;
mod listings;
mod metrics;
mod routes;
mod search;
mod settings;
mod token;

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use access::Access;
pub use settings::{DEFAULT_ADDRESS, Listen, Settings};
pub use token::Token;

use crate::engine::thread::spawn_task;
use crate::engine::tls::Certificate;
use crate::registry::StateDir;
use crate::server::Hub;

const MOST_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// For a request to arrive, which is also how long an idle connection is kept.
const REQUEST_TIME: Duration = Duration::from_secs(5);
/// After this a connection gets one more such period to finish, so no slow reader keeps its place.
const CONNECTION_TIME: Duration = Duration::from_secs(30);

/// Unless HTTP is off, answers for as long as the hub runs. `flows` is the hub's UDP
/// address, as it was asked for.
pub fn start(
    settings: &Settings,
    flows: SocketAddr,
    state: &StateDir,
    hub: &Hub,
) -> anyhow::Result<()> {
    let any_port = SocketAddr::new(DEFAULT_ADDRESS.ip(), 0);
    let wanted = match settings.listen {
        Some(Listen::Off) => return Ok(()),
        Some(Listen::On(address)) => address,
        // A hub that has no fixed port must not take the one where the real hub is looked for.
        None if flows.port() == 0 => any_port,
        None => DEFAULT_ADDRESS,
    };
    let bound = match TcpListener::bind(wanted) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && settings.listen.is_none() => {
            tracing::warn!("{wanted} is in use, so HTTP takes a free port; fix one with --http");
            TcpListener::bind(any_port)
        }
        bound => bound,
    };
    let remedy = "choose another address with --http, or give --http off";
    let failed = |cause| anyhow!("cannot serve HTTP on {wanted}: {cause}; {remedy}");
    let listener = bound.map_err(failed)?;
    listener.set_nonblocking(true).map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    let mut access = Access::new(settings, address.ip(), state)?;
    let wants_tls = settings.tls.unwrap_or(!address.ip().to_canonical().is_loopback());
    let (observer, certificate) =
        (hub.observer(), hub.certificate().filter(|_| wants_tls).cloned());
    certificate.iter().for_each(|certificate| access.add_hosts(certificate.names()));

    let url = format!("{}://{address}/", if certificate.is_some() { "https" } else { "http" });
    let token_file = access.token_file().map(|path| path.display().to_string());
    tracing::info!(token_file, "the status page and metrics are at {url}");
    observer.set_status_page(url);
    let router = routes::router(observer, access, settings.robot_metrics);
    observer.spawn(async move {
        match tokio::net::TcpListener::from_std(listener) {
            Ok(listener) => accept(listener, certificate, router).await,
            Err(error) => tracing::error!("cannot serve HTTP: {error}"),
        }
    });
    Ok(())
}

async fn accept(
    listener: tokio::net::TcpListener,
    certificate: Option<Arc<Certificate>>,
    router: Router,
) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                spawn_task(open(stream, certificate.clone(), router.clone(), place));
            }
            Err(error) => {
                tracing::warn!("cannot accept an HTTP connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn open(
    stream: TcpStream,
    certificate: Option<Arc<Certificate>>,
    router: Router,
    _place: OwnedSemaphorePermit,
) {
    _ = stream.set_nodelay(true);
    let Some(certificate) = certificate else { return serve(stream, router).await };
    if let Ok(Ok(stream)) = tokio::time::timeout(REQUEST_TIME, certificate.accept(stream)).await {
        serve(stream, router).await;
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIME)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    let mut connection = std::pin::pin!(connection);
    if tokio::time::timeout(CONNECTION_TIME, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
    }
}
