//! `flowhub record` and `flowhub replay`, and the MCAP reader under them.

mod access;
mod bags;
mod endings;
mod files;
mod options;
mod reader;
mod record;
mod replay;
mod round_trip;
