//! Sets up the WebSocket route: how many connections it may take, and the addresses for `enroll`.

use std::net::SocketAddr;
use std::sync::Arc;

use super::config::{Config, StartError};
use super::open_files;
use crate::engine::mailboxes::Mailboxes;
use crate::engine::thread::TaskThread;
use crate::engine::tls::Certificate;
use crate::engine::websocket::Listener;
use crate::registry::addresses;
use crate::websocket::Url;

pub struct WebSocket {
    /// What it listens on.
    pub address: SocketAddr,
    /// What clients call. A wildcard host stands for the machine's addresses.
    pub urls: Vec<Url>,
    pub thread: TaskThread,
}

impl WebSocket {
    pub fn start(
        listener: Listener,
        config: &Config,
        certificate: Option<Arc<Certificate>>,
        mailboxes: Arc<Mailboxes>,
        warnings: &mut Vec<String>,
    ) -> Result<WebSocket, StartError> {
        let (address, wanted) = (listener.address, config.websocket.connections);
        let urls = match (&config.websocket.url, &certificate) {
            (Some(url), _) => vec![url.clone()],
            (None, None) => vec![Url::new(false, address.ip(), address.port())],
            (None, Some(certificate)) => certified(address, certificate)?,
        };
        if urls.is_empty() {
            let remedy = "so `enroll` writes no wss:// address; give one with --websocket-url";
            warnings.push(format!("the certificate names no host that clients can call, {remedy}"));
        }
        let connections = wanted.min(open_files::for_websocket(config));
        if connections < wanted {
            tracing::info!("the limit on open files allows {connections} WebSocket connections");
        }
        let thread = listener.spawn(connections, certificate, mailboxes)?;
        Ok(WebSocket { address, urls, thread })
    }
}

/// The certificate's first name, and those of the machine's addresses that are in it.
fn certified(listen: SocketAddr, certificate: &Certificate) -> std::io::Result<Vec<Url>> {
    let name = certificate.names().into_iter().min_by_key(|name| name == "localhost");
    let own = addresses::ips(listen)?.into_iter().map(|ip| ip.to_string());
    let hosts = name.into_iter().chain(own.filter(|ip| certificate.covers(ip)));
    Ok(hosts.map(|host| Url::new(true, host, listen.port())).collect())
}
