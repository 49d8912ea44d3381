//! The flags with which `pub` and `sub` refuse a grant that is not good enough.

use std::time::Duration;

use super::parse_rate;
use crate::Minimum;

#[derive(clap::Args)]
#[group(id = "minimum")]
#[command(next_help_heading = "The least that the hub may grant")]
pub struct Args {
    /// Refuse a grant with a shorter TTL
    #[arg(long, value_name = "D", value_parser = crate::units::parse_duration)]
    min_ttl: Option<Duration>,

    /// Refuse a grant with a lower limit on messages a second
    #[arg(long, value_name = "HZ", value_parser = parse_rate)]
    min_rate: Option<f64>,

    /// Refuse a grant with a lower limit on a message's size
    #[arg(long, value_name = "BYTES")]
    min_size: Option<u32>,

    /// Refuse a best-effort grant
    #[arg(long)]
    only_reliable: bool,
}

impl From<&Args> for Minimum {
    fn from(args: &Args) -> Minimum {
        Minimum {
            reliable: args.only_reliable,
            ttl: args.min_ttl,
            rate_hz: args.min_rate,
            message_bytes: args.min_size,
        }
    }
}
