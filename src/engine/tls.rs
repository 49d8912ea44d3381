//! The hub's certificate, for WebSocket and for the status page.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustls::ServerConfig;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use webpki::EndEntityCert;

use crate::client::embed::lock;
use crate::identity::private_file;

/// The `[tls]` table of the configuration file.
#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// In PEM, with any intermediate certificates after it.
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

pub struct Certificate {
    files: [PathBuf; 2],
    loaded: Mutex<Loaded>,
}

struct Loaded {
    acceptor: TlsAcceptor,
    own: CertificateDer<'static>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use {path:?} for TLS: {problem}")]
pub struct TlsError {
    path: PathBuf,
    problem: String,
}

impl Settings {
    /// A problem starts with its key.
    pub fn check(&self) -> Result<(), String> {
        match (&self.certificate, &self.key) {
            (Some(_), None) => {
                Err("tls.certificate needs its key; give --tls-key or tls.key".into())
            }
            (None, Some(_)) => {
                Err("tls.key needs its certificate; give --tls-certificate or tls.certificate"
                    .into())
            }
            _ => Ok(()),
        }
    }

    pub fn load(&self) -> Result<Option<Arc<Certificate>>, TlsError> {
        let (Some(certificate), Some(key)) = (&self.certificate, &self.key) else {
            return Ok(None);
        };
        let files = [certificate.clone(), key.clone()];
        Ok(Some(Arc::new(Certificate { loaded: Mutex::new(load(&files)?), files })))
    }
}

impl Certificate {
    /// Reads the files again, for the connections to come. After an error the old ones stay in use.
    pub fn reload(&self) -> Result<(), TlsError> {
        let loaded = load(&self.files)?;
        *lock(&self.loaded) = loaded;
        Ok(())
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let acceptor = lock(&self.loaded).acceptor.clone();
        acceptor.accept(socket).await
    }

    /// The host names in it, without wildcards.
    pub fn names(&self) -> Vec<String> {
        let names = |own: EndEntityCert| {
            own.valid_dns_names().filter(|name| !name.starts_with('*')).map(Into::into).collect()
        };
        EndEntityCert::try_from(&lock(&self.loaded).own).map(names).unwrap_or_default()
    }

    /// Whether a client that calls this name or address would take it.
    pub fn covers(&self, host: &str) -> bool {
        let loaded = lock(&self.loaded);
        let pair = EndEntityCert::try_from(&loaded.own).ok().zip(ServerName::try_from(host).ok());
        pair.is_some_and(|(own, name)| own.verify_is_valid_for_subject_name(&name).is_ok())
    }
}

fn load([certificate, key]: &[PathBuf; 2]) -> Result<Loaded, TlsError> {
    let chain: Vec<_> = read_pem(certificate, "certificate", |pem| {
        CertificateDer::from_pem_slice(pem)?;
        CertificateDer::pem_slice_iter(pem).collect()
    })?;
    let secret = read_pem(key, "private key without a passphrase", PrivateKeyDer::from_pem_slice)?;
    let own = chain[0].clone();
    let config = ServerConfig::builder_with_provider(crate::websocket::crypto())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret));
    let mut config = config.map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => TlsError::new(
            key,
            format!("it is not the key of the first certificate in {certificate:?}"),
        ),
        rustls::Error::InvalidCertificate(cause) => TlsError::new(certificate, cause),
        error => TlsError::new(key, error),
    })?;
    // Clients keep no tickets, since they connect seldom.
    config.send_tls13_tickets = 0;
    Ok(Loaded { acceptor: Arc::new(config).into(), own })
}

fn read_pem<T>(
    path: &Path,
    what: &str,
    parse: impl FnOnce(&[u8]) -> Result<T, pem::Error>,
) -> Result<T, TlsError> {
    let text = private_file::read(path).map_err(|cause| TlsError::new(path, cause))?;
    parse(text.as_bytes()).map_err(|_| TlsError::new(path, format!("it holds no {what} in PEM")))
}

impl TlsError {
    fn new(path: &Path, problem: impl ToString) -> TlsError {
        TlsError { path: path.into(), problem: problem.to_string() }
    }
}
