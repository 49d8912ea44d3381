//! Looks up one of a hub's names. It can block for as long as the resolver likes.

use std::net::{SocketAddr, ToSocketAddrs};

/// Takes `host:port`, or `[address%interface]:port`. An interface is looked up like a name, since
/// it may come late, and has another number each time that it is plugged in.
pub fn look_up(hub: &str) -> Result<Vec<SocketAddr>, String> {
    let parts = hub.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port): (&str, u16) = parts.ok_or("it has no port")?;
    let host = host.trim_matches(['[', ']']);
    match ((host, port).to_socket_addrs(), host.split_once('%')) {
        (Ok(addresses), _) => Ok(addresses.collect()),
        (Err(_), Some((_, interface))) => Err(format!("this machine has no interface {interface}")),
        (Err(error), None) => {
            let text = error.to_string();
            Err(text.trim_start_matches("failed to lookup address information: ").into())
        }
    }
}
