//! Who gets each flow, worked out beforehand so that the relay need match no names.

use std::collections::HashMap;

use anyhow::ensure;
use flowhub::flow::name::Pattern;

use super::format::{Audience, MOST_AUDIENCES};
use crate::plan::Plan;

/// Each pattern is tried on each flow.
const MOST_TRIES: usize = 20_000_000;

/// Flows that have the same subscribers share an [`Audience`]. Both lists are by client.
pub struct Routes {
    /// That of each of its publications.
    pub published: Vec<Vec<Audience>>,
    /// Those that it is in, once for each subscription that matches.
    pub subscribed: Vec<Vec<Audience>>,
}

impl Routes {
    pub fn new(plan: &Plan) -> anyhow::Result<Routes> {
        let mut patterns = Vec::new();
        for (index, client) in plan.clients.iter().enumerate() {
            for subscription in &client.subscriptions {
                ensure!(subscription.max_rate_hz.is_none(), "thins no flow to a subscriber's rate");
                patterns.push((index, Pattern::parse(&subscription.pattern)?));
            }
        }
        let tries = patterns.len() * plan.publications().count();
        ensure!(tries <= MOST_TRIES, "takes at most {MOST_TRIES} pairs of a flow and a pattern");
        let mut audiences = HashMap::new();
        let (mut published, mut subscribed) = (Vec::new(), vec![Vec::new(); plan.clients.len()]);
        for client in &plan.clients {
            let mut own = Vec::new();
            for publication in &client.publications {
                let readers = patterns.iter().filter(|it| it.1.covers(&publication.name));
                let next = Audience::try_from(audiences.len())?;
                let audience = audiences.entry(Vec::from_iter(readers.map(|it| it.0)));
                own.push(*audience.or_insert_with_key(|readers| {
                    readers.iter().for_each(|&reader| subscribed[reader].push(next));
                    next
                }));
            }
            published.push(own);
        }
        let fits = subscribed.iter().all(|audiences| audiences.len() <= MOST_AUDIENCES);
        ensure!(fits, "routes to a subscriber in at most {MOST_AUDIENCES} ways");
        Ok(Routes { published, subscribed })
    }
}
