//! Who may connect. The Origin check keeps out other web pages that the user has open, since a
//! browser lets any page open a WebSocket. The token keeps out the network.

use std::net::IpAddr;

use axum::extract::Query;
use axum::http::{HeaderValue, StatusCode, Uri, header};
use serde::Deserialize;
use tungstenite::handshake::server::{Callback, ErrorResponse, Request, Response};

use super::protocol::SUBPROTOCOLS;
use crate::admin::Token;

/// The viewers' own sites, and what their desktop programs send.
const VIEWERS: [&str; 4] = [
    "https://app.foxglove.dev",
    "https://studio.foxglove.dev",
    "https://lichtblick-suite.github.io",
    "file://",
];

pub struct Access {
    /// Besides the viewers' own, and pages that are served from loopback.
    pub origins: Vec<String>,
    pub token: Option<Token>,
}

/// Answers one request for an upgrade, and keeps the reason if it refuses.
pub struct Handshake<'a> {
    pub access: &'a Access,
    pub refusal: &'a mut Option<String>,
}

#[derive(Deserialize)]
struct Parameters {
    token: String,
}

/// As a browser writes it, from a page's address as people copy it.
pub fn parse_origin(text: &str) -> Result<String, &'static str> {
    let problem = "give a site such as https://viewer.example.com, with no wildcard";
    let uri: Uri = text.trim().to_ascii_lowercase().parse().map_err(|_| problem)?;
    let (scheme, host) = uri.scheme_str().zip(uri.host()).ok_or(problem)?;
    match (scheme, uri.port_u16()) {
        _ if host.contains('*') => Err(problem),
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => Ok(format!("{scheme}://{host}")),
        (_, Some(port)) => Ok(format!("{scheme}://{host}:{port}")),
    }
}

impl Access {
    /// Gives the subprotocol to speak.
    fn admit(&self, request: &Request) -> Result<&'static str, (StatusCode, String)> {
        let texts = |name| {
            let values = request.headers().get_all(name).into_iter();
            values.map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        if let Some(origin) = texts(header::ORIGIN).find(|origin| !self.allows(origin)) {
            let why = format!(
                "the page at {origin:.200} is no known viewer; if you trust it, add it with --allow-origin"
            );
            return Err((StatusCode::FORBIDDEN, why));
        }
        if let Some(token) = &self.token {
            let in_url = Query::<Parameters>::try_from_uri(request.uri());
            if !in_url.is_ok_and(|given| token.is(given.token.as_bytes()))
                && !texts(header::AUTHORIZATION).any(|given| token.is_in(&given))
            {
                let why = "the token is missing or wrong; end the address with /?token=TOKEN";
                return Err((StatusCode::UNAUTHORIZED, why.into()));
            }
        }
        let is_offered = |ours: &&str| {
            texts(header::SEC_WEBSOCKET_PROTOCOL)
                .any(|list| list.split(',').any(|theirs| theirs.trim() == *ours))
        };
        SUBPROTOCOLS.into_iter().find(is_offered).ok_or_else(|| {
            let why =
                "it does not speak Foxglove's protocol; in the viewer, choose Foxglove WebSocket";
            (StatusCode::BAD_REQUEST, why.into())
        })
    }

    fn allows(&self, origin: &str) -> bool {
        let is_loopback = |host: &str| {
            let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
            host == "localhost" || address.is_ok_and(|address| address.is_loopback())
        };
        VIEWERS.contains(&origin)
            || self.origins.iter().any(|allowed| allowed == origin)
            || origin.parse::<Uri>().is_ok_and(|uri| {
                matches!(uri.scheme_str(), Some("http" | "https"))
                    && uri.host().is_some_and(is_loopback)
            })
    }
}

impl Callback for Handshake<'_> {
    fn on_request(
        self,
        request: &Request,
        mut response: Response,
    ) -> Result<Response, ErrorResponse> {
        let subprotocol = self.access.admit(request).map_err(|(status, why)| {
            let mut refusal = ErrorResponse::new(Some(format!("{why}\n")));
            refusal
                .headers_mut()
                .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
            (*refusal.status_mut(), *self.refusal) = (status, Some(why));
            refusal
        })?;
        let chosen = HeaderValue::from_static(subprotocol);
        response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, chosen);
        Ok(response)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_viewers_loopback_and_the_given_sites_pass() {
        let origins = vec![parse_origin(" HTTPS://Viewer.example:443/app?x=1").unwrap()];
        let access = Access { origins, token: None };
        for origin in ["https://viewer.example", "http://localhost:8080", "http://[::1]", "file://"]
        {
            assert!(access.allows(origin), "{origin}");
        }
        for origin in [
            "null",
            "",
            "localhost",
            "http://viewer.example",
            "https://viewer.example:8443",
            "http://localhost.example",
            "http://127.0.0.1.example",
            "https://app.foxglove.dev.example",
        ] {
            assert!(!access.allows(origin), "{origin}");
        }
        assert!(
            ["*", "viewer.example", "https://*.example"].iter().all(|it| parse_origin(it).is_err())
        );
    }
}
