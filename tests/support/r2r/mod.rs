//! An R2R node and its units in virtual time.

pub mod raw;
pub mod world;
