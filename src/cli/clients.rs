//! `flowhub clients`

use super::Globals;
use super::listing::Listing;
use super::table::{self, or_dash};
use crate::hub::history::Timestamp;
use crate::hub::operations::Operation;
use crate::server::observer::clients::{Link, Query, Row};
use crate::server::observer::links::FEWEST_FOR_LOSS;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: Query,

    #[command(flatten)]
    listing: Listing,
}

const HEADINGS: [&str; 15] = [
    "NAME",
    "ROLE",
    "STATE",
    "VERSION",
    "ADDRESS",
    "ROUTE",
    ">MTU",
    ">FOR",
    ">ROUND TRIP",
    ">CLOCK OFFSET",
    ">LOSS UP",
    ">LOSS DOWN",
    ">EXPIRED",
    ">QUEUED",
    ">DROPPED",
];

pub fn run(globals: &Globals, Args { query, listing }: Args) -> anyhow::Result<()> {
    if let Some(name) = &query.name
        && name.trim_end_matches('*').contains(['*', '/'])
    {
        anyhow::bail!(
            "{name} can match no client; give a name, a start such as 'amr-*', or --search"
        );
    }
    listing.show(globals, Operation::Clients, &query, "clients", |rows| {
        table::print(HEADINGS, rows.iter().map(cells))
    })
}

fn cells(row: &Row) -> [String; 15] {
    let cell = |show: fn(&Link) -> Option<String>| or_dash(row.link.as_ref().and_then(show));
    [
        row.name.to_string(),
        row.role.to_string(),
        row.state.name().to_uppercase() + if row.held { ",HELD" } else { "" },
        cell(|link| Some(link.version.to_string())),
        cell(|link| Some(link.address.to_string())),
        cell(|link| Some(link.route.to_string())),
        cell(|link| Some(link.mtu?.to_string())),
        or_dash(seconds_in_state(row).map(table::time)),
        cell(|link| Some(table::time(link.round_trip_ms? / 1e3))),
        cell(|link| Some(table::time(link.clock_offset_ms? / 1e3))),
        cell(|link| percentage(link.lately[0])),
        cell(|link| percentage(link.lately[1])),
        cell(|link| Some(link.expired_commands.to_string())),
        cell(|link| Some(table::bytes(link.queued_bytes as f64))),
        cell(|link| Some(link.dropped.map_or("?".into(), |count| count.to_string()))),
    ]
}

/// How long it has been connected, or absent.
fn seconds_in_state(row: &Row) -> Option<f64> {
    let now = Timestamp::from(std::time::SystemTime::now());
    let absent = row.last_seen.map(|seen| (now.0 - seen.0).max(0) as f64 / 1e6);
    row.link.as_ref().map(|link| link.connected_seconds).or(absent)
}

fn percentage((whole, part): (u32, u32)) -> Option<String> {
    let (whole, part) = (u64::from(whole), u64::from(part));
    match whole {
        0 => None,
        1..FEWEST_FOR_LOSS if part > 0 => Some(format!("{part} of {whole}")),
        _ => Some(format!("{}%", table::figure(100.0 * part as f64 / whole as f64))),
    }
}
