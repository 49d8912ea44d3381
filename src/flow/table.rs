//! A table keyed by slot number, whose memory follows the slots in use.

use rustc_hash::FxHashMap;

const PAGE_SLOTS: usize = 64;

pub struct Table<T> {
    storage: Storage<T>,
    /// The paged slots in use.
    used: usize,
}

enum Storage<T> {
    Paged(Vec<Option<Box<Page<T>>>>),
    Hashed(FxHashMap<u32, T>),
}

struct Page<T> {
    slots: [Option<T>; PAGE_SLOTS],
    used: usize,
}

impl<T> Table<T> {
    /// For a shard, whose slots are handed out lowest first: the slot is the index.
    pub fn dense() -> Table<T> {
        Table { storage: Storage::Paged(Vec::new()), used: 0 }
    }

    /// For a client, which sees a few of a shard's slots.
    pub fn sparse() -> Table<T> {
        Table { storage: Storage::Hashed(FxHashMap::default()), used: 0 }
    }

    #[inline]
    pub fn get(&self, slot: u32) -> Option<&T> {
        match &self.storage {
            Storage::Paged(pages) => {
                let page = pages.get(slot as usize / PAGE_SLOTS)?.as_ref()?;
                page.slots[slot as usize % PAGE_SLOTS].as_ref()
            }
            Storage::Hashed(map) => map.get(&slot),
        }
    }

    /// Where a slot lies, for a prefetch. To find out whether it is in use would be the cache miss.
    #[inline]
    pub fn place(&self, slot: u32) -> Option<&Option<T>> {
        let Storage::Paged(pages) = &self.storage else { return None };
        Some(&pages.get(slot as usize / PAGE_SLOTS)?.as_ref()?.slots[slot as usize % PAGE_SLOTS])
    }

    #[inline]
    pub fn get_mut(&mut self, slot: u32) -> Option<&mut T> {
        match &mut self.storage {
            Storage::Paged(pages) => {
                let page = pages.get_mut(slot as usize / PAGE_SLOTS)?.as_mut()?;
                page.slots[slot as usize % PAGE_SLOTS].as_mut()
            }
            Storage::Hashed(map) => map.get_mut(&slot),
        }
    }

    pub fn insert(&mut self, slot: u32, value: T) {
        match &mut self.storage {
            Storage::Paged(pages) => {
                let index = slot as usize / PAGE_SLOTS;
                if pages.len() <= index {
                    pages.resize_with(index + 1, || None);
                }
                let page = pages[index].get_or_insert_with(|| {
                    Box::new(Page { slots: std::array::from_fn(|_| None), used: 0 })
                });
                let replaced = page.slots[slot as usize % PAGE_SLOTS].replace(value);
                page.used += usize::from(replaced.is_none());
                self.used += usize::from(replaced.is_none());
            }
            Storage::Hashed(map) => drop(map.insert(slot, value)),
        }
    }

    pub fn remove(&mut self, slot: u32) -> Option<T> {
        match &mut self.storage {
            Storage::Paged(pages) => {
                let entry = pages.get_mut(slot as usize / PAGE_SLOTS)?;
                let page = entry.as_mut()?;
                let value = page.slots[slot as usize % PAGE_SLOTS].take()?;
                page.used -= 1;
                self.used -= 1;
                if page.used == 0 {
                    *entry = None;
                }
                Some(value)
            }
            Storage::Hashed(map) => map.remove(&slot),
        }
    }

    pub fn count(&self) -> usize {
        match &self.storage {
            Storage::Paged(_) => self.used,
            Storage::Hashed(map) => map.len(),
        }
    }

    /// The slots in use, in rising order.
    pub fn slots(&self) -> Vec<u32> {
        match &self.storage {
            Storage::Paged(pages) => (0..(pages.len() * PAGE_SLOTS) as u32)
                .filter(|&slot| self.get(slot).is_some())
                .collect(),
            Storage::Hashed(map) => {
                let mut slots: Vec<u32> = map.keys().copied().collect();
                slots.sort_unstable();
                slots
            }
        }
    }
}
