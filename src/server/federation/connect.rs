//! The connection to NATS.

use std::future::ready;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::{Auth, AuthError, Client, ConnectErrorKind, ConnectOptions, ServerAddr};
use nkeys::KeyPair;
use percent_encoding::percent_decode_str;

use super::records::Federation;
use super::settings::Settings;
use crate::identity::private_file;

/// A server that has hung is given up after three of these, well before a link would end.
const PING_INTERVAL: Duration = Duration::from_millis(750);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// In packets, of at most 60 KiB each.
const SEND_QUEUE: usize = 128;
const RECEIVE_QUEUE: usize = 4096;

/// A client that keeps connecting by itself, and whether it is connected now.
pub async fn connect(settings: &Settings, hub: &Arc<Federation>) -> Result<(Client, bool), String> {
    let servers = settings.servers()?;
    let names: Vec<_> = servers.iter().map(|it| format!("{}:{}", it.host(), it.port())).collect();
    let names = names.join(", ");
    let error = match options(settings, hub)?.connect(&servers).await {
        Ok(client) => return Ok((client, true)),
        Err(error) => error,
    };
    let cause = error.to_string().escape_debug().to_string();
    match error.kind() {
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
            let remedy = match &settings.credentials {
                Some(path) => format!("check that {path:?} is for this NATS, and has not expired"),
                None if servers.iter().any(|server| server.username().is_some()) => {
                    "check the USER:PASSWORD@ or TOKEN@ in the URL".into()
                }
                None => {
                    "give --nats-credentials FILE, or USER:PASSWORD@ or TOKEN@ in the URL".into()
                }
            };
            return Err(format!("NATS at {names} refused this hub: {cause}; {remedy}"));
        }
        ConnectErrorKind::Io | ConnectErrorKind::Dns | ConnectErrorKind::TimedOut
            if !is_about_tls(&error) => {}
        _ => {
            return Err(format!(
                "cannot use NATS at {names}: {cause}; check the URL, --nats-ca, and the \
                 certificate and key under [nats]"
            ));
        }
    }
    tracing::warn!("cannot reach NATS at {names}: {cause}; serving local clients, and trying on");
    let options = options(settings, hub)?.retry_on_initial_connect();
    Ok((options.connect(&servers).await.map_err(|error| error.to_string())?, false))
}

/// A failed TLS handshake comes as an I/O error of this kind.
fn is_about_tls(error: &async_nats::ConnectError) -> bool {
    let cause = std::error::Error::source(error).and_then(|it| it.downcast_ref::<std::io::Error>());
    cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::InvalidData)
}

fn options(settings: &Settings, hub: &Arc<Federation>) -> Result<ConnectOptions, String> {
    let files = [&settings.credentials, &settings.ca, &settings.certificate, &settings.key];
    for path in files.into_iter().flatten() {
        std::fs::File::open(path).map_err(|error| format!("cannot read {path:?}: {error}"))?;
    }
    let (node, hub) = (hub.status.node_id, hub.clone());
    let mut options = login(settings, &settings.servers()?)?
        .event_callback(move |event| {
            hub.status.errors().handle_event(Instant::now(), event);
            ready(())
        })
        .name(format!("{} node {node}", settings.name()))
        .no_echo()
        .ping_interval(PING_INTERVAL)
        .connection_timeout(CONNECT_TIMEOUT)
        .client_capacity(SEND_QUEUE)
        .subscription_capacity(RECEIVE_QUEUE)
        .reconnect_delay_callback(|attempt| {
            (Duration::from_millis(20) * attempt.saturating_sub(1).min(100) as u32)
                .min(LONGEST_PAUSE)
        });
    if let Some(path) = &settings.ca {
        options = options.add_root_certificates(path.clone()).require_tls(true);
    }
    if let Some((certificate, key)) = settings.certificate.clone().zip(settings.key.clone()) {
        options = options.add_client_certificate(certificate, key).require_tls(true);
    }
    Ok(options)
}

/// A `.creds` file is read at each connection, so that a renewed one needs no restart.
fn login(settings: &Settings, servers: &[ServerAddr]) -> Result<ConnectOptions, String> {
    let decode = |text| Some(percent_decode_str(text).decode_utf8_lossy().into_owned());
    let mut from_url = Auth::new();
    match servers.iter().find_map(|server| Some((server.username()?, server.password()))) {
        Some((user, Some(password))) => {
            (from_url.username, from_url.password) = (decode(user), decode(password));
        }
        Some((token, None)) => from_url.token = decode(token),
        None => {}
    }
    let path = settings.credentials.clone();
    path.as_deref().map(read_creds).transpose()?;
    let answer = move |nonce: &[u8]| {
        let mut auth = from_url.clone();
        if let Some((jwt, key)) = path.as_deref().map(read_creds).transpose()? {
            auth.signature = Some(key.sign(nonce).map_err(|error| error.to_string())?);
            auth.jwt = Some(jwt);
        }
        Ok::<_, String>(auth)
    };
    Ok(ConnectOptions::with_auth_callback(move |nonce| {
        ready(answer(&nonce).map_err(AuthError::new))
    }))
}

/// A `.creds` file has a user's JWT and then its seed, each between two lines of dashes.
fn read_creds(path: &Path) -> Result<(String, KeyPair), String> {
    let text = private_file::read(path).map_err(|it| format!("cannot read {path:?}: {it}"))?;
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    let mut values = lines.windows(3).filter_map(|lines| {
        let is_framed = lines[0].starts_with("---") && lines[2].starts_with("---");
        Some(lines[1]).filter(|line| is_framed && !line.is_empty() && !line.contains(' '))
    });
    let jwt = values.next().map(String::from);
    let creds = jwt.zip(values.next().and_then(|seed| KeyPair::from_seed(seed).ok()));
    creds.ok_or_else(|| format!("{path:?} is not a NATS .creds file, with a JWT and a seed"))
}
