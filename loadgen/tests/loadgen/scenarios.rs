//! Scenario files: what they expand to, and what a mistake in one is told.

use flowhub::flow::name::Pattern;
use flowhub_loadgen::scenario::{self, PROFILES, Scenario};

use super::{PATIENT, Sandbox};

fn load(text: impl AsRef<[u8]>) -> Result<Scenario, String> {
    let sandbox = Sandbox::with(text);
    scenario::load(sandbox.path().join("s.toml").to_str().unwrap())
        .map_err(|error| error.to_string())
}

#[test]
fn a_mistake_gets_its_line_and_a_remedy() {
    let send = |flow: &str| format!("count = 2\nsend = [{{ rate = 1, size = 16, {flow} }}]");
    for (right, wrong, said) in [
        ("count = 4", "cuont = 4", "line 8: unknown key `cuont`; did you mean `count`?"),
        ("count = 4", "count = -4", "line 8: give a whole number"),
        ("count = 4", "count = 4\ncount = 5", "line 9: duplicate key"),
        ("[[robot]]", "[[robots]]", "line 6: unknown key `robots`; did you mean `robot`?"),
        ("[[robot]]", "[robot]", "line 6: this is a list"),
        ("\"300ms\"", "300", "line 2: give a time of up to 7 days with its unit"),
        ("\"300ms\"", "\"1ms\"", "at least 100ms"),
        ("rate = 100, ", "", "line 9: add the key `rate`"),
        ("rate = 100", "rate = nan", "line 9: give messages a second"),
        ("rate = 100", "rate = \"max\"", "line 9: `pose` has no back-pressure"),
        ("size = 64", "size = 8", "line 9: give a size from 16 bytes"),
        (
            "ttl = \"60s\"",
            "qos = \"Relaible\"",
            "line 9: unknown value `Relaible`; did you mean `reliable`?",
        ),
        ("ttl = \"60s\"", "qos = \"command\"", "line 9: robots send no commands"),
        (
            "name = \"pose\"",
            "name = \"/pose\"",
            "line 9: leave the robot's name and the first slash",
        ),
        ("name = \"amr\"", "name = \"a m r\"", "line 7: a type's name is"),
        ("name = \"desk\"", "name = \"amr\"", "line 12: two types are named `amr`"),
        (
            "flows = \"pose\"",
            "flows = \"poses\"",
            "line 14: no flow matches `poses`; did you mean `pose`?",
        ),
        (
            "flows = \"pose\"",
            "flows = \"*\", from = \"amrs\"",
            "line 14: no robot is named `amrs`; did",
        ),
        (
            "count = 4",
            "churn = { every = \"2s\", away = \"1s\" }",
            "line 8: make `every` over 1.5s",
        ),
        ("count = 2", &send("name = \"pose\""), "line 14: `pose` has two publishers"),
        (
            "count = 2",
            &send("name = \"cmd_vel\", qos = \"reliable\""),
            "line 14: the hub makes any",
        ),
        ("count = 4", "count =\u{a0}4", "retype the no-break space"),
        (PATIENT, "", "there are no robots"),
    ] {
        let error = load(PATIENT.replace(right, wrong)).unwrap_err();
        assert!(error.contains(said), "{wrong}: {error}");
    }
    Sandbox::new().fails("run flete", 1, "did you mean `fleet`?");
    Sandbox::new().fails("run absent.toml", 1, "cannot read \"absent.toml\"");
    Sandbox::new().fails("run warehouse --floor", 1, "so it cannot run this scenario");
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let meaning = |text: String| serde_json::to_value(load(text).unwrap()).unwrap();
    let typed = PATIENT.replace("= 100", "= \"100 Hz\"").replace("= 64", "= \"64 B\"");
    for variant in [format!("\u{feff}{PATIENT}"), PATIENT.replace('\n', "\r\n"), typed] {
        assert_eq!(meaning(variant), meaning(PATIENT.into()));
    }
    let wide = Vec::from_iter(PATIENT.encode_utf16().flat_map(u16::to_le_bytes));
    assert!(load(wide).unwrap_err().contains("save it as UTF-8"));
}

#[test]
fn each_flows_audience_is_the_subscriptions_that_match_it() {
    for (name, _) in PROFILES.into_iter().filter(|profile| profile.0 != "r2r") {
        let mut scenario = scenario::load(name).unwrap();
        scenario.set_robot_count(23);
        let plan = scenario.plan("x-", 1).unwrap();
        let subscriptions = plan.clients.iter().flat_map(|client| &client.subscriptions);
        let full = subscriptions.filter(|subscription| subscription.max_rate_hz.is_none());
        let patterns = Vec::from_iter(full.map(|it| Pattern::parse(&it.pattern).unwrap()));
        for flow in plan.publications() {
            let matching = patterns.iter().filter(|pattern| pattern.covers(&flow.name)).count();
            assert_eq!(flow.audience as usize, matching, "{}", flow.name);
            assert!(flow.name.starts_with("/x-") && matching > 0);
        }
    }
}

#[test]
fn resizing_a_fleet_keeps_its_mix() {
    for (total, mix) in [(1100, [1000, 100]), (23, [21, 2]), (1, [1, 0])] {
        let mut scenario = scenario::load("warehouse").unwrap();
        scenario.set_robot_count(total);
        assert_eq!(Vec::from_iter(scenario.robots.iter().map(|robot| robot.count.0)), mix);
        assert_eq!(scenario.plan("", 1).unwrap().clients.len(), total + 7);
    }
}

#[test]
fn the_manuals_scenario_and_a_shown_profile_are_usable() {
    let manual = include_str!("../../../docs/loadgen.md");
    let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(load(example).unwrap().plan("", 1).unwrap().kinds.len(), 3);
    assert_eq!(
        load(Sandbox::new().run("show quadruped").stdout).unwrap().robots[0].flows.len(),
        11
    );
}
