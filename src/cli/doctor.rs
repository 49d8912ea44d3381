//! `flowhub doctor`

use std::path::PathBuf;

use super::terminal;
use crate::config::{ConfigFile, CpuList};
use crate::doctor::{self, Finding, Host, Plan, Status};
use crate::engine::cpu;

#[derive(clap::Args)]
pub struct Args {
    /// The hub's settings, for the CPUs of its shards
    #[arg(long, env = "FLOWHUB_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// The CPUs for the shards, such as 2-5,8 [default: those that `serve` would use]
    #[arg(long, env = "FLOWHUB_CPUS", value_name = "LIST")]
    cpus: Option<CpuList>,

    /// An interface that robots come in by. May be repeated [default: each physical one that is up]
    #[arg(long = "interface", value_name = "NAME")]
    interfaces: Vec<String>,

    /// Fail if there is a warning
    #[arg(long)]
    strict: bool,

    /// Print one JSON list
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut file = args.config.as_deref().map(ConfigFile::load).transpose()?.unwrap_or_default();
    file.cpus = args.cpus.or(file.cpus);
    let (config, host) = (file.engine(), Host::new("/"));
    let cpus = config.cpus.map_or_else(cpu::allowed, Ok)?;
    let plan = Plan {
        cpus: cpus.into_iter().take(config.hub.shards).collect(),
        interfaces: args.interfaces,
    };
    if let Some(name) = plan.interfaces.iter().find(|name| !host.has_interface(name)) {
        anyhow::bail!("there is no interface {name}; `ip link` lists them");
    } else if let Some(cpu) = plan.cpus.iter().find(|cpu| host.lacks_cpu(**cpu)) {
        anyhow::bail!("there is no CPU {cpu}; `lscpu` lists them");
    }

    let findings = [vec![doctor::try_io_uring()], doctor::examine(&host, &plan)].concat();
    let count = |status| findings.iter().filter(|finding| finding.status == status).count();
    let warnings = count(Status::Warn);
    if args.json {
        terminal::print_json(&findings)?;
    } else {
        let width = findings.iter().map(|finding| finding.check.len()).max().unwrap_or(0);
        findings.iter().try_for_each(|finding| print(finding, width))?;
        terminal::print("")?;
        terminal::print(format_args!(
            "warnings: {warnings}, notes: {}, unknown: {}. Nothing was changed; tuning/README.md explains each setting.",
            count(Status::Note),
            count(Status::Unknown)
        ))?;
    }
    anyhow::ensure!(
        !args.strict || warnings == 0,
        "the host has warnings; each has its remedy above"
    );
    Ok(())
}

fn print(finding: &Finding, width: usize) -> std::io::Result<()> {
    let status = match finding.status {
        Status::Ok => "ok",
        Status::Note => "note",
        Status::Warn => "WARN",
        Status::Unknown => "?",
    };
    terminal::print(format_args!("{status:<4}  {:<width$}  {}", finding.check, finding.found))?;
    if let Some((reason, remedy)) = finding.reason.zip(finding.remedy.as_ref()) {
        terminal::print(format_args!("        why: {reason}"))?;
        terminal::print(format_args!("        fix: {remedy}"))?;
    }
    Ok(())
}
