//! Sets up a hub with a big, busy and ill-mannered fleet, for `browser/page.js` to look at.

use std::path::Path;
use std::process::Command;

use flowhub::r2r::SecretFile;
use flowhub::r2r::client::{Client as Unit, Options};
use flowhub::r2r::login::Description;
use flowhub::registry::UnitEnrollment;
use flowhub::{Credential, Qos, Role};
use flowhub_test_support::process::{PATIENCE, Signal, connect};
use serde_json::json;

use crate::{Watched, many_flows};

const HOSTILE_FLOWS: [&str; 5] = [
    "/amr-1/evil/<img/src=x/onerror=window.pwned=1>",
    "/amr-1/evil/\"><script>window.pwned=1</script>",
    "/amr-1/evil/${window.pwned=1}&amp;{{7+7}}%00",
    "/amr-1/evil/\u{202e}gnp.exe",
    "/amr-1/evil/温度計🤖",
];
const HOSTILE_TEXT: &str = "</td><svg onload=\"window.pwned=1\"> \u{202e}'&lt;";

#[test]
#[ignore = "needs node, chromium, and `npm ci` in tests/admin/browser"]
fn chromium_shows_each_state_and_keeps_hostile_text_as_text() {
    check_page("chromium");
}

#[test]
#[ignore = "needs node, firefox-esr, and `npm ci` in tests/admin/browser"]
fn firefox_shows_each_state_and_keeps_hostile_text_as_text() {
    check_page("firefox-esr");
}

fn check_page(program: &str) {
    let browser = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/admin/browser");
    assert!(browser.join("node_modules").exists(), "run `npm ci` in {browser:?}");
    let mut watched = Watched::start(&["--r2r", "127.0.0.1:0"]);
    enroll_absent_robots(&watched, 10_000);
    let robot = watched.hub.client("amr-1", Role::Robot);
    let long = format!("/amr-1/evil/{}", "W".repeat(240));
    let names = HOSTILE_FLOWS.iter().copied().chain([long.as_str()]);
    let _hostile: Vec<_> =
        names.map(|name| robot.publisher(name, Qos::telemetry()).unwrap()).collect();
    let _bulk = many_flows(&robot, 2000);
    let _unit = hostile_unit(&watched);
    let _orders = robot.subscribe("/fleet/site/orders").unwrap();
    watched.hub.run(&["hold", "amr-1", "--timeout", "20s"]).success();
    let mut misspelt = watched.hub.spawn(&["pub", "/dock/stauts"]);
    misspelt.write("1\n2\n3\n");
    misspelt.finish().success();
    let tugs = watched.hub.state().enroll("tug-*", Role::Robot).unwrap();
    connect(&Credential { name: "tug-3".into(), ..tugs }).close().unwrap();
    let _load = [
        watched.hub.spawn(&["pub", "/site/unread", "x", "--repeat", "--rate", "50"]),
        watched.hub.spawn(&["pub", "/fleet/site/orders", "x", "--repeat", "--rate", "1"]),
        watched.hub.subscribe(&["/site/load", "--stats"]),
        watched.hub.spawn(&[
            "pub",
            "/site/load",
            "x",
            "--repeat",
            "--rate",
            "2000",
            "--best-effort",
        ]),
    ];

    let mut node = Command::new("node");
    node.arg(browser.join("page.js")).arg(program).arg(format!("http://{}/", watched.http));
    node.arg(json!({ "flows": HOSTILE_FLOWS, "text": HOSTILE_TEXT }).to_string());
    node.stdout(std::process::Stdio::piped());
    let mut node = node.spawn().unwrap();
    for line in std::io::BufRead::lines(std::io::BufReader::new(node.stdout.take().unwrap())) {
        match &*line.unwrap() {
            "pause the hub" => watched.hub.process.signal(Signal::STOP),
            "resume the hub" => watched.hub.process.signal(Signal::CONT),
            "stop the hub" => watched.hub.process.signal(Signal::KILL),
            _ => {}
        }
    }
    assert!(node.wait().unwrap().success());
}

/// In one transaction, since a write to disk for each would take minutes.
fn enroll_absent_robots(watched: &Watched, count: u32) {
    let registry = rusqlite::Connection::open(watched.hub.directory.path().join("registry.db"));
    let insert =
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)
                  INSERT INTO identities (public_key, name, role)
                  SELECT randomblob(32), printf('cart-%d', n), 'robot' FROM numbers";
    registry.unwrap().execute(insert, [count]).unwrap();
}

fn hostile_unit(watched: &Watched) -> Unit {
    let enrollment = UnitEnrollment::new("ACME000000000000000001".parse().unwrap());
    let registry = watched.hub.state().registry().unwrap();
    let (serial, secret) = (enrollment.serial, enrollment.secret.clone());
    let secret = SecretFile { serial, node: registry.units().node().unwrap(), secret };
    registry
        .units()
        .enroll(&[enrollment, UnitEnrollment::new("ACME000000000000000002".parse().unwrap())])
        .unwrap();
    let log = watched.hub.process.stderr();
    let node = log.split_once(" is at ").unwrap().1.split_once(',').unwrap().0.parse().unwrap();
    let description = Description { name: "<b>lift</b>".into(), ..Description::default() };
    let options = Options { description, connect_timeout: PATIENCE, ..Options::new(secret, node) };
    let unit = Unit::connect(options).unwrap();
    for text in [
        "Überhitzung".into(),
        "x".repeat(400),
        format!("Z{}", "\u{30d}".repeat(150)),
        HOSTILE_TEXT.into(),
    ] {
        unit.alarm("0x1001".parse().unwrap(), &text).unwrap();
    }
    unit
}
