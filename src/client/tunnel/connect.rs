//! The steps from a URL to a stream: TCP, perhaps through a proxy, then TLS, then the upgrade.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection};
use tungstenite::{Error, HandshakeError};

use super::proxy::Proxy;
use super::resolver::Resolver;
use super::tcp::Tcp;
use super::{during, trust};
use crate::websocket::{Role, Stream, Url};

pub struct Connector {
    url: Url,
    proxy: Option<Proxy>,
    tls: Option<Arc<ClientConfig>>,
    resolver: Arc<Resolver>,
}

impl Connector {
    /// With no proxy. `trusted` is called only for `wss://`.
    pub fn direct(
        url: Url,
        trusted: impl FnOnce() -> Vec<CertificateDer<'static>>,
    ) -> io::Result<Connector> {
        let tls = url.is_tls.then(|| trust::config(trusted())).transpose()?;
        Ok(Connector { url, proxy: None, tls, resolver: Arc::default() })
    }

    /// With the user's proxy, and the system's certificates or those in `SSL_CERT_FILE`.
    pub fn from_environment(url: Url) -> io::Result<Connector> {
        let proxy = Proxy::from_environment(&url)?;
        let trusted = || rustls_native_certs::load_native_certs().certs;
        Ok(Connector { proxy, ..Connector::direct(url, trusted)? })
    }

    /// Shares the addresses that a client's earlier tunnels found.
    pub(super) fn with_resolver(self, resolver: Arc<Resolver>) -> Connector {
        Connector { resolver, ..self }
    }

    /// Blocks. Gives the stream, and the address of the hub or the proxy at its other end.
    pub fn connect(&self) -> io::Result<(Stream, SocketAddr)> {
        let mut tcp = match &self.proxy {
            Some(proxy) => proxy.connect(&self.url, &self.resolver)?,
            None => Tcp::connect(self.resolver.addresses(&self.url.authority())?)?,
        };
        let tls = self.tls.as_ref().map(|config| self.secure(config, &mut tcp));
        let mut tls = tls.transpose().map_err(trust::explain).map_err(during("TLS"))?;
        let upgraded = match &mut tls {
            Some(tls) => self.upgrade(&mut rustls::Stream::new(tls, &mut tcp)),
            None => self.upgrade(&mut tcp),
        };
        upgraded.map_err(during("the WebSocket upgrade"))?;
        let peer = tcp.socket.peer_addr()?;
        Ok((Stream::new(tcp.socket, tls.map(Into::into), Role::Client)?, peer))
    }

    fn secure(&self, config: &Arc<ClientConfig>, tcp: &mut Tcp) -> io::Result<ClientConnection> {
        let without_zone = self.url.host.split('%').next().unwrap_or_default().to_owned();
        let name = ServerName::try_from(without_zone).map_err(io::Error::other)?;
        let mut tls = ClientConnection::new(config.clone(), name).map_err(io::Error::other)?;
        while tls.is_handshaking() {
            tls.complete_io(tcp)?;
        }
        Ok(tls)
    }

    /// The hub does not speak first, so nothing is lost with tungstenite's buffer.
    fn upgrade(&self, link: &mut dyn Link) -> io::Result<()> {
        match tungstenite::client(self.url.to_string(), link) {
            Ok(_) => Ok(()),
            Err(HandshakeError::Failure(Error::Io(error))) => Err(error),
            Err(HandshakeError::Failure(Error::Http(answer))) => {
                Err(io::Error::other(format!("the server answered HTTP {}", answer.status())))
            }
            Err(error) => Err(io::Error::other(error.to_string())),
        }
    }
}

trait Link: Read + Write {}

impl<T: Read + Write> Link for T {}
