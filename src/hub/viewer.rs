//! What the hub's listings may show to one caller.

use std::sync::Arc;

use super::actor::Actor;
use super::policy::{Denial, Policy};
use super::rules::Action;
use crate::identity::{Role, Scope};
use crate::wire::originals::Original;

/// A client under the scope and rules that were in force when it asked. The default sees everything.
#[derive(Clone, Default)]
pub struct Viewer(Option<(Policy, Arc<str>, Role, Option<Scope>)>);

impl Viewer {
    pub fn new(policy: &Policy, Actor { name, role, scope }: Actor) -> Viewer {
        Viewer(Some((policy.clone(), name.into(), role, scope.cloned())))
    }

    pub fn name(&self) -> &str {
        self.0.as_ref().map_or("", |(_, name, ..)| name)
    }

    pub fn scope(&self) -> Option<&Scope> {
        self.0.as_ref()?.3.as_ref()
    }

    pub fn sees_flow(&self, name: &str, originals: &[Original]) -> bool {
        self.passes(|policy, actor| policy.read_denial(actor, name, originals).is_none())
    }

    /// Whether its scope or an access rule denies it a flow. Its role alone does not count.
    pub fn is_kept_from(&self, name: &str) -> bool {
        !self.passes(|policy, actor| {
            matches!(policy.read_denial(actor, name, &[]), None | Some(Denial::Role))
        })
    }

    /// Whether its scope or any access rule keeps anything from it.
    pub fn is_restricted(&self) -> bool {
        !self.passes(|policy, actor| !policy.restricts(actor))
    }

    pub fn sees_client(&self, name: &str) -> bool {
        self.passes(|policy, actor| policy.hiding(actor, name).is_none())
    }

    pub fn may_call(&self, operation: &str) -> bool {
        self.passes(|policy, actor| policy.decide(actor, Action::Call, operation).0)
    }

    fn passes(&self, test: impl FnOnce(&Policy, Actor) -> bool) -> bool {
        self.0.as_ref().is_none_or(|(policy, name, role, scope)| {
            test(policy, Actor { name, role: *role, scope: scope.as_ref() })
        })
    }
}
