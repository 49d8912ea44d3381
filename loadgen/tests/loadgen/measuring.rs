//! The generator against a target in memory, whose losses and stalls are known.

use std::time::Duration;

use clap::Parser;
use flowhub::time::Time;
use flowhub_loadgen::capacity::{self, Limit, Search};
use flowhub_loadgen::cli::setup::{Bench, Workload};
use flowhub_loadgen::load::Recorder;
use flowhub_loadgen::plan::Plan;
use flowhub_loadgen::report::Run;
use flowhub_loadgen::scenario::Scenario;
use flowhub_loadgen::target::hub::HubOptions;
use flowhub_loadgen::target::{ClientCounters, ServerSample, Target, Transport};
use flowhub_loadgen::thresholds::Thresholds;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    workload: Workload,
    #[command(flatten)]
    search: Search,
    #[command(flatten)]
    hub: HubOptions,
}

#[derive(Clone, Copy, Default)]
struct Faulty {
    /// Robots past this many lose every message.
    carries: Option<usize>,
    /// How long the first publish call blocks.
    stall: Duration,
    pushes_back: bool,
    /// How much of a core it claims to use.
    cores: i64,
    overflows: bool,
    /// With more robots than this, its clients are too slow.
    drives: Option<usize>,
}

struct Queue(Faulty, Vec<Vec<u8>>);

impl Target for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn description(&self) -> String {
        format!("carries {:?}", self.carries)
    }

    fn transport<'a>(
        &'a self,
        plan: &Plan,
        _: &[usize],
    ) -> anyhow::Result<Box<dyn Transport + 'a>> {
        let is_slow = self.drives.is_some_and(|most| plan.clients.len() > most + 1);
        let stall = if is_slow { Duration::from_secs(1) } else { self.stall };
        Ok(Box::new(Queue(Faulty { stall, ..*self }, Vec::new())))
    }

    fn sample(&self) -> anyhow::Result<ServerSample> {
        let now = Time::now().nanos();
        let (cpu_ns, kernel_drops) =
            ((now * self.cores) as u64, now as u64 * u64::from(self.overflows));
        let thread_cpu_ns = [(0, cpu_ns)].into();
        Ok(ServerSample { cpu_ns, thread_cpu_ns, kernel_drops, ..ServerSample::default() })
    }

    fn check(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

impl Transport for Queue {
    fn join(&mut self, _: usize) -> anyhow::Result<()> {
        Ok(())
    }

    fn is_ready(&mut self, _: usize) -> anyhow::Result<bool> {
        Ok(true)
    }

    fn leave(&mut self, _: usize) {}

    fn publish(&mut self, _: Time, client: usize, _: usize, bytes: &[u8]) -> anyhow::Result<bool> {
        std::thread::sleep(std::mem::take(&mut self.0.stall));
        let is_carried = self.0.carries.is_none_or(|most| client <= most);
        self.1.extend(is_carried.then(|| bytes.to_vec()));
        Ok(is_carried || !self.0.pushes_back)
    }

    fn poll(&mut self, timeout: Duration, recorder: &mut Recorder) -> anyhow::Result<bool> {
        let has_work = !self.1.is_empty();
        self.1.drain(..).for_each(|payload| recorder.deliver(Time::now(), &payload, false));
        std::thread::sleep(timeout);
        Ok(has_work)
    }

    fn counters(&self) -> ClientCounters {
        ClientCounters::default()
    }
}

fn set_up(flags: &str) -> (Bench, Scenario, Search) {
    let line = format!("test fleet --robots 4 --warm-up 0s --duration 200ms --trial 100ms {flags}");
    let Flags { workload, search, hub } = Flags::parse_from(line.split_whitespace());
    let bench = Bench::new(&Default::default(), &workload, &hub).unwrap();
    (bench, search.scenario(&workload).unwrap(), search)
}

fn measure(target: Faulty) -> Run {
    let (bench, scenario, _) = set_up("");
    bench.measure(&scenario, &target).unwrap()
}

#[test]
fn loss_is_counted_exactly_whether_silent_or_by_back_pressure() {
    let silent = Faulty { carries: Some(3), ..Faulty::default() };
    let run = measure(silent);
    assert_eq!((run.total.sent, run.total.lost, run.total.loss_percent), (80, 20, 25.0));
    assert_eq!(run.series[0].lost, 20);

    let run = measure(Faulty { pushes_back: true, ..silent });
    assert_eq!((run.total.sent, run.total.lost), (60, 20));
    assert_eq!(run.loss_by_reason["client.pushed_back"], 20);
}

#[test]
fn a_rare_flows_loss_misses_a_threshold_that_the_total_meets() {
    let (bench, mut scenario, _) = set_up("--rate 1000 --max-p99 60s");
    let mut camera = scenario.robots[0].clone();
    *camera.name.get_mut() = "camera".into();
    (camera.count.0, camera.flows[0].rate) = (1, "10".parse().unwrap());
    scenario.robots.push(camera);
    let run = bench.measure(&scenario, &Faulty { carries: Some(4), ..Faulty::default() }).unwrap();
    let thresholds = Thresholds { max_loss: "1".parse().ok(), ..Thresholds::default() };
    assert!(run.total.loss_percent < 1.0);
    assert_eq!(thresholds.missed_by(&run)[0], "loss 100% > 1% on camera/telemetry");
}

#[test]
fn a_stall_delays_every_message_that_was_due_and_makes_the_run_invalid() {
    let run = measure(Faulty { stall: Duration::from_millis(300), ..Faulty::default() });
    assert_eq!(run.total.expected, 80);
    assert!(
        run.total.latency_us.min > Some(100_000.0) && run.total.latency_us.max > Some(300_000.0)
    );
    assert!(!run.valid && run.invalid_because[0].contains("late"));
}

#[test]
fn messages_that_the_generator_never_sent_are_lost() {
    let (bench, scenario, _) = set_up("--rate 1000");
    let stalled = Faulty { stall: Duration::from_secs(1), ..Faulty::default() };
    let run = bench.measure(&scenario, &stalled).unwrap();
    assert!(run.total.expected == 800 && run.total.lost > 700 && !run.valid);
    assert_eq!(run.loss_by_reason["generator.unsent"], run.total.lost);
}

#[test]
#[ignore = "needs chrt"]
fn a_search_that_ends_at_the_generator_goes_on_with_part_of_the_servers_cpu() {
    let (mut bench, scenario, search) = set_up("--max-p99 60s --rate 1000");
    bench.placement.wire = true;
    // The first search has eight trials: 4, then 8, 6 and 5 twice each, and 4 to confirm.
    let starts = std::cell::Cell::new(0);
    let start = || {
        let carries = (starts.replace(starts.get() + 1) >= 8).then_some(4);
        let drives = carries.is_none().then_some(4);
        Ok(Box::new(Faulty { carries, drives, ..Faulty::default() }) as Box<dyn Target>)
    };
    let found = capacity::search(&bench, &scenario, &search, &start).unwrap();
    let halves = Vec::from_iter(found.trials.iter().filter(|trial| trial.server_share < 1.0));
    assert!(found.trials[1].limit == Some(Limit::Generator) && !halves.is_empty());
    // A loaded machine leaves the ballast less than it asks for.
    let share = halves.last().unwrap().server_share;
    assert!((0.45..1.0).contains(&share), "{share}");
    assert_eq!((found.measured_robots, found.robots), (4, (4.0 / share) as usize));
    assert_eq!(found.lower_bound, found.robots == 4);
}

#[test]
fn the_search_finds_any_targets_capacity_and_names_its_limit() {
    let small = Faulty { carries: Some(5), ..Faulty::default() };
    let cases = [
        (Faulty { cores: 1, ..small }, Limit::ShardCpu),
        (Faulty { overflows: true, ..small }, Limit::KernelDrops),
        (small, Limit::Goal),
    ];
    std::thread::scope(|scope| {
        for (target, limit) in cases {
            scope.spawn(move || {
                let (bench, scenario, search) = set_up("--max-p99 60s");
                let start = || Ok(Box::new(target) as Box<dyn Target>);
                let found = capacity::search(&bench, &scenario, &search, &start).unwrap();
                assert_eq!((found.robots, found.limit, found.lower_bound), (5, limit, false));
                assert_eq!(found.confirmed().unwrap().total.delivered, 100);
            });
        }
    });
}
