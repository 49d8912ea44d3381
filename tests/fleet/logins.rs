//! Logging in to NATS with a token, and with a `.creds` file.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use flowhub::Role;
use flowhub_test_support::process::eventually;
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::converging::await_problem;
use crate::joining::assert_refused;
use crate::nats::Nats;
use crate::sharing::Visitor;
use crate::{Fleet, await_status, restored, serve};

/// Starts a hub with each set of flags, and uses both their link and their bucket.
fn assert_joins(nats: Nats, [first, second]: [&[&str]; 2]) -> Fleet {
    let first = serve(tempfile::tempdir().unwrap(), first);
    let second = serve(restored(&first), &[second, &["--node-id", "2"]].concat());
    let fleet = Fleet { hubs: vec![first, second], nats };
    fleet.await_links();
    fleet.client(1, "amr", Role::Robot);
    fleet.hubs[0].run(&["pub", "/site/map", "floor 2", "--latched"]).success();
    assert!(fleet.hubs[1].run(&["sub", "/site/*", "--count", "1"]).success().contains("floor 2"));
    fleet
}

#[test]
#[ignore = "needs nats-server"]
fn a_token_logs_a_hub_in_and_is_never_shown() {
    let nats = Nats::start(1, r#"authorization { token: "Open/Sesame" }"#);
    let [right, wrong] =
        ["Open%2FSesame", "guess"].map(|token| format!("nats://{token}@{}", nats.address(0)));
    let state = tempfile::tempdir().unwrap();
    for url in [wrong, nats.url(0)] {
        let log = assert_refused(state.path(), &["--nats", &url], &["refused this hub", "TOKEN@"]);
        assert!(!log.contains("guess"), "{log}");
    }
    for hub in &assert_joins(nats, [&["--nats", &right]; 2]).hubs {
        assert!(!(hub.process.stderr() + &hub.stats().to_string()).contains("Sesame"));
    }
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, mut nats: Value) -> String {
    nats["version"] = 2.into();
    let claims = json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats });
    let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), claims];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

/// The settings of a server in operator mode, where `account` has JetStream.
fn operator_mode(account: &KeyPair) -> String {
    let (operator, system) = (KeyPair::new_operator(), KeyPair::new_account());
    let entry = |account: &KeyPair, limits: &[&str]| {
        let limits = [&["subs", "conn", "data", "payload"], limits].concat();
        let limits = Value::from_iter(limits.into_iter().map(|name| (name, -1)));
        let jwt = jwt(&operator, account, json!({ "type": "account", "limits": limits }));
        format!("{}: {jwt:?}", account.public_key())
    };
    format!(
        "operator: {:?}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {}, {} }}",
        jwt(&operator, &operator, json!({ "type": "operator" })),
        system.public_key(),
        entry(&system, &[]),
        entry(account, &["disk_storage", "streams", "consumer"]),
    )
}

/// The user may use only the subjects that `docs/scaling.md` lists.
fn creds(account: &KeyPair, user: &KeyPair, seed: &KeyPair) -> String {
    let subjects = json!({ "allow": ["flowhub.>", "$KV.flowhub.>", "$JS.>", "_INBOX.>"] });
    let claims = json!({
        "type": "user", "pub": subjects, "sub": subjects, "subs": -1, "data": -1, "payload": -1
    });
    let block = |name, text| format!("-----BEGIN {name}-----\n{text}\n------END {name}------\n\n");
    block("NATS USER JWT", jwt(account, user, claims))
        + &block("USER NKEY SEED", seed.seed().unwrap())
}

#[test]
#[ignore = "needs nats-server"]
fn a_creds_file_logs_a_hub_in_and_a_wrong_one_is_refused() {
    let (account, user) = (KeyPair::new_account(), KeyPair::new_user());
    let nats = Nats::start(1, &operator_mode(&account));
    let (url, files, state) =
        (nats.url(0), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let save = |name: &str, text: String| {
        std::fs::write(files.path().join(name), text).unwrap();
        format!("--nats-credentials={}", files.path().join(name).display())
    };

    assert_refused(state.path(), &["--nats", &url], &["refused this hub", "--nats-credentials"]);
    for (name, text) in [
        ("other-account.creds", creds(&KeyPair::new_account(), &user, &user)),
        ("other-seed.creds", creds(&account, &user, &KeyPair::new_user())),
    ] {
        let args = ["--nats", &url, &save(name, text)];
        let log = assert_refused(state.path(), &args, &["refused this hub", name]);
        assert!(!log.contains(&user.seed().unwrap()));
    }

    let right = creds(&account, &user, &user);
    let windows = save("windows.creds", format!("\u{feff}{}", right.replace('\n', "\r\n")));
    let plain = save("plain.creds", right);
    let fleet = assert_joins(nats, [&["--nats", &url, &plain], &["--nats", &url, &windows]]);
    assert!(!fleet.nats.servers[0].stderr().contains("Violation - "));
}

#[test]
#[ignore = "needs nats-server"]
fn a_renewed_creds_file_is_used_without_a_restart() {
    let (account, user, next) = (KeyPair::new_account(), KeyPair::new_user(), KeyPair::new_user());
    let mut nats = Nats::start(1, &operator_mode(&account));
    let files = tempfile::tempdir().unwrap();
    let path = files.path().join("hub.creds").display().to_string();
    std::fs::write(&path, creds(&account, &user, &user)).unwrap();
    let args = ["--nats", &nats.url(0), "--nats-credentials", &path];
    let hub = serve(tempfile::tempdir().unwrap(), &args);

    std::fs::write(&path, creds(&KeyPair::new_account(), &user, &user)).unwrap();
    nats.kill(0);
    nats.restart(0);
    await_problem(&hub, "authorization violation");
    hub.process.wait_for_stderr("authorization violation");
    std::fs::write(&path, creds(&account, &next, &next)).unwrap();
    await_status(&hub, "the new login", |status| status["problems"] == json!([]));
}

#[test]
#[ignore = "needs nats-server"]
fn a_missing_permission_is_a_problem_and_fails_a_hold_until_it_is_given() {
    let subjects = r#"["flowhub.*", "$KV.flowhub.>", "$JS.>", "_INBOX.>"]"#;
    let permissions = format!("{{ publish: {subjects}, subscribe: {subjects} }}");
    let settings = format!(
        "authorization {{ users: [{{ user: hub, password: word, permissions: {permissions} }}] }}"
    );
    let nats = Nats::start(1, &settings);
    let url = format!("nats://hub:word@{}", nats.address(0));
    let first = serve(tempfile::tempdir().unwrap(), &["--nats", &url]);
    first.state().enroll("amr", Role::Robot).unwrap();
    let second = serve(restored(&first), &["--nats", &url, "--node-id", "2"]);
    let status = await_problem(&first, "Permissions Violation for Subscription");
    assert!(status["nats_errors"].as_u64() > Some(0));
    first.process.wait_for_stderr("Permissions Violation for Publish");
    let hold = first.run(&["hold", "amr"]);
    assert!(!hold.status.success() && hold.stderr.contains("cut off"), "{}", hold.stderr);

    let mut fleet = Fleet { hubs: vec![first, second], nats };
    fleet.nats.reconfigure(0, "flowhub.*", "flowhub.>");
    fleet.await_links();
}

#[test]
#[ignore = "needs nats-server"]
fn the_bucket_gets_the_limit_that_is_set_or_that_its_account_demands() {
    let account = "accounts { a { jetstream { max_bytes_required: true }, users: [{ user: a, \
                   password: a }] } }\nno_auth_user: a";
    for (settings, expected) in [("", 64 << 20), ("max_bytes = '2MiB'", 2 << 20)] {
        let nats = Nats::start(1, account);
        let state = tempfile::tempdir().unwrap();
        let config = state.path().join("hub.toml").display().to_string();
        std::fs::write(&config, format!("[nats]\n{settings}")).unwrap();
        let hub = serve(state, &["--config", &config, "--nats", &nats.url(0)]);
        await_status(&hub, "a bucket", |status| status["bucket_created"].is_string());
        hub.state().enroll("amr", Role::Robot).unwrap();
        let visitor = Visitor::new(&nats);
        eventually("its record", || visitor.keys("enrolled.").pop());
        assert_eq!(visitor.max_bytes(), expected);
    }
}
