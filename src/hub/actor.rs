//! Who asks, and whether a name lies within its scope. Every check of a scope is made here.

use super::operations::Operation;
use super::rules::{Action, Subject};
use crate::flow::name::segments;
use crate::identity::{Role, Scope};

#[derive(Clone, Copy)]
pub struct Actor<'a> {
    pub name: &'a str,
    pub role: Role,
    /// `None` for a client that is confined to no robots.
    pub scope: Option<&'a Scope>,
}

impl<'a> From<Subject<'a>> for Actor<'a> {
    fn from((name, role): Subject<'a>) -> Actor<'a> {
        Actor { name, role, scope: None }
    }
}

impl<'a> Actor<'a> {
    pub fn subject(self) -> Subject<'a> {
        (self.name, self.role)
    }

    pub fn scope_has_client(self, name: &str) -> bool {
        self.scope.is_none_or(|scope| name == self.name || scope.has_client(name))
    }

    /// A pattern passes if it could match a name within the scope.
    pub fn scope_allows(self, action: Action, target: &str) -> bool {
        let Some(scope) = self.scope else { return true };
        if let Some(operation) = Operation::named(target).filter(|_| action == Action::Call) {
            return operation.keeps_to_scope();
        }
        let mut path = segments(target).skip_while(|&segment| segment == "replay");
        let is_wildcard = |segment: &str| segment.starts_with('*');
        match (path.next(), path.next()) {
            (Some(first), _) if is_wildcard(first) => true,
            (Some("presence" | "r2r"), Some(second)) if is_wildcard(second) => true,
            (Some("presence"), Some(client)) => self.scope_has_client(client),
            (Some("hub"), Some(second)) if is_wildcard(second) => true,
            (Some("hub"), Some("events")) => {
                path.next().is_some_and(|it| it == self.name || is_wildcard(it))
            }
            (Some("r2r"), Some(unit)) => scope.has_unit(unit),
            (first, _) => first.is_some_and(|client| self.scope_has_client(client)),
        }
    }
}
