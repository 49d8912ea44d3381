//! Short byte strings, back to back, that ride in a batch without the hub reading them.

use crate::net::Path;

/// A buffer that grew past this gives its memory back.
const KEPT_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Entries {
    bytes: Vec<u8>,
    /// Of the entries that are misdirected datagrams, each with the offset at which its entry ends.
    paths: Vec<(usize, Path)>,
}

impl Entries {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// False if `limit_bytes` wait already.
    #[inline]
    pub fn push(&mut self, path: Option<Path>, entry: &[u8], limit_bytes: usize) -> bool {
        let has_room = self.bytes.len() + size_of_val(&self.paths[..]) < limit_bytes;
        if has_room {
            let length = u16::try_from(entry.len()).expect("an entry is about one datagram");
            self.bytes.extend_from_slice(&length.to_ne_bytes());
            self.bytes.extend_from_slice(entry);
            self.paths.extend(path.map(|path| (self.bytes.len(), path)));
        }
        has_room
    }

    /// Empties it, oldest first.
    #[inline]
    pub fn drain(&mut self, mut handle: impl FnMut(Option<Path>, &mut [u8])) {
        let (total, mut rest) = (self.bytes.len(), &mut self.bytes[..]);
        let mut paths = self.paths.iter().peekable();
        while let Some((length, tail)) = rest.split_first_chunk_mut() {
            let (entry, tail) = tail.split_at_mut(u16::from_ne_bytes(*length).into());
            let path = paths.next_if(|(end, _)| *end == total - tail.len());
            handle(path.map(|&(_, path)| path), entry);
            rest = tail;
        }
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_BYTES);
        self.paths.clear();
        self.paths.shrink_to(KEPT_BYTES / size_of::<(usize, Path)>());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_entry_keeps_its_place_and_its_exact_path() {
        let path = |remote: &str| {
            let remote: std::net::SocketAddr = remote.parse().unwrap();
            Some(Path { local: "10.0.0.2".parse().ok(), ..remote.into() })
        };
        let paths = [None, path("[::ffff:10.0.0.1]:7"), path("[fe80::1%3]:7"), None];
        let sent: Vec<_> = (0..).zip(paths).map(|(size, path)| (path, vec![7; size])).collect();
        let mut entries = Entries::default();
        for _ in 0..2 {
            assert!(sent.iter().all(|(path, entry)| entries.push(*path, entry, 1000)));
            assert!(!entries.push(None, b"paths count towards the limit", 50));
            let mut taken = Vec::new();
            entries.drain(|path, entry| taken.push((path, entry.to_vec())));
            assert_eq!(taken, sent);
        }
    }
}
