//! The checksum at the end of a backup. SQLite checks its structure, but not what a row holds.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ring::digest::{Context, Digest, SHA256, SHA256_OUTPUT_LEN};

/// Comes before the digest. SQLite ignores both, since they lie past its last page.
const LABEL: &[u8] = b"flowhub sha-256\n";
pub const TRAILER_BYTES: usize = LABEL.len() + SHA256_OUTPUT_LEN;
const CHUNK_BYTES: usize = 64 << 10;

pub fn append(file: &File) -> io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all_at(&[LABEL, digest_of(file, length)?.as_ref()].concat(), length)
}

/// Takes the checksum off, and is false if it does not match. A file with none is left as it is.
pub fn strip(file: &File) -> io::Result<bool> {
    let Some(length) = file.metadata()?.len().checked_sub(TRAILER_BYTES as u64) else {
        return Ok(true);
    };
    let mut trailer = [0; TRAILER_BYTES];
    file.read_exact_at(&mut trailer, length)?;
    let Some(expected) = trailer.strip_prefix(LABEL) else { return Ok(true) };
    file.set_len(length)?;
    Ok(digest_of(file, length)?.as_ref() == expected)
}

fn digest_of(file: &File, length: u64) -> io::Result<Digest> {
    let (mut digest, mut buffer) = (Context::new(&SHA256), vec![0; CHUNK_BYTES]);
    for offset in (0..length).step_by(CHUNK_BYTES) {
        let chunk = &mut buffer[..(length - offset).min(CHUNK_BYTES as u64) as usize];
        file.read_exact_at(chunk, offset)?;
        digest.update(chunk);
    }
    Ok(digest.finish())
}
