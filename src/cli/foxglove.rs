//! `flowhub foxglove`

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use tokio::net::TcpListener;

use super::connect::{HubWait, close_on_signal, connect, full_name};
use super::{Globals, terminal};
use crate::admin::Token;
use crate::engine::tls;
use crate::foxglove::{Access, Server, parse_origin};
use crate::{Client, Event};

#[derive(clap::Args)]
pub struct Args {
    /// Show only the flows that match these. Quote them for the shell
    #[arg(default_value = "/**")]
    patterns: Vec<String>,

    /// Where viewers connect. Any address but loopback needs a token and TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8765", value_parser = parse_address)]
    listen: SocketAddr,

    /// Let in a viewer that is served from this site, such as https://viewer.example.com. May be repeated
    #[arg(long, value_name = "URL", value_parser = parse_origin)]
    allow_origin: Vec<String>,

    /// Viewers must give the token in this file, which is made if it is missing
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Serve wss:// with this certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,

    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,

    #[command(flatten)]
    hub_wait: HubWait,
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text =
        text.strip_prefix("localhost:").map_or(text.into(), |port| format!("127.0.0.1:{port}"));
    text.parse().map_err(|_| "give an address and a port, such as 127.0.0.1:8765")
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let Args { listen, token_file, tls_certificate: certificate, tls_key: key, .. } = args;
    ensure!(
        listen.ip().to_canonical().is_loopback() || (token_file.is_some() && key.is_some()),
        "other machines can reach {listen}, so it needs --token-file, --tls-certificate and --tls-key"
    );
    let certificate = tls::Settings { certificate, key }.load()?;
    let load = |path: &PathBuf| {
        Token::load(path, true).with_context(|| format!("cannot use the token in {path:?}"))
    };
    let access =
        Access { origins: args.allow_origin, token: token_file.as_ref().map(load).transpose()? };
    let runtime = super::runtime()?;
    let listener = runtime.block_on(TcpListener::bind(listen)).map_err(|cause| {
        anyhow::anyhow!("cannot listen on {listen}: {cause}; choose another address with --listen")
    })?;
    let scheme = if certificate.is_some() { "wss" } else { "ws" };
    let token =
        token_file.map(|path| format!("/?token=TOKEN, with the token in {}", path.display()));
    let url = format!("{scheme}://{}{}", listener.local_addr()?, token.unwrap_or_default());

    let client = connect(globals, &args.hub_wait)?;
    close_on_signal(&client)?;
    let patterns = args.patterns.iter().map(|pattern| full_name(&client, pattern));
    let patterns = patterns.collect::<Result<_, _>>()?;
    let server =
        Server { client: client.clone(), patterns, access, certificate, note: terminal::note };
    let served = tokio::task::LocalSet::new().block_on(&runtime, async {
        server.check().await?;
        terminal::note(format_args!("in Foxglove or Lichtblick, open a connection to {url}"));
        tokio::select! {
            () = server.run(listener) => Ok(()),
            ended = report_events(&client) => ended,
        }
    });
    _ = client.close();
    served
}

/// Ends when the client does, as after a revocation.
async fn report_events(client: &Client) -> anyhow::Result<()> {
    while client.try_next_event().is_some_and(|event| !matches!(event, Event::Connected(_))) {}
    loop {
        terminal::note(client.next_event_async().await?);
    }
}
