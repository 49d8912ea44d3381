//! The examples in `docs/protocol.md`, against the code.

use flowhub::flow::DRIFT_SHIFT;
use flowhub::net::{Outbox, Route};
use flowhub::session::keys::{Opener, Sealer, Secrets};
use flowhub::session::replay::ReplayWindow;
use flowhub::time::Time;
use flowhub::wire::control::Control;
use flowhub::wire::datagram::{Ask, ConnectionId, HEADER_BYTES, TAG_BYTES};
use flowhub::wire::features::Features;
use flowhub::wire::frame::{ChannelId, FlowId, Fragment, Frames, Header, Kind};
use flowhub::wire::hello::{Answer, Cipher, Hello};
use flowhub::wire::packer::Packer;
use flowhub::wire::signal::{Ack, Credit, Heartbeat, Skip};
use flowhub::{Codec, GapReason, Qos};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::{FromBytes, IntoBytes};

const PAGE: &str = include_str!("../../docs/protocol.md");
const FLOW: FlowId = FlowId { channel: ChannelId(0x0100_0005), epoch: 3 };
const ONE_SECOND: Time = Time::from_micros(1_000_000);

/// The lines of all the blocks with this label.
fn lines(label: &str) -> Vec<&'static str> {
    let blocks = PAGE.split("```text ").filter_map(|block| block.strip_prefix(label));
    let blocks = blocks.filter_map(|block| block.strip_prefix('\n')?.split("```").next());
    let lines: Vec<_> = blocks.flat_map(str::lines).collect();
    assert!(!lines.is_empty(), "the page has no example {label}");
    lines
}

/// Two spaces start a comment.
fn bytes(label: &str) -> Vec<u8> {
    let digits: String = lines(label).iter().flat_map(|line| line.split("  ").next()).collect();
    hex::decode(digits.replace(' ', "")).unwrap()
}

fn signal(kind: Kind, flow: FlowId, body: &[u8]) -> Vec<u8> {
    [Header::signal(kind, flow, body.len()).as_bytes(), body].concat()
}

pub fn control_examples() -> Vec<Vec<u8>> {
    let encode = |line: &str| {
        let (head, json) = line[2..].split_at(line.find('{').unwrap() - 2);
        let json = json.replace(":QOS", &format!(":{}", lines("qos")[0]));
        [hex::decode(head.replace(' ', "")).unwrap(), json.into()].concat()
    };
    lines("control").into_iter().map(encode).collect()
}

#[test]
fn the_frames_are_those_that_the_code_writes() {
    let data = |sequence, length| Header::data(FLOW, Codec::Binary, sequence, ONE_SECOND, length);
    assert_eq!(bytes("data"), [data(1, 2).as_bytes(), b"hi"].concat());

    let (mut packer, outbox) = (Packer::default(), &mut Outbox::default());
    packer.start_frame(outbox, data(1, 2));
    packer.extend(b"hi");
    assert!(packer.try_join(&data(2, 3), b"you"));
    packer.finish(outbox, &Route::Hub(1), false, |_, datagram, _| {
        assert_eq!(bytes("run"), datagram[HEADER_BYTES..datagram.len() - TAG_BYTES]);
    });

    let place = Fragment { message_bytes: 2358.into(), offset: 2356.into() };
    let body = [place.as_bytes(), b"hi"].concat();
    assert!(Fragment::parse(&body).is_some());
    assert_eq!(bytes("fragment"), [data(2, 10).fragmented().as_bytes(), &body].concat());

    let mut window = ReplayWindow::default();
    [0, 1, 2, 3, 4, 7, 8, 9].into_iter().for_each(|counter| window.commit(counter));
    let ack = Ack { newest: 9.into(), asked_by: 9.into(), delay_micros: 0.into() };
    let body = [ack.as_bytes(), window.ack_runs().collect::<Vec<_>>().as_bytes()].concat();
    assert_eq!(bytes("ack"), signal(Kind::Ack, FlowId::CONTROL, &body));

    let mut window = ReplayWindow::default();
    window.commit(0);
    let ack = Ack { newest: 0.into(), asked_by: 0.into(), delay_micros: 0.into() };
    let body = [ack.as_bytes(), window.ack_runs().collect::<Vec<_>>().as_bytes()].concat();
    let header = Header::signal(Kind::Ack, FlowId::CONTROL, body.len()).with_room(106_496);
    assert_eq!(bytes("room"), [header.as_bytes(), &body].concat());

    assert_eq!(bytes("wait"), signal(Kind::FlowWait, FLOW, &[]));
    assert_eq!(bytes("credit"), signal(Kind::FlowCredit, FLOW, Credit::new(0x12_0000).as_bytes()));
    let skip = Skip {
        first_sequence: 3.into(),
        count: 2.into(),
        abandoned_bytes: 0.into(),
        abandoned: 0,
        reason: GapReason::Expired as u8,
    };
    assert_eq!(bytes("skip"), signal(Kind::FlowSkip, FLOW, skip.as_bytes()));
    let heartbeat = Heartbeat {
        client_nanos: ONE_SECOND.nanos().into(),
        round_trip_micros: 250.into(),
        clock_offset_micros: (-1000).into(),
    };
    assert_eq!(bytes("heartbeat"), signal(Kind::Heartbeat, FlowId::CONTROL, heartbeat.as_bytes()));
    assert_eq!(Frames(&bytes("heartbeat")).flatten().count(), 1);
}

#[test]
fn the_sealed_datagrams_are_those_that_the_code_seals() {
    let cases = [
        ("sealed-aes", Cipher::Aes256Gcm, 0, Ask::Ack),
        ("sealed-chacha", Cipher::ChaCha20Poly1305, 5, Ask::Nothing),
    ];
    for (label, cipher, counter, ask) in cases {
        let secrets = Secrets { cipher, rekey_bits: 2, sending: [7; 32], receiving: [7; 32] };
        let (mut sealer, mut datagram) = (Sealer::new(&secrets), Vec::new());
        for _ in 0..=counter {
            datagram = [&[0; 10], &bytes("data")[..], &[0; 16]].concat();
            sealer.seal(ConnectionId(0x0100_0002), ask, &mut datagram);
        }
        assert_eq!(datagram, bytes(label));
        assert_eq!(Opener::new(&secrets).open(counter, &mut datagram), Some(&bytes("data")[..]));
    }
}

#[test]
fn the_json_is_read_and_written_back_unchanged() {
    fn check<T: Serialize + DeserializeOwned>(label: &str) {
        for line in lines(label) {
            assert_eq!(
                serde_json::to_string(&serde_json::from_str::<T>(line).unwrap()).unwrap(),
                line
            );
        }
    }
    check::<Hello>("hello");
    check::<Answer>("answers");
    check::<Qos>("qos");
    for example in control_examples() {
        let text = String::from_utf8_lossy(&example);
        let (flow, control) = Control::parse(&example).unwrap_or_else(|| panic!("{text}"));
        assert_eq!(String::from_utf8_lossy(&control.encode(flow)), text);
    }
}

#[test]
fn the_attached_body_is_read_and_written_back_unchanged() {
    let (_, control) = Control::read(bytes("attached").into()).unwrap();
    let Control::OperationResponse(response) = &control else { panic!("{control:?}") };
    assert_eq!(response.result.as_bytes(), b"[1, 2]");
    assert_eq!(control.encode_for(Features::ALL), bytes("attached"));
}

#[test]
fn every_type_and_limit_is_on_the_page() {
    use flowhub::wire::frame::{FRAGMENT_BYTES, MAX_BODY_BYTES};

    let examples = control_examples();
    for code in 0..=u8::MAX {
        let mut head = [0; 20];
        head[0] = code;
        let has_example = examples.iter().any(|example| example[0] == code);
        assert_eq!(Control::peek(&head).is_some(), has_example, "control message {code:#x}");
        if let Some(kind) = Header::read_from_bytes(&head).unwrap().kind() {
            let row = format!("| {code} | {kind:?} |").to_uppercase();
            assert!(PAGE.replace('_', "").contains(&row), "{row}");
        }
    }
    for feature in serde_json::to_value(Features::ALL).unwrap().as_array().unwrap() {
        let row = format!("| `{}` |", feature.as_str().unwrap());
        assert!(PAGE.contains(&row), "{row}");
    }
    let page = PAGE.replace(',', "").replace('\n', " ");
    for sentence in [
        format!("datagrams of at most {} bytes", flowhub::net::BASE_DATAGRAM_BYTES),
        format!("datagrams of up to {} bytes", flowhub::net::MAX_DATAGRAM_BYTES),
        format!("or to {} bytes", flowhub::net::MIN_DATAGRAM_BYTES),
        format!("window up to {} MiB", flowhub::flow::MOST_WINDOW_BYTES >> 20),
        format!("body at most {MAX_BODY_BYTES} |"),
        format!("exactly {FRAGMENT_BYTES} bytes"),
        format!("begins at {}.", flowhub::flow::WINDOW_BYTES),
        format!("its length plus {}.", flowhub::flow::cost(0)),
        format!("{} or more below", flowhub::session::replay::WIDTH),
        format!("by 1/{} of", 1 << DRIFT_SHIFT),
    ] {
        assert!(page.contains(&sentence), "{sentence}");
    }
}
