//! Tries each of a hub's addresses by itself, and says what came back.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use rustix::net::sockopt;

use super::connection::Client;
use super::core::Target;
use super::error::Error;
use super::lookup::look_up;
use super::tunnel;
use crate::identity::Credential;
use crate::net::Carrier;
use crate::session::MtuReading;
use crate::wire::qos::Qos;

/// Long enough for two heartbeats, whose round trips have none of a handshake's work in them.
const SHORTEST_MEASUREMENT: Duration = Duration::from_millis(600);
const LONGEST_MEASUREMENT: Duration = Duration::from_secs(4);
const MEASUREMENT_STEP: Duration = Duration::from_millis(2);
const ICMP_WAIT: Duration = Duration::from_millis(500);

/// What one address gave. It prints as `flowhub ping --verbose` shows it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diagnosis {
    /// As the list has it. A name gives a diagnosis for each of its addresses.
    pub hub: String,
    /// `None` for a URL, and for a name that did not resolve.
    pub address: Option<SocketAddr>,
    /// What was measured once the hub had accepted the credential, or else what went wrong.
    pub outcome: Result<PathMeasurement, String>,
    lookup_time: Option<Duration>,
    /// The address that this machine calls, and the way to it.
    route: Option<(SocketAddr, Result<LocalRoute, String>)>,
    is_proxied: bool,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PathMeasurement {
    pub carrier: Carrier,
    /// The hub's address or, on a WebSocket, perhaps a proxy's.
    pub peer: SocketAddr,
    pub round_trip: Duration,
    /// `None` on a WebSocket, and with a hub of release 0.1.0.
    pub mtu: Option<MtuReading>,
}

/// How this machine's kernel would send to an address.
#[derive(Clone, Debug)]
struct LocalRoute {
    source: IpAddr,
    interface: Option<String>,
    mtu: u32,
}

/// Connects to all of the credential's addresses at once, each alone, and reports in their order.
/// Each lookup and each connection may take `timeout`, and measuring up to four seconds more.
pub fn diagnose(credential: &Credential, timeout: Duration) -> Vec<Diagnosis> {
    let diagnoses = at_once(&credential.hubs, |hub| diagnose_entry(credential, hub, timeout));
    diagnoses.into_iter().flatten().collect()
}

impl PathMeasurement {
    /// What the default command TTL leaves for the commander's own round trip to the hub. `None`
    /// if this path alone takes longer.
    pub fn command_ttl_left(&self) -> Option<Duration> {
        command_ttl().checked_sub(self.round_trip)
    }
}

fn command_ttl() -> Duration {
    Qos::command().ttl.expect("commands have a TTL")
}

fn at_once<T: Sync, R: Send>(items: &[T], run: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter().map(|item| scope.spawn(|| run(item))));
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes.map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

fn diagnose_entry(credential: &Credential, hub: &str, timeout: Duration) -> Vec<Diagnosis> {
    let hop = hub.parse().ok().map(|url| tunnel::first_hop(&url).map_err(|it| it.to_string()));
    let is_tunnel = hop.is_some();
    let (mut lookup_time, mut is_proxied) = (None, false);
    let found = hop.unwrap_or_else(|| Ok((hub.into(), false))).and_then(|(host, is_proxy)| {
        is_proxied = is_proxy;
        host.parse().map(|address| vec![address]).or_else(|_| {
            let (started, found) = (Instant::now(), look_up_within(&host, timeout));
            lookup_time = Some(started.elapsed());
            let name = if is_proxy { &format!("the proxy {host}") } else { "it" };
            found.map_err(|cause| format!("cannot resolve {name}: {cause}"))
        })
    });
    let report = |address, outcome, called: Option<SocketAddr>| {
        let route = called.map(|it| (it, local_route(it).map_err(|error| error.to_string())));
        Diagnosis { hub: hub.into(), address, outcome, lookup_time, route, is_proxied }
    };
    let try_target = |target: Target| {
        let outcome = connect(credential, &target, timeout).and_then(|client| measure(&client));
        outcome.map_err(|error| match (error, target) {
            (Error::Unreachable { .. }, Target::Udp(address)) => explain_silence(address, timeout),
            (Error::Unreachable { hubs }, _) if hubs == hub => {
                format!("no hub answers within {timeout:?}: it is down, or a firewall drops TCP")
            }
            (Error::Unreachable { hubs }, _) => format!("no hub answers at {hubs}"),
            (error, _) => error.to_string(),
        })
    };
    match found {
        // A stream chooses among its host's addresses by itself.
        Ok(addresses) if is_tunnel => {
            let outcome = try_target(Target::Tunnel(hub.into()));
            let called = outcome.as_ref().ok().map(|path| path.peer).or(addresses.first().copied());
            vec![report(None, outcome, called)]
        }
        Ok(addresses) => {
            at_once(&addresses, |&it| report(Some(it), try_target(Target::Udp(it)), Some(it)))
        }
        Err(problem) => vec![report(None, Err(problem), None)],
    }
}

fn look_up_within(hub: &str, timeout: Duration) -> Result<Vec<SocketAddr>, String> {
    let (hub, (answer, answered)) = (hub.to_owned(), std::sync::mpsc::channel());
    std::thread::spawn(move || answer.send(look_up(&hub)));
    answered.recv_timeout(timeout).map_err(|_| "the resolver has not answered")?
}

fn connect(credential: &Credential, target: &Target, timeout: Duration) -> Result<Client, Error> {
    let client =
        Client::start(&Credential { hubs: vec![target.to_string()], ..credential.clone() })?;
    client.wait_connected(timeout).map(|()| client)
}

fn measure(client: &Client) -> Result<PathMeasurement, Error> {
    let started = Instant::now();
    loop {
        let (mtu, link) = (client.measure_mtu(), client.link());
        let is_known = link.is_some() && mtu.is_none_or(|mtu| mtu.is_final);
        if started.elapsed() >= if is_known { SHORTEST_MEASUREMENT } else { LONGEST_MEASUREMENT } {
            let link = link.ok_or_else(|| Error::invalid("the hub accepted it, then closed it"))?;
            return Ok(PathMeasurement {
                carrier: link.path.carrier,
                peer: link.path.remote,
                round_trip: link.round_trip,
                mtu,
            });
        }
        std::thread::sleep(MEASUREMENT_STEP);
    }
}

fn connected_socket(address: SocketAddr) -> io::Result<UdpSocket> {
    if matches!(address, SocketAddr::V6(it) if it.ip().is_unicast_link_local() && it.scope_id() == 0)
    {
        return Err(io::Error::other(
            "a link-local address needs an interface, as in fe80::1%eth0",
        ));
    }
    let any: IpAddr =
        if address.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(address).map(|()| socket)
}

fn local_route(address: SocketAddr) -> io::Result<LocalRoute> {
    let socket = connected_socket(address)?;
    let mtu = if address.is_ipv6() { sockopt::ipv6_mtu(&socket) } else { sockopt::ip_mtu(&socket) };
    let source = socket.local_addr()?;
    let interface = match source {
        SocketAddr::V6(source) if source.scope_id() != 0 => {
            rustix::net::netdevice::index_to_name(&socket, source.scope_id()).ok()
        }
        _ => {
            let mut interfaces = if_addrs::get_if_addrs().into_iter().flatten();
            interfaces.find(|it| it.ip() == source.ip()).map(|interface| interface.name)
        }
    };
    Ok(LocalRoute { source: source.ip(), interface, mtu: mtu? })
}

/// Only a connected socket hears of ICMP errors, which tell a closed port from a silent firewall.
fn explain_silence(address: SocketAddr, timeout: Duration) -> String {
    let error = connected_socket(address).and_then(|socket| {
        socket.set_read_timeout(Some(ICMP_WAIT))?;
        socket.send(&[])?;
        socket.recv(&mut [])
    });
    match error.err().filter(|error| error.kind() != io::ErrorKind::WouldBlock) {
        Some(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            "no hub answers: the port is closed, or a firewall rejects UDP".into()
        }
        Some(error) => format!("no hub answers: {error}"),
        None => format!("no hub answers within {timeout:?}: it is down, or a firewall drops UDP"),
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.hub)?;
        let mut line = |label: &str, text: String| write!(formatter, "\n  {label:<13}{text}");
        let Some((called, route)) = &self.route else {
            let problem = self.outcome.as_ref().err().map_or("", String::as_str);
            let time = self.lookup_time.map(|time| format!(", after {}", shown(time)));
            return line("lookup", format!("{problem}{}", time.unwrap_or_default()));
        };
        let lookup = self.lookup_time.map(|time| format!("{called}, in {}", shown(time)));
        line("lookup", lookup.unwrap_or("none needed".into()))?;
        let carrier = match (self.address, self.is_proxied) {
            (Some(_), _) => Carrier::Udp.to_string(),
            (None, false) => format!("{} to {called}", Carrier::WebSocket),
            (None, true) => format!("{} to the proxy {called}", Carrier::WebSocket),
        };
        line(
            "route",
            match route {
                Err(cause) => format!("none: {cause}"),
                Ok(LocalRoute { source, interface, mtu }) => {
                    let on = interface.as_ref().map_or(String::new(), |name| format!(" on {name}"));
                    format!("{carrier} from {source}{on}, with an MTU of {mtu}")
                }
            },
        )?;
        let path = match &self.outcome {
            Ok(path) => path,
            Err(problem) => return line("answer", problem.clone()),
        };
        line("answer", "the hub accepts the credential".into())?;
        line(
            "path MTU",
            match path.mtu {
                None if path.carrier == Carrier::Udp => {
                    "unknown: the hub is too old for probes".into()
                }
                None => "none: TCP cuts the stream to fit".into(),
                Some(MtuReading { carried, lost: None, .. }) => format!("{carried} bytes or more"),
                Some(MtuReading { carried, lost: Some(lost), .. }) => {
                    format!("{carried} bytes reach the hub, and {lost} do not")
                }
            },
        )?;
        line("round trip", shown(path.round_trip))?;
        let ttl = shown(command_ttl());
        line(
            "command TTL",
            match path.command_ttl_left().map(shown) {
                Some(left) => format!("{ttl} fits, if the commander's round trip is under {left}"),
                None => {
                    format!("{ttl} does not fit: every command with the default TTL would expire")
                }
            },
        )
    }
}

/// To about three digits.
fn shown(time: Duration) -> String {
    let millis = time.as_secs_f64() * 1e3;
    let decimals = [100.0, 10.0].iter().filter(|&&limit| millis < limit).count();
    format!("{millis:.decimals$} ms")
}
