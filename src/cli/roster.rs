//! `flowhub enroll --csv`

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, bail, ensure};

use super::enroll::{addresses, open_state, report};
use super::{Globals, files, spelling, terminal};
use crate::identity::roster::{self, Row};
use crate::identity::{Enrollment, Role, Scope, Terms};
use crate::registry::{LOCAL_OPERATOR, RegistryError, StateDir, check_terms};

/// What a roster would change.
#[derive(Default)]
struct Plan {
    new: Vec<Enrollment>,
    rescoped: Vec<(String, Scope)>,
    revoked: Vec<String>,
    unchanged: usize,
}

/// Passes over those who are enrolled already, so that a sheet can grow and be given again.
/// `usual` has the role and terms for rows that give none. With no `out`, nothing is changed.
pub fn enroll(
    globals: &Globals,
    csv: &Path,
    usual: &Enrollment,
    out: Option<&Path>,
) -> anyhow::Result<()> {
    let bytes = files::read(csv, crate::spreadsheet::MAX_BYTES, "split it")?;
    let unusable = || format!("cannot use {csv:?}");
    let roster = roster::parse(&bytes).with_context(unusable)?;
    let state = match StateDir::open_existing(globals.state_dir()) {
        Err(RegistryError::NoState { .. }) => None,
        opened => Some(opened?),
    };
    let plan = Plan::new(roster.rows, usual, state.as_ref()).with_context(unusable)?;
    if let Some(state) = &state {
        spelling::check_new_names(state, &plan.new.iter().map(|it| &*it.name).collect())?;
    }
    match out {
        Some(out) => plan.carry_out(globals, out)?,
        None => plan.show()?,
    }
    terminal::note(roster.columns);
    if plan.unchanged > 0 {
        terminal::note(format_args!("already enrolled, and left as they were: {}", plan.unchanged));
    }
    for name in plan.revoked {
        terminal::note(format_args!("{name} stays revoked; `flowhub rekey` lets it in again"));
    }
    Ok(())
}

impl Plan {
    fn new(rows: Vec<Row>, usual: &Enrollment, state: Option<&StateDir>) -> anyhow::Result<Plan> {
        let mut entries = state.map_or(Ok(Vec::new()), |state| state.registry()?.list())?;
        // A name's key in use comes last, and so replaces its revoked ones in the map.
        entries.sort_unstable_by_key(|entry| !entry.enrollment.revoked);
        let known: HashMap<_, _> =
            entries.iter().map(|entry| (&entry.enrollment.name, &entry.enrollment)).collect();
        let mut plan = Plan::default();
        for row in rows {
            let (line, enrolled) = (row.line, known.get(&row.name).copied());
            plan.add(row, enrolled, usual).with_context(|| format!("line {line}"))?;
        }
        Ok(plan)
    }

    fn add(
        &mut self,
        row: Row,
        enrolled: Option<&Enrollment>,
        usual: &Enrollment,
    ) -> anyhow::Result<()> {
        let Row { name, role, scope, .. } = row;
        if name == LOCAL_OPERATOR {
            bail!("{name} is the hub's own credential; rename it");
        }
        let role = role.unwrap_or(enrolled.unwrap_or(usual).role);
        check_terms(&name, role, &Terms { scope: scope.clone(), ..Terms::default() })?;
        let Some(enrolled) = enrolled else {
            let scope = scope.or(usual.terms.scope.clone().filter(|_| role != Role::Robot));
            let terms = Terms { scope, ..usual.terms.clone() };
            self.new.push(Enrollment { terms, ..Enrollment::new(name, role) });
            return Ok(());
        };
        ensure!(
            enrolled.revoked || role == enrolled.role,
            "{name} is enrolled as {}; correct the row, or change the role with `flowhub rekey`",
            enrolled.role
        );
        // An empty cell never takes a scope away.
        match scope.filter(|scope| Some(scope) != enrolled.terms.scope.as_ref()) {
            _ if enrolled.revoked => self.revoked.push(name),
            Some(scope) => self.rescoped.push((name, scope)),
            None => self.unchanged += 1,
        }
        Ok(())
    }

    fn show(&self) -> std::io::Result<()> {
        for Enrollment { name, role, terms, .. } in &self.new {
            terminal::print(format_args!("would enroll {name} as {role}{terms}"))?;
        }
        for (name, scope) in &self.rescoped {
            terminal::print(format_args!("would confine {name} to the robots {scope}"))?;
        }
        terminal::print("nothing was changed")
    }

    fn carry_out(&self, globals: &Globals, out: &Path) -> anyhow::Result<()> {
        files::make_private_directory(out)?;
        let (state, is_new_hub) = open_state(globals)?;
        let hubs = addresses(globals, &state)?;
        state.enroll_to_files(&self.new, &hubs, |name| out.join(format!("{name}.toml")))?;
        let counts = [Role::Robot, Role::Observer, Role::Operator].map(|role| {
            let count = self.new.iter().filter(|client| client.role == role).count();
            (count > 0).then(|| format!("{count} {role}{}", if count == 1 { "" } else { "s" }))
        });
        match counts.into_iter().flatten().collect::<Vec<_>>().join(", ") {
            counts if counts.is_empty() => terminal::print("no one in the file is new")?,
            counts => {
                report(globals, &state, is_new_hub, format!("enrolled {counts}"), out, &hubs)?
            }
        }
        let registry = state.registry()?;
        for (name, scope) in &self.rescoped {
            registry.limit(name, |terms| terms.scope = Some(scope.clone()))?;
            terminal::print(format_args!("confined {name} to the robots {scope}"))?;
        }
        Ok(())
    }
}
