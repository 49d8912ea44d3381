//! A whole hub: it starts the [`engine`](crate::engine)'s threads, serves the hub's own Operations,
//! and joins other hubs.

mod config;
mod disk;
pub mod events;
pub mod federation;
mod hold_store;
pub mod holds;
pub mod observer;
pub mod open_files;
mod operations;
mod r2r;
mod r2r_node;
mod running;
pub mod stats;
pub mod stored;
mod websocket;

pub use config::{Config, StartError};
pub use running::Hub;
