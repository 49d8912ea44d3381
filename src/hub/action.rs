//! What both the rules and the policy speak of.

use std::time::Duration;

/// The longest TTL and deadline that a command of any name may have.
pub(super) const LONGEST_COMMAND_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Publish,
    /// Publish with the command class.
    Command,
    Subscribe,
    Serve,
    Call,
}
