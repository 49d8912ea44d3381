//! The connection, and the calls that open everything else.

use std::path::PathBuf;

use flowhub::client::embed::{ProcessBound, find_credential};
use flowhub::{Event, PublishOptions, SubscribeOptions};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::errors::{Failure, Outcome, word};
use crate::flows::{CommandReceiver, Publisher, Subscriber};
use crate::operations::{Call, GivenBody, Service, read_body};
use crate::values::{SchemaFields, Seconds, Word, minimum_from, qos_from, record, since_from};
use crate::waiting::{Pending, Waker};

/// It blocks, with the GIL released.
#[pyfunction]
pub fn diagnose(
    py: Python,
    credential: Option<PathBuf>,
    hub: Option<&str>,
    name: Option<&str>,
    timeout: Seconds,
) -> Outcome<Vec<Py<PyAny>>> {
    let credential = find_credential::<Failure>(credential.as_deref(), hub, name)?;
    let convert = |found: &flowhub::Diagnosis| {
        let (path, address) = (found.outcome.as_ref().ok(), found.address.map(|it| it.to_string()));
        let round_trip = path.map(|path| path.round_trip.as_secs_f64());
        let ttl_left = path.and_then(|path| path.command_ttl_left()).map(|it| it.as_secs_f64());
        let (mtu, problem) = (path.and_then(|path| path.mtu), found.outcome.as_ref().err());
        let mtu = mtu.map(|mtu| mtu.carried);
        let fields = (&found.hub, address, problem, round_trip, ttl_left, mtu, found.to_string());
        Ok(record(py, "Diagnosis", fields)?)
    };
    py.detach(|| flowhub::diagnose(&credential, timeout.0)).iter().map(convert).collect()
}

#[pyclass(frozen, module = "flowhub._native")]
pub struct Client(ProcessBound<flowhub::Client>);

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python,
        credential: Option<PathBuf>,
        hub: Option<&str>,
        name: Option<&str>,
    ) -> Outcome<Client> {
        let credential = find_credential::<Failure>(credential.as_deref(), hub, name)?;
        Ok(Client(ProcessBound::new(py.detach(|| flowhub::Client::start(&credential))?)))
    }

    fn name(&self) -> Outcome<String> {
        Ok(self.0.get()?.name())
    }

    fn replace_key(&self) -> Outcome<Pending> {
        let client = self.0.get()?.clone();
        Ok(Pending::done(async move { client.replace_key_async().await.map(drop) }))
    }

    fn wait_connected(&self, timeout: Seconds) -> Outcome<Pending> {
        let client = self.0.get()?.clone();
        Ok(Pending::done(async move { client.wait_connected_async(timeout.0).await }))
    }

    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn publisher(
        &self,
        name: String,
        qos: &Bound<PyAny>,
        codec: Word<flowhub::Codec>,
        schema: Option<SchemaFields>,
        take: bool,
        minimum: Option<&Bound<PyAny>>,
        outbox: Option<std::path::PathBuf>,
    ) -> Outcome<Pending> {
        let mut options = PublishOptions::new(qos_from(qos)?).minimum(minimum_from(minimum)?);
        (options.codec, options.schema, options.take) = (codec.0, schema.map(Into::into), take);
        options.outbox = outbox;
        let client = self.0.get()?.clone();
        Ok(Pending::new(async move {
            Ok(Publisher(ProcessBound::new(client.publisher_async(&name, options).await?.into())))
        }))
    }

    #[pyo3(signature = (pattern, *, max_rate=None, ttl=None, reliability=None, flow_class=None,
        schema=None, must_exist=false, minimum=None, durable=None, since=None,
        acknowledge_manually=false, group=None))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn subscribe(
        &self,
        pattern: String,
        max_rate: Option<f64>,
        ttl: Option<Seconds>,
        reliability: Option<Word<flowhub::Reliability>>,
        flow_class: Option<Word<flowhub::Class>>,
        schema: Option<String>,
        must_exist: bool,
        minimum: Option<&Bound<PyAny>>,
        durable: Option<String>,
        since: Option<&Bound<PyAny>>,
        acknowledge_manually: bool,
        group: Option<String>,
    ) -> Outcome<Pending> {
        let mut options = SubscribeOptions::new().minimum(minimum_from(minimum)?);
        options.must_exist = must_exist;
        (options.durable, options.since) = (durable, since.map(since_from).transpose()?);
        options.acknowledges_manually = acknowledge_manually;
        options.group = group;
        options.want.max_rate_hz = max_rate;
        options.want.ttl = ttl.map(|ttl| ttl.0);
        options.want.reliability = reliability.map(|word| word.0);
        options.want.class = flow_class.map(|word| word.0);
        options.want.schema = schema;
        let client = self.0.get()?.clone();
        Ok(Pending::new(async move {
            Ok(Subscriber(ProcessBound::new(
                client.subscribe_with_async(&pattern, options).await?.into(),
            )))
        }))
    }

    fn commands(&self, name: String) -> Outcome<Pending> {
        let client = self.0.get()?.clone();
        Ok(Pending::new(async move {
            Ok(CommandReceiver(ProcessBound::new(client.commands_async(&name).await?)))
        }))
    }

    fn serve(&self, operation: String, mode: Word<flowhub::ServeMode>) -> Outcome<Pending> {
        let client = self.0.get()?.clone();
        Ok(Pending::new(async move {
            Ok(Service(ProcessBound::new(client.serve_as_async(&operation, mode.0).await?)))
        }))
    }

    fn call(&self, operation: String, params: &Bound<PyAny>, timeout: Seconds) -> Outcome<Pending> {
        let (client, params) = (self.0.get()?.clone(), read_body(params)?);
        Ok(Pending::new(async move {
            client.call_with_async(&operation, params, timeout.0).await.map(GivenBody)
        }))
    }

    fn start_call(
        &self,
        operation: &str,
        params: &Bound<PyAny>,
        timeout: Seconds,
    ) -> Outcome<Call> {
        let call = self.0.get()?.start_call(operation, read_body(params)?, timeout.0)?;
        Ok(Call(ProcessBound::new(call)))
    }

    fn poll_event(&self, py: Python, waker: &Waker) -> Outcome<Option<Py<PyAny>>> {
        let Some(event) = waker.poll(self.0.get()?.next_event_async())? else { return Ok(None) };
        let (kind, hub, reason) = match event {
            Event::Connected(hub) => ("connected", Some(hub.to_string()), None),
            Event::Degraded => ("degraded", None, None),
            Event::Recovering => ("recovering", None, None),
            Event::Disconnected(farewell) => ("disconnected", None, Some(word(farewell))),
            Event::Refused(ref refusal) => ("refused", None, Some(word(refusal.code))),
            Event::Standby(ref refusal) => ("standby", None, Some(word(refusal.code))),
            Event::Warning { ref warning, .. } => ("warning", None, Some(word(warning.code))),
            _ => ("other", None, None),
        };
        let (flow, ttl_needed) = match &event {
            Event::Warning { flow, warning } => {
                (Some(&**flow), warning.ttl_needed.map(|ttl| ttl.as_secs_f64()))
            }
            _ => (None, None),
        };
        Ok(Some(record(py, "Event", (kind, event.to_string(), hub, reason, flow, ttl_needed))?))
    }

    fn link(&self, py: Python) -> Outcome<Option<Py<PyAny>>> {
        let Some(link) = self.0.get()?.link() else { return Ok(None) };
        let (state, hub) = (word(link.state), link.path.remote.to_string());
        let round_trip = link.round_trip.as_secs_f64();
        let fields = (state, hub, round_trip, link.sent_datagrams, link.lost_datagrams);
        Ok(Some(record(py, "Link", fields)?))
    }

    fn ledger(&self, py: Python) -> Outcome<Py<PyAny>> {
        let ledger = self.0.get()?.ledger();
        let flowhub::Ledger { published, received, copied, sent, delivered, drops } = ledger;
        let drops = drops.iter().map(|(reason, count)| (reason.name(), count)).into_py_dict(py)?;
        let fields = (published, received, copied, sent, delivered, ledger.queued(), drops);
        Ok(record(py, "Ledger", fields)?)
    }

    fn close(&self) -> Pending {
        let client = self.0.get().ok().cloned();
        Pending::done(async move {
            match client {
                Some(client) => client.close_async().await,
                None => Ok(()),
            }
        })
    }

    fn abort(&self) {
        _ = self.0.get().map(flowhub::Client::abort);
    }
}
