//! nats-server, and as much of core NATS as a load needs.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, bail};

use super::tcp::{Frame, Protocol};
use super::{Broker, Listening, Program, Syntax, Tls, decimal};
use crate::plan::Client;
use crate::target::process::Process;

pub const NATS_SERVER: Program =
    Program { names: &["nats-server"], file_flag: Some("-c"), version_flag: "--version" };

pub(super) const SYNTAX: Syntax = Syntax { separator: ".", one_segment: "*", any_segments: ">" };
pub(super) const SETTINGS: &str = r#"
max_connections: 1000000
max_payload: 64MB
max_pending: 1GB
write_deadline: "60s"
ping_interval: "1h"
no_sys_acc: true
log_file: "/dev/null"
"#;

pub struct Nats;

pub fn start(name: &'static str, tls: Option<Tls>, cpus: &[usize]) -> anyhow::Result<Broker<Nats>> {
    Broker::start(name, "core NATS over TCP", &NATS_SERVER, Nats, tls, cpus, |address, tls| {
        let tls = tls.map(|Tls { certificate, key, .. }| {
            format!("tls {{ cert_file: {certificate:?}, key_file: {key:?}, timeout: 60 }}\n")
        });
        format!("listen: \"{address}\"{SETTINGS}{}", tls.unwrap_or_default())
    })
}

/// One that joins hubs, with JetStream's files in `directory`. Gives its URL too.
pub fn start_backbone(directory: &Path, cpus: &[usize]) -> anyhow::Result<(Process, String)> {
    let mut command = NATS_SERVER.command().context("several hubs need NATS")?;
    command.args(["--addr=127.0.0.1", "--jetstream", "--store_dir=."]);
    command.current_dir(directory).stderr(Stdio::null());
    let server = Listening::start(cpus, |address| {
        Process::start(NATS_SERVER.name(), command.arg(format!("--port={}", address.port())), cpus)
    });
    let Listening { process, address, .. } = server.context("nats-server did not start")?;
    Ok((process, format!("nats://{address}")))
}

impl Protocol for Nats {
    const TRAILER: &[u8] = b"\r\n";
    const GREETS_IN_CLEAR: bool = true;

    fn greet(&self, client: &Client, out: &mut Vec<u8>) {
        out.extend(b"CONNECT {\"verbose\":false,\"pedantic\":false}\r\n");
        // `>` needs a segment to match, and `**` does not.
        let patterns = client.subscriptions.iter().flat_map(|subscription| {
            let stem = subscription.pattern.strip_suffix("/**").filter(|stem| !stem.is_empty());
            [subscription.pattern.as_str()].into_iter().chain(stem)
        });
        for (id, pattern) in patterns.enumerate() {
            out.extend(format!("SUB {} {id}\r\n", SYNTAX.translate(pattern)).bytes());
        }
        out.extend(b"PING\r\n");
    }

    fn header(&self, name: &str, payload_bytes: usize) -> Vec<u8> {
        format!("PUB {} {payload_bytes}\r\n", SYNTAX.translate(name)).into()
    }

    #[inline]
    fn parse<'a>(&self, input: &'a [u8]) -> anyhow::Result<Option<(Frame<'a>, usize)>> {
        let Some(end) = input.iter().position(|&byte| byte == b'\n') else { return Ok(None) };
        let (line, start) = (input[..end].trim_ascii_end(), end + 1);
        let frame = match line {
            [b'M', b'S', b'G', b' ', rest @ ..] => {
                let digits = rest.rsplit(|&byte| byte == b' ').next().unwrap_or_default();
                let end =
                    start + decimal(digits).context("nats-server sent a message with no size")?;
                let length = end + Self::TRAILER.len();
                let message = || (Frame::Message(&input[start..end]), length);
                return Ok((length <= input.len()).then(message));
            }
            b"PING" => Frame::Question(b"PONG\r\n"),
            b"PONG" => Frame::Ready,
            [b'-', ..] => bail!("nats-server said {}", line.escape_ascii()),
            _ => Frame::Other,
        };
        Ok(Some((frame, start)))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tcp::assert_parses;
    use super::*;

    #[test]
    fn frames_are_read_only_when_whole() {
        assert_parses(
            &Nats,
            b"MSG a.b 7 10\r\n\r\nPING\r\n..\r\n",
            Frame::Message(b"\r\nPING\r\n.."),
        );
        assert_parses(&Nats, b"INFO {}\r\n", Frame::Other);
        assert_parses(&Nats, b"PING\r\n", Frame::Question(b"PONG\r\n"));
        assert_parses(&Nats, b"PONG\r\n", Frame::Ready);
        assert!(Nats.parse(b"-ERR 'Slow Consumer'\r\n").unwrap_err().to_string().contains("Slow"));
        assert!(Nats.parse(b"MSG a 1 x\r\n").is_err());
    }

    #[test]
    fn a_name_cannot_add_a_segment_or_a_command() {
        assert_eq!(Nats.header("/r-1/a.b >\n", 16), b"PUB r-1.a%2Eb%20%3E%0A 16\r\n");
        assert_eq!(SYNTAX.translate("/*/arm/**"), "*.arm.>");
    }
}
