//! Cuts fields into segments, and puts them together again.

use rustc_hash::FxHashMap;

use super::{Field, Protection};
use crate::r2r::profile::{
    MAX_MESSAGE_BYTES, MAX_MESSAGE_FIELDS, MAX_WIRE_BYTES, SEGMENT_BYTES, SEGMENT_SPAN,
};
use crate::r2r::wire::{Header, Message, TLV_HEAD_BYTES, Writer};
use crate::r2r::{Reason, Tag, tag};

/// One short of what a tag count holds, which leaves room for the envelope.
const SEGMENT_TLVS: usize = 254;

/// Fields, and where each of their segments starts. Any segment can be written at any time.
pub struct Split {
    fields: Vec<Field>,
    protection: Protection,
    later_starts: Vec<Position>,
}

#[derive(Clone, Copy, Default)]
struct Position {
    field: usize,
    offset: usize,
}

impl Split {
    pub fn new(fields: Vec<Field>, protection: Protection) -> Result<Split, Reason> {
        let mut split = Split { fields, protection, later_starts: Vec::new() };
        if split.value_bytes() > MAX_MESSAGE_BYTES || split.fields.len() > MAX_MESSAGE_FIELDS {
            return Err(Reason::TooLarge);
        }
        let mut position = Position::default();
        loop {
            pieces(&split.fields, &mut position).for_each(drop);
            if position.field == split.fields.len() {
                return Ok(split);
            }
            split.later_starts.push(position);
        }
    }

    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// Moves on the time that the first field holds, if it holds one.
    pub fn advance_time(&mut self, micros: i64) {
        if let Some(Field { tag: tag::TIME, value }) = self.fields.first()
            && let Ok(bytes) = value[..].try_into()
        {
            self.fields[0] = Field::time(i64::from_be_bytes(bytes).saturating_add(micros));
        }
    }

    pub fn value_bytes(&self) -> usize {
        self.fields.iter().map(|field| field.value.len()).sum()
    }

    pub fn count(&self) -> u16 {
        u16::try_from(self.later_starts.len() + 1).expect("the size limits keep the count low")
    }

    /// One segment, as a plain or open message.
    pub fn write(&self, mut header: Header, index: u16) -> Vec<u8> {
        header.set_segment(index, self.count());
        let mut position = match index {
            0 => Position::default(),
            _ => self.later_starts[usize::from(index) - 1],
        };
        let mut envelope = match self.protection {
            Protection::Plain => None,
            Protection::Partial { clear_fields } => Some((clear_fields, tag::PARTLY_ENCRYPTED)),
            Protection::Full => Some((0, tag::FULLY_ENCRYPTED)),
        };
        let mut writer = match self.later_starts.is_empty() {
            true => Writer::new(&header),
            false => Writer::reusing(Vec::with_capacity(MAX_WIRE_BYTES), &header),
        };
        for (field, piece) in pieces(&self.fields, &mut position) {
            if let Some((_, tag)) = envelope.take_if(|(first, _)| field >= *first) {
                writer = writer.envelope(tag);
            }
            writer = writer.field(self.fields[field].tag, piece);
        }
        // An envelope with nothing in it still authenticates the segment.
        if let Some((_, tag)) = envelope {
            writer = writer.envelope(tag);
        }
        writer.finish()
    }
}

/// The TLVs of the segment at `position`, each with its field's index.
fn pieces<'a>(
    fields: &'a [Field],
    position: &mut Position,
) -> impl Iterator<Item = (usize, &'a [u8])> {
    let mut room = SEGMENT_BYTES;
    let next = move || {
        let index = position.field;
        let rest = &fields.get(index)?.value[position.offset..];
        room = room.checked_sub(TLV_HEAD_BYTES).filter(|&room| room > 0)?;
        let piece = &rest[..rest.len().min(room)];
        room -= piece.len();
        *position = if piece.len() == rest.len() {
            Position { field: index + 1, offset: 0 }
        } else {
            Position { field: index, offset: position.offset + piece.len() }
        };
        Some((index, piece))
    };
    std::iter::from_fn(next).take(SEGMENT_TLVS)
}

/// A message being received. Its memory follows what has arrived, not what was announced.
#[derive(Default)]
pub struct Assembly {
    count: u16,
    /// The first segment that is missing.
    next: u16,
    early: FxHashMap<u16, Vec<u8>>,
    early_bytes: usize,
    fields: Vec<(Tag, Vec<u8>)>,
    value_bytes: usize,
}

impl Assembly {
    pub fn new(count: u16) -> Assembly {
        Assembly { count, ..Assembly::default() }
    }

    pub fn count(&self) -> u16 {
        self.count
    }

    pub fn is_complete(&self) -> bool {
        self.next == self.count
    }

    pub fn held_bytes(&self) -> usize {
        self.value_bytes + self.early_bytes + self.fields.len() * size_of::<(Tag, Vec<u8>)>()
    }

    /// Whether a segment belongs to a message of this shape, and is not too far ahead.
    pub fn fits(&self, header: &Header) -> bool {
        header.segment_count == self.count
            && usize::from(header.segment_index.get()) < usize::from(self.next) + SEGMENT_SPAN
    }

    /// Takes a segment that [`fits`](Assembly::fits). A repeat changes nothing.
    pub fn add(&mut self, segment: &Message, max_bytes: usize) -> Result<(), Reason> {
        let index = segment.header.segment_index.get();
        if index == self.next {
            self.append(segment);
            while let Some(bytes) = self.early.remove(&self.next) {
                self.early_bytes -= bytes.len();
                self.append(&Message::parse(&bytes).expect("it was parsed on arrival"));
            }
        } else if index > self.next && !self.early.contains_key(&index) {
            self.early_bytes += segment.bytes().len();
            self.early.insert(index, segment.bytes().to_vec());
        }
        if self.value_bytes > max_bytes || self.fields.len() > MAX_MESSAGE_FIELDS {
            return Err(Reason::TooLarge);
        }
        Ok(())
    }

    pub fn take_fields(&mut self) -> Vec<Field> {
        let exact = |value: Vec<u8>| value.into_boxed_slice();
        self.fields.drain(..).map(|(tag, value)| Field::new(tag, exact(value))).collect()
    }

    fn append(&mut self, segment: &Message) {
        self.next += 1;
        for (tag, piece) in segment.fields() {
            self.value_bytes += piece.len();
            match self.fields.last_mut() {
                Some((last, value)) if *last == tag => value.extend_from_slice(piece),
                _ => self.fields.push((tag, piece.to_vec())),
            }
        }
    }
}
