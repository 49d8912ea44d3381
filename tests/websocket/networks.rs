//! Firewalls, proxies and a slow link, each in a network namespace of its own.
//!
//! The hub listens on all of loopback. Robots call it at 127.0.0.2, where the obstacles are.

use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use flowhub::{Carrier, Drive, Event, Qos};
use flowhub_test_support::certificate::Certificate;
use flowhub_test_support::namespace::shell;
use flowhub_test_support::process::{PATIENCE, eventually};

use super::*;

const UDP: &str = "127.0.0.2:6470";
const WEBSOCKET: &str = "ws://127.0.0.2:8080";
const BLOCK_UDP: &str = "nft add rule inet site in ip daddr 127.0.0.2 udp dport 6470 drop
    nft add rule inet site in ip saddr 127.0.0.2 udp sport 6470 drop";

/// The hub, in the run that is inside the namespace.
fn enter(flags: &[&str]) -> Option<HubProcess> {
    is_rerun_by(&["unshare", "--net"]).then(|| {
        shell(
            "ip link set lo up mtu 1500; nft add table inet site
            nft add chain inet site in '{ type filter hook input priority 0; }'",
        );
        HubProcess::start_on("0.0.0.0:6470", &[&["--websocket", "0.0.0.0:8080"], flags].concat())
    })
}

fn start_server(program: &str, args: &[&str], address: &str) -> Process {
    let mut command = Command::new(program);
    command.args(args);
    let mut server = Process::start(command);
    eventually(program, || {
        assert!(server.is_running(), "{}", server.stderr());
        TcpStream::connect(address).ok()
    });
    server
}

/// Sets its flag when dropped, so that a failure ends the threads that wait for it.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
#[ignore = "needs root and nftables"]
fn as_root_flows_go_on_without_a_gap_while_udp_is_blocked_and_unblocked() {
    let Some(hub) = enter(&["--shards", "2"]) else { return };
    let console = client_at(&hub, "console", Role::Operator, &["127.0.0.1:6470"]);
    let robot = client_at(&hub, "amr", Role::Robot, &[UDP, WEBSOCKET]);
    let wait_for = |carrier| {
        let started = Instant::now();
        eventually("a move", || (robot.link()?.path.carrier == carrier).then_some(()));
        started.elapsed()
    };
    wait_for(Carrier::Udp);
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for (from, to, name) in [(&robot, &console, "/amr/up"), (&console, &robot, "/amr/down")] {
            let subscriber = to.subscribe(name).unwrap();
            let (publisher, is_over) = (from.publisher(name, Qos::reliable()).unwrap(), &is_over);
            scope.spawn(move || {
                for index in (0..).take_while(|_| !is_over.load(Relaxed)) {
                    publisher.publish(format!("{index:3000}")).unwrap();
                    std::thread::sleep(Duration::from_millis(5));
                }
                publisher.publish("end").unwrap();
                publisher.flush(PATIENCE).unwrap();
            });
            scope.spawn(move || {
                let all = std::iter::repeat_with(|| subscriber.recv_timeout(PATIENCE).unwrap());
                for (index, message) in all.take_while(|it| it.payload != "end").enumerate() {
                    assert!(message.payload == format!("{index:3000}") && message.gaps.is_empty());
                }
            });
        }
        let _finish = Finish(&is_over);
        for _ in 0..2 {
            shell(BLOCK_UDP);
            let took = wait_for(Carrier::WebSocket);
            assert!(took < Duration::from_secs(3), "{took:?}");
            let before = counters(&hub).datagrams_sent;
            eventually("traffic", || (counters(&hub).datagrams_sent > before + 200).then_some(()));
            shell("nft flush chain inet site in");
            eprintln!("fell back in {took:?}, and returned in {:?}", wait_for(Carrier::Udp));
            eventually("the stream to close", || (counters(&hub).open == 0).then_some(()));
        }
    });
    let events = Vec::from_iter(std::iter::from_fn(|| robot.try_next_event()));
    assert!(!events.iter().any(|event| matches!(event, Event::Disconnected(_))), "{events:?}");
}

/// With UDP blocked, a large reliable message goes to the hub and comes back whole.
fn assert_a_file_crosses(hub: &HubProcess, variables: &[(&str, &str)]) {
    let path = |name: &str| hub.directory.path().join(name).display().to_string();
    let (file, credential) = (path("map"), path("amr.toml"));
    let bytes = Vec::from_iter((0..2_000_000u32).map(|index| (index % 251) as u8));
    std::fs::write(&file, &bytes).unwrap();
    let hubs = format!("{UDP},{}", hub.state().addresses().unwrap()[1]);
    hub.run(&["enroll", "amr", "--hub", &hubs, "--out", &credential]).success();
    shell(BLOCK_UDP);
    let variables = [variables, &[("FLOWHUB_CREDENTIAL", &credential)]].concat();
    run_with(hub, &variables, &["pub", "map", "--latched", "--file", &file]).success();
    let back = run_with(hub, &variables, &["sub", "/amr/map", "--count", "1", "--raw"]);
    assert!(back.stdout == bytes, "{}", back.stderr);
}

#[test]
#[ignore = "needs root, nftables and nginx"]
fn as_root_nginx_ends_tls_in_front_of_the_hub_as_the_manual_shows() {
    let Some(hub) = enter(&["--websocket-url", "wss://127.0.0.2/flowhub"]) else { return };
    let directory = hub.directory.path().display();
    let certificate = Certificate::issue(hub.directory.path(), &["127.0.0.2"]);
    let manual = include_str!("../../docs/websocket.md");
    let server = manual.split_once("```nginx\n").unwrap().1.split_once("```").unwrap().0;
    let server = server
        .replace("/etc/ssl/hub/fullchain.pem", &certificate.certificate)
        .replace("/etc/ssl/hub/privkey.pem", &certificate.key);
    let config = format!("{directory}/nginx.conf");
    let preamble = format!("daemon off; master_process off; pid {directory}/pid; events {{}}");
    std::fs::write(&config, format!("{preamble} http {{ access_log off; {server} }}")).unwrap();
    let _nginx = start_server("nginx", &["-e", "stderr", "-c", &config], "127.0.0.2:443");
    assert_a_file_crosses(&hub, &[("SSL_CERT_FILE", &certificate.authority)]);
}

#[test]
#[ignore = "needs root, nftables and tinyproxy"]
fn as_root_a_robot_gets_out_through_an_http_proxy() {
    let directory = tempfile::tempdir().unwrap();
    let certificate = Certificate::issue(directory.path(), &["127.0.0.2"]);
    let url = "wss://127.0.0.2:8080";
    let flags = [&certificate.flags()[..], &["--websocket-url", url]].concat();
    let Some(hub) = enter(&flags) else { return };
    let config = directory.path().join("tinyproxy.conf");
    std::fs::write(&config, "Port 3128\nBind 127.0.0.3\nBasicAuth robot secret\n").unwrap();
    let args = ["-d", "-c", config.to_str().unwrap()];
    let _proxy = start_server("tinyproxy", &args, "127.0.0.1:3128");
    shell("nft add rule inet site in ip saddr != 127.0.0.3 tcp dport 8080 reject");

    let trust = ("SSL_CERT_FILE", &*certificate.authority);
    let proxy = ("HTTPS_PROXY", "http://robot:secret@127.0.0.1:3128");
    assert_a_file_crosses(&hub, &[trust, proxy]);
    let ping = |variables: &[_]| run_with(&hub, variables, &["ping", "--wait", "3s", "--hub", url]);
    ping(&[trust, ("https_proxy", "127.0.0.1:3128")]).fails_with(&["the proxy", "407"]);
    ping(&[trust, proxy, ("NO_PROXY", "example.com, 127.0.0.0/8")]).fails_with(&["refused"]);
}

#[test]
#[ignore = "needs root and nftables"]
fn as_root_commands_pass_bulk_data_on_a_slow_stream_and_nothing_is_repaired_twice() {
    let Some(hub) = enter(&[]) else { return };
    // From the hub, 2 Mbit/s with a queue of 3 s, and one packet in a hundred lost.
    shell(
        "ip link set lo gso_max_size 1500
        tc qdisc add dev lo root handle 1: htb
        tc class add dev lo parent 1: classid 1:1 htb rate 2mbit
        tc qdisc add dev lo parent 1:1 pfifo limit 500
        nft add chain inet site out '{ type filter hook output priority 0; }'
        nft add rule inet site out tcp sport 8080 meta priority set 1:1
        nft add rule inet site in tcp sport 8080 numgen inc mod 100 == 99 drop",
    );
    let console = client_at(&hub, "console", Role::Operator, &["127.0.0.1:6470"]);
    let robot = client_at(&hub, "amr", Role::Robot, &[WEBSOCKET]);
    let ttl = Duration::from_millis(500);
    let commands = robot.commands("cmd_vel").unwrap();
    let bulk = robot.subscribe("/amr/bulk/*").unwrap();
    let drive = console.publisher("/amr/cmd_vel", Qos::command().ttl(ttl).deadline(ttl)).unwrap();
    let video = console.publisher("/amr/bulk/video", Qos::telemetry().ttl(ttl)).unwrap();
    let map = console.publisher("/amr/bulk/map", Qos::reliable()).unwrap();
    drive.wait_subscribed(PATIENCE).unwrap();
    (0..40).for_each(|_| map.publish([0; 20_000]).unwrap());

    let (mut ages, mut bytes, started) = (Vec::new(), 0, Instant::now());
    for _ in 0..100 {
        drive.publish("forward").unwrap();
        (0..5).for_each(|_| video.publish([0; 10_000]).unwrap());
        let next = Instant::now() + Duration::from_millis(50);
        while Instant::now() < next {
            if let Some(Drive::Command(command)) = commands.try_recv() {
                ages.push(command.age);
            }
            while let Some(message) = bulk.try_recv().unwrap() {
                assert!(message.flow.name.ends_with("map") || message.age <= ttl);
                bytes += message.payload.len();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    ages.sort();
    let share = bytes as f64 / 250e3 / started.elapsed().as_secs_f64();
    eprintln!(
        "{} commands, {:?} old, beside {share:.2} of the link",
        ages.len(),
        ages[ages.len() / 2]
    );
    // Each of TCP's timeouts costs some commands.
    assert!(ages.len() >= 50 && ages[ages.len() / 2] < ttl / 3 && share > 0.3);
    assert_eq!(robot.ledger().drops.get(flowhub::DropReason::Duplicate), 0);
}
