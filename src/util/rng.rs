//! A seeded random number generator, for reproducible schedules.

use std::cell::Cell;

/// SplitMix64. It is implemented here so that a seed gives the same sequence in every release.
pub(crate) struct Rng(Cell<u64>);

impl Rng {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Cell::new(seed))
    }

    /// A number in `0..bound`.
    pub(crate) fn next_below(&self, bound: usize) -> usize {
        let mut x = self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15);
        self.0.set(x);
        x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (x ^ x >> 31) as usize % bound
    }

    pub(crate) fn shuffle<T>(&self, items: &mut [T]) {
        (1..items.len()).for_each(|index| items.swap(index, self.next_below(index + 1)));
    }
}
