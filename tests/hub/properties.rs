//! Seeded properties of the parsers, and the windows and queues against naive models.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use flowhub::flow::budget::{Budget, Memory, Share};
use flowhub::flow::dedup::{DedupWindow, Seen};
use flowhub::flow::name::Pattern;
use flowhub::flow::queue::MessageQueue;
use flowhub::flow::rate::{Downsampler, RateWindow};
use flowhub::flow::{Clocks, Inbound, Intake, Payload};
use flowhub::identity::SecretKey;
use flowhub::session::HubClock;
use flowhub::session::handshake::{Envelope, Initiator, Responder};
use flowhub::session::keys::{Opener, Sealer, Secrets};
use flowhub::session::replay::{ReplayWindow, WIDTH};
use flowhub::time::Time;
use flowhub::wire::control::Control;
use flowhub::wire::datagram::{self, Ask, ConnectionId};
use flowhub::wire::frame::{ChannelId, FlowId, Fragment, Frame, Frames, Header};
use flowhub::wire::hello::{Answer, Cipher, Hello};
use flowhub::wire::signal::{Ack, MAX_ACK_RUNS};
use flowhub::{Codec, FlowState, Ledger, Qos};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Mostly the small values that get past a parser's first checks.
fn bytes(longest: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![3 => 0..3u8, 1 => any::<u8>()], 0..longest)
}

fn path(segments: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
    vec(select(segments), 1..6)
}

fn text_of(path: &[&str]) -> String {
    format!("/{}", path.join("/"))
}

fn naive_match(pattern: &[&str], name: &[&str]) -> bool {
    match (pattern, name) {
        ([], _) => name.is_empty(),
        (["**", rest @ ..], _) => (0..=name.len()).any(|skip| naive_match(rest, &name[skip..])),
        ([ours, rest @ ..], [theirs, more @ ..]) => {
            (*ours == "*" || ours == theirs) && naive_match(rest, more)
        }
        (_, []) => false,
    }
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn a_datagram_is_taken_only_with_a_known_version_type_and_size(
        head in bytes(12),
        length in prop_oneof![0..30usize, 505..520usize, 1228..1236usize, 8968..8976usize],
    ) {
        let mut bytes = head;
        bytes.resize(length, 0);
        let is_sealed = bytes.get(1).is_some_and(|flags| flags & 15 == 0);
        let lengths = if is_sealed { 26..=65_488 } else { 10..=1232 };
        let is_valid = lengths.contains(&length) && bytes[0] == 1 && bytes[1] & 15 <= 4;
        prop_assert_eq!(datagram::Header::parse(&bytes).is_some(), is_valid);
        let is_hello = is_valid && bytes[1] & 15 == 1 && length >= 512;
        prop_assert_eq!(Envelope::parse(&bytes).is_some(), is_hello);
    }

    #[test]
    fn frames_come_back_as_written_up_to_where_they_are_cut(
        frames in vec((any::<(u32, u16)>(), 1..1u64 << 40, -1i64 << 50..1 << 50, bytes(60)), 1..8),
        cut: Index,
    ) {
        let (mut bytes, mut ends) = (Vec::new(), Vec::new());
        for &((channel, epoch), sequence, micros, ref body) in &frames {
            let (flow, origin) =
                (FlowId { channel: ChannelId(channel), epoch }, Time::from_micros(micros));
            bytes.extend(Header::data(flow, Codec::Json, sequence, origin, body.len()).as_bytes());
            bytes.extend(body);
            ends.push(bytes.len());
        }
        let cut = 1 + cut.index(bytes.len());
        let read: Vec<_> = Frames(&bytes[..cut]).collect();
        prop_assert_eq!(
            read.iter().flatten().count(),
            ends.iter().filter(|&&end| end <= cut).count(),
        );
        prop_assert_eq!(read.last().unwrap().is_ok(), ends.contains(&cut));
        for (frame, ((channel, epoch), sequence, micros, body)) in read.iter().flatten().zip(frames)
        {
            prop_assert_eq!(frame.header.flow(), FlowId { channel: ChannelId(channel), epoch });
            prop_assert_eq!(frame.header.sequence(sequence + 1_000_000), sequence);
            let a_day_later = Time::from_micros(micros + 86_400_000_000);
            prop_assert_eq!(frame.header.origin(a_day_later).micros(), micros);
            prop_assert_eq!(frame.body, body);
        }
    }

    #[test]
    fn any_bytes_are_frames_within_those_bytes(
        bytes in bytes(400),
        now: i64,
        expected in 0..1u64 << 62,
    ) {
        let mut length = 0;
        for frame in Frames(&bytes).flatten() {
            length += size_of::<Header>() + frame.body.len();
            prop_assert!(frame.header.sequence(expected) <= expected + (1 << 31));
            frame.header.origin(Time::from_nanos(now));
        }
        prop_assert!(length <= bytes.len());
    }

    #[test]
    fn a_fragment_is_taken_only_if_it_lies_within_its_message(
        total in 0..40usize,
        offset in prop_oneof![0..40u32, u32::MAX - 9..],
        length in 0..20usize,
    ) {
        let head = Fragment { message_bytes: (total as u32).into(), offset: offset.into() };
        let place = vec![0; total].get(offset as usize..offset as usize + length).map(<[u8]>::len);
        prop_assert_eq!(
            Fragment::parse(&[head.as_bytes(), &vec![0; length]].concat()).is_some(),
            place.is_some_and(|length| length > 0),
        );
    }

    #[test]
    fn any_ack_names_falling_counters_no_higher_than_its_newest(
        newest in prop_oneof![0..1000u64, u64::MAX - 1..],
        runs in bytes(220),
    ) {
        let body = [&newest.to_be_bytes()[..], &[0; 12], &runs].concat();
        let parsed = Ack::parse(&body);
        let is_valid = runs.len() % 4 == 0 && runs.len() / 4 <= MAX_ACK_RUNS && newest < u64::MAX;
        prop_assert_eq!(parsed.is_some(), is_valid);
        let mut above = newest.saturating_add(1);
        for range in parsed.into_iter().flat_map(|(_, ranges)| ranges) {
            prop_assert!(*range.end() < above);
            above = *range.start();
        }
    }

    #[test]
    fn a_damaged_control_message_is_refused_or_means_one_thing(
        example in select(crate::page::control_examples()),
        edits in vec((any::<Index>(), select(&b"019-e.\"\\{}[],:n\0\xff"[..])), 0..3),
        cut: Option<Index>,
    ) {
        let mut message = example;
        edits.iter().for_each(|(place, byte)| *place.get_mut(&mut message) = *byte);
        message.truncate(cut.map_or(usize::MAX, |cut| cut.index(message.len())));
        if let Some((flow, control)) = Control::parse(&message) {
            prop_assert!(cut.is_none());
            prop_assert_eq!(Control::parse(&control.encode(flow)), Some((flow, control)));
        }
    }

    #[test]
    fn a_name_is_taken_only_if_it_is_a_plain_path(
        parts in vec(select(&["/", "/", "/", "a", "é", "*", ".", " ", "\n", "\u{a0}"][..]), 0..7),
    ) {
        let text = parts.concat();
        let is_plain = |segment: &str| {
            matches!(segment, "*" | "**")
                || (!matches!(segment, "" | "." | "..")
                    && segment.chars().all(|it| "aé.".contains(it)))
        };
        let is_valid = text.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_plain));
        prop_assert_eq!(Pattern::parse(&text).is_ok(), is_valid);
        if let Ok(resolved) = Pattern::resolve(&text, "own") {
            prop_assert!(text.starts_with('/') || resolved.as_str().starts_with("/own/"));
        }
    }

    #[test]
    fn patterns_match_as_the_naive_matcher_does_and_cover_no_more_than_they_match(
        wide in path(&["a", "b", "*", "**"]),
        narrow in path(&["a", "b", "*", "**"]),
        names in vec(path(&["a", "b", "c"]), 30),
    ) {
        let pattern = Pattern::parse(&text_of(&wide)).unwrap();
        prop_assert!(pattern.covers(pattern.as_str()));
        for name in names {
            let matches = naive_match(&wide, &name);
            prop_assert_eq!(pattern.covers(&text_of(&name)), matches);
            // Access checks rest on this.
            prop_assert!(
                matches || !pattern.covers(&text_of(&narrow)) || !naive_match(&narrow, &name),
            );
        }
    }

    #[test]
    fn a_sealed_datagram_opens_only_unchanged(
        cipher in select(&[Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305][..]),
        frames in bytes(100),
        (skipped, place, bit) in (0..20u64, any::<Index>(), 0..8),
    ) {
        let secrets = Secrets { cipher, rekey_bits: 2, sending: [3; 32], receiving: [3; 32] };
        let (mut sealer, mut opener) = (Sealer::new(&secrets), Opener::new(&secrets));
        (0..skipped).for_each(|_| _ = sealer.seal(ConnectionId(1), Ask::Nothing, &mut [0; 26]));
        let mut sealed = [&[0; 10], &frames[..], &[0; 16]].concat();
        let counter = sealer.seal(ConnectionId(1), Ask::Ack, &mut sealed);
        let mut forged = sealed.clone();
        *place.get_mut(&mut forged) ^= 1u8 << bit;
        prop_assert_eq!(opener.open(counter, &mut forged), None);
        prop_assert!(opener.open(counter + 4, &mut sealed.clone()).is_none());
        prop_assert_eq!(opener.open(counter, &mut sealed), Some(&frames[..]));
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_damaged_handshake_is_refused_and_spoils_no_attempt(place: Index, bit in 0..8, cut: bool) {
        let damaged = |datagram: &[u8], clear_bytes: usize| {
            let (mut datagram, at) =
                (datagram.to_vec(), clear_bytes + place.index(datagram.len() - clear_bytes));
            datagram[at] ^= 1u8 << bit;
            datagram.truncate(if cut { at } else { usize::MAX });
            datagram
        };
        let (hub, client) = (SecretKey::from_bytes([1; 32]), SecretKey::from_bytes([2; 32]));
        let hello: Hello =
            serde_json::from_str(r#"{"versions":[1],"ciphers":[],"name":"a","instance":1}"#)
                .unwrap();
        let mut initiator = Initiator::new(&client, &hub.public(), 7, &hello).unwrap();
        let open = |datagram: &[u8]| Responder::open(&hub, &Envelope::parse(datagram)?);
        prop_assert!(open(&damaged(initiator.datagram(), 26)).is_none());
        let mut responder = open(initiator.datagram()).unwrap();
        prop_assert_eq!((&responder.hello, responder.client_key), (&hello, client.public()));
        let answer = responder.answer(&Answer::StillConnected {}).unwrap();
        prop_assert_eq!(initiator.read_answer(&damaged(&answer, 10)), None);
        prop_assert_eq!(initiator.read_answer(&answer), Some(Answer::StillConnected {}));
    }

    #[test]
    fn the_dedup_window_agrees_with_a_set(steps in vec(prop_oneof![-3..4i64, -70..70i64], 300)) {
        let (mut window, mut taken) = (DedupWindow::default(), BTreeSet::new());
        for step in steps {
            let newest = taken.last().copied().unwrap_or(0u64);
            let sequence = newest.saturating_add_signed(step);
            let expected = match sequence > newest {
                true => Seen::Fresh,
                false if taken.contains(&sequence) && newest - sequence < 64 => Seen::Duplicate,
                false => Seen::Late,
            };
            prop_assert_eq!(window.check(sequence), expected);
            if expected == Seen::Fresh {
                prop_assert_eq!(window.commit(sequence), sequence - newest - 1);
                taken.insert(sequence);
            }
        }
    }

    #[test]
    fn the_replay_window_and_its_acks_agree_with_a_set(
        steps in vec((prop_oneof![
            40 => -4..3i64,
            8 => -130..130i64,
            2 => -4100..-4090i64,
            1 => 4000..4300i64,
            1 => -9000..9000i64,
        ], prop::bool::weighted(0.1)), 300),
        in_turn in prop_oneof![0u64..130, 4000u64..4300],
    ) {
        let (mut window, mut seen, mut acknowledged) =
            (ReplayWindow::default(), BTreeSet::new(), BTreeSet::new());
        for counter in 0..in_turn {
            window.commit(counter);
            seen.insert(counter);
            acknowledged.insert(counter);
        }
        for (step, is_withheld) in steps {
            let end = seen.last().map_or(0, |newest| newest + 1u64);
            let counter = end.saturating_add_signed(step);
            let is_fresh = counter + WIDTH >= end && !seen.contains(&counter);
            prop_assert_eq!(window.is_fresh(counter), is_fresh);
            if !is_fresh {
                continue;
            }
            window.commit(counter);
            seen.insert(counter);
            if is_withheld {
                window.withhold_ack(counter)
            } else {
                _ = acknowledged.insert(counter)
            }

            let ack = Ack {
                newest: (window.end() - 1).into(),
                asked_by: 0.into(),
                delay_micros: 0.into(),
            };
            let runs: Vec<_> = window.ack_runs().collect();
            let body = [ack.as_bytes(), runs.as_bytes()].concat();
            let told: Vec<u64> = Ack::parse(&body).unwrap().1.flat_map(Iterator::rev).collect();
            let due = acknowledged.range(window.end().saturating_sub(WIDTH)..).rev().copied();
            let limit = if runs.len() == MAX_ACK_RUNS { told.len() } else { usize::MAX };
            prop_assert_eq!(due.take(limit).collect::<Vec<_>>(), told);
        }
    }

    #[test]
    fn the_rate_window_agrees_with_a_list_of_times(
        (interval_ms, burst) in (select(&[1, 4, 10, 250][..]), 1..8u32),
        pauses_ms in vec(prop_oneof![4 => 0..3i64, 1 => 0..600i64], 200),
    ) {
        let mut window = RateWindow::new(Some(1000.0 / interval_ms as f64), burst);
        let (mut admitted, mut now_ms) = (Vec::new(), -5000);
        for pause_ms in pauses_ms {
            now_ms += pause_ms;
            let mut spans = admitted.iter().rev().zip(2..);
            let fits = spans
                .all(|(start, count)| count <= i64::from(burst) + (now_ms - start) / interval_ms);
            prop_assert_eq!(window.admit(Time::from_micros(now_ms * 1000)), fits);
            admitted.extend(fits.then_some(now_ms));
        }
    }

    #[test]
    fn the_downsampler_never_passes_more_than_its_rate(
        pauses_ms in vec(prop_oneof![9 => 0..40i64, 1 => 0..400i64], 300),
    ) {
        let (mut downsampler, mut admitted, mut now_ms) =
            (Downsampler::new(10.0), Vec::new(), 0);
        for pause_ms in pauses_ms {
            now_ms += pause_ms;
            if downsampler.admit(Time::from_micros(now_ms * 1000)) {
                admitted.push(now_ms);
                prop_assert!(
                    admitted
                        .iter()
                        .rev()
                        .zip(1..)
                        .all(|(start, count)| count <= 3 + (now_ms - start) / 100),
                );
            } else {
                prop_assert!(now_ms - admitted.last().unwrap() < 100);
            }
        }
    }

    #[test]
    fn the_message_queue_agrees_with_a_list(
        steps in vec(
            prop::option::weighted(0.55, prop_oneof![4 => 0..200usize, 1 => 1180..1200usize]),
            300,
        ),
    ) {
        let (mut queue, mut list) = (MessageQueue::default(), VecDeque::new());
        for (label, step) in steps.into_iter().enumerate() {
            if let Some(length) = step {
                queue.push(label, &Payload::Borrowed(&vec![label as u8; length]));
                list.push_back((label, vec![label as u8; length]));
            } else {
                prop_assert_eq!(queue.pop(), list.pop_front().map(|(label, _)| label));
            }
            let middle =
                queue.get(list.len() / 2).map(|(&label, payload)| (label, payload.to_vec()));
            prop_assert_eq!(middle.as_ref(), list.get(list.len() / 2));
            prop_assert_eq!(
                queue.cost(),
                list.iter().map(|(_, bytes)| bytes.len() as u64 + 32).sum::<u64>(),
            );
        }
        let mut rest = VecDeque::new();
        queue.drain(|label, payload| rest.push_back((label, payload.to_vec())));
        prop_assert_eq!(rest, list);
    }

    #[test]
    fn the_hubs_true_time_is_always_within_the_clocks_doubt(
        (offset, drift_ppm) in (-1i64 << 55..1 << 55, -450..450i64),
        exchanges in vec([1..3_000_000u64, 1..3_000_000, 1..60_000_000], 1..30),
    ) {
        let hub_at =
            |local: Time| local.plus_nanos(offset + local.nanos() / 1000 * drift_ppm / 1000);
        let (mut now, mut clock) = (Time::default(), None::<HubClock>);
        for delays in exchanges {
            let [there, back, idle] = delays.map(Duration::from_micros);
            let (hub, received) = (hub_at(now + there), now + there + back);
            let clock = clock.get_or_insert(HubClock::from_exchange(now, hub, received));
            clock.handle_exchange(now, hub, received);
            for moment in [now, received, received + idle] {
                prop_assert!(
                    (clock.earliest_hub(moment)..=clock.latest_hub(moment))
                        .contains(&hub_at(moment)),
                );
            }
            now = received + idle;
        }
    }
}

#[test]
fn a_reliable_publisher_is_policed_by_when_its_calls_can_have_had_their_turns() {
    let is_flooded = |spacing: Duration| {
        let grant = Qos::reliable().max_rate(100.0).burst(1);
        let id = FlowId { channel: ChannelId(1), epoch: 1 };
        let mut flow = Inbound::new(id, ConnectionId(1), Codec::Binary, &grant);
        flow.state = FlowState::Active;
        // They were all called at one moment, and waited.
        let origin = Time::default();
        (1..=2000).any(|sequence| {
            let header = Header::data(id, Codec::Binary, sequence.into(), origin, 0);
            let mut intake = Intake {
                now: origin + spacing * sequence,
                connected: true,
                is_newest: true,
                most_messages: u64::MAX,
                last_loss: Time::LONG_AGO,
                most_last_lost: 0,
                ledger: &mut Ledger::default(),
                memory: Memory { share: &mut Share::default(), budget: &mut Budget::new(0, 0, 0) },
            };
            let (frame, clocks) =
                (Frame { header: &header, body: &[] }, Clocks { now: origin, hub_now: origin });
            flow.handle(&mut frame.into(), clocks, &mut intake);
            flow.take_fault().is_some()
        })
    };
    assert!(!is_flooded(Duration::from_millis(10)));
    assert!(is_flooded(Duration::from_millis(1)));
}
