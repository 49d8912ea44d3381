//! Binds UDP and TCP to one address.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::engine::io::{Bound, IoError};
use crate::r2r::node::STEERING_OFFSET;

/// A whole fleet reconnects at once after a restart.
const ACCEPT_BACKLOG: i32 = 4096;
/// A killed hub's ring holds its port for a moment, and a port that 0 gave UDP may be taken for TCP.
const PORT_WAIT: Duration = Duration::from_secs(1);

pub fn bind(address: SocketAddr, shards: usize) -> Result<(Bound, TcpListener), IoError> {
    let started = Instant::now();
    loop {
        let bound = crate::engine::io::bind(address, shards, Some(STEERING_OFFSET))?;
        match listen(bound.address) {
            Ok(listener) => return Ok((bound, listener)),
            Err(cause) if cause.kind() == ErrorKind::AddrInUse && started.elapsed() < PORT_WAIT => {
                std::thread::sleep(Duration::from_millis(10));
            }
            Err(cause) => {
                let remedy = "R2R needs the port for TCP too, so free it or choose another";
                return Err(IoError::Bind { address, cause, remedy });
            }
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    // Accepted connections inherit this.
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(ACCEPT_BACKLOG)?;
    Ok(socket.into())
}
