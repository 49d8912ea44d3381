//! A throwaway certificate for a peer, and clients that trust only it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use tempfile::TempDir;

use super::Program;

pub const OPENSSL: Program =
    Program { names: &["openssl"], file_flag: None, version_flag: "version" };
pub const DESCRIPTION: &str = "TLS 1.3 with AES-128-GCM";

const REQUEST: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -subj /CN=peer -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";

pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
    config: Arc<ClientConfig>,
    _directory: TempDir,
}

impl Tls {
    pub fn new() -> anyhow::Result<Tls> {
        let directory = tempfile::tempdir().context("cannot make a directory for a certificate")?;
        let [certificate, key] = ["certificate.pem", "key.pem"].map(|it| directory.path().join(it));
        let mut command = Command::new(OPENSSL.find()?);
        command.args(REQUEST.split_whitespace()).arg("-out").arg(&certificate);
        let output = command.arg("-keyout").arg(&key).output().context("cannot run openssl")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "openssl made no certificate: {}", complaint.trim());

        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(&certificate)?)?;
        // The cheapest suite wherever the processor has AES.
        let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
        #[allow(deprecated, reason = "a benchmark needs no post-quantum key exchange")]
        let provider = CryptoProvider { cipher_suites, ..ring::default_provider() };
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Tls { certificate, key, config: config.into(), _directory: directory })
    }

    pub fn connect(&self, server: SocketAddr) -> anyhow::Result<ClientConnection> {
        Ok(ClientConnection::new(self.config.clone(), server.ip().into())?)
    }
}
