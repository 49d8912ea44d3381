//! Which rule wins, and what it grants.

use std::time::Duration;

use flowhub::config::ConfigFile;
use flowhub::hub::policy::Policy;
use flowhub::hub::rules::Action;
use flowhub::{Class, Priority, Qos, Role};

use crate::Site;

const ROBOT: (&str, Role) = ("amr-7", Role::Robot);
const CONSOLE: (&str, Role) = ("desk", Role::Operator);

fn policy(text: &str) -> Policy {
    Policy::new(ConfigFile::parse(text).unwrap().rules().into())
}

/// Each matches /amr-7/camera/front for amr-7, and none covers another.
const OVERLAPPING: [&str; 3] =
    ["names = '/amr-7/**'", "names = '/*/camera/*'", "who = 'amr-*'\nnames = '/**/front'"];

#[test]
fn f18_of_overlapping_rules_the_first_in_the_file_wins_whole() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let text = order.map(|rule| {
            let (scope, number) = (OVERLAPPING[rule], rule + 1);
            let term = ["max_burst = 3", "max_ttl = '7ms'", "max_priority = 'low'"][rule];
            let verdict = if rule == 1 { "deny" } else { "allow" };
            format!(
                "[[qos]]\n{scope}\nmax_rate_hz = {number}\n{term}\n\
                 [[access]]\n{scope}\n{verdict} = 'subscribe'\n"
            )
        });
        let (policy, winner, asked) = (policy(&text.concat()), order[0], Qos::telemetry());
        let (grant, changes) =
            policy.grant_publisher(ROBOT.into(), "/amr-7/camera/front", &asked).unwrap();
        let expected =
            [asked.burst(3), asked.ttl(Duration::from_millis(7)), asked.priority(Priority::Low)];
        assert_eq!(grant, expected[winner].max_rate(winner as f64 + 1.0), "{order:?}");
        assert!(changes[0].starts_with("QoS rule 1 gives"), "{changes:?}");
        let verdict = policy.authorize(ROBOT.into(), Action::Subscribe, "/amr-7/camera/front");
        assert_eq!(verdict.is_ok(), winner != 1, "{order:?}");
    }
}

#[test]
fn f18_a_running_hub_grants_by_the_first_rule() {
    let rules = OVERLAPPING.iter().zip([30, 10, 20]);
    let text: String =
        rules.map(|(it, rate)| format!("[[qos]]\n{it}\nmax_rate_hz = {rate}\n")).collect();
    let hub = Site::new().hub(&text);
    for (name, flow, rate) in [
        ("amr-7", "camera/front", Some(30.0)),
        ("amr-8", "camera/front", Some(10.0)),
        ("amr-9", "lidar/front", Some(20.0)),
        ("tug", "lidar/front", None),
    ] {
        let publisher = hub.client(name, Role::Robot).publisher(flow, Qos::telemetry()).unwrap();
        assert_eq!(publisher.status().grant.unwrap().max_rate_hz, rate, "{name}");
    }
}

#[test]
fn f18_a_rule_that_could_never_win_is_a_mistake() {
    for (first, second) in [
        ("[[qos]]\nnames = '/**'", "[[qos]]\nnames = '~/scan'\nrole = 'robot'"),
        ("[[quota]]\nwho = 'amr-*'", "[[quota]]\nwho = ['amr-1*', 'amr-7']"),
        ("[[quota]]\nwho = '*'", "[[quota]]\nrole = 'robot'"),
        (
            "[[access]]\nnames = '/a/**'\nallow = 'call'",
            "[[access]]\nnames = '/a/b'\ndeny = 'call'",
        ),
    ] {
        let mistake = ConfigFile::parse(&format!("{first}\n{second}")).unwrap_err();
        assert_eq!(mistake.line, first.lines().count() + 1);
        assert!(mistake.problem.contains("move it above"), "{mistake}");
        ConfigFile::parse(&format!("{second}\n{first}")).unwrap();
    }
}

#[test]
fn access_rules_add_to_a_role_and_take_from_it() {
    let policy = policy(
        "[[access]]\nrole = 'robot'\nnames = ['/dock/**', '/hub/**']\nallow = ['publish', 'call']\n\
         [[access]]\nwho = 'amr-7'\nnames = '~/cmd_vel'\nallow = 'command'\n\
         [[access]]\nwho = 'desk'\nnames = '/crane/**'\ndeny = 'publish'",
    );
    for (subject, action, target, is_allowed) in [
        (ROBOT, Action::Call, "/dock/reserve", true),
        (ROBOT, Action::Subscribe, "/dock/state", false),
        (ROBOT, Action::Command, "/dock/cmd_vel", false),
        (ROBOT, Action::Publish, "/hub/stats", false),
        (ROBOT, Action::Command, "/amr-7/cmd_vel", true),
        (ROBOT, Action::Command, "/amr-77/cmd_vel", false),
        (("amr-8", Role::Robot), Action::Command, "/amr-8/cmd_vel", false),
        (CONSOLE, Action::Command, "/crane/cmd_vel", false),
        (CONSOLE, Action::Subscribe, "/crane/**", true),
    ] {
        let verdict = policy.authorize(subject.into(), action, target);
        assert_eq!(verdict.is_ok(), is_allowed, "{subject:?} {action:?} {target}");
    }
}

#[test]
fn only_a_rule_for_commands_can_loosen_cmd_vel_and_none_can_demote_it() {
    let policy = policy(
        "[[qos]]\nnames = ['/far/cmd_vel', '/*/joints']\nclass = 'command'\nmax_ttl = '600ms'\n\
         [[qos]]\nnames = '/**'\nclass = 'reliable'\nmax_ttl = '3s'\nmax_priority = 'low'",
    );
    let asked = Qos::telemetry();
    let grant = |name| policy.grant_publisher(CONSOLE.into(), name, &asked).unwrap().0;
    let slow_command = Qos::command().ttl(Duration::from_millis(600));
    assert_eq!([grant("/far/cmd_vel"), grant("/arm/joints")], [slow_command; 2]);
    assert_eq!(grant("/near/cmd_vel"), Qos::command());
    assert_eq!(
        (grant("/near/log").class, grant("/near/log").is_reliable()),
        (Class::Reliable, true)
    );
    assert!(policy.grant_publisher(ROBOT.into(), "/amr-7/joints", &asked).is_err());

    // Otherwise a reload would close flows that nothing has changed for.
    for name in ["/far/cmd_vel", "/near/cmd_vel", "/near/log"] {
        let again = policy.grant_publisher(CONSOLE.into(), name, &grant(name));
        assert_eq!(again, Ok((grant(name), Vec::new())));
    }
}

/// Comparing these in pairs would take minutes without optimisation.
#[test]
fn the_largest_files_are_checked_in_proportion_to_their_size() {
    let rule = |number: usize| {
        let shared = (0..60).map(|name| format!("'/s/{name}/**',"));
        let names: String = shared.chain([format!("'/r/{number}'")]).collect();
        format!("[[qos]]\nnames = [{names}]\n")
    };
    let site = Site::new();
    site.write("big.toml", (0..1023).chain([700]).map(rule).collect::<String>());
    site.run("config check big.toml").fails_with(&["qos[1024] is hidden by qos[701]"]);
}
