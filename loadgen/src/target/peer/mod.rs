//! The servers that flowhub is compared with. `docs/compare.md` gives each setting's reason.

mod broker;
pub mod jetstream;
mod mqtt;
mod nats;
mod redis;
mod stream;
mod tcp;
mod tls;
#[cfg(feature = "zenoh")]
pub mod zenoh;

use std::fmt::Write;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

pub use broker::{Broker, Program};
pub use mqtt::{MOSQUITTO, Mqtt, start as start_mosquitto};
pub use nats::{NATS_SERVER, Nats, start as start_nats, start_backbone};
pub use redis::{REDIS, Redis, start as start_redis};
pub use tcp::{Frame, Protocol};
pub use tls::{OPENSSL, Tls};

use super::ServerSample;
use super::process::Process;
use crate::plan::Plan;

const START_TIMEOUT: Duration = Duration::from_secs(30);

/// How a peer writes names and patterns.
pub struct Syntax {
    separator: &'static str,
    one_segment: &'static str,
    any_segments: &'static str,
}

/// A peer's process, listening on loopback.
struct Listening {
    process: Process,
    address: SocketAddr,
    cpus: usize,
}

/// Refuses what would make the peers' work differ from flowhub's.
pub fn can_carry(plan: &Plan) -> anyhow::Result<()> {
    let subscriptions = || plan.clients.iter().flat_map(|client| &client.subscriptions);
    if plan.clients.iter().any(|client| !client.link.is_perfect()) {
        bail!(
            "a scenario's `link` cannot lose or delay the packets of a TCP connection; use --link"
        );
    } else if subscriptions().any(|it| it.max_rate_hz.is_some()) {
        bail!("it cannot thin a flow for one subscriber");
    } else if subscriptions().any(|it| it.pattern.contains("**/")) {
        bail!("the peers are given `**` only at the end of a pattern");
    }
    Ok(())
}

impl Syntax {
    /// Escapes whatever might mean something to a peer, such as the dot to NATS.
    fn translate(&self, path: &str) -> String {
        let segment = |segment: &str| match segment {
            "*" => self.one_segment.into(),
            "**" => self.any_segments.into(),
            _ => segment.bytes().fold(String::new(), |mut text, byte| {
                match byte.is_ascii_alphanumeric() || b"-_".contains(&byte) {
                    true => text.push(byte.into()),
                    false => _ = write!(text, "%{byte:02X}"),
                }
                text
            }),
        };
        Vec::from_iter(path.split('/').skip(1).map(segment)).join(self.separator)
    }
}

impl Listening {
    /// `start` is given a free address, and must have its server listen there.
    fn start(
        cpus: &[usize],
        start: impl FnOnce(SocketAddr) -> anyhow::Result<Process>,
    ) -> anyhow::Result<Listening> {
        // A socket that is bound but not listening keeps the port from all but our server.
        let reservation = tcp_socket()?;
        sockopt::set_socket_reuseaddr(&reservation, true)?;
        rustix::net::bind(&reservation, &SocketAddr::from(([127, 0, 0, 1], 0)))?;
        let address = SocketAddr::try_from(rustix::net::getsockname(&reservation)?)?;
        // The server inherits the limit on open files.
        crate::load::placement::most_clients();
        let (process, began) = (start(address)?, Instant::now());
        while TcpStream::connect(address).is_err() {
            process.check()?;
            ensure!(began.elapsed() < START_TIMEOUT, "it did not listen in {START_TIMEOUT:?}");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(Listening { process, address, cpus: cpus.len() })
    }

    /// Its threads take turns on its CPUs, so it is full when the CPUs are, not when a thread is.
    fn sample(&self) -> anyhow::Result<ServerSample> {
        let sample = self.process.sample()?;
        Ok(ServerSample { thread_cpu_ns: [(0, sample.cpu_ns / self.cpus as u64)].into(), ..sample })
    }
}

#[inline]
fn decimal(digits: &[u8]) -> Option<usize> {
    let number = digits.iter().try_fold(0u32, |number, &digit| {
        number.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?)
    });
    Some(number? as usize)
}

fn tcp_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)
}
