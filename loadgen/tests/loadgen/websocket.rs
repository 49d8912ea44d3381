//! A load by WebSocket.

use flowhub::Role;
use flowhub::registry::StateDir;
use flowhub::server::{Config, Hub};
use serde_json::Value;

use super::{PATIENT, Sandbox, number};

#[track_caller]
fn assert_whole(run: &Value, route: &str) {
    let sent = number(run, "/sent");
    assert_eq!([number(run, "/delivered"), number(run, "/lost")], [2.0 * sent, 0.0]);
    assert!(sent > 0.0 && run.to_string().contains(route), "{run}");
}

#[test]
fn a_running_hub_takes_the_load_at_its_websocket_address() {
    let sandbox = Sandbox::with(PATIENT);
    let state = StateDir::open(sandbox.path().join("hub")).unwrap();
    let mut config = Config::new(([127, 0, 0, 1], 0).into());
    config.websocket.listen = Some(config.listen);
    let hub = Hub::start(&state, &config).unwrap();
    let url = format!("ws://{}", hub.websocket_address().unwrap());
    let file = sandbox.path().join("load.toml");
    state.enroll_to_file("load-*", Role::Operator, vec![url.clone()], &file).unwrap();

    let json = sandbox.json(&format!("run s.toml --credential load.toml --hub {url}"));
    assert_whole(&json, "by WebSocket");
    let stats = flowhub::engine::thread::wait_for(hub.observer().stats());
    assert_eq!(stats.sockets.datagrams_received, 0);
    sandbox.fails(&format!("run s.toml --websocket --hub {url}"), 1, "the generator's own hub");
}

#[test]
#[ignore = "needs openssl"]
fn the_generators_own_hub_takes_the_load_with_tls() {
    let sandbox = Sandbox::with(PATIENT);
    let line = "PATH=/usr/local/bin:/usr/bin exec \"$0\" run s.toml --websocket --json";
    let output = sandbox.shell(line).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_whole(&serde_json::from_slice(&output.stdout).unwrap(), "by WebSocket with TLS");
}
