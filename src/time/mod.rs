//! Sleeps, timeouts and intervals, on the same timers as
//! [`EventLoop::run_after`](crate::EventLoop::run_after).
//!
//! None of them completes early. All follow the loop's clock, which may be
//! [virtual](crate::Builder::virtual_time).

mod interval;
mod sleep;
mod timeout;

#[doc(no_inline)]
pub use std::time::Duration;
use std::time::Instant;

pub use interval::{Interval, MissedTickBehavior, interval, interval_at};
pub use sleep::{Sleep, sleep, sleep_until};
pub use timeout::{Elapsed, Timeout, timeout, timeout_at};

use crate::event_loop::context;

/// The current time by this thread's loop, or by the real clock if the thread has none.
pub fn now() -> Instant {
    context::now().into()
}

/// The time since `earlier` by [`now`], or zero if that is in the future. Unlike
/// [`Instant::elapsed`], it is correct on [virtual time](crate::Builder::virtual_time).
pub fn elapsed(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}
