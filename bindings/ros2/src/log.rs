//! Notes on stderr, and the counts of what the bridge has dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Mutex;
use std::time::Duration;

pub const REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// Since the last report, by name and cause.
static DROPS: Mutex<BTreeMap<(String, &str), u64>> = Mutex::new(BTreeMap::new());

macro_rules! note {
    ($($arguments:tt)*) => { $crate::log::write_line(&format!($($arguments)*)) };
}
pub(crate) use note;

/// Peers choose some of the text, so control characters are left out.
pub fn write_line(text: &str) {
    let line = text.replace(char::is_control, " ") + "\n";
    _ = std::io::stderr().write_all(line.as_bytes());
}

pub fn count_drops(name: &str, cause: &'static str, count: u64) {
    *DROPS.lock().unwrap().entry((name.into(), cause)).or_default() += count;
}

pub fn report_drops() {
    let drops = std::mem::take(&mut *DROPS.lock().unwrap());
    for ((name, cause), count) in drops {
        note!("{name}: dropped {count}: {cause}");
    }
}

/// Tells of each warning when it begins to hold.
#[derive(Default)]
pub struct Warnings(BTreeSet<String>);

impl Warnings {
    pub fn set(&mut self, holding: BTreeSet<String>) {
        holding.difference(&self.0).for_each(|warning| write_line(warning));
        self.0 = holding;
    }
}

/// Tells of a trouble once, however often it recurs in a row.
#[derive(Default)]
pub struct Trouble(String);

impl Trouble {
    pub fn report(&mut self, name: &str, trouble: impl std::fmt::Display) {
        let text = format!("{name}: {trouble:#}");
        if text != self.0 {
            write_line(&text);
            self.0 = text;
        }
    }
}
