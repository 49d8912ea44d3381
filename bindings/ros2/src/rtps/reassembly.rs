//! Puts a sample together from its fragments.

use super::Sample;
use super::wire::{Fragments, SET_SPAN};

/// Smaller fragments would need more marks than they are worth.
const MIN_FRAGMENT_BYTES: usize = 64;

pub struct Reassembly {
    sample: Sample,
    payload: Vec<u8>,
    fragment_bytes: usize,
    arrived: Vec<bool>,
    left: usize,
}

impl Reassembly {
    /// It is empty until [`add`](Reassembly::add) is called.
    pub fn new(fragments: &Fragments) -> Option<Reassembly> {
        let (length, fragment_bytes) =
            (fragments.sample_bytes as usize, fragments.fragment_bytes.into());
        let left =
            (fragment_bytes >= MIN_FRAGMENT_BYTES).then(|| length.div_ceil(fragment_bytes))?;
        let (payload, arrived) = (vec![0; length], vec![false; left]);
        Some(Reassembly { sample: Sample::default(), payload, fragment_bytes, arrived, left })
    }

    pub fn bytes(&self) -> usize {
        self.payload.len()
    }

    /// Gives the sample once it is whole.
    pub fn add(&mut self, sample: &Sample, fragments: &Fragments) -> Option<Sample> {
        let shape = (fragments.sample_bytes as usize, fragments.fragment_bytes.into());
        if shape != (self.payload.len(), self.fragment_bytes) {
            return None;
        }
        // Only some fragments may carry the time or the related sample.
        let (written, related) =
            (self.sample.written.or(sample.written), self.sample.related.or(sample.related));
        self.sample = Sample { written, related, ..sample.clone() };

        let first = (fragments.first as usize).checked_sub(1)?;
        let places =
            self.payload.chunks_mut(self.fragment_bytes).zip(&mut self.arrived).skip(first);
        let parts = fragments.bytes.chunks(self.fragment_bytes).take(fragments.count.into());
        for ((place, has_arrived), part) in places.zip(parts) {
            if !*has_arrived && let Some(part) = part.get(..place.len()) {
                place.copy_from_slice(part);
                *has_arrived = true;
                self.left -= 1;
            }
        }
        (self.left == 0).then(|| Sample {
            payload: std::mem::take(&mut self.payload).into(),
            ..self.sample.clone()
        })
    }

    /// The first of them, counting from 1.
    pub fn missing(&self) -> Vec<i64> {
        let missing = (1..).zip(&self.arrived).filter(|(_, has_arrived)| !**has_arrived);
        missing.map(|(number, _)| number).take(SET_SPAN as usize).collect()
    }
}
