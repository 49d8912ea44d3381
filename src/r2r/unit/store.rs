//! A unit's tags and their values, and who may change which.

use bytes::Bytes;
use rustc_hash::FxHashMap;

use crate::r2r::exchange::answer_retrieve;
use crate::r2r::login::Description;
use crate::r2r::profile::{DEFAULT_RESEND_LIMIT, TagKind};
use crate::r2r::{Field, Reason, Refusal, Serial, Tag, tag};

const MAX_STORE_BYTES: usize = 128 << 20;

#[derive(Default)]
pub struct TagStore {
    values: FxHashMap<Tag, Bytes>,
    bytes: usize,
}

impl TagStore {
    pub(in crate::r2r) fn with_parameters(
        serial: Serial,
        description: &Description,
    ) -> Result<TagStore, Refusal> {
        let mut store = TagStore::default();
        store.set(&description.fields())?;
        store.set(&[cleared(tag::RESEND_LIMIT)])?;
        store.insert(tag::SERIAL, serial.to_string().into());
        Ok(store)
    }

    pub fn get(&self, tag: Tag) -> Option<&Bytes> {
        self.values.get(&tag)
    }

    /// Stores all the fields, or none.
    pub fn set(&mut self, fields: &[Field]) -> Result<(), Refusal> {
        self.check(fields)?;
        fields.iter().for_each(|field| self.insert(field.tag, field.value.clone()));
        Ok(())
    }

    /// Removes all the tags, or none. A tag with no value is already as asked.
    pub fn delete(&mut self, tags: &[Tag]) -> Result<(), Refusal> {
        check_deletable(tags)?;
        for tag in tags {
            self.bytes -= self.values.remove(tag).map_or(0, |value| value.len());
        }
        Ok(())
    }

    /// Answers a retrieve. The time is not stored, since it moves.
    pub(in crate::r2r) fn answer(
        &self,
        asked: &[Field],
        unix_micros: Option<i64>,
    ) -> Result<Vec<Field>, Refusal> {
        answer_retrieve(asked, |tag| match tag {
            tag::TIME => unix_micros.map(|time| Field::time(time).value),
            _ => self.get(tag).cloned(),
        })
    }

    pub(super) fn check(&self, fields: &[Field]) -> Result<(), Refusal> {
        for Field { tag, value } in fields {
            let is_valid = match (*tag, tag.kind()) {
                (_, TagKind::Command | TagKind::Reserved) => {
                    return Err(Refusal::unsupported(*tag));
                }
                (tag::SERIAL | tag::ID | tag::TIME, _) => {
                    return Err(Refusal::denied(*tag, "is read-only"));
                }
                (tag::RESEND_LIMIT, _) => resend_limit(value).is_some(),
                (_, TagKind::Parameter) => {
                    Description::read(|wanted| (wanted == *tag).then_some(value)).is_some()
                }
                _ => true,
            };
            if !is_valid {
                let cause = format!("{tag} cannot be that value");
                return Err(Refusal::new(Reason::Malformed, &cause));
            }
        }
        let sizes: FxHashMap<_, _> = fields.iter().map(|f| (f.tag, f.value.len())).collect();
        let freed: usize = sizes.keys().filter_map(|&tag| self.get(tag)).map(Bytes::len).sum();
        if self.bytes - freed + sizes.values().sum::<usize>() > MAX_STORE_BYTES {
            return Err(Refusal::new(Reason::TooLarge, "the tag store holds 128 MiB; delete tags"));
        }
        Ok(())
    }

    pub(in crate::r2r) fn insert(&mut self, tag: Tag, value: Bytes) {
        self.bytes += value.len();
        self.bytes -= self.values.insert(tag, value).map_or(0, |old| old.len());
    }

    pub(super) fn description(&self) -> Description {
        Description::read(|tag| self.get(tag).map(|value| &value[..])).expect("checked when set")
    }

    pub(super) fn resend_limit(&self) -> Option<u8> {
        resend_limit(self.get(tag::RESEND_LIMIT)?)
    }
}

pub(super) fn check_deletable(tags: &[Tag]) -> Result<(), Refusal> {
    tags.iter().try_for_each(|&tag| Refusal::unless_data(tag, "is a parameter"))
}

/// A parameter whose content was deleted. Every unit must have the tag itself.
pub(super) fn cleared(tag: Tag) -> Field {
    match tag {
        tag::RESEND_LIMIT => Field::new(tag, DEFAULT_RESEND_LIMIT.to_string()),
        _ => Field::new(tag, Bytes::new()),
    }
}

fn resend_limit(value: &[u8]) -> Option<u8> {
    str::from_utf8(value).ok()?.trim().parse().ok()
}
