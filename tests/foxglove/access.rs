//! Who may connect, and what they see.

use flowhub::{Qos, Role};
use flowhub_test_support::process::HubProcess;
use serde_json::json;
use tungstenite::{ClientRequestBuilder, Message};

use crate::Server;

#[test]
fn a_strange_page_a_wrong_token_and_another_protocol_are_refused() {
    let hub = HubProcess::start(&[]);
    let file = hub.directory.path().join("viewers.token");
    let flags = ["--token-file", file.to_str().unwrap(), "--allow-origin", "https://own.example/"];
    let server = Server::start(&hub, &flags);
    let token = std::fs::read_to_string(&file).unwrap().trim().to_owned();
    let with_token = || server.request(&format!("/?token={token}"));
    let refusal = |request| server.open(request).err();

    for origin in ["https://app.foxglove.dev", "http://localhost:8080", "https://own.example"] {
        assert_eq!(refusal(with_token().with_header("Origin", origin)), None, "{origin}");
    }
    assert_eq!(refusal(with_token().with_header("Origin", "https://other.example")), Some(403));
    server.process.wait_for_stderr("https://other.example is no known viewer");
    assert_eq!(refusal(server.request("/")), Some(401));
    assert_eq!(refusal(server.request(&format!("/?token={}", &token[1..]))), Some(401));
    let bearer = format!("Bearer {token}");
    assert_eq!(refusal(server.request("/").with_header("Authorization", bearer)), None);
    let bare =
        || ClientRequestBuilder::new(format!("{}/?token={token}", server.url).parse().unwrap());
    assert_eq!(refusal(bare()), Some(400));
    assert_eq!(
        refusal(bare().with_sub_protocol("other").with_sub_protocol("foxglove.sdk.v1")),
        None
    );
    assert!(!server.process.stderr().contains(&token));
}

#[test]
fn off_loopback_it_does_not_start_without_a_token_and_tls() {
    let hub = HubProcess::start(&[]);
    let token = hub.directory.path().join("token").display().to_string();
    let tls = ["--tls-certificate", "a.pem", "--tls-key", "b.pem"];
    for flags in [&[][..], &["--token-file", &token], &tls] {
        let outcome = hub.run(&[&["foxglove", "--listen", "0.0.0.0:0"], flags].concat());
        outcome.fails_with(&["--token-file", "--tls-certificate"]);
    }
}

#[test]
fn it_lists_only_what_its_credential_may_read_and_ends_when_that_is_revoked() {
    let hub = HubProcess::start(&[]);
    let credential = hub.directory.path().join("amr-1.toml").display().to_string();
    hub.run(&["enroll", "amr-1", "--role", "robot", "--out", &credential]).success();
    let other = hub.client("amr-2", Role::Robot);
    let _secret = other.publisher("secret", Qos::reliable()).unwrap();
    hub.run(&["pub", "/amr-1/mode", "walk", "--latched"]).success();
    let mut server = Server::start(&hub, &["--credential", &credential]);
    let channels = server.viewer().advertised();
    let topics = Vec::from_iter(channels.iter().map(|channel| channel["topic"].as_str().unwrap()));
    assert!(topics.contains(&"/amr-1/mode") && !topics.contains(&"/amr-2/secret"), "{topics:?}");
    assert!(!hub.run(&["events"]).success().contains("catalog"));

    hub.run(&["revoke", "amr-1"]).success();
    assert!(server.process.finish().stderr.lines().last().unwrap().starts_with("error: "));
}

#[test]
fn a_viewer_can_publish_nothing_and_its_mistakes_cost_it_only_a_warning() {
    let hub = HubProcess::start(&[]);
    hub.run(&["pub", "/amr-1/mode", "{}", "--latched"]).success();
    let server = Server::start(&hub, &["/amr-1/**"]);
    let mut viewer = server.viewer();
    let channel = viewer.channel("/amr-1/mode");
    let command =
        json!({ "id": 1, "topic": "/amr-1/cmd_vel", "encoding": "json", "schemaName": "" });
    let advertise = json!({ "op": "advertise", "channels": [command] }).to_string();
    let unknown = r#"{"op":"subscribe","subscriptions":[{"id":1,"channelId":99}]}"#;
    for (request, expected) in [
        (Message::text(advertise), "read-only"),
        (Message::binary(&b"\x01\x01\0\0\0{}"[..]), "read-only"),
        (Message::text("{"), "not valid"),
        (Message::text(unknown), "no channel 99"),
    ] {
        viewer.0.send(request).unwrap();
        assert!(viewer.next("status")["message"].as_str().unwrap().contains(expected));
    }
    viewer.subscribe(1, &channel);
    assert_eq!(viewer.data(), (1, b"{}".to_vec()));
    assert!(!hub.run(&["flows"]).success().contains("cmd_vel"));
}
