//! The node's thread: drives the control half, and moves the bytes of its TCP connections.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use crossbeam::channel::Sender;
use serde_json::Value;
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};
use tokio::task::{AbortHandle, spawn_local};

use super::stream::{Listener, Stream};
use crate::engine::io::Backend;
use crate::engine::mailboxes::{Mailboxes, NodeInput, ShardInput, Task};
use crate::engine::readings::R2rStats;
use crate::hub::{Input, R2rBatch};
use crate::r2r::node::storage::Query;
use crate::r2r::node::{NodeControl, OperationId, Output, StreamId};
use crate::time::Time;
use crate::wire::qos::Qos;

const INPUTS_PER_TURN: usize = 64;
/// tokio-uring submits only when its thread parks, so a thread this busy is made to.
const LONGEST_BUSY: Duration = Duration::from_millis(5);
/// Batches for the bridge that the directory has yet to take. Past this the node waits for it.
const BRIDGE_BATCHES: usize = 64;
/// A connection's read buffer follows its traffic between these.
const MIN_READ_BYTES: usize = 2 << 10;
const MAX_READ_BYTES: usize = 32 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The node's control half, and what it talks to.
pub struct NodeThread {
    pub control: NodeControl,
    pub listener: std::net::TcpListener,
    pub inputs: mpsc::UnboundedReceiver<NodeInput>,
    pub mailboxes: Arc<Mailboxes>,
    pub storage: Sender<Query>,
}

/// What the thread's tasks have in common. No borrow is held across an await.
struct Shared {
    control: RefCell<NodeControl>,
    writers: RefCell<HashMap<StreamId, Writer>>,
    /// The control half may have output.
    wake: Notify,
    /// The shards have room again for what connections bring.
    room: Notify,
}

struct Writer {
    unwritten: Vec<u8>,
    ready: Rc<Notify>,
    task: AbortHandle,
}

struct Driver {
    shared: Rc<Shared>,
    mailboxes: Arc<Mailboxes>,
    storage: Sender<Query>,
    bridge_room: Arc<Semaphore>,
    callers: HashMap<OperationId, oneshot::Sender<Result<Value, String>>>,
    operations: u64,
}

impl NodeThread {
    /// Returns at [`NodeInput::Stop`], and closes the TCP connections.
    pub fn run(self, backend: Backend) {
        crate::engine::thread::block_on(backend, async |backend| serve(self, backend).await);
    }
}

pub fn unix_micros() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

async fn serve(node: NodeThread, backend: Backend) {
    let NodeThread { control, listener, mut inputs, mailboxes, storage } = node;
    let (writers, wake, room, callers) = Default::default();
    let shared = Rc::new(Shared { control: RefCell::new(control), writers, wake, room });
    let listener = Listener::new(listener, backend).expect("a bound listener can be watched");
    spawn_local(accept(listener, shared.clone()));
    let bridge_room = Arc::new(Semaphore::new(BRIDGE_BATCHES));
    let mut driver =
        Driver { shared: shared.clone(), mailboxes, storage, bridge_room, callers, operations: 0 };

    let (mut batch, mut idle_at) = (Vec::new(), Time::now());
    loop {
        let now = Time::now();
        shared.control.borrow_mut().set_wall_clock(now, unix_micros());
        let goes_on = batch.drain(..).all(|input| driver.handle_input(now, input));
        let for_directory = driver.dispatch(now);
        driver.bridge(for_directory).await;
        if !goes_on {
            return;
        }
        let is_idle = inputs.is_empty();
        if !is_idle && now >= idle_at + LONGEST_BUSY {
            tokio::time::sleep(Duration::from_micros(1)).await;
            idle_at = Time::now();
        }
        let sleep = shared.control.borrow().deadline().since(Time::now());
        tokio::select! {
            biased;
            _ = poll_fn(|context| driver.poll_abandoned(context)) => {}
            _ = inputs.recv_many(&mut batch, INPUTS_PER_TURN) => {}
            _ = shared.wake.notified() => {}
            _ = tokio::time::sleep(sleep.min(Duration::from_secs(3600))) => {}
        }
        if is_idle {
            idle_at = Time::now();
        }
    }
}

impl Driver {
    /// False if the thread must stop.
    fn handle_input(&mut self, now: Time, input: NodeInput) -> bool {
        let mut control = self.shared.control.borrow_mut();
        match input {
            NodeInput::Events(shard, events) => {
                events.into_iter().for_each(|event| control.handle_event(now, shard, event));
            }
            NodeInput::Stored(result) => control.handle_storage(now, result),
            NodeInput::Reload => control.reload(),
            NodeInput::Foreign(from, message, _) => control.handle_foreign(now, from, &message),
            NodeInput::Operation(.., caller) if caller.is_closed() => {}
            NodeInput::Operation(name, params, caller) => {
                self.operations += 1;
                self.callers.insert(OperationId(self.operations), caller);
                control.handle_operation(now, OperationId(self.operations), &name, params);
            }
            NodeInput::Found { token, function, units, silent } => {
                control.answer_query(now, token, &function, units, &silent);
            }
            NodeInput::UnitNamed(name, reply) => _ = reply.send(control.unit_named(name)),
            NodeInput::Read(reply) => {
                let counts = R2rStats::new(control.delivered(), control.drops());
                _ = reply.send(R2rStats { census: control.census(), ..counts });
            }
            NodeInput::Stop => return false,
        }
        true
    }

    /// Carries out the control half's outputs, but for those to the directory, which it gives.
    fn dispatch(&mut self, now: Time) -> R2rBatch {
        let mut control = self.shared.control.borrow_mut();
        let mut writers = self.shared.writers.borrow_mut();
        let (mut batch, mut commands) = (R2rBatch::default(), Vec::new());
        while let Some(output) = control.poll_output(now) {
            match output {
                Output::Shard(shard, command) => commands.push((shard, ShardInput::R2r(command))),
                Output::StreamWrite(id, bytes) => {
                    if let Some(writer) = writers.get_mut(&id) {
                        writer.unwritten.extend_from_slice(&bytes);
                        writer.ready.notify_one();
                    }
                }
                Output::StreamClose(id) => writers.remove(&id).iter().for_each(|w| w.task.abort()),
                Output::Foreign(node, message) => batch.messages.push((node, message)),
                Output::Query(token, function) => {
                    _ = self.mailboxes.tasks.send(Task::FindUnits(token, function));
                }
                Output::Storage(request) => _ = self.storage.send(request),
                Output::Publish { flow, payload } => {
                    // These two are states, which a late subscriber needs too.
                    let latched = flow.ends_with("/status") || flow.ends_with("/upgrade");
                    let qos = Qos { latched, ..Qos::reliable() };
                    batch.publications.push((flow, qos, payload.to_string().into()));
                }
                Output::Answer(id, answer) => _ = self.callers.remove(&id).map(|c| c.send(answer)),
            }
        }
        self.mailboxes.tell_shards(commands);
        if !control.is_backlogged() {
            self.shared.room.notify_waiters();
        }
        batch
    }

    /// A command that its caller has given up on must not reach a unit later.
    fn poll_abandoned(&mut self, context: &mut Context) -> Poll<()> {
        let mut outcome = Poll::Pending;
        for (id, _) in self.callers.extract_if(|_, caller| caller.poll_closed(context).is_ready()) {
            self.shared.control.borrow_mut().abandon_operation(id);
            outcome = Poll::Ready(());
        }
        outcome
    }

    async fn bridge(&self, batch: R2rBatch) {
        if batch.publications.is_empty() && batch.messages.is_empty() {
            return;
        }
        let (permit, shared) =
            (self.bridge_room.clone().acquire_owned().await, self.shared.clone());
        let unroutable = self.mailboxes.ask_control(|reply| Input::R2r(batch, reply));
        spawn_local(async move {
            for (message, node_exists) in unroutable.await.unwrap_or_default() {
                shared.control.borrow_mut().handle_unroutable(message, node_exists);
                shared.wake.notify_one();
            }
            drop(permit);
        });
    }
}

async fn accept(listener: Listener, shared: Rc<Shared>) {
    let mut failures = 0u64;
    loop {
        match listener.accept().await {
            Ok((stream, remote)) => {
                let opened = shared.control.borrow_mut().open_stream(Time::now(), remote);
                let Some(id) = opened else { continue };
                let ready = Rc::new(Notify::new());
                let task = spawn_local(serve_connection(shared.clone(), id, stream, ready.clone()));
                let writer = Writer { unwritten: Vec::new(), ready, task: task.abort_handle() };
                shared.writers.borrow_mut().insert(id, writer);
                shared.wake.notify_one();
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                failures += 1;
                if failures.is_power_of_two() {
                    tracing::error!("cannot accept an R2R connection: {error}; check ulimit -n");
                }
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn serve_connection(shared: Rc<Shared>, id: StreamId, stream: Stream, ready: Rc<Notify>) {
    tokio::select! {
        _ = read(&shared, id, &stream) => {}
        _ = write(&shared, id, &stream, &ready) => {}
    }
    shared.writers.borrow_mut().remove(&id);
    shared.control.borrow_mut().handle_stream_closed(id);
    shared.wake.notify_one();
}

async fn read(shared: &Shared, id: StreamId, stream: &Stream) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(MIN_READ_BYTES);
    loop {
        buffer = stream.read(buffer).await?;
        while shared.control.borrow().is_backlogged() {
            shared.room.notified().await;
        }
        shared.control.borrow_mut().handle_stream_bytes(Time::now(), id, &buffer);
        shared.wake.notify_one();
        let next_bytes = (buffer.len() * 2).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
        buffer.clear();
        buffer.shrink_to(next_bytes);
        buffer.reserve_exact(next_bytes);
    }
}

async fn write(shared: &Shared, id: StreamId, stream: &Stream, ready: &Notify) -> io::Result<()> {
    loop {
        ready.notified().await;
        let take = |writer: &mut Writer| std::mem::take(&mut writer.unwritten);
        let mut buffer = shared.writers.borrow_mut().get_mut(&id).map(take).unwrap_or_default();
        let mut from = 0;
        while from < buffer.len() {
            let written;
            (written, buffer) = stream.write(buffer, from).await?;
            from += written;
            shared.control.borrow_mut().handle_stream_written(Time::now(), id, written);
        }
    }
}
