//! What the load generator reads, and the hub's HTTP checks. The first byte chooses the parser.

use std::collections::HashSet;
use std::io::Cursor;
use std::net::IpAddr;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use flowhub::admin::{Access, Listen, Settings};
use flowhub::flow::name::Pattern;
use flowhub::registry::StateDir;
use flowhub_loadgen::floor::format as floor;
use flowhub_loadgen::load::stamp::{STAMP_BYTES, Stamp};
use flowhub_loadgen::plan::Plan;
use flowhub_loadgen::scenario::values::{Count, Percent, Rate, Size, Span};
use flowhub_loadgen::scenario::{self, PROFILES, Scenario};
use flowhub_loadgen::target::peer::{Frame, Mqtt, Nats, Protocol, Redis};
use tempfile::NamedTempFile;

use crate::input::with_extremes;

const PARSERS: [fn(&[u8]); 8] =
    [scenario_file, values, nats, mqtt, datagram, http, recording, redis];

/// A plan at its limits takes seconds, so fleets are cut to this before they expand.
const MOST_ROBOTS: usize = 5;
const MOST_CONSOLES: usize = 2;

const TOKEN: &str = "0123456789abcdef";
const OWN_HOST: &str = "hub.example";

pub fn run(input: &[u8]) {
    if let Some((&choice, bytes)) = input.split_first() {
        PARSERS[usize::from(choice) % PARSERS.len()](bytes);
    }
}

fn scenario_file(bytes: &[u8]) {
    scenario::load(saved(bytes).path().to_str().unwrap()).into_iter().for_each(expand);
}

fn recording(bytes: &[u8]) {
    scenario::recording::load(&[saved(bytes).path().into()]).into_iter().for_each(expand);
}

fn saved(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn expand(mut scenario: Scenario) {
    scenario.set_robot_count(scenario.robot_count().min(MOST_ROBOTS));
    for console in &mut scenario.consoles {
        console.count.0 = console.count.0.min(MOST_CONSOLES);
    }
    if !scenario.r2r.is_empty() {
        _ = scenario.r2r_plan(1);
    } else if let Ok(plan) = scenario.plan("load-", 1) {
        audit(&plan);
    }
}

/// Counts again, by matching every pattern against every name.
fn audit(plan: &Plan) {
    assert!(plan.planned_rate().is_finite() && plan.seconds() > 0.0);
    let subscriptions = plan.clients.iter().flat_map(|client| &client.subscriptions);
    let patterns =
        Vec::from_iter(subscriptions.map(|it| (Pattern::parse(&it.pattern).unwrap(), it)));
    let mut names = HashSet::new();
    for flow in plan.publications() {
        assert!(Pattern::parse(&flow.name).unwrap().is_name() && names.insert(&flow.name));
        assert!(usize::from(flow.kind) < plan.kinds.len());
        assert!(flow.timing.largest_bytes() >= STAMP_BYTES);
        let whole = patterns.iter().filter(|(_, it)| it.max_rate_hz.is_none());
        let audience = whole.filter(|(pattern, _)| pattern.covers(&flow.name)).count();
        assert_eq!(flow.audience as usize, audience, "{}", flow.name);
    }
    let early = plan.clients.iter().filter(|client| !client.joins_late());
    let early = Vec::from_iter(early.flat_map(|client| &client.publications));
    for (pattern, subscription) in &patterns {
        let flows = early.iter().filter(|flow| pattern.covers(&flow.name)).count();
        assert_eq!(subscription.flows, flows, "{pattern}");
    }
    for client in &plan.clients {
        assert!(flowhub::identity::check_name(&client.name).is_ok() && names.insert(&client.name));
        assert!(client.absences.is_sorted_by(|first, next| first.end < next.start));
    }
}

fn values(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(span) = text.parse::<Span>() {
        assert_eq!(span.to_string().parse(), Ok(span));
    }
    if let Ok(Rate::Hertz(hertz)) = text.parse() {
        assert!(hertz.is_normal() && hertz > 0.0);
    }
    assert!(text.parse().ok().is_none_or(|Size(bytes)| bytes as usize >= STAMP_BYTES));
    assert!(text.parse().ok().is_none_or(|Count(count)| count > 0));
    assert!(text.parse().ok().is_none_or(|Percent(percent)| percent.is_finite()));
    _ = text.parse::<Listen>();
}

fn nats(bytes: &[u8]) {
    replies(&Nats, bytes);
}

fn mqtt(bytes: &[u8]) {
    replies(&Mqtt, bytes);
}

fn redis(bytes: &[u8]) {
    replies(&Redis, bytes);
}

/// However TCP cuts the stream, a frame is the same, and none comes before its last byte.
fn replies(protocol: &impl Protocol, mut input: &[u8]) {
    while let Ok(Some((frame, length))) = protocol.parse(input) {
        for cut in [length / 2, length - 1] {
            assert_eq!(protocol.parse(&input[..cut]).unwrap(), None);
        }
        if let Frame::Message(payload) = frame {
            stamped(payload);
        }
        assert_eq!(protocol.parse(&input[..length]).unwrap(), Some((frame, length)));
        input = &input[length..];
    }
}

fn datagram(bytes: &[u8]) {
    let mut again = Vec::new();
    for frame in floor::frames(bytes) {
        stamped(frame.payload);
        frame.write(&mut again);
    }
    assert!(bytes.starts_with(&again));
}

fn stamped(payload: &[u8]) {
    let again = Stamp::read(payload).map(|stamp| {
        let mut bytes = [0; STAMP_BYTES];
        stamp.write(&mut bytes);
        bytes
    });
    assert_eq!(again.as_ref(), payload.first_chunk());
}

/// The text is tried as a Host header and as an Authorization header.
fn http(bytes: &[u8]) {
    static ACCESS: LazyLock<Access> = LazyLock::new(|| {
        let (directory, token) = (tempfile::tempdir().unwrap(), saved(TOKEN.as_bytes()));
        let (hosts, token_file) = (vec![OWN_HOST.into()], Some(token.path().into()));
        let settings = Settings { hosts, token_file, ..Settings::default() };
        let state = StateDir::open(directory.path().join("state")).unwrap();
        Access::new(&settings, [127, 0, 0, 1].into(), &state).unwrap()
    });
    let text = String::from_utf8_lossy(bytes);
    if ACCESS.is_own_host(&text) {
        let name = match text.strip_prefix('[') {
            Some(rest) => rest.split(']').next(),
            None => text.split(':').next(),
        };
        let name = name.unwrap().to_lowercase();
        let is_loopback = name.parse().is_ok_and(|it: IpAddr| it.to_canonical().is_loopback());
        assert!(is_loopback || [OWN_HOST, "localhost"].contains(&&*name), "{text:?}");
    }
    if ACCESS.is_authorized(Some(&text)) {
        let word = text.split_whitespace().last().unwrap();
        let pair = BASE64_STANDARD.decode(word).unwrap_or_default();
        assert!(word == TOKEN || pair.ends_with(format!(":{TOKEN}").as_bytes()), "{text:?}");
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut texts = Vec::from_iter(PROFILES.map(|(_, text)| format!("\0{text}")));
    let values = ["1h 30min", "1s 1000ms", "2.5 Hz", "max", "1.5 KiB", "0.5%", "[::1]:80"];
    texts.extend(values.map(|value| format!("\x01 {value}")));
    texts.extend(values.map(|value| format!("\x01{value}")));
    texts.push(
        "\x02INFO {}\r\nPING\r\nMSG a.b 1 16\r\n0123456789abcdef\r\nPONG\r\n-ERR 'x'\r\n".into(),
    );
    texts.push("\x07%1\r\n$1\r\na\r\n+PONG\r\n>2\r\n$7\r\nmessage\r\n$2\r\nhi\r\n-ERR\r\n".into());
    let hosts = ["localhost:6472", "127.0.0.1", "[::1]:80", "[::ffff:127.0.0.1]", OWN_HOST];
    texts.extend(hosts.map(|host| format!("\x05{host}")));
    texts.push(format!("\x05Bearer {TOKEN}"));
    texts.push(format!("\x05Basic {}", BASE64_STANDARD.encode(format!("any:{TOKEN}"))));
    let mut seeds = with_extremes(texts.into_iter().map(String::into_bytes).collect());

    let greeting = b"\x03\x20\x03\0\0\0\x90\x04\0\x01\0\0\xd0\0";
    let mut frames = vec![4];
    for payload in [&[7; STAMP_BYTES][..], &[0xff; 200], &[]] {
        seeds.push([greeting, &Mqtt.header("/a/b", payload.len())[..], payload].concat());
        floor::Frame { parts: 0, audience: 0, payload }.write(&mut frames);
    }
    seeds.push(frames);
    for topics in [["/amr/pose", "/amr/cmd_vel"], ["/a b/é", "/a b/*"], ["scan", "/scan"]] {
        seeds.push([&[6][..], &mcap_file(topics)].concat());
    }
    seeds
}

/// Without chunks or a summary, so that no checksum or second copy hides a change.
fn mcap_file(topics: [&str; 2]) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    let options = mcap::WriteOptions::new().use_chunks(false).emit_summary_records(false);
    let mut writer = options.create(&mut bytes).unwrap();
    let ros = "- reliability: 2\n  durability: transient_local";
    let metadata = [("offered_qos_profiles".into(), ros.into())].into();
    for topic in topics {
        let channel_id = writer.add_channel(0, topic, "cdr", &metadata).unwrap();
        for (sequence, log_time) in (1..).zip([0, 200_000_000]) {
            let header =
                mcap::records::MessageHeader { channel_id, sequence, log_time, publish_time: 0 };
            writer.write_to_known_channel(&header, b"x").unwrap();
        }
    }
    writer.finish().unwrap();
    drop(writer);
    bytes.into_inner()
}
