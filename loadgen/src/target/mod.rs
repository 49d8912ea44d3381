//! What carries a workload. A [`Target`] is a running server, and gives each of the generator's
//! threads a [`Transport`] that speaks its protocol.

mod bystanders;
pub mod floor;
pub mod hub;
mod hub_clients;
pub mod hubs;
pub mod peer;
pub mod process;
pub mod r2r;
mod route;
mod shared_payloads;
mod streams;
pub mod udp;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use flowhub::time::Time;

use crate::emulator::Injector;
use crate::load::{Message, Recorder};
use crate::plan::Plan;

/// Neither core NATS, MQTT's QoS 0 nor a store holds a publisher to its subscribers' pace, so
/// saturating flows keep no more than this in flight, or this many messages if those are more.
const WINDOW_BYTES: usize = 4 << 20;
const WINDOW_MESSAGES: usize = 3;
/// A window that stays full for this long was meant for a subscriber that has left.
const WINDOW_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it stops the server, if the generator started it.
pub trait Target: Sync {
    /// Such as `flowhub`.
    fn name(&self) -> &str;

    /// Its version and settings, for people.
    fn description(&self) -> String;

    /// What the names of a plan's clients must start with.
    fn prefix(&self) -> String {
        String::new()
    }

    /// Changes what would disturb the server's other users.
    fn adapt(&self, _plan: &mut Plan) -> anyhow::Result<()> {
        Ok(())
    }

    /// Called on the thread that will use it. `clients` are indexes into the plan. An error
    /// names whatever the plan needs and this target lacks.
    fn transport<'a>(
        &'a self,
        plan: &'a Plan,
        clients: &'a [usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>>;

    fn sample(&self) -> anyhow::Result<ServerSample>;

    /// Fails once the run must end, as when the server has gone. It is called often.
    fn check(&self) -> anyhow::Result<()>;
}

/// One thread's clients, numbered by their place in the list that it was made with.
/// Only `poll` may block.
pub trait Transport {
    /// Starts to connect, and to open the client's publications and subscriptions.
    fn join(&mut self, client: usize) -> anyhow::Result<()>;

    /// Whether the server has accepted all of that.
    fn is_ready(&mut self, client: usize) -> anyhow::Result<bool>;

    /// What the server has said that explains why the client is not ready.
    fn obstacle(&self, _client: usize) -> Option<String> {
        None
    }

    /// Where subscribers negotiate each flow: how many are still to come before the load starts.
    fn unopened_flows(&self) -> usize {
        0
    }

    /// Disconnects, if it is connected. It may join again.
    fn leave(&mut self, client: usize);

    /// These messages are about to be published.
    fn prefetch(&self, _batch: &[(i64, Message)]) {}

    /// False is back-pressure. The message must be on its way by the next `poll`.
    fn publish(
        &mut self,
        now: Time,
        client: usize,
        publication: usize,
        payload: &[u8],
    ) -> anyhow::Result<bool>;

    /// Publishes `payload` until that is pushed back, or `most` times. Says how often.
    #[inline]
    fn publish_many(
        &mut self,
        now: Time,
        (client, publication): (usize, usize),
        payload: &[u8],
        most: u64,
    ) -> anyhow::Result<u64> {
        for taken in 0..most {
            if !self.publish(now, client, publication, payload)? {
                return Ok(taken);
            }
        }
        Ok(most)
    }

    /// Sends what is pending, waits up to `timeout` for input, and hands a bounded batch of
    /// messages to `recorder`, with a time read after they arrived. True if it found work.
    fn poll(&mut self, timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool>;

    /// Totals so far. It is called as the measured time begins, so it must be quick.
    fn counters(&self) -> ClientCounters {
        self.udp().map(|sockets| sockets.counters.clone()).unwrap_or_default()
    }

    /// CPU time so far of a client library's own threads, for each of the load's CPUs.
    fn background_work(&self) -> Duration {
        Duration::ZERO
    }

    /// The clients' sockets, if they are UDP.
    fn udp(&self) -> Option<&udp::Sockets> {
        None
    }

    /// Offers a cheaper way to send over the wire, before any client joins.
    fn use_injector(&mut self, _injector: Injector) {}
}

/// A server's totals since it started.
#[derive(Clone, Debug, Default)]
pub struct ServerSample {
    pub cpu_ns: u64,
    /// By thread or shard.
    pub thread_cpu_ns: BTreeMap<u64, u64>,
    pub resident_bytes: u64,
    /// Arrivals that found its socket full.
    pub kernel_drops: u64,
    /// Messages that it lost, by reason.
    pub drops: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Debug, Default)]
pub struct ClientCounters {
    /// Datagrams, or writes and reads on a stream. Bytes leave out UDP, TCP and IP headers.
    pub packets_sent: u64,
    pub packets_received: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// Datagrams that a scenario's link lost on purpose.
    pub link_drops: u64,
    /// Datagrams that the generator did not read in time. The worker fills this in at the end.
    pub socket_drops: u64,
    /// Messages that the clients lost, by reason.
    pub drops: BTreeMap<&'static str, u64>,
}

/// Stands in for flow control, where a server does not hold publishers to its subscribers' pace.
struct Window<'a> {
    /// Bytes that subscribers are still to get, from all threads.
    in_flight: &'a AtomicI64,
    /// A window that stays full for this long is taken to have been lost.
    timeout: Duration,
    last_room: Time,
}

impl<'a> Window<'a> {
    fn new(in_flight: &'a AtomicI64) -> Window<'a> {
        Window { in_flight, timeout: WINDOW_TIMEOUT, last_room: Time::now() }
    }

    /// `unreported` is what this thread has yet to add to the bytes in flight.
    #[inline]
    fn has_room(&mut self, now: Time, message_bytes: usize, unreported: i64) -> bool {
        self.is_under(now, WINDOW_BYTES.max(WINDOW_MESSAGES * message_bytes) as i64 - unreported)
    }

    #[inline]
    fn is_under(&mut self, now: Time, bytes: i64) -> bool {
        if self.in_flight.load(Ordering::Relaxed) >= bytes {
            if now < self.last_room + self.timeout {
                return false;
            }
            self.in_flight.store(0, Ordering::Relaxed);
        }
        self.last_room = now;
        true
    }
}

impl ClientCounters {
    pub fn add(&mut self, other: &ClientCounters) {
        self.combine(other, u64::saturating_add);
    }

    pub fn since(mut self, earlier: &ClientCounters) -> ClientCounters {
        self.combine(earlier, u64::saturating_sub);
        self
    }

    fn combine(&mut self, other: &ClientCounters, operation: fn(u64, u64) -> u64) {
        let apply = |ours: &mut u64, theirs| *ours = operation(*ours, theirs);
        apply(&mut self.packets_sent, other.packets_sent);
        apply(&mut self.packets_received, other.packets_received);
        apply(&mut self.bytes_sent, other.bytes_sent);
        apply(&mut self.bytes_received, other.bytes_received);
        apply(&mut self.link_drops, other.link_drops);
        apply(&mut self.socket_drops, other.socket_drops);
        for (&reason, &count) in &other.drops {
            apply(self.drops.entry(reason).or_default(), count);
        }
    }
}
