//! A fleet publishes thousands of flows on the same few terms, so each is kept once.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::hub::directory::tables::count_down;
use crate::wire::control::FlowOffer;
use crate::wire::frame::Codec;
use crate::wire::qos::{Qos, Schema};

#[derive(PartialEq)]
pub struct Terms {
    /// The publisher's grant.
    pub qos: Qos,
    pub codec: Codec,
    pub schema: Option<Arc<Schema>>,
    pub reports_drops: bool,
}

// A grant has been checked, so its rate is a positive number.
impl Eq for Terms {}

impl Hash for Terms {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Qos { ttl, max_rate_hz, burst, deadline, max_message_bytes, lifetime, .. } = self.qos;
        let rate = max_rate_hz.map(f64::to_bits);
        // Schemas are shared first, so the address stands for the text.
        let schema = self.schema.as_ref().map(Arc::as_ptr);
        (ttl, rate, burst, deadline, max_message_bytes, lifetime, self.qos.keep_last, schema)
            .hash(hasher);
    }
}

/// Each value with the number of flows that use it.
#[derive(Default)]
pub struct SharedTerms {
    terms: HashMap<Arc<Terms>, usize>,
    schemas: HashMap<Arc<Schema>, usize>,
}

impl SharedTerms {
    pub fn share(&mut self, offer: &FlowOffer) -> Arc<Terms> {
        let FlowOffer { qos, codec, reports_drops, .. } = *offer;
        let schema = offer.schema.clone().map(|schema| share(&mut self.schemas, schema));
        share(&mut self.terms, Arc::new(Terms { qos, codec, schema, reports_drops }))
    }

    pub fn release(&mut self, terms: &Arc<Terms>) {
        count_down(&mut self.terms, terms);
        terms.schema.iter().for_each(|schema| _ = count_down(&mut self.schemas, schema));
    }

    pub fn len(&self) -> usize {
        self.terms.len() + self.schemas.len()
    }
}

fn share<T: Eq + Hash>(uses: &mut HashMap<Arc<T>, usize>, value: Arc<T>) -> Arc<T> {
    let entry = uses.entry(value);
    let shared = entry.key().clone();
    *entry.or_default() += 1;
    shared
}
