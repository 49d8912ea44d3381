//! `flowhub r2r unit`

use std::ffi::OsStr;
use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context;

use crate::cli::{interrupt, terminal};
use crate::identity::private_file;
use crate::r2r::client::{Client, Options};
use crate::r2r::node::bridge::fields_to_text;
use crate::r2r::unit::{Action, Upgrade};
use crate::r2r::{Cipher, Description, Field, Function, Id, Reason, Refusal, SecretFile};

const COMMANDS: &str = "set TAG VALUE, send ID TAG VALUE, get ID TAG, delete ID TAG, \
                        find FUNCTION and alarm TAG TEXT, where ID may be `node`";
/// How much of a transfer is shown.
const SHOWN_CHARACTERS: usize = 400;

#[derive(clap::Args)]
pub struct Args {
    /// The file from `flowhub r2r enroll`
    #[arg(long, value_name = "FILE")]
    secret: PathBuf,

    /// The address that the hub was given with --r2r
    #[arg(long, value_name = "ADDR")]
    node: String,

    /// Connect over TCP, not UDP
    #[arg(long)]
    tcp: bool,

    /// 3des or aes-gcm
    #[arg(long, default_value = "3des")]
    cipher: Cipher,

    /// The name that it registers with
    #[arg(long, default_value = "", hide_default_value = true)]
    name: String,

    /// What it can do, such as lift,carry
    #[arg(long, alias = "function", value_name = "LIST")]
    functions: Vec<String>,

    /// A tag to start with, such as 0x1001=idle; may be repeated
    #[arg(long = "tag", value_name = "TAG=VALUE", value_parser = parse_field)]
    tags: Vec<Field>,

    /// Keeps its ID and settings between runs [default: the secret file's name, plus .state]
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,

    /// Where a package that it receives is put [default: the secret file's name, plus .package]
    #[arg(long, value_name = "FILE")]
    package: Option<PathBuf>,

    /// Installs an upgrade, given `package FILE SHA256` or `address URL SHA256` as arguments
    #[arg(long, value_name = "PROGRAM")]
    installer: Option<PathBuf>,

    #[arg(long, help = format!("Run each line of stdin, and stop at its end: {COMMANDS}"))]
    commands: bool,

    /// How long to wait for the first login; later ones are tried for ever
    #[arg(long, env = "FLOWHUB_WAIT", value_name = "D", default_value = "10s")]
    #[arg(value_parser = crate::units::parse_duration)]
    wait: Duration,
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
        let (options, has_commands) = (self.options()?, self.commands);
        let (serial, node) = (options.secret.serial, options.node);
        let client = Arc::new(Client::connect_with(options, move |sender, action| {
            let line = self.act(sender, action)?;
            // A unit goes on serving when no one reads its output.
            _ = terminal::print(line);
            Ok(())
        })?);
        let (finished, outcome) = mpsc::channel();
        let signalled = finished.clone();
        interrupt::on_stop_signal(move |_| drop(signalled.send(Ok(()))))?;
        terminal::print(format_args!("{serial} is logged in as {} at {node}", client.id()?))?;
        if has_commands {
            let client = client.clone();
            std::thread::spawn(move || finished.send(run_commands(&client)));
        }
        let outcome = outcome.recv()?;
        client.close();
        outcome
    }

    fn options(&self) -> anyhow::Result<Options> {
        let secret = SecretFile::read(&self.secret)?;
        let cannot = || format!("cannot resolve {:?}; give --node as HOST:PORT", self.node);
        // A name such as localhost has both kinds of address, and a hub more often listens on IPv4.
        let node = self.node.to_socket_addrs().with_context(cannot)?.min_by_key(|at| at.is_ipv6());
        Ok(Options {
            over_tcp: self.tcp,
            cipher: self.cipher,
            description: Description {
                name: self.name.clone(),
                functions: Function::parse_list(&self.functions.join(","))?,
                ..Description::default()
            },
            state_file: Some(self.state.clone().unwrap_or_else(|| self.beside_secret(".state"))),
            tags: self.tags.clone(),
            connect_timeout: self.wait,
            ..Options::new(secret, node.with_context(cannot)?)
        })
    }

    fn beside_secret(&self, suffix: &str) -> PathBuf {
        let mut name = self.secret.clone().into_os_string();
        name.push(suffix);
        name.into()
    }

    /// Gives the line that tells what was done.
    fn act(&self, sender: Id, action: &Action) -> Result<String, Refusal> {
        let shown =
            |fields| fields_to_text(fields).chars().take(SHOWN_CHARACTERS).collect::<String>();
        match action {
            Action::Transfer(fields) => Ok(format!("transfer from {sender}: {}", shown(fields))),
            Action::Configure(fields) => Ok(format!("configured: {}", shown(fields))),
            Action::Upgrade(upgrade) => self
                .upgrade(upgrade)
                .map_err(|error| Refusal::new(Reason::Unable, &format!("{error:#}"))),
        }
    }

    fn upgrade(&self, upgrade: &Upgrade) -> anyhow::Result<String> {
        let path = self.package.clone().unwrap_or_else(|| self.beside_secret(".package"));
        let (kind, place, sha256) = match upgrade {
            Upgrade::Package { sha256, package } => {
                private_file::replace(&path, package).context("cannot store the package")?;
                ("package", path.as_os_str(), hex::encode(sha256))
            }
            Upgrade::Address { sha256, address } => {
                anyhow::ensure!(self.installer.is_some(), "it has no --installer to fetch with");
                ("address", OsStr::new(address), hex::encode(sha256))
            }
        };
        if let Some(installer) = &self.installer {
            let mut command = Command::new(installer);
            command.arg(kind).arg(place).arg(&sha256).stdin(Stdio::null());
            let status = command.status().context("cannot run the installer")?;
            anyhow::ensure!(status.success(), "the installer failed with {status}");
        }
        Ok(format!("upgrade: {kind} {}, sha256 {sha256}", place.display()))
    }
}

fn parse_field(text: &str) -> anyhow::Result<Field> {
    let (tag, value) = text.split_once('=').context("write it like 0x1001=idle")?;
    Ok(Field::new(tag.parse()?, value.to_owned()))
}

fn run_commands(client: &Client) -> anyhow::Result<()> {
    let mut failures = 0;
    for (line, number) in std::io::stdin().lines().zip(1..) {
        if terminal::has_no_reader(std::io::stdout()) {
            break;
        }
        let line = line.context("cannot read a command")?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        match run_command(client, line) {
            Ok(answer) => terminal::print(answer)?,
            Err(error) => {
                failures += 1;
                terminal::note(format_args!("line {number}: {error:#}"));
            }
        }
    }
    anyhow::ensure!(failures == 0, "{failures} of the commands failed");
    Ok(())
}

fn run_command(client: &Client, line: &str) -> anyhow::Result<String> {
    let id = |word: &str| if word == "node" { Ok(client.node()) } else { word.parse() };
    let (verb, rest) = first_word(line);
    let (subject, value) = first_word(rest);
    match verb {
        "set" => client.set(subject.parse()?, value.to_owned())?,
        "send" => {
            let (tag, value) = first_word(value);
            client.transfer(id(subject)?, vec![Field::new(tag.parse()?, value.to_owned())])?;
        }
        "get" => return Ok(fields_to_text(&client.retrieve(id(subject)?, &[value.parse()?])?)),
        "delete" => client.delete(id(subject)?, &[value.parse()?])?,
        "find" => return Ok(serde_json::to_string(&client.find(&rest.parse()?)?)?),
        "alarm" => client.alarm(subject.parse()?, value)?,
        _ => anyhow::bail!("the commands are {COMMANDS}"),
    }
    Ok("done".into())
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}
