//! A robot, two dispatchers and a collector of faults. A mission goes on through a blackout, one
//! dispatcher stands in for the other, and a fault waits for the collector.
//!
//! Start `flowhub serve`, and then each of these in a terminal of its own:
//!
//! ```sh
//! cargo run --example dispatch robot
//! cargo run --example dispatch dispatcher
//! cargo run --example dispatch dispatcher
//! cargo run --example dispatch collector
//! flowhub call /fleet/send '{"metres": 20}' --timeout 10m
//! ```
//!
//! With no `FLOWHUB_CREDENTIAL` each borrows the local operator's, and the robot plays `amr-7`.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use flowhub::{
    Body, CallUpdate, Client, Credential, Error, PublishOptions, Qos, Request, Role, ServeMode,
    SubscribeOptions,
};
use serde_json::{Value, json};

/// How long the robot takes over a metre.
const STEP: Duration = Duration::from_millis(100);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let credential = Credential::discover().map_err(|error| error.to_string())?;
    let name = if credential.role == Role::Robot { &credential.name } else { "amr-7" };
    match std::env::args().nth(1).as_deref() {
        Some("robot") => robot(&Client::connect(&credential)?, name)?,
        Some("dispatcher") => dispatcher(&Client::connect(&credential)?)?,
        Some("collector") => collector(&Client::connect(&credential)?)?,
        _ => return Err("say which to run: robot, dispatcher or collector".into()),
    }
    Ok(())
}

/// Drives one mission at a time, and reports a fault for each that it cannot finish.
fn robot(client: &Client, name: &str) -> Result<(), Error> {
    let faults =
        client.publisher(&format!("/{name}/faults"), PublishOptions::new(Qos::stored()).json())?;
    let trips =
        client.publisher(&format!("/{name}/trips"), PublishOptions::new(Qos::reliable()).json())?;
    let missions = client.serve(&format!("/{name}/drive"))?;
    println!("{name} is ready");
    loop {
        let mission = missions.recv()?;
        let metres = mission.params["metres"].as_u64().unwrap_or(0);
        let mut driven = 0;
        // A caller that is only away for a while does not end the mission.
        while driven < metres && !mission.wait_ended(STEP) {
            driven += 1;
            _ = mission.progress(json!({ "metres_left": metres - driven }));
        }
        trips.publish(json!({ "metres": driven }).to_string())?;
        if driven == metres {
            _ = mission.reply(json!({ "arrived": name }));
        } else {
            let fault = json!({ "fault": "stopped on the way", "caller": mission.caller_state() });
            faults.publish(fault.to_string())?;
        }
    }
}

/// The first dispatcher takes the orders, and the other stands by. Both share the robots' trips.
fn dispatcher(client: &Client) -> Result<(), Error> {
    let trips = client.subscribe_with("/*/trips", SubscribeOptions::new().group("dispatch"))?;
    thread::spawn(move || {
        while let Ok(trip) = trips.recv() {
            println!("{} drove {}", trip.flow.name, String::from_utf8_lossy(&trip.payload));
        }
    });

    let presence = client.subscribe("/presence/*")?;
    let unreachable = Arc::new(Mutex::new(BTreeSet::new()));
    let known = unreachable.clone();
    thread::spawn(move || {
        while let Ok(message) = presence.recv() {
            let report: Value = serde_json::from_slice(&message.payload).unwrap_or_default();
            let name = report["name"].as_str().unwrap_or_default().to_owned();
            match report["online"] == true && report["degraded"] != true {
                true => known.lock().unwrap().remove(&name),
                false => known.lock().unwrap().insert(name),
            };
        }
    });

    let orders = client.serve_as("/fleet/send", ServeMode::Standby)?;
    println!("waiting for orders");
    loop {
        let order = orders.recv()?;
        let robot = order.params["robot"].as_str().unwrap_or("amr-7").to_owned();
        if unreachable.lock().unwrap().contains(&robot) {
            order.fail(format!("{robot} is out of reach, so send another"));
            continue;
        }
        println!("sending {robot}");
        let client = client.clone();
        thread::spawn(move || match follow(&client, &robot, &order) {
            Ok(result) => _ = order.reply_with(result),
            Err(error) => order.fail(error),
        });
    }
}

/// Passes the robot's progress on. Returning early drops the call, which cancels the mission.
fn follow(client: &Client, robot: &str, order: &Request) -> Result<Body, Error> {
    let mission =
        client.start_call(&format!("/{robot}/drive"), order.params.clone(), order.time_left())?;
    while !order.caller_state().has_ended() {
        match mission.next_timeout(STEP) {
            Ok(CallUpdate::Progress(progress)) => order.progress(progress)?,
            Ok(CallUpdate::Done(result)) => return Ok(result),
            Err(Error::Timeout) => {}
            Err(error) => return Err(error),
        }
    }
    Err(Error::Closed)
}

/// Gets every fault, also those from while it was not running.
fn collector(client: &Client) -> Result<(), Error> {
    let faults =
        client.subscribe_with("/*/faults", SubscribeOptions::new().durable("collector"))?;
    loop {
        // Asking for the next tells the hub that the one before is dealt with.
        let fault = faults.recv()?;
        println!("{}: {}", fault.flow.name, String::from_utf8_lossy(&fault.payload));
    }
}
