//! Three hubs on three NATS servers, which lose a server, a hub and the whole backbone while a
//! reliable flow and a command flow run from one side to the other.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use flowhub::time::Time;
use flowhub::{Client, Credential, Qos, Received, Role};
use flowhub_test_support::process::{HubProcess, Signal, connect, eventually};

use crate::{Fleet, await_status, logged};

const LOG: &str = "/amr/log";
const COMMANDS: &str = "/amr/drive";

/// Long, for a loaded machine, and yet well within the outages.
const COMMAND_TTL: Duration = Duration::from_secs(1);

/// A thread that repeats something until it is dropped.
struct Worker(Arc<AtomicBool>, Option<JoinHandle<()>>);

impl Worker {
    fn start(mut step: impl FnMut() + Send + 'static) -> Worker {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            while !stopped.load(Relaxed) {
                step();
            }
        });
        Worker(stop, Some(thread))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        assert!(self.1.take().unwrap().join().is_ok() || std::thread::panicking());
    }
}

/// Each message has its number, and a time just after which it cannot have been published.
fn publish(client: Client, name: &'static str, qos: Qos) -> Worker {
    let (publisher, mut number) = (client.publisher(name, qos).unwrap(), 0i64);
    Worker::start(move || {
        let _open = &client;
        number += 1;
        publisher.publish([number, Time::now().nanos()].map(i64::to_le_bytes).concat()).unwrap();
        std::thread::sleep(Duration::from_millis(10));
    })
}

#[derive(Default)]
struct Tally {
    last: i64,
    published: Time,
    gaps: usize,
    is_excused: bool,
    faults: Vec<String>,
}

struct Reader {
    tally: Arc<Mutex<Tally>>,
    _worker: Worker,
}

impl Reader {
    fn start(client: Client, name: &str) -> Reader {
        let (subscriber, tally) = (client.subscribe(name).unwrap(), Arc::<Mutex<Tally>>::default());
        let shared = tally.clone();
        let worker = Worker::start(move || {
            let (_open, asked) = (&client, Time::now());
            let received = subscriber.next_timeout(Duration::from_millis(20));
            let mut tally = shared.lock().unwrap();
            match received {
                Ok(Received::Gap(_)) => (tally.gaps, tally.is_excused) = (tally.gaps + 1, true),
                Ok(Received::Message(message)) => {
                    let word = |at: usize| {
                        i64::from_le_bytes(message.payload[at..][..8].try_into().unwrap())
                    };
                    let (number, published, qos) =
                        (word(0), Time::from_nanos(word(8)), message.flow.qos);
                    let may_skip = tally.last == 0 || tally.is_excused || !qos.is_reliable();
                    // The margin is for a publisher that was descheduled between stamp and call.
                    let is_stale = qos.ttl.is_some_and(|ttl| asked.since(published) > 2 * ttl);
                    if number <= tally.last || (number > tally.last + 1 && !may_skip) || is_stale {
                        let fault = format!(
                            "{number} after {}, {:?} old",
                            tally.last,
                            asked.since(published)
                        );
                        tally.faults.push(fault);
                    }
                    (tally.last, tally.published, tally.is_excused) = (number, published, false);
                }
                _ => {}
            }
        });
        Reader { tally, _worker: worker }
    }

    /// Waits for a message that is published from now on, and gives the number of gaps so far.
    #[track_caller]
    fn expect_fresh(&self) -> usize {
        let since = Time::now();
        eventually("a fresh message", || {
            let tally = self.tally.lock().unwrap();
            assert_eq!(tally.faults, [""; 0], "stale, repeated, or lost with no gap");
            (tally.published > since).then_some(tally.gaps)
        })
    }
}

/// The robot is on hub 0 with hub 1 as its spare; its pilot is on hub 2.
struct Scene {
    far: Reader,
    helm: Reader,
    /// On hub 0.
    near: Reader,
    _publishers: [Worker; 2],
    fleet: Fleet,
}

impl Scene {
    fn start() -> Scene {
        let fleet = Fleet::start(3, 3, &["--shards", "1", "--http", "127.0.0.1:0"]);
        let hubs = fleet.hubs[..2].iter().map(|hub| hub.address.to_string()).collect();
        let robot = Credential { hubs, ..fleet.enroll("amr", Role::Robot) };
        // A loaded hub can lose the race to its spare.
        let on_first = || {
            eventually("hub 0", || {
                Some(connect(&robot))
                    .filter(|it| it.link().unwrap().path.remote == fleet.hubs[0].address)
            })
        };
        let pilot = fleet.client(2, "pilot", Role::Operator);
        let scene = Scene {
            far: Reader::start(fleet.client(2, "far", Role::Observer), LOG),
            near: Reader::start(fleet.client(0, "near", Role::Observer), LOG),
            helm: Reader::start(on_first(), COMMANDS),
            _publishers: [
                publish(on_first(), LOG, Qos::reliable()),
                publish(pilot, COMMANDS, Qos::command().ttl(COMMAND_TTL)),
            ],
            fleet,
        };
        scene.expect_flows();
        scene
    }

    #[track_caller]
    fn expect_flows(&self) -> usize {
        self.helm.expect_fresh();
        self.far.expect_fresh()
    }
}

fn http_get(hub: &HubProcess, path: &str) -> String {
    let address = logged(&hub.process, "http://", |letter| letter == '/' || letter.is_whitespace());
    let mut stream = std::net::TcpStream::connect(&address).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
#[ignore = "needs nats-server"]
fn the_loss_of_any_one_nats_server_loses_no_reliable_message() {
    let mut scene = Scene::start();
    scene.fleet.nats.servers[2].signal(Signal::STOP);
    assert_eq!(scene.expect_flows(), 0);
    scene.fleet.nats.kill(2);
    scene.fleet.nats.restart(2);
    scene.fleet.await_links();
    scene.fleet.nats.kill(0);
    assert_eq!(scene.expect_flows(), 0);
    scene.fleet.client(2, "newcomer", Role::Robot);
    assert_eq!((scene.expect_flows(), scene.near.expect_fresh()), (0, 0));
}

#[test]
#[ignore = "needs nats-server"]
fn clients_of_a_hub_that_dies_move_to_another() {
    let mut scene = Scene::start();
    scene.fleet.hubs[0].process.signal(Signal::KILL);
    let death = Instant::now();
    scene.expect_flows();
    println!("the flows were back after {:?}", death.elapsed());
    scene.fleet.hubs[0].restart();
    scene.fleet.await_links();
    scene.near.expect_fresh();
    scene.expect_flows();
}

#[test]
#[ignore = "needs nats-server"]
fn without_the_backbone_local_traffic_goes_on_and_the_hubs_rejoin_by_themselves() {
    let mut scene = Scene::start();
    let metrics = http_get(&scene.fleet.hubs[0], "/metrics");
    assert!(
        metrics.contains("flowhub_backbone_sharing 1")
            && metrics.contains("flowhub_peer_linked{node=\"3\"} 1")
    );
    (0..3).for_each(|server| scene.fleet.nats.kill(server));
    let hub = &scene.fleet.hubs[0];
    eventually("the status page", || {
        http_get(hub, "/api/overview").contains("NATS is down").then_some(())
    });
    let newcomer = hub.client("newcomer", Role::Robot);
    newcomer.publisher("state", Qos::telemetry()).unwrap();
    let status = await_status(hub, "the end of its links", |status| {
        scene.near.expect_fresh();
        status["peers"].as_array().unwrap().iter().all(|peer| peer["state"] == "lost")
    });
    assert!(status["queued_packets"].as_u64() < Some(100));

    (0..3).for_each(|server| scene.fleet.nats.restart(server));
    assert_eq!(scene.expect_flows(), 0);
    assert_eq!(scene.near.expect_fresh(), 0);
    scene.fleet.await_links();
}
