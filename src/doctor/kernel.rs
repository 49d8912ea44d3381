//! Sysctls, limits, and the kernel's own counts of what it has dropped.

use super::{Checked, Finding, Host};

const SYSCTLS: &str = include_str!("../../tuning/60-flowhub.conf");
const LEAST_OPEN_FILES: u64 = 65_536;
const LEAST_LOCKED_BYTES: u64 = 8 << 20;
const CONNTRACK: &str = "net.netfilter.nf_conntrack";

pub fn examine(host: &Host) -> Vec<Finding> {
    let sysctls = wanted_sysctls().filter_map(|(name, wanted)| sysctl(host, name, wanted));
    let others = [
        Finding::named("open files", open_files(host)),
        Finding::named("locked memory", locked_memory(host)),
        Finding::named("UDP buffer drops", udp_drops(host)),
        Finding::named("backlog drops", backlog_drops(host)),
    ];
    sysctls.chain(conntrack(host)).chain(others).collect()
}

pub fn wanted_sysctls() -> impl Iterator<Item = (&'static str, u64)> {
    let settings = SYSCTLS.lines().filter(|line| !line.starts_with('#'));
    settings.filter_map(|line| line.split_once('=')).map(|(name, value)| {
        (name.trim(), value.trim().parse().expect("the shipped values are numbers"))
    })
}

/// A leading `-` marks a setting that a kernel may lack.
fn sysctl(host: &Host, listed: &str, wanted: u64) -> Option<Finding> {
    let name = listed.trim_start_matches('-');
    let Some(value) = host.sysctl(name) else {
        let why = "not visible here; in a container, check it on the host";
        return (name == listed).then(|| Finding::named(name, Err(why)));
    };
    let reason = match name.rsplit('.').next() {
        Some("rmem_max") => "a larger buffer rides out longer pauses under a large fleet",
        Some("wmem_max") => "a larger buffer takes a burst to many subscribers at once",
        Some("netdev_max_backlog") => "a burst through loopback, veth or RPS is dropped",
        _ => "it bounds the robots that share a subnet with the hub",
    };
    let remedy = format!("sysctl -w {name}={wanted}");
    let finding = Finding::named(name, Ok(Finding::ok(value)));
    Some(finding.note_if(value < wanted, reason, remedy))
}

fn conntrack(host: &Host) -> Option<Finding> {
    let used = host.sysctl(&format!("{CONNTRACK}_count"))?;
    let most = host.sysctl(&format!("{CONNTRACK}_max"))?;
    let found = Finding::ok(format!("{used} of {most} entries"));
    Some(Finding::named("connection tracking", Ok(found)).warn_if(
        used > most / 2,
        "each robot takes an entry, and a full table drops new robots' packets",
        format!("sysctl -w {CONNTRACK}_max={}", used * 4),
    ))
}

/// The soft and the hard limit.
fn limit(host: &Host, label: &str) -> Option<(u64, u64)> {
    let limits = host.text("proc/self/limits")?;
    let mut values = limits.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace();
    let mut next = || values.next().map(|value| value.parse().unwrap_or(u64::MAX));
    next().zip(next())
}

fn show_limit(value: u64, unit: u64, label: &str) -> String {
    if value == u64::MAX { "unlimited".into() } else { format!("{}{label}", value / unit) }
}

fn open_files(host: &Host) -> Checked {
    let (_, hard) = limit(host, "Max open files").ok_or("/proc is not mounted")?;
    Ok(Finding::ok(show_limit(hard, 1, " at most")).note_if(
        hard < LEAST_OPEN_FILES,
        "it bounds R2R units on TCP, and the load generator's robots",
        "install tuning/60-flowhub-limits.conf, or set LimitNOFILE=524288 in the service",
    ))
}

fn locked_memory(host: &Host) -> Checked {
    let (soft, _) = limit(host, "Max locked memory").ok_or("/proc is not mounted")?;
    Ok(Finding::ok(show_limit(soft, 1024, " KiB")).note_if(
        soft < LEAST_LOCKED_BYTES,
        "some kernels count each shard's io_uring against it",
        "install tuning/60-flowhub-limits.conf, or set LimitMEMLOCK=8M in the service",
    ))
}

fn udp_drops(host: &Host) -> Checked {
    let count = |table: String| {
        let mut rows =
            table.lines().filter_map(|line| line.strip_prefix("Udp:")).map(str::split_whitespace);
        let (names, values) = (rows.next()?, rows.next()?);
        let (_, count) = names.zip(values).find(|(name, _)| *name == "RcvbufErrors")?;
        count.parse::<u64>().ok()
    };
    let drops = host.text("proc/net/snmp").and_then(count).ok_or("not visible here")?;
    let ipv6 = host.text("proc/net/snmp6").and_then(|table| {
        table.lines().find_map(|line| line.strip_prefix("Udp6RcvbufErrors")?.trim().parse().ok())
    });
    let drops = drops + ipv6.unwrap_or(0);
    Ok(Finding::ok(format!("{drops} since boot")).note_if(
        drops > 0,
        "some program here has had its socket overflow",
        "see whether it was the hub: kernel_drops in `flowhub stats`",
    ))
}

fn backlog_drops(host: &Host) -> Checked {
    let table = host.text("proc/net/softnet_stat").ok_or("not visible here")?;
    let per_cpu =
        table.lines().filter_map(|line| u64::from_str_radix(line.split(' ').nth(1)?, 16).ok());
    let drops: u64 = per_cpu.sum();
    Ok(Finding::ok(format!("{drops} since boot")).note_if(
        drops > 0,
        "the kernel has dropped packets before any socket saw them",
        "if the count grows under load, raise net.core.netdev_max_backlog",
    ))
}
