//! Listings show a caller only what the access rules let it read.

use flowhub::{Client, Qos, Role};
use flowhub_test_support::process::{PATIENCE, connect};
use serde_json::{Value, json};

use crate::Site;

const RULES: &str = "[[access]]\nwho = ['wall', 'desk']\n\
                     names = ['/secret/**', '/*/camera/**']\ndeny = 'subscribe'\n";

fn ask(client: &Client, operation: &str, params: Value) -> Value {
    client.call(operation, params, PATIENCE).unwrap()
}

fn names(page: &Value) -> Vec<&str> {
    let rows = page["rows"].as_array().unwrap();
    assert_eq!(page["total"], rows.len());
    rows.iter().map(|row| row["name"].as_str().unwrap()).collect()
}

#[test]
fn no_listing_has_a_name_that_a_rule_hides() {
    let hub = Site::new().hub(RULES);
    let (robot, secret) = (hub.client("amr-7", Role::Robot), hub.client("secret", Role::Robot));
    let _flows = [(&robot, "shared/pose"), (&robot, "camera/front"), (&secret, "pose")]
        .map(|(client, name)| client.publisher(name, Qos::telemetry()).unwrap());
    let _subscriber = secret.subscribe("/amr-7/shared/pose").unwrap();
    let (wall, operator) = (hub.client("wall", Role::Observer), connect(&hub.operator()));
    ask(&operator, "/hub/hold", json!({ "patterns": ["secret", "amr-*"] }));

    let flows = ask(&wall, "/hub/flows", json!({ "window_ms": 0 }));
    assert_eq!(names(&flows), ["/amr-7/shared/pose", "/presence/amr-7"]);
    assert_eq!(flows["rows"][0]["subscriber_count"], 0);
    let clients = ask(&wall, "/hub/clients", json!({ "all": true }));
    assert_eq!(names(&clients), ["amr-7", "operator", "wall"]);
    let holds = ask(&wall, "/hub/holds", json!({}));
    assert_eq!(holds["holds"][0]["pattern"], "amr-*");
    let by_client = ask(&wall, "/hub/flows", json!({ "window_ms": 0, "client": "secret" }));
    assert_eq!(by_client["total"], 0);
    for answer in [flows, clients, holds, ask(&wall, "/hub/stats", Value::Null)] {
        assert!(!answer.to_string().contains("secret"), "{answer}");
    }
    assert_eq!(names(&ask(&operator, "/hub/flows", json!({ "window_ms": 0 }))).len(), 5);
}

#[test]
fn a_hold_still_tells_of_a_hidden_robot_that_has_not_confirmed() {
    let hub = Site::new().hub(RULES);
    hub.state().enroll("secret", Role::Robot).unwrap();
    let desk = hub.client("desk", Role::Operator);
    let report = ask(&desk, "/hub/hold", json!({ "patterns": ["*"] }));
    assert_eq!(report["robots"], json!({ "(hidden)": "offline" }));
}

#[test]
fn pages_count_only_what_is_seen_and_serve_only_their_caller() {
    let hub = Site::new().hub(RULES);
    let robot = hub.client("amr-7", Role::Robot);
    let open = |number| robot.publisher(&format!("camera/{number}"), Qos::telemetry()).unwrap();
    let _flows: Vec<_> = (0..1001).map(open).collect();
    let (wall, operator) = (hub.client("wall", Role::Observer), connect(&hub.operator()));
    let cut = ask(&wall, "/hub/flows", json!({ "window_ms": 0 }));
    assert_eq!((names(&cut), &cut["next"]), (vec!["/presence/amr-7"], &Value::Null));

    let next = json!({ "next": ask(&operator, "/hub/flows", json!({ "window_ms": 0 }))["next"] });
    assert!(wall.call("/hub/flows", next.clone(), PATIENCE).is_err());
    assert_eq!(ask(&operator, "/hub/flows", next)["total"], 1002);
}
