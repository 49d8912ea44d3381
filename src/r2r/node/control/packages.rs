//! Upgrade packages, uploaded once in pieces and named by their SHA-256.

use std::mem;
use std::time::Duration;

use bytes::Bytes;
use ring::digest::{Context, SHA256};
use serde::Deserialize;
use serde_json::{Value, json};

use super::bridge;
use crate::r2r::profile::MAX_PACKAGE_BYTES;
use crate::time::Time;

const MAX_PACKAGES: usize = 4;
const KEEP_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Packages(Vec<Package>);

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Checksum(pub [u8; 32]);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Piece {
    sha256: Checksum,
    total_bytes: usize,
    offset: usize,
    data_base64: String,
}

struct Package {
    sha256: Checksum,
    total_bytes: usize,
    used_at: Time,
    /// What has come so far, until it moves to `whole`.
    partial: Vec<u8>,
    hash: Context,
    whole: Option<Bytes>,
}

impl Packages {
    /// Appends a piece that starts where the package ends, and tells where that now is. Any other
    /// piece is passed over, so an upload can be repeated or resumed.
    pub fn upload(&mut self, now: Time, piece: Piece) -> Result<Value, String> {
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
        if !self.0.iter().any(|package| package.sha256 == sha256) {
            if self.0.len() == MAX_PACKAGES {
                let idle = (0..MAX_PACKAGES).filter(|&at| !self.0[at].is_in_use());
                let busy = || format!("{MAX_PACKAGES} packages are being rolled out; wait for one");
                self.0.remove(idle.min_by_key(|&at| self.0[at].used_at).ok_or_else(busy)?);
            }
            let (partial, hash) = (Vec::new(), Context::new(&SHA256));
            self.0.push(Package { sha256, total_bytes, used_at: now, partial, hash, whole: None });
        }
        let package = self.0.iter_mut().find(|it| it.sha256 == sha256).expect("it was added");
        if package.total_bytes != total_bytes {
            return Err(format!("package {sha256} has total_bytes {}", package.total_bytes));
        }
        package.used_at = now;
        if package.whole.is_none() && offset == package.partial.len() {
            package.hash.update(&data);
            package.partial.extend_from_slice(&data);
            if package.partial.len() == total_bytes {
                if package.hash.clone().finish().as_ref() != sha256.0 {
                    self.0.retain(|package| package.sha256 != sha256);
                    return Err(format!("the package's SHA-256 is not {sha256}; upload it again"));
                }
                package.whole = Some(mem::take(&mut package.partial).into_boxed_slice().into());
            }
        }
        Ok(json!({ "received_bytes": package.bytes(), "complete": package.bytes() == total_bytes }))
    }

    /// A whole package, which is kept for as long as the result is.
    pub fn take_for_rollout(&mut self, now: Time, sha256: Checksum) -> Result<Bytes, String> {
        let package = self.0.iter_mut().find(|package| package.sha256 == sha256);
        let Some(Package { whole: Some(bytes), used_at, .. }) = package else {
            return Err(format!("no whole package {sha256}; send it with /r2r/upload"));
        };
        *used_at = now;
        Ok(bytes.clone())
    }

    pub fn handle_timeout(&mut self, now: Time) {
        self.0.retain_mut(|package| {
            if package.is_in_use() {
                package.used_at = now;
            }
            now < package.used_at + KEEP_FOR
        });
    }

    pub fn deadline(&self) -> Time {
        self.0.iter().map(|package| package.used_at + KEEP_FOR).min().unwrap_or(Time::NEVER)
    }

    pub fn held_bytes(&self) -> usize {
        self.0.iter().map(Package::bytes).sum()
    }
}

impl Package {
    fn bytes(&self) -> usize {
        self.whole.as_ref().map_or(self.partial.len(), Bytes::len)
    }

    fn is_in_use(&self) -> bool {
        self.whole.as_ref().is_some_and(|bytes| !bytes.is_unique())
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
