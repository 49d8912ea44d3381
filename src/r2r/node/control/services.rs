//! The node as a party: what it answers, and what it asks of units unbidden.

use serde_json::{Value, json};

use super::{Control, OperationId, Output, Timer, bridge};
use crate::r2r::exchange::Incoming;
use crate::r2r::profile::TagKind;
use crate::r2r::wire::Message;
use crate::r2r::{
    Command, Field, Function, Id, Priority, Reading, Reason, Refusal, Request, RequestError,
    Ticket, Token, tag,
};
use crate::time::Time;

/// What a request of the node is for.
pub enum Purpose {
    /// With the parameters that it sets or deletes.
    Operation(OperationId, Id, Vec<Field>),
    TimeSync,
    Monitor(Id, usize),
    Rollout(Id),
}

impl Control {
    /// Takes a plain or open message that a shard has checked.
    pub(super) fn handle_message(&mut self, now: Time, bytes: &[u8]) {
        let message = Message::parse(bytes).expect("a shard checked it");
        let handled = if message.header.is_reply() {
            self.requester.handle_reply(now, &message)
        } else {
            let whole = self.responder.handle_request(now, &message);
            whole.map(|whole| match whole {
                // The alarm of another node's unit is recorded there.
                Some(request)
                    if request.alarm && self.serials.contains_key(&request.token.sender) =>
                {
                    self.note_request_alarm(now, request);
                }
                Some(request) => self.serve(now, request),
                None => {}
            })
        };
        if let Err(reason) = handled {
            self.drops.count(reason);
        }
    }

    pub(super) fn ask(
        &mut self,
        now: Time,
        request: Request,
        purpose: Purpose,
    ) -> Result<Ticket, RequestError> {
        let ticket = self.requester.submit_stamped(request, Some(now))?;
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
            Purpose::Operation(operation, unit, settings) => {
                let serial = self.serials[&unit];
                let description = self.units[&serial].description.with(&settings);
                if let Some(description) = description.filter(|_| outcome.is_ok()) {
                    self.update_description(unit, description);
                }
                let answer = operation_fields(outcome)
                    .map(|fields| json!({ "id": unit, "fields": fields }))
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
        let _ = self.ask(now, Request { priority: Priority::High, ..request }, Purpose::TimeSync);
    }

    pub(super) fn monitor(&mut self, now: Time, unit: Id, index: usize) {
        let monitor = &self.config.monitors[index];
        let applies = monitor.function.as_ref().is_none_or(|name| self.has_function(unit, name));
        let (request, due_at) = (Request::retrieve(unit, &[monitor.tag]), now + monitor.every);
        let is_asking = self.online[&unit].watches[index].is_asking
            || (applies && self.ask(now, request, Purpose::Monitor(unit, index)).is_ok());
        let watch = &mut self.online.get_mut(&unit).expect("a timer has a unit").watches[index];
        (watch.due_at, watch.is_asking) = (due_at, is_asking);
        self.timers.insert((due_at, Timer::Monitor(unit, index)));
    }

    /// An abnormal or unreadable value raises one alarm, and no other until it has been normal again.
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
        let (fields, fault) = match outcome {
            Ok(fields) => {
                let fault = fields.iter().find_map(|field| monitor.fault(&field.value));
                (fields, fault)
            }
            // The unit has no such value, or is between two logins.
            Err(RequestError::Restarted) => return,
            Err(RequestError::Refused(Refusal {
                reason: Reason::UnsupportedTag | Reason::ReceiverOffline,
                ..
            })) => return,
            Err(_) if monitor.min.or(monitor.max).is_none() => return,
            Err(error) => (Vec::new(), Some(format!("{} cannot be read: {error}", monitor.tag))),
        };
        let was_abnormal = std::mem::replace(&mut watch.is_abnormal, fault.is_some());
        if !fields.is_empty() {
            let payload =
                json!({ "fields": bridge::fields_to_json(&fields), "abnormal": fault.is_some() });
            self.publish(unit, "monitor", payload);
        }
        if let Some(text) = fault.filter(|_| !was_abnormal) {
            self.raise_alarm(now, unit, None, &text, &fields, None);
        }
    }

    pub(super) fn serve(&mut self, now: Time, request: Incoming) {
        let Incoming { token, receiver, command, alarm, fields } = request;
        let answer = match (command, &fields[..]) {
            (Command::Transfer, [Field { tag: tag::FUNCTION_QUERY, value }]) => {
                return self.query(now, token, value);
            }
            (Command::Transfer, _) if alarm => Ok(Vec::new()),
            (Command::Transfer, _) => self.bridge_transfer(token.sender, receiver, &fields),
            (Command::Retrieve, _) => self.parameters.retrieve(self.unix_micros(now), &fields),
            (Command::Delete, _) => self.parameters.delete(&fields).map(|()| Vec::new()),
            (Command::Create | Command::LogOut, _) => Err(Reason::Malformed.into()),
        };
        self.responder.answer(now, token, answer);
    }

    fn query(&mut self, now: Time, token: Token, name: &[u8]) {
        match str::from_utf8(name).ok().and_then(|name| name.parse::<Function>().ok()) {
            Some(function) if self.config.is_in_fleet => {
                self.outputs.push_back(Output::Query(token, function))
            }
            Some(function) => self.answer_query(now, token, &function, Vec::new(), &[]),
            None => self.responder.answer(now, token, Err(Reason::Malformed.into())),
        }
    }

    fn bridge_transfer(
        &mut self,
        unit: Id,
        node: Id,
        fields: &[Field],
    ) -> Result<Vec<Field>, Refusal> {
        for &Field { tag, .. } in fields {
            match tag.kind() {
                TagKind::Function { .. } | TagKind::Vendor => {}
                TagKind::Parameter => {
                    let cause = format!("{tag} is a parameter, which no unit sets");
                    return Err(Refusal::new(Reason::PermissionDenied, &cause));
                }
                TagKind::Command | TagKind::Reserved => return Err(Refusal::unsupported(tag)),
            }
        }
        let mut payload = json!({ "fields": bridge::fields_to_json(fields) });
        if node != self.node {
            payload["node"] = json!(node);
        }
        self.publish(unit, "data", payload);
        Ok(Vec::new())
    }
}

/// A retrieve succeeds if any of its tags has a value, and marks those that have none.
fn operation_fields(outcome: Result<Vec<Field>, RequestError>) -> Result<Value, RequestError> {
    let readings = Reading::all(outcome.clone())?;
    if readings.iter().all(|reading| reading.value.is_none()) {
        outcome?;
    }
    Ok(readings.iter().map(bridge::reading_to_json).collect())
}
