//! The trial of stored flows in which real hubs, publishers and subscribers get SIGKILL.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use flowhub::{Credential, Role};
use serde_json::Value;

use crate::process::{HubProcess, Process, Signal, eventually, flowhub};

const ROUNDS: usize = 9;
const LINES: usize = 600;

/// Each round publishes a batch, and meanwhile kills a hub, the publisher or the subscriber. Every
/// batch whose publisher has succeeded must reach the named subscription whole and in order, and any
/// other must as far as it goes. With several hubs, each program starts on another than the last.
pub fn survive_kills(hubs: &mut [HubProcess], enroll: impl Fn(&str, Role) -> Credential) {
    let directory = tempfile::tempdir().unwrap();
    let addresses = Vec::from_iter(hubs.iter().map(|hub| hub.address.to_string()));
    let [robot, desk] = [enroll("amr", Role::Robot), enroll("desk", Role::Observer)];
    let start = |credential: &Credential, round: usize, words: &str| {
        let mut hubs = addresses.clone();
        hubs.rotate_left(round % addresses.len());
        let path = directory.path().join(format!("{}-{round}.toml", credential.name));
        _ = Credential { hubs, ..credential.clone() }.save(&path);
        run(directory.path(), words, &path)
    };
    let subscribe = |round| start(&desk, round, "sub /*/faults --durable log --json");
    let (mut subscriber, mut printed, mut confirmed) = (subscribe(0), String::new(), Vec::new());
    for round in 0..ROUNDS {
        let mut publisher = start(&robot, round, "pub faults --stored --rate 2000");
        publisher.write(String::from_iter((0..LINES).map(|line| format!("{round} {line}\n"))));
        publisher.close_stdin();
        subscriber.wait_for_stdout(&format!("\"{round} 0\""));
        std::thread::sleep(Duration::from_millis(23 * round as u64));
        match round % 3 {
            0 => {
                let hub = &mut hubs[round / 3 % addresses.len()];
                hub.process.signal(Signal::KILL);
                hub.restart();
            }
            1 => {
                subscriber.signal(Signal::KILL);
                printed += whole_lines(&String::from_utf8_lossy(&subscriber.finish().stdout));
                subscriber = subscribe(round);
            }
            _ => continue,
        }
        publisher.finish().success();
        confirmed.push(round);
        // A confirmation must hold even if the hub dies the moment after it.
        if round % 3 == 1 {
            let hub = &mut hubs[round % addresses.len()];
            hub.process.signal(Signal::KILL);
            hub.restart();
        }
    }
    start(&robot, ROUNDS, "pub faults --stored end").finish().success();
    eventually("the last message", || subscriber.stdout().contains("\"end\"").then_some(()));
    printed += whole_lines(&subscriber.stdout());

    let mut by_position = BTreeMap::new();
    for line in printed.lines() {
        let message: Value = serde_json::from_str(line).unwrap();
        let (position, payload) = (message["position"].as_u64().unwrap(), &message["payload"]);
        let is_new = by_position.last_key_value().is_none_or(|(last, _)| *last < position);
        let earlier = by_position.insert(position, payload.as_str().unwrap().to_owned());
        assert!(is_new || earlier.is_some_and(|it| it == *payload), "{line} is out of place");
    }
    for round in 0..ROUNDS {
        let prefix = format!("{round} ");
        let lines = by_position.values().filter_map(|it| it.strip_prefix(&prefix)?.parse().ok());
        let lines: Vec<usize> = lines.collect();
        let count = if confirmed.contains(&round) { LINES } else { lines.len() };
        assert_eq!(lines, Vec::from_iter(0..count), "round {round}");
    }
}

fn run(directory: &Path, words: &str, credential: &Path) -> Process {
    let mut command = flowhub(directory, &Vec::from_iter(words.split(' ')));
    command.arg("--credential").arg(credential);
    Process::start(command)
}

fn whole_lines(text: &str) -> &str {
    &text[..text.rfind('\n').map_or(0, |end| end + 1)]
}
