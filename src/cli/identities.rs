//! `flowhub identities`

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Globals, table, terminal};
use crate::hub::IdentityPattern;
use crate::identity::{Role, Scope};
use crate::registry::{Entry, StateDir};

#[derive(clap::Args)]
pub struct Args {
    /// Only those that match, such as 'amr-*'
    pattern: Option<IdentityPattern>,

    /// Only those with this role
    #[arg(long)]
    role: Option<Role>,

    /// Also the keys that were replaced
    #[arg(long)]
    all: bool,

    /// Print only the hub's own public key, for `flowhub keygen`
    #[arg(long)]
    hub_key: bool,

    /// Print one JSON array
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: String,
    role: Role,
    revoked: bool,
    held: bool,
    enrolled_at: String,
    public_key: String,
    robots: Option<Scope>,
    expires_at: Option<String>,
    expired: bool,
}

pub fn run(globals: &Globals, args: Args) -> anyhow::Result<()> {
    let state = StateDir::open_existing(globals.state_dir())?;
    if args.hub_key {
        return Ok(terminal::print(state.hub_secret().public())?);
    }
    let registry = state.registry()?;
    let holds: BTreeSet<_> = registry.holds().list()?.into_iter().map(|hold| hold.0).collect();
    let row = |Entry { key, enrollment, enrolled_at, .. }| Row {
        held: IdentityPattern::all_matching(&enrollment.name)
            .any(|pattern| holds.contains(&pattern)),
        name: enrollment.name.clone(),
        role: enrollment.role,
        revoked: enrollment.revoked,
        enrolled_at: humantime::format_rfc3339_seconds(enrolled_at).to_string(),
        public_key: key.to_string(),
        robots: enrollment.terms.scope.clone(),
        expires_at: enrollment.terms.expiry(),
        expired: enrollment.expired,
    };
    let mut rows: Vec<Row> = registry.list()?.into_iter().rev().map(row).collect();
    // Each name's key in use, or else its latest, comes first.
    rows.sort_by(|a, b| (&a.name, a.revoked).cmp(&(&b.name, b.revoked)));
    rows.dedup_by(|older, newer| !args.all && older.name == newer.name);
    rows.retain(|row| {
        args.pattern.as_ref().is_none_or(|pattern| pattern.covers(&row.name))
            && args.role.is_none_or(|role| role == row.role)
    });
    if args.json {
        return Ok(terminal::print_json(&rows)?);
    }
    let cells = rows.into_iter().map(|row| {
        let state = match row {
            Row { revoked: true, .. } => "revoked",
            Row { expired: true, .. } => "expired",
            Row { held: true, .. } => "held",
            _ => "active",
        };
        let Row { name, role, enrolled_at, public_key, robots, expires_at, .. } = row;
        let [expiry, scope] = [expires_at, robots.map(String::from)].map(table::or_dash);
        [
            name,
            role.to_string(),
            state.into(),
            enrolled_at,
            format!("{public_key:.12}"),
            expiry,
            scope,
        ]
    });
    Ok(table::print(["NAME", "ROLE", "STATE", "ENROLLED", "KEY", "EXPIRES", "ROBOTS"], cells)?)
}
