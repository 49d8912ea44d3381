//! The node as a party: what it answers, and what it asks of units unbidden.

use serde_json::json;
use zerocopy::IntoBytes;

use super::{Control, OperationId, Output, Timer, bridge};
use crate::r2r::exchange::Incoming;
use crate::r2r::profile::{TagKind, status};
use crate::r2r::wire::Message;
use crate::r2r::{
    Command, Field, Function, Id, Priority, Reason, Refusal, Request, RequestError, Tag, Ticket,
    Token, tag,
};
use crate::time::Time;

/// What a request of the node is for.
pub enum Purpose {
    Operation(OperationId, Id),
    TimeSync,
    Monitor(Id, usize),
    Rollout(Id),
}

impl Control {
    /// Takes a plain or open message that a shard has checked.
    pub(super) fn handle_message(&mut self, now: Time, bytes: &[u8]) {
        let message = Message::parse(bytes).expect("a shard checked it");
        let header = message.header;
        let is_for_node = header.receiver == self.node;
        let handled = if is_for_node && !header.is_reply() {
            let incoming = self.responder.handle_request(now, &message);
            incoming.map(|incoming| incoming.into_iter().for_each(|whole| self.serve(now, whole)))
        } else {
            let handled =
                if is_for_node { self.requester.handle_reply(now, &message) } else { Ok(()) };
            if handled.is_ok() && header.has(status::ALARM) {
                self.note_passing_alarm(now, &message);
            }
            handled
        };
        if let Err(reason) = handled {
            self.drops.count(reason);
        }
    }

    pub(super) fn ask(
        &mut self,
        request: Request,
        purpose: Purpose,
    ) -> Result<Ticket, RequestError> {
        let ticket = self.requester.submit(request)?;
        self.purposes.insert(ticket, purpose);
        Ok(ticket)
    }

    pub(super) fn handle_outcome(
        &mut self,
        now: Time,
        ticket: Ticket,
        outcome: Result<Vec<Field>, RequestError>,
    ) {
        match self.purposes.remove(&ticket).expect("every request has a purpose") {
            Purpose::Operation(operation, unit) => {
                let answer = outcome
                    .map(|fields| json!({ "id": unit, "fields": bridge::fields_to_json(&fields) }))
                    .map_err(|error| format!("unit {unit}: {error}"));
                self.outputs.push_back(Output::Answer(operation, answer));
            }
            Purpose::TimeSync => {}
            Purpose::Monitor(unit, index) => self.handle_reading(now, unit, index, outcome),
            Purpose::Rollout(unit) => self.end_rollout(now, unit, outcome.map(drop)),
        }
    }

    pub(super) fn time_field(&self, now: Time) -> Field {
        Field::new(tag::TIME, self.unix_micros(now).to_be_bytes().to_vec())
    }

    pub(super) fn sync_time(&mut self, now: Time, unit: Id) {
        let online = self.online.get_mut(&unit).expect("a timer has a unit");
        online.time_sync_at = now + self.config.time_sync_every;
        self.timers.insert((online.time_sync_at, Timer::TimeSync(unit)));
        let request = Request::transfer(unit, vec![self.time_field(now)]);
        // A unit too busy for it gets the next one.
        let _ = self.ask(Request { priority: Priority::High, ..request }, Purpose::TimeSync);
    }

    pub(super) fn monitor(&mut self, now: Time, unit: Id, index: usize) {
        let monitor = &self.config.monitors[index];
        let applies = monitor.function.as_ref().is_none_or(|name| self.has_function(unit, name));
        let (request, due_at) = (Request::retrieve(unit, &[monitor.tag]), now + monitor.every);
        let is_asking = self.online[&unit].watches[index].is_asking
            || (applies && self.ask(request, Purpose::Monitor(unit, index)).is_ok());
        let watch = &mut self.online.get_mut(&unit).expect("a timer has a unit").watches[index];
        (watch.due_at, watch.is_asking) = (due_at, is_asking);
        self.timers.insert((due_at, Timer::Monitor(unit, index)));
    }

    /// An abnormal value raises one alarm, and no other until it has been normal again.
    fn handle_reading(
        &mut self,
        now: Time,
        unit: Id,
        index: usize,
        outcome: Result<Vec<Field>, RequestError>,
    ) {
        let Some(online) = self.online.get_mut(&unit) else { return };
        let (watch, monitor) = (&mut online.watches[index], &self.config.monitors[index]);
        watch.is_asking = false;
        let Some(field) = outcome.into_iter().flatten().find(|field| field.tag == monitor.tag)
        else {
            return;
        };
        let fault = monitor.fault(&field.value);
        let was_abnormal = std::mem::replace(&mut watch.is_abnormal, fault.is_some());
        let fields = [field];
        let payload =
            json!({ "fields": bridge::fields_to_json(&fields), "abnormal": fault.is_some() });
        self.publish(unit, "monitor", payload);
        if let Some(text) = fault.filter(|_| !was_abnormal) {
            self.raise_alarm(now, unit, None, &text, &fields, None);
        }
    }

    fn serve(&mut self, now: Time, Incoming { token, command, alarm, fields }: Incoming) {
        if alarm {
            let text = bridge::fields_to_text(&fields);
            return self.raise_alarm(
                now,
                token.sender,
                Some(token.counter),
                &text,
                &fields,
                Some(token),
            );
        }
        let answer = match (command, &fields[..]) {
            (Command::Transfer, [Field { tag: tag::FUNCTION_QUERY, value }]) => {
                return self.query(now, token, value);
            }
            (Command::Transfer, _) => self.bridge_transfer(token.sender, &fields),
            (Command::Retrieve, _) => fields.iter().map(|f| self.parameter(now, f.tag)).collect(),
            _ => Err(Refusal::new(Reason::PermissionDenied, "the node has nothing to delete")),
        };
        self.responder.answer(now, token, answer);
    }

    fn query(&mut self, now: Time, token: Token, name: &[u8]) {
        match str::from_utf8(name).ok().and_then(|name| name.parse::<Function>().ok()) {
            Some(function) if self.config.is_in_fleet => {
                self.outputs.push_back(Output::Query(token, function))
            }
            Some(function) => self.answer_query(now, token, &function, Vec::new()),
            None => self.responder.answer(now, token, Err(Reason::Malformed.into())),
        }
    }

    fn bridge_transfer(&mut self, unit: Id, fields: &[Field]) -> Result<Vec<Field>, Refusal> {
        let is_foreign = |f: &&Field| matches!(f.tag.kind(), TagKind::Command | TagKind::Reserved);
        if let Some(field) = fields.iter().find(is_foreign) {
            return Err(Refusal::unsupported(field.tag));
        }
        self.publish(unit, "data", json!({ "fields": bridge::fields_to_json(fields) }));
        Ok(Vec::new())
    }

    fn parameter(&self, now: Time, tag: Tag) -> Result<Field, Refusal> {
        match tag {
            tag::SERIAL => Ok(Field::new(tag, self.config.node_serial().to_string())),
            tag::ID => Ok(Field::new(tag, self.node.as_bytes().to_vec())),
            tag::TIME => Ok(self.time_field(now)),
            _ => Err(Refusal::unsupported(tag)),
        }
    }
}
