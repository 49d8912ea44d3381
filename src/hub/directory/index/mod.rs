//! Finds the flows for a pattern, and the patterns for a flow, without looking at them all.

mod names;
mod patterns;
#[cfg(test)]
mod tests;

pub use names::NameIndex;
pub use patterns::PatternIndex;
