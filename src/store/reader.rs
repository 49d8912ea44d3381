//! One client's reading of the log: the pages that it is sent, at the pace at which it takes them.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use rusqlite::{Connection, Result};

use super::archive::Archive;
use super::entry::{Change, Key};
use super::log::{Log, RunHead, Selection};
use super::subscriptions::{MAX_OF_AN_IDENTITY, MAX_SUBSCRIPTIONS, Missed};
use crate::flow::WINDOW_BYTES;
use crate::hub::Command;
use crate::hub::stored::NewReader;
use crate::wire::control::{Control, Refusal, RefusalCode};
use crate::wire::signal::GapReason;
use crate::wire::stored::{Page, PageGap, PageRun, ReadProgress, ReadResponse, join, part_of_run};

const PAGE_BYTES: usize = 128 << 10;
/// What the description of a flow counts for in a page, beside its schema.
const DESCRIPTION_BYTES: usize = 512;
const DESCRIBED_FLOWS: usize = 1 << 16;

pub struct Reader {
    pub terms: NewReader,
    selection: Selection,
    /// It has been sent everything up to here. `None` until it has been accepted.
    pub cursor: Option<u64>,
    /// The position of the last message or gap that it was sent.
    last_sent: u64,
    sent_bytes: u64,
    progress: ReadProgress,
    /// The last acknowledgement that was passed on.
    submitted: u64,
    /// Where its subscription stood when it started.
    started: u64,
    /// It has been told of the log's holes up to here.
    hole: u64,
    described: BTreeSet<u64>,
    /// The flows that have lost messages ahead of it, where no one has counted those.
    overtaken: BTreeSet<Arc<str>>,
}

impl Reader {
    pub fn new(terms: NewReader) -> Reader {
        Reader {
            selection: Selection::new(terms.pattern.clone()),
            terms,
            cursor: None,
            last_sent: 0,
            sent_bytes: 0,
            progress: ReadProgress::default(),
            submitted: 0,
            started: 0,
            hole: 0,
            described: BTreeSet::new(),
            overtaken: BTreeSet::new(),
        }
    }

    pub fn key(&self) -> Option<Key> {
        Some((self.terms.identity.clone(), self.terms.request.name.clone()?))
    }

    /// What must be in the store before a named reader can start.
    pub fn claim(&self) -> Option<Change> {
        let NewReader { pattern, token, request, .. } = &self.terms;
        let (pattern, token) = (pattern.to_string(), *token);
        let (key, from, after) = (self.key()?, request.from, request.after);
        Some(Change::Subscribe { key, pattern, from, after, token, made: None })
    }

    /// Why it may not have its subscription, or no longer.
    pub fn objection(&self, archive: &Archive) -> Option<Refusal> {
        let (key, NewReader { pattern, token, .. }) = (self.key()?, &self.terms);
        let name = &key.1;
        let (code, message) = match archive.subscriptions.all.get(&key) {
            Some(found) if found.selection.pattern != *pattern => (
                RefusalCode::Invalid,
                format!(
                    "the subscription {name} is to {}, not {pattern}; choose another name, or run \
                     `flowhub stored unsubscribe {}/{name}`",
                    found.selection.pattern, key.0
                ),
            ),
            Some(found) if found.token == *token => return None,
            Some(_) => (
                RefusalCode::NameHeld,
                format!("another program of {} has taken over the subscription {name}", key.0),
            ),
            None if self.cursor.is_none() && !archive.subscriptions.has_room_for(&key.0) => (
                RefusalCode::LimitReached,
                format!(
                    "the hub keeps at most {MAX_OF_AN_IDENTITY} named subscriptions for a client \
                     and {MAX_SUBSCRIPTIONS} in all; see `flowhub stored subscriptions`"
                ),
            ),
            None => (
                RefusalCode::NoSuchFlow,
                format!("an operator has deleted the subscription {name}"),
            ),
        };
        Some(Refusal::new(code, message))
    }

    /// Gives the response that accepts it.
    pub fn start(&mut self, sql: &Connection, archive: &Archive) -> Result<Command> {
        let named = self.key().and_then(|key| archive.subscriptions.all.get(&key));
        let position = match self.terms.request.after.max(named.map(|it| it.position)) {
            Some(position) => position,
            None => archive.position_of(sql, self.terms.request.from)?,
        };
        // A look at the history from its start has missed nothing.
        self.hole =
            if named.is_none() && position == 0 { archive.log.marks.hole } else { position };
        (self.cursor, self.last_sent) = (Some(position), position);
        self.started = named.map_or(0, |it| it.position);
        let (request, position) = (self.terms.request.request, Some(position));
        Ok(self.tell(Control::ReadResponse(ReadResponse { request, position, refusal: None })))
    }

    pub fn refuse(&self, refusal: Refusal) -> Command {
        let (request, refusal) = (self.terms.request.request, Some(refusal));
        self.tell(Control::ReadResponse(ReadResponse { request, position: None, refusal }))
    }

    pub fn tell(&self, message: Control) -> Command {
        Command::Send(self.terms.connection, message.encode(self.terms.feed))
    }

    pub fn handle_progress(&mut self, ReadProgress { bytes, finished }: ReadProgress) {
        self.progress.bytes = bytes.clamp(self.progress.bytes, self.sent_bytes);
        self.progress.finished = self.progress.finished.max(finished.min(self.last_sent));
    }

    /// A new acknowledgement, with its position. If `has_waiting` says that its subscription has more
    /// although it has finished with all that it was sent, it passes what it will never be sent.
    pub fn take_acknowledgement(
        &mut self,
        has_waiting: impl FnOnce(&Key) -> bool,
    ) -> Option<(Change, u64)> {
        let finished = self.progress.finished;
        let passes = finished.max(self.started) >= self.last_sent
            && self.key().is_some_and(|key| has_waiting(&key));
        let position = if passes { self.cursor? } else { finished };
        let key = (position > self.submitted).then(|| self.key())??;
        self.submitted = position;
        Some((Change::Acknowledge { key, position }, position))
    }

    /// These runs are being deleted.
    pub fn note_deletion(&mut self, log: &Log, runs: &[RunHead]) {
        let Some(cursor) = self.cursor.filter(|_| self.terms.request.name.is_none()) else {
            return;
        };
        self.refresh(log);
        for head in runs.iter().filter(|it| it.position > cursor) {
            if let Some(flow) = log.flows.get(&head.flow)
                && self.selection.flows.contains(&head.flow)
            {
                self.overtaken.insert(flow.description.name.clone());
            }
        }
    }

    /// Whether it has room for a page, and there may be one.
    pub fn is_hungry(&self, log: &Log) -> bool {
        self.cursor.is_some_and(|cursor| cursor < log.marks.position)
            && self.sent_bytes - self.progress.bytes < WINDOW_BYTES
    }

    /// Moves on through the log, and gives the messages for its feed. There may be none.
    pub fn read(&mut self, sql: &Connection, archive: &Archive, now: i64) -> Result<Vec<Bytes>> {
        let (Some(cursor), log) = (self.cursor, &archive.log) else { return Ok(Vec::new()) };
        self.refresh(log);
        if self.hole < log.marks.hole {
            self.hole = log.marks.hole;
            self.overtaken.insert(self.terms.pattern.as_str().into());
        }
        let named = self.key().and_then(|key| archive.subscriptions.all.get(&key));
        let missed = named.map_or(Ok(Vec::new()), |it| it.missed_after(sql, cursor))?;
        let end = missed.first().map_or(log.marks.position, |gap| gap.position - 1);
        let (mut page, mut body) = (Page::default(), Vec::new());
        let reason = GapReason::Deleted as u8;
        let unknown = |flow| PageGap { flow, position: cursor, count: None, reason };
        page.gaps.extend(std::mem::take(&mut self.overtaken).into_iter().map(unknown));
        let mut reached = match log.skip(sql, &self.selection.flows, cursor)? {
            Some(start) if start < end => {
                self.fill(sql, log, (cursor, start, end), now, &mut page, &mut body)?
            }
            _ => end,
        };
        if reached == end && page.runs.is_empty() && !missed.is_empty() {
            let next_run = Log::next(sql, end)?.map_or(u64::MAX, |head| head.position);
            for Missed { flow, position, count } in missed {
                if position < next_run {
                    reached = position;
                    let gap = PageGap { flow, position, count: Some(count), reason };
                    page.gaps.extend(self.terms.viewer.sees_flow(&gap.flow, &[]).then_some(gap));
                }
            }
        }
        self.cursor = Some(reached);
        let last_run = page.runs.last().map(|run| run.1 + u64::from(run.2) - 1);
        let Some(last) = last_run.max(page.gaps.last().map(|gap| gap.position)) else {
            return Ok(Vec::new());
        };
        page.detached = body.len() > 2 * PAGE_BYTES;
        let messages: Vec<Bytes> = match page.detached {
            true => vec![join(&page, []).into(), body.into()],
            false => vec![join(&page, [&body[..]]).into()],
        };
        self.sent_bytes += messages.iter().map(|it| it.len() as u64).sum::<u64>();
        self.last_sent = last;
        Ok(messages)
    }

    pub fn forget_flows(&mut self) {
        self.selection = Selection::new(self.terms.pattern.clone());
    }

    fn refresh(&mut self, log: &Log) {
        let viewer = &self.terms.viewer;
        self.selection.refresh(log, |flow| viewer.sees_flow(&flow.name, &flow.originals));
    }

    /// Adds the runs from `start` to `end`, as far as they fit, and says how far that was.
    fn fill(
        &mut self,
        sql: &Connection,
        log: &Log,
        (cursor, start, end): (u64, u64, u64),
        now: i64,
        page: &mut Page,
        body: &mut Vec<u8>,
    ) -> Result<u64> {
        if self.described.len() > DESCRIBED_FLOWS {
            self.described.clear();
            page.forget = true;
        }
        let (mut reached, mut head_bytes) = (cursor, 0);
        let has_had_all = Log::scan(sql, start, |head| {
            if head.position > end {
                reached = end;
                return Ok(false);
            }
            let flow =
                log.flows.get(&head.flow).filter(|_| self.selection.flows.contains(&head.flow));
            let Some(flow) = flow.map(|flow| &flow.description) else {
                reached = head.position;
                return Ok(true);
            };
            let fits = |length| head_bytes + body.len() + length as usize <= PAGE_BYTES;
            if !page.runs.is_empty() && !head.length.is_some_and(fits) {
                return Ok(false);
            }
            let first = head.first().max(cursor + 1);
            let count = (head.position + 1 - first) as u32;
            reached = head.position;
            if head.length.is_none() {
                let (flow, reason) = (flow.name.clone(), GapReason::Interrupted as u8);
                page.gaps.push(PageGap {
                    flow,
                    position: reached,
                    count: Some(count.into()),
                    reason,
                });
                return Ok(false);
            }
            if self.described.insert(head.flow) {
                page.flows.push((head.flow, flow.clone()));
                head_bytes += DESCRIPTION_BYTES;
                head_bytes += flow.schema.as_ref().map_or(0, |it| it.definition.len());
            }
            let length = Log::read(sql, head, |bytes| {
                let bytes = part_of_run(bytes, head.count, head.count - count..head.count);
                body.extend_from_slice(bytes);
                bytes.len() as u32
            })?;
            let age = (now - head.time).max(0) as u64;
            page.runs.push(PageRun(head.flow, first, count, age, length));
            Ok(true)
        })?;
        Ok(if has_had_all { end } else { reached })
    }
}
