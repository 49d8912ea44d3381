//! The real client and hub, in network namespaces whose links and resolver fail.

use std::net::UdpSocket;

use flowhub_test_support::namespace::{Machine, enter_namespace, shell};
use flowhub_test_support::process::{HubProcess, Process, eventually};
use serde_json::Value;

/// A hub in the test's namespace, and a robot's machine with a cable and Wi-Fi to it.
struct Site {
    hub: HubProcess,
    robot: Machine,
}

impl Site {
    fn start() -> Site {
        let robot = Machine::start();
        robot.plug("cable", "10.1.0.2/24", "10.1.0.1/24");
        robot.plug("wifi", "10.2.0.2/24", "10.2.0.1/24");
        let hub = HubProcess::start_on("[::]:6470", &["--shards", "2", "--websocket", "[::]:80"]);
        let file = hub.directory.path().join("amr.toml");
        hub.run(&["enroll", "amr", "--out", file.to_str().unwrap()]).success();
        Site { hub, robot }
    }

    fn on_robot(&self, hubs: &str, args: &[&str]) -> Process {
        let file = self.hub.directory.path().join("amr.toml");
        let flags = ["--credential", file.to_str().unwrap(), "--hub", hubs];
        self.robot.spawn(self.hub.directory.path(), &[args, &flags].concat())
    }

    /// Waits until the hub has the robot at an address that `is_wanted`.
    fn await_address(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        eventually("the robot at its new address", || {
            let rows = self.hub.run(&["clients", "amr", "--json"]).success();
            let rows: Value = serde_json::from_str(&rows).unwrap();
            rows[0]["address"].as_str().filter(|address| is_wanted(address)).map(String::from)
        })
    }

    /// Gives the test a resolver that never answers, and a file of hosts.
    fn replace_resolver(&self, hosts: &str) -> UdpSocket {
        for (name, text) in [("hosts", hosts), ("resolv.conf", "nameserver 127.0.0.53\n")] {
            let file = self.hub.directory.path().join(name);
            std::fs::write(&file, text).unwrap();
            shell(&format!("mount --bind {} /etc/{name}", file.display()));
        }
        UdpSocket::bind("127.0.0.53:53").unwrap()
    }
}

/// Reliable messages from the hub's machine to the robot.
struct Orders {
    publisher: Process,
    subscriber: Process,
    sent: String,
}

impl Orders {
    fn start(site: &Site, hubs: &str) -> Orders {
        let subscriber = site.on_robot(hubs, &["sub", "/amr/orders"]);
        subscriber.wait_for_stderr("subscribed to");
        Orders { publisher: site.hub.spawn(&["pub", "/amr/orders"]), subscriber, sent: "".into() }
    }

    /// Sends one, and waits until the robot has had all so far, on its first connection.
    fn deliver(&mut self, order: &str) {
        self.sent += &format!("{order}\n");
        self.publisher.write(format!("{order}\n"));
        self.subscriber.wait_for_stdout(&self.sent);
        assert!(!self.subscriber.stderr().contains("disconnected"), "{}", self.subscriber.stderr());
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_a_connection_leaves_a_pulled_cable_and_returns_to_it() {
    if !enter_namespace("") {
        return;
    }
    let site = Site::start();
    let mut orders = Orders::start(&site, "10.1.0.1,10.2.0.1");
    site.await_address(|address| address.starts_with("10.1.0.2:"));
    orders.deliver("by cable");
    shell("ip link set cable down");
    orders.deliver("by wifi");
    site.await_address(|address| address.starts_with("10.2.0.2:"));
    shell("ip link set cable up");
    site.await_address(|address| address.starts_with("10.1.0.2:"));
    orders.deliver("by cable again");
}

#[test]
#[ignore = "needs root"]
fn as_root_a_port_that_gets_no_answer_is_replaced() {
    if !enter_namespace("") {
        return;
    }
    let site = Site::start();
    let mut orders = Orders::start(&site, "10.1.0.1");
    orders.deliver("before");
    let stuck = site.await_address(|_| true);
    shell(&format!("ip rule add dport {} blackhole", stuck.rsplit_once(':').unwrap().1));
    orders.deliver("after");
    site.await_address(|address| address != stuck);
}

#[test]
#[ignore = "needs root"]
fn as_root_a_link_local_address_follows_its_interface() {
    if !enter_namespace("") {
        return;
    }
    let site = Site::start();
    let hub = "fe80::1%usb0";
    let absent = site.on_robot(hub, &["ping", "--wait", "2s"]).finish();
    absent.fails_with(&["[fe80::1%usb0]:6470", "no interface usb0"]);
    site.robot.plug("usb0", "fe80::2/64", "fe80::1/64");
    let mut orders = Orders::start(&site, hub);
    orders.deliver("before");
    shell("ip link del usb0");
    site.robot.plug("usb0", "fe80::2/64", "fe80::1/64");
    orders.deliver("plugged in again");
    assert!(site.on_robot(hub, &["ping", "-v"]).finish().success().contains(" on usb0,"));
}

#[test]
#[ignore = "needs root"]
fn as_root_a_slow_lookup_hides_no_other_name() {
    if !enter_namespace("") {
        return;
    }
    let site = Site::start();
    let _resolver = site.replace_resolver("10.1.0.1 good.test\n");
    for hubs in ["slow.test,good.test", "good.test,slow.test"] {
        site.on_robot(hubs, &["ping", "--wait", "4s"]).finish().success();
    }
    let alone = site.hub.run(&["ping", "--hub", "slow.test", "--wait", "300ms"]);
    alone.fails_with(&["slow.test:6470", "cannot resolve it"]);
}

#[test]
#[ignore = "needs root"]
fn as_root_a_stream_opens_although_the_resolver_has_gone_with_udp() {
    if !enter_namespace("") {
        return;
    }
    let site = Site::start();
    let _resolver = site.replace_resolver("10.2.0.1 good.test\n");
    let mut orders = Orders::start(&site, "10.1.0.1,ws://good.test");
    orders.deliver("before");
    site.robot.shell(": > /etc/hosts; ip link set cable down");
    orders.deliver("after");
    site.await_address(|address| address.starts_with("10.2.0.2:"));
}

#[test]
#[ignore = "needs root"]
fn as_root_a_verbose_ping_says_what_each_address_gave() {
    if !enter_namespace("") {
        return;
    }
    let site = Site::start();
    let _resolver = site.replace_resolver("10.1.0.1 good.test\n");
    // The robot's own end stays at 1,500, so only probes can show this.
    shell("ip link set wifi mtu 1300");
    let hubs =
        "good.test,10.2.0.1,10.1.0.1:7,10.9.0.1,nameless.test,ws://good.test,ws://10.2.0.9,fe80::1";
    let report = site.on_robot(hubs, &["ping", "--verbose", "--wait", "3s"]).finish().success();
    let mut rest = &report[..];
    for part in [
        "good.test:6470\n",
        "10.1.0.1:6470, in ",
        "udp from 10.1.0.2 on cable, with an MTU of 1500",
        "the hub accepts the credential",
        "1500 bytes reach the hub",
        "round trip",
        "200 ms ",
        "10.2.0.1:6470\n",
        "on wifi, with an MTU of 1500",
        "1280 bytes reach the hub, and 1360 do not",
        "10.1.0.1:7\n",
        "the port is closed",
        "10.9.0.1:6470\n",
        "none: Network is unreachable",
        "nameless.test:6470\n",
        "cannot resolve it",
        "ws://good.test\n",
        "10.1.0.1:80, in ",
        "websocket to 10.1.0.1:80 from 10.1.0.2 on cable, with an MTU of 1500",
        "the hub accepts the credential",
        "ws://10.2.0.9\n",
        "websocket to 10.2.0.9:80 from 10.2.0.2 on wifi",
        "no hub answers",
        "[fe80::1]:6470\n",
        "needs an interface",
    ] {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in\n{report}")).1;
    }
    let refused = site.on_robot("10.1.0.1:7", &["ping", "-v", "--wait", "100ms"]).finish();
    assert_eq!(refused.status.code(), Some(1));
}
