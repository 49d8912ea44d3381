//! Valkey or Redis, and as much of their publish and subscribe in RESP3 as a load needs.

use anyhow::{Context, bail};

use super::tcp::{Frame, Protocol};
use super::{Broker, Program, Syntax, Tls, decimal};
use crate::plan::Client;

pub const REDIS: Program = Program {
    names: &["valkey-server", "redis-server"],
    file_flag: None,
    version_flag: "--version",
};

const SYNTAX: Syntax = Syntax { separator: "/", one_segment: "*", any_segments: "**" };
const SETTINGS: &str = r#"
save ""
appendonly no
protected-mode no
client-output-buffer-limit pubsub 0 0 0
tcp-backlog 4096
tcp-keepalive 0
slowlog-log-slower-than -1
"#;

pub struct Redis;

pub fn start(
    name: &'static str,
    tls: Option<Tls>,
    cpus: &[usize],
) -> anyhow::Result<Broker<Redis>> {
    Broker::start(name, "publish and subscribe", &REDIS, Redis, tls, cpus, |address, tls| {
        let (host, port) = (address.ip(), address.port());
        let listener = tls.map_or(format!("port {port}"), |Tls { certificate, key, .. }| {
            format!(
                "port 0\ntls-port {port}\ntls-auth-clients no\n\
                 tls-cert-file {certificate:?}\ntls-key-file {key:?}"
            )
        });
        let clients = crate::load::placement::most_clients();
        format!("bind {host}\n{listener}\nmaxclients {clients}{SETTINGS}")
    })
}

/// A `*` in a pattern matches any bytes. Each segment ends with its number, so that one `*` cannot
/// stand for two segments.
fn channel(path: &str) -> String {
    let path = SYNTAX.translate(path);
    let segments = path.split('/').enumerate().map(|(depth, segment)| match segment {
        "**" => "*".into(),
        _ => format!("{segment}:{depth}/"),
    });
    segments.collect()
}

fn command(words: &[&str]) -> String {
    let strings = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len()));
    format!("*{}\r\n{}", words.len(), String::from_iter(strings))
}

/// The first line and what follows it.
#[inline]
fn line(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = input.iter().position(|&byte| byte == b'\n')?;
    Some((input[..end].trim_ascii_end(), &input[end + 1..]))
}

/// The first value, which is a string or else a line, and what follows it.
#[inline]
fn value(input: &[u8]) -> anyhow::Result<Option<(&[u8], &[u8])>> {
    let Some(([b'$', digits @ ..], rest)) = line(input) else { return Ok(line(input)) };
    let size = decimal(digits).context("the server sent a string with no size")?;
    Ok(rest.split_at_checked(size + Redis::TRAILER.len()).map(|(it, rest)| (&it[..size], rest)))
}

impl Protocol for Redis {
    const TRAILER: &[u8] = b"\r\n";

    fn greet(&self, client: &Client, out: &mut Vec<u8>) {
        // Only in RESP3 may a subscriber also publish.
        out.extend(command(&["HELLO", "3"]).bytes());
        for subscription in &client.subscriptions {
            let channel = channel(&subscription.pattern);
            let verb = if channel.contains('*') { "PSUBSCRIBE" } else { "SUBSCRIBE" };
            out.extend(command(&[verb, &channel]).bytes());
        }
        out.extend(command(&["PING"]).bytes());
        if !client.publications.is_empty() {
            out.extend(command(&["CLIENT", "REPLY", "OFF"]).bytes());
        }
    }

    fn header(&self, name: &str, payload_bytes: usize) -> Vec<u8> {
        let channel = channel(name);
        format!("*3\r\n$7\r\nPUBLISH\r\n${}\r\n{channel}\r\n${payload_bytes}\r\n", channel.len())
            .into()
    }

    /// Only a push is read whole. The members of any other aggregate are frames of their own.
    #[inline]
    fn parse<'a>(&self, input: &'a [u8]) -> anyhow::Result<Option<(Frame<'a>, usize)>> {
        let Some((first, mut rest)) = value(input)? else { return Ok(None) };
        let frame = match (input[0], first) {
            (b'>', [_, digits @ ..]) => {
                let (mut kind, mut last) = (None, first);
                for _ in 0..decimal(digits).context("the server sent a push with no size")? {
                    let Some(member) = value(rest)? else { return Ok(None) };
                    (last, rest) = member;
                    kind = kind.or(Some(last));
                }
                match kind {
                    Some(b"message" | b"pmessage") => Frame::Message(last),
                    _ => Frame::Other,
                }
            }
            (b'+', b"+PONG") => Frame::Ready,
            (b'-', _) => bail!("the server said {}", first.escape_ascii()),
            _ => Frame::Other,
        };
        Ok(Some((frame, input.len() - rest.len())))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tcp::assert_parses;
    use super::*;

    #[test]
    fn frames_are_read_only_when_whole() {
        let message = b">4\r\n$8\r\npmessage\r\n$1\r\n*\r\n$1\r\na\r\n$7\r\n+PONG\r\n\r\n";
        assert_parses(&Redis, message, Frame::Message(b"+PONG\r\n"));
        assert_parses(&Redis, b">3\r\n$9\r\nsubscribe\r\n$1\r\na\r\n:1\r\n", Frame::Other);
        assert_parses(&Redis, b"$5\r\n+PONG\r\n", Frame::Other);
        assert_parses(&Redis, b"+PONG\r\n", Frame::Ready);
        assert!(Redis.parse(b"-ERR max clients\r\n").unwrap_err().to_string().contains("max"));
        assert!(Redis.parse(b"$x\r\n").is_err());
    }

    #[test]
    fn a_wildcard_stays_within_its_segment_and_a_name_adds_none() {
        assert_eq!(channel("/*/arm/**"), "*:0/arm:1/*");
        assert_eq!(channel("/r-1/a:1?["), "r-1:0/a%3A1%3F%5B:1/");
    }
}
