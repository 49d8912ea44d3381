//! What a run found, as its JSON has it. The terminal and the other formats show the same values.

pub mod chart;
pub mod host;
pub mod html;
pub mod latency;
pub mod text;

use std::collections::BTreeMap;

use flowhub::Class;
use serde::Serialize;

use crate::load::{Counts, Outcome, Placement, Results, Sample, Tally};
use crate::numbers;
use crate::plan::Plan;
use crate::scenario::{FlowGoal, Goal, Scenario};
use crate::target::Target;
use host::Host;
use latency::Latency;

/// Goes up when a field is removed or changes its meaning.
pub const FORMAT_VERSION: u32 = 1;

/// The share of a core from which a thread counts as full.
pub const FULL: f64 = 0.9;
/// The share of a core that other work may take before the reader is told.
const NOISY: f64 = 0.05;

/// The top of every JSON file.
#[derive(Serialize)]
pub struct Document<'a, T> {
    pub format_version: u32,
    pub command: &'static str,
    pub generator_version: &'static str,
    pub finished_at: String,
    pub host: Host,
    pub configuration: Configuration<'a>,
    #[serde(flatten)]
    pub body: T,
}

#[derive(Serialize)]
pub struct Configuration<'a> {
    pub scenario: &'a Scenario,
    pub seed: u64,
    #[serde(flatten)]
    pub placement: &'a Placement,
    /// `None` with a hub that was already running.
    pub own_hub: Option<&'a crate::target::hub::HubOptions>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Run {
    pub target: String,
    pub target_description: String,
    /// False when the generator, and not the server, failed to keep up.
    pub valid: bool,
    pub invalid_because: Vec<String>,
    pub notes: Vec<String>,
    pub clients: usize,
    pub seconds: f64,
    #[serde(flatten)]
    pub total: Figures,
    pub sent_per_second: f64,
    /// What arrived during the measured time, thinned subscriptions included.
    pub delivered_per_second: f64,
    /// The payloads of those.
    pub delivered_bytes_per_second: f64,
    pub hub_cpu_ns_per_delivery: Option<f64>,
    pub hub: Option<Server>,
    pub network: Network,
    /// Keys say where, then why: `hub.expired`.
    pub loss_by_reason: BTreeMap<String, u64>,
    pub generator: Generator,
    pub join_us: Latency,
    pub classes: Vec<Group>,
    pub flows: Vec<Group>,
    pub series: Vec<Second>,
}

/// Latency never comes without its loss.
#[derive(Clone, Debug, Serialize)]
pub struct Figures {
    pub sent: u64,
    pub expected: u64,
    pub delivered: u64,
    pub thinned: u64,
    pub lost: u64,
    pub loss_percent: f64,
    pub latency_us: Latency,
}

#[derive(Clone, Debug, Serialize)]
pub struct Group {
    pub name: String,
    pub qos: Class,
    /// A flow's own, from the scenario.
    #[serde(skip)]
    pub goal: FlowGoal,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Server {
    pub cpu_cores: f64,
    /// Behind a wire: the part of `cpu_cores` that the kernel spent outside the server's threads.
    pub interrupt_cores: Option<f64>,
    /// Behind a wire: what other programs used of the server's CPUs. It is not in `cpu_cores`.
    #[serde(skip)]
    pub other_cores: f64,
    pub hottest_thread_cores: f64,
    /// The part of each of its CPUs that it was left.
    pub share: f64,
    pub resident_bytes: u64,
    pub kernel_drops: u64,
}

/// In and out are the server's. Bytes leave out UDP, TCP and IP headers.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Network {
    pub packets_in_per_second: f64,
    pub packets_out_per_second: f64,
    pub bytes_in_per_second: f64,
    pub bytes_out_per_second: f64,
    pub link_drops: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Generator {
    pub threads: usize,
    /// Of its busiest thread, from 0 to 1.
    pub busy: f64,
    /// The share of the time that it waited for a CPU.
    pub preempted: f64,
    pub lag_us: Latency,
    pub socket_drops: u64,
    /// Deliveries that it never got round to sending.
    pub unsent: u64,
}

/// The messages that were due in one second. Negative seconds are the ramp and the warm-up.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Second {
    pub second: i64,
    /// Under 1 at either end of a run that is not whole seconds.
    pub length: f64,
    pub sent: u64,
    pub delivered: u64,
    pub lost: u64,
    pub max_latency_us: f64,
}

impl Run {
    pub fn new(
        plan: &Plan,
        goal: &Goal,
        target: &dyn Target,
        placement: &Placement,
        outcome: &Outcome,
    ) -> Run {
        let Results { recorder, counters, join_times, busy, preempted } = &outcome.results;
        let seconds = plan.seconds();
        let per_second = |count: u64| count as f64 / seconds;
        let total = sum(recorder.kinds.iter());
        let server = outcome.server.as_ref().ok();
        let hub = server.map(|samples| Server::new(samples, placement.server_cpus.len()));
        let delivered_per_second = per_second(total.arrivals);
        let generator = Generator {
            threads: placement.threads_for(plan),
            busy: *busy,
            preempted: *preempted,
            lag_us: Latency::new(&recorder.lag),
            socket_drops: counters.socket_drops,
            unsent: recorder.unsent,
        };
        let kinds = || plan.kinds.iter().zip(&recorder.kinds);
        let classes = [
            (Class::Command, "command"),
            (Class::Telemetry, "telemetry"),
            (Class::Reliable, "reliable"),
            (Class::Stored, "stored"),
        ];
        let classes = classes.into_iter().filter_map(|(qos, name)| {
            let mut tallies = kinds().filter(|kind| kind.0.qos.class == qos).peekable();
            tallies.peek()?;
            Some(Group::new(name, qos, &sum(tallies.map(|kind| kind.1))))
        });
        let invalid_because = generator.faults(goal, total.counts.sent);
        Run {
            target: target.name().into(),
            target_description: target.description(),
            valid: invalid_because.is_empty(),
            invalid_because,
            notes: notes(plan, placement, outcome, hub),
            clients: plan.clients.len(),
            seconds,
            sent_per_second: per_second(total.counts.sent),
            delivered_per_second,
            delivered_bytes_per_second: kinds()
                .map(|(kind, it)| per_second(it.arrivals) * f64::from(kind.bytes))
                .sum(),
            hub_cpu_ns_per_delivery: hub
                .filter(|_| total.arrivals > 0)
                .map(|hub| hub.cpu_cores * 1e9 / delivered_per_second),
            hub,
            network: Network {
                packets_in_per_second: per_second(counters.packets_sent),
                packets_out_per_second: per_second(counters.packets_received),
                bytes_in_per_second: per_second(counters.bytes_sent),
                bytes_out_per_second: per_second(counters.bytes_received),
                link_drops: counters.link_drops,
            },
            loss_by_reason: loss_by_reason(&outcome.results, server),
            generator,
            join_us: Latency::new(join_times),
            classes: classes.collect(),
            flows: kinds()
                .map(|(kind, it)| Group {
                    goal: kind.goal,
                    ..Group::new(&kind.name, kind.qos.class, it)
                })
                .collect(),
            series: (recorder.first_second()..)
                .zip(&recorder.seconds)
                .map(|(second, counts)| Second::new(plan, second, counts))
                .collect(),
            total: Figures::new(&total),
        }
    }
}

impl Figures {
    fn new(Tally { counts, latency, .. }: &Tally) -> Figures {
        let Counts { sent, expected, delivered, thinned, .. } = *counts;
        let (lost, latency_us) = (counts.lost(), Latency::new(latency));
        let loss_percent = 100.0 * lost as f64 / expected.max(1) as f64;
        Figures { sent, expected, delivered, thinned, lost, loss_percent, latency_us }
    }
}

impl Group {
    fn new(name: &str, qos: Class, tally: &Tally) -> Group {
        Group { name: name.into(), qos, goal: FlowGoal::default(), figures: Figures::new(tally) }
    }
}

impl Server {
    /// Of its busiest thread, from 0 to 1.
    pub fn fullness(&self) -> f64 {
        self.hottest_thread_cores / self.share
    }

    fn new([first, second, last]: &[Sample; 3], cpus: usize) -> Server {
        let length = second.time.since(first.time);
        let cores = |before: u64, after: u64| {
            after.saturating_sub(before) as f64 / length.as_nanos() as f64
        };
        let threads = second.server.thread_cpu_ns.iter().map(|(thread, &nanos)| {
            cores(first.server.thread_cpu_ns.get(thread).copied().unwrap_or(0), nanos)
        });
        let (own, cpus) = (cores(first.server.cpu_ns, second.server.cpu_ns), cpus as f64);
        let outside = first.meter.zip(second.meter).map(|(before, after)| {
            let [interrupts, unused] =
                [after.interrupts - before.interrupts, after.unused - before.unused]
                    .map(|seconds| seconds.max(0.0) / length.as_secs_f64());
            (interrupts, cpus - own - unused)
        });
        let withheld =
            first.meter.zip(second.meter).map_or(0.0, |it| it.1.withheld - it.0.withheld);
        let (interrupts, other_cores) = outside.unwrap_or_default();
        Server {
            cpu_cores: own + interrupts,
            interrupt_cores: outside.map(|_| interrupts),
            other_cores,
            share: 1.0 - withheld / length.as_secs_f64() / cpus.max(1.0),
            hottest_thread_cores: threads.fold(0.0, f64::max) + interrupts / cpus.max(1.0),
            resident_bytes: second.server.resident_bytes,
            kernel_drops: last.server.kernel_drops.saturating_sub(first.server.kernel_drops),
        }
    }
}

impl Generator {
    /// A generator whose own lag would miss the goal has fallen behind.
    fn faults(&self, goal: &Goal, sent: u64) -> Vec<String> {
        let (lag, drops) = (self.lag_us.p99.unwrap_or(0.0), self.socket_drops);
        let faults = [
            (lag > goal.p99.micros()).then(|| {
                format!("the generator sent 1% of its messages over {} late", numbers::time(lag))
            }),
            (self.unsent > 0).then(|| "the generator ran out of time for its last messages".into()),
            (drops > 0).then(|| format!("the generator's own sockets overflowed {drops} times")),
            (sent == 0).then(|| "no message was sent in the measured time".into()),
        ];
        faults.into_iter().flatten().collect()
    }
}

impl Second {
    fn new(plan: &Plan, second: i64, counts: &Counts) -> Second {
        let (from, first) = (second as f64, -plan.measured.start as f64 / 1e9);
        Second {
            second,
            length: (from + 1.0).min(plan.seconds()) - from.max(first),
            sent: counts.sent,
            delivered: counts.delivered,
            lost: counts.lost(),
            max_latency_us: counts.longest_nanos as f64 / 1e3,
        }
    }
}

fn sum<'a>(tallies: impl Iterator<Item = &'a Tally>) -> Tally {
    let mut total = Tally::default();
    tallies.for_each(|tally| total.add(tally));
    total
}

fn loss_by_reason(
    Results { recorder, counters, .. }: &Results,
    server: Option<&[Sample; 3]>,
) -> BTreeMap<String, u64> {
    let mut reasons = BTreeMap::from([
        ("generator.unsent".into(), recorder.unsent),
        ("client.pushed_back".into(), recorder.pushed_back),
    ]);
    reasons.extend(counters.drops.iter().map(|(why, &count)| (format!("client.{why}"), count)));
    if let Some([Sample { server: first, .. }, _, Sample { server: last, .. }]) = server {
        reasons.extend(last.drops.iter().map(|(why, count)| {
            (format!("hub.{why}"), count.saturating_sub(first.drops.get(why).copied().unwrap_or(0)))
        }));
    }
    reasons.retain(|_, count| *count > 0);
    reasons
}

fn notes(
    plan: &Plan,
    placement: &Placement,
    outcome: &Outcome,
    hub: Option<Server>,
) -> Vec<String> {
    let (foreign, total) = (outcome.results.recorder.foreign, outcome.results.recorder.total());
    let surplus = total.delivered.saturating_sub(total.expected);
    let Results { busy, preempted, .. } = outcome.results;
    let link = placement.link.as_ref();
    let notes = [
        cfg!(debug_assertions).then(|| "this is a debug build; measure with --release".into()),
        placement.is_shared().then(|| "the server and the load shared one CPU".into()),
        link.map(|link| format!("the robots shared a link with {}", link.spec)),
        link.and_then(|link| crate::emulator::lateness_note(link.late_share())),
        (preempted > NOISY).then(|| {
            format!(
                "other work had the generator's CPU {} of the time",
                numbers::percent(preempted * 100.0)
            )
        }),
        hub.filter(|hub| hub.other_cores > NOISY).map(|hub| {
            let share = numbers::percent(hub.other_cores * 100.0);
            format!("other work had {share} of a server's CPU, which hides some of the cost of receiving")
        }),
        outcome.obstacle.clone(),
        (plan.saturates() && busy >= FULL)
            .then(|| "the generator's CPU was full, so the server may carry more".into()),
        (foreign > 0).then(|| format!("{foreign} messages from outside this run were ignored")),
        (surplus > 0).then(|| format!("{surplus} more messages were delivered than were due")),
        outcome.server.as_ref().err().map(|error| format!("no server figures: {error:#}")),
    ];
    notes.into_iter().flatten().collect()
}
