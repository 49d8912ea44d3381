//! A unit that runs by itself, behind blocking calls.
//!
//! One thread drives the socket, so the unit stays logged in whatever the application does.
//! Another runs the hook, so that a slow upgrade stalls nothing.

mod driver;
mod state_file;
mod transport;

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use driver::Driver;
use rustix::event::{EventfdFlags, eventfd};
use zerocopy::FromBytes;

use super::login::Description;
use super::unit::{Action, Job, Unit};
use super::{
    Cipher, Field, Function, Id, Reading, Reason, Refusal, Request, RequestError, SecretFile, Tag,
};
use crate::time::Time;

#[derive(Clone, Debug)]
pub struct Options {
    pub secret: SecretFile,
    pub node: SocketAddr,
    pub over_tcp: bool,
    pub cipher: Cipher,
    pub description: Description,
    /// Keeps the ID, the request counter and the node's settings between runs.
    pub state_file: Option<PathBuf>,
    /// Values that the tag store holds before the first request can arrive.
    pub tags: Vec<Field>,
    /// How long [`Client::connect`] waits for the first login.
    pub connect_timeout: Duration,
}

impl Options {
    pub fn new(secret: SecretFile, node: SocketAddr) -> Options {
        Options {
            secret,
            node,
            over_tcp: false,
            cipher: Cipher::default(),
            description: Description::default(),
            state_file: None,
            tags: Vec::new(),
            connect_timeout: Duration::from_secs(10),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no R2R node answered at {0}; check the address, and that the hub runs with --r2r")]
    NoAnswer(SocketAddr),
    #[error("the node refused the login: {0}; {remedy}", remedy = remedy(*.0))]
    Refused(Reason),
    #[error("cannot use the state file {0:?}: {1}; repair, remove or move it")]
    State(PathBuf, io::Error),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("cannot run the unit: {0}")]
    Io(#[from] io::Error),
    #[error("the unit has stopped")]
    Stopped,
}

impl From<Refusal> for ClientError {
    fn from(refusal: Refusal) -> ClientError {
        ClientError::Request(refusal.into())
    }
}

/// Logs out when dropped. Several threads may call it at once.
pub struct Client {
    node: Id,
    handle: DriverHandle,
    driver: Mutex<Option<JoinHandle<()>>>,
}

type Task = Box<dyn FnOnce(&mut Driver) + Send>;

/// Runs closures on the driver's thread.
#[derive(Clone)]
struct DriverHandle {
    tasks: mpsc::Sender<Task>,
    wake: Arc<OwnedFd>,
}

impl Client {
    /// Logs in a unit that accepts all transfers and settings, and no upgrade.
    pub fn connect(options: Options) -> Result<Client, ClientError> {
        Client::connect_with(options, |_, action| match action {
            Action::Upgrade(_) => Err(Refusal::new(Reason::Unable, "this unit takes no upgrades")),
            Action::Transfer(_) | Action::Configure(_) => Ok(()),
        })
    }

    /// Logs in a unit whose `hook` is given each transfer, configuration and upgrade with its
    /// sender, one at a time. The sender is answered when the hook returns.
    pub fn connect_with(
        options: Options,
        mut hook: impl FnMut(Id, &Action) -> Result<(), Refusal> + Send + 'static,
    ) -> Result<Client, ClientError> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let wake = Arc::new(eventfd(0, flags).map_err(io::Error::from)?);
        let (tasks, task_queue) = mpsc::channel();
        let (jobs, job_queue) = mpsc::channel::<Job>();
        let (logins, login_queue) = mpsc::sync_channel(1);
        let driver = Driver::new(&options, jobs, logins)?;
        let handle = DriverHandle { tasks, wake: wake.clone() };

        let hook_handle = handle.clone();
        thread::Builder::new().name("r2r-hook".into()).spawn(move || {
            for job in job_queue {
                let verdict = hook(job.sender(), job.action());
                hook_handle.post(move |driver| driver.finish(job, verdict));
            }
        })?;
        let run = move || driver.run(&task_queue, &wake);
        let driver = Mutex::new(Some(thread::Builder::new().name("r2r-unit".into()).spawn(run)?));
        let client = Client { node: options.secret.node, handle, driver };
        match login_queue.recv_timeout(options.connect_timeout) {
            Ok(login) => login.map(|()| client),
            Err(_) => Err(ClientError::NoAnswer(options.node)),
        }
    }

    /// Sends a request, resending as needed, and waits for its answer.
    pub fn request(&self, request: Request) -> Result<Vec<Field>, ClientError> {
        let (sender, outcome) = mpsc::channel();
        self.handle.post(move |driver| driver.request(request, sender));
        outcome.recv().map_err(|_| ClientError::Stopped)?
    }

    pub fn transfer(&self, receiver: Id, fields: Vec<Field>) -> Result<(), ClientError> {
        self.request(Request::transfer(receiver, fields)).map(drop)
    }

    /// Fails if a tag has no value.
    pub fn retrieve(&self, receiver: Id, tags: &[Tag]) -> Result<Vec<Field>, ClientError> {
        self.request(Request::retrieve(receiver, tags))
    }

    /// One reading for each tag, whether or not it has a value.
    pub fn retrieve_each(&self, receiver: Id, tags: &[Tag]) -> Result<Vec<Reading>, ClientError> {
        let outcome = match self.retrieve(receiver, tags) {
            Ok(fields) => Ok(fields),
            Err(ClientError::Request(error)) => Err(error),
            Err(error) => return Err(error),
        };
        Ok(Reading::all(outcome)?)
    }

    pub fn delete(&self, receiver: Id, tags: &[Tag]) -> Result<(), ClientError> {
        self.request(Request::delete(receiver, tags)).map(drop)
    }

    /// Returns once the node has recorded it.
    pub fn alarm(&self, tag: Tag, text: &str) -> Result<(), ClientError> {
        self.request(Request::alarm(self.node, vec![Field::new(tag, text.to_owned())])).map(drop)
    }

    /// The logged-in units that have a function, on the nodes that answer. It fails rather than
    /// say "none" while a node is silent; [`Request::function_query`] also names such nodes.
    pub fn find(&self, function: &Function) -> Result<Vec<Id>, ClientError> {
        let fields = self.request(Request::function_query(self.node, function))?;
        let units = fields.first().and_then(|field| <[Id]>::ref_from_bytes(&field.value).ok());
        Ok(units.ok_or(RequestError::from(Reason::Malformed))?.to_vec())
    }

    /// Sets one of this unit's own tags.
    pub fn set(&self, tag: Tag, value: impl Into<Bytes>) -> Result<(), ClientError> {
        let field = Field::new(tag, value);
        Ok(self.with_unit(move |unit| unit.store_mut().set(&[field]))??)
    }

    /// Reads one of this unit's own tags.
    pub fn get(&self, tag: Tag) -> Result<Option<Bytes>, ClientError> {
        self.with_unit(move |unit| unit.store().get(tag).cloned())
    }

    pub fn id(&self) -> Result<Id, ClientError> {
        self.with_unit(|unit| unit.id())
    }

    pub fn node(&self) -> Id {
        self.node
    }

    /// The node's wall clock.
    pub fn unix_micros(&self) -> Result<Option<i64>, ClientError> {
        self.with_unit(|unit| unit.unix_micros(Time::now()))
    }

    pub fn is_logged_in(&self) -> bool {
        self.with_unit(|unit| unit.is_logged_in()).unwrap_or(false)
    }

    /// Logs out, which fails the requests of other threads.
    pub fn close(&self) {
        self.handle.post(Driver::stop);
        // A panic there has been printed already.
        let _ = self.driver.lock().map(|mut driver| driver.take().map(JoinHandle::join));
    }

    fn with_unit<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Unit) -> T + Send + 'static,
    ) -> Result<T, ClientError> {
        let (sender, answer) = mpsc::channel();
        self.handle.post(move |driver| drop(sender.send(read(&mut driver.unit))));
        answer.recv().map_err(|_| ClientError::Stopped)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}

impl DriverHandle {
    /// A stopped driver drops the task, and with it the channel that its caller waits on.
    fn post(&self, task: impl FnOnce(&mut Driver) + Send + 'static) {
        if self.tasks.send(Box::new(task)).is_ok() {
            let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
        }
    }
}

fn remedy(reason: Reason) -> &'static str {
    match reason {
        Reason::PermissionDenied => {
            "enrol the serial with `flowhub r2r enroll` and use that secret"
        }
        Reason::UnknownReceiver => "the secret file's node_id is not this node's",
        Reason::NodeFull => "it has given out all 16,383 IDs, so use another node",
        Reason::StorageFailed => "free some space on the hub's disk",
        _ => "see the hub's counters",
    }
}
