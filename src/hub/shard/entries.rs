//! Short byte strings, back to back, that ride in a batch without the hub reading them.

/// A buffer that grew past this gives its memory back.
const KEPT_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Entries(Vec<u8>);

impl Entries {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// False if `limit_bytes` wait already.
    #[inline]
    pub fn push(&mut self, entry: &[u8], limit_bytes: usize) -> bool {
        let has_room = self.0.len() < limit_bytes;
        if has_room {
            let length = u16::try_from(entry.len()).expect("an entry is about one datagram");
            self.0.extend_from_slice(&length.to_ne_bytes());
            self.0.extend_from_slice(entry);
        }
        has_room
    }

    /// Empties it, oldest first.
    #[inline]
    pub fn drain(&mut self, mut handle: impl FnMut(&[u8])) {
        let mut rest = &self.0[..];
        while let Some((length, tail)) = rest.split_first_chunk() {
            let (entry, tail) = tail.split_at(u16::from_ne_bytes(*length).into());
            handle(entry);
            rest = tail;
        }
        self.0.clear();
        self.0.shrink_to(KEPT_BYTES);
    }
}
