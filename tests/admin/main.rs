//! Looking at a real hub: the listings, the log, the metrics and the status page.
#![cfg(feature = "hub")]

mod http;
mod listings;
mod log;
mod metrics;
mod page;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use flowhub::{Client, Publisher, Qos};
use flowhub_test_support::process::{self, HubProcess, PATIENCE};
use serde_json::Value;

/// A hub with two shards, and HTTP on a free port.
struct Watched {
    hub: HubProcess,
    http: SocketAddr,
}

struct Reply {
    status: u16,
    head: String,
    body: String,
}

impl Watched {
    fn start(args: &[&str]) -> Watched {
        Watched::of(HubProcess::start(
            &[&["--http", "127.0.0.1:0", "--shards", "2"], args].concat(),
        ))
    }

    fn of(hub: HubProcess) -> Watched {
        Watched { http: http_address(&hub.process), hub }
    }

    fn get(&self, path: &str) -> Reply {
        request(self.http, &format!("GET {path} HTTP/1.1\r\nHost: {}\r\n", self.http))
    }

    #[track_caller]
    fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.hub.run(&[args, &["--json"]].concat()).success()).unwrap()
    }

    /// The `name` of each row of a listing.
    #[track_caller]
    fn names(&self, args: &[&str]) -> Vec<String> {
        let rows = self.json(args);
        rows.as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap().into()).collect()
    }
}

fn http_address(process: &process::Process) -> SocketAddr {
    process.wait_for_stderr("are at http://");
    let log = process.stderr();
    log.split_once("are at http://").unwrap().1.split_once('/').unwrap().0.parse().unwrap()
}

/// `head` is the request line and any headers.
fn request(address: SocketAddr, head: &str) -> Reply {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("{head}Connection: close\r\n\r\n").as_bytes()).unwrap();
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    Reply { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}

/// Opens `count` flows named `bulk/N`, without waiting for each in turn.
fn many_flows(client: &Client, count: usize) -> Vec<Publisher> {
    let names: Vec<_> = (0..count).map(|number| format!("bulk/{number:04}")).collect();
    let mut opening: Vec<_> =
        names.iter().map(|name| Box::pin(client.publisher_async(name, Qos::telemetry()))).collect();
    futures_lite::future::block_on(async {
        let mut opened = Vec::new();
        for future in &mut opening {
            opened.push(futures_lite::future::poll_once(future).await);
        }
        let mut publishers = Vec::new();
        for (early, future) in opened.into_iter().zip(opening) {
            publishers.push(if let Some(early) = early { early } else { future.await }.unwrap());
        }
        publishers
    })
}
