//! The thread that moves a unit's messages and hands on its events.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, SyncSender};
use std::time::Duration;

use super::state_file::StateFile;
use super::transport::Transport;
use super::{ClientError, Options, Task};
use crate::r2r::unit::{Action, Config, Event, Job, Unit};
use crate::r2r::{Field, Reason, Refusal, Request, Ticket};
use crate::time::Time;

/// How long a stopping unit waits for the node to confirm its log-out.
const LOG_OUT_WAIT: Duration = Duration::from_secs(1);

type Waiter = Sender<Result<Vec<Field>, ClientError>>;

pub struct Driver {
    pub unit: Unit,
    transport: Transport,
    state: StateFile,
    waiters: HashMap<Ticket, Waiter>,
    jobs: Sender<Job>,
    first_login: Option<SyncSender<Result<(), ClientError>>>,
    stop_at: Time,
}

impl Driver {
    pub fn new(
        options: &Options,
        jobs: Sender<Job>,
        first_login: SyncSender<Result<(), ClientError>>,
    ) -> Result<Driver, ClientError> {
        let mut state = StateFile::load(options.state_file.clone(), options.secret.serial)?;
        let config = Config {
            secret: options.secret.clone(),
            description: options.description.clone(),
            cipher: options.cipher,
            over_tcp: options.over_tcp,
            id: state.id(),
            first_counter: state.free_counter(),
        };
        let mut unit = Unit::new(Time::now(), config)?;
        unit.store_mut().set(&options.tags)?;
        unit.store_mut().set(&state.settings())?;
        state.reserve(unit.next_counter())?;
        Ok(Driver {
            unit,
            transport: Transport::new(options.node, options.over_tcp)?,
            state,
            waiters: HashMap::new(),
            jobs,
            first_login: Some(first_login),
            stop_at: Time::NEVER,
        })
    }

    pub fn run(mut self, tasks: &Receiver<Task>, wake: &OwnedFd) {
        loop {
            tasks.try_iter().for_each(|task| task(&mut self));
            let now = Time::now();
            self.transport.exchange(now, &mut self.unit);
            while let Some(event) = self.unit.poll_event() {
                self.handle_event(now, event);
            }
            if now >= self.stop_at {
                return;
            }
            self.transport.wait(wake, self.unit.deadline().min(self.stop_at));
        }
    }

    pub fn request(&mut self, request: Request, waiter: Waiter) {
        let reserved = self.state.reserve(self.unit.next_counter());
        match reserved.and_then(|()| Ok(self.unit.request(request)?)) {
            Ok(ticket) => drop(self.waiters.insert(ticket, waiter)),
            Err(error) => drop(waiter.send(Err(error))),
        }
    }

    pub fn finish(&mut self, job: Job, mut verdict: Result<(), Refusal>) {
        if let (Ok(()), Action::Configure(fields)) = (&verdict, job.action()) {
            let saved = self.state.save_settings(fields);
            verdict =
                saved.map_err(|error| Refusal::new(Reason::StorageFailed, &error.to_string()));
        }
        self.unit.finish(Time::now(), job, verdict);
    }

    pub fn stop(&mut self) {
        self.stop_at = Time::now() + LOG_OUT_WAIT;
        self.unit.log_out();
    }

    fn handle_event(&mut self, now: Time, event: Event) {
        match event {
            Event::LoggedIn(id) => {
                tracing::debug!("logged in as R2R unit {id}");
                let saved = self.state.save_id(id);
                self.report_login(saved);
            }
            Event::LoginRefused(reason) => self.report_login(Err(ClientError::Refused(reason))),
            Event::Disconnected => tracing::warn!("lost the R2R node; logging in again"),
            Event::LoggedOut => self.stop_at = now,
            Event::Outcome(ticket, outcome) => {
                let waiter = self.waiters.remove(&ticket).expect("every request has a waiter");
                let _ = waiter.send(outcome.map_err(Into::into));
            }
            Event::Job(job) => {
                if let Err(unsent) = self.jobs.send(job) {
                    let refusal = Refusal::new(Reason::Unable, "the unit's hook has panicked");
                    self.unit.finish(now, unsent.0, Err(refusal));
                }
            }
        }
    }

    fn report_login(&mut self, login: Result<(), ClientError>) {
        match (self.first_login.take(), login) {
            (Some(waiter), login) => drop(waiter.send(login)),
            (None, Err(error)) => tracing::warn!("{error}"),
            (None, Ok(())) => {}
        }
    }
}
