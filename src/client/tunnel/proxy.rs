//! The HTTP proxy that `HTTPS_PROXY` names, unless `NO_PROXY` lists the hub.

use std::io::{self, Read, Write};

use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use super::during;
use super::tcp::Tcp;
use crate::websocket::{MAX_HEAD_BYTES, Url};

pub struct Proxy(Intercept);

impl Proxy {
    /// It serves `ws://` too, since a proxy passes an upgrade reliably only after a CONNECT.
    pub fn from_environment(url: &Url) -> io::Result<Option<Proxy>> {
        let variable = |name: &str| {
            let values = [name, &name.to_lowercase()].map(std::env::var).into_iter().flatten();
            values.map(|it| it.trim().to_owned()).find(|it| !it.is_empty()).unwrap_or_default()
        };
        // The value is left out, since it may hold a password.
        let unusable = || io::Error::other("write HTTPS_PROXY as http://[USER:PASSWORD@]HOST:PORT");
        let matcher = Matcher::builder().https(variable("HTTPS_PROXY")).no(variable("NO_PROXY"));
        let hub = format!("https://{}", url.authority()).parse().map_err(io::Error::other)?;
        match matcher.build_strict().map_err(|_| unusable())?.intercept(&hub) {
            Some(proxy) if proxy.uri().scheme_str() != Some("http") => Err(unusable()),
            proxy => Ok(proxy.map(Proxy)),
        }
    }

    /// A connection that the proxy passes on to the hub. The proxy looks up the hub's name.
    pub fn connect(&self, url: &Url) -> io::Result<Tcp> {
        let uri = self.0.uri();
        let (host, port) = (uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(80));
        let tcp = Tcp::connect(host.trim_matches(['[', ']']), port);
        let passed = tcp.and_then(|mut tcp| self.ask(&mut tcp, &url.authority()).map(|()| tcp));
        passed.map_err(during(format_args!("the proxy {host}:{port}")))
    }

    fn ask(&self, tcp: &mut Tcp, hub: &str) -> io::Result<()> {
        let login = self.0.basic_auth().and_then(|login| login.to_str().ok());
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
                407 => "it wants a valid USER:PASSWORD@ in HTTPS_PROXY (HTTP 407)".into(),
                code => format!("it would not connect to {hub} (HTTP {code})"),
            };
            return Err(io::Error::other(problem));
        }
        Err(io::Error::other("it gave no whole answer"))
    }
}
