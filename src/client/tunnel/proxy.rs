//! The HTTP proxy that `HTTPS_PROXY` names, unless `NO_PROXY` lists the hub.

use std::io::{self, Read, Write};
use std::sync::Arc;

use hyper_util::client::proxy::matcher::Matcher;

use super::during;
use super::resolver::Resolver;
use super::tcp::Tcp;
use crate::websocket::{MAX_HEAD_BYTES, Url};

pub struct Proxy {
    /// `HOST:PORT`
    pub authority: String,
    /// The value of `Proxy-Authorization`.
    login: Option<String>,
}

impl Proxy {
    /// It serves `ws://` too, since a proxy passes an upgrade reliably only after a CONNECT.
    pub fn from_environment(url: &Url) -> io::Result<Option<Proxy>> {
        let variable = |name: &str| {
            let values = [name, &name.to_lowercase()].map(std::env::var).into_iter().flatten();
            values.map(|it| it.trim().to_owned()).find(|it| !it.is_empty()).unwrap_or_default()
        };
        Proxy::choose(url, &variable("HTTPS_PROXY"), &variable("NO_PROXY"))
    }

    fn choose(url: &Url, proxy: &str, exceptions: &str) -> io::Result<Option<Proxy>> {
        // The value is left out, since it may hold a password.
        let unusable = || io::Error::other("write HTTPS_PROXY as http://[USER:PASSWORD@]HOST:PORT");
        let matcher = Matcher::builder().https(escape_login(proxy)).no(exceptions);
        let hub = format!("https://{}", url.authority()).parse().map_err(io::Error::other)?;
        let Some(chosen) = matcher.build_strict().map_err(|_| unusable())?.intercept(&hub) else {
            return Ok(None);
        };
        let uri = chosen.uri();
        let given = uri.authority().filter(|_| uri.scheme_str() == Some("http"));
        let authority = match given.ok_or_else(unusable)? {
            given if given.port().is_some() => given.to_string(),
            given if given.as_str() == given.host() => format!("{given}:80"),
            _ => return Err(unusable()),
        };
        let login = chosen.basic_auth().and_then(|login| login.to_str().ok()).map(Into::into);
        Ok(Some(Proxy { authority, login }))
    }

    /// A connection that the proxy passes on to the hub. The proxy looks up the hub's name.
    pub fn connect(&self, url: &Url, resolver: &Arc<Resolver>) -> io::Result<Tcp> {
        let tcp = resolver.addresses(&self.authority).and_then(Tcp::connect);
        let passed = tcp.and_then(|mut tcp| self.ask(&mut tcp, &url.authority()).map(|()| tcp));
        passed.map_err(during(format_args!("the proxy {}", self.authority)))
    }

    fn ask(&self, tcp: &mut Tcp, hub: &str) -> io::Result<()> {
        let login = self.login.as_ref();
        let login = login.map(|it| format!("Proxy-Authorization: {it}\r\n")).unwrap_or_default();
        tcp.write_all(format!("CONNECT {hub} HTTP/1.1\r\nHost: {hub}\r\n{login}\r\n").as_bytes())?;
        // The hub does not speak first, so nothing follows a successful answer.
        let (mut head, mut length) = (vec![0; MAX_HEAD_BYTES], 0);
        while let count @ 1.. = tcp.read(&mut head[length..])? {
            length += count;
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut answer = httparse::Response::new(&mut headers);
            if answer.parse(&head[..length]).map_err(io::Error::other)?.is_partial() {
                continue;
            }
            let problem = match answer.code.unwrap_or_default() {
                200..300 => return Ok(()),
                code @ (401 | 407) => {
                    format!("it wants a valid USER:PASSWORD@ in HTTPS_PROXY (HTTP {code})")
                }
                code => format!("it would not connect to {hub} (HTTP {code})"),
            };
            return Err(io::Error::other(problem));
        }
        Err(io::Error::other("it gave no whole answer"))
    }
}

/// People paste a password as it is. A `/`, `?` or `#` in it would end the host there, and a part
/// of the password would be looked up and shown in errors.
fn escape_login(proxy: &str) -> String {
    let is_scheme = |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let parts = proxy.split_once("://").filter(|(scheme, _)| is_scheme(scheme));
    let (scheme, rest) = parts.unwrap_or(("http", proxy));
    let Some((login, host)) = rest.rsplit_once('@') else { return proxy.into() };
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b":%".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    format!("{scheme}://{}@{host}", String::from_iter(login.bytes().map(escape)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(proxy: &str) -> io::Result<Option<Proxy>> {
        Proxy::choose(&"wss://hub.example".parse().unwrap(), proxy, "")
    }

    #[test]
    fn a_password_may_be_pasted_or_escaped() {
        for (proxy, base64) in [
            ("http://u:a/b@proxy:3128/", "dTphL2I="),
            ("http://u:a%2Fb@proxy:3128", "dTphL2I="),
            ("http://u:12#b@proxy:3128", "dToxMiNi"),
            ("u:a@b?c@proxy:3128", "dTphQGI/Yw=="),
            ("u:a://b@proxy:3128", "dTphOi8vYg=="),
        ] {
            let Proxy { authority, login } = choose(proxy).unwrap().unwrap();
            assert_eq!((&*authority, login), ("proxy:3128", Some(format!("Basic {base64}"))));
        }
    }

    #[test]
    fn only_a_missing_port_means_port_80() {
        assert_eq!(choose("http://[::1]").unwrap().unwrap().authority, "[::1]:80");
        for proxy in ["http://proxy:99999", "http://user:secret", "socks5://u:secret@proxy:1"] {
            let error = choose(proxy).err().unwrap().to_string();
            assert_eq!(error, "write HTTPS_PROXY as http://[USER:PASSWORD@]HOST:PORT");
        }
    }
}
