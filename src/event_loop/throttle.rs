//! Skipping the kernel poll of a loop that is busy with tasks and has no I/O.

use std::cell::Cell;
use std::time::Duration;

use crate::reactor::clock::Timestamp;

/// Polls are skipped only after this many in a row have found no event.
const MIN_EMPTY_POLLS: u32 = 32;
/// The kernel is then polled this often, which takes about 5% of the time.
const POLL_INTERVAL: Duration = Duration::from_micros(10);
/// Reading the clock is a quarter of a minimal iteration. So once an interval has had this many
/// iterations, the next one reads it only in every `CLOCK_STRIDE`th.
const MIN_FAST_ITERATIONS: u32 = 64;
const CLOCK_STRIDE: u32 = 4;

/// A poll costs as much as fifty task switches, so a task that yields in a tight loop would otherwise
/// spend nearly all its time in the kernel.
#[derive(Default)]
pub(super) struct PollThrottle {
    empty_poll_count: Cell<u32>,
    next_poll: Cell<Timestamp>,
    /// The number of iterations since the last poll.
    skip_count: Cell<u32>,
    was_fast: Cell<bool>,
}

impl PollThrottle {
    #[inline]
    pub(super) fn should_skip_poll(&self) -> bool {
        if self.empty_poll_count.get() < MIN_EMPTY_POLLS {
            return false;
        }
        self.skip_count.update(|count| count + 1);
        self.was_fast.get() && !self.skip_count.get().is_multiple_of(CLOCK_STRIDE)
            || Timestamp::estimate_now() < self.next_poll.get()
    }

    pub(super) fn record_poll(&self, had_events: bool) {
        self.was_fast.set(self.skip_count.take() >= MIN_FAST_ITERATIONS);
        self.empty_poll_count
            .update(|count| if had_events { 0 } else { MIN_EMPTY_POLLS.min(count + 1) });
        if self.empty_poll_count.get() == MIN_EMPTY_POLLS {
            self.next_poll.set(Timestamp::estimate_now().saturating_add(POLL_INTERVAL));
        }
    }

    pub(super) fn reset(&self) {
        self.empty_poll_count.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fast_iterations_delay_a_poll_that_is_due() {
        let throttle = PollThrottle::default();
        let count_skips_after_interval = || {
            throttle.record_poll(false);
            std::thread::sleep(POLL_INTERVAL * 10);
            (0..100).take_while(|_| throttle.should_skip_poll()).count()
        };
        (0..MIN_EMPTY_POLLS).for_each(|_| throttle.record_poll(false));
        (0..MIN_FAST_ITERATIONS).for_each(|_| _ = throttle.should_skip_poll());
        assert_eq!(count_skips_after_interval(), 3);
        assert_eq!(count_skips_after_interval(), 0);
    }
}
