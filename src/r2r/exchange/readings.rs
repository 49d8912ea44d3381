//! The answer to a retrieve: one field for each tag that was asked for, with or without a value.
//!
//! If a tag has no value the result is a failure, so that no requester takes it for an empty one.
//! The list of such tags and all the fields follow that result.

use std::collections::HashSet;

use bytes::Bytes;

use super::{Field, Refusal, RequestError};
use crate::r2r::profile::TagKind;
use crate::r2r::{Reason, Tag, tag};

/// What a retrieve found for one tag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    pub tag: Tag,
    pub value: Option<Bytes>,
}

impl Reading {
    /// One for each tag of a retrieve, in order, whether or not all have values.
    pub fn all(outcome: Result<Vec<Field>, RequestError>) -> Result<Vec<Reading>, RequestError> {
        let (missing, fields) = match &outcome {
            Ok(fields) => (HashSet::new(), &fields[..]),
            Err(error @ RequestError::Refused(refusal)) => match refusal.rest.split_first() {
                Some((Field { tag: tag::MISSING, value }, fields)) => {
                    let tags = value.as_chunks().0.iter().map(|&tag| Tag(u16::from_be_bytes(tag)));
                    (tags.collect(), fields)
                }
                _ => return Err(error.clone()),
            },
            Err(error) => return Err(error.clone()),
        };
        let reading = |Field { tag, value }: &Field| Reading {
            tag: *tag,
            value: (!missing.contains(tag)).then(|| value.clone()),
        };
        Ok(fields.iter().map(reading).collect())
    }
}

pub fn answer_retrieve(
    asked: &[Field],
    read: impl Fn(Tag) -> Option<Bytes>,
) -> Result<Vec<Field>, Refusal> {
    // In an answer, a command tag would be taken for a part of the protocol.
    if let Some(field) = asked.iter().find(|field| field.tag.kind() == TagKind::Command) {
        return Err(Refusal::unsupported(field.tag));
    }
    let (mut fields, mut missing) = (Vec::new(), Vec::new());
    for &Field { tag, .. } in asked {
        let value = read(tag);
        missing.extend(value.is_none().then_some(tag));
        fields.push(Field::new(tag, value.unwrap_or_default()));
    }
    if missing.is_empty() {
        return Ok(fields);
    }
    let list: Vec<u8> = missing.iter().flat_map(|tag| tag.0.to_be_bytes()).collect();
    fields.insert(0, Field::new(tag::MISSING, list));
    let names: Vec<_> = missing.iter().map(Tag::to_string).collect();
    Err(Refusal { rest: fields, ..Refusal::new(Reason::UnsupportedTag, &names.join(", ")) })
}

/// Refuses an answer that leaves out a tag, or has one that was not asked for.
pub(super) fn check_answer(asked: &[Field], answer: &[Field]) -> Result<(), Refusal> {
    if asked.iter().map(|field| field.tag).eq(answer.iter().map(|field| field.tag)) {
        return Ok(());
    }
    Err(Refusal::new(Reason::Malformed, "the answer's tags are not those that were asked for"))
}
