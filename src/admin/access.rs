//! Who gets an answer. The Host check keeps out web pages that point their own name at this
//! machine, and the token keeps out the network.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use subtle::ConstantTimeEq;

use super::Settings;
use crate::identity::{private_file, random_bytes};
use crate::registry::StateDir;

const TOKEN_FILE: &str = "http.token";
const SHORTEST_TOKEN: usize = 16;

pub struct Access {
    is_loopback: bool,
    hosts: Vec<String>,
    token: Option<(PathBuf, String)>,
}

impl Access {
    pub fn new(settings: &Settings, bound: IpAddr, state: &StateDir) -> Result<Access> {
        let is_loopback = bound.to_canonical().is_loopback();
        let path = match &settings.token_file {
            Some(path) => Some(path.clone()),
            None if is_loopback => None,
            None => Some(state.path().join(TOKEN_FILE)),
        };
        let token = path.map(|path| match load_token(&path, settings.token_file.is_none()) {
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
        let offered = authorization.and_then(offered_token);
        offered.is_some_and(|offered| offered.ct_eq(token.as_bytes()).into())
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

/// Basic is for browsers, which ask for a password themselves.
fn offered_token(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, value) = authorization.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let pair = BASE64_STANDARD.decode(value.trim()).ok()?;
            pair.splitn(2, |&byte| byte == b':').nth(1).map(Vec::from)
        }
        _ => None,
    }
}

fn load_token(path: &Path, may_create: bool) -> Result<String> {
    if may_create && !path.try_exists()? {
        private_file::create(path, &format!("{}\n", hex::encode(random_bytes::<24>())))?;
    }
    let token = private_file::read(path)?.trim().to_owned();
    let is_word = token.len() >= SHORTEST_TOKEN && token.bytes().all(|it| it.is_ascii_graphic());
    ensure!(is_word, "it must hold one word of {SHORTEST_TOKEN} or more ASCII characters");
    Ok(token)
}
