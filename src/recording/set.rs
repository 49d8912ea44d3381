//! A recording: one file, or several that are read as one.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::block::Block;
use super::channel::Channels;
use super::file::{Part, Scanned};
use super::{Channel, ReadError, Timeline, directory};

/// Further files are opened anew for each block, so that a long set needs no more descriptors.
const MOST_HELD_OPEN: usize = 128;

/// It needs no summary or index, and may have been cut off anywhere.
pub struct Recording {
    pub(super) parts: Vec<Part>,
    /// Each with its part, by their earliest messages.
    pub(super) blocks: Vec<(usize, Block)>,
    channels: BTreeMap<u32, Channel>,
    name: String,
}

impl Recording {
    pub fn open(path: &Path) -> Result<Recording, ReadError> {
        Recording::open_all(&[path])
    }

    /// Each path is a file or a directory. It reads the head of each chunk and, only if a file has
    /// no summary, their contents too.
    pub fn open_all(paths: &[impl AsRef<Path>]) -> Result<Recording, ReadError> {
        let (mut scanned, mut channels, mut seen) =
            (Vec::new(), Channels::default(), HashSet::new());
        for given in paths {
            let (files, bag) = directory::files(given.as_ref())?;
            for path in files {
                if path.metadata().is_ok_and(|file| !seen.insert((file.dev(), file.ino()))) {
                    continue;
                }
                let mut file = Part::open(&path, &mut channels, scanned.len() < MOST_HELD_OPEN)?;
                if let Some(bag) = &bag {
                    *file.part.compresses_messages.get_or_insert(false) |= bag.compresses_messages;
                }
                scanned.push(file);
            }
        }
        let span = |it: &Scanned| it.part.span.clone();
        let ends: HashSet<u64> = scanned.iter().filter_map(|it| Some(*span(it)?.end())).collect();
        let (mut parts, mut blocks, mut channels) = (Vec::new(), Vec::new(), channels.finish());
        for mut file in scanned {
            // Its first messages are the latched ones again, which the file before it has given.
            if file.continues.is_some_and(|(end, _)| ends.contains(&end)) {
                file.drop_repeats(&mut channels)?;
            }
            blocks.extend(file.blocks.into_iter().map(|block| (parts.len(), block)));
            parts.push(file.part);
        }
        blocks.sort_unstable_by_key(|(part, block)| (block.earliest, *part, block.start));
        let first =
            paths.first().map(|path| path.as_ref().display().to_string()).unwrap_or_default();
        let name =
            if paths.len() > 1 { format!("the set that starts with {first}") } else { first };
        Ok(Recording { parts, blocks, channels, name })
    }

    /// What to call it in a sentence.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Channels that are the same in several files are one.
    pub fn channels(&self) -> &BTreeMap<u32, Channel> {
        &self.channels
    }

    /// The log times of its first and last messages.
    pub fn span(&self) -> Option<RangeInclusive<u64>> {
        let spans = self.parts.iter().filter_map(|part| part.span.clone());
        spans.reduce(|all, one| *all.start().min(one.start())..=*all.end().max(one.end()))
    }

    /// Whether a file ends early, or its recorder never closed it.
    pub fn is_cut_off(&self) -> bool {
        self.parts.iter().any(|part| part.is_cut_off)
    }

    pub fn timeline(&self) -> Timeline<'_> {
        Timeline::new(self)
    }
}
