//! Who gets an answer. The Host check keeps out web pages that point their own name at this
//! machine, and the token keeps out the network.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};

use super::{Settings, Token};
use crate::registry::StateDir;

const TOKEN_FILE: &str = "http.token";

pub struct Access {
    is_loopback: bool,
    hosts: Vec<String>,
    token: Option<(PathBuf, Token)>,
}

impl Access {
    pub fn new(settings: &Settings, bound: IpAddr, state: &StateDir) -> Result<Access> {
        let is_loopback = bound.to_canonical().is_loopback();
        let path = match &settings.token_file {
            Some(path) => Some(path.clone()),
            None if is_loopback => None,
            None => Some(state.path().join(TOKEN_FILE)),
        };
        let token = path.map(|path| match Token::load(&path, settings.token_file.is_none()) {
            Ok(token) => Ok((path, token)),
            Err(cause) => Err(anyhow!("cannot use the HTTP token in {path:?}: {cause}")),
        });
        Ok(Access { is_loopback, hosts: settings.hosts.clone(), token: token.transpose()? })
    }

    /// Answers to these names too.
    pub fn add_hosts(&mut self, names: Vec<String>) {
        self.hosts.extend(names);
    }

    pub fn token_file(&self) -> Option<&Path> {
        self.token.as_ref().map(|(path, _)| path.as_path())
    }

    /// The reply to a request that gets no further.
    pub fn refusal(&self, headers: &HeaderMap) -> Option<Response> {
        let text = |name| headers.get(name)?.to_str().ok();
        if !text(header::HOST).is_some_and(|host| self.is_own_host(host)) {
            let why = "this hub does not answer to that Host; add the name to http.hosts\n";
            return Some((StatusCode::FORBIDDEN, why).into_response());
        }
        if self.is_authorized(text(header::AUTHORIZATION)) {
            return None;
        }
        let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"flowhub\"")];
        let why = "give the hub's HTTP token as a bearer token, or as the password of any user\n";
        Some((StatusCode::UNAUTHORIZED, challenge, why).into_response())
    }

    pub fn is_authorized(&self, authorization: Option<&str>) -> bool {
        let Some((_, token)) = &self.token else { return true };
        authorization.is_some_and(|authorization| token.is_in(authorization))
    }

    /// Any port will do, since a tunnel or a container may have moved it.
    pub fn is_own_host(&self, host: &str) -> bool {
        let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else {
            return false;
        };
        let name = authority.host();
        let bracketed = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
        match bracketed.unwrap_or(name).parse::<IpAddr>() {
            Ok(address) if !self.is_loopback || address.to_canonical().is_loopback() => true,
            _ => (self.hosts.iter().map(String::as_str).chain(["localhost"]))
                .any(|own| own.eq_ignore_ascii_case(name)),
        }
    }
}
