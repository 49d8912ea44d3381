//! What `clients` and `flows` share: fetching a listing page by page, and printing it as JSON.

use std::io::{BufWriter, Write};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::connect::{HubWait, connect};
use super::{Globals, terminal};
use crate::Client;
use crate::hub::operations::Operation;
use crate::server::observer::Page;

/// A busy hub gives listings only the time that it can spare.
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Listing {
    /// Print one JSON array, with every field
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hub_wait: HubWait,
}

impl Listing {
    /// `what` names the rows, in the plural.
    pub fn show<Row: Serialize + DeserializeOwned>(
        &self,
        globals: &Globals,
        operation: Operation,
        query: &impl Serialize,
        what: &str,
        print_table: impl FnOnce(&[Row]) -> std::io::Result<()>,
    ) -> anyhow::Result<()> {
        let client = connect(globals, &self.hub_wait)?;
        let Page { total, rows, .. } = fetch(&client, operation, json!(query), PAGE_TIMEOUT)?;
        _ = client.close();

        if self.json {
            let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
            terminal::write_json(&mut out, &rows)?;
            out.flush()?;
        } else if total == 0 {
            terminal::note(format_args!("no {what} found"));
        } else {
            print_table(&rows)?;
        }
        if rows.len() < total {
            terminal::note(format_args!("{} of {total} {what} shown", rows.len()));
        }
        Ok(())
    }
}

/// Every page of a listing, as one.
pub fn fetch<Row: DeserializeOwned>(
    client: &Client,
    operation: Operation,
    query: Value,
    timeout: Duration,
) -> anyhow::Result<Page<Row>> {
    let call = |params| {
        anyhow::Ok(serde_json::from_value(client.call(operation.name(), params, timeout)?)?)
    };
    let mut all: Page<Row> = call(query)?;
    while let Some(next) = all.next {
        let Page { total, rows, next } = call(json!({ "next": next }))?;
        all.rows.extend(rows);
        (all.total, all.next) = (total, next);
    }
    Ok(all)
}
