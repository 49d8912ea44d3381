//! The robot's side: the local graph, as flows and Operations under the robot's name.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use flowhub::{PublishOptions, Qos, Request};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::bridge::{Bridge, Side};
use crate::dds::{Graph, Profile, User};
use crate::log::{Trouble, Warnings};
use crate::names;
use crate::offer::{Offer, Topic};
use crate::routes::{Call, Destination, Export, Import, Obey, Route, Routes, Serve, Writers};
use crate::settings::Settings;

/// The least time between two offers, since each has the whole graph.
const OFFER_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// What a graph calls for.
#[derive(Default)]
struct Plan {
    offer: Offer,
    routes: Vec<Route>,
    warnings: BTreeSet<String>,
}

pub async fn run(bridge: Bridge) -> anyhow::Result<()> {
    let (offer, offered) = watch::channel(Arc::<Offer>::default());
    tokio::spawn(serve_definitions(bridge.clone(), offered.clone()));
    let mut publishing = tokio::spawn(publish_offers(bridge.clone(), offered));
    let (mut routes, mut graph) = (Routes::new(bridge.clone()), bridge.domain.watch());
    let (name, mut warnings) = (bridge.client.name(), Warnings::default());
    loop {
        let latest = graph.borrow_and_update().clone();
        let plan = Plan::new(&name, &latest, &bridge.settings);
        warnings.set(plan.warnings);
        routes.set(plan.routes);
        if plan.offer != **offer.borrow() {
            prefetch_definitions(&bridge, &plan.offer, &offer.borrow());
            offer.send_replace(Arc::new(plan.offer));
        }
        tokio::select! {
            outcome = &mut publishing => return outcome?,
            changed = graph.changed() => changed?,
            () = routes.due() => {}
        }
    }
}

impl Plan {
    fn new(robot: &str, graph: &Graph, settings: &Settings) -> Plan {
        let mut plan = Plan::default();
        let mut services = Vec::new();
        // Where a console shares this network, the robots that it shows are not this robot's.
        for (topic, endpoints) in graph.topics.iter().filter(|it| !graph.shown.contains(it.0)) {
            if let Some(name) = names::topic_of(topic).filter(|name| settings.allows(name)) {
                let flow = format!("/{robot}{name}");
                if !settings.is_command(name) {
                    plan.add_outbound(name, &flow, &endpoints.writers, settings);
                }
                // An action's topics come in only if its server is elsewhere.
                let is_served_here =
                    names::action_part(name).is_some() && !endpoints.writers.is_empty();
                if settings.allows_inbound(name) && !is_served_here {
                    plan.add_inbound(name, &flow, &endpoints.readers, settings);
                }
            } else if let Some(name) = names::service_of(topic)
                && settings.allows_inbound(name)
                && let Some(user) = endpoints.readers.first().or(endpoints.writers.first())
                && let Some(type_name) = user.type_name.strip_suffix("_Request")
            {
                if !endpoints.readers.is_empty() {
                    services.push((name, type_name));
                } else if !names::is_node_service(name) {
                    plan.offer.needs.insert(name.into(), type_name.into());
                    plan.routes.push(Route::Call(Call {
                        service: name.into(),
                        type_name: type_name.into(),
                        operation: format!("/{robot}{name}"),
                        timeout: settings.rule(name).timeout,
                        side: Side::Robot,
                    }));
                }
            }
        }
        // If the hub's limit on Operations is reached, the nodes' own services matter most.
        services.sort_by_key(|(name, _)| names::is_node_service(name));
        for (name, type_name) in services {
            plan.offer.services.insert(name.into(), type_name.into());
            let (operation, service) = (format!("/{robot}{name}"), name.into());
            plan.routes.push(Route::Serve(Serve {
                operation,
                service,
                type_name: type_name.into(),
                side: Side::Robot,
            }));
        }
        plan
    }

    fn add_outbound(&mut self, name: &str, flow: &str, writers: &[User], settings: &Settings) {
        let Some(topic) = self.merge(name, writers, Profile::weakest) else { return };
        let profile = topic.profile;
        if !profile.latched && writers.iter().any(|writer| writer.profile.latched) {
            self.warnings.insert(format!("{name} is not latched, since some publishers are not"));
        }
        let route = Export {
            channel: topic.channel(name),
            profile,
            flow: flow.into(),
            destination: Destination::Audience,
            rule: settings.rule(name),
            writers: Writers::new(&topic.channel(name), profile, writers),
        };
        self.offer.outbound.insert(name.into(), topic);
        self.routes.push(Route::Export(route));
    }

    fn add_inbound(&mut self, name: &str, flow: &str, readers: &[User], settings: &Settings) {
        let Some(topic) = self.merge(name, readers, Profile::strongest) else { return };
        let (channel, is_command) = (topic.channel(name), settings.is_command(name));
        let profile = Profile { reliable: true, lifespan: None, ..topic.profile };
        if is_command {
            if profile.latched {
                let why = "commands are never latched, so a transient-local subscriber gets none";
                self.warnings.insert(format!("{name}: {why}"));
            }
            let profile = Profile { latched: false, ..profile };
            self.routes.push(Route::Obey(Obey { flow: flow.into(), channel, profile }));
        } else {
            let mut patterns = vec![format!("{flow}{}*", names::FROM)];
            // Where the robot leaves it free, any program may publish on the plain name.
            patterns.extend((!self.offer.outbound.contains_key(name)).then(|| flow.into()));
            self.routes.extend(patterns.into_iter().map(|pattern| {
                let (channel, rule) = (channel.clone(), settings.rule(name));
                Route::Import(Import { pattern, channel, profile, rule, side: Side::Robot })
            }));
        }
        self.offer.inbound.insert(name.into(), Topic { is_command, ..topic });
    }

    /// One type and one profile for all the endpoints of a kind, if there are any.
    fn merge(
        &mut self,
        name: &str,
        endpoints: &[User],
        merge: fn(Profile, Profile) -> Profile,
    ) -> Option<Topic> {
        let types: BTreeSet<_> = endpoints.iter().map(|it| &it.type_name).collect();
        let type_name = *types.first()?;
        if types.len() > 1 {
            self.warnings
                .insert(format!("{name} has several types, and only {type_name} is carried"));
        }
        let users = || endpoints.iter().filter(|it| it.type_name == *type_name);
        Some(Topic {
            type_name: type_name.clone(),
            type_hash: users().find_map(|it| it.type_hash.clone()),
            profile: users().map(|it| it.profile).reduce(merge)?,
            ..Topic::default()
        })
    }
}

/// Fails if the hub refuses the flow or gives it to another bridge, since no console could then
/// find this one.
async fn publish_offers(
    bridge: Bridge,
    mut offer: watch::Receiver<Arc<Offer>>,
) -> anyhow::Result<()> {
    let flow = format!("/{}{}", bridge.client.name(), names::OFFER);
    // One at a time, so that after an outage the newest does not wait behind many others.
    let options = PublishOptions::new(Qos::reliable().latched()).schema(Offer::schema());
    let publisher = bridge.client.publisher_async(&flow, options).await?;
    loop {
        let payload = offer.borrow_and_update().encode();
        publisher.publish_async(payload).await?;
        sleep(OFFER_INTERVAL).await;
        loop {
            let is_flushed = publisher.flush_async(RETRY_INTERVAL).await.is_ok();
            publisher.status().error.map_or(Ok(()), Err)?;
            tokio::select! {
                changed = offer.changed(), if is_flushed => break changed?,
                () = sleep(if is_flushed { RETRY_INTERVAL } else { OFFER_INTERVAL }) => {}
            }
        }
    }
}

/// A console asks for them with its first message, which should not have to wait.
fn prefetch_definitions(bridge: &Bridge, offer: &Offer, before: &Offer) {
    for (name, topic) in offer.inbound.iter().filter(|it| before.inbound.get(it.0) != Some(it.1)) {
        let (definitions, channel) = (bridge.definitions.clone(), topic.channel(name));
        tokio::spawn(async move { definitions.find(&channel).await });
    }
}

/// Consoles have no other source for the types that the robot subscribes to.
async fn serve_definitions(bridge: Bridge, offer: watch::Receiver<Arc<Offer>>) {
    let operation = format!("/{}{}", bridge.client.name(), names::DEFINITION);
    let serve = async || -> Result<std::convert::Infallible, flowhub::Error> {
        let service = bridge.client.serve_async(&operation).await?;
        loop {
            let request = service.recv_async().await?;
            tokio::spawn(give_definition(bridge.clone(), offer.borrow().clone(), request));
        }
    };
    let mut trouble = Trouble::default();
    loop {
        let Err(error) = serve().await;
        trouble.report(&operation, error);
        sleep(RETRY_INTERVAL).await;
    }
}

async fn give_definition(bridge: Bridge, offer: Arc<Offer>, request: Request) {
    let name = request.params["topic"].as_str().unwrap_or_default();
    let Some(topic) = offer.inbound.get(name) else {
        return request.fail("the robot subscribes to no such topic");
    };
    let definition = bridge.definitions.find(&topic.channel(name)).await;
    _ = request.reply(definition.as_deref().into());
}
