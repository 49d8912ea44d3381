//! What `pub` says of its payloads, and what a viewer makes of that.

use std::path::Path;
use std::process::Command;

use flowhub_test_support::certificate::Certificate;
use flowhub_test_support::process::{HubProcess, Process};
use serde_json::{Value, json};

use crate::{Server, write_file};

fn laser_scan_definition() -> String {
    let floats = "angle_min angle_max angle_increment time_increment scan_time range_min range_max";
    let floats = String::from_iter(floats.split(' ').map(|name| format!("float32 {name}\n")));
    let rule = "=".repeat(80);
    format!(
        "std_msgs/Header header\n{floats}float32[] ranges\nfloat32[] intensities\n\
         {rule}\nMSG: std_msgs/Header\nbuiltin_interfaces/Time stamp\nstring frame_id\n\
         {rule}\nMSG: builtin_interfaces/Time\nint32 sec\nuint32 nanosec\n"
    )
}

fn laser_scan() -> Vec<u8> {
    let mut cdr = vec![0, 1, 0, 0];
    cdr.extend([12u32, 34, 6].map(u32::to_le_bytes).concat());
    cdr.extend(b"laser\0\0\0");
    cdr.extend([-1.5f32, 1.5, 1.5, 0.0, 0.125, 0.25, 30.0].map(f32::to_le_bytes).concat());
    cdr.extend(3u32.to_le_bytes());
    cdr.extend([1.0f32, 2.5, 4.0].map(f32::to_le_bytes).concat());
    cdr.extend(0u32.to_le_bytes());
    cdr
}

#[test]
#[ignore = "needs node, and `npm ci` in tests/foxglove/client"]
fn foxgloves_own_client_decodes_a_laser_scan_and_json_over_tls() {
    let hub = HubProcess::start(&[]);
    // As an editor on Windows saves it.
    let definition = format!("\u{feff}{}", laser_scan_definition().replace('\n', "\r\n"));
    let (msg, scan) =
        (write_file(&hub, "LaserScan.msg", definition), write_file(&hub, "scan", laser_scan()));
    let schema = ["--schema", "sensor_msgs/msg/LaserScan", "--schema-file", &msg];
    let _scans =
        hub.spawn(&[&["pub", "/amr/scan", "--file", &scan, "--repeat"][..], &schema].concat());
    let _battery = hub.spawn(&["pub", "/amr/battery", r#"{"volts": 48.5}"#, "--json", "--repeat"]);
    let certificate = Certificate::issue(hub.directory.path(), &["127.0.0.1"]);
    let token = write_file(&hub, "token", "0123456789abcdef\n");
    let server =
        Server::start(&hub, &[&certificate.flags()[..], &["--token-file", &token]].concat());

    let mut node = Command::new("node");
    node.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/foxglove/client/view.js"));
    node.args([&format!("{}/?token=0123456789abcdef", server.url), "/amr/scan", "/amr/battery"]);
    node.env("NODE_EXTRA_CA_CERTS", &certificate.authority);
    let printed = Process::start(node).finish().success();
    let mut lines: Vec<Value> =
        printed.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    lines.sort_by_key(|line| line["topic"].to_string());
    assert_eq!(lines[0]["message"], json!({ "volts": 48.5 }));
    assert_eq!(lines[1]["schema"], "sensor_msgs/msg/LaserScan");
    let scan = &lines[1]["message"];
    assert_eq!(
        (&scan["header"]["frame_id"], &scan["ranges"]),
        (&json!("laser"), &json!([1, 2.5, 4]))
    );
}

#[test]
fn each_way_to_describe_a_flow_gives_a_channel_that_viewers_take() {
    let hub = HubProcess::start(&[]);
    let (schema, set) =
        (write_file(&hub, "s.JSON", "\u{feff}{}"), write_file(&hub, "s.binpb", [0xff, 0]));
    let bytes = write_file(&hub, "bytes", [0, 1, 2]);
    let flows: [(&[&str], [&str; 4], &str); 7] = [
        (&["[1]", "--json"], ["json", "", "jsonschema", ""], "[1]"),
        (
            &["{}", "--schema", "A", "--schema-file", &schema],
            ["json", "A", "jsonschema", "{}"],
            "{}",
        ),
        (
            &["x", "--schema", "B", "--schema-file", &set],
            ["protobuf", "B", "protobuf", "/wA="],
            "x",
        ),
        (&["{}", "--json", "--schema", "C"], ["json", "C", "jsonschema", ""], "{}"),
        (&["walk"], ["json", "", "jsonschema", ""], r#"{"text":"walk"}"#),
        (&[r#"{"a": 1}"#], ["json", "", "jsonschema", ""], r#"{"a": 1}"#),
        (&["--file", &bytes], ["json", "", "jsonschema", ""], r#"{"base64":"AAEC"}"#),
    ];
    for (index, (flags, ..)) in flows.iter().enumerate() {
        hub.run(&[&["pub", &format!("/a/{index}"), "--latched"], *flags].concat()).success();
    }
    let server = Server::start(&hub, &["/a/*"]);
    let mut viewer = server.viewer();
    let channels = viewer.advertised();
    assert_eq!(channels.len(), flows.len());
    for (id, (channel, (flags, description, payload))) in (0..).zip(channels.iter().zip(flows)) {
        let keys = ["encoding", "schemaName", "schemaEncoding", "schema"];
        assert_eq!(keys.map(|key| channel[key].as_str().unwrap()), description, "{flags:?}");
        viewer.subscribe(id, channel);
        assert_eq!(viewer.data(), (id, payload.into()), "{flags:?}");
    }
}

#[test]
fn pub_refuses_what_is_not_as_it_was_described() {
    let hub = HubProcess::start(&[]);
    hub.run(&["pub", "/a/b", "{speed: 1}", "--json"]).fails_with(&["not JSON", "column 2"]);
    let mut lines = hub.spawn(&["pub", "/a/b", "--json", "--keep-last", "9"]);
    lines.write("\u{feff}1\r\n2\n\n3\nfour\n5\n");
    assert!(lines.finish().stderr.contains("at line 5: the message is not JSON"));
    assert_eq!(hub.run(&["sub", "/a/b", "--count", "3"]).success(), "1\n2\n3\n");
    for (name, content, expected) in [
        ("a.proto", "", "protoc"),
        ("a.txt", "", "--schema-encoding"),
        ("a.json", "{", "not valid JSON"),
    ] {
        let file = write_file(&hub, name, content);
        hub.run(&["pub", "/a/b", "x", "--schema", "A", "--schema-file", &file])
            .fails_with(&[expected]);
    }
}
