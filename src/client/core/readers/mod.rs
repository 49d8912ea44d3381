//! A client's readers of stored flows: what each has been sent, and how far its program has finished.
//! Each new connection goes on after the last position that came.

mod pages;

use std::collections::BTreeMap;
use std::time::Duration;

use super::connection::{CONNECTION, Connection, Handle};
use crate::client::batch::RunView;
use crate::client::error::{Error, Result};
use crate::client::types::{Received, SubscribeOptions};
use crate::flow::{FlowState, Inbound, Run};
use crate::ledger::DropReason;
use crate::time::Time;
use crate::wire::control::{CloseReason, Control, FlowClose, Refusal, RefusalCode};
use crate::wire::features::Feature;
use crate::wire::frame::{Codec, FlowId};
use crate::wire::qos::{Class, Minimum, Qos, Reliability, Want};
use crate::wire::stored::{
    ReadFrom, ReadProgress, ReadRequest, ReadResponse, check_subscription_name, hub_is_too_old,
};
use pages::Pages;

/// How often the hub is told what the program has finished with, which costs it a write.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Readers {
    all: BTreeMap<Handle, Reader>,
}

pub struct Reader {
    request: ReadRequest,
    /// The program says itself what it has finished with.
    is_manual: bool,
    feed: Option<FlowId>,
    pages: Pages,
    /// `None` until a hub has answered.
    outcome: Option<Result<(), Refusal>>,
    /// Whether the present feed has been accepted.
    is_started: bool,
    /// The hub has said that it cannot answer just now.
    is_on_standby: bool,
    finished: u64,
    /// How much of that the hub has on its disk.
    synced: u64,
    reported: ReadProgress,
    next_report: Time,
    /// The application has let go. It stays until the hub has its last acknowledgement.
    is_closed: bool,
}

impl Reader {
    /// Its request gets a number when it is added.
    pub fn new(pattern: String, options: SubscribeOptions) -> Result<Reader> {
        let SubscribeOptions { durable, since, acknowledges_manually, mut want, .. } = options;
        durable.as_deref().map_or(Ok(()), check_subscription_name).map_err(Error::invalid)?;
        want.reliability.take_if(|it| *it == Reliability::Reliable);
        want.class.take_if(|it| *it == Class::Stored);
        if want != Want::default() || options.must_exist || options.minimum != Minimum::default() {
            return Err(Error::invalid(
                "stored messages are read whole and in order, so a rate, a TTL, a minimum and \
                 the like do not apply",
            ));
        }
        let (name, from) = (durable.map(Into::into), since.map_or(ReadFrom::Start, ReadFrom::from));
        Ok(Reader {
            request: ReadRequest { request: 0, pattern, name, from, after: None },
            is_manual: acknowledges_manually,
            feed: None,
            pages: Pages::default(),
            outcome: None,
            is_started: false,
            is_on_standby: false,
            finished: 0,
            synced: 0,
            reported: ReadProgress::default(),
            next_report: Time::LONG_AGO,
            is_closed: false,
        })
    }

    fn ask(&mut self, now: Time, connection: &mut Connection) {
        if connection.session.is_none() || matches!(self.outcome, Some(Err(_))) {
            return;
        }
        if connection.has(Feature::Stored) {
            let after = self.outcome.is_some().then_some(self.pages.received);
            let request = ReadRequest { after, ..self.request.clone() };
            connection.send(now, FlowId::CONTROL, &Control::ReadRequest(request));
        } else {
            self.outcome = Some(Err(hub_is_too_old()));
            connection.changes.insert(self.request.request);
        }
    }

    fn finish(&mut self, position: u64) {
        if self.request.name.is_some() {
            self.finished = self.finished.max(position.min(self.pages.taken));
        }
    }

    /// Whether the hub has all that it should know, or can no longer be told.
    fn is_synced(&self) -> bool {
        self.synced >= self.finished || matches!(self.outcome, Some(Err(_)))
    }

    fn progress(&self) -> ReadProgress {
        ReadProgress { bytes: self.pages.taken_bytes, finished: self.finished }
    }

    fn report_due(&self) -> Time {
        match self.progress() {
            progress if !self.is_started || progress == self.reported => Time::NEVER,
            progress if progress.bytes >= self.reported.bytes + (64 << 10) => Time::LONG_AGO,
            _ => self.next_report,
        }
    }

    /// With `close`, the hub is told.
    fn end_feed(&mut self, now: Time, close: Option<FlowClose>, connection: &mut Connection) {
        let Some((feed, session)) = self.feed.take().zip(connection.session.as_mut()) else {
            return;
        };
        session.remove_inbound(now, feed, None, &mut connection.endpoint);
        close.into_iter().for_each(|close| connection.send(now, feed, &Control::FlowClose(close)));
        self.pages.handle_feed_end();
        (self.is_started, self.reported) = (false, ReadProgress::default());
    }

    /// What it has not taken belongs to whoever has the subscription now.
    fn fail(&mut self, now: Time, refusal: Refusal, connection: &mut Connection) {
        self.end_feed(now, Some(FlowClose::new(CloseReason::Unsubscribe)), connection);
        self.drop_unread(connection);
        self.outcome = Some(Err(refusal));
        connection.changes.insert(self.request.request);
    }

    fn drop_unread(&mut self, connection: &mut Connection) {
        connection.endpoint.ledger.drops.add(DropReason::FlowClosed, self.pages.clear());
    }
}

impl Readers {
    pub fn add(
        &mut self,
        now: Time,
        mut new: Reader,
        connection: &mut Connection,
    ) -> Result<Handle> {
        let handle = connection.new_handle()?;
        new.request.request = handle;
        self.all.entry(handle).or_insert(new).ask(now, connection);
        Ok(handle)
    }

    /// Whether the hub has accepted it. `None` unless it is a reader.
    pub fn is_accepted(&self, handle: Handle) -> Option<Result<bool>> {
        let reader = self.all.get(&handle).filter(|reader| !reader.is_closed)?;
        Some(reader.outcome.clone().transpose().map(|it| it.is_some()).map_err(Error::from))
    }

    pub fn is_on_standby(&self, handle: Handle) -> bool {
        self.all.get(&handle).is_some_and(|reader| reader.is_on_standby)
    }

    pub fn handle_standby(&mut self, handle: Handle) {
        self.all.entry(handle).and_modify(|reader| reader.is_on_standby = true);
    }

    /// To ask for more is to have finished with what was taken before.
    pub fn take<M>(
        &mut self,
        now: Time,
        handle: Handle,
        most: u32,
        read: impl FnMut(RunView) -> M,
        connection: &mut Connection,
    ) -> Option<Received<M>> {
        let reader = self.all.get_mut(&handle).filter(|reader| !reader.is_closed)?;
        if !reader.is_manual {
            reader.finish(reader.pages.last_message);
        }
        reader.pages.take(now, most, read, &mut connection.endpoint.ledger)
    }

    pub fn acknowledge(&mut self, handle: Handle, position: u64, with_gaps: bool) -> Result<()> {
        let reader = self.named(handle)?;
        reader.finish(if with_gaps { position } else { position.min(reader.pages.last_message) });
        Ok(())
    }

    /// Whether the hub's disk has all that was acknowledged. It tells the hub at once.
    pub fn is_synced(&mut self, handle: Handle) -> Result<bool> {
        let reader = self.named(handle)?;
        reader.next_report = Time::LONG_AGO;
        if reader.synced < reader.finished {
            reader.outcome.clone().transpose()?;
        }
        Ok(reader.is_synced())
    }

    pub fn close(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        let Some(reader) = self.all.get_mut(&handle) else { return };
        (reader.is_closed, reader.next_report) = (true, Time::LONG_AGO);
        reader.drop_unread(connection);
        connection.changes.remove(&handle);
        self.forget_if_done(now, handle, connection);
    }

    pub fn are_all_synced(&self) -> bool {
        self.all.values().all(Reader::is_synced)
    }

    pub fn handle_response(
        &mut self,
        now: Time,
        feed: FlowId,
        ReadResponse { request: handle, position, refusal }: ReadResponse,
        connection: &mut Connection,
    ) {
        let (Some(reader), Some(session)) = (self.all.get_mut(&handle), &connection.session) else {
            let close = Control::FlowClose(FlowClose::new(CloseReason::Unsubscribe));
            if feed != FlowId::CONTROL {
                connection.send(now, feed, &close);
            }
            return;
        };
        match (refusal, position) {
            // The next hub is asked.
            (Some(refusal), _) if refusal.code == RefusalCode::ShuttingDown => {}
            (None, None) if reader.feed.is_none() && feed.channel.is_to_client() => {
                let mut inbound = Inbound::new(feed, session.id(), Codec::Binary, &Qos::reliable());
                inbound.state = FlowState::Active;
                connection.endpoint.inbound.insert(feed.channel.slot(), inbound);
                reader.feed = Some(feed);
            }
            // It is about a feed that has been cut since.
            _ if feed != FlowId::CONTROL && reader.feed != Some(feed) => {}
            (Some(refusal), _) => reader.fail(now, refusal, connection),
            (None, position) => {
                (reader.outcome, reader.is_started) = (Some(Ok(())), true);
                reader.pages.received = reader.pages.received.max(position.unwrap_or(0));
                connection.changes.insert(handle);
            }
        }
        self.forget_if_done(now, handle, connection);
    }

    #[inline]
    pub fn has_feed(&self, feed: FlowId) -> bool {
        !self.all.is_empty() && self.all.values().any(|reader| reader.feed == Some(feed))
    }

    pub fn handle_run(&mut self, now: Time, feed: FlowId, run: Run, connection: &mut Connection) {
        let Some(reader) = self.on(feed) else { return };
        for message in run.into_payloads() {
            let ledger = &mut connection.endpoint.ledger;
            if reader.feed.is_none() || reader.is_closed {
                ledger.count(DropReason::FlowClosed);
            } else if reader.pages.push(now, message.to_bytes(), ledger).is_none() {
                let refusal = Refusal::new(RefusalCode::Failed, "the hub sent a damaged page");
                reader.fail(now, refusal, connection);
            }
        }
        // The store bounds what it sends by what the program has taken.
        if let Some(session) = connection.session.as_mut().filter(|_| reader.feed.is_some()) {
            session.set_backlog(now, feed, 0, u64::MAX, &mut connection.endpoint);
        }
        connection.changes.insert(reader.request.request);
    }

    pub fn handle_synced(
        &mut self,
        now: Time,
        feed: FlowId,
        position: u64,
        connection: &mut Connection,
    ) {
        let Some(reader) = self.on(feed) else { return };
        reader.synced = reader.synced.max(position);
        let handle = reader.request.request;
        connection.changes.insert(if reader.is_closed { CONNECTION } else { handle });
        self.forget_if_done(now, handle, connection);
    }

    /// The hub has closed a feed, and the reader asks for another.
    pub fn handle_close(&mut self, now: Time, feed: FlowId, connection: &mut Connection) {
        if let Some(reader) = self.on(feed) {
            reader.end_feed(now, None, connection);
            reader.ask(now, connection);
        }
    }

    pub fn handle_disconnect(&mut self, now: Time, connection: &mut Connection) {
        self.all.values_mut().for_each(|reader| reader.end_feed(now, None, connection));
    }

    pub fn restore(&mut self, now: Time, connection: &mut Connection) {
        self.all.values_mut().for_each(|reader| reader.ask(now, connection));
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        match self.all.is_empty() {
            true => Time::NEVER,
            false => self.all.values().map(Reader::report_due).fold(Time::NEVER, Time::min),
        }
    }

    #[inline]
    pub fn send_reports(&mut self, now: Time, connection: &mut Connection) {
        for reader in self.all.values_mut().filter(|reader| reader.report_due() <= now) {
            (reader.reported, reader.next_report) = (reader.progress(), now + REPORT_INTERVAL);
            let report = Control::ReadProgress(reader.reported);
            reader.feed.into_iter().for_each(|feed| connection.send(now, feed, &report));
        }
    }

    pub fn name_of(&self, feed: FlowId) -> Option<std::sync::Arc<str>> {
        let reader = self.all.values().find(|reader| reader.feed == Some(feed))?;
        Some(reader.request.pattern.as_str().into())
    }

    pub fn unread(&self) -> u64 {
        self.all.values().map(|reader| reader.pages.unread()).sum()
    }

    fn on(&mut self, feed: FlowId) -> Option<&mut Reader> {
        self.all.values_mut().find(|reader| reader.feed == Some(feed))
    }

    fn named(&mut self, handle: Handle) -> Result<&mut Reader> {
        let reader =
            self.all.get_mut(&handle).filter(|it| it.request.name.is_some() && !it.is_closed);
        reader.ok_or_else(|| Error::invalid("only an open, named subscription is acknowledged"))
    }

    fn forget_if_done(&mut self, now: Time, handle: Handle, connection: &mut Connection) {
        if self.all.get(&handle).is_some_and(|reader| reader.is_closed && reader.is_synced())
            && let Some(mut reader) = self.all.remove(&handle)
        {
            reader.end_feed(now, Some(FlowClose::new(CloseReason::Unsubscribe)), connection);
        }
    }
}
