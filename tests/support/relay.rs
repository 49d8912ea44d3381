//! A UDP relay on loopback that stands in for a bad radio link, for one client at a time.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// The longest that a datagram is held back for others to overtake it.
const LONGEST_HOLD: Duration = Duration::from_millis(5);

/// The share of datagrams that suffer each fate, in each direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
}

impl Faults {
    pub const NONE: Faults = Faults { loss: 0.0, duplication: 0.0, reordering: 0.0 };
    pub const BAD_RADIO: Faults = Faults { loss: 0.2, duplication: 0.05, reordering: 0.1 };
    pub const BLACKOUT: Faults = Faults { loss: 1.0, ..Faults::NONE };
}

/// What has happened in one direction.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub arrived: u64,
    pub lost: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub largest_bytes: usize,
    /// The first thousand datagrams that arrived.
    pub recorded: Vec<Vec<u8>>,
}

#[derive(Default)]
struct Shared {
    faults: Faults,
    client: Option<SocketAddr>,
    traffic: [Traffic; 2],
    stopped: bool,
}

const TO_HUB: usize = 0;
const TO_CLIENT: usize = 1;

pub struct Relay {
    /// What the client takes for the hub's address.
    pub address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
    threads: Vec<JoinHandle<()>>,
}

impl Relay {
    /// Like a NAT, it takes replies only from `hub` itself.
    pub fn start(hub: SocketAddr, faults: Faults, seed: u64) -> Relay {
        assert!(hub.ip().is_loopback());
        let loopback: IpAddr =
            if hub.is_ipv6() { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
        let sockets = Arc::new([(); 2].map(|()| {
            let socket = UdpSocket::bind((loopback, 0)).unwrap();
            socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20).unwrap();
            socket.set_read_timeout(Some(LONGEST_HOLD)).unwrap();
            socket
        }));
        sockets[TO_CLIENT].connect(hub).unwrap();
        let shared = Arc::new(Mutex::new(Shared { faults, ..Shared::default() }));
        let threads = [TO_HUB, TO_CLIENT].map(|direction| {
            let (sockets, shared) = (sockets.clone(), shared.clone());
            let random = fastrand::Rng::with_seed(seed * 2 + direction as u64);
            std::thread::spawn(move || carry(direction, &sockets, &shared, random))
        });
        Relay { address: sockets[TO_HUB].local_addr().unwrap(), shared, threads: threads.into() }
    }

    pub fn set_faults(&self, faults: Faults) {
        self.shared.lock().unwrap().faults = faults;
    }

    pub fn to_hub(&self) -> Traffic {
        self.shared.lock().unwrap().traffic[TO_HUB].clone()
    }

    pub fn to_client(&self) -> Traffic {
        self.shared.lock().unwrap().traffic[TO_CLIENT].clone()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.lock().unwrap().stopped = true;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// `sockets[direction]` is where that direction's datagrams arrive.
fn carry(
    direction: usize,
    sockets: &[UdpSocket; 2],
    shared: &Mutex<Shared>,
    mut random: fastrand::Rng,
) {
    let mut buffer = vec![0; 64 << 10];
    let mut waiting: Vec<(Instant, Vec<u8>)> = Vec::new();
    loop {
        let arrival = sockets[direction].recv_from(&mut buffer);
        let now = Instant::now();
        let mut shared = shared.lock().unwrap();
        if shared.stopped {
            return;
        }
        if let Ok((length, from)) = arrival {
            if direction == TO_HUB {
                shared.client = Some(from);
            }
            let (faults, traffic) = (shared.faults, &mut shared.traffic[direction]);
            traffic.arrived += 1;
            traffic.largest_bytes = traffic.largest_bytes.max(length);
            if traffic.recorded.len() < 1000 {
                traffic.recorded.push(buffer[..length].to_vec());
            }
            let is_lost = random.f64() < faults.loss;
            let is_duplicated = !is_lost && random.f64() < faults.duplication;
            traffic.lost += u64::from(is_lost);
            traffic.duplicated += u64::from(is_duplicated);
            for _ in 0..u8::from(!is_lost) + u8::from(is_duplicated) {
                let is_held = random.f64() < faults.reordering;
                traffic.reordered += u64::from(is_held);
                let hold = LONGEST_HOLD.mul_f64(if is_held { random.f64() } else { 0.0 });
                waiting.push((now + hold, buffer[..length].to_vec()));
            }
        }
        let client = shared.client;
        drop(shared);
        for (_, datagram) in waiting.extract_if(.., |(due, _)| *due <= now) {
            _ = match (direction, client) {
                (TO_CLIENT, Some(client)) => sockets[TO_HUB].send_to(&datagram, client),
                _ => sockets[TO_CLIENT].send(&datagram),
            };
        }
    }
}
