//! The part of an endpoint's QoS that the bridge carries over.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub reliable: bool,
    /// Transient-local.
    pub latched: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifespan: Option<Duration>,
}

impl Profile {
    pub const BEST_EFFORT: Profile =
        Profile { reliable: false, latched: false, deadline: None, lifespan: None };
    pub const RELIABLE: Profile = Profile { reliable: true, ..Profile::BEST_EFFORT };
    pub const LATCHED: Profile = Profile { latched: true, ..Profile::RELIABLE };

    /// Whether a writer with this profile matches a reader with that one.
    pub fn satisfies(self, asked: Profile) -> bool {
        (self.reliable || !asked.reliable)
            && (self.latched || !asked.latched)
            && asked.deadline.is_none_or(|asked| self.deadline.is_some_and(|it| it <= asked))
    }

    /// What two writers both offer.
    pub fn weakest(self, other: Profile) -> Profile {
        let longer = |first: Option<Duration>, second| Some(first?.max(second?));
        Profile {
            reliable: self.reliable && other.reliable,
            latched: self.latched && other.latched,
            deadline: longer(self.deadline, other.deadline),
            lifespan: longer(self.lifespan, other.lifespan),
        }
    }

    /// What a writer must offer to satisfy two readers.
    pub fn strongest(self, other: Profile) -> Profile {
        Profile {
            reliable: self.reliable || other.reliable,
            latched: self.latched || other.latched,
            deadline: self.deadline.into_iter().chain(other.deadline).min(),
            lifespan: None,
        }
    }
}
