//! `flowhub foxglove`, and the flags with which `flowhub pub` describes a flow to it.

mod access;
mod decoding;
mod flows;

use std::net::TcpStream;

use flowhub_test_support::process::{HubProcess, PATIENCE, Process};
use serde_json::{Value, json};
use tungstenite::{ClientRequestBuilder, Message, WebSocket};

struct Server {
    process: Process,
    /// With no token.
    url: String,
}

struct Viewer(WebSocket<TcpStream>);

impl Server {
    fn start(hub: &HubProcess, args: &[&str]) -> Server {
        const MARKER: &str = "open a connection to ";
        let process = hub.spawn(&[&["foxglove", "--listen", "127.0.0.1:0"], args].concat());
        process.wait_for_stderr(MARKER);
        let log = process.stderr();
        let url = log.split_once(MARKER).unwrap().1.lines().next().unwrap();
        Server { url: url.split("/?").next().unwrap().into(), process }
    }

    fn request(&self, path: &str) -> ClientRequestBuilder {
        let url = format!("{}{path}", self.url).parse().unwrap();
        ClientRequestBuilder::new(url).with_sub_protocol("foxglove.websocket.v1")
    }

    /// The error is the HTTP status.
    fn open(&self, request: ClientRequestBuilder) -> Result<Viewer, u16> {
        let stream = TcpStream::connect(self.url.split_once("//").unwrap().1).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        match tungstenite::client(request, stream) {
            Ok((socket, _)) => Ok(Viewer(socket)),
            Err(tungstenite::HandshakeError::Failure(tungstenite::Error::Http(refusal))) => {
                Err(refusal.status().as_u16())
            }
            Err(error) => panic!("{error}"),
        }
    }

    fn viewer(&self) -> Viewer {
        let mut viewer = self.open(self.request("/")).unwrap();
        assert_eq!(viewer.next("serverInfo")["capabilities"], json!([]));
        viewer
    }
}

impl Viewer {
    fn send(&mut self, request: Value) {
        self.0.send(Message::text(request.to_string())).unwrap();
    }

    /// Passes over all else.
    fn next(&mut self, op: &str) -> Value {
        loop {
            let Message::Text(text) = self.0.read().unwrap() else { continue };
            let message: Value = serde_json::from_str(&text).unwrap();
            if message["op"] == op {
                return message;
            }
        }
    }

    fn advertised(&mut self) -> Vec<Value> {
        serde_json::from_value(self.next("advertise")["channels"].take()).unwrap()
    }

    /// Waits for it to be advertised.
    fn channel(&mut self, topic: &str) -> Value {
        std::iter::repeat_with(|| self.advertised())
            .flatten()
            .find(|it| it["topic"] == topic)
            .unwrap()
    }

    fn subscribe(&mut self, id: u32, channel: &Value) {
        self.send(json!({ "op": "subscribe", "subscriptions": [{ "id": id, "channelId": channel["id"] }] }));
    }

    /// The next message's subscription and payload.
    fn data(&mut self) -> (u32, Vec<u8>) {
        loop {
            let Message::Binary(data) = self.0.read().unwrap() else { continue };
            assert_eq!(data[0], 1);
            return (u32::from_le_bytes(data[1..5].try_into().unwrap()), data[13..].to_vec());
        }
    }
}

/// Returns its path.
fn write_file(hub: &HubProcess, name: &str, content: impl AsRef<[u8]>) -> String {
    let path = hub.directory.path().join(name);
    std::fs::write(&path, content).unwrap();
    path.display().to_string()
}
