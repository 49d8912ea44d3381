//! Hub addresses as people type them. Host names are resolved only when connecting.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::websocket::{Url, UrlError};

/// Where a hub listens unless told otherwise.
pub const DEFAULT_HUB: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 6470);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("write a hub's address as HOST:PORT, such as 192.0.2.1:6470 or [2001:db8::1]:6470")]
    Malformed,
    #[error("a wildcard address or port 0 is for listening; give the address that clients call")]
    Wildcard,
    #[error("only a link-local address takes an interface, as in [fe80::1%eth0]:6470")]
    Interface,
    #[error(transparent)]
    WebSocket(#[from] UrlError),
}

/// Gives `host:port`, with the default port if there is none, or else a WebSocket URL.
pub fn parse_hub(text: &str) -> Result<String, AddressError> {
    let text = text.trim();
    if Url::is_meant(text) {
        let url: Url = text.parse()?;
        return if url.is_wildcard() { Err(AddressError::Wildcard) } else { Ok(url.to_string()) };
    }
    if let Some((address, zone)) = text.split_once('%') {
        return parse_link_local(address, zone);
    }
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

/// Takes what stands before and after the `%` of `fe80::1%eth0` or `[fe80::1%eth0]:6470`.
fn parse_link_local(address: &str, zone: &str) -> Result<String, AddressError> {
    let (address, (interface, port)) = match address.strip_prefix('[') {
        Some(address) => (address, zone.split_once(']').ok_or(AddressError::Interface)?),
        None => (address, (zone, "")),
    };
    let is_name = !interface.is_empty()
        && interface.bytes().all(|byte| byte.is_ascii_graphic() && !b":[]%".contains(&byte));
    let ip = address.parse::<Ipv6Addr>().ok().filter(|ip| ip.is_unicast_link_local() && is_name);
    let ip = ip.ok_or(AddressError::Interface)?;
    let socket: Result<SocketAddr, _> = parse_hub(&format!("[{ip}]{port}"))?.parse();
    Ok(format!("[{ip}%{interface}]:{}", socket.map_err(|_| AddressError::Malformed)?.port()))
}

fn port_after_host_name(address: &str) -> Option<u16> {
    let (host, port) = address.split_once(':')?;
    port.parse().ok().filter(|_| crate::net::is_host_name(host))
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
    fn a_link_local_address_takes_an_interface() {
        let hubs = parse_hubs("fe80::1%usb0,[fe80::1%eth0.5],[FE80::1%usb0]:7,fe80::1%3").unwrap();
        assert_eq!(
            hubs.join(" "),
            "[fe80::1%usb0]:6470 [fe80::1%eth0.5]:6470 [fe80::1%usb0]:7 [fe80::1%3]:6470"
        );
        for text in ["fe80::1%", "fe80::1%usb0:7", "[fe80::1%usb0", "10.0.0.1%usb0", "[::1%lo]"] {
            assert_eq!(parse_hub(text), Err(AddressError::Interface), "{text}");
        }
        assert_eq!(parse_hub("[fe80::1%usb0]7"), Err(AddressError::Malformed));
    }

    #[test]
    fn what_cannot_be_called_is_refused() {
        for text in ["", "6470", ":6470", "a:", "a:65536", "udp://a:1", "192.0.2:1", "a b"] {
            assert_eq!(parse_hub(text), Err(AddressError::Malformed), "{text}");
        }
        for text in ["0.0.0.0", "[::]:6470", "localhost:0", "ws://0.0.0.0:80"] {
            assert_eq!(parse_hub(text), Err(AddressError::Wildcard), "{text}");
        }
    }
}
