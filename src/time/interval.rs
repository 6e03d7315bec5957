//! Ticks at a steady rate.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::Sleep;
use crate::event_loop::{check_period, context};
use crate::reactor::clock::Timestamp;

/// Ticks immediately, and then every `period`.
///
/// ```
/// use std::time::Duration;
///
/// handbell::block_on(async {
///     let mut interval = handbell::time::interval(Duration::from_millis(1));
///     for _ in 0..3 {
///         interval.tick().await;
///     }
/// });
/// ```
///
/// # Panics
///
/// If `period` is zero.
#[track_caller]
pub fn interval(period: Duration) -> Interval {
    Interval::new(context::now(), period)
}

/// Ticks at `start`, and then every `period`.
///
/// # Panics
///
/// If `period` is zero.
#[track_caller]
pub fn interval_at(start: Instant, period: Duration) -> Interval {
    Interval::new(start.into(), period)
}

/// The ticks of [`interval`] and [`interval_at`]. With the `io` feature it is also a `Stream`.
#[derive(Debug)]
pub struct Interval {
    sleep: Sleep,
    period: Duration,
    missed: MissedTickBehavior,
}

/// What an [`Interval`] does after a tick that is at least one period late.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MissedTickBehavior {
    /// Skips the missed ticks, and keeps the original schedule.
    #[default]
    Skip,
    /// Returns the missed ticks without waiting, and keeps the original schedule.
    Burst,
    /// Restarts the schedule from the late tick.
    Delay,
}

impl Interval {
    #[track_caller]
    fn new(start: Timestamp, period: Duration) -> Self {
        check_period(period);
        Self { sleep: Sleep::new(start), period, missed: MissedTickBehavior::Skip }
    }

    /// Waits for the next tick, and returns the time at which it was due.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no tick is lost.
    pub async fn tick(&mut self) -> Instant {
        poll_fn(|cx| self.poll_tick(cx)).await
    }

    /// The poll form of [`tick`](Self::tick).
    pub fn poll_tick(&mut self, cx: &mut Context<'_>) -> Poll<Instant> {
        ready!(Pin::new(&mut self.sleep).poll(cx));
        let (due, now) = (self.sleep.deadline, context::now());
        let next = match (due.saturating_add(self.period), self.missed) {
            (next, MissedTickBehavior::Skip) if next <= now => {
                due.compute_next_deadline(self.period, now)
            }
            (next, MissedTickBehavior::Delay) if next <= now => now.saturating_add(self.period),
            (next, _) => next,
        };
        self.sleep.set_deadline(next);
        Poll::Ready(due.into())
    }

    /// Schedules the next tick one period from now.
    pub fn reset(&mut self) {
        self.reset_after(self.period);
    }

    /// Makes the next tick due now.
    pub fn reset_immediately(&mut self) {
        self.reset_after(Duration::ZERO);
    }

    /// Schedules the next tick `delay` from now.
    pub fn reset_after(&mut self, delay: Duration) {
        self.reset_at(context::compute_deadline(delay).into());
    }

    /// Schedules the next tick at `deadline`. Later ticks continue from there.
    pub fn reset_at(&mut self, deadline: Instant) {
        self.sleep.reset(deadline);
    }

    /// The time between ticks.
    pub fn period(&self) -> Duration {
        self.period
    }

    /// How it handles missed ticks.
    pub fn missed_tick_behavior(&self) -> MissedTickBehavior {
        self.missed
    }

    /// Sets how it handles missed ticks. The default is to skip them.
    pub fn set_missed_tick_behavior(&mut self, behavior: MissedTickBehavior) {
        self.missed = behavior;
    }
}

#[cfg(feature = "io")]
impl futures_core::Stream for Interval {
    type Item = Instant;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Instant>> {
        self.poll_tick(cx).map(Some)
    }
}
