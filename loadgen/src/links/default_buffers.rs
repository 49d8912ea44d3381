//! Holds sockets to the buffers that Linux gives by default, on a host that allows more.
//!
//! `net.core.rmem_max` cannot be set for one namespace. Shrinking a socket afterwards would
//! mislead a program that has already read its size. So a seccomp filter makes each request for
//! another size succeed and do nothing.

use anyhow::{Context, ensure};
use rustix::net::{AddressFamily, SocketType, sockopt};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::threads::on_own_thread;

const DEFAULT_BYTES: usize = 212_992;
const OPTIONS: [i32; 4] =
    [libc::SO_RCVBUF, libc::SO_SNDBUF, libc::SO_RCVBUFFORCE, libc::SO_SNDBUFFORCE];

/// It applies to `work`, and to every thread and process that `work` starts.
pub fn with<T: Send>(work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    on_own_thread(|| {
        ignore_requests().context("cannot hold socket buffers to their default with seccomp")?;
        check()?;
        work()
    })
}

fn ignore_requests() -> anyhow::Result<()> {
    let argument_is = |index, value: i32| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64)
    };
    let rule =
        |option| SeccompRule::new(vec![argument_is(1, libc::SOL_SOCKET)?, argument_is(2, option)?]);
    let rules = OPTIONS.into_iter().map(rule).collect::<Result<_, _>>()?;
    let filter = SeccompFilter::new(
        [(libc::SYS_setsockopt, rules)].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(0),
        std::env::consts::ARCH.try_into()?,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}

fn check() -> anyhow::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    sockopt::set_socket_recv_buffer_size(&socket, 4 * DEFAULT_BYTES)?;
    sockopt::set_socket_send_buffer_size(&socket, 4 * DEFAULT_BYTES)?;
    let sizes =
        [sockopt::socket_recv_buffer_size(&socket)?, sockopt::socket_send_buffer_size(&socket)?];
    ensure!(
        sizes == [DEFAULT_BYTES; 2],
        "net.core.rmem_default and wmem_default are {sizes:?}; set both to {DEFAULT_BYTES}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_for_a_buffer_changes_nothing_on_a_later_thread() {
        let ask = || {
            let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            let before = sockopt::socket_recv_buffer_size(&socket).unwrap();
            sockopt::set_socket_recv_buffer_size(&socket, 10_000).unwrap();
            sockopt::socket_recv_buffer_size(&socket).unwrap() != before
        };
        assert!(!on_own_thread(|| ignore_requests().map(|()| on_own_thread(ask))).unwrap());
        assert!(ask());
    }
}
