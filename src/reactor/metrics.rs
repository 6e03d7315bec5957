//! Counters that the loop's thread writes and any thread reads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::clock::Timestamp;

/// It has a single writer, so an update needs no atomic read-modify-write.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}

/// Accumulates intervals of real time in one word, so that a reader sees the current interval too.
///
/// The low bit is set while it runs. The other bits are the total or, while it runs, the time at
/// which it would have started if it had never stopped.
#[derive(Default)]
pub(crate) struct Stopwatch(Counter);

impl Stopwatch {
    /// Starts it if it is stopped, and stops it if it is running.
    pub(crate) fn toggle(&self, now: Timestamp) {
        let word = self.0.get();
        self.0.set(now.0.saturating_sub(word >> 1) << 1 | !word & 1);
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn is_running(&self) -> bool {
        self.0.get() & 1 != 0
    }

    pub(crate) fn total(&self) -> Duration {
        let word = self.0.get();
        if word & 1 == 0 {
            Duration::from_nanos(word >> 1)
        } else {
            Timestamp::now().duration_since(Timestamp(word >> 1))
        }
    }
}

/// Aligned so that the loop's writes do not share a cache line with the remote queue.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Metrics {
    pub(crate) iterations: Counter,
    pub(crate) events: Counter,
    pub(crate) polls: Counter,
    pub(crate) wakeups: Counter,
    pub(crate) timers_fired: Counter,
    pub(crate) total_latency: Counter,
    pub(crate) max_latency: Counter,
    pub(crate) busy: Stopwatch,
    pub(crate) idle: Stopwatch,
    pub(crate) tasks: Counter,
    pub(crate) ready_tasks: Counter,
    pub(crate) timers: Counter,
    pub(crate) channels: Counter,
    pub(crate) calls: Counter,
}

impl Metrics {
    #[inline]
    pub(crate) fn record_timer(&self, deadline: Timestamp, now: Timestamp) {
        let latency = now.0.saturating_sub(deadline.0);
        self.timers_fired.add(1);
        self.total_latency.set(self.total_latency.get().saturating_add(latency));
        self.max_latency.set(self.max_latency.get().max(latency));
    }

    /// Switches from counting busy time to counting idle time, or back.
    pub(crate) fn toggle_idle(&self, now: Timestamp) {
        self.busy.toggle(now);
        self.idle.toggle(now);
    }
}
