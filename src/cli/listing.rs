//! What `clients` and `flows` share: fetching a listing page by page, and printing it as JSON.

use std::io::{BufWriter, Write};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::connect::{Patience, connect};
use super::{Globals, terminal};
use crate::server::observer::Page;

/// A busy hub gives listings only the time that it can spare.
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Listing {
    /// Print one JSON array, with every field
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    patience: Patience,
}

impl Listing {
    /// `what` names the rows, in the plural.
    pub fn show<Row: Serialize + DeserializeOwned>(
        &self,
        globals: &Globals,
        operation: &str,
        query: &impl Serialize,
        what: &str,
        print_table: impl FnOnce(&[Row]) -> std::io::Result<()>,
    ) -> anyhow::Result<()> {
        let client = connect(globals, &self.patience)?;
        let (mut rows, mut params) = (Vec::new(), json!(query));
        let total = loop {
            let page: Page<Row> =
                serde_json::from_value(client.call(operation, params, PAGE_TIMEOUT)?)?;
            rows.extend(page.rows);
            match page.next {
                Some(next) => params = json!({ "next": next }),
                None => break page.total,
            }
        };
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
