//! Mosquitto, and as much of MQTT 5 at QoS 0 as a load needs.

use anyhow::{bail, ensure};

use super::tcp::{Frame, Protocol};
use super::{Broker, Program, Syntax, Tls};
use crate::plan::Client;

pub const MOSQUITTO: Program =
    Program { names: &["mosquitto"], file_flag: Some("-c"), version_flag: "-h" };

const SYNTAX: Syntax = Syntax { separator: "/", one_segment: "+", any_segments: "#" };
const SETTINGS: &str = "
allow_anonymous true
max_queued_messages 100000000
persistence false
sys_interval 0
log_dest none
";

/// The first byte of each packet.
const CONNECT: u8 = 0x10;
const CONNACK: u8 = 0x20;
const PUBLISH: u8 = 0x30;
const SUBSCRIBE: u8 = 0x82;
const SUBACK: u8 = 0x90;
const PINGREQ: u8 = 0xc0;
const PINGRESP: u8 = 0xd0;
/// The protocol's name and level, a clean session, and the longest keep-alive, which is 18 hours.
const CONNECT_FIELDS: &[u8] = b"\0\x04MQTT\x05\x02\xff\xff";
const NO_PROPERTIES: &[u8] = &[0];
const MAX_LENGTH_BYTES: usize = 4;

pub struct Mqtt;

pub fn start(
    name: &'static str,
    no_delay: bool,
    tls: Option<Tls>,
    cpus: &[usize],
) -> anyhow::Result<Broker<Mqtt>> {
    let settings = if no_delay { "QoS 0, TCP_NODELAY" } else { "QoS 0, Nagle's algorithm" };
    Broker::start(name, settings, &MOSQUITTO, Mqtt, tls, cpus, |address, tls| {
        let (port, host) = (address.port(), address.ip());
        // Started by root, it would change to a user who cannot read the key.
        let tls = tls.map(|Tls { certificate, key, .. }| {
            format!("certfile {}\nkeyfile {}\nuser root\n", certificate.display(), key.display())
        });
        let tls = tls.unwrap_or_default();
        format!("listener {port} {host}\n{tls}set_tcp_nodelay {no_delay}{SETTINGS}")
    })
}

impl Protocol for Mqtt {
    const TRAILER: &[u8] = b"";

    fn greet(&self, client: &Client, out: &mut Vec<u8>) {
        out.extend(packet(CONNECT, &[CONNECT_FIELDS, NO_PROPERTIES, &string(&client.name)], 0));
        for (id, subscription) in (1..=u16::MAX).cycle().zip(&client.subscriptions) {
            let filter = string(&SYNTAX.translate(&subscription.pattern));
            out.extend(packet(SUBSCRIBE, &[&id.to_be_bytes(), NO_PROPERTIES, &filter, &[0]], 0));
        }
        out.extend(packet(PINGREQ, &[], 0));
    }

    fn header(&self, name: &str, payload_bytes: usize) -> Vec<u8> {
        packet(PUBLISH, &[&string(&SYNTAX.translate(name)), NO_PROPERTIES], payload_bytes)
    }

    #[inline]
    fn parse<'a>(&self, input: &'a [u8]) -> anyhow::Result<Option<(Frame<'a>, usize)>> {
        let Some((&kind, rest)) = input.split_first() else { return Ok(None) };
        let Some(last) = rest.iter().take(MAX_LENGTH_BYTES).position(|&byte| byte < 0x80) else {
            ensure!(rest.len() < MAX_LENGTH_BYTES, "the broker sent a packet with no length");
            return Ok(None);
        };
        let length = rest[..=last].iter().rfold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f));
        let Some(body) = rest[last + 1..].get(..length) else { return Ok(None) };
        let frame = match (kind, body) {
            (PUBLISH, [high, low, rest @ ..]) => {
                let topic_bytes = usize::from(u16::from_be_bytes([*high, *low]));
                Frame::Message(rest.get(topic_bytes + NO_PROPERTIES.len()..).unwrap_or_default())
            }
            (PINGRESP, _) => Frame::Ready,
            (CONNACK, [_, 0, ..]) | (SUBACK, [.., 0]) => Frame::Other,
            (CONNACK, [_, code, ..]) => bail!("the broker refused the connection with code {code}"),
            (SUBACK, _) => bail!("the broker refused a subscription"),
            _ => bail!("the broker sent an unexpected packet of type {kind:#04x}"),
        };
        Ok(Some((frame, last + 2 + length)))
    }
}

/// All of a packet but the payload that will follow.
fn packet(kind: u8, fields: &[&[u8]], payload_bytes: usize) -> Vec<u8> {
    let (mut bytes, fields) = (vec![kind], fields.concat());
    let mut length = fields.len() + payload_bytes;
    while length >= 0x80 {
        bytes.push(length as u8 | 0x80);
        length >>= 7;
    }
    bytes.push(length as u8);
    bytes.extend(fields);
    bytes
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::super::tcp::assert_parses;
    use super::*;

    #[test]
    fn packets_are_read_only_when_whole() {
        assert_eq!(Mqtt.header("/a/b", 122), b"\x30\x80\x01\0\x03a/b\0");
        for size in [16, 121, 122, 16_377, 16_378] {
            let payload = vec![0xff; size];
            let bytes = [Mqtt.header("/a/b", size), payload.clone()].concat();
            assert_parses(&Mqtt, &bytes, Frame::Message(&payload));
        }
        assert_parses(&Mqtt, b"\x20\x03\0\0\0", Frame::Other);
        assert_parses(&Mqtt, b"\xd0\0", Frame::Ready);
        for refusal in [&b"\x20\x03\0\x87\0"[..], b"\x90\x04\0\x01\0\x80", b"\x30\xff\xff\xff\xff"]
        {
            assert!(Mqtt.parse(refusal).is_err());
        }
    }
}
