//! The CPUs that the shards run on.

use std::collections::BTreeSet;

use super::host::cpu_list;
use super::{Checked, Finding, Host};
use crate::engine::cgroup::{self, Group};

pub const DIRECTORY: &str = "sys/devices/system/cpu";
const CLOCKS: &str = "sys/devices/system/clocksource/clocksource0";
/// Reading any of these takes a system call or a slow bus.
const SLOW_CLOCKS: [&str; 5] = ["hpet", "acpi_pm", "jiffies", "refined-jiffies", "xen"];
const LONGEST_WAKE_UP_US: u64 = 20;

pub fn examine(host: &Host, cpus: &BTreeSet<usize>) -> Vec<Finding> {
    vec![
        Finding::named("AES instructions", aes(host)),
        Finding::named("clock source", clock(host)),
        Finding::named("CPU quota", quota(host, cpus.len())),
        Finding::named("CPU governor", governor(host, cpus)),
        Finding::named("idle states", idle_states(host, cpus)),
        Finding::named("cores", siblings(host, cpus)),
        Finding::named("CPU isolation", isolation(host, cpus)),
    ]
}

fn aes(host: &Host) -> Checked {
    let description = host.text("proc/cpuinfo").unwrap_or_default();
    let is_features = |line: &&str| line.starts_with("flags") || line.starts_with("Features");
    let features =
        description.lines().find(is_features).ok_or("the CPU's features are not listed")?;
    let has_aes = features.split_whitespace().any(|feature| feature == "aes");
    Ok(Finding::ok(if has_aes { "present" } else { "absent" }).warn_if(
        !has_aes,
        "every datagram is encrypted",
        "in a virtual machine, pass the host's CPU model through",
    ))
}

fn clock(host: &Host) -> Checked {
    let source = host.text(&format!("{CLOCKS}/current_clocksource")).ok_or("not visible here")?;
    Ok(Finding::ok(&source).warn_if(
        SLOW_CLOCKS.contains(&source.as_str()),
        "each batch reads the clock, and this one is slow to read",
        format!("if available_clocksource lists it: echo tsc > /{CLOCKS}/current_clocksource"),
    ))
}

/// The tightest quota of this process's cgroup and its ancestors, in CPUs, in either version.
fn quota_cpus(host: &Host) -> Option<f64> {
    let memberships = host.text("proc/self/cgroup")?;
    let quotas = cgroup::groups(&memberships, "cpu").filter_map(|group| {
        let (quota, period) = match group {
            Group::V1(group) => {
                let read = |name| host.number(&format!("{group}/cpu.cfs_{name}_us"));
                read("quota").zip(read("period"))?
            }
            Group::V2(group) => {
                let text = host.text(&format!("{group}/cpu.max"))?;
                let (quota, period) = text.split_once(' ')?;
                (quota.parse().ok()?, period.parse().ok()?)
            }
        };
        Some(quota as f64 / period as f64)
    });
    quotas.reduce(f64::min)
}

fn quota(host: &Host, shards: usize) -> Checked {
    if !host.exists("sys/fs/cgroup") {
        return Err("cgroups are not visible here");
    }
    let Some(quota) = quota_cpus(host) else { return Ok(Finding::ok("none")) };
    Ok(Finding::ok(format!("{quota} CPUs for {shards} shards")).warn_if(
        quota < shards as f64 + 1.0,
        "once the quota is used up, every shard stops until the next period",
        "give the hub whole CPUs (--cpuset-cpus, AllowedCPUs=) in place of --cpus or CPUQuota=",
    ))
}

fn governor(host: &Host, cpus: &BTreeSet<usize>) -> Checked {
    let read = |cpu| host.text(&format!("{DIRECTORY}/cpu{cpu}/cpufreq/scaling_governor"));
    let mut governors = Vec::from_iter(cpus.iter().filter_map(read));
    governors.sort_unstable();
    governors.dedup();
    if governors.is_empty() {
        return Err("not under this kernel's control, as in most virtual machines");
    }
    Ok(Finding::ok(governors.join(", ")).note_if(
        governors != ["performance"],
        "a shard that sleeps between batches looks idle, so its clock is slowed",
        format!("cpupower -c {} frequency-set -g performance", cpu_list(cpus)),
    ))
}

fn idle_states(host: &Host, cpus: &BTreeSet<usize>) -> Checked {
    let latencies = cpus.iter().flat_map(|cpu| {
        let states = format!("{DIRECTORY}/cpu{cpu}/cpuidle");
        host.list(&states).into_iter().filter_map(move |state| {
            let read = |name| host.number(&format!("{states}/{state}/{name}"));
            read("latency").filter(|_| read("disable") != Some(1))
        })
    });
    let longest = latencies.max().ok_or("not under this kernel's control")?;
    Ok(Finding::ok(format!("the deepest takes {longest} µs to leave")).note_if(
        longest > LONGEST_WAKE_UP_US,
        "a command that finds its shard asleep waits that long",
        format!("cpupower -c {} idle-set -D {}", cpu_list(cpus), LONGEST_WAKE_UP_US + 1),
    ))
}

fn siblings(host: &Host, cpus: &BTreeSet<usize>) -> Checked {
    let first_on_core = |cpu: &usize| {
        let threads = host.cpus(&format!("{DIRECTORY}/cpu{cpu}/topology/thread_siblings_list"));
        threads.intersection(cpus).next().copied()
    };
    let cores: Option<BTreeSet<_>> = cpus.iter().map(first_on_core).collect();
    let cores = cores.ok_or("the topology is not visible here")?;
    Ok(Finding::ok(format!("{} shards on {} cores", cpus.len(), cores.len())).note_if(
        cores.len() < cpus.len(),
        "two shards on one core slow each other",
        format!("for the lowest latency: flowhub serve --cpus {}", cpu_list(&cores)),
    ))
}

fn isolation(host: &Host, cpus: &BTreeSet<usize>) -> Checked {
    let shared = cpus - &host.cpus(&format!("{DIRECTORY}/isolated"));
    let shared = &shared - &host.cpus("sys/fs/cgroup/cpuset.cpus.isolated");
    if shared.is_empty() {
        return Ok(Finding::ok(format!("CPUs {} are isolated", cpu_list(cpus))));
    }
    let remedy = match host.cpus(&format!("{DIRECTORY}/online")).is_subset(cpus) {
        true => {
            "run nothing else busy here, or leave it some CPUs with `flowhub serve --cpus`".into()
        }
        false => format!("keep other work off them, as with isolcpus={} at boot", cpu_list(cpus)),
    };
    Ok(Finding::ok(format!("other work may run on CPUs {}", cpu_list(&shared))).note_if(
        true,
        "a shard is pinned, so it waits for whatever else runs on its CPU",
        remedy,
    ))
}
