//! One message, read in place and written in one pass.
//!
//! Between [`cipher`](super::cipher) opening a message and sealing it again it is *open*: laid out
//! as on the wire, but with a plain body as the value of its envelope (tag 0xE001 or 0xE002).

use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use super::drops::DropReason::{self, Malformed};
pub use super::profile::Header;
use super::profile::{HEADER_BYTES, REPLY, VERSION, status, tag};
use super::{Command, Id, Permission, Priority, Reason, Tag};

/// A tag and a length.
pub(super) const TLV_HEAD_BYTES: usize = 4;
/// A plain reply that holds only a result.
pub(super) const RESULT_BYTES: usize = HEADER_BYTES + 1 + TLV_HEAD_BYTES + 1;

impl Header {
    /// An enabled request of one segment.
    pub fn request(sender: Id, receiver: Id, command: Command, counter: u32) -> Header {
        let mut header = Header {
            version: VERSION,
            length: 0.into(),
            sender,
            receiver,
            sequence: counter as u8,
            command: command as u8,
            status: (status::WHOLE | status::ENABLE).into(),
            retransmissions: 0,
            counter: counter.into(),
            segment_index: 0.into(),
            segment_count: 1.into(),
        };
        header.set(status::FROM_NODE, sender.is_node());
        header.set_priority(Priority::Normal);
        header
    }

    /// The header of `sender`'s one-segment reply to this request.
    pub fn reply(&self, sender: Id) -> Header {
        let echoed = self.status.get() & (status::PRIORITY | status::ENABLE);
        let mut header = Header {
            sender,
            receiver: self.sender,
            command: self.command | REPLY,
            status: echoed.into(),
            ..*self
        };
        header.set(status::FROM_NODE, sender.is_node());
        header.set_segment(0, 1);
        header
    }

    /// The header alone, with nothing but its version checked.
    #[inline]
    pub fn peek(bytes: &[u8]) -> Result<&Header, DropReason> {
        match Header::ref_from_prefix(bytes) {
            Ok((header, _)) if header.version == VERSION => Ok(header),
            _ => Err(Malformed),
        }
    }

    /// The header of a message that this program wrote or has parsed.
    pub fn of_mut(message: &mut [u8]) -> &mut Header {
        Header::mut_from_prefix(message).expect("a message has a header").0
    }

    #[inline]
    pub fn is_reply(&self) -> bool {
        self.command & REPLY != 0
    }

    pub(super) fn is_known_request(&self) -> bool {
        Command::ALL.iter().any(|&command| command as u8 == self.command)
    }

    /// Whether any bit of a [`status`] mask is set.
    #[inline]
    pub fn has(&self, mask: u16) -> bool {
        self.status.get() & mask != 0
    }

    pub fn set(&mut self, mask: u16, on: bool) {
        self.set_bits(mask, if on { u16::MAX } else { 0 });
    }

    #[inline]
    pub fn permission(&self) -> Permission {
        Permission::ALL[self.bits(status::PERMISSION)]
    }

    pub fn set_permission(&mut self, permission: Permission) {
        self.set_bits(status::PERMISSION, permission as u16);
    }

    #[inline]
    pub fn priority(&self) -> Priority {
        Priority::ALL[self.bits(status::PRIORITY)]
    }

    pub(super) fn set_priority(&mut self, priority: Priority) {
        self.set_bits(status::PRIORITY, priority as u16);
    }

    pub fn set_segment(&mut self, index: u16, count: u16) {
        self.segment_index = index.into();
        self.segment_count = count.into();
        self.set(status::WHOLE, count == 1);
    }

    /// Marks this as a resend, which raises its priority by one level each time.
    pub(super) fn set_resends(&mut self, resends: u8) {
        self.retransmissions = resends;
        let raised = self.priority() as usize + usize::from(resends);
        self.set_priority(Priority::ALL.get(raised).copied().unwrap_or(Priority::Urgent));
    }

    /// Records the transport on which the creator sends this.
    pub(super) fn set_over_tcp(&mut self, over_tcp: bool) {
        self.set(status::OVER_TCP, over_tcp);
        if over_tcp {
            self.retransmissions = 0;
        }
    }

    /// Whether the network should send it first. Resent bulk data never is.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.has(status::WHOLE) && self.priority() == Priority::Urgent
    }

    #[inline]
    fn bits(&self, mask: u16) -> usize {
        usize::from((self.status.get() & mask) >> mask.trailing_zeros())
    }

    fn set_bits(&mut self, mask: u16, value: u16) {
        self.status = (self.status.get() & !mask | value << mask.trailing_zeros() & mask).into();
    }
}

/// A message whose header and TLV framing have been checked.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub header: &'a Header,
    pub command: Command,
    bytes: &'a [u8],
    envelope_at: Option<usize>,
}

impl<'a> Message<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Message<'a>, DropReason> {
        let header = Header::peek(bytes)?;
        let command = (Command::ALL.into_iter())
            .find(|&command| command as u8 == header.command & !REPLY)
            .ok_or(Malformed)?;
        let count = header.segment_count.get();
        if usize::from(header.length.get()) != bytes.len()
            || header.has(status::RESERVED)
            || header.has(status::FROM_NODE) != header.sender.is_node()
            || header.segment_index.get() >= count
            || header.has(status::WHOLE) != (count == 1)
        {
            return Err(Malformed);
        }
        let envelope_at = match &bytes[HEADER_BYTES..] {
            [] if header.command == Command::LogOut as u8 => None,
            body => check_body(body)?.map(|offset| HEADER_BYTES + offset),
        };
        Ok(Message { header, command, bytes, envelope_at })
    }

    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Where the envelope's value starts. It runs to the end of the message.
    #[inline]
    pub fn envelope_at(&self) -> Option<usize> {
        self.envelope_at
    }

    #[inline]
    pub fn is_encrypted(&self) -> bool {
        self.envelope_at.is_some()
    }

    /// The TLVs of a plain or open message in order, with the envelope's in its place.
    pub fn fields(&self) -> impl Iterator<Item = (Tag, &'a [u8])> + use<'a> {
        let (outer, inner) = match self.envelope_at {
            Some(at) => (&self.bytes[HEADER_BYTES..at - TLV_HEAD_BYTES], &self.bytes[at..]),
            None => (&self.bytes[HEADER_BYTES..], &[][..]),
        };
        [outer, inner].into_iter().flat_map(|body| {
            let mut rest = body.get(1..).unwrap_or_default();
            std::iter::from_fn(move || take_tlv(&mut rest))
        })
    }

    pub fn field(&self, tag: Tag) -> Option<&'a [u8]> {
        self.fields().find(|field| field.0 == tag).map(|field| field.1)
    }

    /// The code of the result that starts a reply.
    pub fn result(&self) -> Option<u8> {
        self.fields().next().filter(|field| field.0 == tag::RESULT)?.1.first().copied()
    }
}

impl Reason {
    pub fn from_code(code: u8) -> Option<Reason> {
        Reason::try_read_from_bytes(&[code]).ok()
    }

    /// What the sender of a dropped request is told. For the rest it hears nothing, and resends.
    pub(super) fn for_drop(reason: DropReason) -> Option<Reason> {
        use DropReason as Drop;
        Some(match reason {
            Drop::Malformed | Drop::CounterReused => Reason::Malformed,
            Drop::TooLarge => Reason::TooLarge,
            Drop::NotLoggedIn | Drop::ForgedSender => Reason::NotLoggedIn,
            Drop::PermissionDenied | Drop::PermissionRaised | Drop::LoginRefused => {
                Reason::PermissionDenied
            }
            Drop::EncryptionRequired => Reason::EncryptionRequired,
            Drop::DecryptionError => Reason::DecryptionError,
            Drop::UnknownReceiver | Drop::ForeignReceiver => Reason::UnknownReceiver,
            Drop::ReceiverOffline => Reason::ReceiverOffline,
            Drop::ReceiverBusy => Reason::Busy,
            Drop::Forgotten => Reason::Forgotten,
            Drop::NodeFull => Reason::NodeFull,
            _ => return None,
        })
    }
}

/// Checks a tag count and its TLVs, and gives the offset of the envelope's value if there is one.
#[inline]
pub(super) fn check_body(body: &[u8]) -> Result<Option<usize>, DropReason> {
    let (&count, mut rest) = body.split_first().ok_or(Malformed)?;
    let mut envelope_at = None;
    for number in 1..=count {
        let (tag, value) = take_tlv(&mut rest).ok_or(Malformed)?;
        if tag == tag::PARTLY_ENCRYPTED || tag == tag::FULLY_ENCRYPTED {
            if number != count || (tag == tag::FULLY_ENCRYPTED && count != 1) {
                return Err(Malformed);
            }
            envelope_at = Some(body.len() - value.len());
        }
    }
    if rest.is_empty() { Ok(envelope_at) } else { Err(Malformed) }
}

/// Where the envelope's value would start in a message that does not parse.
pub(super) fn find_envelope(message: &[u8]) -> Option<usize> {
    let mut rest = message.get(HEADER_BYTES + 1..)?;
    loop {
        let &[high, low, ..] = rest.first_chunk::<TLV_HEAD_BYTES>()?;
        if let tag::PARTLY_ENCRYPTED | tag::FULLY_ENCRYPTED = Tag(u16::from_be_bytes([high, low])) {
            return Some(message.len() - rest.len() + TLV_HEAD_BYTES);
        }
        take_tlv(&mut rest)?;
    }
}

#[inline]
fn take_tlv<'a>(rest: &mut &'a [u8]) -> Option<(Tag, &'a [u8])> {
    let (&[tag_high, tag_low, high, low], after) = rest.split_first_chunk()?;
    let (value, after) = after.split_at_checked(u16::from_be_bytes([high, low]).into())?;
    *rest = after;
    Some((Tag(u16::from_be_bytes([tag_high, tag_low])), value))
}

/// Writes the message's length, and that of the envelope that ends it.
pub(super) fn set_lengths(message: &mut [u8], envelope_at: Option<usize>) {
    let length = u16::try_from(message.len()).expect("callers split long messages");
    Header::of_mut(message).length = length.into();
    if let Some(at) = envelope_at {
        message[at - 2..at].copy_from_slice(&(length - at as u16).to_be_bytes());
    }
}

/// Builds a plain or open message of one segment.
pub struct Writer {
    bytes: Vec<u8>,
    envelope_at: Option<usize>,
}

impl Writer {
    pub fn new(header: &Header) -> Writer {
        Writer::reusing(Vec::with_capacity(128), header)
    }

    pub(super) fn reusing(mut bytes: Vec<u8>, header: &Header) -> Writer {
        bytes.clear();
        bytes.extend_from_slice(header.as_bytes());
        bytes.push(0);
        Writer { bytes, envelope_at: None }
    }

    pub fn field(mut self, tag: Tag, value: &[u8]) -> Writer {
        let length = u16::try_from(value.len()).expect("callers split long values");
        self.bytes[self.envelope_at.unwrap_or(HEADER_BYTES)] += 1;
        self.bytes.extend_from_slice(&tag.0.to_be_bytes());
        self.bytes.extend_from_slice(&length.to_be_bytes());
        self.bytes.extend_from_slice(value);
        self
    }

    /// Starts the envelope, which takes all further fields.
    pub fn envelope(self, tag: Tag) -> Writer {
        let bytes = self.field(tag, &[0]).bytes;
        Writer { envelope_at: Some(bytes.len() - 1), bytes }
    }

    /// Makes up a reply that holds only a result.
    pub fn result(self, encrypted: bool, code: u8) -> Vec<u8> {
        let writer = if encrypted { self.envelope(tag::FULLY_ENCRYPTED) } else { self };
        writer.field(tag::RESULT, &[code]).finish()
    }

    pub fn finish(mut self) -> Vec<u8> {
        set_lengths(&mut self.bytes, self.envelope_at);
        self.bytes
    }
}
