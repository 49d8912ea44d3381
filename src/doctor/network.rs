//! Network interfaces: their queues, offloads and interrupts.

use std::collections::BTreeSet;

use super::host::cpu_list;
use super::{Checked, Finding, Host, Plan, cpus};
use crate::net::MIN_DATAGRAM_BYTES;

const DIRECTORY: &str = "sys/class/net";
/// With IPv4 and UDP headers.
const LEAST_MTU: u64 = MIN_DATAGRAM_BYTES as u64 + 28;
/// As in `tuning/nic.sh`. A longer ring only adds cache misses.
const WANTED_RING: u64 = 4096;

pub fn examine(host: &Host, plan: &Plan) -> Vec<Finding> {
    let mut interfaces = plan.interfaces.clone();
    if interfaces.is_empty() {
        interfaces = host.list(DIRECTORY);
        interfaces.retain(|name| {
            let state = host.text(&format!("{DIRECTORY}/{name}/operstate"));
            host.exists(&format!("{DIRECTORY}/{name}/device"))
                && state.is_some_and(|state| state != "down")
        });
    }
    if interfaces.is_empty() {
        let why = "none has a device; name one with --interface";
        return vec![Finding::named("interfaces", Err(why))];
    }
    let findings = interfaces.iter().flat_map(|name| {
        [
            Finding::named(&format!("{name} MTU"), mtu(host, name)),
            Finding::named(&format!("{name} receive ring"), ring(host, name)),
            Finding::named(&format!("{name} GRO"), gro(host, name)),
            Finding::named(&format!("{name} ring drops"), drops(host, name)),
            Finding::named(&format!("{name} interrupts"), interrupts(host, name, &plan.cpus)),
        ]
    });
    findings.collect()
}

fn mtu(host: &Host, name: &str) -> Checked {
    let mtu = host.number(&format!("{DIRECTORY}/{name}/mtu")).ok_or("not visible here")?;
    let remedy = format!("ip link set {name} mtu {LEAST_MTU}");
    Ok(Finding::ok(mtu).warn_if(
        mtu < LEAST_MTU,
        "even the smallest datagrams must be sent in fragments",
        remedy,
    ))
}

/// What follows `label` on each line of ethtool's answer that has it.
fn ask(host: &Host, query: &str, name: &str, label: &str) -> Result<Vec<String>, &'static str> {
    let answer = host.ethtool(query, name).ok_or("install ethtool to check it")?;
    let values = answer.lines().filter_map(|line| line.strip_prefix(label));
    Ok(values.map(|value| value.trim().into()).collect())
}

fn ring(host: &Host, name: &str) -> Checked {
    let sizes: Vec<u64> = ask(host, "-g", name, "RX:")?.iter().flat_map(|it| it.parse()).collect();
    let [most, size] = sizes[..] else { return Err("the driver does not say") };
    let wanted = most.min(WANTED_RING);
    Ok(Finding::ok(format!("{size} of at most {most}")).warn_if(
        size < wanted,
        "robots that send in step overflow a short ring",
        format!("ethtool -G {name} rx {wanted}"),
    ))
}

fn gro(host: &Host, name: &str) -> Checked {
    let states = ask(host, "-k", name, "generic-receive-offload:")?;
    let [state] = &states[..] else { return Err("the driver does not say") };
    Ok(Finding::ok(state).warn_if(
        state == "off",
        "bulk flows cost a trip through the kernel for each datagram",
        format!("ethtool -K {name} gro on"),
    ))
}

fn drops(host: &Host, name: &str) -> Checked {
    let read = |counter| host.number(&format!("{DIRECTORY}/{name}/statistics/{counter}"));
    // Drivers differ in which they count, and some count each drop in both.
    let counts = ["rx_missed_errors", "rx_fifo_errors"].into_iter().filter_map(read);
    let drops = counts.max().ok_or("the driver does not say")?;
    Ok(Finding::ok(format!("{drops} since boot")).note_if(
        drops > 0,
        "packets have come faster than the kernel took them",
        format!("if the count grows under load, add receive queues: ethtool -L {name} combined N"),
    ))
}

fn interrupts(host: &Host, name: &str, shards: &BTreeSet<usize>) -> Checked {
    // A virtio device's interrupts belong to the PCI device above it.
    let lists = ["device", "device/.."]
        .map(|device| host.list(&format!("{DIRECTORY}/{name}/{device}/msi_irqs")));
    let irqs = lists.into_iter().find(|irqs| !irqs.is_empty()).unwrap_or_default();
    let cpus_of = |irq: &String| {
        let lists = ["effective", "smp"].map(|it| format!("proc/irq/{irq}/{it}_affinity_list"));
        lists.iter().map(|path| host.cpus(path)).find(|cpus| !cpus.is_empty())
    };
    let used: BTreeSet<_> = irqs.iter().filter_map(cpus_of).flatten().collect();
    if used.is_empty() {
        return Err("not visible here");
    }
    let spare = &host.cpus(&format!("{}/online", cpus::DIRECTORY)) - shards;
    Ok(Finding::ok(format!("on CPUs {}", cpu_list(&used))).note_if(
        !spare.is_empty() && !used.is_disjoint(shards),
        "the kernel's work on each packet takes time from a shard, while other CPUs are free",
        format!("tuning/nic.sh {name} {} > undo-{name}.sh", cpu_list(&spare)),
    ))
}
