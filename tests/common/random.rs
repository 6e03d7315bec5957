//! Seeded random testing, with shrinking, for models whose input is a list of steps.

use std::env;
use std::fmt::Debug;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

/// A SplitMix64 generator.
#[derive(Clone, Debug)]
pub struct Rng(u64);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    pub fn next_bool(&mut self) -> bool {
        self.next_u64() & 1 == 1
    }

    /// Returns a value in `range`, which must not be empty.
    pub fn next_in(&mut self, range: Range<usize>) -> usize {
        range.start + self.next_u64() as usize % range.len()
    }

    /// Returns one of `items`.
    pub fn choose<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.next_in(0..items.len())].clone()
    }

    /// Returns an index into `weights`, with a probability proportional to the weight there.
    pub fn choose_weighted(&mut self, weights: &[usize]) -> usize {
        let (sample, mut sum) = (self.next_in(0..weights.iter().sum()), 0);
        let index = weights.iter().position(|weight| {
            sum += weight;
            sample < sum
        });
        index.expect("the sample is below the total weight")
    }

    /// Generates a list whose length is in `len`.
    pub fn generate_vec<T>(
        &mut self,
        len: Range<usize>,
        mut generate: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        (0..self.next_in(len)).map(|_| generate(self)).collect()
    }
}

/// Calls `check` on `case_count` generated cases, each a configuration and a list of steps.
///
/// If `check` panics, removes every step that the failure does not need and reports the rest.
/// `HANDBELL_TEST_CASES` overrides `case_count`, and `HANDBELL_TEST_SEED` sets the first seed.
pub fn check_random_cases<C: Debug, S: Clone + Debug>(
    case_count: u64,
    generate: impl Fn(&mut Rng) -> (C, Vec<S>),
    check: impl Fn(&C, &[S]),
) {
    let first_seed = read_variable("HANDBELL_TEST_SEED").unwrap_or(0);
    for offset in 0..read_variable("HANDBELL_TEST_CASES").unwrap_or(case_count) {
        let seed = first_seed.wrapping_add(offset);
        let (config, mut steps) = generate(&mut Rng::new(seed));
        let find_failure = |steps: &[S]| {
            let payload = panic::catch_unwind(AssertUnwindSafe(|| check(&config, steps))).err()?;
            let literal = payload.downcast_ref::<&str>().map(|text| text.to_string());
            Some(literal.or_else(|| payload.downcast_ref().cloned()).unwrap_or_default())
        };
        let Some(mut message) = find_failure(&steps) else { continue };
        for index in (0..steps.len()).rev() {
            let step = steps.remove(index);
            match find_failure(&steps) {
                Some(failure) => message = failure,
                None => steps.insert(index, step),
            }
        }
        panic!("HANDBELL_TEST_SEED={seed} failed: {message}\nconfig: {config:?}\nsteps: {steps:?}");
    }
}

fn read_variable(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be an integer, got {text:?}")))
}
