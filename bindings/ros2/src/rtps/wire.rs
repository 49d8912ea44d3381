//! Messages and submessages, as section 9.4 lays them out. Both byte orders are read, and
//! little-endian is written.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use bytes::{BufMut, Bytes};

use super::{EntityId, Guid, Prefix, Sample, SampleId};

pub const VERSION: [u8; 2] = [2, 3];
/// The number for an implementation that has none of its own.
pub const VENDOR: [u8; 2] = [0, 0];
pub const ANY_READER: EntityId = [0; 4];
/// The most numbers that a set spans.
pub const SET_SPAN: i64 = 256;
/// Larger numbers are refused, so that sums of them cannot overflow.
const MAX_NUMBER: i64 = 1 << 60;

const PAD: u8 = 0x01;
const ACKNACK: u8 = 0x06;
const HEARTBEAT: u8 = 0x07;
const GAP: u8 = 0x08;
const INFO_TS: u8 = 0x09;
const INFO_DST: u8 = 0x0e;
const NACK_FRAG: u8 = 0x12;
const DATA: u8 = 0x15;
const DATA_FRAG: u8 = 0x16;

const LITTLE_ENDIAN: u8 = 0x01;
const FINAL: u8 = 0x02;
const INLINE_QOS: u8 = 0x02;
const HAS_DATA: u8 = 0x04;

const PID_SENTINEL: u16 = 0x0001;
pub const PID_PARTICIPANT_GUID: u16 = 0x0050;
pub const PID_ENDPOINT_GUID: u16 = 0x005a;
pub const PID_KEY_HASH: u16 = 0x0070;
const PID_STATUS_INFO: u16 = 0x0071;
/// The standard's number, and the one that Fast DDS has long used.
const PIDS_RELATED_SAMPLE: [u16; 2] = [0x0083, 0x800f];

#[derive(Debug)]
pub struct Submessage<'a> {
    pub source: Prefix,
    pub reader: EntityId,
    pub writer: EntityId,
    pub body: Body<'a>,
}

#[derive(Debug)]
pub enum Body<'a> {
    Data(Sample),
    /// The sample has no payload yet.
    Fragments(Sample, Fragments<'a>),
    Heartbeat {
        first: i64,
        last: i64,
        is_final: bool,
    },
    /// Numbers that will never come.
    Gap(Range<i64>, Vec<i64>),
    AckNack {
        next: i64,
        missing: Vec<i64>,
        is_final: bool,
    },
    /// Fragments count from 1.
    NackFrag {
        number: i64,
        missing: Vec<i64>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Fragments<'a> {
    pub first: u32,
    pub count: u16,
    pub fragment_bytes: u16,
    pub sample_bytes: u32,
    pub bytes: &'a [u8],
}

/// Reads fields in one byte order.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub rest: &'a [u8],
    is_little: bool,
}

/// The sender, and what it has for `receiver`, up to the first submessage that is malformed.
pub fn parse(datagram: &[u8], receiver: Prefix) -> Option<(Prefix, Vec<Submessage<'_>>)> {
    let mut message = Fields { rest: datagram.strip_prefix(b"RTPS\x02")?, is_little: true };
    message.take(3)?;
    let (source, mut submessages) = (message.array()?, Vec::new());
    let (mut written, mut is_for_receiver) = (None, true);
    let mut parse_next = || {
        let [kind, flags] = message.array()?;
        message.is_little = flags & LITTLE_ENDIAN != 0;
        let length = match message.u16()? {
            0 if kind != PAD && kind != INFO_TS => message.rest.len(),
            length => length.into(),
        };
        let mut fields = Fields { rest: message.take(length)?, ..message };
        match kind {
            INFO_TS => written = fields.duration().map(|since| SystemTime::UNIX_EPOCH + since),
            INFO_DST => is_for_receiver = [receiver, [0; 12]].contains(&fields.array()?),
            _ if !is_for_receiver => {}
            DATA | DATA_FRAG => submessages.push(parse_data(source, kind, flags, written, fields)?),
            HEARTBEAT | GAP | ACKNACK | NACK_FRAG => {
                let (reader, writer) = (fields.array()?, fields.array()?);
                let body = parse_control(kind, flags & FINAL != 0, fields)?;
                submessages.push(Submessage { source, reader, writer, body });
            }
            _ => {}
        }
        Some(())
    };
    while parse_next().is_some() {}
    Some((source, submessages))
}

fn parse_control(kind: u8, is_final: bool, mut fields: Fields) -> Option<Body<'static>> {
    let number = fields.number()?;
    Some(match kind {
        HEARTBEAT => Body::Heartbeat { first: number, last: fields.number()?, is_final },
        ACKNACK => Body::AckNack { next: number, missing: fields.set(number)?, is_final },
        GAP => {
            let base = fields.number()?;
            Body::Gap(number..base, fields.set(base)?)
        }
        _ => {
            let base = fields.u32()?.into();
            Body::NackFrag { number, missing: fields.set(base)? }
        }
    })
}

fn parse_data<'a>(
    source: Prefix,
    kind: u8,
    flags: u8,
    written: Option<SystemTime>,
    mut fields: Fields<'a>,
) -> Option<Submessage<'a>> {
    fields.take(2)?;
    let fixed_bytes = fields.u16()?.into();
    let mut fixed = Fields { rest: fields.take(fixed_bytes)?, ..fields };
    let (reader, writer) = (fixed.array()?, fixed.array()?);
    let id = SampleId { writer: Guid { prefix: source, entity: writer }, number: fixed.number()? };
    let (mut sample, mut key, mut is_gone) =
        (Sample { id, written, ..Sample::default() }, None, false);
    while flags & INLINE_QOS != 0
        && let Some((id, mut value)) = fields.parameter()
    {
        match id {
            PID_KEY_HASH => key = value.guid(),
            PID_STATUS_INFO => is_gone = value.array::<4>()?[3] & 3 != 0,
            _ if PIDS_RELATED_SAMPLE.contains(&id) => {
                let writer = value.guid().filter(|&guid| guid != Guid::default());
                let number = value.number().unwrap_or_default();
                sample.related = writer.map(|writer| SampleId { writer, number });
            }
            _ => {}
        }
    }
    if is_gone {
        let is_key = |it: &(u16, _)| [PID_ENDPOINT_GUID, PID_PARTICIPANT_GUID].contains(&it.0);
        sample.disposes = key.or_else(|| parameters(fields.rest).find(is_key)?.1.guid());
    }
    let body = if kind == DATA_FRAG {
        let (first, count, fragment_bytes) = (fixed.u32()?, fixed.u16()?, fixed.u16()?);
        let (sample_bytes, bytes) = (fixed.u32()?, fields.rest);
        Body::Fragments(sample, Fragments { first, count, fragment_bytes, sample_bytes, bytes })
    } else {
        let payload = if flags & HAS_DATA != 0 { fields.rest } else { &[] };
        Body::Data(Sample { payload: Bytes::copy_from_slice(payload), ..sample })
    };
    Some(Submessage { source, reader, writer, body })
}

/// Those of a payload that is a parameter list.
pub fn parameters(payload: &[u8]) -> impl Iterator<Item = (u16, Fields<'_>)> {
    let mut list = match payload {
        [0, order @ (2 | 3), _, _, rest @ ..] => Fields { rest, is_little: *order == 3 },
        _ => Fields { rest: &[], is_little: true },
    };
    std::iter::from_fn(move || list.parameter())
}

impl<'a> Fields<'a> {
    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(if self.is_little { u16::from_le_bytes } else { u16::from_be_bytes })
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(if self.is_little { u32::from_le_bytes } else { u32::from_be_bytes })
    }

    pub fn guid(&mut self) -> Option<Guid> {
        Some(Guid { prefix: self.array()?, entity: self.array()? })
    }

    /// Seconds, and a binary fraction.
    pub fn duration(&mut self) -> Option<Duration> {
        let (seconds, fraction) = (self.u32()?, u64::from(self.u32()?));
        Some(Duration::new(seconds.into(), ((fraction * 1_000_000_000 + (1 << 31)) >> 32) as u32))
    }

    /// A string or a sequence of octets, less any closing zero.
    pub fn text(&mut self) -> Option<&'a str> {
        let length = self.u32()? as usize;
        Some(std::str::from_utf8(self.take(length)?).ok()?.trim_end_matches('\0'))
    }

    fn number(&mut self) -> Option<i64> {
        let number = (i64::from(self.u32()?) << 32) | i64::from(self.u32()?);
        (0..MAX_NUMBER).contains(&number).then_some(number)
    }

    fn set(&mut self, base: i64) -> Option<Vec<i64>> {
        let span = self.u32().map(i64::from).filter(|&span| span <= SET_SPAN)?;
        let mut members = Vec::new();
        for start in (0..span).step_by(32) {
            let word = self.u32()?;
            let bits = (0..32.min(span - start)).filter(|bit| (word << bit) >> 31 == 1);
            members.extend(bits.map(|bit| base + start + bit));
        }
        Some(members)
    }

    /// `None` at the end of the list.
    fn parameter(&mut self) -> Option<(u16, Fields<'a>)> {
        let (id, length) = (self.u16()?, self.u16()?);
        (id != PID_SENTINEL).then_some(())?;
        Some((id, Fields { rest: self.take(length.into())?, ..*self }))
    }
}

/// With no `receiver`, the message is for whoever gets it.
pub fn header(sender: Prefix, receiver: Option<Prefix>) -> Vec<u8> {
    let mut message = [b"RTPS", &VERSION[..], &VENDOR, &sender].concat();
    if let Some(receiver) = receiver {
        put_submessage(&mut message, INFO_DST, 0, &[&receiver]);
    }
    message
}

/// The whole sample, or with `fragment` only that one.
pub fn put_data(out: &mut Vec<u8>, reader: EntityId, sample: &Sample, fragment: Option<Fragments>) {
    if let Some(since) =
        sample.written.and_then(|it| it.duration_since(SystemTime::UNIX_EPOCH).ok())
    {
        put_submessage(out, INFO_TS, 0, &[&duration(since)]);
    }
    let mut fields = vec![0, 0, if fragment.is_some() { 28 } else { 16 }, 0];
    fields.extend([reader, sample.id.writer.entity].as_flattened());
    fields.extend(number(sample.id.number));
    if let Some(fragment) = fragment {
        fields.put_u32_le(fragment.first);
        fields.put_u16_le(fragment.count);
        fields.put_u16_le(fragment.fragment_bytes);
        fields.put_u32_le(fragment.sample_bytes);
    }
    let fixed_bytes = fields.len();
    if let Some(related) = sample.related {
        for id in PIDS_RELATED_SAMPLE {
            put_parameter(&mut fields, id, &[&related.writer.to_bytes(), &number(related.number)]);
        }
    }
    if let Some(key) = sample.disposes {
        put_parameter(&mut fields, PID_KEY_HASH, &[&key.to_bytes()]);
        put_parameter(&mut fields, PID_STATUS_INFO, &[&[0, 0, 0, 3]]);
    }
    let mut flags = 0;
    if fields.len() > fixed_bytes {
        put_sentinel(&mut fields);
        flags = INLINE_QOS;
    }
    match fragment {
        Some(fragment) => put_submessage(out, DATA_FRAG, flags, &[&fields, fragment.bytes]),
        None if sample.payload.is_empty() => put_submessage(out, DATA, flags, &[&fields]),
        None => put_submessage(out, DATA, flags | HAS_DATA, &[&fields, &sample.payload]),
    }
}

/// The reader and the writer that a submessage is between.
pub type Pair = [EntityId; 2];

pub fn put_heartbeat(out: &mut Vec<u8>, pair: Pair, held: Range<i64>, count: u32) {
    let (first, last) = (number(held.start), number(held.end - 1));
    put_submessage(out, HEARTBEAT, 0, &[pair.as_flattened(), &first, &last, &count.to_le_bytes()]);
}

pub fn put_gap(out: &mut Vec<u8>, pair: Pair, gap: Range<i64>) {
    let (start, end) = (number(gap.start), number(gap.end));
    put_submessage(out, GAP, 0, &[pair.as_flattened(), &start, &end, &set(0, &[])]);
}

pub fn put_acknack(
    out: &mut Vec<u8>,
    pair: Pair,
    (next, missing): (i64, &[i64]),
    count: u32,
    is_final: bool,
) {
    let parts = [pair.as_flattened(), &number(next), &set(next, missing), &count.to_le_bytes()];
    put_submessage(out, ACKNACK, if is_final { FINAL } else { 0 }, &parts);
}

pub fn put_nack_frag(out: &mut Vec<u8>, pair: Pair, sample: i64, missing: &[i64], count: u32) {
    let first = missing.first().copied().unwrap_or(1);
    let (base, set, count) =
        ((first as u32).to_le_bytes(), set(first, missing), count.to_le_bytes());
    put_submessage(out, NACK_FRAG, 0, &[pair.as_flattened(), &number(sample), &base, &set, &count]);
}

pub fn put_parameter(list: &mut Vec<u8>, id: u16, value: &[&[u8]]) {
    list.put_u16_le(id);
    put_padded(list, value);
}

pub fn put_sentinel(list: &mut Vec<u8>) {
    put_parameter(list, PID_SENTINEL, &[]);
}

pub fn duration(duration: Duration) -> [u8; 8] {
    let fraction = (u64::from(duration.subsec_nanos()) << 32) / 1_000_000_000;
    (fraction << 32 | duration.as_secs().min(u32::MAX.into())).to_le_bytes()
}

fn put_submessage(out: &mut Vec<u8>, kind: u8, flags: u8, parts: &[&[u8]]) {
    out.put_slice(&[kind, flags | LITTLE_ENDIAN]);
    put_padded(out, parts);
}

/// After their length, and up to a multiple of four.
fn put_padded(out: &mut Vec<u8>, parts: &[&[u8]]) {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    let padded = length.next_multiple_of(4);
    out.reserve(2 + padded);
    out.put_u16_le(padded.try_into().expect("larger samples go in fragments"));
    parts.iter().for_each(|part| out.put_slice(part));
    out.put_bytes(0, padded - length);
}

/// The high half comes first.
fn number(number: i64) -> [u8; 8] {
    number.rotate_left(32).to_le_bytes()
}

/// Of those `members` that it can span. They are in order.
fn set(base: i64, members: &[i64]) -> Vec<u8> {
    let (mut words, mut span) = ([0u32; SET_SPAN as usize / 32], 0);
    for bit in members.iter().map(|member| member - base).take_while(|&bit| bit < SET_SPAN) {
        words[bit as usize / 32] |= 1 << (31 - bit % 32);
        span = bit as u32 + 1;
    }
    let words = words.into_iter().take(span.div_ceil(32) as usize);
    std::iter::once(span).chain(words).flat_map(u32::to_le_bytes).collect()
}
