//! `flowhub stored` and `flowhub unlatch`

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::connect::{HubWait, connect, full_name};
use super::listing::Listing;
use super::{Globals, table, terminal};
use crate::Client;
use crate::hub::history::Timestamp;
use crate::hub::operations::Operation;
use crate::server::stored::{Names, Query, Unlatched, Unsubscribe};
use crate::store::listing::{FlowRow, SubscriptionRow};

/// Deleting a flow takes a pass over the store.
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the flows that have stored messages; `sub PATTERN --from start` shows those
    Flows {
        /// Only those that match, such as '/amr-7/**'
        pattern: Option<String>,
        #[command(flatten)]
        listing: Listing,
    },
    /// List the named subscriptions, and how far behind each is
    Subscriptions {
        #[command(flatten)]
        listing: Listing,
    },
    /// Delete the stored messages of the flows that match a pattern
    Delete(PatternArgs),
    /// Delete a named subscription
    Unsubscribe {
        /// Its name, or CLIENT/NAME
        name: String,
        #[command(flatten)]
        hub_wait: HubWait,
    },
}

#[derive(clap::Args)]
pub struct PatternArgs {
    /// A name, or a pattern in which * is one segment and ** any number. Quote it for the shell
    pattern: String,

    #[command(flatten)]
    hub_wait: HubWait,
}

pub fn run(globals: &Globals, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Flows { pattern, listing } => {
            let query = Query { pattern };
            listing.show(globals, Operation::StoredFlows, &query, "stored flows", print_flows)
        }
        Command::Subscriptions { listing } => {
            let (operation, what) = (Operation::StoredSubscriptions, "named subscriptions");
            listing.show(globals, operation, &Value::Null, what, print_subscriptions)
        }
        Command::Delete(args) => {
            let (pattern, deleted) = args.call(globals, Operation::DeleteStored)?;
            let (flows, messages) = (&deleted["flows"], &deleted["messages"]);
            anyhow::ensure!(
                flows != 0,
                "nothing is stored of {pattern}; see `flowhub stored flows`"
            );
            Ok(terminal::print(format_args!("deleted: flows {flows}, messages {messages}"))?)
        }
        Command::Unsubscribe { name, hub_wait } => {
            let (client, name) =
                name.split_once('/').map_or((None, &*name), |it| (Some(it.0), it.1));
            let which = Unsubscribe { client: client.map(String::from), name: name.into() };
            let deleted = call(connect(globals, &hub_wait)?, Operation::Unsubscribe, json!(which))?;
            let client = deleted["client"].as_str().unwrap_or_default();
            Ok(terminal::print(format_args!("deleted the subscription {client}/{name}"))?)
        }
    }
}

pub fn unlatch(globals: &Globals, args: PatternArgs) -> anyhow::Result<()> {
    let (pattern, result) = args.call(globals, Operation::Unlatch)?;
    let Unlatched { removed, open, silent_hubs } = serde_json::from_value(result)?;
    for name in &removed {
        terminal::print(format_args!("removed the latched value of {}", terminal::safe(name)))?;
    }
    if let Some(name) = open.first() {
        let others = (open.len() > 1).then(|| format!(" and {} more", open.len() - 1));
        anyhow::bail!(
            "{name}{} is still being published; stop its publisher first",
            others.unwrap_or_default()
        );
    }
    anyhow::ensure!(silent_hubs == 0, "not every hub answered; repeat this once all are back");
    anyhow::ensure!(!removed.is_empty(), "the hub has no latched value of {pattern}");
    Ok(())
}

impl PatternArgs {
    /// With the pattern as the hub takes it.
    fn call(self, globals: &Globals, operation: Operation) -> anyhow::Result<(String, Value)> {
        let client = connect(globals, &self.hub_wait)?;
        let names = Names { pattern: full_name(&client, &self.pattern)? };
        let result = call(client, operation, json!(names))?;
        Ok((names.pattern, result))
    }
}

fn call(client: Client, operation: Operation, params: Value) -> anyhow::Result<Value> {
    let result = client.call(operation.name(), params, TIMEOUT);
    _ = client.close();
    Ok(result?)
}

fn age(time: Timestamp) -> String {
    table::time((Timestamp::from(SystemTime::now()).0 - time.0).max(0) as f64 / 1e6)
}

fn print_flows(rows: &[FlowRow]) -> std::io::Result<()> {
    let cells = |row: &FlowRow| {
        let (messages, size) = (row.messages.to_string(), table::bytes(row.bytes as f64));
        [row.name.to_string(), row.publisher.to_string(), messages, size, age(row.newest)]
    };
    table::print(["FLOW", "PUBLISHER", ">MESSAGES", ">SIZE", ">IDLE"], rows.iter().map(cells))
}

fn print_subscriptions(rows: &[SubscriptionRow]) -> std::io::Result<()> {
    let cells = |row: &SubscriptionRow| {
        [
            format!("{}/{}", row.client, row.name),
            row.pattern.clone(),
            if row.connected { "reading" } else { "away" }.into(),
            table::or_dash(row.waiting_since.map(age)),
            format!("{:.0}%", row.retention_used * 100.0),
            row.missed.to_string(),
        ]
    };
    let headings = ["SUBSCRIPTION", "PATTERN", "STATE", ">BEHIND", ">RETENTION", ">MISSED"];
    table::print(headings, rows.iter().map(cells))
}
