//! What a running hub owes to whoever started it: signals obeyed, and systemd kept informed.

use std::path::PathBuf;

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::config::ConfigFile;
use crate::engine::Hub;

pub struct Supervisor {
    file: Option<PathBuf>,
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Supervisor {
    /// Comes before the hub starts, so that no signal finds it without a handler.
    pub fn new(file: Option<PathBuf>) -> std::io::Result<Supervisor> {
        Ok(Supervisor {
            file,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    /// Returns when the hub is to stop.
    pub async fn run(mut self, hub: &Hub, settings: impl Fn() -> anyhow::Result<ConfigFile>) {
        let address = hub.address();
        if address.ip().is_loopback() {
            tracing::info!(
                "only this machine can connect; to serve a LAN, start with --listen 0.0.0.0:{} \
                 and then give each robot a file from `flowhub enroll NAME --out FILE`",
                address.port()
            );
        }
        notify(&[NotifyState::Ready]);
        loop {
            tokio::select! {
                _ = self.terminate.recv() => break,
                _ = self.interrupt.recv() => break,
                _ = self.hang_up.recv() => {
                    if let (Some(_), Err(error)) = (&self.file, settings()) {
                        tracing::error!("the running settings stay in force: {error:#}");
                    }
                }
            }
        }
        notify(&[NotifyState::Stopping]);
        tracing::info!("shutting down: delivering what is held, and telling clients");
    }
}

/// Does nothing unless systemd has asked for it.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd at NOTIFY_SOCKET: {error}");
    }
}
