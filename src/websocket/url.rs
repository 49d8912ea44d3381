//! A hub's `ws://` or `wss://` address.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use tungstenite::http::Uri;

#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Url {
    pub is_tls: bool,
    /// An IPv6 address has no brackets here.
    pub host: String,
    pub port: u16,
    /// With any query. The hub ignores it, and a reverse proxy may route by it.
    pub path: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a WebSocket address as ws:// or wss:// and HOST[:PORT][/PATH]")]
pub struct UrlError;

impl Url {
    pub fn new(is_tls: bool, host: impl ToString, port: u16) -> Url {
        Url { is_tls, host: host.to_string(), port, path: "/".into() }
    }

    /// Whether `text` has one of the two schemes, whatever follows.
    pub fn is_meant(text: &str) -> bool {
        let scheme = text.trim_start().split_once("://").map(|(scheme, _)| scheme);
        scheme.is_some_and(|it| it.eq_ignore_ascii_case("ws") || it.eq_ignore_ascii_case("wss"))
    }

    /// Whether it could only be listened on.
    pub fn is_wildcard(&self) -> bool {
        self.port == 0 || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
    }

    /// `HOST:PORT`
    pub fn authority(&self) -> String {
        format!("{}:{}", self.bracketed_host(), self.port)
    }

    fn bracketed_host(&self) -> String {
        if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() }
    }
}

fn default_port(is_tls: bool) -> u16 {
    if is_tls { 443 } else { 80 }
}

impl FromStr for Url {
    type Err = UrlError;

    fn from_str(text: &str) -> Result<Url, UrlError> {
        let uri: Uri = text.trim().parse().ok().filter(|_| Url::is_meant(text)).ok_or(UrlError)?;
        let is_tls = uri.scheme_str().is_some_and(|scheme| scheme.eq_ignore_ascii_case("wss"));
        let authority = uri.authority().ok_or(UrlError)?;
        // This also turns away a user name, which `Uri` takes and no one would be given.
        let port = match authority.as_str().strip_prefix(authority.host()).ok_or(UrlError)? {
            "" => default_port(is_tls),
            rest => rest.strip_prefix(':').and_then(|port| port.parse().ok()).ok_or(UrlError)?,
        };
        let host = authority.host().trim_matches(['[', ']']);
        let is_valid = match authority.host().starts_with('[') {
            true => host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok()),
            false => host.parse::<IpAddr>().is_ok() || crate::net::is_host_name(host),
        };
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let path = format!("{}{query}", uri.path());
        is_valid.then(|| Url { is_tls, host: host.into(), port, path }).ok_or(UrlError)
    }
}

impl TryFrom<String> for Url {
    type Error = UrlError;

    fn try_from(text: String) -> Result<Url, UrlError> {
        text.parse()
    }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_tls { "wss" } else { "ws" };
        let has_default_port = self.port == default_port(self.is_tls);
        let authority = if has_default_port { self.bracketed_host() } else { self.authority() };
        let path = if self.path == "/" { "" } else { &self.path };
        write!(formatter, "{scheme}://{authority}{path}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_written_in_one_way() {
        for (typed, written, authority) in [
            ("ws://hub.example", "ws://hub.example", "hub.example:80"),
            (" WSS://hub.example:443/ ", "wss://hub.example", "hub.example:443"),
            ("wss://192.0.2.1:80/a/b?c=d", "wss://192.0.2.1:80/a/b?c=d", "192.0.2.1:80"),
            ("ws://hub?c", "ws://hub/?c", "hub:80"),
            ("ws://[::1]:7", "ws://[::1]:7", "[::1]:7"),
            ("ws://[fe80::1%eth0]", "ws://[fe80::1%eth0]", "[fe80::1%eth0]:80"),
        ] {
            let url: Url = typed.parse().unwrap();
            assert_eq!((&*url.to_string(), &*url.authority()), (written, authority));
            assert_eq!(written.parse(), Ok(url));
        }
    }

    #[test]
    fn what_cannot_be_called_is_refused() {
        let tails = ["", ":80", "a:", "a:65536", "a:b", "u@a", "a@a", "a b", "::1", "[a]", "6470"];
        for tail in tails.into_iter().chain(["a/\r\nHeader: injected"]) {
            assert_eq!(format!("ws://{tail}").parse::<Url>(), Err(UrlError), "{tail}");
        }
        assert_eq!("https://a".parse::<Url>(), Err(UrlError));
    }
}
