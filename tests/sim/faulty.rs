//! What becomes of a flow whose publisher gets a time, a sequence or a frame wrong.

use std::time::Duration;

use flowhub::wire::control::Control;
use flowhub::wire::frame::{Header, Kind};
use flowhub::wire::signal::Skip;
use flowhub::{CloseReason, Codec, DropReason, FlowClose, GapReason, Qos, WarningCode};
use zerocopy::IntoBytes;

use crate::frames::Bench;
use crate::ms;
use crate::raw::{Raw, frame};

impl Bench {
    fn send_as(&mut self, sequence: u64, byte: u8) {
        self.raw.send_data(&mut self.world, self.flow, sequence, &[byte]);
    }

    fn send_ahead(&mut self, sequence: u8, lead: Duration) {
        let origin = Raw::hub_time(&mut self.world) + lead;
        let header = Header::data(self.flow, Codec::Binary, sequence.into(), origin, 1);
        self.raw.send(&mut self.world, &frame(header, &[sequence]));
    }

    fn close(&mut self, final_sequence: Option<u64>) {
        let close = FlowClose { final_sequence, ..FlowClose::new(CloseReason::PublisherStopped) };
        self.raw.send_control(&mut self.world, self.flow, &Control::FlowClose(close));
    }

    fn eviction(&self) -> Option<FlowClose> {
        self.raw.controls.iter().find_map(|(_, control)| match control {
            Control::FlowClose(close) => Some(close.clone()),
            _ => None,
        })
    }

    fn warnings(&self) -> Vec<WarningCode> {
        let codes = self.raw.controls.iter().filter_map(|(_, control)| match control {
            Control::FlowWarning(warning) => Some(warning.code),
            _ => None,
        });
        codes.collect()
    }

    fn gaps(&mut self) -> Vec<Option<u64>> {
        self.world.reader(self.reader).gaps().iter().map(|gap| gap.count).collect()
    }

    fn count(&mut self, reason: DropReason) -> u64 {
        self.world.hub().ledger().drops.get(reason)
    }
}

#[test]
fn an_origin_in_the_future_is_dropped_and_counted() {
    for qos in [Qos::command(), Qos::telemetry(), Qos::reliable()] {
        let mut bench = Bench::new(qos);
        bench.send_ahead(1, ms(10_000));
        bench.send_ahead(2, ms(3_600_000));
        // A rough reading of the clock is no fault.
        bench.send_ahead(3, ms(5));
        assert_eq!((bench.heard(), bench.drops()), (vec![3], vec![(DropReason::FutureOrigin, 2)]));
        assert_eq!(bench.gaps().len(), if qos.is_reliable() { 2 } else { 0 });
        assert_eq!(bench.warnings(), [WarningCode::FutureOrigin]);
    }
}

#[test]
fn a_delay_does_not_make_the_commands_of_a_clock_that_is_ahead_look_fresh() {
    let mut bench = Bench::new(Qos::command());
    bench.send_ahead(1, ms(600));
    // The next was stamped by the same clock, and held up for as long as that is ahead.
    bench.world.run(ms(650));
    bench.send_ahead(2, ms(0));
    assert_eq!((bench.heard(), bench.drops()), (vec![], vec![(DropReason::FutureOrigin, 2)]));
    bench.world.run(ms(1000));
    bench.send_ahead(3, ms(0));
    assert_eq!(bench.heard(), [3]);
}

#[test]
fn one_wrong_sequence_costs_a_best_effort_flow_three_messages_at_most() {
    for bit in 0..32 {
        let mut bench = Bench::new(Qos::telemetry());
        bench.send(&[1, 2, 3]);
        bench.send_as(4 ^ 1 << bit, 4);
        bench.send(&[5, 6, 7, 8, 9]);
        let heard = bench.heard();
        assert!(
            heard.is_sorted_by(|a, b| a < b) && heard.ends_with(&[7, 8, 9]),
            "{bit}: {heard:?}"
        );
        assert!(bench.count(DropReason::Lost) <= 3000, "bit {bit}");
    }
}

#[test]
fn a_best_effort_flow_that_changes_its_numbering_is_picked_up_again() {
    for (restart, reason) in [(1, DropReason::Late), (1 << 24, DropReason::BadSequence)] {
        let mut bench = Bench::new(Qos::telemetry());
        bench.send(&[1, 2, 3, 4, 5, 6]);
        (0..5).for_each(|step| bench.send_as(restart + u64::from(step), 7 + step));
        assert_eq!(bench.heard(), [1, 2, 3, 4, 5, 6, 9, 10, 11]);
        assert_eq!(bench.drops(), [(DropReason::Lost, 2), (reason, 2)]);
        assert_eq!(bench.warnings(), [WarningCode::BadSequence]);
    }
}

#[test]
fn a_wrong_final_sequence_does_not_swamp_the_totals() {
    let mut bench = Bench::new(Qos::telemetry());
    bench.send(&[1]);
    bench.close(Some(4_000_000_000));
    assert_eq!(bench.drops(), []);
}

#[test]
fn a_bad_reliable_frame_closes_the_flow_at_once_and_both_ends_are_told() {
    type Bad = fn(&mut Bench) -> Vec<u8>;
    let frames: [(DropReason, Bad); 3] = [
        (DropReason::BadLength, |bench| frame(bench.header(2, 200), &[2; 200])),
        (DropReason::WrongCodec, |bench| {
            let now = Raw::hub_time(&mut bench.world);
            frame(Header::data(bench.flow, Codec::Json, 2, now, 1), b"2")
        }),
        (DropReason::MalformedFrame, |bench| skip(bench, 2, u32::MAX)),
    ];
    for (reason, bad) in frames {
        let mut bench = Bench::new(Qos::reliable().max_message_bytes(100));
        bench.send(&[1]);
        let frames = [bad(&mut bench), frame(bench.header(3, 1), &[3])].concat();
        bench.raw.send(&mut bench.world, &frames);
        let close = bench.eviction().expect("the publisher is told");
        assert_eq!(close.final_sequence, Some(1));
        assert!(close.message.unwrap().contains(reason.meaning()));
        assert_eq!((bench.heard(), bench.gaps()), (vec![1], vec![None]));
        assert_eq!(bench.drops(), [(DropReason::FlowClosed, 1), (reason, 1)]);
    }
}

fn skip(bench: &Bench, first_sequence: u64, count: u32) -> Vec<u8> {
    let skip = Skip {
        first_sequence: first_sequence.into(),
        count: count.into(),
        abandoned_bytes: 0.into(),
        abandoned: 0,
        reason: GapReason::Expired as u8,
    };
    frame(Header::signal(Kind::FlowSkip, bench.flow, size_of::<Skip>()), skip.as_bytes())
}

#[test]
fn a_long_skip_reaches_the_subscriber_with_its_count() {
    let mut bench = Bench::new(Qos::reliable());
    let frames = skip(&bench, 1, 50_000_000);
    bench.raw.send(&mut bench.world, &frames);
    assert_eq!(bench.gaps(), [Some(50_000_000)]);
}

#[test]
fn a_close_with_reliable_messages_missing_is_a_gap_and_is_counted() {
    let cases: [(&[u8], _, _); 3] =
        [(&[1, 3, 4], Some(4), (1, 2)), (&[1, 3, 4], None, (1, 2)), (&[1], Some(4), (3, 0))];
    for (sent, final_sequence, counted) in cases {
        let mut bench = Bench::new(Qos::reliable());
        bench.send(sent);
        bench.close(final_sequence);
        assert_eq!((bench.heard(), bench.gaps()[0]), (vec![1], Some(3)));
        assert!(!bench.world.reader(bench.reader).closes()[0].is_orderly());
        assert_eq!((bench.count(DropReason::Lost), bench.count(DropReason::FlowClosed)), counted);
    }
}

#[test]
fn a_reliable_sequence_that_is_left_out_ends_the_flow_within_seconds() {
    let mut bench = Bench::new(Qos::reliable());
    bench.send(&[1]);
    bench.send(&Vec::from_iter(3..200));
    assert!(bench.eviction().unwrap().message.unwrap().contains("left out a sequence"));
    assert_eq!((bench.heard(), bench.gaps()), (vec![1], vec![None]));
}

#[test]
fn n12_a_reliable_flow_is_held_to_its_rate_and_loses_nothing_by_it() {
    let mut bench = Bench::new(Qos::reliable().max_rate(10.0).burst(5));
    let start = bench.world.now;
    while bench.heard().len() < 60 {
        // What has not been acknowledged is sent again.
        let rest = bench.heard().len() as u8 + 1..=60;
        let frames =
            Vec::from_iter(rest.take(50).flat_map(|n| frame(bench.header(n.into(), 1), &[n])));
        bench.raw.send(&mut bench.world, &frames);
        let allowed = 11.0 + 10.2 * bench.world.now.since(start).as_secs_f64();
        assert!(bench.heard().len() as f64 <= allowed);
        assert!(bench.world.now.since(start) < ms(6000));
    }
    assert_eq!((bench.heard(), bench.eviction()), (Vec::from_iter(1..=60), None));

    bench.send_as(2000, 0);
    assert_eq!(bench.eviction().unwrap().reason, CloseReason::RateLimited);
}

#[test]
fn n12_credit_on_a_publishers_own_flow_is_of_the_wrong_type() {
    let mut bench = Bench::new(Qos::reliable());
    let header = Header::signal(Kind::FlowCredit, bench.flow, 8);
    bench.raw.send(&mut bench.world, &frame(header, &[1; 8]));
    assert_eq!(bench.drops(), [(DropReason::WrongType, 1)]);
}
