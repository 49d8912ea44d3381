//! Stored flows on the wire: confirmations for publishers, and the pages that readers are sent.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::control::{Refusal, RefusalCode, RequestId};
use super::frame::Codec;
use super::originals::Original;
use super::packed::{LENGTH_BYTES, Packed};
use super::qos::Schema;

pub const MAX_SUBSCRIPTION_NAME_BYTES: usize = 64;

/// The hub's disk has everything up to this position: a publisher's messages, or a named
/// subscription's acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Synced {
    pub position: u64,
}

/// Where a new reader starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReadFrom {
    #[default]
    Start,
    Now,
    UnixMicros(i64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReadRequest {
    pub request: RequestId,
    pub pattern: String,
    /// The subscription's name. Without one the hub remembers nothing of this reader.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<Arc<str>>,
    #[serde(default)]
    pub from: ReadFrom,
    /// After a reconnect: the last position that has come.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<u64>,
}

/// The first one gives the reader its feed. The next accepts it, with a position. Either may refuse,
/// and so may a later one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReadResponse {
    pub request: RequestId,
    /// The reader starts after this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReadProgress {
    /// The summed lengths of the feed's messages that the program has been given.
    pub bytes: u64,
    /// The program has finished with everything up to this position.
    pub finished: u64,
}

/// What is stored of a flow beside its messages.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub name: Arc<str>,
    pub publisher: Arc<str>,
    #[serde(default)]
    pub codec: Codec,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema: Option<Arc<Schema>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub originals: Vec<Original>,
}

/// The head of one message of a feed. The bytes of its runs follow it.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Page {
    /// The flows of earlier pages will be described again before they are used.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub forget: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flows: Vec<(u64, Arc<Description>)>,
    /// These come before the runs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<PageGap>,
    pub runs: Vec<PageRun>,
    /// The bytes are the feed's next message.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub detached: bool,
}

/// A flow's number, the position of the first message, how many there are, their age in
/// microseconds, and their bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageRun(pub u64, pub u64, pub u32, pub u64, pub u32);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageGap {
    pub flow: Arc<str>,
    /// That of the last missing message.
    pub position: u64,
    pub count: Option<u64>,
    /// As in FLOW_SKIP.
    pub reason: u8,
}

/// The length of a JSON head, the head, and then `parts`.
pub fn join<'a>(head: &impl Serialize, parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut message = vec![0; 4];
    serde_json::to_writer(&mut message, head).expect("its keys are strings");
    let length = message.len() as u32 - 4;
    message[..4].copy_from_slice(&length.to_be_bytes());
    parts.into_iter().for_each(|part| message.extend_from_slice(part));
    message
}

/// Undoes [`join`].
pub fn split<Head: serde::de::DeserializeOwned>(message: &Bytes) -> Option<(Head, Bytes)> {
    let (length, rest) = message.split_first_chunk()?;
    let head = rest.get(..u32::from_be_bytes(*length) as usize)?;
    Some((serde_json::from_slice(head).ok()?, message.slice(4 + head.len()..)))
}

/// Some consecutive messages of a run of `count`, as a run. A run of one is the message itself, and
/// any other is [`Packed`].
pub fn part_of_run(bytes: &[u8], count: u32, part: std::ops::Range<u32>) -> &[u8] {
    if part == (0..count) {
        return bytes;
    }
    let (mut rest, mut skipped, mut taken) = (Packed(bytes), 0..part.start, part.clone());
    rest.split_while(|_| skipped.next().is_some());
    let (packed, _) = rest.split_while(|_| taken.next().is_some());
    if part.len() == 1 { packed.get(LENGTH_BYTES..).unwrap_or_default() } else { packed }
}

/// For a hub that has not agreed on [`Feature::Stored`](super::features::Feature::Stored).
pub fn hub_is_too_old() -> Refusal {
    Refusal::new(RefusalCode::Incompatible, "the hub does not store flows; upgrade it")
}

pub fn check_subscription_name(name: &str) -> Result<(), String> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    match (1..=MAX_SUBSCRIPTION_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain) {
        true => Ok(()),
        false => Err(format!(
            "a subscription's name has 1 to {MAX_SUBSCRIPTION_NAME_BYTES} letters, digits, `-`, `_` \
             and `.`"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_has_these_bytes() {
        let page = Page { runs: vec![PageRun(1, 70, 1, 5, 2)], ..Page::default() };
        let message = Bytes::from(join(&page, [&b"hi"[..]]));
        assert_eq!(message, &b"\0\0\0\x17{\"runs\":[[1,70,1,5,2]]}hi"[..]);
        assert_eq!(split(&message), Some((page, "hi".into())));
        assert_eq!(split::<Page>(&message.slice(..20)), None);
    }

    #[test]
    fn a_part_of_one_message_has_no_length() {
        let run = b"\0\x01a\0\x02bc\0\0";
        assert_eq!(part_of_run(run, 3, 1..2), b"bc");
        assert_eq!(part_of_run(run, 3, 1..3), b"\0\x02bc\0\0");
        assert_eq!(part_of_run(b"alone", 1, 0..1), b"alone");
    }
}
