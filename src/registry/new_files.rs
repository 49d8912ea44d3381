//! Secrets are written to new files before they are enrolled, and must not outlive a failure.

use std::fs;
use std::path::PathBuf;

use super::error::Result;

/// Runs `work`, which lists each file that it has made. If it fails, removes those.
pub fn remove_on_failure(work: impl FnOnce(&mut Vec<PathBuf>) -> Result<()>) -> Result<()> {
    let mut made = Vec::new();
    // A file that stays behind holds a secret that lets no one in.
    work(&mut made).inspect_err(|_| made.iter().for_each(|path| drop(fs::remove_file(path))))
}
