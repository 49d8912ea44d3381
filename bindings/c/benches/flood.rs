//! `flood.c` in Rust: `flood BYTES MESSAGES AT_ONCE`

use std::error::Error;
use std::time::{Duration, Instant};

use flowhub::{Batch, Client, Credential, Qos};

fn main() -> Result<(), Box<dyn Error>> {
    let numbers: Result<Vec<usize>, _> = std::env::args().skip(1).map(|it| it.parse()).collect();
    let [bytes @ (1..), messages, at_once @ (1..)] = numbers?[..] else {
        return Err("usage: flood BYTES MESSAGES AT_ONCE".into());
    };
    let (calls, credential) = (messages / at_once, Credential::discover()?);
    let (robot, console) = (Client::connect(&credential)?, Client::connect(&credential)?);
    let subscriber = console.subscribe("flood")?;
    let publisher = robot.publisher("flood", Qos::reliable())?;
    publisher.wait_subscribed(Duration::from_secs(60))?;

    let started = Instant::now();
    let thread = std::thread::spawn(move || {
        let payload = vec![0; bytes];
        let payloads = vec![&payload[..]; at_once];
        (0..calls).try_for_each(|_| match at_once {
            1 => publisher.publish(&payload),
            _ => publisher.publish_many(&payloads),
        })
    });
    let (mut batch, mut left) = (Batch::new(at_once), calls * at_once * bytes);
    while left > 0 {
        left -= if at_once == 1 {
            subscriber.recv()?.payload.len()
        } else {
            subscriber.recv_many(&mut batch)?;
            batch.iter().map(|message| message.payload.len()).sum()
        };
    }
    println!("{:.0}", (calls * at_once) as f64 / started.elapsed().as_secs_f64());
    Ok(thread.join().expect("it does not panic")?)
}
