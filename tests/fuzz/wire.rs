//! Flow's formats: datagrams, frames, signals, the handshake and control messages. Every parser
//! gets every input.

use flowhub::hub::Packet;
use flowhub::identity::SecretKey;
use flowhub::session::handshake::{Envelope, Initiator, preferred_ciphers};
use flowhub::time::Time;
use flowhub::wire::control::Control;
use flowhub::wire::datagram;
use flowhub::wire::frame::{self, FlowId, Fragment, Frames};
use flowhub::wire::hello::{Answer, ConnectionClose, Hello};
use flowhub::wire::signal::Ack;

use crate::behind_hub;
use crate::input::{steps, with_extremes};

pub fn run(input: &[u8]) {
    let header = datagram::Header::parse(input);
    assert!(Envelope::parse(input).is_none() || header.unwrap().0 == datagram::Kind::Hello);
    assert!(Packet::shard(input, 3).is_none_or(|shard| shard < 3));

    let mut bytes_read = 0;
    for frame in Frames(input).flatten() {
        bytes_read += frame::HEADER_BYTES + frame.body.len();
        assert!(frame.header.sequence(1 << 40).abs_diff(1 << 40) <= 1 << 31);
        frame.header.origin(Time::from_nanos(1 << 60));
        read_body(frame.body);
    }
    assert!(bytes_read <= input.len());
    let mut renumbered = input.to_vec();
    frame::renumber(&mut renumbered, |flow| flow);
    assert_eq!(renumbered, input);

    read_body(input);
    if let Ok(hello) = serde_json::from_slice::<Hello>(input) {
        assert_eq!(hello, serde_json::from_slice(&serde_json::to_vec(&hello).unwrap()).unwrap());
    }
    if let Ok(Answer::Welcome(welcome)) = serde_json::from_slice(input) {
        assert!(!welcome.is_usable() || welcome.timers.heartbeat_ms > 0);
    }
    _ = serde_json::from_slice::<ConnectionClose>(input);
}

fn read_body(body: &[u8]) {
    if let Some((fragment, part)) = Fragment::parse(body) {
        assert!(
            fragment.offset.get() as usize + part.len() <= fragment.message_bytes.get() as usize
        );
    }
    if let Some((ack, ranges)) = Ack::parse(body) {
        let mut above = ack.newest.get() + 1;
        for range in ranges {
            assert!(*range.end() < above);
            above = *range.start();
        }
    }
    if let Some((flow, control)) = Control::parse(body) {
        let encoded = control.encode(flow);
        assert_eq!(Control::parse(&encoded).unwrap().1.encode(flow), encoded);
        match control {
            Control::PublishRequest(request) => {
                _ = (request.flow.qos.check(), request.flow.schema.map(|schema| schema.check()));
            }
            Control::SubscribeRequest(request) => _ = request.qos.check(),
            Control::FlowClose(close) => assert!(!close.to_string().is_empty()),
            _ => {}
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let hello = Hello {
        machine: None,
        reports: false,
        features: Default::default(),
        versions: vec![1],
        ciphers: preferred_ciphers(),
        name: "amr".into(),
        instance: 1,
        previous: None,
        probe: false,
        group: None,
        software: "test".into(),
    };
    let secret = SecretKey::from_bytes([1; 32]);
    let welcome = r#"{"welcome":{"version":1,"cipher":"aes-256-gcm","connection":1,"hub_nanos":5,
        "heartbeat_ms":500,"degraded_after_ms":1500,"closed_after_ms":10000,"rekey_bits":22}}"#;
    let mut texts =
        vec![serde_json::to_vec(&hello).unwrap(), welcome.into(), br#"{"reason":"done"}"#.into()];
    for step in steps(&behind_hub::scripts().concat()) {
        if step.action % behind_hub::ACTIONS == behind_hub::CONTROL {
            texts.push(behind_hub::control(FlowId::CONTROL, &step.body));
        }
    }
    let mut seeds = with_extremes(texts);
    seeds.push(Initiator::new(&secret, &secret.public(), 1, &hello).unwrap().datagram().into());
    seeds.extend(behind_hub::signals());
    seeds
}
