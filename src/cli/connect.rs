//! How the client commands reach a hub.

use std::time::{Duration, Instant};

use super::{Globals, terminal};
use crate::flow::name::Pattern;
use crate::{Client, Event, Farewell};

/// How soon the credential is read again while no hub answers.
const RELOAD_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct HubWait {
    /// How long to wait for a hub to answer
    #[arg(long, env = "FLOWHUB_WAIT", value_name = "D", default_value = "4s")]
    #[arg(value_parser = crate::units::parse_duration)]
    pub wait: Duration,
}

/// A hub that is only just starting has yet to write the local credential, or its address into it.
pub fn connect(globals: &Globals, hub_wait: &HubWait) -> anyhow::Result<Client> {
    let started = Instant::now();
    let mut current = None;
    loop {
        let is_last = started.elapsed() + RELOAD_INTERVAL >= hub_wait.wait;
        let credential = match globals.credential() {
            Ok(credential) => credential,
            Err(error) if is_last || !is_missing_local(&error) => return Err(error),
            Err(_) => {
                std::thread::sleep(RELOAD_INTERVAL);
                continue;
            }
        };
        let client = match current.take().filter(|(hubs, _)| *hubs == credential.hubs) {
            Some((_, client)) => client,
            None => Client::start(&credential)?,
        };
        match client.wait_connected(RELOAD_INTERVAL) {
            Ok(()) => return Ok(client),
            Err(_) if !is_last && !client.is_refused_everywhere() => {
                current = Some((credential.hubs, client))
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// The name or pattern as the hub takes it, so that notes show where a relative one lies.
pub fn full_name(client: &Client, name: &str) -> anyhow::Result<String> {
    Ok(Pattern::resolve(name, &client.name())?.to_string())
}

fn is_missing_local(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(crate::CredentialError::NoLocal { .. }))
}

/// Tells of each later change in the connection on stderr, until the client is closed.
pub fn report_events(client: &Client) {
    while client.try_next_event().is_some_and(|event| !matches!(event, Event::Connected(_))) {}
    let client = client.clone();
    std::thread::spawn(move || {
        let events = std::iter::from_fn(|| client.next_event().ok());
        events
            .filter(|event| *event != Event::Disconnected(Farewell::Done))
            .for_each(terminal::note);
    });
}

/// Lets Ctrl-C and its like say farewell to the hub, so that others learn of it at once.
pub fn close_on_signal(client: &Client) -> anyhow::Result<()> {
    let client = client.clone();
    Ok(super::interrupt::on_stop_signal(move |number| {
        // The main thread may be blocked on stdin or stdout, and is kept from reporting the close.
        let _quiet = std::io::stderr().lock();
        _ = client.close();
        std::process::exit(128 + number);
    })?)
}
