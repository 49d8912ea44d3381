//! Packages, uploaded once in pieces and named by their SHA-256, and their rollout to units.

use std::time::Duration;

use bytes::Bytes;
use ring::digest::{Context, SHA256};
use serde::Deserialize;
use serde_json::{Value, json};

use super::operations::UnitName;
use super::services::Purpose;
use super::{Control, Timer, bridge};
use crate::r2r::profile::{MAX_PACKAGE_BYTES, upgrade};
use crate::r2r::{Field, Id, Priority, Request, RequestError, Ticket, tag};
use crate::time::Time;

const MAX_PACKAGES: usize = 4;
const KEEP_PACKAGE_FOR: Duration = Duration::from_secs(600);
const MAX_ADDRESS_BYTES: usize = 2048;
const REPORT_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Checksum([u8; 32]);

pub struct Package {
    total_bytes: usize,
    used_at: Time,
    check_at: Time,
    content: Content,
}

enum Content {
    Partial(Vec<u8>, Box<Context>),
    Whole(Bytes),
}

/// A unit's latest upgrade.
pub struct Rollout {
    checksum: Checksum,
    total_bytes: usize,
    ticket: Ticket,
    report_at: Time,
    outcome: Option<Result<(), RequestError>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Piece {
    sha256: Checksum,
    total_bytes: usize,
    offset: usize,
    data_base64: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    unit: UnitName,
    sha256: Checksum,
    address: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Enquiry {
    unit: UnitName,
}

impl Control {
    /// Appends a piece that starts where the package ends, and tells where that now is. Any other
    /// piece is passed over, so an upload can be repeated or resumed.
    pub(super) fn upload(&mut self, now: Time, piece: Piece) -> Result<Value, String> {
        let Piece { sha256, total_bytes, offset, data_base64 } = piece;
        let data = bridge::decode("data_base64", &data_base64)?;
        if !(1..=MAX_PACKAGE_BYTES).contains(&total_bytes) {
            return Err(format!(
                "a package is 1 byte to 64 MiB, not {total_bytes}; send an address"
            ));
        }
        if offset.saturating_add(data.len()) > total_bytes {
            return Err(format!("the piece at {offset} runs past total_bytes, {total_bytes}"));
        }
        if !self.packages.contains_key(&sha256) {
            self.add_package(now, sha256, total_bytes)?;
        }
        let package = self.packages.get_mut(&sha256).expect("it was added");
        if package.total_bytes != total_bytes {
            return Err(format!("package {sha256} has total_bytes {}", package.total_bytes));
        }
        package.used_at = now;
        if let Content::Partial(bytes, hash) = &mut package.content
            && offset == bytes.len()
        {
            hash.update(&data);
            bytes.extend_from_slice(&data);
            if bytes.len() == total_bytes {
                if hash.clone().finish().as_ref() != sha256.0 {
                    self.remove_package(sha256);
                    return Err(format!("the package's SHA-256 is not {sha256}; upload it again"));
                }
                package.content = Content::Whole(std::mem::take(bytes).into_boxed_slice().into());
            }
        }
        Ok(json!({ "received_bytes": package.bytes(), "complete": package.bytes() == total_bytes }))
    }

    pub(super) fn start_rollout(&mut self, now: Time, order: Order) -> Result<Value, String> {
        let Order { unit, sha256, address } = order;
        let unit = self.online_unit(&unit)?;
        if self.rollouts.get(&unit).is_some_and(|rollout| rollout.outcome.is_none()) {
            return Err(format!("unit {unit} is already upgrading; wait for that to end"));
        }
        let (kind, content) = match (address, self.packages.get_mut(&sha256)) {
            (Some(address), _) if (1..=MAX_ADDRESS_BYTES).contains(&address.len()) => {
                (upgrade::ADDRESS, Bytes::from(address))
            }
            (Some(_), _) => return Err(format!("an address is 1 to {MAX_ADDRESS_BYTES} bytes")),
            (None, Some(Package { content: Content::Whole(bytes), used_at, .. })) => {
                *used_at = now;
                (upgrade::PACKAGE, bytes.clone())
            }
            (None, _) => {
                return Err(format!("no whole package {sha256}; send it with /r2r/upload"));
            }
        };
        let total_bytes = content.len();
        // Neighbours with one tag are one value, which spares a copy of the package for each unit.
        let head = Field::new(tag::UPGRADE, [&[kind][..], &sha256.0].concat());
        let request = Request::transfer(unit, vec![head, Field::new(tag::UPGRADE, content)]);
        let request = Request { priority: Priority::Bulk, ..request };
        let ticket = self.ask(now, request, Purpose::Rollout(unit)).map_err(|e| e.to_string())?;
        let rollout =
            Rollout { checksum: sha256, total_bytes, ticket, report_at: now, outcome: None };
        self.rollouts.insert(unit, rollout);
        self.report_rollout(now, unit);
        Ok(self.describe_rollout(unit))
    }

    pub(super) fn rollout_status(&self, Enquiry { unit }: Enquiry) -> Result<Value, String> {
        let unit = self.registered_unit(&unit)?;
        if !self.rollouts.contains_key(&unit) {
            return Err(format!("unit {unit} has had no upgrade since the hub started"));
        }
        Ok(self.describe_rollout(unit))
    }

    pub(super) fn report_rollout(&mut self, now: Time, unit: Id) {
        let rollout = self.rollouts.get_mut(&unit).expect("callers have a rollout");
        if rollout.outcome.is_none() {
            rollout.report_at = now + REPORT_EVERY;
            self.timers.insert((rollout.report_at, Timer::Rollout(unit)));
        }
        self.publish(unit, "upgrade", self.describe_rollout(unit));
    }

    pub(super) fn end_rollout(&mut self, now: Time, unit: Id, outcome: Result<(), RequestError>) {
        let rollout = self.rollouts.get_mut(&unit).expect("its request has a rollout");
        rollout.outcome = Some(outcome);
        self.timers.remove(&(rollout.report_at, Timer::Rollout(unit)));
        self.report_rollout(now, unit);
    }

    pub(super) fn check_package(&mut self, now: Time, checksum: Checksum) {
        let package = self.packages.get_mut(&checksum).expect("a timer has a package");
        if package.is_in_use() {
            package.used_at = now;
        }
        package.check_at = package.used_at + KEEP_PACKAGE_FOR;
        if package.check_at <= now {
            return self.remove_package(checksum);
        }
        self.timers.insert((package.check_at, Timer::Package(checksum)));
    }

    fn add_package(
        &mut self,
        now: Time,
        checksum: Checksum,
        total_bytes: usize,
    ) -> Result<(), String> {
        if self.packages.len() == MAX_PACKAGES {
            let idle = self.packages.iter().filter(|(_, package)| !package.is_in_use());
            let oldest = idle.min_by_key(|(_, package)| package.used_at).map(|(&name, _)| name);
            let busy = || format!("{MAX_PACKAGES} packages are being rolled out; wait for one");
            self.remove_package(oldest.ok_or_else(busy)?);
        }
        let content = Content::Partial(Vec::new(), Box::new(Context::new(&SHA256)));
        self.packages
            .insert(checksum, Package { total_bytes, used_at: now, check_at: now, content });
        self.check_package(now, checksum);
        Ok(())
    }

    fn remove_package(&mut self, checksum: Checksum) {
        let package = self.packages.remove(&checksum).expect("callers name a package");
        self.timers.remove(&(package.check_at, Timer::Package(checksum)));
    }

    fn describe_rollout(&self, unit: Id) -> Value {
        let Rollout { checksum, total_bytes, ticket, outcome, .. } = &self.rollouts[&unit];
        let (arrived, segments) = self.requester.progress(unit, *ticket).unwrap_or((0, 1));
        let sent_bytes = *total_bytes as u64 * u64::from(arrived) / u64::from(segments);
        let (state, sent_bytes, error) = match outcome {
            None if arrived < segments => ("sending", sent_bytes, None),
            None => ("installing", sent_bytes, None),
            Some(Ok(())) => ("done", *total_bytes as u64, None),
            Some(Err(error)) => ("failed", 0, Some(error.to_string())),
        };
        json!({
            "id": unit,
            "state": state,
            "sha256": checksum.to_string(),
            "sent_bytes": sent_bytes,
            "total_bytes": total_bytes,
            "error": error,
        })
    }
}

impl Package {
    pub fn bytes(&self) -> usize {
        match &self.content {
            Content::Partial(bytes, _) => bytes.len(),
            Content::Whole(bytes) => bytes.len(),
        }
    }

    fn is_in_use(&self) -> bool {
        matches!(&self.content, Content::Whole(bytes) if !bytes.is_unique())
    }
}

impl TryFrom<String> for Checksum {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Checksum, &'static str> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text.trim(), &mut bytes).or(Err("sha256 is 64 hexadecimal digits"))?;
        Ok(Checksum(bytes))
    }
}

impl std::fmt::Display for Checksum {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
