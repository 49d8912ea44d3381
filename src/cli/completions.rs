//! `flowhub completions`

use std::io::Write;

use clap::CommandFactory;

#[derive(clap::Args)]
#[command(after_help = "For example:
  flowhub completions bash > ~/.local/share/bash-completion/completions/flowhub
  flowhub completions zsh > \"${fpath[1]}/_flowhub\"
  flowhub completions fish > ~/.config/fish/completions/flowhub.fish")]
pub struct Args {
    shell: clap_complete::Shell,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::Cli::command(), "flowhub", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
