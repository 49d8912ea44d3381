//! The files and directories that commands are given.

use std::io::Read;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::Context;

/// Reads a file, but refuses one over `limit_bytes` without taking it all in.
pub fn read(path: &Path, limit_bytes: usize, remedy: &str) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(limit_bytes as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {path:?}"))?;
    let limit = indicatif::BinaryBytes(limit_bytes as u64).to_string().replace(".00", "");
    anyhow::ensure!(bytes.len() <= limit_bytes, "{path:?} is over the limit of {limit}; {remedy}");
    Ok(bytes)
}

pub fn make_private_directory(path: &Path) -> anyhow::Result<()> {
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot make the directory {path:?}"))
}
