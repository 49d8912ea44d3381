//! A file's first record. Whether a recording is a ROS 2 bag shows only as its flows come, so the
//! header is written again when that changes.

use mcap::records::op;

use super::{LIBRARY, ros2};

pub struct Header {
    is_ros2: bool,
    /// False for a pipe, and once the file has a flow that is not of ROS 2.
    may_change: bool,
    /// Of all that follows it.
    checksum: crc32fast::Hasher,
}

impl Header {
    pub fn new(is_ros2: bool, may_change: bool) -> Header {
        Header { is_ros2, may_change, checksum: crc32fast::Hasher::new() }
    }

    /// The profile and the library, which together have the same length either way.
    pub fn texts(is_ros2: bool) -> [String; 2] {
        let profile = if is_ros2 { ros2::PROFILE } else { "" };
        let padding = ros2::PROFILE.len() - profile.len();
        [profile.into(), format!("{LIBRARY} {}{:padding$}", env!("CARGO_PKG_VERSION"), "")]
    }

    /// True if a flow of this kind changes the profile.
    pub fn admit(&mut self, is_ros2: bool) -> bool {
        let has_changed =
            self.may_change && std::mem::replace(&mut self.is_ros2, is_ros2) != is_ros2;
        self.may_change &= is_ros2;
        has_changed
    }

    /// With the magic before it.
    pub fn bytes(&self) -> Vec<u8> {
        let counted = |text: String| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
        let body = Header::texts(self.is_ros2).map(counted).concat();
        [mcap::MAGIC, &[op::HEADER], &(body.len() as u64).to_le_bytes(), &body].concat()
    }

    pub fn follow_with(&mut self, records: &[u8]) {
        self.checksum.update(records);
    }

    /// Of the whole file so far.
    pub fn data_checksum(&self) -> u32 {
        let mut all = crc32fast::Hasher::new();
        all.update(&self.bytes());
        all.combine(&self.checksum);
        all.finalize()
    }
}
