//! The hops that any subscriber may borrow from, if it has come from elsewhere.

use std::collections::BTreeMap;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::flow::name::Pattern;
use crate::hub::directory::index::NameIndex;
use crate::time::Time;
use crate::wire::frame::FlowId;

#[derive(Clone)]
pub struct Shared {
    pub hop: FlowId,
    /// After this it lends only to its `owner`.
    pub until: Time,
    /// The hub whose link it was kept for.
    pub owner: Option<Arc<str>>,
}

#[derive(Default)]
pub struct Lenders {
    /// By generation, with the flow's name.
    flows: BTreeMap<u64, (Arc<str>, SmallVec<[Shared; 1]>)>,
    index: NameIndex,
}

impl Lenders {
    pub fn insert(&mut self, name: &Arc<str>, generation: u64, lender: Shared) {
        let (_, lenders) = self.flows.entry(generation).or_insert_with(|| {
            self.index.insert(name, generation);
            (name.clone(), SmallVec::new())
        });
        match lenders.iter_mut().find(|it| it.hop == lender.hop) {
            Some(known) => *known = lender,
            None => lenders.push(lender),
        }
    }

    pub fn remove(&mut self, generation: u64, hop: FlowId) {
        let Some((name, lenders)) = self.flows.get_mut(&generation) else { return };
        lenders.retain(|lender| lender.hop != hop);
        if lenders.is_empty() {
            self.index.remove(name, generation);
            self.flows.remove(&generation);
        }
    }

    /// For each flow that matches, oldest first: the borrower's own hop, or else the first there was.
    pub fn matching(&self, now: Time, pattern: &Pattern, borrower: &str) -> Vec<(u64, &Shared)> {
        let best = |generation| {
            let (name, lenders) = self.flows.get(&generation)?;
            let own = lenders.iter().find(|it| it.owner.as_deref() == Some(borrower));
            let lender = own.or_else(|| lenders.iter().find(|it| now < it.until))?;
            pattern.covers(name).then_some((generation, lender))
        };
        self.index.candidates(pattern, 0..u64::MAX).filter_map(best).collect()
    }

    pub fn len(&self) -> usize {
        self.flows.len()
    }
}
