//! Small files that hold secrets: mode 0600, and whole or absent after a crash.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use tempfile::NamedTempFile;

const MAX_BYTES: u64 = 64 << 10;

pub(crate) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it is larger than 64 KiB"));
    }
    let text = String::from_utf8(bytes)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Fails with `AlreadyExists` if anything is at `path`, even a dangling link.
pub(crate) fn create(path: &Path, text: &str) -> io::Result<()> {
    stage(path, text.as_bytes())?.persist_noclobber(path).map_err(|failure| failure.error)?;
    sync_directory(path)
}

/// A power cut leaves the old file or the new one, whole.
pub(crate) fn replace(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    stage(path, content.as_ref())?.persist(path).map_err(|failure| failure.error)?;
    sync_directory(path)
}

/// As [`replace`], and keeps the owner and mode, so that sudo locks no program out of its file.
pub(crate) fn update(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    let (old, staged) = (path.metadata()?, stage(path, content.as_ref())?);
    fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
    staged.as_file().set_permissions(old.permissions())?;
    staged.as_file().sync_all()?;
    staged.persist(path).map_err(|failure| failure.error)?;
    sync_directory(path)
}

fn stage(path: &Path, content: &[u8]) -> io::Result<NamedTempFile> {
    // The full error would name the temporary file, which means nothing to the reader.
    let mut file = NamedTempFile::new_in(directory_of(path)).map_err(|error| error.kind())?;
    file.as_file_mut().write_all(content)?;
    file.as_file().sync_all()?;
    Ok(file)
}

fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(directory_of(path))?.sync_all()
}

pub(crate) fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
