//! From the address that a hub listens on to the addresses that clients can call.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::websocket::Url;

/// For a client on this machine.
pub(super) fn local(listen: SocketAddr) -> Vec<String> {
    let at = |ip: IpAddr| SocketAddr::new(ip, listen.port()).to_string();
    let (v4, v6) = (at(Ipv4Addr::LOCALHOST.into()), at(Ipv6Addr::LOCALHOST.into()));
    match listen.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => vec![v4],
        // A container may be able to bind `[::]` and yet have no `::1`.
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => vec![v6, v4],
        _ => vec![listen.to_string()],
    }
}

/// For a client that may be elsewhere.
pub(super) fn remote(listen: SocketAddr) -> io::Result<Vec<String>> {
    if !listen.ip().is_unspecified() {
        return Ok(vec![listen.to_string()]);
    }
    let interfaces = if_addrs::get_if_addrs()?;
    let running = interfaces.iter().filter(|interface| interface.is_oper_up());
    Ok(behind_wildcard(listen, running.map(|interface| interface.ip()).collect()))
}

/// The same without the port.
pub fn ips(listen: SocketAddr) -> io::Result<Vec<IpAddr>> {
    Ok(remote(listen)?.iter().flat_map(|it| it.parse()).map(|it: SocketAddr| it.ip()).collect())
}

/// The same for a URL, whose host may be a wildcard.
pub(super) fn remote_urls(url: Url) -> io::Result<Vec<String>> {
    let Ok(ip) = url.host.parse() else { return Ok(vec![url.to_string()]) };
    let at = |ip: IpAddr| Url { host: ip.to_string(), ..url.clone() }.to_string();
    Ok(ips(SocketAddr::new(ip, url.port))?.into_iter().map(at).collect())
}

fn behind_wildcard(listen: SocketAddr, mut ips: Vec<IpAddr>) -> Vec<String> {
    ips.retain(|ip| match ip {
        // An IPv6 wildcard takes IPv4 too.
        IpAddr::V4(ip) => !ip.is_loopback(),
        // A link-local address needs the caller's own interface number.
        IpAddr::V6(ip) => listen.is_ipv6() && !ip.is_loopback() && !ip.is_unicast_link_local(),
    });
    if ips.is_empty() {
        return local(listen);
    }
    ips.into_iter().map(|ip| SocketAddr::new(ip, listen.port()).to_string()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_the_addresses_that_others_can_call() {
        let ips = ["127.0.0.1", "::1", "fe80::1", "192.0.2.1", "2001:db8::1"];
        let ips = ips.map(|ip| ip.parse().unwrap());
        let hubs = |listen: &str, ips: &[_]| behind_wildcard(listen.parse().unwrap(), ips.into());
        assert_eq!(hubs("0.0.0.0:7", &ips), ["192.0.2.1:7"]);
        assert_eq!(hubs("[::]:7", &ips), ["192.0.2.1:7", "[2001:db8::1]:7"]);
        assert_eq!(hubs("[::]:7", &ips[..3]), ["[::1]:7", "127.0.0.1:7"]);
    }
}
