//! Binds UDP and TCP to one address.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use crate::engine::io::{Bound, IoError};
use crate::r2r::node::STEERING_OFFSET;

/// A whole fleet reconnects at once after a restart.
const ACCEPT_BACKLOG: i32 = 4096;
/// With port 0, the port that is free for UDP may be taken for TCP.
const TRIES_FOR_A_FREE_PORT: usize = 32;

pub fn bind(address: SocketAddr, shards: usize) -> Result<(Bound, TcpListener), IoError> {
    allow_all_open_files();
    let mut tries_left = if address.port() == 0 { TRIES_FOR_A_FREE_PORT } else { 0 };
    loop {
        let bound = crate::engine::io::bind(address, shards, Some(STEERING_OFFSET))?;
        match listen(bound.address) {
            Ok(listener) => return Ok((bound, listener)),
            Err(cause) if cause.kind() == ErrorKind::AddrInUse && tries_left > 0 => tries_left -= 1,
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

/// Each TCP unit takes a descriptor, and the usual soft limit is 1,024.
fn allow_all_open_files() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // A refusal shows later, as a failed accept that names the limit.
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
