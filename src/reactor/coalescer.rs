//! Timer coalescing: when an idle loop wakes up for its next timers.
//!
//! A wake-up costs more than a hundred timers, so timers that are close together share one. Each
//! timer has a *slack*, the longest that it may be delayed for that.

use std::time::Duration;

use super::clock::Timestamp;

/// Timers of at least this duration have the largest slack.
pub(super) const MAX_SLACK_DURATION: Duration = Duration::from_millis(100);

/// The slack of a timer, in microseconds: 1% of its `duration`, but from 50 µs to 1 ms.
#[inline]
pub(super) fn compute_slack_micros(duration: Duration) -> u16 {
    (duration.min(MAX_SLACK_DURATION).subsec_micros() / 100).max(50) as u16
}

pub(super) struct TimerCoalescer {
    /// From `Builder::timer_slack`. It replaces the timers' own.
    fixed_slack: Option<Duration>,
    last_batch: Timestamp,
}

impl TimerCoalescer {
    pub(super) fn new(fixed_slack: Option<Duration>) -> Self {
        Self { fixed_slack, last_batch: Timestamp::default() }
    }

    pub(super) fn record_batch(&mut self, now: Timestamp) {
        self.last_batch = now;
    }

    /// `find_slack` returns how long the next `deadline` can be delayed within every timer's slack.
    /// A deadline that is further than that from the last batch is not delayed.
    pub(super) fn compute_wake_time(
        &self,
        deadline: Timestamp,
        find_slack: impl FnOnce() -> Duration,
    ) -> Timestamp {
        let slack = self.fixed_slack.unwrap_or_else(find_slack);
        deadline.saturating_add(slack).min(self.last_batch.saturating_add(slack)).max(deadline)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::Location;

    use super::super::timer_queue::{TimerKey, TimerQueue};
    use super::*;

    /// Simulates a loop that takes no time. Each timer is a delay and whether it repeats. Returns the
    /// number of wake-ups in the first 200 ms, and each timer's worst latency, all in microseconds.
    fn simulate(slack: Option<Duration>, timers: &[(u64, bool)]) -> (u32, Vec<u64>) {
        let start = Timestamp(1 << 50);
        let (mut queue, mut now) = (TimerQueue::new(start, slack), start);
        let after = |now: Timestamp, micros| now.saturating_add(Duration::from_micros(micros));
        for (index, &(delay, _)) in timers.iter().enumerate() {
            queue.insert_callback(after(now, delay), Location::caller(), index, None);
        }
        let (mut wakeup_count, mut latencies) = (0, vec![0; timers.len()]);
        loop {
            queue.insert_pending_timers(|| now);
            now = queue.compute_wake_time();
            if now > after(start, 200_000) {
                return (wakeup_count, latencies);
            }
            wakeup_count += 1;
            queue.collect_due(now);
            while let Some((timer @ TimerKey::Callback(key), deadline)) = queue.pop_due() {
                let index = *queue.get_callback(key).unwrap().2;
                latencies[index] = latencies[index].max((now.0 - deadline.0) / 1000);
                if let (period, true) = timers[index] {
                    queue.reschedule(timer, after(now, period), |_| false);
                }
            }
            queue.record_batch(now);
        }
    }

    fn create_one_shots(delays: impl IntoIterator<Item = u64>) -> Vec<(u64, bool)> {
        delays.into_iter().map(|delay| (delay, false)).collect()
    }

    #[test]
    fn dense_long_timers_share_one_wake_up_per_millisecond() {
        let (wakeup_count, latencies) =
            simulate(None, &create_one_shots((100_000..190_000).step_by(100)));
        assert!(wakeup_count <= 100, "{wakeup_count} wake-ups");
        assert!(latencies.into_iter().max() <= Some(1000));
    }

    #[test]
    fn no_timer_is_delayed_beyond_its_own_slack() {
        let mut timers = create_one_shots((1000..200_000).step_by(37));
        timers.extend([(16_667, true), (3000, true), (70, true)]);
        for (&(delay, _), latency) in timers.iter().zip(simulate(None, &timers).1) {
            assert!(
                latency <= (delay / 100).clamp(50, 1000),
                "{delay} µs timer, {latency} µs late"
            );
        }
    }

    #[test]
    fn lone_and_sparse_timers_are_not_delayed() {
        assert_eq!(simulate(None, &[(20, true), (10_000_000, false)]).1, [0, 0]);
        assert_eq!(
            simulate(None, &create_one_shots((20_000..120_000).step_by(1000))),
            (100, vec![0; 100])
        );
    }

    #[test]
    fn zero_slack_gives_each_deadline_a_wake_up() {
        let timers = create_one_shots((20_000..30_000).step_by(10));
        assert_eq!(simulate(Some(Duration::ZERO), &timers), (1000, vec![0; 1000]));
    }
}
