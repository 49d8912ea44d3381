//! Network interfaces: their queues, offloads and interrupts.

use std::collections::BTreeSet;

use super::host::cpu_list;
use super::{Finding, Host, Plan, cpus};
use crate::net::MAX_DATAGRAM_BYTES;

const DIRECTORY: &str = "sys/class/net";
/// With IPv6 and UDP headers.
const LEAST_MTU: u64 = MAX_DATAGRAM_BYTES as u64 + 48;
/// As in `tuning/nic.sh`. A longer ring only adds cache misses.
const WANTED_RING: u64 = 4096;

pub fn examine(host: &Host, plan: &Plan) -> Vec<Finding> {
    let mut interfaces = plan.interfaces.clone();
    if interfaces.is_empty() {
        interfaces = host.list(DIRECTORY);
        interfaces.retain(|name| {
            host.exists(&format!("{DIRECTORY}/{name}/device"))
                && host
                    .text(&format!("{DIRECTORY}/{name}/operstate"))
                    .is_some_and(|state| state != "down")
        });
    }
    if interfaces.is_empty() {
        return vec![Finding::unknown(
            "interfaces",
            "none has a device; name one with --interface",
        )];
    }
    let findings = interfaces.iter().flat_map(|name| {
        [
            mtu(host, name),
            ring(host, name),
            gro(host, name),
            drops(host, name),
            interrupts(host, name, &plan.cpus),
        ]
    });
    findings.collect()
}

fn mtu(host: &Host, name: &str) -> Finding {
    let check = format!("{name} MTU");
    let Some(mtu) = host.number(&format!("{DIRECTORY}/{name}/mtu")) else {
        return Finding::unknown(check, "not visible here");
    };
    let remedy = format!("ip link set {name} mtu {LEAST_MTU}");
    Finding::ok(check, mtu).warn_if(mtu < LEAST_MTU, "full datagrams do not fit", remedy)
}

/// What follows `label` on each line of ethtool's answer that has it.
fn ask(host: &Host, query: &str, name: &str, label: &str) -> Result<Vec<String>, &'static str> {
    let answer = host.ethtool(query, name).ok_or("install ethtool to check it")?;
    let values = answer.lines().filter_map(|line| line.strip_prefix(label));
    Ok(values.map(|value| value.trim().into()).collect())
}

fn ring(host: &Host, name: &str) -> Finding {
    let check = format!("{name} receive ring");
    let sizes: Vec<u64> = match ask(host, "-g", name, "RX:") {
        Ok(sizes) => sizes.iter().flat_map(|size| size.parse()).collect(),
        Err(why) => return Finding::unknown(check, why),
    };
    let [most, size] = sizes[..] else { return Finding::unknown(check, "the driver does not say") };
    let wanted = most.min(WANTED_RING);
    Finding::ok(check, format!("{size} of at most {most}")).warn_if(
        size < wanted,
        "robots that send in step overflow a short ring",
        format!("ethtool -G {name} rx {wanted}"),
    )
}

fn gro(host: &Host, name: &str) -> Finding {
    let check = format!("{name} GRO");
    match ask(host, "-k", name, "generic-receive-offload:").as_deref() {
        Ok([state]) => Finding::ok(check, state).warn_if(
            state == "off",
            "bulk flows cost a trip through the kernel for each datagram",
            format!("ethtool -K {name} gro on"),
        ),
        Ok(_) => Finding::unknown(check, "the driver does not say"),
        Err(why) => Finding::unknown(check, why),
    }
}

fn drops(host: &Host, name: &str) -> Finding {
    let check = format!("{name} ring drops");
    let read = |counter| host.number(&format!("{DIRECTORY}/{name}/statistics/{counter}"));
    // Drivers differ in which they count, and some count each drop in both.
    let Some(drops) = ["rx_missed_errors", "rx_fifo_errors"].into_iter().filter_map(read).max()
    else {
        return Finding::unknown(check, "the driver does not say");
    };
    Finding::ok(check, format!("{drops} since boot")).note_if(
        drops > 0,
        "packets have come faster than the kernel took them",
        format!("if the count grows under load, add receive queues: ethtool -L {name} combined N"),
    )
}

fn interrupts(host: &Host, name: &str, shards: &BTreeSet<usize>) -> Finding {
    let check = format!("{name} interrupts");
    // A virtio device's interrupts belong to the PCI device above it.
    let lists = ["device", "device/.."]
        .map(|device| host.list(&format!("{DIRECTORY}/{name}/{device}/msi_irqs")));
    let irqs = lists.into_iter().find(|irqs| !irqs.is_empty()).unwrap_or_default();
    let used: BTreeSet<_> = irqs
        .iter()
        .flat_map(|irq| {
            let effective = host.cpus(&format!("proc/irq/{irq}/effective_affinity_list"));
            if effective.is_empty() {
                host.cpus(&format!("proc/irq/{irq}/smp_affinity_list"))
            } else {
                effective
            }
        })
        .collect();
    if used.is_empty() {
        return Finding::unknown(check, "not visible here");
    }
    let spare = &host.cpus(&format!("{}/online", cpus::DIRECTORY)) - shards;
    Finding::ok(check, format!("on CPUs {}", cpu_list(&used))).note_if(
        !spare.is_empty() && !used.is_disjoint(shards),
        "the kernel's work on each packet takes time from a shard, while other CPUs are free",
        format!("tuning/nic.sh {name} {} > undo-{name}.sh", cpu_list(&spare)),
    )
}
