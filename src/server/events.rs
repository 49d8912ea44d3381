//! The Operation behind `flowhub events`. It takes a [`Query`] and gives a [`Page`].

use serde::{Deserialize, Serialize};

pub use crate::registry::history::Query;

use crate::engine::mailboxes::Mailboxes;
use crate::hub::Viewer;
use crate::hub::history::Record;
use crate::identity::check_name;
use crate::wire::control::{Refusal, RefusalCode};

pub const PAGE_EVENTS: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct Page {
    /// In the order of their writing.
    pub events: Vec<Record>,
    /// The `after` for what follows these, now or later.
    pub next: Option<i64>,
    /// Whether more may be there already.
    pub is_full: bool,
}

/// A page is short only at the end, and `next` is an event of its own, so neither tells of events
/// that are hidden.
pub async fn read(
    mailboxes: &Mailboxes,
    mut query: Query,
    viewer: &Viewer,
    limit: usize,
) -> Result<Page, Refusal> {
    if let Some(robot) = &query.robot {
        let invalid = |cause| format!("{robot:.80?} is not the name of a client: {cause}");
        check_name(robot).map_err(|cause| Refusal::new(RefusalCode::Invalid, invalid(cause)))?;
    }
    let mut page = Page { events: Vec::new(), next: query.after, is_full: false };
    loop {
        let (asked, seer, room) = (query.clone(), viewer.clone(), limit - page.events.len());
        let read = mailboxes.history.read(viewer.name(), move |it| it.read(&asked, &seer, room));
        let found = read.await?;
        page.next = found.events.last().map(|(id, _)| *id).or(page.next);
        page.events.extend(found.events.into_iter().map(|(_, event)| event));
        (page.is_full, query.after) = (page.events.len() == limit, found.rest);
        if page.is_full || query.after.is_none() {
            return Ok(page);
        }
    }
}
