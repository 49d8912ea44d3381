//! The Operations behind `flowhub hold` and `flowhub release`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::mailboxes::Mailboxes;
use super::unmatched::Unmatched;
use crate::hub::{Directory, Hold, HubCall, NodeId, Viewer, Who};
use crate::identity::Role;
use crate::registry::{HoldRow, Placing, Registry, RegistryError, StateDir};
use crate::wire::control::{Refusal, RefusalCode};

/// Each takes [`Patterns`] and gives a [`Report`].
pub const HOLD: &str = "/hub/hold";
pub const RELEASE: &str = "/hub/release";
pub const LIST: &str = "/hub/holds";
/// Stands in a report for names that an access rule hides from the caller.
pub const HIDDEN: &str = "(hidden)";
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// In the state directory, from when the hub says farewell to other hubs until it has caught up.
const LEFT_FILE: &str = "left-fleet";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Patterns {
    pub patterns: Vec<Who>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// All that are in force.
    pub holds: Vec<Hold>,
    /// The held robots that the patterns match; with no patterns, all of them.
    pub robots: BTreeMap<String, Standing>,
    /// The hubs of the fleet that did not answer. They get the holds once they are back.
    #[serde(default)]
    pub unreached_hubs: Vec<NodeId>,
    /// This hub is out of touch with its fleet, which may have hubs that it has never heard of.
    #[serde(default)]
    pub is_cut_off: bool,
    /// The patterns that are held, and match no enrolled or connected robot.
    #[serde(default)]
    pub unmatched: Vec<Unmatched>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// Its library has closed its command flows, and gives `Stop`.
    Confirmed,
    /// Connected as far as the hub knows, but it has not answered.
    Unconfirmed,
    /// Enrolled and not connected. It is held when it connects.
    Offline,
}

pub(super) struct Desk {
    state: StateDir,
    /// Its lock keeps the directory and the disk changing in the same order.
    unsaved: Mutex<Unsaved>,
    /// The hub has left its fleet, whose holds have not waited for it since.
    has_left: AtomicBool,
}

/// The placings that the disk has yet to take, by token. Their holds are in force meanwhile.
type Unsaved = BTreeMap<String, Placing>;

impl Desk {
    /// Puts the holds on disk into force, before any client can connect.
    pub fn open(state: &StateDir, directory: &mut Directory) -> Result<Arc<Desk>, RegistryError> {
        if let Err(refusal) = directory.hold(stored(&state.registry()?)?) {
            tracing::error!("some holds are not in force: {refusal}");
        }
        for Hold { pattern, by, .. } in directory.holds().iter().take(10) {
            tracing::warn!("{by} holds {pattern}: no commands until `flowhub release '{pattern}'`");
        }
        let has_left = state.path().join(LEFT_FILE).exists().into();
        Ok(Arc::new(Desk { state: state.clone(), unsaved: Mutex::default(), has_left }))
    }

    /// Call this before the hub says farewell to other hubs.
    pub async fn leave(&self) {
        let _order = self.unsaved.lock().await;
        self.has_left.store(false, Relaxed);
        if let Err(error) = std::fs::File::create(self.state.path().join(LEFT_FILE)) {
            tracing::error!("start this hub again only where it reaches NATS: {error}");
        }
    }

    /// A hub that has left cannot know which robots are held, so it holds all until it has caught up.
    pub async fn hold_all_if_left(&self, mailboxes: &Mailboxes) {
        let _order = self.unsaved.lock().await;
        if self.has_left.load(Relaxed) {
            tracing::warn!(
                "this hub may have missed holds while it was stopped, so it holds all robots until \
                 it hears from its fleet, or until `flowhub release '*'` here"
            );
            let all = new_holds(&Vec::from_iter("*".parse()), "hub");
            mailboxes.visit_directory(|directory, _| directory.hold(all)).await;
        }
    }

    /// Call this whenever the hub has all the holds of the bucket, or of another hub.
    #[cfg(feature = "nats")]
    pub async fn catch_up(&self, mailboxes: &Mailboxes) -> Result<(), Refusal> {
        let unsaved = self.unsaved.lock().await;
        if self.has_left.load(Relaxed) {
            let saved = self.on_disk(|registry| registry.holds().placings()).await?;
            if saved.iter().chain(unsaved.values()).all(|it| it.released || it.pattern != "*") {
                apply(mailboxes, Vec::new(), &["*".into()]).await?;
            }
            self.has_left.store(false, Relaxed);
            _ = std::fs::remove_file(self.state.path().join(LEFT_FILE));
        }
        Ok(())
    }

    pub async fn operate(
        self: &Arc<Self>,
        mailboxes: &Arc<Mailboxes>,
        call: &HubCall,
    ) -> Result<Value, Refusal> {
        let params = Option::<Patterns>::deserialize(&call.params);
        let params = params.map_err(|error| Refusal::new(RefusalCode::Invalid, error))?;
        let patterns = params.unwrap_or_default().patterns;
        let mut saved = Ok(());
        match &*call.operation {
            LIST => {}
            _ if patterns.is_empty() => {
                let message = r#"give the robots, as in {"patterns": ["amr-*"]}"#;
                return Err(Refusal::new(RefusalCode::Invalid, message));
            }
            HOLD => saved = self.hold(mailboxes, new_holds(&patterns, &call.caller)).await?,
            _ => self.release(mailboxes, patterns.clone(), &call.caller).await?,
        }
        let look = |directory: &mut Directory, _| (directory.holds(), directory.held_robots());
        let (holds, mut connected) = mailboxes.visit_directory(look).await.ok_or_else(stopping)?;
        let unreached_hubs = self.share(mailboxes, &patterns, &mut connected).await?;
        saved.map_err(|refusal| {
            let message = format!(
                "the hold is in force, but a restart of this hub would end it until it can be \
                 saved: {refusal}"
            );
            Refusal { message, ..refusal }
        })?;
        let asked = patterns.clone();
        let viewer = call.viewer.clone();
        let report = move |registry: &Registry| {
            Report::new(registry, holds, connected, &patterns, |name| viewer.sees_client(name))
        };
        let is_cut_off = mailboxes.fleet.as_ref().is_some_and(|outlet| !outlet.is_connected());
        let report = Report { unreached_hubs, is_cut_off, ..self.on_disk(report).await? };
        if let Some(message) = Unmatched::describe(&report.unmatched)
            && &*call.operation == HOLD
        {
            return Err(Refusal::new(RefusalCode::Invalid, message));
        }
        Ok(json!(report.seen_by(&call.viewer, &asked)))
    }

    /// The inner error says that the hold is in force, and not saved.
    async fn hold(
        self: &Arc<Self>,
        mailboxes: &Arc<Mailboxes>,
        holds: Vec<Hold>,
    ) -> Result<Result<(), Refusal>, Refusal> {
        let applied = holds.clone();
        // The robots stop first, whatever the disk is doing.
        let outcome = mailboxes.visit_directory(|directory, _| directory.hold(applied)).await;
        outcome.ok_or_else(stopping)??;
        holds.iter().for_each(|hold| tracing::warn!(by = %hold.by, "holding {}", hold.pattern));
        Ok(self.merge(mailboxes, holds.iter().map(new_placing).collect()).await)
    }

    async fn release(
        &self,
        mailboxes: &Mailboxes,
        patterns: Vec<Who>,
        by: &str,
    ) -> Result<(), Refusal> {
        let mut unsaved = self.unsaved.lock().await;
        let holds = mailboxes.visit_directory(|directory, _| directory.holds()).await;
        let held: BTreeSet<_> =
            holds.ok_or_else(stopping)?.into_iter().map(|it| it.pattern).collect();
        if let Some(stray) = patterns.iter().find(|pattern| !held.contains(pattern)) {
            let message = format!("there is no hold of exactly '{stray}', so nothing was released");
            return Err(Refusal::new(RefusalCode::Invalid, message));
        }
        let texts: Vec<_> = patterns.iter().map(Who::to_string).collect();
        self.save(mailboxes, &mut unsaved).await?;
        self.on_disk(move |registry| registry.holds().remove(&texts)).await?;
        patterns.iter().for_each(|pattern| tracing::warn!(%by, "releasing {pattern}"));
        let release = move |directory: &mut Directory, _| directory.release(&patterns);
        mailboxes.visit_directory(release).await.ok_or_else(stopping)
    }

    /// Takes in what has been placed or released, here or on other hubs. If the disk refuses, the
    /// holds take effect at once, and the releases when it has room.
    pub async fn merge(
        self: &Arc<Self>,
        mailboxes: &Arc<Mailboxes>,
        placings: Vec<Placing>,
    ) -> Result<(), Refusal> {
        let mut unsaved = self.unsaved.lock().await;
        let is_retrying = !unsaved.is_empty();
        for placing in placings {
            let released = placing.released;
            unsaved.entry(placing.token.clone()).or_insert(placing).released |= released;
        }
        let outcome = self.save(mailboxes, &mut unsaved).await;
        if !unsaved.is_empty() && !is_retrying {
            tokio::spawn(self.clone().keep_saving(mailboxes.clone()));
        }
        outcome
    }

    /// Every placing that this hub knows of.
    pub(super) async fn placings(&self) -> Result<Vec<Placing>, Refusal> {
        let unsaved = Vec::from_iter(self.unsaved.lock().await.values().cloned());
        Ok([self.on_disk(|registry| registry.holds().placings()).await?, unsaved].concat())
    }

    async fn save(&self, mailboxes: &Mailboxes, unsaved: &mut Unsaved) -> Result<(), Refusal> {
        if unsaved.is_empty() {
            return Ok(());
        }
        let placings = Vec::from_iter(unsaved.values().cloned());
        match self.on_disk(move |registry| registry.holds().merge(&placings)).await {
            Ok((held, released)) => {
                unsaved.clear();
                apply(mailboxes, held, &released).await
            }
            Err(refusal) => {
                let standing = unsaved.values().filter(|placing| !placing.released);
                let held = standing.map(|it| (it.pattern.clone(), it.by.clone(), it.unix_seconds));
                apply(mailboxes, held.collect(), &[]).await.and(Err(refusal))
            }
        }
    }

    async fn keep_saving(self: Arc<Self>, mailboxes: Arc<Mailboxes>) {
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            let mut unsaved = self.unsaved.lock().await;
            _ = self.save(&mailboxes, &mut unsaved).await;
            if unsaved.is_empty() {
                return;
            }
        }
    }

    pub(super) async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Registry) -> Result<T, RegistryError> + Send + 'static,
    ) -> Result<T, Refusal> {
        let state = self.state.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&state.registry()?)).await;
        outcome.map_err(|_| stopping())?.map_err(|error| Refusal::new(RefusalCode::Failed, error))
    }
}

/// Makes and logs those of these changes that are news to the directory.
async fn apply(
    mailboxes: &Mailboxes,
    held: Vec<HoldRow>,
    released: &[String],
) -> Result<(), Refusal> {
    let mut held: Vec<_> = held.into_iter().filter_map(from_row).collect();
    let mut released: Vec<Who> = released.iter().flat_map(|pattern| pattern.parse()).collect();
    let change = move |directory: &mut Directory, _| {
        let before: BTreeSet<_> = directory.holds().into_iter().map(|it| it.pattern).collect();
        held.retain(|hold| !before.contains(&hold.pattern));
        released.retain(|pattern| before.contains(pattern));
        held.iter().for_each(|hold| tracing::warn!(by = %hold.by, "holding {}", hold.pattern));
        released.iter().for_each(|pattern| tracing::warn!("releasing {pattern}"));
        let outcome = if held.is_empty() { Ok(()) } else { directory.hold(held) };
        if !released.is_empty() {
            directory.release(&released);
        }
        outcome
    };
    mailboxes.visit_directory(change).await.ok_or_else(stopping)?
}

/// Does what the Operation would, to the registry of a hub that is not running.
pub fn operate_on_disk(
    registry: &Registry,
    operation: &str,
    patterns: &[Who],
    by: &str,
) -> Result<Report, RegistryError> {
    match operation {
        HOLD => registry.holds().add(&rows(&new_holds(patterns, by)))?,
        RELEASE => {
            registry.holds().remove(&patterns.iter().map(Who::to_string).collect::<Vec<_>>())?
        }
        _ => {}
    }
    let members = registry.known_hubs().list()?.into_iter().filter(|(_, is_member)| *is_member);
    let report = Report::new(registry, stored(registry)?, BTreeMap::new(), patterns, |_| true)?;
    Ok(Report { unreached_hubs: members.map(|(node, _)| node).collect(), ..report })
}

impl Report {
    fn new(
        registry: &Registry,
        holds: Vec<Hold>,
        connected: BTreeMap<String, bool>,
        patterns: &[Who],
        may_suggest: impl Fn(&str) -> bool,
    ) -> Result<Report, RegistryError> {
        let held: BTreeSet<_> = holds.iter().map(|hold| hold.pattern.as_str()).collect();
        let enrolled = registry.list()?.into_iter().map(|entry| entry.enrollment);
        let enrolled = enrolled.filter(|found| found.role == Role::Robot && !found.revoked);
        let enrolled = Vec::from_iter(enrolled.map(|found| found.name));
        let names = enrolled.iter().chain(connected.keys()).map(String::as_str).collect();
        let standing = patterns.iter().filter(|pattern| held.contains(pattern.as_str()));
        let unmatched = Unmatched::find(standing, &names, may_suggest);
        let offline = enrolled.into_iter().filter(|it| !it.ends_with('*') && is_among(&held, it));
        let mut robots: BTreeMap<_, _> = offline.map(|name| (name, Standing::Offline)).collect();
        robots.extend(connected.into_iter().map(|(name, is_confirmed)| {
            (name, if is_confirmed { Standing::Confirmed } else { Standing::Unconfirmed })
        }));
        let asked: BTreeSet<_> = patterns.iter().map(Who::as_str).collect();
        robots.retain(|name, _| asked.is_empty() || is_among(&asked, name));
        Ok(Report { holds, robots, unreached_hubs: Vec::new(), is_cut_off: false, unmatched })
    }

    /// Whoever may place holds must learn that one is not confirmed, and must be able to lift it.
    /// So it sees every hold's pattern, and as one entry the hidden robots that it has not named.
    fn seen_by(mut self, viewer: &Viewer, asked: &[Who]) -> Report {
        let may_hold = viewer.may_call(HOLD);
        let is_named = |name: &str| may_hold && asked.iter().any(|who| who.as_str() == name);
        let (seen, hidden): (BTreeMap<_, _>, BTreeMap<_, _>) = self
            .robots
            .into_iter()
            .partition(|(name, _)| viewer.sees_client(name) || is_named(name));
        self.robots = seen;
        self.unmatched.retain(|_| may_hold);
        self.holds.retain(|Hold { pattern, .. }| {
            may_hold
                || viewer.sees_client(pattern.as_str())
                || (pattern.as_str().ends_with('*')
                    && self.robots.keys().any(|it| pattern.covers(it)))
        });
        for hold in self.holds.iter_mut().filter(|hold| !viewer.sees_client(&hold.by)) {
            hold.by = HIDDEN.into();
        }
        let worst = [Standing::Unconfirmed, Standing::Offline, Standing::Confirmed]
            .into_iter()
            .find(|standing| may_hold && hidden.values().any(|found| found == standing));
        self.robots.extend(worst.map(|standing| (HIDDEN.into(), standing)));
        self
    }
}

fn is_among(patterns: &BTreeSet<&str>, name: &str) -> bool {
    Who::all_matching(name).any(|pattern| patterns.contains(pattern.as_str()))
}

fn new_holds(patterns: &[Who], by: &str) -> Vec<Hold> {
    let unix_seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let hold = |pattern: &Who| Hold { pattern: pattern.clone(), by: by.into(), unix_seconds };
    patterns.iter().map(hold).collect()
}

fn new_placing(hold: &Hold) -> Placing {
    let token = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new());
    Placing {
        token: hex::encode_upper(token.expect("the kernel gives random bytes").expose()),
        pattern: hold.pattern.to_string(),
        by: hold.by.clone(),
        unix_seconds: hold.unix_seconds,
        released: false,
    }
}

fn rows(holds: &[Hold]) -> Vec<HoldRow> {
    holds.iter().map(|it| (it.pattern.to_string(), it.by.clone(), it.unix_seconds)).collect()
}

fn stored(registry: &Registry) -> Result<Vec<Hold>, RegistryError> {
    Ok(registry.holds().list()?.into_iter().filter_map(from_row).collect())
}

fn from_row((pattern, by, unix_seconds): HoldRow) -> Option<Hold> {
    Some(Hold { pattern: pattern.parse().ok()?, by, unix_seconds })
}

fn stopping() -> Refusal {
    Refusal::new(RefusalCode::ShuttingDown, "the hub is shutting down")
}
