//! A console that shows which robots are there, drives one, and stops it when Enter is pressed.
//!
//! Start `flowhub serve`, then `cargo run --example robot` and `cargo run --example console`.
//! An argument names a robot other than `amr-7`.

use std::thread;
use std::time::Duration;

use flowhub::{Client, Credential, PublishOptions, Qos, SubscribeOptions};
use serde_json::{Value, json};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let robot = std::env::args().nth(1).unwrap_or("amr-7".into());
    let credential = Credential::discover().map_err(|error| error.to_string())?;
    let client = Client::connect(&credential).map_err(|error| error.to_string())?;

    // Among the events is a warning if the path to the robot is too slow for the commands' TTL.
    let watched = client.clone();
    thread::spawn(move || {
        while let Ok(event) = watched.next_event() {
            eprintln!("{event}");
        }
    });

    // Presence is latched, so robots that are already there are reported too.
    let presence = client.subscribe("/presence/*")?;
    thread::spawn(move || {
        while let Ok(message) = presence.recv() {
            let report: Value = serde_json::from_slice(&message.payload).unwrap_or_default();
            let state = match (report["online"] == true, report["degraded"] == true) {
                (true, false) => "online",
                (true, true) => "out of reach",
                (false, _) => "offline",
            };
            println!("{} is {state}", report["name"].as_str().unwrap_or_default());
        }
    });

    let once_a_second = SubscribeOptions::new().max_rate(1.0);
    let odometry = client.subscribe_with(&format!("/{robot}/odometry"), once_a_second)?;
    let name = robot.clone();
    thread::spawn(move || {
        while let Ok(message) = odometry.recv() {
            let pose: Value = serde_json::from_slice(&message.payload).unwrap_or_default();
            println!("{name} is at x = {:.2} m", pose["x"].as_f64().unwrap_or(f64::NAN));
        }
    });

    // The robot moves only while these keep coming.
    let options = PublishOptions::new(Qos::command()).json();
    let commands = client.publisher(&format!("/{robot}/cmd_vel"), options)?;
    thread::spawn(move || {
        while commands.publish(json!({ "speed": 0.5 }).to_string()).is_ok() {
            thread::sleep(Duration::from_millis(50));
        }
    });

    println!("driving {robot}; press Enter for an emergency stop");
    std::io::stdin().read_line(&mut String::new())?;
    let stop = format!("/{robot}/emergency_stop");
    println!("emergency stop: {}", client.call(&stop, json!({}), Duration::from_secs(5))?);
    Ok(client.close()?)
}
