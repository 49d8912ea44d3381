//! The byte formats, as checked views. `docs/protocol.md` describes the same in prose.

pub mod body;
pub mod calls;
pub mod control;
pub mod datagram;
pub mod features;
pub mod frame;
pub mod hello;
pub mod originals;
pub mod packed;
pub mod packer;
pub mod position;
pub mod qos;
pub mod signal;
pub mod stored;

/// Restores a counter of which only the low `bits` travelled: the value nearest to `expected`.
#[inline]
pub fn expand(low: u64, bits: u32, expected: i64) -> i64 {
    let unused = 64 - bits;
    let distance = ((low as i64).wrapping_sub(expected) << unused) >> unused;
    expected.wrapping_add(distance)
}

#[cfg(test)]
mod tests {
    use super::expand;

    #[test]
    fn f22_a_shortened_counter_keeps_its_meaning_across_a_wrap() {
        for bits in [32, 48] {
            for expected in [-5, 0, 65_535, (1 << bits) - 1, 1 << bits, (7 << bits) + 3] {
                for distance in [-1_000_000, -1, 0, 1, 1_000_000] {
                    let value: i64 = expected + distance;
                    assert_eq!(expand(value as u64 & ((1 << bits) - 1), bits, expected), value);
                }
            }
        }
    }
}
