//! How much memory this process may use.

use rustix::process::{Resource, getrlimit};

use super::cgroup::{self, Group};

/// The least of physical memory, the cgroups' limits, `ulimit -v` and `ulimit -d`.
pub fn limit_bytes() -> Option<u64> {
    let own = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let host = host_limit_bytes(|path| std::fs::read_to_string(format!("/{path}")).ok());
    own.into_iter().chain([host]).flatten().min()
}

fn host_limit_bytes(read: impl Fn(&str) -> Option<String>) -> Option<u64> {
    let physical = read("proc/meminfo").and_then(|text| {
        let total = text.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
        Some(total.split_whitespace().next()?.parse::<u64>().ok()? << 10)
    });
    let memberships = read("proc/self/cgroup").unwrap_or_default();
    // Past `memory.high` the kernel stalls the process, which is no better for a hub.
    let files = cgroup::groups(&memberships, "memory").flat_map(|group| match group {
        Group::V1(group) => vec![format!("{group}/memory.limit_in_bytes")],
        Group::V2(group) => vec![format!("{group}/memory.max"), format!("{group}/memory.high")],
    });
    files.filter_map(|file| read(&file)?.trim().parse().ok()).chain(physical).min()
}

/// glibc reserves 64 MiB of address space for each thread's arena, which counts against
/// `ulimit -v` however little is used. Under that limit, threads share one arena for each GiB.
/// Call it before starting any.
#[allow(unsafe_code)]
pub fn fit_allocator_to_address_space() {
    #[cfg(target_env = "gnu")]
    if let Some(bytes) = getrlimit(Resource::As).current {
        // SAFETY: it takes two integers, and any positive count is valid.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, (bytes >> 30).clamp(1, 1024) as libc::c_int) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_of_the_host_and_of_any_enclosing_group_counts() {
        let limit_with = |file: &str, text: &str| {
            host_limit_bytes(|path| match path {
                "proc/meminfo" => Some("MemTotal:     8 kB\nMemFree:     1 kB\n".into()),
                "proc/self/cgroup" => Some("4:memory:/old\n0::/a/b\n".into()),
                _ => (path.strip_prefix("sys/fs/cgroup/") == Some(file)).then(|| text.into()),
            })
        };
        assert_eq!(limit_with("a/b/memory.max", "max\n"), Some(8192));
        assert_eq!(limit_with("a/b/memory.max", "9000\n"), Some(8192));
        for file in ["a/memory.max", "a/b/memory.high", "memory/old/memory.limit_in_bytes"] {
            assert_eq!(limit_with(file, "4096\n"), Some(4096), "{file}");
        }
    }
}
