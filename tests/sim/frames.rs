//! The checks on each frame, shown with a client that breaks one rule at a time.

use flowhub::wire::control::{Control, Empty};
use flowhub::wire::features::Features;
use flowhub::wire::frame::{ChannelId, FRAGMENT_BYTES, FlowId, Fragment, Header, Kind};
use flowhub::{CloseReason, Codec, DropReason, FlowClose, Qos, Received, Role};
use zerocopy::IntoBytes;

use crate::ms;
use crate::raw::{Raw, frame};
use crate::world::World;

/// An active flow from a raw client to a real one.
pub struct Bench {
    pub world: World,
    pub raw: Raw,
    pub flow: FlowId,
    pub reader: usize,
}

impl Bench {
    pub fn new(qos: Qos) -> Bench {
        Bench::with(qos, Features::NONE)
    }

    pub fn with(qos: Qos, features: Features) -> Bench {
        let (mut world, _, console) = World::with_robot_and_console(1);
        let reader = world.read(console, "/raw/*");
        let mut raw = Raw::connect_with(&mut world, "raw", Role::Operator, features);
        let flow = raw.publish(&mut world, "imu", qos);
        Bench { world, raw, flow, reader }
    }

    pub fn header(&mut self, sequence: u64, length: usize) -> Header {
        Header::data(self.flow, Codec::Binary, sequence, Raw::hub_time(&mut self.world), length)
    }

    /// Each message's one byte is its sequence.
    pub fn send(&mut self, sequences: &[u8]) {
        sequences.iter().for_each(|&sequence| {
            self.raw.send_data(&mut self.world, self.flow, sequence.into(), &[sequence])
        });
    }

    pub fn heard(&mut self) -> Vec<u8> {
        let byte = |(_, other): &(_, Received)| {
            if let Received::Message(message) = other { Some(message.payload[0]) } else { None }
        };
        self.world.reader(self.reader).others.iter().filter_map(byte).collect()
    }

    pub fn drops(&mut self) -> Vec<(DropReason, u64)> {
        let drops = self.world.hub().ledger().drops;
        // The robot's presence is published to no one.
        drops.iter().filter(|(reason, _)| *reason != DropReason::NoSubscriber).collect()
    }

    /// `frames` must be counted under `reason` alone, and leave the flow as it was.
    fn refuses(mut self, frames: &[u8], reason: DropReason) {
        self.raw.send(&mut self.world, frames);
        assert_eq!(self.drops(), [(reason, 1)]);
        self.send(&[1, 2]);
        assert_eq!((self.heard(), self.drops()), (vec![1, 2], vec![(reason, 1)]));
    }
}

#[test]
fn n10_name_and_grant_come_from_the_context() {
    let mut bench = Bench::new(Qos::telemetry().ttl(ms(300)));
    bench.send(&[1]);
    let Some((_, Received::Message(message))) = bench.world.reader(bench.reader).others.pop()
    else {
        panic!("no message")
    };
    assert_eq!(
        (&*message.flow.name, &*message.flow.publisher, message.flow.qos.ttl),
        ("/raw/imu", "raw", Some(ms(300)))
    );
}

#[test]
fn n10_another_clients_channel_is_unknown() {
    let mut bench = Bench::new(Qos::telemetry());
    // One of three lands on the flow's own shard.
    for name in ["a", "b", "c"] {
        Raw::connect(&mut bench.world, name, Role::Operator).send_data(
            &mut bench.world,
            bench.flow,
            1,
            &[9],
        );
    }
    bench.send(&[1]);
    assert_eq!((bench.heard(), bench.drops()), (vec![1], vec![(DropReason::UnknownChannel, 3)]));
}

#[test]
fn n11_data_before_the_ack_is_not_handled() {
    let mut bench = Bench::new(Qos::telemetry());
    (bench.flow, _) = bench.raw.ask_to_publish(&mut bench.world, "early", Qos::telemetry());
    bench.send(&[1]);
    bench.raw.send_control(&mut bench.world, bench.flow, &Control::PublishAck(Empty {}));
    bench.send(&[2]);
    assert_eq!((bench.heard(), bench.drops()), (vec![2], vec![(DropReason::NotActive, 1)]));
}

#[test]
fn n12_the_channel_must_be_known() {
    let mut bench = Bench::new(Qos::telemetry());
    let flow = FlowId { channel: ChannelId(bench.flow.channel.0 + 500), ..bench.flow };
    let header = Header::data(flow, Codec::Binary, 1, Raw::hub_time(&mut bench.world), 1);
    bench.refuses(&frame(header, &[9]), DropReason::UnknownChannel);
}

#[test]
fn n12_the_epoch_must_be_current() {
    let mut bench = Bench::new(Qos::telemetry());
    let flow = FlowId { epoch: bench.flow.epoch - 1, ..bench.flow };
    let header = Header::data(flow, Codec::Binary, 1, Raw::hub_time(&mut bench.world), 1);
    bench.refuses(&frame(header, &[9]), DropReason::StaleEpoch);
}

#[test]
fn n12_the_type_must_be_allowed() {
    for kind in [Kind::FlowSkip, Kind::Heartbeat, Kind::ConnectionClose] {
        let bench = Bench::new(Qos::telemetry());
        let header = Header::signal(kind, bench.flow, 18);
        bench.refuses(&frame(header, &[1; 18]), DropReason::WrongType);
    }
}

#[test]
fn n12_the_codec_must_be_the_contexts() {
    let mut bench = Bench::new(Qos::telemetry());
    let header = Header::data(bench.flow, Codec::Json, 1, Raw::hub_time(&mut bench.world), 1);
    bench.refuses(&frame(header, b"9"), DropReason::WrongCodec);
}

#[test]
fn n12_the_length_must_be_valid() {
    let mut bench = Bench::new(Qos::telemetry().max_message_bytes(8));
    let header = bench.header(1, 9);
    bench.refuses(&frame(header, &[9; 9]), DropReason::BadLength);

    let mut bench = Bench::new(Qos::telemetry());
    let header = bench.header(1, 10);
    bench.refuses(&frame(header, &[9; 9]), DropReason::MalformedFrame);

    for (message_bytes, offset) in [(5000, 4000), (5000, u32::MAX), (u32::MAX, 0)] {
        let mut bench = Bench::new(Qos::telemetry());
        let fragment = Fragment { message_bytes: message_bytes.into(), offset: offset.into() };
        let body = [fragment.as_bytes(), &[9; FRAGMENT_BYTES]].concat();
        let header = bench.header(1, body.len()).fragmented();
        bench.refuses(&frame(header, &body), DropReason::BadLength);
    }
}

#[test]
fn n12_the_ttl_must_not_have_passed() {
    let mut bench = Bench::new(Qos::telemetry());
    let header =
        Header::data(bench.flow, Codec::Binary, 1, Raw::hub_time(&mut bench.world) - ms(1000), 1);
    bench.raw.send(&mut bench.world, &frame(header, &[1]));
    bench.send(&[2]);
    assert_eq!((bench.heard(), bench.drops()), (vec![2], vec![(DropReason::Expired, 1)]));
}

#[test]
fn n12_the_rate_is_policed_and_a_client_that_persists_is_closed() {
    let mut bench = Bench::new(Qos::telemetry().max_rate(1.0).burst(1));
    for round in 0..25 {
        let burst: Vec<u8> =
            (1..=50).flat_map(|index| frame(bench.header(round * 50 + index, 1), &[9])).collect();
        bench.raw.send(&mut bench.world, &burst);
    }
    assert!(bench.heard().len() <= 6, "{} got through", bench.heard().len());
    assert!(bench.world.hub().ledger().drops.get(DropReason::RateLimited) >= 1000);
    let closed = |(_, control): &(_, Control)| matches!(control, Control::FlowClose(close) if close.reason == CloseReason::RateLimited);
    assert!(bench.raw.controls.iter().any(closed));
}

#[test]
fn n12_n14_n15_best_effort_drops_repeats_and_never_waits_or_goes_back() {
    let mut bench = Bench::new(Qos::telemetry());
    bench.send(&[1, 1, 4]);
    assert_eq!(bench.heard(), [1, 4]);
    bench.send(&[3, 5]);
    let drops = vec![(DropReason::Lost, 2), (DropReason::Duplicate, 1), (DropReason::Late, 1)];
    assert_eq!((bench.heard(), bench.drops()), (vec![1, 4, 5], drops));
}

#[test]
fn n14_n15_reliable_drops_repeats_and_restores_the_order() {
    let mut bench = Bench::new(Qos::reliable());
    bench.send(&[1, 4, 3, 4]);
    assert_eq!(bench.heard(), [1]);
    bench.send(&[2, 1]);
    assert_eq!(
        (bench.heard(), bench.drops()),
        (vec![1, 2, 3, 4], vec![(DropReason::Duplicate, 2)])
    );
}

#[test]
fn n18_late_data_finds_no_context() {
    let mut bench = Bench::new(Qos::telemetry());
    bench.raw.send_control(
        &mut bench.world,
        bench.flow,
        &Control::FlowClose(FlowClose::new(CloseReason::Normal)),
    );
    assert!(bench.world.hub().shard_sizes().iter().all(|sizes| sizes.contexts == 0));
    bench.send(&[1]);
    assert_eq!((bench.heard(), bench.drops()), (vec![], vec![(DropReason::UnknownChannel, 1)]));
}

#[test]
fn malformed_control_messages_and_signals_are_counted_and_change_nothing() {
    let mut bench = Bench::new(Qos::telemetry());
    let sizes = bench.world.hub().directory.sizes();
    let mut close = Control::FlowClose(FlowClose::new(CloseReason::Normal)).encode(bench.flow);
    close.pop();
    let messages: [&[u8]; 5] =
        [b"", b"\x13", b"\x7f\0\0\0\0\0\0{}", b"\x13\0\0\0\0\0\0{\"request\":[", &close];
    messages.iter().for_each(|message| bench.raw.send_encoded_control(&mut bench.world, message));
    let kinds = [
        Kind::Ack,
        Kind::Heartbeat,
        Kind::HeartbeatReply,
        Kind::FlowCredit,
        Kind::PathResponse,
        Kind::ConnectionClose,
    ];
    for kind in kinds {
        bench.raw.send(&mut bench.world, &frame(Header::signal(kind, FlowId::CONTROL, 3), b"bad"));
    }
    bench.send(&[1]);
    assert_eq!((bench.heard(), bench.drops()), (vec![1], vec![(DropReason::MalformedFrame, 11)]));
    assert_eq!(bench.world.hub().directory.sizes(), sizes);
}

#[test]
fn f19_a_peers_word_reserves_no_more_than_its_share_and_partial_messages_expire() {
    let mut bench = Bench::new(Qos::telemetry());
    let held = |bench: &mut Bench| {
        bench.world.hub().shard_sizes().iter().map(|sizes| sizes.reassembly_bytes).sum::<usize>()
    };
    let fragment = Fragment {
        message_bytes: (16 << 20).into(),
        offset: (14_000 * FRAGMENT_BYTES as u32).into(),
    };
    let body = [fragment.as_bytes(), &[9; FRAGMENT_BYTES]].concat();
    for sequence in 1..=50 {
        let header = bench.header(sequence, body.len()).fragmented();
        bench.raw.send(&mut bench.world, &frame(header, &body));
        assert!((1..43 << 20).contains(&held(&mut bench)), "{} bytes are held", held(&mut bench));
    }
    (0..200).for_each(|_| bench.raw.send(&mut bench.world, &[]));
    assert_eq!(held(&mut bench), 0);
}
