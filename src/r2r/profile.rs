//! Every value on the wire, and every limit that both ends rely on.
//!
//! Items marked "standard" come from the text of the standard. Its tables are lost, so all the
//! rest are ours; someone who holds them corrects this file and `docs/r2r.md`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

pub const VERSION: u8 = 1;

/// Standard: ten bits of node and fourteen of unit. Written as one decimal number.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Id(pub(super) [u8; 3]);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u16);

/// `sender` to `retransmissions` are the standard's fields.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub struct Header {
    pub version: u8,
    /// Of the whole message, this header included.
    pub length: U16,
    pub sender: Id,
    pub receiver: Id,
    pub sequence: u8,
    pub command: u8,
    pub status: U16,
    pub retransmissions: u8,
    /// Tells a resend from a new request, which one byte of sequence cannot.
    pub counter: U32,
    pub segment_index: U16,
    pub segment_count: U16,
}

pub const HEADER_BYTES: usize = size_of::<Header>();

/// Standard.
pub(super) const UNIT_BITS: u32 = 14;
/// Standard.
pub const MAX_UNIT_NUMBER: u16 = (1 << UNIT_BITS) - 1;
/// Standard.
pub(super) const MAX_NODE_NUMBER: u16 = 1023;
/// Standard.
pub(super) const SERIAL_BYTES: usize = 22;
pub const DEFAULT_NODE_NUMBER: u16 = 1;

/// Standard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Command {
    Create = 0x01,
    LogOut = 0x02,
    Transfer = 0x03,
    Retrieve = 0x04,
    Delete = 0x05,
}

/// Standard: added to a command to make its reply.
pub const REPLY: u8 = 0x80;

impl Command {
    pub const ALL: [Command; 5] =
        [Self::Create, Self::LogOut, Self::Transfer, Self::Retrieve, Self::Delete];

    /// What a unit needs to send this to another unit.
    pub fn needs(self) -> Permission {
        match self {
            Command::Create | Command::LogOut => Permission::None,
            Command::Retrieve => Permission::Read,
            Command::Transfer => Permission::Write,
            Command::Delete => Permission::Full,
        }
    }
}

/// Masks of the status field. The standard names the eight things, but not their places.
pub mod status {
    pub const ALARM: u16 = 0x8000;
    /// Terminal type: the creator is a node.
    pub const FROM_NODE: u16 = 0x4000;
    /// Communication type: the creator sent it over TCP.
    pub const OVER_TCP: u16 = 0x2000;
    /// Completeness: the message has one segment.
    pub const WHOLE: u16 = 0x1000;
    pub const PERMISSION: u16 = 0x0C00;
    pub const PRIORITY: u16 = 0x0300;
    /// A reply with it is a receipt for one segment; a request with it fetches one of the answer.
    pub const ACKNOWLEDGEMENT: u16 = 0x0080;
    /// A request without it is a probe: it is answered, but not acted on.
    pub const ENABLE: u16 = 0x0040;
    pub const RESERVED: u16 = 0x003F;
}

/// Each level includes those before it. Every level may talk to the node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Permission {
    None,
    Read,
    #[default]
    Write,
    Full,
}

impl Permission {
    pub const ALL: [Permission; 4] = [Self::None, Self::Read, Self::Write, Self::Full];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Bulk,
    #[default]
    Normal,
    High,
    Urgent,
}

impl Priority {
    pub const ALL: [Priority; 4] = [Self::Bulk, Self::Normal, Self::High, Self::Urgent];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cipher {
    /// The standard's default.
    #[default]
    TripleDes,
    AesGcm,
}

impl Cipher {
    pub const ALL: [Cipher; 2] = [Self::TripleDes, Self::AesGcm];

    /// What one key may seal in one direction: 8-byte blocks for 3DES, so that both directions
    /// together stay within 2^20, and messages for AES-GCM. A new key is issued at half of it.
    pub(super) const fn use_limit(self) -> u32 {
        match self {
            Cipher::TripleDes => 1 << 19,
            Cipher::AesGcm => 1 << 22,
        }
    }
}

/// The standard names the kinds, and says that there are six classes of function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagKind {
    Parameter,
    Function { class: u8 },
    Vendor,
    Command,
    Reserved,
}

impl Tag {
    pub fn kind(self) -> TagKind {
        match self.0 {
            0x0001..=0x0FFF => TagKind::Parameter,
            0x1000..=0x6FFF => TagKind::Function { class: (self.0 >> 12) as u8 },
            0xC000..=0xDFFF => TagKind::Vendor,
            0xE000..=0xEFFF => TagKind::Command,
            _ => TagKind::Reserved,
        }
    }
}

pub mod tag {
    use super::Tag;

    pub const SERIAL: Tag = Tag(0x0001);
    pub const NAME: Tag = Tag(0x0002);
    pub const MAKER: Tag = Tag(0x0003);
    pub const MODEL: Tag = Tag(0x0004);
    pub const SOFTWARE_VERSION: Tag = Tag(0x0005);
    pub const FUNCTIONS: Tag = Tag(0x0006);
    pub const ID: Tag = Tag(0x0007);
    pub const TIME: Tag = Tag(0x0008);
    pub const RESEND_LIMIT: Tag = Tag(0x0009);

    /// Standard.
    pub const PARTLY_ENCRYPTED: Tag = Tag(0xE001);
    /// Standard.
    pub const FULLY_ENCRYPTED: Tag = Tag(0xE002);
    pub const RESULT: Tag = Tag(0xE003);
    pub const MESSAGE_KEY: Tag = Tag(0xE004);
    pub const NONCE: Tag = Tag(0xE005);
    pub const CHALLENGE: Tag = Tag(0xE006);
    pub const PROOF: Tag = Tag(0xE007);
    pub const CIPHER: Tag = Tag(0xE008);
    pub const RUN: Tag = Tag(0xE009);
    pub const TERMS: Tag = Tag(0xE00A);
    /// In the answer to a retrieve: the tags that have no value.
    pub const MISSING: Tag = Tag(0xE00B);
    /// In the answer to a function query: the nodes whose units it leaves out.
    pub const SILENT_NODES: Tag = Tag(0xE00C);
    pub const FUNCTION_QUERY: Tag = Tag(0xE010);
    pub const UPGRADE: Tag = Tag(0xE011);
}

/// The first byte of [`tag::RESULT`], where it is not a [`Reason`].
pub mod result {
    pub const DONE: u8 = 0x00;
    pub const RECEIVED: u8 = 0x01;
    pub const CHALLENGE: u8 = 0x02;
}

/// The first byte of [`tag::UPGRADE`]. The package's SHA-256 follows, then the content.
pub mod upgrade {
    pub const PACKAGE: u8 = 0;
    pub const ADDRESS: u8 = 1;
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, thiserror::Error)]
#[repr(u8)]
pub enum Reason {
    #[error("permission denied")]
    PermissionDenied = 0x10,
    #[error("not logged in")]
    NotLoggedIn = 0x11,
    #[error("unknown receiver")]
    UnknownReceiver = 0x12,
    #[error("receiver offline")]
    ReceiverOffline = 0x13,
    #[error("decryption error")]
    DecryptionError = 0x14,
    #[error("malformed")]
    Malformed = 0x15,
    #[error("too large")]
    TooLarge = 0x16,
    #[error("unsupported tag")]
    UnsupportedTag = 0x17,
    #[error("node full")]
    NodeFull = 0x18,
    #[error("encryption required")]
    EncryptionRequired = 0x19,
    #[error("busy")]
    Busy = 0x1A,
    #[error("the receiver no longer remembers the request")]
    Forgotten = 0x1B,
    #[error("storage failed")]
    StorageFailed = 0x1C,
    #[error("checksum mismatch")]
    ChecksumMismatch = 0x1D,
    #[error("unable to comply")]
    Unable = 0x1E,
}

/// One message on either transport, since a sender cannot know which one its receiver uses.
pub(super) const MAX_WIRE_BYTES: usize = crate::net::BASE_DATAGRAM_BYTES;
/// The most that an envelope adds: its tag and length, key number, counter, IV, inner tag count,
/// padding and MAC.
pub(super) const MAX_ENVELOPE_BYTES: usize = 4 + 4 + 4 + 8 + 1 + 8 + MAC_BYTES;
/// The TLVs of one segment, so that it fits whichever cipher the node seals it with.
pub(super) const SEGMENT_BYTES: usize = MAX_WIRE_BYTES - HEADER_BYTES - 1 - MAX_ENVELOPE_BYTES;
pub const MAX_PACKAGE_BYTES: usize = 64 << 20;
/// The values of a split message: a package, and room to describe it.
pub const MAX_MESSAGE_BYTES: usize = MAX_PACKAGE_BYTES + 4096;
pub(super) const MAX_MESSAGE_FIELDS: usize = 4096;
/// The values of a message to the node, which has to fit a flow message as JSON.
pub const MAX_BRIDGED_BYTES: usize = 256 << 10;
pub(super) const MAX_DETAIL_BYTES: usize = 200;
/// Each of name, maker, model and software version.
pub(super) const MAX_TEXT_BYTES: usize = 64;
pub(super) const MAX_FUNCTION_BYTES: usize = 48;
pub(super) const MAX_FUNCTIONS: usize = 64;

pub(super) const SECRET_BYTES: usize = 32;
pub const KEY_BYTES: usize = 32;
pub(super) const MAC_BYTES: usize = 16;
pub(super) const NONCE_BYTES: usize = 16;
pub const CHALLENGE_BYTES: usize = 24;
pub(super) const REPLAY_WINDOW: u32 = 1024;

/// The `info` of each HKDF-SHA256 expansion.
pub(super) mod label {
    pub const PROOF: &[u8] = b"r2r proof";
    pub const WRAP: &[u8] = b"r2r wrap";
    pub const TO_NODE: &[u8] = b"r2r to node";
    pub const TO_UNIT: &[u8] = b"r2r to unit";
}

/// Unanswered segments of one request.
pub(super) const SEGMENT_WINDOW: usize = 32;
/// How far past the first missing segment a receiver takes others.
pub(super) const SEGMENT_SPAN: usize = 1024;
/// Requests under way from one sender to one receiver.
pub(super) const CONCURRENT_REQUESTS: usize = 32;
/// How many requests may start while an earlier one to that receiver makes no progress. With
/// [`CONCURRENT_REQUESTS`] it stays below [`REMEMBERED_REQUESTS`].
pub(super) const MAX_OVERTAKES: usize = 64;
/// Answers that a receiver keeps for each sender.
pub(super) const REMEMBERED_REQUESTS: usize = 128;
/// A counter up to this far behind a forgotten one is refused. Further back, it has wrapped.
pub(super) const STALE_COUNTER_SPAN: u32 = 1 << 24;
pub(super) const DEFAULT_RESEND_LIMIT: u8 = 16;

pub(super) const FIRST_RESEND_AFTER: Duration = Duration::from_millis(200);
/// A sender gives up after this long without progress, whatever its resend limit.
pub(super) const STALL_LIMIT: Duration = Duration::from_secs(60);
/// Longer than `STALL_LIMIT`, so that no resend outlives the memory of its answer.
pub const REMEMBER_FOR: Duration = Duration::from_secs(120);
/// How long a receiver may take over one request, such as an upgrade.
pub(super) const WORK_LIMIT: Duration = Duration::from_secs(600);
pub const CHALLENGE_LIFETIME: Duration = Duration::from_secs(10);
/// How long a replaced key still opens messages, and a unit has to take up a new one.
pub(super) const KEY_GRACE: Duration = Duration::from_secs(30);
