//! Threads, rings and sockets: everything that runs the protocol code on a real machine.

pub mod cpu;
pub mod io;
