//! Where HTTP listens, whom it answers, and what it says of the hub's health.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use flowhub::admin::{self, DEFAULT_ADDRESS, Settings};
use flowhub::registry::StateDir;
use flowhub::server::{Config, Hub};
use flowhub_test_support::process::{HubProcess, PATIENCE, Process, Signal, eventually, flowhub};

use crate::{Watched, http_address, request};

const PATHS: [&str; 6] = ["/", "/status.js", "/metrics", "/healthz", "/readyz", "/api/clients"];

fn with_file(text: &str) -> (Watched, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    (Watched::start(&["--config", file.path().to_str().unwrap()]), file)
}

#[test]
fn only_the_hubs_own_names_are_answered_and_only_reads() {
    let (watched, _file) = with_file("[http]\nhosts = [\"hub.example\"]");
    let status = |path: &str, host: &str| {
        request(watched.http, &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n")).status
    };
    for host in ["localhost", "LOCALHOST:9", "127.0.0.1:8000", "[::1]:1", "Hub.example:443"] {
        assert_eq!(status("/healthz", host), 200, "{host}");
    }
    let strangers = [
        "evil.example",
        "localhost.evil.example",
        "127.0.0.1.evil.example",
        "192.0.2.1",
        "a@localhost",
        "",
    ];
    for (host, path) in strangers.into_iter().zip(PATHS) {
        assert_eq!((status(path, host), status(path, "localhost")), (403, 200), "{host} {path}");
    }
    assert_eq!(request(watched.http, "GET /metrics HTTP/1.0\r\n").status, 403);
    assert_eq!(request(watched.http, "POST / HTTP/1.1\r\nHost: localhost\r\n").status, 405);
    for (path, expected) in [("/../hub.key", 404), ("/api/flows?sort=x", 400), ("/api/units", 503)]
    {
        assert_eq!(status(path, "localhost"), expected, "{path}");
    }
    assert!(watched.get("/api/clients?offset=18446744073709551615").body.contains("\"offset\":0"));
    assert!(watched.get("/").head.contains("content-security-policy: default-src 'none'"));
}

#[test]
fn off_loopback_every_path_needs_the_token_that_the_hub_made() {
    let mut hub = HubProcess::start(&["--http", "0.0.0.0:0", "--shards", "1"]);
    let file = hub.directory.path().join("http.token");
    let token = std::fs::read_to_string(&file).unwrap().trim().to_owned();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let status = |hub: &HubProcess, path: &str, authorization: &str| {
        let address = SocketAddr::from(([127, 0, 0, 1], http_address(&hub.process).port()));
        let headers = format!("Host: 192.0.2.1\r\nAuthorization: {authorization}\r\n");
        request(address, &format!("GET {path} HTTP/1.1\r\n{headers}")).status
    };
    let basic = |pair: &str| format!("Basic {}", BASE64_STANDARD.encode(pair));
    let wrong =
        ["", "Bearer", &format!("Bearer {}", &token[1..]), &basic("a:b"), &basic(&token), &token];
    for (path, wrong) in PATHS.into_iter().zip(wrong) {
        assert_eq!(status(&hub, path, wrong), 401, "{path} {wrong}");
        assert_eq!(status(&hub, path, &basic(&format!("anyone:{token}"))), 200, "{path}");
    }
    assert!(hub.process.stderr().contains("http.token") && !hub.process.stderr().contains(&token));
    hub.process.signal(Signal::TERM);
    hub.restart();
    assert_eq!(status(&hub, "/metrics", &format!("Bearer {token}")), 200);
}

#[test]
fn a_token_file_is_read_as_an_editor_saves_it_and_a_weak_one_is_refused() {
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "\u{feff}0123456789abcdef\r\n").unwrap();
    let (watched, file) = with_file(&format!("http.token_file = {:?}", token.path()));
    assert_eq!(watched.get("/metrics").status, 401);
    let head = "GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization: bearer 0123456789abcdef\r\n";
    assert_eq!(request(watched.http, head).status, 200);

    std::fs::write(&token, "secret\n").unwrap();
    let (state, config) = (tempfile::tempdir().unwrap(), file.path().to_str().unwrap());
    let args = ["serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--config", config];
    Process::start(flowhub(state.path(), &args)).finish().fails_with(&["HTTP token", "16 or more"]);
}

#[test]
fn a_busy_port_stops_the_hub_only_if_it_was_asked_for() {
    let (directory, taken) =
        (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let taken = taken.local_addr().unwrap().to_string();
    let args = ["serve", "--listen", "127.0.0.1:0", "--http", &taken];
    Process::start(flowhub(directory.path(), &args)).finish().fails_with(&[&taken, "--http off"]);

    // If this fails then something else has the port, which does as well.
    let _default = TcpListener::bind(DEFAULT_ADDRESS);
    let state = StateDir::open(directory.path()).unwrap();
    let hub = Hub::start(&state, &Config::new("127.0.0.1:0".parse().unwrap())).unwrap();
    let flows = "127.0.0.1:7000".parse().unwrap();
    admin::start(&Settings::default(), flows, &state, &hub).unwrap();
    let stats = futures_lite::future::block_on(hub.observer().stats());
    let url = stats.status_page.unwrap();
    let address: SocketAddr = url["http://".len()..].trim_end_matches('/').parse().unwrap();
    assert_ne!(address, DEFAULT_ADDRESS);
    assert_eq!(request(address, "GET /readyz HTTP/1.1\r\nHost: localhost\r\n").status, 200);
}

#[test]
fn a_hub_that_drains_is_healthy_but_not_ready() {
    let mut watched = Watched::start(&[]);
    // A subscriber that takes nothing keeps the hub draining.
    let mut subscriber = watched.hub.subscribe(&["/site/a"]);
    subscriber.signal(Signal::STOP);
    let publisher = flowhub_test_support::process::connect(&watched.hub.operator());
    let publisher = publisher.publisher("/site/a", flowhub::Qos::reliable()).unwrap();
    publisher.publish("held").unwrap();
    publisher.flush(PATIENCE).unwrap();
    assert_eq!(watched.get("/readyz").body, "ok\n");
    watched.hub.process.signal(Signal::TERM);
    eventually("unreadiness", || (watched.get("/readyz").status == 503).then_some(()));
    assert_eq!(watched.get("/healthz").status, 200);
}

#[test]
fn a_request_that_never_ends_is_cut_off_and_holds_up_no_other() {
    let watched = Watched::start(&[]);
    let mut slow = TcpStream::connect(watched.http).unwrap();
    slow.write_all(b"GET / HTTP/1.1\r\nHost: local").unwrap();
    assert_eq!(watched.get("/metrics").status, 200);
    slow.set_read_timeout(Some(PATIENCE)).unwrap();
    slow.read_to_end(&mut Vec::new()).expect("the hub closes it");
}
