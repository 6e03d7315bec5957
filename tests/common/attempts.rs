//! Assertions on measurements that preemption can disturb.

use std::fmt::Debug;

const MAX_ATTEMPTS: usize = 10;

/// Asserts that `measure` returns a value that `is_expected` in one of 10 attempts.
///
/// A fault affects every attempt. Preemption, or a wait that `SIGSTOP` interrupts, affects only some.
/// Assertions that must hold in every attempt belong inside `measure`.
#[track_caller]
pub fn assert_any_attempt<T: Debug>(measure: impl FnMut() -> T, is_expected: impl Fn(&T) -> bool) {
    let attempts = std::iter::repeat_with(measure).take(MAX_ATTEMPTS);
    let values: Vec<_> = attempts.take_while(|value| !is_expected(value)).collect();
    assert!(values.len() < MAX_ATTEMPTS, "no attempt had the expected result: {values:?}");
}

/// As [`assert_any_attempt`], for a value of at most `limit`.
#[track_caller]
pub fn assert_best_at_most<T: PartialOrd + Debug>(limit: T, measure: impl FnMut() -> T) {
    assert_any_attempt(measure, |value| *value <= limit);
}
