//! Values under numbers that only ever rise, so that a sorted array can hold them.

use std::num::NonZeroU64;
use std::ops::Range;

/// Under half of the entries are holes, which `remove` closes up in one pass.
pub struct Generations<T> {
    numbers: Vec<u64>,
    values: Vec<Option<T>>,
    holes: usize,
    next: NonZeroU64,
}

impl<T> Default for Generations<T> {
    fn default() -> Generations<T> {
        Generations { numbers: Vec::new(), values: Vec::new(), holes: 0, next: NonZeroU64::MIN }
    }
}

impl<T> Generations<T> {
    /// The number that the next value gets.
    pub fn next(&self) -> NonZeroU64 {
        self.next
    }

    pub fn push(&mut self, value: T) {
        self.numbers.push(self.next.get());
        self.values.push(Some(value));
        self.next = self.next.saturating_add(1);
    }

    pub fn get(&self, number: u64) -> Option<&T> {
        self.values[self.numbers.binary_search(&number).ok()?].as_ref()
    }

    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        self.values[self.numbers.binary_search(&number).ok()?].as_mut()
    }

    pub fn remove(&mut self, number: u64) -> Option<T> {
        let value = self.values[self.numbers.binary_search(&number).ok()?].take()?;
        self.holes += 1;
        if self.holes > self.len() {
            let mut values = self.values.iter();
            self.numbers.retain(|_| values.next().is_some_and(Option::is_some));
            self.values.retain(Option::is_some);
            self.numbers.shrink_to(2 * self.values.len());
            self.values.shrink_to(2 * self.values.len());
            self.holes = 0;
        }
        Some(value)
    }

    pub fn range(&self, range: Range<u64>) -> impl Iterator<Item = &T> {
        let first = self.numbers.partition_point(|&number| number < range.start);
        let count = self.numbers[first..].partition_point(|&number| number < range.end);
        self.values[first..][..count].iter().flatten()
    }

    pub fn len(&self) -> usize {
        self.values.len() - self.holes
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_behaves_as_an_ordered_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ours, mut model) = (Generations::default(), BTreeMap::new());
        for step in 0..6000 {
            let next = ours.next().get();
            let number = random.u64(next.saturating_sub(200)..=next);
            if random.u32(..1000) > step % 1000 {
                model.insert(next, step);
                ours.push(step);
            } else {
                let number = model.range(number..).next().map_or(number, |entry| *entry.0);
                assert_eq!(ours.remove(number), model.remove(&number));
            }
            assert_eq!((ours.get(number), ours.len()), (model.get(&number), model.len()));
            let range = number..number + 20;
            assert!(ours.range(range.clone()).eq(model.range(range).map(|entry| entry.1)));
            assert!(ours.values.len() <= 2 * model.len());
        }
    }
}
