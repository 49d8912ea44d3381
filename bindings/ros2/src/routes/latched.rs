//! Keeps every publisher's latched value among the last messages of its flow. The hub keeps only
//! so many, and one busy publisher would push out the others'.

use std::collections::BTreeMap;

use bytes::Bytes;

pub struct Latched<W> {
    keep: u64,
    published: u64,
    /// Each writer's last message, and its number in the flow.
    newest: BTreeMap<W, (u64, Bytes)>,
}

impl<W: Copy + Ord> Latched<W> {
    pub fn new(keep: usize) -> Latched<W> {
        Latched { keep: keep as u64, published: 0, newest: BTreeMap::new() }
    }

    pub fn handle_published(&mut self, writer: W, payload: Bytes) {
        self.published += 1;
        self.newest.insert(writer, (self.published, payload));
    }

    pub fn into_values(self) -> impl Iterator<Item = (W, Bytes)> {
        self.newest.into_iter().map(|(writer, (_, payload))| (writer, payload))
    }

    /// A value that has been pushed out and whose writer is still there, to publish again.
    pub fn take_lost(&mut self, is_present: impl Fn(W) -> bool) -> Option<(W, Bytes)> {
        let oldest_kept = (self.published + 1).saturating_sub(self.keep);
        loop {
            let (&writer, _) = self.newest.iter().find(|(_, (number, _))| *number < oldest_kept)?;
            let (_, payload) = self.newest.remove(&writer)?;
            // With more writers than room, each repeat would only call for another.
            if is_present(writer) && (self.newest.len() as u64) < self.keep {
                return Some((writer, payload));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The writers of the flow's messages, after these have each written one.
    fn flow(keep: usize, writers: &str, gone: char) -> String {
        let (mut latched, mut flow) = (Latched::new(keep), String::new());
        for writer in writers.chars() {
            let mut next = Some((writer, Bytes::new()));
            while let Some((writer, payload)) = next {
                flow.push(writer);
                latched.handle_published(writer, payload);
                next = latched.take_lost(|writer| writer != gone);
            }
        }
        flow
    }

    #[test]
    fn a_quiet_publisher_stays_among_the_last() {
        assert_eq!(flow(4, "abcccc", ' '), "abcccabc");
        assert_eq!(flow(4, "abcccc", 'a'), "abccccb");
    }

    #[test]
    fn too_many_publishers_cause_no_repeats() {
        assert_eq!(flow(2, "abcde", ' '), "abcde");
    }
}
