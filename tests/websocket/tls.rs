//! The hub's certificate, on WebSocket and on the status page.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use flowhub_test_support::certificate::Certificate;
use flowhub_test_support::process::{PATIENCE, Signal, flowhub};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::*;

fn start(certificate: &Certificate, more: &[&str]) -> HubProcess {
    HubProcess::start(&[&ON_ANY_PORT[..], &certificate.flags(), more].concat())
}

fn call(hub: &HubProcess, url: &str, trusted: &Certificate, wait: &str) -> Outcome {
    let trust = [("SSL_CERT_FILE", &*trusted.authority), ("SSL_CERT_DIR", "")];
    run_with(hub, &trust, &["clients", "--hub", url, "--wait", wait])
}

#[test]
fn a_client_takes_only_a_trusted_certificate_for_the_name_that_it_called() {
    let directories = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let issued = Certificate::issue(directories[0].path(), &["localhost"]);
    let own = Certificate::self_signed(directories[1].path(), &["localhost"], 4000);
    let expired = Certificate::self_signed(directories[2].path(), &["localhost"], 2001);
    std::thread::scope(|scope| {
        for (shown, other) in [(&issued, &own), (&own, &issued)] {
            scope.spawn(move || {
                let hub = start(shown, &[]);
                let by_name = url_of(&hub).replace("127.0.0.1", "localhost");
                assert_eq!(hub.state().addresses().unwrap()[1..], [by_name.as_str()]);
                call(&hub, &by_name, shown, "20s").success();
                call(&hub, &by_name, other, "3s").fails_with(&["not trusted", "SSL_CERT_FILE"]);
                call(&hub, &url_of(&hub), shown, "3s").fails_with(&["not valid for name"]);
            });
        }
        let hub = start(&expired, &[]);
        let by_name = url_of(&hub).replace("127.0.0.1", "localhost");
        call(&hub, &by_name, &expired, "3s").fails_with(&["expired"]);
    });
}

#[test]
fn sighup_takes_up_a_renewed_certificate_and_keeps_the_old_one_over_a_broken_file() {
    let directory = tempfile::tempdir().unwrap();
    let mut hub = start(&Certificate::issue(directory.path(), &["127.0.0.1"]), &[]);
    let renewed = Certificate::issue(directory.path(), &["127.0.0.1"]);
    hub.process.signal(Signal::HUP);
    hub.process.wait_for_stderr("reloaded the certificate");
    std::fs::write(&renewed.key, "").unwrap();
    hub.process.signal(Signal::HUP);
    hub.process.wait_for_stderr("holds no private key");
    call(&hub, &url_of(&hub), &renewed, "20s").success();
}

#[test]
fn files_that_cannot_serve_stop_the_start_with_their_cause() {
    let directories = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let [a, b] = [0, 1].map(|index| Certificate::issue(directories[index].path(), &["localhost"]));
    let with = |certificate, key| vec!["--tls-certificate", certificate, "--tls-key", key];
    for (flags, cause) in [
        (with(&a.certificate, &b.key), "it is not the key of"),
        (with(&a.key, &a.certificate), "holds no certificate"),
        (with(&a.certificate, "/none/key.pem"), "/none/key.pem"),
        (vec!["--tls-certificate", &a.certificate], "--tls-key"),
        (vec!["--http-tls"], "--tls-certificate"),
        (vec!["--websocket-url", "wss://hub.example"], "--websocket"),
    ] {
        let mut serve = flowhub(directories[2].path(), &["serve", "--listen", "127.0.0.1:0"]);
        serve.args(flags);
        Process::start(serve).finish().fails_with(&[cause]);
    }
}

#[test]
fn the_status_page_uses_the_certificate_off_loopback_or_when_asked() {
    let directory = tempfile::tempdir().unwrap();
    let certificate = Certificate::issue(directory.path(), &["hub.example"]);
    let page = |hub: &HubProcess| logged(hub, "metrics are at ");
    assert!(page(&start(&certificate, &["--http", "127.0.0.1:0"])).starts_with("http://"));
    assert!(page(&start(&certificate, &["--http", "127.0.0.1:0", "--http-tls"])).contains("https"));

    let hub = start(&certificate, &["--http", "0.0.0.0:0"]);
    let port = page(&hub).strip_prefix("https://0.0.0.0:").unwrap().replace('/', "");
    let token = std::fs::read_to_string(hub.directory.path().join("http.token")).unwrap();
    let request = format!(
        "GET /metrics HTTP/1.1\r\nHost: hub.example\r\nAuthorization: Bearer {}\r\n\
         Connection: close\r\n\r\n",
        token.trim()
    );
    let connect = || {
        let socket = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).map(|()| socket).unwrap()
    };
    fn ask(mut link: impl Read + Write, request: &str) -> String {
        let mut answer = Vec::new();
        link.write_all(request.as_bytes()).unwrap();
        _ = link.read_to_end(&mut answer);
        String::from_utf8_lossy(&answer).into()
    }

    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(&certificate.authority).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(flowhub::websocket::crypto());
    let config =
        config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let name = "hub.example".try_into().unwrap();
    let tls = rustls::ClientConnection::new(Arc::new(config.with_no_client_auth()), name).unwrap();
    let secured = rustls::StreamOwned::new(tls, connect());
    assert!(ask(secured, &request).contains("\nflowhub_websocket_streams 0"));
    assert!(!ask(connect(), &request).contains("HTTP"));
}
