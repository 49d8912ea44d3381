//! Hub addresses as people type them. Host names are resolved only when connecting.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

/// Where a hub listens unless told otherwise.
pub const DEFAULT_HUB: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6470);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("write a hub's address as HOST:PORT, such as 192.0.2.1:6470 or [2001:db8::1]:6470")]
    Malformed,
    #[error("a wildcard address or port 0 is for listening; give the address that clients call")]
    Wildcard,
}

/// Gives `host:port`, with the default port if there is none.
pub fn parse_hub(text: &str) -> Result<String, AddressError> {
    let text = text.trim();
    let has_port = text.rsplit(']').next().is_some_and(|tail| tail.contains(':'));
    let address = match text.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, DEFAULT_HUB.port()).to_string(),
        Err(_) if has_port => text.to_owned(),
        Err(_) => format!("{text}:{}", DEFAULT_HUB.port()),
    };
    let (wildcard_host, port) = match address.parse::<SocketAddr>() {
        Ok(socket) => (socket.ip().is_unspecified(), socket.port()),
        Err(_) => (false, port_after_host_name(&address).ok_or(AddressError::Malformed)?),
    };
    if wildcard_host || port == 0 { Err(AddressError::Wildcard) } else { Ok(address) }
}

/// Parses a comma-separated list.
pub fn parse_hubs(text: &str) -> Result<Vec<String>, AddressError> {
    text.split(',').map(parse_hub).collect()
}

fn port_after_host_name(address: &str) -> Option<u16> {
    let (host, port) = address.split_once(':')?;
    // With no letter it is a mistyped IP address or a bare port, which a resolver would accept.
    let is_name = host.bytes().any(|byte| byte.is_ascii_alphabetic())
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    port.parse().ok().filter(|_| is_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_gain_the_default_port() {
        let hubs = parse_hubs("hub.example, 192.0.2.1 ,::1,[::1],[::1]:7,localhost:8").unwrap();
        assert_eq!(
            hubs.join(" "),
            "hub.example:6470 192.0.2.1:6470 [::1]:6470 [::1]:6470 [::1]:7 localhost:8"
        );
    }

    #[test]
    fn what_cannot_be_called_is_refused() {
        for text in ["", "6470", ":6470", "a:", "a:65536", "udp://a:1", "192.0.2:1", "a b"] {
            assert_eq!(parse_hub(text), Err(AddressError::Malformed), "{text}");
        }
        for text in ["0.0.0.0", "[::]:6470", "localhost:0"] {
            assert_eq!(parse_hub(text), Err(AddressError::Wildcard), "{text}");
        }
    }
}
