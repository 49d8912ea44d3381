//! The console's side: each robot's offer, as topics and services under `/NAME`.

use std::collections::BTreeSet;

use crate::bridge::{Bridge, Side};
use crate::dds::{Graph, Profile};
use crate::fleet::Fleet;
use crate::log::Warnings;
use crate::names::{self, Channel};
use crate::offer::{Offer, Topic};
use crate::routes::{
    Call, Destination, Drive, Export, Import, Route, Routes, Serve, Writers, sleep_until,
};
use crate::settings::Settings;

pub async fn run(bridge: Bridge) -> anyhow::Result<()> {
    let offers = bridge.client.subscribe_async(&format!("/*{}", names::OFFER)).await?;
    let (mut routes, mut graphs) = (Routes::new(bridge.clone()), bridge.domain.watch());
    let (mut fleet, console) = (Fleet::default(), names::token(&bridge.client.name()));
    let mut warnings = Warnings::default();
    loop {
        tokio::select! {
            received = offers.next_async() => fleet.handle(received?),
            changed = graphs.changed() => changed?,
            () = sleep_until(fleet.next_arrival()) => {}
            () = routes.due() => {}
        }
        while let Some(received) = offers.try_next()? {
            fleet.handle(received);
        }
        let (mut wanted, graph) = (Vec::new(), graphs.borrow_and_update().clone());
        let mut mismatches = BTreeSet::new();
        for (namespace, (robot, offer)) in fleet.present() {
            let view = View {
                robot,
                namespace,
                console: &console,
                graph: &graph,
                settings: &bridge.settings,
            };
            view.add_routes(offer, &mut wanted);
            mismatches.extend(view.mismatches(offer));
        }
        routes.set(wanted);
        warnings.set(mismatches);
    }
}

/// One robot as this console shows it.
struct View<'a> {
    robot: &'a str,
    namespace: String,
    console: &'a str,
    graph: &'a Graph,
    settings: &'a Settings,
}

impl View<'_> {
    fn add_routes(&self, offer: &Offer, routes: &mut Vec<Route>) {
        let View { robot, settings, graph, .. } = *self;
        for (name, topic) in &offer.outbound {
            let (local, pattern) = self.names(name);
            if settings.allows(&local) {
                routes.push(Route::Import(Import {
                    pattern,
                    channel: topic.channel(&local),
                    profile: topic.profile,
                    rule: settings.rule(&local),
                    side: Side::Console,
                }));
            }
        }
        for (name, topic) in &offer.inbound {
            let (local, flow) = self.names(name);
            let (channel, rule) = (topic.channel(&local), settings.rule(&local));
            let writers = graph.writers(&channel.topic);
            // A reader with no publisher here would only get the bridge's own messages.
            if !settings.allows_inbound(&local)
                || (writers.is_empty() && offer.outbound.contains_key(name))
            {
                continue;
            }
            let (robot, name) = (robot.to_owned(), name.clone());
            if topic.is_command {
                routes.push(Route::Drive(Drive { channel, robot, topic: name, flow, rule }));
                continue;
            }
            // It is no more than the robot's nodes ask for, and than the nodes here offer.
            let offered = writers.iter().map(|it| it.profile).reduce(Profile::weakest);
            let profile = Profile {
                deadline: None,
                ..topic.profile.weakest(offered.unwrap_or(topic.profile))
            };
            let profile = Profile { lifespan: offered.and_then(|it| it.lifespan), ..profile };
            routes.push(Route::Export(Export {
                writers: Writers::new(&channel, profile, writers),
                channel,
                profile,
                flow: format!("{flow}{}{}", names::FROM, self.console),
                destination: Destination::Robot { robot, topic: name },
                rule,
            }));
        }
        for (name, type_name) in &offer.services {
            let (service, operation) = self.names(name);
            // Seven for each node of each robot would swamp discovery, so these come on demand.
            let is_unused = names::is_node_service(name)
                && graph.writers(&names::dds_requests(&service)).is_empty();
            if !is_unused && settings.allows_inbound(&service) {
                let (type_name, timeout) = (type_name.clone(), settings.rule(&service).timeout);
                routes.push(Route::Call(Call {
                    service,
                    type_name,
                    operation,
                    timeout,
                    side: Side::Console,
                }));
            }
        }
        for (name, type_name) in &offer.needs {
            let (service, operation) = self.names(name);
            let requests = Channel::requests(&service, type_name);
            let is_served =
                graph.readers(&requests.topic).iter().any(|it| it.type_name == requests.type_name);
            if is_served && settings.allows_inbound(&service) {
                let (type_name, side) = (type_name.clone(), Side::Console);
                routes.push(Route::Serve(Serve { operation, service, type_name, side }));
            }
        }
    }

    /// DDS connects nothing to a node that has another type for a topic, and does not say so.
    fn mismatches(&self, offer: &Offer) -> Vec<String> {
        let mut mismatches = Vec::new();
        for (topics, is_inbound) in [(&offer.inbound, true), (&offer.outbound, false)] {
            for (name, Topic { type_name, .. }) in topics {
                let (local, _) = self.names(name);
                let topic = names::dds_topic(&local);
                let users = if is_inbound {
                    self.graph.writers(&topic)
                } else {
                    self.graph.readers(&topic)
                };
                mismatches.extend(users.iter().filter(|it| it.type_name != *type_name).map(|it| {
                    format!(
                        "{local} is {type_name} on the robot, and {} in a node here",
                        it.type_name
                    )
                }));
            }
        }
        mismatches
    }

    /// What a name of the robot's is here, and at the hub.
    fn names(&self, name: &str) -> (String, String) {
        (format!("/{}{name}", self.namespace), format!("/{}{name}", self.robot))
    }
}
