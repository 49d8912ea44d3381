//! How much of each flow its subscribers want, so that its publisher need send no more.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::flows::Flow;
use crate::wire::control::Audience;
use crate::wire::frame::FlowId;

/// Most deliveries want every message, and take no room here.
#[derive(Default)]
pub struct Audiences {
    /// The rate of each delivery that has one.
    rates: FxHashMap<FlowId, Rate>,
    /// By generation.
    flows: FxHashMap<u64, Thinned>,
}

/// The bits of a rate in hertz, which is not negative, and so is in the same order as they are.
type Rate = u64;

/// The deliveries of one flow that have a rate.
#[derive(Default)]
struct Thinned {
    count: u32,
    by_rate: BTreeMap<Rate, u32>,
}

impl Audiences {
    /// `None` is for a delivery that wants every message, or has closed.
    pub fn set_rate(&mut self, generation: u64, delivery: FlowId, max_rate_hz: Option<f64>) {
        if let Some(old) = self.rates.remove(&delivery) {
            let thinned = self.flows.entry(generation).or_default();
            thinned.count -= 1;
            if *thinned.by_rate.entry(old).and_modify(|count| *count -= 1).or_default() == 0 {
                thinned.by_rate.remove(&old);
            }
            if thinned.count == 0 {
                self.flows.remove(&generation);
            }
        }
        if let Some(rate) = max_rate_hz.map(|rate| rate.abs().to_bits()) {
            let thinned = self.flows.entry(generation).or_default();
            thinned.count += 1;
            *thinned.by_rate.entry(rate).or_default() += 1;
            self.rates.insert(delivery, rate);
        }
    }

    pub fn of(&self, flow: &Flow) -> Audience {
        let thinned = self.flows.get(&flow.generation);
        let thinned = thinned.filter(|it| it.count == flow.subscribers);
        let fastest = thinned.and_then(|it| it.by_rate.last_key_value());
        let max_rate_hz = fastest.map(|(&rate, _)| f64::from_bits(rate));
        Audience {
            subscribed: flow.subscribers > 0,
            max_rate_hz: max_rate_hz.filter(|_| flow.terms.qos.follows_demand()),
            since_us: None,
        }
    }

    pub fn entries(&self) -> usize {
        self.rates.len() + self.flows.len()
    }
}
