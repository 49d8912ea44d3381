//! The commands for the machine that holds a key: `flowhub keygen` and `flowhub rotate`.

use std::path::PathBuf;

use anyhow::{Context, ensure};

use super::connect::{HubWait, connect};
use super::{Globals, terminal};
use crate::identity::{Credential, PublicKey, Role, SecretKey, check_enrolled_name};

#[derive(clap::Args)]
pub struct KeygenArgs {
    /// The name that it will be enrolled under
    name: String,

    /// The hub's public key, from `flowhub identities --hub-key`
    #[arg(long, value_name = "KEY")]
    hub_key: PublicKey,

    /// The role that it will be enrolled with
    #[arg(long, default_value_t = Role::Robot)]
    role: Role,

    /// The credential file to write, which must not exist yet
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn keygen(globals: &Globals, args: KeygenArgs) -> anyhow::Result<()> {
    let KeygenArgs { name, hub_key, role, out } = args;
    check_enrolled_name(&name).with_context(|| format!("cannot use the name {name:?}"))?;
    ensure!(!globals.hubs.is_empty(), "give the hub's address with --hub");
    let (secret, hubs) = (SecretKey::generate(), globals.hubs.clone());
    let key = secret.public();
    Credential { name: name.clone(), role, secret, hub_key, hubs }.save(out)?;
    terminal::print(key)?;
    terminal::note(format_args!(
        "on the hub, run: flowhub enroll '{name}' --role {role} --public-key {key}"
    ));
    Ok(())
}

pub fn rotate(globals: &Globals, hub_wait: &HubWait) -> anyhow::Result<()> {
    let path = globals.credential.as_ref().context("name the file to change with --credential")?;
    let client = connect(globals, hub_wait)?;
    let key = client.replace_key()?;
    _ = client.close();
    Ok(terminal::print(format_args!(
        "{} now has the key {key}, and its old one is revoked",
        path.display()
    ))?)
}
