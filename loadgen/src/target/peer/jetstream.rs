//! nats-server with JetStream on files: one stream for all flows, and a durable consumer for each
//! subscriber. Every publish is acknowledged.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Context, ensure};
use serde_json::json;
use tempfile::TempDir;

use super::nats::{NATS_SERVER, Nats, SETTINGS, SYNTAX};
use super::tcp::{Frame, Protocol};
use super::{Broker, START_TIMEOUT};
use crate::plan::{Client, Plan};

/// The stream's name, which also starts its subjects.
const STREAM: &str = "load";

/// It has the server's files.
pub struct JetStream(TempDir);

pub fn start(name: &'static str, cpus: &[usize]) -> anyhow::Result<Broker<JetStream>> {
    let files = JetStream(tempfile::tempdir().context("cannot make a directory for JetStream")?);
    let store = format!("jetstream {{ store_dir: {:?} }}\n", files.0.path());
    let about = "JetStream on files, which it does not sync before it acknowledges";
    let broker = Broker::start(name, about, &NATS_SERVER, files, None, cpus, |address, _| {
        // JetStream needs the system account.
        format!("listen: \"{address}\"{}{store}", SETTINGS.replace("no_sys_acc: true", ""))
    })?;
    create_stream(broker.address()).context("JetStream made no stream")?;
    Ok(broker)
}

pub fn can_carry(plan: &Plan) -> anyhow::Result<()> {
    ensure!(plan.only_stores(), "it runs only workloads whose flows are all stored");
    let has_one = plan.clients.iter().all(|client| client.subscriptions.len() <= 1);
    ensure!(has_one, "it is given one subscription a client");
    super::can_carry(plan)
}

fn request(subject: &str, inbox: &str, body: serde_json::Value) -> String {
    let body = body.to_string();
    format!("SUB {inbox} api\r\nPUB $JS.API.{subject} {inbox} {}\r\n{body}\r\n", body.len())
}

fn create_stream(address: SocketAddr) -> anyhow::Result<()> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(START_TIMEOUT))?;
    let config = json!({ "name": STREAM, "subjects": [format!("{STREAM}.>")], "storage": "file" });
    let create = request(&format!("STREAM.CREATE.{STREAM}"), "created", config);
    write!(socket, "CONNECT {{\"verbose\":false}}\r\n{create}")?;
    let mut lines = BufReader::new(socket).lines();
    let answer = lines.find(|line| line.as_ref().map_or(true, |it| it.starts_with('{')));
    let answer = answer.context("it did not answer")??;
    ensure!(!answer.contains("\"error\""), "it said {answer}");
    Ok(())
}

impl Protocol for JetStream {
    const TRAILER: &[u8] = Nats::TRAILER;

    /// Consumers acknowledge nothing, which is JetStream's quickest setting.
    fn greet(&self, client: &Client, out: &mut Vec<u8>) {
        out.extend(b"CONNECT {\"verbose\":false,\"pedantic\":false}\r\n");
        for (index, publication) in client.publications.iter().enumerate() {
            out.extend(
                format!("SUB ack.{} a{index}\r\n", SYNTAX.translate(&publication.name)).bytes(),
            );
        }
        let Some(subscription) = client.subscriptions.first() else {
            return out.extend(b"PING\r\n");
        };
        let name = SYNTAX.translate(&format!("/{}", client.name));
        let config = json!({
            "durable_name": name,
            "deliver_subject": format!("to.{name}"),
            "filter_subject": format!("{STREAM}.{}", SYNTAX.translate(&subscription.pattern)),
            "ack_policy": "none",
        });
        let (subject, inbox) =
            (format!("CONSUMER.DURABLE.CREATE.{STREAM}.{name}"), format!("api.{name}"));
        let create = request(&subject, &inbox, json!({ "stream_name": STREAM, "config": config }));
        out.extend(format!("SUB to.{name} 0\r\n{create}").bytes());
    }

    fn header(&self, name: &str, payload_bytes: usize) -> Vec<u8> {
        let subject = SYNTAX.translate(name);
        format!("PUB {STREAM}.{subject} ack.{subject} {payload_bytes}\r\n").into()
    }

    #[inline]
    fn parse<'a>(&self, input: &'a [u8]) -> anyhow::Result<Option<(Frame<'a>, usize)>> {
        let parsed = Nats.parse(input)?;
        let Some((Frame::Message(payload), length)) = parsed else { return Ok(parsed) };
        if input.starts_with(b"MSG load.") {
            return Ok(parsed);
        }
        let is_error = payload.windows(7).any(|part| part == b"\"error\"");
        ensure!(!is_error, "JetStream said {}", payload.escape_ascii());
        Ok(Some((if input.starts_with(b"MSG api.") { Frame::Ready } else { Frame::Other }, length)))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tcp::assert_parses;
    use super::*;

    #[test]
    fn acknowledgements_are_no_messages_and_a_refusal_is_an_error() {
        let protocol = JetStream(tempfile::tempdir().unwrap());
        assert_parses(&protocol, b"MSG load.a 0 $JS.ACK.x 2\r\nhi\r\n", Frame::Message(b"hi"));
        assert_parses(&protocol, b"MSG ack.a a0 9\r\n{\"seq\":1}\r\n", Frame::Other);
        assert_parses(&protocol, b"MSG api.c api 2\r\n{}\r\n", Frame::Ready);
        assert!(protocol.parse(b"MSG ack.a a0 12\r\n{\"error\":{}}\r\n").is_err());
    }
}
