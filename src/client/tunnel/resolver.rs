//! The last addresses of each host that a client's tunnels call. The resolver is often lost with
//! the path that made a tunnel necessary.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::client::embed::lock;
use crate::client::lookup::look_up;
use crate::websocket::OPENING_TIME;

/// How long a lookup is awaited when there are addresses from an earlier one.
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Resolver {
    /// By `HOST:PORT`. They are those of the client's list, or its proxy.
    hosts: Mutex<HashMap<String, Host>>,
    lookup_ended: Condvar,
}

#[derive(Default)]
struct Host {
    addresses: Vec<SocketAddr>,
    failure: Option<String>,
    is_running: bool,
}

impl Resolver {
    /// Starts a lookup, unless one is running or none is needed.
    pub fn refresh(self: &Arc<Self>, authority: &str) {
        let mut hosts = lock(&self.hosts);
        let host = hosts.entry(authority.into()).or_default();
        if let Ok(address) = authority.parse() {
            host.addresses = vec![address];
        } else if !host.is_running {
            let (resolver, authority) = (self.clone(), authority.to_owned());
            let thread = std::thread::Builder::new().name("flowhub-resolve".into());
            let started = thread.spawn(move || resolver.finish(&authority, look_up(&authority)));
            host.is_running = started.is_ok();
            host.failure = started.err().map(|error| error.to_string());
        }
    }

    /// Blocks. Gives the last addresses if the lookup fails or is slow.
    pub fn addresses(self: &Arc<Self>, authority: &str) -> io::Result<Vec<SocketAddr>> {
        self.refresh(authority);
        let hosts = lock(&self.hosts);
        let patience = if hosts[authority].addresses.is_empty() { OPENING_TIME } else { PATIENCE };
        let waited =
            self.lookup_ended.wait_timeout_while(hosts, patience, |it| it[authority].is_running);
        let (hosts, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let Host { addresses, failure, .. } = &hosts[authority];
        if addresses.is_empty() {
            let cause = failure.as_deref().unwrap_or("the resolver has not answered");
            return Err(io::Error::other(format!("cannot resolve it: {cause}")));
        }
        Ok(addresses.clone())
    }

    fn finish(&self, authority: &str, found: Result<Vec<SocketAddr>, String>) {
        let mut hosts = lock(&self.hosts);
        let host = hosts.get_mut(authority).expect("none is ever removed");
        host.is_running = false;
        match found {
            Ok(addresses) => host.addresses = addresses,
            Err(cause) => host.failure = Some(cause),
        }
        self.lookup_ended.notify_all();
    }
}
