//! Operators and observers that are confined to some robots.

use std::collections::BTreeSet;
use std::time::Duration;

use flowhub::flow::name::Pattern;
use flowhub::{
    Client, Credential, Original, PublishOptions, Publisher, Qos, Received, RefusalCode, Role,
    Since, SubscribeOptions, Subscriber,
};
use flowhub_test_support::process::{HubProcess, Outcome, PATIENCE, connect, eventually};
use serde_json::{Value, json};

use crate::Site;

/// A hub, and the operator `acme`, whose robots are `a-*` and `f*`.
pub struct Shared {
    pub site: Site,
    pub hub: HubProcess,
    pub acme: Client,
}

impl Shared {
    pub fn start(settings: &str) -> Shared {
        let site = Site::new();
        let hub = site.hub(settings);
        let enroll = "enroll acme --role operator --robots a-*,f* --out acme.toml";
        site.run_on(hub.directory.path(), enroll).success();
        let acme = connect(&Credential::load(site.path("acme.toml")).unwrap());
        Shared { site, hub, acme }
    }

    pub fn run(&self, words: &str) -> Outcome {
        self.site.run_on(self.hub.directory.path(), words)
    }

    pub fn run_as_acme(&self, words: &str) -> Outcome {
        self.run(&format!("{words} --credential acme.toml"))
    }

    /// A robot that has latched a value on each of `LEAVES`, and answers `dock`.
    fn robot(&self, name: &str) -> (Client, Vec<Publisher>) {
        let robot = self.hub.client(name, Role::Robot);
        let service = robot.serve("dock").unwrap();
        std::thread::spawn(move || {
            while let Ok(request) = service.recv() {
                _ = request.reply(json!("docked"));
            }
        });
        let flows = LEAVES.map(|leaf| latch(&robot, leaf, Vec::new())).into();
        (robot, flows)
    }
}

const LEAVES: [&str; 2] = ["odometry", "shared/pose"];

fn latch(client: &Client, name: &str, originals: Vec<Original>) -> Publisher {
    let mut options = PublishOptions::new(Qos::reliable().latched());
    options.originals = originals;
    let publisher = client.publisher(name, options).unwrap();
    publisher.publish("value").unwrap();
    publisher
}

/// Stores a message that is the flow's name.
fn store(client: &Client, name: &str, originals: Vec<Original>) {
    let mut options = PublishOptions::new(Qos::stored());
    options.originals = originals;
    let publisher = client.publisher(name, options).unwrap();
    publisher.publish(name).and_then(|()| publisher.flush(PATIENCE)).unwrap();
}

/// One request about what is stored, and all that its answer tells.
fn probe_stored(acme: &Client, seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
    let who = pick(&["a-1", "b-1", "b-1", "fleet", "*", "**"]);
    let name =
        format!("{}/{who}{}", pick(&["", "", "/replay"]), pick(&["/faults", "/left", "/**"]));
    let call = |operation: &str, params: Value| {
        format!(
            "{operation} {params} {:?}",
            acme.call(operation, params.clone(), PATIENCE).map(steady)
        )
    };
    match pick(&["read", "read", "flows", "subscriptions", "unsubscribe", "unlatch", "delete"]) {
        "read" => {
            let reader = acme.subscribe_with(&name, SubscribeOptions::new().since(Since::Start));
            // What lies outside the scope was stored first, so it would come first.
            let matches = Pattern::parse(&name).unwrap().covers("/a-1/faults");
            let first =
                |it: Subscriber| matches.then(|| it.recv_timeout(PATIENCE).unwrap().payload);
            format!("read {name} {:?}", reader.map(first))
        }
        "flows" => call("/hub/stored/flows", json!({ "pattern": name })),
        "subscriptions" => call("/hub/stored/subscriptions", Value::Null),
        "unsubscribe" => {
            let client = Some(who).filter(|it| !it.starts_with('*'));
            call("/hub/stored/unsubscribe", json!({ "client": client, "name": "log" }))
        }
        "unlatch" => call("/hub/unlatch", json!({ "pattern": name })),
        _ => {
            let answer = call("/hub/stored/delete", json!({ "pattern": name }));
            store(acme, "/a-1/faults", Vec::new());
            answer
        }
    }
}

fn next_opened(subscriber: &Subscriber) -> String {
    eventually("a flow", || match subscriber.try_next().unwrap()? {
        Received::Opened(flow) => Some(flow.name.to_string()),
        _ => None,
    })
}

/// Without what differs from one run to the next.
fn steady(value: Value) -> Value {
    const KEPT: [&str; 21] = [
        "flows",
        "messages",
        "removed",
        "open",
        "rows",
        "total",
        "name",
        "publisher",
        "subscribers",
        "subscriber_count",
        "withheld",
        "holds",
        "pattern",
        "by",
        "robots",
        "unmatched",
        "suggestion",
        "scoped",
        "patterns",
        "releasable",
        "role",
    ];
    match value {
        Value::Array(items) => items.into_iter().map(steady).collect(),
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(key, _)| KEPT.contains(&key.as_str()));
            let each = |(key, value): (String, Value)| match value {
                Value::Object(robots) if key == "robots" => (key, robots.keys().cloned().collect()),
                value => (key, steady(value)),
            };
            Value::Object(kept.map(each).collect())
        }
        other => other,
    }
}

/// One request, chosen by the seed, and all that its answer tells.
fn probe(acme: &Client, seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
    let who = pick(&["a-1", "a-2", "b-1", "b-1", "b-2", "fleet", "hub", "*", "**"]);
    let start = pick(&["", "", "", "/presence", "/replay", "/replay/replay", "/r2r", "/*"]);
    let name = format!("{start}/{who}{}", pick(&["", "/odometry", "/shared/pose", "/dock", "/**"]));
    let robots = pick(&["a-1", "a-*", "a*", "b-1", "b-*", "*", "a-3", "a-b1"]);
    let call = |operation: &str, params: Value| {
        let answer = acme.call(operation, params.clone(), PATIENCE);
        let whole = format!("{answer:?}");
        assert!(
            !whole.contains("b-2") || format!("{operation}{params}").contains("b-2"),
            "{whole}"
        );
        format!("{operation} {params} {:?}", answer.map(steady))
    };
    match pick(&["exists", "exists", "publish", "serve", "call", "flows", "clients", "hold", "hub"])
    {
        "exists" => {
            let found = acme.subscribe_with(&name, SubscribeOptions::new().must_exist());
            format!("exists {name} {:?}", found.map(drop))
        }
        // These leave alone the names that are in use within the scope.
        "publish" | "serve" if who == "a-1" => String::new(),
        "publish" => {
            let name = name.replace("a-2", &format!("a-2/{seed}"));
            let publisher = acme.publisher(&name, PublishOptions::new(Qos::reliable()).take());
            let outcome = format!("publish {name} {:?}", publisher.as_ref().map(drop));
            // Kept open, so that no listing races with its close.
            std::mem::forget(publisher);
            outcome
        }
        "serve" => format!("serve {name} {:?}", acme.serve(&format!("{name}/x{seed}")).map(drop)),
        "call" => call(&name, Value::Null),
        "flows" if who == "a-1" || who.starts_with('*') => {
            let answer = call("/hub/flows", json!({ "pattern": name, "window_ms": 0 }));
            answer.split("Object").filter(|part| part.contains("\"/")).map(names_in).collect()
        }
        "flows" => {
            call("/hub/flows", json!({ "pattern": "/*/shared/*", "client": who, "window_ms": 0 }))
        }
        "clients" => call("/hub/clients", json!({ "name": robots, "all": true })),
        "hold" => call(
            pick(&["/hub/hold", "/hub/release", "/hub/holds"]),
            json!({ "patterns": [robots] }),
        ),
        _ => call(
            pick(&["/hub/stats", "/hub/holds", "/hub/retire", "/hub/holds/share", "/r2r/upload"]),
            Value::Null,
        ),
    }
}

/// The flow names in a piece of text.
fn names_in(text: &str) -> String {
    text.split('"').filter(|part| part.starts_with('/')).collect()
}

/// Two hubs differ only in what lies outside the scope, so every answer must be the same on both.
#[test]
fn what_a_scoped_operator_is_told_does_not_depend_on_other_robots() {
    // A rule that allows everything must not widen the scope.
    let open = "[[access]]\nwho = 'acme'\nnames = '/**'\nallow = ['subscribe', 'publish', 'call']";
    let sites = [(); 2].map(|()| Shared::start(open));
    let _own = sites.each_ref().map(|site| site.robot("a-1"));

    let (busy, desk) = (&sites[1], connect(&sites[1].hub.operator()));
    let (other, _flows) = busy.robot("b-1");
    let _reader = other.subscribe("/*/shared/**").unwrap();
    busy.hub.state().enroll("b-2", Role::Robot).unwrap();
    busy.run("hold b-2 b-*").success();
    let replayed = vec![Original { name: "/b-1/odometry".into(), foreign: false }];
    let _others = [
        latch(&desk, "/fleet/odometry", Vec::new()),
        latch(&desk, "/replay/b-1/odometry", Vec::new()),
        latch(&desk, "/replay/a-1/odometry", replayed.clone()),
    ];
    for name in ["/b-1/faults", "/fleet/faults", "/replay/b-1/faults"] {
        store(&desk, name, Vec::new());
    }
    store(&desk, "/replay/a-1/faults", replayed);
    busy.run("pub /b-1/left value --latched").success();
    let durable = || SubscribeOptions::new().durable("log").since(Since::Now);
    let _named =
        [other.subscribe_with("/b-1/**", durable()), desk.subscribe_with("/a-1/**", durable())]
            .map(Result::unwrap);
    sites.iter().for_each(|site| store(&site.acme, "/a-1/faults", Vec::new()));

    // The flow of events opens with its first message, which must not fall among the probes.
    let _events = sites.each_ref().map(|site| {
        let events = site.acme.subscribe("/hub/**").unwrap();
        assert!(site.acme.subscribe("/fleet/x").is_err());
        next_opened(&events);
        events
    });

    for seed in 0..600 {
        let [quiet, busy] = sites.each_ref().map(|site| probe(&site.acme, seed));
        assert_eq!(quiet, busy, "seed {seed}");
    }

    for seed in 0..120 {
        let [quiet, busy] = sites.each_ref().map(|site| probe_stored(&site.acme, seed));
        assert_eq!(quiet, busy, "seed {seed}");
    }
    let left = busy.run("stored flows").success() + &busy.run("stored subscriptions").success();
    for kept in ["/b-1/faults", "/fleet/faults", "/replay/a-1/faults", "b-1/log", "operator/log"] {
        assert!(left.contains(kept), "{left}");
    }
    assert_eq!(busy.run("sub /b-1/left --count 1").success(), "value\n");

    for robot in [None, Some("a-1"), Some("b-1"), Some("operator")] {
        let [quiet, busy] = sites.each_ref().map(|site| {
            let page = site.acme.call("/hub/events", json!({ "robot": robot }), PATIENCE).unwrap();
            let events = page["events"].as_array().unwrap().iter();
            let whose = |event: &Value| format!("{} {}", event["client"], event["by"]);
            // How many are summed, and so which are named, depends on the timing.
            BTreeSet::from_iter(
                events
                    .filter(|it| {
                        it["kind"] == "connected" || it["by"] != "acme" && it["client"] != "acme"
                    })
                    .map(whose),
            )
        });
        assert_eq!(quiet, busy, "{robot:?}");
    }

    // The hub decides on all these flows at once, and its count of subscribers shows for whom.
    let all = busy.acme.subscribe("/**").unwrap();
    let mut unseen = BTreeSet::from(["/a-1/odometry", "/a-1/shared/pose", "/presence/a-1"]);
    while !unseen.is_empty() {
        unseen.remove(&*next_opened(&all));
    }
    let given = desk.call("/hub/flows", json!({ "client": "acme", "window_ms": 0 }), PATIENCE);
    for row in
        given.unwrap()["rows"].as_array().unwrap().iter().filter(|it| it["publisher"] != "acme")
    {
        let own = ["/a-1/odometry", "/a-1/shared/pose", "/presence/a-1", "/hub/events/acme"];
        assert!(own.iter().any(|name| row["name"] == *name), "{row}");
    }
}

#[test]
fn a_scope_changes_under_a_live_connection_and_outlives_a_new_key() {
    let shared = Shared::start("");
    let _robots = ["a-1", "b-1"].map(|name| shared.robot(name));
    let odometry = shared.acme.subscribe("/*/odometry").unwrap();
    let commander = shared.acme.publisher("/a-1/cmd_vel", Qos::command()).unwrap();
    assert_eq!(next_opened(&odometry), "/a-1/odometry");
    assert_eq!(shared.acme.call("/a-1/dock", Value::Null, PATIENCE).unwrap(), "docked");
    shared.run_as_acme("call /b-1/dock").fails_with(&["outside its scope"]);

    assert!(shared.run("limit acme --robots b-1").success().contains("for the robots b-1"));
    assert_eq!(next_opened(&odometry), "/b-1/odometry");
    let refusal = eventually("the commander's end", || commander.publish("go").err());
    assert_eq!(refusal.code(), Some(RefusalCode::Forbidden));
    let listed = shared.run("flows /a-1/odometry --window 0s").success();
    assert!(listed.contains("acme has subscribed, but its scope keeps the flow"), "{listed}");

    assert!(shared.run("rekey acme --out new.toml").success().contains("for the robots b-1"));
    shared.run("call /a-1/dock --credential new.toml").fails_with(&["outside its scope"]);
    shared.run("limit acme --all-robots").success();
    shared.run("call /a-1/dock --credential new.toml").success();
    shared.run("limit a-1 --robots b-1").fails_with(&["is a robot"]);
    shared.run("enroll x --robots b-1 --out x.toml").fails_with(&["is a robot"]);
    shared.run("enroll x --role observer --robots , --out x.toml").fails_with(&["1 to 1024"]);
}

#[test]
fn a_scoped_operator_lifts_only_its_own_holds() {
    let shared = Shared::start("");
    for name in ["a-1", "fork", "b-1"] {
        shared.hub.state().enroll(name, Role::Robot).unwrap();
    }
    let held = || shared.run("hold").success();
    shared.run_as_acme("hold b-1").fails_with(&["outside the scope"]);
    assert!(shared.run_as_acme("hold *").success().starts_with("a-* is held, by acme"));
    assert!(held().contains("f* is held") && !held().contains("b-1"));

    shared.run("hold a-* b-1").success();
    shared.run_as_acme("release *").success();
    assert!(held().starts_with("a-* is held, by operator") && !held().contains("f*"));
    shared.run_as_acme("release a-*").fails_with(&["lifts only its own"]);
    shared.run_as_acme("release --all").fails_with(&["lifts only its own"]);
    let forced = shared.acme.call("/hub/release", json!({ "patterns": ["a-*"] }), PATIENCE);
    assert_eq!(forced.unwrap_err().code(), Some(RefusalCode::Forbidden));
    assert!(held().starts_with("a-* is held"));
}

#[test]
fn a_wildcard_is_filtered_where_rules_allow_a_part_of_it() {
    let shared = Shared::start(
        "[[access]]\nwho = 'wall'\nnames = '/b-1/**'\nallow = 'subscribe'\n\
         [[access]]\nwho = 'wall'\nnames = '/**'\ndeny = 'subscribe'",
    );
    let _robots = ["a-1", "b-1"].map(|name| shared.robot(name));
    let wall = shared.hub.client("wall", Role::Observer);
    for pattern in ["/*/odometry", "/**/odometry", "/**"] {
        assert_eq!(next_opened(&wall.subscribe(pattern).unwrap()), "/b-1/odometry");
    }
    for pattern in ["/a-1/*", "/a-1/odometry"] {
        assert_eq!(wall.subscribe(pattern).err().unwrap().code(), Some(RefusalCode::Forbidden));
    }
}

#[test]
fn a_rule_makes_an_operation_obey_holds_and_explain_says_so() {
    let shared = Shared::start(
        "[[hold]]\nnames = '/a-2/dock'\ncalls = 'allow'\n[[hold]]\nnames = '/*/dock'\ncalls = 'deny'\n\
         [[access]]\nnames = '/*/camera'\ndeny = 'subscribe'",
    );
    let _robots = ["a-1", "a-2"].map(|name| shared.robot(name));
    shared.run("hold a-* --timeout 20s").success();
    shared.run("call /a-1/dock").fails_with(&["did not run: operator holds a-*"]);
    shared.run("call /a-2/dock").success();
    for (case, said) in [
        ("acme call /a-1/dock", "by hold rule 2\noperator holds a-* now"),
        ("acme call /a-2/dock", "a hold does not stop this call"),
        ("acme call /b-1/dock", "denied: /b-1/dock is outside the scope of acme"),
        ("acme subscribe /a-1/camera", "denied: access rule 1 decides"),
        ("acme subscribe /**", "only the flows that it may read"),
        ("a-1 publish cmd_vel", "denied: no access rule matches, so the robot role decides"),
        ("new publish /hub/x --role operator", "denied: that name belongs to the hub"),
    ] {
        let answer = shared.run(&format!("config explain {case} --config flowhub.toml")).success();
        assert!(answer.contains(said), "{case}: {answer}");
    }
    shared.run("config explain nobody call /a-1/dock").fails_with(&["not enrolled"]);
    shared.run("release").success();
    shared.run("call /a-1/dock").success();
}

#[test]
fn a_roster_gives_and_changes_scopes_and_can_be_tried_first() {
    let site = Site::new();
    site.write("fleet.csv", "name,role,Robots,notes\na-1,,,x\nacme,operator,\"a-*, c-1\",\n");
    let tried = site.run("enroll --csv fleet.csv --dry-run");
    assert!(tried.success().contains("would enroll acme as operator for the robots a-*,c-1"));
    assert!(tried.stderr.contains(r#"scopes from the column "Robots"; ignored "notes""#));
    assert!(!site.path("state").exists());

    let first = site.run("enroll --csv fleet.csv --out keys");
    assert!(first.stderr.contains("made a new hub"), "{}", first.stderr);
    site.write("fleet.csv", "name,scope\na-1,\nacme,a-1\n");
    let second = site.run("enroll --csv fleet.csv --out keys");
    assert!(second.success().contains("confined acme") && !second.stderr.contains("new hub"));
    site.write("fleet.csv", "name,scope\nacme,\n");
    site.run("enroll --csv fleet.csv --out keys").success();
    assert!(site.run("identities acme --json").success().contains(r#""robots":"a-1""#));
    site.write("fleet.csv", "name,scope\na-9,b-*\n");
    site.run("enroll --csv fleet.csv --out keys").fails_with(&["line 2", "is a robot"]);
}

#[test]
fn a_key_that_expires_is_cut_off_and_comes_back_with_more_time() {
    let shared = Shared::start("");
    shared.run("limit acme --expires 2020-01-01").fails_with(&["has passed"]);
    shared.run("limit acme --expires 1s").success();
    eventually("the expiry", || shared.acme.wait_connected(Duration::ZERO).err());
    shared.run_as_acme("ping").fails_with(&["has expired"]);
    assert!(shared.run("identities acme").success().contains("expired"));
    shared.run("rekey acme --out new.toml").fails_with(&["--expires never"]);
    shared.run("limit acme --expires never").success();
    eventually("its return", || shared.acme.wait_connected(Duration::ZERO).ok());
}
