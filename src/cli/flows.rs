//! `flowhub flows`

use std::time::Duration;

use super::listing::Listing;
use super::table::{self, or_dash};
use super::{Globals, terminal};
use crate::hub::Withheld;
use crate::hub::operations::Operation;
use crate::server::observer::flows::{DropCounts, Query, Row, Subscriber};
use crate::{Class, DropReason, FlowState, Qos};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    query: Query,

    /// How long rates are measured for; 0s lists at once, without them
    #[arg(long, value_name = "D", default_value = "1s", value_parser = crate::units::parse_duration)]
    window: Duration,

    #[command(flatten)]
    listing: Listing,
}

const HEADINGS: [&str; 9] =
    ["FLOW", "STATE", "PUBLISHER", "SUBSCRIBERS", "GRANT", ">RATE", ">RECEIVED", ">IDLE", "DROPS"];

pub fn run(globals: &Globals, Args { mut query, window, listing }: Args) -> anyhow::Result<()> {
    query.window_ms = Some(u64::try_from(window.as_millis()).unwrap_or(u64::MAX));
    listing.show(globals, Operation::Flows, &query, "flows", |rows: &[Row]| {
        table::print(HEADINGS, rows.iter().map(cells))?;
        for row in rows {
            if let Some(needed_ms) = row.ttl_needed_ms {
                terminal::note(format_args!(
                    "{}: a subscriber's path is too slow for this TTL; {needed_ms}ms would do. The \
                     commander asks for that, and a [[qos]] rule with class = \"command\" and \
                     max_ttl allows a cmd_vel more than 200ms",
                    row.name
                ));
            }
        }
        match rows {
            [row] if query.pattern.as_deref() == Some(&row.name) => print_details(row),
            _ => Ok(()),
        }
    })
}

fn cells(row: &Row) -> [String; 9] {
    let subscribers = row.subscribers.first().map(|first| match row.subscriber_count {
        0 | 1 => first.name.to_string(),
        count => format!("{} +{}", first.name, count - 1),
    });
    [
        row.name.to_string(),
        state(row.state),
        row.publisher.to_string(),
        or_dash(subscribers),
        grant(&row.full_grant()),
        or_dash(row.rate_hz.map(|rate| format!("{} Hz", table::figure(rate)))),
        row.received.to_string(),
        or_dash(row.idle_seconds.map(table::time)),
        drops(&row.drops),
    ]
}

fn print_details(row: &Row) -> std::io::Result<()> {
    let cells = |subscriber: &Subscriber| {
        [
            subscriber.name.to_string(),
            state(subscriber.state),
            subscriber.sent.to_string(),
            table::bytes(subscriber.queued_bytes as f64),
            drops(&subscriber.drops),
            drops(&subscriber.subscriber_drops),
        ]
    };
    if !row.subscribers.is_empty() {
        terminal::print("")?;
        let headings = ["SUBSCRIBER", "STATE", ">SENT", ">QUEUED", "DROPS", "OF WHICH ITS OWN"];
        table::print(headings, row.subscribers.iter().map(cells))?;
    }
    if !row.drops.is_empty() || !row.withheld.is_empty() {
        terminal::print("")?;
    }
    if !row.publisher_drops.is_empty() {
        let drops = drops(&row.publisher_drops);
        terminal::print(format_args!("dropped before they left {}: {drops}", row.publisher))?;
    }
    for Withheld { name, access_rule, by_role, by_scope } in &row.withheld {
        let otherwise = match (by_role, by_scope) {
            (true, _) => "its role, which may not read the original,",
            (_, true) => "its scope",
            _ => "a hold",
        };
        let cause = access_rule.map_or(otherwise.into(), |rule| format!("access rule {rule}"));
        terminal::print(format_args!("{name} has subscribed, but {cause} keeps the flow from it"))?;
    }
    let mut reasons = DropReason::ALL.iter().filter(|reason| row.drops.contains_key(reason.name()));
    reasons.try_for_each(|reason| terminal::print(format_args!("{reason}: {}", reason.meaning())))
}

fn state(state: FlowState) -> String {
    format!("{state:?}").to_uppercase()
}

pub fn grant(grant: &Qos) -> String {
    let class = match grant.class {
        Class::Stored => "stored",
        Class::Command => "command",
        _ if grant.is_reliable() => "reliable",
        _ => "best-effort",
    };
    let terms = [
        Some(class.to_string()),
        grant.ttl.map(|ttl| format!("ttl={ttl:?}")),
        grant.max_rate_hz.map(|rate| format!("max={rate}Hz")),
        grant.latched.then(|| "latched".into()),
        (grant.keep_last > 1).then(|| format!("keep={}", grant.keep_last)),
    ];
    terms.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn drops(counts: &DropCounts) -> String {
    let each: Vec<_> = counts.iter().map(|(reason, count)| format!("{reason}={count}")).collect();
    or_dash(Some(each.join(" ")))
}
