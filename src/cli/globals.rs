//! The flags that every subcommand takes.

use std::path::PathBuf;

use crate::identity::{Credential, default_state_dir, parse_hub};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Globals {
    /// Where the hub keeps its key and registry [default: ~/.local/state/flowhub]
    #[arg(long, global = true, env = "FLOWHUB_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// The hub's addresses, in place of those in the credential
    #[arg(long = "hub", global = true, env = "FLOWHUB_HUB", value_name = "ADDR[,ADDR]")]
    #[arg(value_delimiter = ',', value_parser = parse_hub)]
    pub hubs: Vec<String>,

    /// A file from `flowhub enroll` [default: the operator's, in the state directory]
    #[arg(long, global = true, env = "FLOWHUB_CREDENTIAL", value_name = "FILE")]
    #[arg(hide_env_values = true)]
    pub credential: Option<PathBuf>,

    /// The name to take, with a credential for a pattern such as load-*
    #[arg(long = "as", global = true, env = "FLOWHUB_AS", value_name = "NAME")]
    pub own_name: Option<String>,
}

impl Globals {
    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(default_state_dir)
    }

    /// The credential to connect with. Creates nothing.
    pub fn credential(&self) -> anyhow::Result<Credential> {
        let mut credential = match &self.credential {
            Some(path) => Credential::load(path)?,
            None => Credential::local(self.state_dir())?,
        };
        if !self.hubs.is_empty() {
            credential.hubs.clone_from(&self.hubs);
        }
        credential.name = self.own_name.clone().unwrap_or(credential.name);
        Ok(credential)
    }
}
