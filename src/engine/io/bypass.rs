//! A second socket for each shard, by which marked datagrams pass the queue at its first.
//!
//! A full socket drops whatever comes, commands and heartbeats along with telemetry. Two sockets
//! reorder a peer's datagrams, though, so a bypass is open only while its shard is behind.

use std::io;
use std::net::UdpSocket;
use std::sync::{Arc, Mutex};

use libc::{BPF_A, BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET};

use super::IoError;
use super::socket::{self, Bound, instruction};

/// The bits that mark a datagram for the bypass, and the payload's byte that holds them.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub offset: usize,
    pub bits: u8,
}

pub struct Bypass {
    pub(super) socket: UdpSocket,
    pub(super) switch: Switch,
}

pub(super) struct Switch {
    shard: usize,
    is_open: bool,
    /// One program steers all the sockets of a port.
    steering: Arc<Mutex<Steering>>,
}

struct Steering {
    shards: usize,
    shard_offset: usize,
    mark: Mark,
    /// The shards whose bypasses are open.
    open: Vec<usize>,
}

impl Bypass {
    /// One for each socket of `bound`, all closed. `shard_offset` is the one that it steers by.
    pub fn bind(bound: &Bound, shard_offset: usize, mark: Mark) -> Result<Vec<Bypass>, IoError> {
        let shards = bound.sockets.len();
        let steering = Steering { shards, shard_offset, mark, open: Vec::new() };
        let sockets = socket::bind_beside(&bound.sockets[0], shards)
            .and_then(|sockets| steering.attach(&sockets[0]).map(|()| sockets))
            .map_err(|cause| IoError::Setup { action: "steer datagrams between sockets", cause })?;
        let steering = Arc::new(Mutex::new(steering));
        let bypass = |(shard, socket)| Bypass {
            socket,
            switch: Switch { shard, is_open: false, steering: steering.clone() },
        };
        Ok(sockets.into_iter().enumerate().map(bypass).collect())
    }
}

impl Switch {
    /// `socket` is any of the port's.
    #[inline]
    pub fn set(&mut self, is_open: bool, socket: &UdpSocket) {
        if std::mem::replace(&mut self.is_open, is_open) == is_open {
            return;
        }
        let mut steering = self.steering.lock().expect("a panic ends the process");
        steering.open.retain(|&shard| shard != self.shard);
        steering.open.extend(is_open.then_some(self.shard));
        // A kernel short of memory keeps the last program, and both sockets are still read.
        let _ = steering.attach(socket);
    }
}

impl Steering {
    /// The bypasses were bound after the shards' own sockets, and are numbered after them.
    fn attach(&self, socket: &UdpSocket) -> io::Result<()> {
        let choose_shard = socket::choose_shard(self.shard_offset, self.shards);
        let give_shard = instruction(BPF_RET | BPF_A, 0);
        let mut program = Vec::new();
        if !self.open.is_empty() {
            program.push(instruction(BPF_LD | BPF_B | BPF_ABS, self.mark.offset));
            let if_marked = instruction(BPF_JMP | BPF_JSET | BPF_K, self.mark.bits.into());
            program.push(libc::sock_filter { jt: choose_shard.len() as u8 + 1, ..if_marked });
            program.extend(choose_shard);
            program.push(give_shard);
        }
        program.extend(choose_shard);
        for &shard in &self.open {
            let if_its_own = instruction(BPF_JMP | BPF_JEQ | BPF_K, shard);
            program.push(libc::sock_filter { jf: 1, ..if_its_own });
            program.push(instruction(BPF_RET | BPF_K, self.shards + shard));
        }
        program.push(give_shard);
        socket::steer(socket, &mut program)
    }
}
