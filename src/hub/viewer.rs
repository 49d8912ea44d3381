//! What the hub's listings may show to one caller.

use std::sync::Arc;

use super::policy::{Denial, Policy};
use super::rules::{Action, Subject};
use crate::identity::Role;
use crate::wire::originals::Original;

/// A client under the rules that were in force when it asked. The default sees everything.
#[derive(Clone, Default)]
pub struct Viewer(Option<(Policy, Arc<str>, Role)>);

impl Viewer {
    pub fn new(policy: &Policy, (name, role): Subject) -> Viewer {
        Viewer(Some((policy.clone(), name.into(), role)))
    }

    pub fn name(&self) -> &str {
        self.0.as_ref().map_or("", |(_, name, _)| name)
    }

    pub fn sees_flow(&self, name: &str, originals: &[Original]) -> bool {
        self.passes(|policy, subject| policy.read_denial(subject, name, originals).is_none())
    }

    /// Whether an access rule denies it a flow. Its role alone does not count.
    pub fn is_denied_by_rule(&self, name: &str) -> bool {
        !self.passes(|policy, subject| {
            !matches!(policy.read_denial(subject, name, &[]), Some(Denial::Rule(_)))
        })
    }

    /// Whether any access rule keeps anything from it.
    pub fn is_restricted(&self) -> bool {
        !self.passes(|policy, subject| !policy.rules.restricts(subject))
    }

    pub fn sees_client(&self, name: &str) -> bool {
        self.passes(|policy, subject| policy.rules.hiding(subject, name).is_none())
    }

    pub fn may_call(&self, operation: &str) -> bool {
        self.passes(|policy, subject| policy.authorize(subject, Action::Call, operation).is_ok())
    }

    fn passes(&self, test: impl FnOnce(&Policy, Subject) -> bool) -> bool {
        self.0.as_ref().is_none_or(|(policy, name, role)| test(policy, (name, *role)))
    }
}
