//! The files of a directory: those that rosbag2's `metadata.yaml` lists, or else all recordings.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::{ReadError, yaml};

const METADATA_FILE: &str = "metadata.yaml";
const MOST_METADATA_BYTES: u64 = 16 << 20;
const ENDINGS: [&str; 4] = [".mcap", ".mcap.zstd", ".db3", ".db3.zstd"];

/// What rosbag2 says of a bag, beside its files or inside them.
pub struct BagMetadata {
    files: Vec<String>,
    pub compresses_messages: bool,
}

impl BagMetadata {
    pub fn parse(text: &str) -> Result<BagMetadata, yaml_rust2::ScanError> {
        let scalars = yaml::scalars(text)?;
        let is_by_message = |mode: &str| mode.eq_ignore_ascii_case("message");
        let compresses_messages = yaml::values(&scalars, "compression_mode").any(is_by_message);
        let files = yaml::values(&scalars, "relative_file_paths").map(String::from).collect();
        Ok(BagMetadata { files, compresses_messages })
    }

    /// `None` if the directory has none, as after a crash, or has a file of that name for another purpose.
    fn of(directory: &Path) -> Result<Option<BagMetadata>, ReadError> {
        let (path, mut text) = (directory.join(METADATA_FILE), String::new());
        let read = std::fs::File::open(&path)
            .and_then(|file| file.take(MOST_METADATA_BYTES + 1).read_to_string(&mut text));
        match read {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(ReadError::Io { path, cause }),
            Ok(_) if !text.contains("rosbag2_bagfile_information") => Ok(None),
            Ok(bytes) if bytes as u64 > MOST_METADATA_BYTES => {
                Err(ReadError::unusable(&path, "is over the limit of 16 MiB"))
            }
            Ok(_) => BagMetadata::parse(&text)
                .map(Some)
                .map_err(|error| ReadError::unusable(&path, format!("is not valid YAML: {error}"))),
        }
    }
}

/// The files that `path` stands for, and what its directory says of them.
pub fn files(path: &Path) -> Result<(Vec<PathBuf>, Option<BagMetadata>), ReadError> {
    let directory = match path.file_name() {
        Some(name) if name == METADATA_FILE && path.is_file() => {
            crate::identity::private_file::directory_of(path)
        }
        _ if path.is_dir() => path,
        _ => return Ok((vec![path.into()], None)),
    };
    // Early releases put the directory's own name in front of each file's.
    let beside =
        |listed: &String| directory.join(Path::new(listed).file_name().unwrap_or_default());
    let bag = BagMetadata::of(directory)?;
    let listed = bag.as_ref().map(|bag| Vec::from_iter(bag.files.iter().map(beside)));
    if let Some(listed) = listed.filter(|listed| !listed.is_empty()) {
        return Ok((listed, bag));
    }
    let entries =
        directory.read_dir().and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let mut found: Vec<PathBuf> =
        entries.map_err(|cause| ReadError::Io { path: directory.into(), cause })?;
    found.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        // rosbag2's own player leaves an unpacked copy beside a compressed file.
        let is_unpacked = name.ends_with(".zstd") && file.with_extension("").exists();
        ENDINGS.iter().any(|ending| name.ends_with(ending))
            && !name.starts_with('.')
            && !is_unpacked
    });
    // Numbers of fewer digits come first.
    found.sort_by_cached_key(|file| (file.as_os_str().len(), file.clone()));
    match found.is_empty() {
        true => {
            Err(ReadError::unusable(directory, "is a directory with no .mcap or .db3 file in it"))
        }
        false => Ok((found, bag)),
    }
}
