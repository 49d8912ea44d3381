//! Threads, queues and sockets: what runs the protocol code on a real machine.

pub mod cgroup;
pub mod control_thread;
pub mod cpu;
pub mod history_thread;
pub mod io;
mod key_changes;
pub mod mailboxes;
pub mod memory;
pub mod meter;
pub mod r2r;
pub mod readings;
pub mod registry_thread;
pub mod shard_thread;
pub mod state_writer;
pub mod store_thread;
pub mod thread;
pub mod tls;
pub mod websocket;
