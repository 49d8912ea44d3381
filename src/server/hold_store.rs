//! Keeps the holds in the directory and those on the disk in step.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Mutex;

use super::disk::Disk;
use crate::engine::mailboxes::Mailboxes;
use crate::engine::thread::spawn_task;
use crate::hub::history::{Kind, Record};
use crate::hub::{Hold, IdentityPattern, Input};
use crate::identity::random_bytes;
use crate::registry::{HoldRow, Placing, StateDir};
use crate::wire::control::{Refusal, RefusalCode};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// In the state directory, from when the hub says farewell to other hubs until it has caught up.
const LEFT_FILE: &str = "left-fleet";

pub struct HoldStore {
    state: StateDir,
    pub mailboxes: Arc<Mailboxes>,
    /// Its lock keeps the directory and the disk changing in the same order.
    pending: Mutex<Pending>,
}

struct Pending {
    /// The placings that the disk has yet to take, by token. Their holds are in force meanwhile.
    unsaved: BTreeMap<String, Placing>,
    /// The hub has left the other hubs, whose holds have not waited for it since.
    has_left: bool,
}

impl HoldStore {
    pub fn new(state: &StateDir, mailboxes: &Arc<Mailboxes>) -> Arc<HoldStore> {
        let has_left = state.path().join(LEFT_FILE).exists();
        let pending = Mutex::new(Pending { unsaved: BTreeMap::new(), has_left });
        Arc::new(HoldStore { state: state.clone(), mailboxes: mailboxes.clone(), pending })
    }

    /// The inner error says that the hold is in force, and not saved.
    pub async fn hold(
        self: &Arc<Self>,
        patterns: &[IdentityPattern],
        by: &str,
    ) -> Result<Result<(), Refusal>, Refusal> {
        // The robots stop first, whatever the disk is doing.
        let placings = new_placings(patterns, by);
        self.enforce(from_placings(&placings)).await?;
        Ok(self.merge(placings).await)
    }

    pub async fn release(&self, patterns: &[IdentityPattern], by: &str) -> Result<(), Refusal> {
        let mut pending = self.pending.lock().await;
        let held = self.held_patterns().await?;
        let texts: Vec<_> = patterns.iter().map(IdentityPattern::to_string).collect();
        if let Some(stray) = texts.iter().find(|pattern| !held.contains(*pattern)) {
            let message = format!("there is no hold of exactly '{stray}', so nothing was released");
            return Err(Refusal::new(RefusalCode::Invalid, message));
        }
        self.save(&mut pending).await?;
        self.disk().run(move |registry| registry.holds().remove(&texts)).await?;
        self.lift(patterns.into(), Some(by));
        Ok(())
    }

    /// Lifts only the placings that `by` has made. Another's hold of the same pattern stands.
    pub async fn release_own(
        self: &Arc<Self>,
        patterns: &[IdentityPattern],
        by: &str,
    ) -> Result<(), Refusal> {
        let mut own = self.placed_by(by).await?;
        own.retain(|placing| patterns.iter().any(|it| it.as_str() == placing.pattern));
        if let Some(stray) =
            patterns.iter().find(|it| own.iter().all(|own| own.pattern != it.as_str()))
        {
            let message = format!(
                "{by} has placed no hold of exactly '{stray}' and may lift no other, so nothing \
                 was released"
            );
            return Err(Refusal::new(RefusalCode::Forbidden, message));
        }
        own.iter_mut().for_each(|placing| placing.released = true);
        // Not by way of `merge`, which would keep a release that fails and carry it out later.
        let mut pending = self.pending.lock().await;
        self.save(&mut pending).await?;
        let (held, released) =
            self.disk().run(move |registry| registry.holds().merge(&own)).await?;
        self.lift(
            released
                .iter()
                .flat_map(|pattern| pattern.parse())
                .filter(|it: &IdentityPattern| !pending.has_left || it.as_str() != "*")
                .collect(),
            Some(by),
        );
        self.settle(held, Vec::new(), pending.has_left).await
    }

    /// The placings of this identity that stand.
    pub async fn placed_by(&self, by: &str) -> Result<Vec<Placing>, Refusal> {
        let mut placings = self.placings().await?;
        placings.retain(|placing| !placing.released && placing.by == by);
        Ok(placings)
    }

    /// Takes in what has been placed or released, here or on other hubs. If the disk refuses, the
    /// holds take effect at once, and the releases when it has room.
    pub async fn merge(self: &Arc<Self>, placings: Vec<Placing>) -> Result<(), Refusal> {
        let mut pending = self.pending.lock().await;
        let is_retrying = !pending.unsaved.is_empty();
        for placing in placings {
            let released = placing.released;
            pending.unsaved.entry(placing.token.clone()).or_insert(placing).released |= released;
        }
        let outcome = self.save(&mut pending).await;
        if !pending.unsaved.is_empty() && !is_retrying {
            spawn_task(self.clone().keep_saving());
        }
        outcome
    }

    /// Every placing that this hub knows of.
    pub async fn placings(&self) -> Result<Vec<Placing>, Refusal> {
        let unsaved = Vec::from_iter(self.pending.lock().await.unsaved.values().cloned());
        Ok([self.disk().run(|registry| registry.holds().placings()).await?, unsaved].concat())
    }

    /// Call this before the hub says farewell to other hubs.
    pub async fn leave(&self) {
        self.pending.lock().await.has_left = false;
        if let Err(error) = std::fs::File::create(self.state.path().join(LEFT_FILE)) {
            tracing::error!("start this hub again only where it reaches NATS: {error}");
        }
    }

    /// Call this before any client can connect. A hub that has left the others cannot know which
    /// robots are held, so it holds all until it has caught up.
    pub async fn announce(&self, is_joined: bool) {
        let pending = self.pending.lock().await;
        let holds = self.mailboxes.ask_control(Input::Holds).await;
        for Hold { pattern, by, .. } in holds.iter().flatten().take(10) {
            tracing::warn!("{by} holds {pattern}: no commands until `flowhub release '{pattern}'`");
        }
        self.mailboxes
            .history
            .record(holds.iter().flatten().map(|it| event(it).because("in_force_at_start")));
        if pending.has_left && is_joined {
            tracing::warn!(
                "this hub may have missed holds while it was stopped, so it holds all robots until \
                 it hears from its federation, or until `flowhub release '*'` here"
            );
            let all = new_placings(&Vec::from_iter("*".parse()), "hub");
            _ = self.enforce(from_placings(&all)).await;
        }
    }

    /// Call this whenever the hub has all the holds of another hub, or else of the bucket.
    #[cfg(feature = "nats")]
    pub async fn catch_up(&self) -> Result<(), Refusal> {
        let mut pending = self.pending.lock().await;
        if pending.has_left {
            let saved = self.disk().run(|registry| registry.holds().placings()).await?;
            let mut placings = saved.iter().chain(pending.unsaved.values());
            if placings.all(|it| it.released || it.pattern != "*") {
                self.apply(Vec::new(), &["*".into()]).await?;
            }
            pending.has_left = false;
            _ = std::fs::remove_file(self.state.path().join(LEFT_FILE));
        }
        Ok(())
    }

    /// A new connection each time, so that no hold counts as saved in a file that has been removed.
    pub fn disk(&self) -> Disk {
        Disk::new(&self.state)
    }

    async fn save(&self, Pending { unsaved, has_left }: &mut Pending) -> Result<(), Refusal> {
        if unsaved.is_empty() {
            return Ok(());
        }
        let placings = Vec::from_iter(unsaved.values().cloned());
        match self.disk().run(move |registry| registry.holds().merge(&placings)).await {
            Ok((held, released)) => {
                unsaved.clear();
                self.settle(held, released, *has_left).await
            }
            Err(refusal) => {
                self.apply(from_placings(unsaved.values()), &[]).await.and(Err(refusal))
            }
        }
    }

    /// Brings the directory into line with how some patterns now stand on the disk.
    async fn settle(
        &self,
        held: Vec<HoldRow>,
        mut released: Vec<String>,
        has_left: bool,
    ) -> Result<(), Refusal> {
        // An old release of `*` says nothing of the holds that this hub has missed.
        released.retain(|pattern| !has_left || pattern != "*");
        let held = from_rows(held);
        self.mailboxes.tell_control(Input::Reattribute(held.clone()));
        self.apply(held, &released).await
    }

    async fn keep_saving(self: Arc<Self>) {
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            let mut pending = self.pending.lock().await;
            _ = self.save(&mut pending).await;
            if pending.unsaved.is_empty() {
                return;
            }
        }
    }

    /// Makes and logs those of these changes that are news to the directory.
    async fn apply(&self, mut held: Vec<Hold>, released: &[String]) -> Result<(), Refusal> {
        let before = self.held_patterns().await?;
        held.retain(|hold| !before.contains(hold.pattern.as_str()));
        let outcome = if held.is_empty() { Ok(()) } else { self.enforce(held).await };
        let released = released.iter().filter(|pattern| before.contains(*pattern));
        let released: Vec<IdentityPattern> = released.flat_map(|pattern| pattern.parse()).collect();
        if !released.is_empty() {
            self.lift(released, None);
        }
        outcome
    }

    /// `by` is not known of a release on another hub.
    fn lift(&self, patterns: Vec<IdentityPattern>, by: Option<&str>) {
        patterns.iter().for_each(|pattern| tracing::warn!(by, "releasing {pattern}"));
        let event = |pattern: &IdentityPattern| {
            by.into_iter().fold(Record::new(Kind::Release, pattern.as_str()), Record::by)
        };
        self.mailboxes.history.record(patterns.iter().map(event));
        self.mailboxes.tell_control(Input::Release(patterns));
    }

    async fn enforce(&self, holds: Vec<Hold>) -> Result<(), Refusal> {
        self.mailboxes.ask_control(|reply| Input::Hold(holds.clone(), reply)).await??;
        holds.iter().for_each(|hold| tracing::warn!(by = %hold.by, "holding {}", hold.pattern));
        self.mailboxes.history.record(holds.iter().map(event));
        Ok(())
    }

    async fn held_patterns(&self) -> Result<HashSet<String>, Refusal> {
        let holds = self.mailboxes.ask_control(Input::Holds).await?;
        Ok(holds.iter().map(|hold| hold.pattern.to_string()).collect())
    }
}

fn event(hold: &Hold) -> Record {
    Record::new(Kind::Hold, hold.pattern.as_str()).by(&*hold.by)
}

pub fn new_placings(patterns: &[IdentityPattern], by: &str) -> Vec<Placing> {
    let unix_seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let place = |pattern: &IdentityPattern| {
        let (token, pattern) = (hex::encode_upper(random_bytes::<16>()), pattern.to_string());
        Placing { token, pattern, by: by.into(), unix_seconds, released: false }
    };
    patterns.iter().map(place).collect()
}

pub fn from_rows(rows: Vec<HoldRow>) -> Vec<Hold> {
    let hold = |(pattern, by, unix_seconds): HoldRow| {
        Some(Hold { pattern: pattern.parse().ok()?, by, unix_seconds })
    };
    rows.into_iter().filter_map(hold).collect()
}

/// Those that have not been released.
fn from_placings<'a>(placings: impl IntoIterator<Item = &'a Placing>) -> Vec<Hold> {
    let standing = placings.into_iter().filter(|placing| !placing.released);
    from_rows(standing.map(|it| (it.pattern.clone(), it.by.clone(), it.unix_seconds)).collect())
}
