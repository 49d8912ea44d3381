//! A fleet publishes thousands of flows on the same few terms, so each is kept once.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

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
        (ttl, rate, burst, deadline, max_message_bytes, lifetime, schema).hash(hasher);
    }
}

#[derive(Default)]
pub struct SharedTerms {
    terms: Pool<Terms>,
    schemas: Pool<Schema>,
}

impl SharedTerms {
    pub fn share(&mut self, offer: &FlowOffer) -> Arc<Terms> {
        let FlowOffer { qos, codec, reports_drops, .. } = *offer;
        let schema = offer.schema.clone().map(|schema| self.schemas.share(schema));
        self.terms.share(Arc::new(Terms { qos, codec, schema, reports_drops }))
    }

    pub fn release(&mut self, terms: &Terms) {
        self.terms.release(terms);
        terms.schema.iter().for_each(|schema| self.schemas.release(schema));
    }

    pub fn len(&self) -> usize {
        self.terms.0.len() + self.schemas.0.len()
    }
}

/// Each value with the number of flows that use it.
struct Pool<T>(HashMap<Arc<T>, usize>);

impl<T> Default for Pool<T> {
    fn default() -> Pool<T> {
        Pool(HashMap::new())
    }
}

impl<T: Eq + Hash> Pool<T> {
    fn share(&mut self, value: Arc<T>) -> Arc<T> {
        let entry = self.0.entry(value);
        let shared = entry.key().clone();
        *entry.or_default() += 1;
        shared
    }

    fn release(&mut self, value: &T) {
        let Some(uses) = self.0.get_mut(value) else { return };
        *uses -= 1;
        if *uses == 0 {
            self.0.remove(value);
        }
    }
}
