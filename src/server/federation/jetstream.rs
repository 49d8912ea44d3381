//! Makes JetStream streams, for the bucket and the journal.

use std::time::Duration;

use anyhow::Context as _;
use async_nats::Client;
use async_nats::jetstream::context::CreateStreamErrorKind;
use async_nats::jetstream::stream::{Config, Stream};
use async_nats::jetstream::{self, Context, ErrorCode};

use super::settings::Settings;

pub const TIMEOUT: Duration = Duration::from_secs(2);

pub fn context(client: &Client, settings: &Settings) -> Context {
    let mut context = match &settings.domain {
        Some(domain) => jetstream::with_domain(client.clone(), domain),
        None => jetstream::new(client.clone()),
    };
    context.set_timeout(TIMEOUT);
    context
}

/// Makes a stream if there is none, with as many copies as the settings ask or the server allows.
/// `resize` may answer the server's objection to a size with another. `what` names it in an error.
pub async fn open(
    (client, settings): (&Client, &Settings),
    mut config: Config,
    what: &str,
    resize: impl Fn(ErrorCode, i64) -> Option<i64>,
) -> anyhow::Result<Stream> {
    let (Settings { replicas, domain, .. }, context) = (settings, context(client, settings));
    // A lone server that is a leaf node has a cluster's name too.
    let may_be_cluster = client.server_info().cluster.is_some() || domain.is_some();
    config.num_replicas = replicas.unwrap_or(if may_be_cluster { 3 } else { 1 });
    loop {
        let error = match context.get_or_create_stream(config.clone()).await {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        let code = match error.kind() {
            CreateStreamErrorKind::JetStream(error) => Some(error.error_code()),
            _ => None,
        };
        let (copies, bytes) = (config.num_replicas, config.max_bytes);
        if code == Some(ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED)
            && replicas.is_none()
            && copies > 1
        {
            config.num_replicas = 1;
        } else if let Some(bytes) = code.and_then(|code| resize(code, bytes)) {
            config.max_bytes = bytes;
        } else {
            let domain = domain.as_ref().map(|it| format!(" and domain = {it}"));
            let bytes = (bytes > 0).then(|| format!(" and max_bytes = {bytes}"));
            let rest: String = bytes.into_iter().chain(domain).collect();
            return Err(error)
                .context(format!("{what} needs JetStream, with replicas = {copies}{rest}"));
        }
    }
}

/// The client's errors repeat their causes.
pub fn describe(error: &anyhow::Error) -> String {
    let causes = Vec::from_iter(error.chain().take(2).map(ToString::to_string));
    causes.join(": ").replace(char::is_control, " ")
}
