//! The node's thread: drives the control half, and moves the bytes of its TCP connections.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use crossbeam::channel::Sender;
use serde_json::Value;
use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::task::{AbortHandle, LocalSet, spawn_local};

use super::stream::{Listener, Stream};
use super::{Ends, Input, unix_micros};
use crate::engine::io::Backend;
use crate::engine::mailboxes::{ControlInput, Mailboxes, ShardInput};
use crate::r2r::node::storage::StorageRequest;
use crate::r2r::node::{Control, OperationId, Output, StreamId};
use crate::time::Time;
use crate::wire::qos::Qos;

const INPUTS_PER_TURN: usize = 64;
const RING_ENTRIES: u32 = 1024;
/// tokio-uring submits only when its thread parks, so a thread this busy is made to.
const LONGEST_BUSY: Duration = Duration::from_millis(5);
/// Batches for the bridge that the directory has yet to take. Past this the node waits for it.
const BRIDGE_BATCHES: usize = 64;
/// A connection's read buffer follows its traffic between these.
const MIN_READ_BYTES: usize = 2 << 10;
const MAX_READ_BYTES: usize = 32 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

type Answer = Result<Value, String>;

/// What the thread's tasks have in common. No borrow is held across an await.
struct Shared {
    control: RefCell<Control>,
    writers: RefCell<HashMap<StreamId, Writer>>,
    /// The control half may have output.
    stirred: Notify,
    /// The shards have room again for what connections bring.
    room: Notify,
}

struct Writer {
    unwritten: Vec<u8>,
    bell: Rc<Notify>,
    task: AbortHandle,
}

struct Driver {
    shared: Rc<Shared>,
    mailboxes: Arc<Mailboxes>,
    storage: Sender<StorageRequest>,
    bridge_room: Arc<Semaphore>,
    /// Messages for other nodes, which go with the next batch for the bridge.
    foreign: Vec<(u16, Vec<u8>)>,
    callers: HashMap<OperationId, oneshot::Sender<Answer>>,
    operations: u64,
}

pub(super) fn run(control: Control, ends: Ends, backend: Backend) {
    let on_uring = || tokio_uring::Runtime::new(tokio_uring::builder().entries(RING_ENTRIES));
    match (backend == Backend::Uring).then(on_uring) {
        Some(Ok(runtime)) => runtime.block_on(serve(control, ends, true)),
        _ => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.expect("the R2R thread needs a runtime");
            LocalSet::new().block_on(&runtime, serve(control, ends, false));
        }
    }
}

async fn serve(control: Control, ends: Ends, on_uring: bool) {
    let Ends { listener, mut inputs, mailboxes, storage } = ends;
    let (writers, stirred, room, callers) = Default::default();
    let shared = Rc::new(Shared { control: RefCell::new(control), writers, stirred, room });
    let listener = Listener::new(listener, on_uring).expect("a bound listener can be watched");
    spawn_local(accept(listener, shared.clone()));
    let bridge_room = Arc::new(Semaphore::new(BRIDGE_BATCHES));
    let mut driver = Driver {
        shared: shared.clone(),
        mailboxes,
        storage,
        bridge_room,
        foreign: Vec::new(),
        callers,
        operations: 0,
    };

    let (mut batch, mut idle_at) = (Vec::new(), Time::now());
    loop {
        let now = Time::now();
        shared.control.borrow_mut().set_wall_clock(now, unix_micros());
        let goes_on = batch.drain(..).all(|input| driver.handle_input(now, input));
        let publications = driver.dispatch(now);
        driver.bridge(publications).await;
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
            _ = inputs.recv_many(&mut batch, INPUTS_PER_TURN) => {}
            _ = shared.stirred.notified() => {}
            _ = tokio::time::sleep(sleep.min(Duration::from_secs(3600))) => {}
        }
        if is_idle {
            idle_at = Time::now();
        }
    }
}

impl Driver {
    /// False if the thread must stop.
    fn handle_input(&mut self, now: Time, input: Input) -> bool {
        let mut control = self.shared.control.borrow_mut();
        match input {
            Input::Events(shard, events) => {
                events.into_iter().for_each(|event| control.handle_event(now, shard, event));
            }
            Input::Stored(result) => control.handle_storage(now, result),
            Input::Operation(.., caller) if caller.is_closed() => {}
            Input::Operation(name, params, caller) => {
                self.operations += 1;
                let (id, (reply, answer)) = (OperationId(self.operations), oneshot::channel());
                self.callers.insert(id, reply);
                control.handle_operation(now, id, &name, params);
                spawn_local(relay_answer(self.shared.clone(), id, answer, caller));
            }
            Input::Visit(visit) => visit(&mut control, now),
            Input::Stop => return false,
        }
        true
    }

    /// Carries out the control half's outputs, but for the publications, which it gives.
    fn dispatch(&mut self, now: Time) -> Vec<(String, Qos, Bytes)> {
        let mut control = self.shared.control.borrow_mut();
        let mut writers = self.shared.writers.borrow_mut();
        let (mut publications, mut to_wake) = (Vec::new(), 0u64);
        while let Some(output) = control.poll_output(now) {
            match output {
                Output::Shard(shard, command) => {
                    self.mailboxes.shards[shard].inputs.push(ShardInput::R2r(command));
                    to_wake |= 1 << shard;
                }
                Output::StreamWrite(id, bytes) => {
                    if let Some(writer) = writers.get_mut(&id) {
                        writer.unwritten.extend_from_slice(&bytes);
                        writer.bell.notify_one();
                    }
                }
                Output::StreamClose(id) => writers.remove(&id).iter().for_each(|w| w.task.abort()),
                Output::Foreign(node, message) => self.foreign.push((node, message)),
                Output::Query(token, function) => {
                    spawn_local(super::fleet::answer_query(
                        self.mailboxes.clone(),
                        token,
                        function,
                    ));
                }
                Output::Storage(request) => _ = self.storage.send(request),
                Output::Publish { flow, payload } => {
                    let is_state = flow.ends_with("/status") || flow.ends_with("/upgrade");
                    let qos = Qos { latched: is_state, ..Qos::reliable() };
                    publications.push((flow, qos, payload.to_string().into()));
                }
                Output::Answer(id, answer) => _ = self.callers.remove(&id).map(|c| c.send(answer)),
            }
        }
        let shards = self.mailboxes.shards.iter().enumerate();
        shards.filter(|(index, _)| to_wake >> index & 1 == 1).for_each(|(_, s)| s.waker.wake());
        if !control.is_backlogged() {
            self.shared.room.notify_waiters();
        }
        publications
    }

    async fn bridge(&mut self, publications: Vec<(String, Qos, Bytes)>) {
        if publications.is_empty() && self.foreign.is_empty() {
            return;
        }
        let permit = self.bridge_room.clone().acquire_owned().await;
        let (foreign, node) = (std::mem::take(&mut self.foreign), self.mailboxes.r2r.clone());
        self.mailboxes.tell_control(ControlInput::Visit(Box::new(move |directory, now| {
            node.into_iter()
                .zip([foreign])
                .for_each(|(node, foreign)| node.send_foreign(directory, now, foreign));
            for (flow, qos, json) in publications {
                directory.publish(&flow, &qos, json);
            }
            drop(permit);
        })));
    }
}

/// A command that its caller has given up on must not reach a unit later.
async fn relay_answer(
    shared: Rc<Shared>,
    id: OperationId,
    answer: oneshot::Receiver<Answer>,
    mut caller: oneshot::Sender<Answer>,
) {
    tokio::select! {
        answer = answer => drop(answer.map(|answer| caller.send(answer))),
        () = caller.closed() => {
            shared.control.borrow_mut().abandon_operation(id);
            shared.stirred.notify_one();
        }
    }
}

async fn accept(listener: Listener, shared: Rc<Shared>) {
    let mut failures = 0u64;
    loop {
        match listener.accept().await {
            Ok((stream, remote)) => {
                let opened = shared.control.borrow_mut().open_stream(Time::now(), remote);
                let Some(id) = opened else { continue };
                let bell = Rc::new(Notify::new());
                let task = spawn_local(converse(shared.clone(), id, stream, bell.clone()));
                let writer = Writer { unwritten: Vec::new(), bell, task: task.abort_handle() };
                shared.writers.borrow_mut().insert(id, writer);
                shared.stirred.notify_one();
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

async fn converse(shared: Rc<Shared>, id: StreamId, stream: Stream, bell: Rc<Notify>) {
    tokio::select! {
        _ = read(&shared, id, &stream) => {}
        _ = write(&shared, id, &stream, &bell) => {}
    }
    shared.writers.borrow_mut().remove(&id);
    shared.control.borrow_mut().handle_stream_closed(id);
    shared.stirred.notify_one();
}

async fn read(shared: &Shared, id: StreamId, stream: &Stream) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(MIN_READ_BYTES);
    loop {
        buffer = stream.read(buffer).await?;
        while shared.control.borrow().is_backlogged() {
            shared.room.notified().await;
        }
        shared.control.borrow_mut().handle_stream_bytes(Time::now(), id, &buffer);
        shared.stirred.notify_one();
        let next_bytes = (buffer.len() * 2).clamp(MIN_READ_BYTES, MAX_READ_BYTES);
        buffer.clear();
        buffer.shrink_to(next_bytes);
        buffer.reserve_exact(next_bytes);
    }
}

async fn write(shared: &Shared, id: StreamId, stream: &Stream, bell: &Notify) -> io::Result<()> {
    loop {
        bell.notified().await;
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
