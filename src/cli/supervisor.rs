//! What a running hub owes to whoever started it: signals obeyed, and systemd kept informed.

use std::future::pending;

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::config::ConfigFile;
use crate::hub::Closed;
use crate::hub::history::{HUB, Kind, Record};
use crate::registry::StateDir;
use crate::server::Hub;

pub struct Supervisor {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Supervisor {
    /// Comes before the hub starts, so that no signal finds it without a handler.
    pub fn new() -> std::io::Result<Supervisor> {
        // Once caught, a limit on file sizes is a full disk and not the end of the hub.
        drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
        Ok(Supervisor {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    /// Returns when the hub is to stop. `started` is what it was started from.
    pub async fn run(mut self, hub: &Hub, state: &StateDir, started: &ConfigFile) {
        let address = hub.address();
        if address.ip().is_loopback() {
            tracing::info!(
                "only this machine can connect; to serve a LAN, start with --listen 0.0.0.0:{} \
                 and then give each robot a file from `flowhub enroll NAME --out FILE`",
                address.port()
            );
        }
        let serving = format!("listening on {address}");
        notify(&[NotifyState::Ready, NotifyState::Status(&serving)]);
        let reloads = async {
            while self.hang_up.recv().await.is_some() {
                let now = NotifyState::monotonic_usec_now();
                notify(&[NotifyState::Reloading].into_iter().chain(now).collect::<Vec<_>>());
                let outcome = reload(hub, state, started).await;
                let event = Record::new(Kind::Reload, HUB);
                hub.record(match &outcome {
                    Ok(()) => event.because("ok"),
                    Err(problem) => event.because("failed").saying(problem),
                });
                let status = outcome.err().unwrap_or_else(|| serving.clone());
                notify(&[NotifyState::Ready, NotifyState::Status(&status)]);
            }
        };
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
            () = reloads => {}
            () = feed_watchdog(hub) => {}
        }
        notify(&[NotifyState::Stopping]);
        tracing::info!("shutting down: delivering what is held, and telling clients");
    }
}

/// The error is one line for `systemctl status`.
async fn reload(hub: &Hub, state: &StateDir, started: &ConfigFile) -> Result<(), String> {
    if hub.certificate().is_none() && started.path().is_none() {
        tracing::warn!("SIGHUP: there is nothing to reload, since no --config was given");
    }
    reload_certificate(hub).and(reload_rules(hub, state, started).await)
}

fn reload_certificate(hub: &Hub) -> Result<(), String> {
    let Some(certificate) = hub.certificate() else { return Ok(()) };
    certificate.reload().map_err(|error| not_reloaded(error.into()))?;
    tracing::info!("reloaded the certificate");
    Ok(())
}

fn not_reloaded(error: anyhow::Error) -> String {
    let problem = super::terminal::safe(&error.to_string()).into_owned();
    tracing::error!("not reloaded, so the running settings stay in force: {problem}");
    format!("the last reload failed: {problem}")
}

async fn reload_rules(hub: &Hub, state: &StateDir, started: &ConfigFile) -> Result<(), String> {
    let Some(path) = started.path() else { return Ok(()) };
    let file = ConfigFile::load(path).map_err(anyhow::Error::from);
    let file = file.and_then(|file| super::spelling::adopt_rules(&file, state).map(|()| file));
    let file = file.map_err(not_reloaded)?;
    for key in started.changes_that_need_a_restart(&file) {
        tracing::warn!("`{key}` has changed, and takes effect only at the next start");
    }
    let Closed { publications, subscriptions, deliveries, services } =
        hub.set_rules(file.rules().into()).await;
    tracing::info!(
        "reloaded {path:?}, which closed {publications} publications, {subscriptions} \
         subscriptions, {deliveries} deliveries and {services} services"
    );
    Ok(())
}

/// A thread that hangs stops this, and systemd then restarts the hub. It never returns.
async fn feed_watchdog(hub: &Hub) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return pending().await };
    loop {
        hub.ping_threads().await;
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 4).await;
    }
}

/// Does nothing unless systemd has asked for it.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd at NOTIFY_SOCKET: {error}");
    }
}
