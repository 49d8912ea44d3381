//! What all of a bridge's routes share.

use std::sync::Arc;

use flowhub::Client;

use crate::dds::{Domain, Repliers};
use crate::definitions::Definitions;
use crate::routes::OpenGoals;
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::Subcommand)]
pub enum Side {
    /// Offer the local ROS 2 graph under the credential's name
    Robot,
    /// Show every robot that the credential may see, as /NAME/...
    Console,
}

#[derive(Clone)]
pub struct Bridge {
    pub client: Client,
    pub domain: Arc<Domain>,
    pub definitions: Arc<Definitions>,
    pub settings: Arc<Settings>,
    pub goals: OpenGoals,
    pub repliers: Repliers,
}

impl Bridge {
    pub fn new(client: Client, domain: Arc<Domain>, settings: Settings) -> Bridge {
        let definitions = Arc::new(Definitions::new(domain.clone()));
        Bridge {
            client,
            domain,
            definitions,
            settings: Arc::new(settings),
            goals: OpenGoals::default(),
            repliers: Repliers::default(),
        }
    }
}
