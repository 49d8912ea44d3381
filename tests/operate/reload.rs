//! SIGHUP.

use flowhub::{Qos, Received, Role};
use flowhub_test_support::process::{HubProcess, PATIENCE, Signal, connect, eventually};

use crate::Site;

const DOCK: &str = "[[access]]\nrole = 'robot'\nnames = '/dock/**'\nallow = ['publish', 'serve']\n";

fn reload(site: &Site, hub: &mut HubProcess, text: &str, logged: &str) {
    site.write("flowhub.toml", text);
    hub.process.signal(Signal::HUP);
    hub.process.wait_for_stderr(logged);
}

#[test]
fn what_no_longer_qualifies_is_closed_with_a_reason_and_the_rest_runs_on() {
    let site = Site::new();
    let mut hub = site.hub(DOCK);
    let (console, robot) = (connect(&hub.operator()), hub.client("amr-7", Role::Robot));
    let [queue, log] = ["/dock/queue", "/amr-7/log"].map(|name| {
        (console.subscribe(name).unwrap(), robot.publisher(name, Qos::reliable()).unwrap())
    });
    let service = robot.serve("/dock/reserve").unwrap();

    reload(
        &site,
        &mut hub,
        "",
        "closed 1 publications, 0 subscriptions, 0 deliveries and 1 services",
    );
    let error = eventually("the refusal", || queue.1.status().error);
    assert!(error.to_string().contains("amr-7 may not publish /dock/queue"), "{error}");
    let close = eventually("the close", || match queue.0.next_timeout(PATIENCE).unwrap() {
        Received::Closed(_, close) => Some(close.to_string()),
        _ => None,
    });
    assert!(close.contains("the hub's rules have changed: amr-7 may not publish"), "{close}");
    assert!(service.recv_timeout(PATIENCE).err().unwrap().to_string().contains("may not serve"));
    log.1.publish("still here").unwrap();
    let message = log.0.recv_timeout(PATIENCE).unwrap();
    assert_eq!((message.sequence, message.gaps.len()), (1, 0));
}

#[test]
fn a_bad_file_leaves_the_running_rules_in_force() {
    let site = Site::new();
    let mut hub = site.hub(DOCK);
    let robot = hub.client("amr-7", Role::Robot);
    reload(&site, &mut hub, "\n[[acess]]", "line 2: unknown key `acess`; did you mean `access`?");
    std::fs::remove_file(site.path("flowhub.toml")).unwrap();
    hub.process.signal(Signal::HUP);
    hub.process.wait_for_stderr("stay in force: cannot read");
    robot.publisher("/dock/queue", Qos::reliable()).unwrap();

    reload(&site, &mut hub, "[limits]\nflows = 9", "reloaded \"");
    hub.process.wait_for_stderr("`limits` has changed, and takes effect only at the next start");
    assert!(robot.publisher("/dock/other", Qos::reliable()).is_err());
}

#[test]
fn a_hub_with_no_file_survives_the_signal() {
    let mut hub = HubProcess::start(&["--shards", "1"]);
    hub.process.signal(Signal::HUP);
    hub.process.wait_for_stderr("nothing to reload");
    hub.run(&["ping"]).success();
}
