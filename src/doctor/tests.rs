use std::os::unix::fs::symlink;

use super::*;

const CPU: &str = "sys/devices/system/cpu";
const CLOCK: &str = "sys/devices/system/clocksource/clocksource0/current_clocksource";

/// A host of four CPUs, tuned for shards on the last two, with `changes` over it.
fn findings(changes: &[(&str, &str)]) -> Vec<Finding> {
    let root = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        let path = root.path().join(path.replace("CPU", CPU).replace("ETH", "sys/class/net/eth0"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    };
    for (name, value) in kernel::wanted_sysctls() {
        write(
            &format!("proc/sys/{}", name.trim_start_matches('-').replace('.', "/")),
            &value.to_string(),
        );
    }
    let tuned = [
        ("proc/sys/net/netfilter/nf_conntrack_count", "10"),
        ("proc/sys/net/netfilter/nf_conntrack_max", "65536"),
        (
            "proc/self/limits",
            "Max open files  1024  524288  files\nMax locked memory  unlimited  unlimited  bytes",
        ),
        ("proc/self/cgroup", "3:cpuset:/a\n2:cpu,cpuacct:/a\n0::/a/b"),
        ("sys/fs/cgroup/a/b/cpu.max", "max 100000"),
        ("sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "-1"),
        ("sys/fs/cgroup/cpu/a/cpu.cfs_period_us", "100000"),
        (
            "proc/net/snmp",
            "Udp: InErrors RcvbufErrors\nUdp: 7 0\nUdpLite: RcvbufErrors\nUdpLite: 9",
        ),
        ("proc/net/softnet_stat", "0000ffff 00000000 00000003"),
        ("proc/cpuinfo", "processor : 0\nflags : sse aes avx"),
        (CLOCK, "tsc"),
        ("CPU/online", "0-3"),
        ("CPU/isolated", "2-3"),
        ("CPU/cpu2/cpufreq/scaling_governor", "performance"),
        ("CPU/cpu2/cpuidle/state0/latency", "2"),
        ("CPU/cpu2/cpuidle/state1/latency", "170"),
        ("CPU/cpu2/cpuidle/state1/disable", "1"),
        ("CPU/cpu2/topology/thread_siblings_list", "0,2"),
        ("CPU/cpu3/topology/thread_siblings_list", "1,3"),
        ("sys/class/net/lo/mtu", "1"),
        ("ETH/operstate", "up"),
        ("ETH/mtu", "1500"),
        ("ETH/statistics/rx_missed_errors", "0"),
        ("ETH/device/msi_irqs/40", "msix"),
        ("proc/irq/40/effective_affinity_list", "1"),
        ("ethtool-g", "Pre-set maximums:\nRX:\t8192\nRX Mini:\tn/a\nCurrent:\nRX:\t4096"),
        ("ethtool-k", "generic-receive-offload: on"),
        ("usr/sbin/placeholder", ""),
    ];
    tuned.iter().chain(changes).for_each(|(path, text)| write(path, text));
    let stand_in = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/fake-ethtool.sh");
    symlink(stand_in, root.path().join("usr/sbin/ethtool")).unwrap();
    examine(&Host::new(root.path()), &Plan { cpus: [2, 3].into(), interfaces: Vec::new() })
}

#[test]
fn a_tuned_host_passes_every_check() {
    let findings = findings(&[]);
    assert_eq!(findings.len(), 24);
    assert!(findings.iter().all(|finding| finding.status == Status::Ok), "{findings:#?}");
}

#[test]
fn each_fault_raises_its_own_check_with_the_remedy() {
    use Status::{Note, Warn};

    let faults = [
        ("proc/sys/net/core/rmem_max", "212992", Note, "sysctl -w net.core.rmem_max=4194304"),
        ("proc/sys/net/core/wmem_max", "212992", Note, "sysctl -w net.core.wmem_max=4194304"),
        ("proc/sys/net/core/netdev_max_backlog", "1000", Note, "netdev_max_backlog=16384"),
        (
            "proc/sys/net/ipv6/neigh/default/gc_thresh3",
            "1024",
            Note,
            "-w net.ipv6.neigh.default.gc_thresh3=65536",
        ),
        ("proc/sys/net/netfilter/nf_conntrack_count", "60000", Warn, "nf_conntrack_max=240000"),
        (
            "proc/self/limits",
            "Max open files 1024 4096\nMax locked memory 8388608 8388608",
            Note,
            "LimitNOFILE",
        ),
        (
            "proc/self/limits",
            "Max open files 1024 65536\nMax locked memory 65536 unlimited",
            Note,
            "LimitMEMLOCK",
        ),
        ("proc/net/snmp", "Udp: InErrors RcvbufErrors\nUdp: 0 5", Note, "kernel_drops"),
        ("proc/net/snmp6", "Udp6RcvbufErrors  \t5", Note, "kernel_drops"),
        (
            "proc/net/softnet_stat",
            "0000ffff 00000000\n00000001 0000000a",
            Note,
            "netdev_max_backlog",
        ),
        ("proc/cpuinfo", "flags : sse vaes", Warn, "CPU model"),
        (CLOCK, "hpet", Warn, "echo tsc"),
        ("sys/fs/cgroup/a/cpu.max", "150000 100000", Warn, "--cpuset-cpus"),
        ("sys/fs/cgroup/cpu/a/cpu.cfs_quota_us", "200000", Warn, "--cpuset-cpus"),
        ("CPU/cpu3/cpufreq/scaling_governor", "powersave", Note, "-c 2-3 frequency-set"),
        ("CPU/cpu2/cpuidle/state1/disable", "0", Note, "-c 2-3 idle-set"),
        ("CPU/cpu3/topology/thread_siblings_list", "2-3", Note, "serve --cpus 2"),
        ("CPU/isolated", "", Note, "isolcpus=2-3"),
        ("ETH/mtu", "552", Warn, "ip link set eth0 mtu 576"),
        ("ETH/statistics/rx_missed_errors", "3", Note, "ethtool -L eth0"),
        ("proc/irq/40/effective_affinity_list", "3", Note, "nic.sh eth0 0-1"),
        ("ethtool-g", "RX:\t1024\nRX:\t256", Warn, "ethtool -G eth0 rx 1024"),
        ("ethtool-k", "generic-receive-offload: off", Warn, "ethtool -K eth0 gro on"),
    ];
    for (path, text, status, remedy) in faults {
        let mut raised = findings(&[(path, text)]);
        raised.retain(|finding| finding.status != Status::Ok);
        let [finding] = &raised[..] else { panic!("{path}: {raised:#?}") };
        assert!(
            finding.status == status && finding.remedy.as_ref().unwrap().contains(remedy),
            "{finding:?}"
        );
    }
}

#[test]
fn what_a_host_does_not_show_is_unknown_and_not_passed() {
    let root = tempfile::tempdir().unwrap();
    let findings = examine(
        &Host::new(root.path()),
        &Plan { cpus: [0].into(), interfaces: vec!["eth0".into()] },
    );
    let known = findings.iter().filter(|finding| finding.status != Status::Unknown);
    assert_eq!(known.map(|finding| &finding.check).collect::<Vec<_>>(), ["CPU isolation"]);
}
