//! A robot that reports its odometry, obeys only fresh commands, and has an emergency stop.
//!
//! Start `flowhub serve`, then `cargo run --example robot` and `cargo run --example console`.
//! With no `FLOWHUB_CREDENTIAL` it borrows the local operator's, and plays the robot `amr-7`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use flowhub::{Client, Credential, Drive, PublishOptions, Qos, Role};
use serde_json::{Value, json};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let credential = Credential::discover().map_err(|error| error.to_string())?;
    let name = if credential.role == Role::Robot { &credential.name } else { "amr-7" };
    // `start` does not wait for the hub: the flows begin whenever it is there.
    let client = Client::start(&credential)?;
    let telemetry = PublishOptions::new(Qos::telemetry()).json();
    let odometry = client.publisher(&format!("/{name}/odometry"), telemetry)?;
    let commands = client.commands(&format!("/{name}/cmd_vel"))?;
    let service = client.serve(&format!("/{name}/emergency_stop"))?;

    // Events say why commands do not come: a silent hub, or a path that is too slow for the TTL.
    let watched = client.clone();
    std::thread::spawn(move || {
        while let Ok(event) = watched.next_event() {
            eprintln!("{event}");
        }
    });

    // It holds until the robot restarts.
    let emergency = Arc::new(AtomicBool::new(false));
    let trip = emergency.clone();
    std::thread::spawn(move || {
        while let Ok(request) = service.recv() {
            trip.store(true, Relaxed);
            _ = request.reply(json!({ "stopped": true }));
        }
    });

    let (mut x, mut last_turn, mut speed, mut last_status) = (0.0, Instant::now(), 0.0, None);
    loop {
        // This returns at least every 250 ms, whatever becomes of the console or the hub.
        let drive = commands.recv();
        x += speed * std::mem::replace(&mut last_turn, Instant::now()).elapsed().as_secs_f64();
        let status;
        (speed, status) = match drive {
            _ if emergency.load(Relaxed) => (0.0, "stopped: emergency stop".into()),
            Drive::Stop(reason) => (0.0, format!("stopped: {reason:?}")),
            Drive::Command(command) => {
                let twist: Value = serde_json::from_slice(&command.payload).unwrap_or_default();
                let speed = twist["speed"].as_f64().unwrap_or(0.0).clamp(-1.0, 1.0);
                (speed, format!("driven by {}", command.flow.publisher))
            }
        };
        if last_status.as_ref() != Some(&status) {
            println!("{}", last_status.insert(status));
        }
        odometry.publish(json!({ "x": x, "speed": speed }).to_string())?;
    }
}
