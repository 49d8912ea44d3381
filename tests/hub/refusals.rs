//! Who is turned away, and what they are told.

use std::time::{Duration, Instant};

use flowhub::identity::SecretKey;
use flowhub::{Client, Credential, DropReason, Error, Qos, RefusalCode, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, connect, eventually};
use serde_json::Value;

use crate::{next_text, on_each_hub, read_stats};

fn refusal_of(credential: &Credential) -> Error {
    Client::start(credential).unwrap().wait_connected(PATIENCE).unwrap_err()
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, code: RefusalCode, reason: &str) {
    let error = result.err().expect("it was allowed");
    assert_eq!(error.code(), Some(code), "{error}");
    assert!(error.to_string().contains(reason), "{error}");
}

#[test]
fn only_an_enrolled_key_gets_in_and_only_under_its_name() {
    on_each_hub(|hub| {
        let robot = hub.state().enroll("amr-7", Role::Robot).unwrap();
        let refused = |credential: &Credential| Err::<(), _>(refusal_of(credential));
        let stranger = Credential { secret: SecretKey::generate(), ..robot.clone() };
        assert_refused(refused(&stranger), RefusalCode::UnknownIdentity, "flowhub enroll");
        let renamed = Credential { name: "amr-8".into(), ..robot.clone() };
        assert_refused(refused(&renamed), RefusalCode::Forbidden, "for the name amr-7");
        let foreign = Credential { hub_key: SecretKey::generate().public(), ..robot.clone() };
        assert!(matches!(refusal_of(&foreign), Error::WrongHub { .. }));
        hub.state().revoke("amr-7").unwrap();
        assert_refused(refused(&robot), RefusalCode::Revoked, "revoked");

        let stats = read_stats(&connect(&hub.operator()));
        assert!(stats.ledger.drops.get(DropReason::HandshakeRefused) >= 3);
        assert!(stats.ledger.drops.get(DropReason::Unauthentic) >= 1);
        assert_eq!(stats.sizes.connections, 1);
    });
}

#[test]
fn a_patterns_credential_loses_a_name_once_that_is_enrolled_alone() {
    let hub = HubProcess::start(&[]);
    let pattern = hub.state().enroll("amr-*", Role::Robot).unwrap();
    let borrowed = Credential { name: "amr-7".into(), ..pattern };
    let intruder = connect(&borrowed);
    let own = hub.state().enroll("amr-7", Role::Robot).unwrap();
    eventually("the cut", || intruder.link().is_none().then_some(()));
    let refusal = Err::<(), _>(refusal_of(&borrowed));
    assert_refused(refusal, RefusalCode::Forbidden, "a credential of its own");
    connect(&own);
}

#[test]
fn another_hubs_credential_is_named_as_such() {
    let (hub, other) = (HubProcess::start(&[]), HubProcess::start(&[]));
    let outcome = other.run(&["ping", "--hub", &hub.address.to_string()]);
    outcome.fails_with(&["made for another hub", "flowhub enroll"]);
}

#[test]
fn a_robot_keeps_to_its_own_names_whatever_its_credential_claims() {
    let hub = HubProcess::start(&[]);
    let credential = hub.state().enroll("amr-7", Role::Robot).unwrap();
    let robot = connect(&Credential { role: Role::Operator, ..credential });
    let forbidden = RefusalCode::Forbidden;
    for name in ["/amr-8/pose", "/amr-70/pose", "/fleet/map"] {
        assert_refused(robot.publisher(name, Qos::telemetry()), forbidden, "under /amr-7/");
    }
    assert_refused(robot.publisher("/presence/amr-7", Qos::reliable()), forbidden, "the hub");
    assert_refused(robot.publisher("cmd_vel", Qos::telemetry()), forbidden, "only an operator");
    for pattern in ["/amr-8/pose", "/*/pose", "/**", "/**/shared/x"] {
        assert_refused(robot.subscribe(pattern), forbidden, "a robot reads only");
    }
    assert_refused(robot.serve("/amr-8/stop"), forbidden, "may not serve");
    assert_refused(robot.call("/amr-8/stop", Value::Null, PATIENCE), forbidden, "may not call");
    for pattern in ["**", "/fleet/map", "/*/shared/**", "/amr-8/shared/pose"] {
        robot.subscribe(pattern).unwrap();
    }
}

#[test]
fn an_observer_reads_everything_and_changes_nothing() {
    let hub = HubProcess::start(&[]);
    let observer = hub.client("wall", Role::Observer);
    let (forbidden, reason) = (RefusalCode::Forbidden, "an observer only reads");
    assert_refused(observer.publisher("own", Qos::telemetry()), forbidden, reason);
    assert_refused(observer.serve("own"), forbidden, reason);
    assert_refused(observer.call("/amr-7/stop", Value::Null, PATIENCE), forbidden, reason);
    let subscriber = observer.subscribe("/*/at/**").unwrap();
    hub.run(&["pub", "/anything/at/all", "seen"]).success();
    assert_eq!(next_text(&subscriber), "seen");
}

#[test]
fn revoking_cuts_a_live_connection_within_two_seconds() {
    on_each_hub(|hub| {
        let presence = connect(&hub.operator()).subscribe("/presence/amr-7").unwrap();
        let robot = hub.client("amr-7", Role::Robot);
        let publisher = robot.publisher("pose", Qos::telemetry()).unwrap();
        let subscriber = robot.subscribe("/fleet/**").unwrap();
        assert!(next_text(&presence).contains(r#""online":true"#));

        hub.run(&["revoke", "amr-7"]).success();
        let revoked = Instant::now();
        assert_refused(subscriber.recv_timeout(PATIENCE), RefusalCode::Revoked, "revoked");
        assert!(revoked.elapsed() < Duration::from_secs(2), "{:?}", revoked.elapsed());
        assert_refused(publisher.publish("late"), RefusalCode::Revoked, "revoked");
        assert!(next_text(&presence).contains(r#""reason":"revoked""#));
    });
}
