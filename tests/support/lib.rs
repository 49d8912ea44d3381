//! What several test programs and the benchmark share.

pub mod certificate;
pub mod forwarding;
pub mod namespace;
pub mod no_uring;
pub mod process;
pub mod r2r;
pub mod relay;
pub mod stored;
