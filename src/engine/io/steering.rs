//! The BPF program that chooses between each shard's own socket, its bypass and its lazy socket.
//!
//! Commands always take the bypass. A full socket also drops ACKs and heartbeats, but two sockets
//! reorder a peer's datagrams, so those take it only while their shard is behind.

use std::io;
use std::net::UdpSocket;
use std::sync::{Arc, Mutex};

use libc::{
    BPF_A, BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_B, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET,
};

use super::socket::{self, instruction};

/// The payload's byte that marks a datagram for the bypass, and the bits that must all be set.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub offset: usize,
    pub always: u8,
    pub under_overload: u8,
    /// With these alone of the bits of `always`, it goes to the lazy socket.
    pub lazy: u8,
}

/// Opens one shard's bypass to the datagrams that may take it under overload.
pub struct Switch {
    shard: usize,
    is_open: bool,
    /// One program steers all the sockets of a port.
    steering: Arc<Mutex<Steering>>,
}

struct Steering {
    shards: usize,
    shard_offset: usize,
    mark: Mark,
    /// The shards whose switches are open.
    open: Vec<usize>,
}

impl Switch {
    /// One for each shard, all closed, and whether the kernel steers at all. Here and below,
    /// `socket` is any of the port's.
    pub fn install(
        socket: &UdpSocket,
        shards: usize,
        shard_offset: usize,
        mark: Mark,
    ) -> io::Result<(Vec<Switch>, bool)> {
        let steering = Steering { shards, shard_offset, mark, open: Vec::new() };
        let steers = steering.attach(socket)?;
        let steering = Arc::new(Mutex::new(steering));
        let switch = |shard| Switch { shard, is_open: false, steering: steering.clone() };
        Ok(((0..shards).map(switch).collect(), steers))
    }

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
    /// Sockets are numbered as they are bound: the shards' own, the bypasses, and the lazy ones.
    fn attach(&self, socket: &UdpSocket) -> io::Result<bool> {
        let choose_shard = socket::choose_shard(self.shard_offset, self.shards);
        let give = instruction(BPF_RET | BPF_A, 0);
        let test = |bits: u8| {
            [
                instruction(BPF_LD | BPF_B | BPF_ABS, self.mark.offset),
                instruction(BPF_ALU | BPF_AND | BPF_K, bits.into()),
            ]
        };
        let if_equal = |value| instruction(BPF_JMP | BPF_JEQ | BPF_K, value);
        let Mark { always, under_overload, lazy, .. } = self.mark;

        let mut program = Vec::from(test(always));
        for (bits, first_socket) in [(always, self.shards), (lazy, 2 * self.shards)] {
            let jf = choose_shard.len() as u8 + 2;
            program.push(libc::sock_filter { jf, ..if_equal(bits.into()) });
            program.extend(choose_shard);
            program.extend([instruction(BPF_ALU | BPF_ADD | BPF_K, first_socket), give]);
        }
        if !self.open.is_empty() {
            program.extend(test(under_overload));
            let jt = choose_shard.len() as u8 + 1;
            program.push(libc::sock_filter { jt, ..if_equal(under_overload.into()) });
            program.extend(choose_shard);
            program.push(give);
        }
        program.extend(choose_shard);
        for &shard in &self.open {
            program.push(libc::sock_filter { jf: 1, ..if_equal(shard) });
            program.push(instruction(BPF_RET | BPF_K, self.shards + shard));
        }
        program.push(give);
        socket::steer(socket, &mut program)
    }
}
