//! Binding one socket a shard, and what is known about each.

use std::cell::Cell;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Once;
use std::time::{Duration, Instant};

use libc::{SOL_SOCKET, SOL_UDP, c_int};
use socket2::{Domain, SockRef, Type};

use super::send::SendMany;
use super::{IoError, sys};
use crate::net::Outbox;
use crate::udp::Sender;

/// Asked for in each direction. The kernel doubles it, which holds about 10,000 small datagrams.
const BUFFER_BYTES: usize = 4 << 20;
const PORT_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Bound {
    /// One a shard, in order.
    pub sockets: Vec<UdpSocket>,
    /// With the real port, if 0 was asked for.
    pub address: SocketAddr,
}

/// Binds `shards` sockets (at least one) to one address. A datagram goes to the socket
/// `payload[steering_offset] % shards`, or to the first if it is too short. With no offset the
/// kernel chooses by the sender's address.
pub fn bind(
    address: SocketAddr,
    shards: usize,
    steering_offset: Option<usize>,
) -> Result<Bound, IoError> {
    bind_group(address, shards, steering_offset).map_err(|cause| {
        let remedy = match cause.raw_os_error() {
            Some(libc::EADDRINUSE) => "stop the program that holds the port, or choose another",
            Some(libc::EACCES) => "choose a port above 1023, or grant CAP_NET_BIND_SERVICE",
            Some(libc::EAFNOSUPPORT) => "enable IPv6, or choose an IPv4 address",
            Some(libc::EMFILE | libc::ENFILE) => "raise the open-file limit (ulimit -n)",
            _ => "choose an address that this machine has (ip address lists them)",
        };
        IoError::Bind { address, cause, remedy }
    })
}

fn bind_group(address: SocketAddr, shards: usize, offset: Option<usize>) -> io::Result<Bound> {
    // The first socket binds without SO_REUSEPORT and gains it after. So it fails on a port that
    // another hub holds, where it would otherwise join that group and take a share of its traffic.
    let first = open(address)?;
    bind_once_free(&first, address)?;
    let mut sockets = vec![UdpSocket::from(first)];
    let address = sockets[0].local_addr()?;
    if shards > 1 {
        sockets.extend(bind_beside(&sockets[0], shards - 1)?);
        if let Some(offset) = offset {
            let [load, reduce] = choose_shard(offset, shards);
            steer(&sockets[0], &mut [load, reduce, instruction(libc::BPF_RET | libc::BPF_A, 0)])?;
        }
    }
    Ok(Bound { sockets, address })
}

/// More sockets on the address of `first`.
pub(super) fn bind_beside(first: &UdpSocket, count: usize) -> io::Result<Vec<UdpSocket>> {
    SockRef::from(first).set_reuse_port(true)?;
    let address = first.local_addr()?;
    let bind = |_| {
        let socket = open(address)?;
        socket.set_reuse_port(true)?;
        socket.bind(&address.into())?;
        Ok(socket.into())
    };
    (0..count).map(bind).collect()
}

/// The kernel takes a killed hub's rings down after the process has gone, and until then they
/// hold its port. A supervisor restarts it sooner than that.
fn bind_once_free(socket: &socket2::Socket, address: SocketAddr) -> io::Result<()> {
    let started = Instant::now();
    loop {
        match socket.bind(&address.into()) {
            Err(error)
                if error.kind() == io::ErrorKind::AddrInUse && started.elapsed() < PORT_WAIT =>
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            outcome => return outcome,
        }
    }
}

fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    set_receive_buffer(&socket, BUFFER_BYTES)?;
    sys::set_option(&socket, SOL_SOCKET, libc::SO_SNDBUFFORCE, BUFFER_BYTES as c_int)
        .or_else(|_| socket.set_send_buffer_size(BUFFER_BYTES))?;
    // Without GRO the same datagrams arrive one by one.
    let _ = sys::set_option(&socket, SOL_UDP, libc::UDP_GRO, 1 as c_int);
    if address.ip().to_canonical().is_unspecified() {
        let (level, name) = match address {
            SocketAddr::V4(_) => (libc::SOL_IP, libc::IP_PKTINFO),
            SocketAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_RECVPKTINFO),
        };
        sys::set_option(&socket, level, name, 1 as c_int)?;
    }
    Ok(socket)
}

/// The FORCE options pass the sysctl limits, but need CAP_NET_ADMIN.
fn set_receive_buffer(socket: &socket2::Socket, bytes: usize) -> io::Result<()> {
    sys::set_option(socket, SOL_SOCKET, libc::SO_RCVBUFFORCE, bytes as c_int)
        .or_else(|_| socket.set_recv_buffer_size(bytes))
}

/// The program sees the UDP payload and returns an index, in the order that sockets were bound.
/// False if this kernel cannot run it.
pub(super) fn steer(socket: &UdpSocket, program: &mut [libc::sock_filter]) -> io::Result<bool> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    match sys::set_option(socket, SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, program) {
        // As under qemu-user. Every socket is read, and shards pass on what is not theirs.
        Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => {
            static WARNING: Once = Once::new();
            let cost = "so the hub is slower, and commands have no bypass";
            WARNING.call_once(|| tracing::warn!("this kernel cannot steer datagrams, {cost}"));
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

/// Leaves `payload[offset] % shards` in the accumulator.
pub(super) fn choose_shard(offset: usize, shards: usize) -> [libc::sock_filter; 2] {
    [
        instruction(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, offset),
        instruction(libc::BPF_ALU | libc::BPF_MOD | libc::BPF_K, shards),
    ]
}

pub(super) fn instruction(code: u32, operand: usize) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt: 0, jf: 0, k: operand as u32 }
}

/// A socket in use by a shard.
pub(super) struct Socket {
    pub udp: UdpSocket,
    pub sender: Sender<SendMany>,
    /// As the kernel reports it, now and at the start.
    pub receive_buffer_bytes: usize,
    whole_buffer_bytes: usize,
    drops: Cell<u64>,
}

impl Socket {
    pub fn new(udp: UdpSocket) -> io::Result<Socket> {
        let has_gso = sys::set_option(&udp, SOL_UDP, libc::UDP_SEGMENT, 0 as c_int).is_ok();
        let receive_buffer_bytes = SockRef::from(&udp).recv_buffer_size()?;
        Ok(Socket {
            sender: Sender::new(&udp, SendMany::new(), has_gso)?,
            receive_buffer_bytes,
            whole_buffer_bytes: receive_buffer_bytes,
            drops: Cell::new(0),
            udp,
        })
    }

    pub fn send(&mut self, outbox: &Outbox) {
        self.sender.send(&self.udp, outbox);
    }

    /// `None` gives it back the buffer that it started with.
    pub fn limit_queue(&mut self, bytes: Option<usize>) -> io::Result<()> {
        let socket = SockRef::from(&self.udp);
        set_receive_buffer(&socket, bytes.unwrap_or(usize::MAX).min(self.whole_buffer_bytes) / 2)?;
        self.receive_buffer_bytes = socket.recv_buffer_size()?;
        Ok(())
    }

    /// The kernel's 32-bit count, widened.
    pub fn kernel_drops(&self) -> u64 {
        if let Some(count) = sys::socket_drops(&self.udp) {
            let total = self.drops.get();
            self.drops.set(total + u64::from(count.wrapping_sub(total as u32)));
        }
        self.drops.get()
    }
}
