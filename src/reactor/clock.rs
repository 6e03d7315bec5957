//! The loop's clock, and its representation of time.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::estimator;

/// Timestamp zero. It is a year in the past, so that past deadlines keep their order.
static EPOCH: LazyLock<Instant> = LazyLock::new(|| {
    let now = Instant::now();
    now.checked_sub(Duration::from_secs(365 * 86_400)).unwrap_or(now)
});

thread_local! {
    static LAST_READING: Cell<Timestamp> = const { Cell::new(Timestamp(0)) };
}

/// An [`Instant`] as nanoseconds in one word. Arithmetic saturates at [`Timestamp::NEVER`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(pub(super) u64);

impl Timestamp {
    /// Represents every time more than about 580 years in the future.
    pub(crate) const NEVER: Self = Self(u64::MAX);

    /// Reads the system's monotonic clock.
    #[inline]
    pub(crate) fn now() -> Self {
        let now = Instant::now().into();
        LAST_READING.set(now);
        now
    }

    /// A cheaper [`now`](Self::now) that can be about a microsecond late.
    #[inline]
    pub(crate) fn estimate_now() -> Self {
        estimator::estimate_now()
    }

    /// The deadline of a timer with this `delay`. From a millisecond on, it may be rounded up slightly.
    #[inline]
    pub(crate) fn after(delay: Duration) -> Self {
        let now = if delay < Duration::from_millis(1) { Self::now() } else { Self::estimate_now() };
        now.saturating_add(delay)
    }

    /// This thread's last result of [`now`](Self::now): a lower bound of the time that costs nothing.
    #[inline]
    pub(crate) fn last_reading() -> Self {
        LAST_READING.get()
    }

    #[inline]
    pub(crate) fn saturating_add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(to_nanos(duration)))
    }

    pub(crate) fn saturating_sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(to_nanos(duration)))
    }

    pub(crate) fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// The first of `self + period`, `self + 2 * period` and so on that is later than `now`.
    pub(crate) fn compute_next_deadline(self, period: Duration, now: Self) -> Self {
        let period = to_nanos(period);
        let period_count = now.0.saturating_sub(self.0) / period + 1;
        Self(self.0.saturating_add(period_count.saturating_mul(period)))
    }
}

impl From<Instant> for Timestamp {
    #[inline]
    fn from(instant: Instant) -> Self {
        Self(to_nanos(instant.saturating_duration_since(*EPOCH)))
    }
}

impl From<Timestamp> for Instant {
    fn from(timestamp: Timestamp) -> Self {
        *EPOCH + Duration::from_nanos(timestamp.0)
    }
}

#[inline]
fn to_nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// The system's monotonic clock, or a virtual one.
pub(crate) struct Clock {
    virtual_now: Option<Cell<Timestamp>>,
}

impl Clock {
    pub(crate) fn new(is_virtual: bool, now: Timestamp) -> Self {
        Self { virtual_now: is_virtual.then_some(Cell::new(now)) }
    }

    #[inline]
    pub(crate) fn now(&self) -> Timestamp {
        self.virtual_now().unwrap_or_else(Timestamp::now)
    }

    /// A lower bound of [`now`](Self::now) that does not read the system's clock.
    #[inline]
    pub(crate) fn last_reading(&self) -> Timestamp {
        self.virtual_now().unwrap_or_else(Timestamp::last_reading)
    }

    #[inline]
    pub(crate) fn virtual_now(&self) -> Option<Timestamp> {
        self.virtual_now.as_ref().map(Cell::get)
    }

    pub(crate) fn is_virtual(&self) -> bool {
        self.virtual_now.is_some()
    }

    /// Moves a virtual clock forward, but never to [`Timestamp::NEVER`].
    pub(crate) fn advance_to(&self, timestamp: Timestamp) {
        if let Some(now) = &self.virtual_now {
            now.set(timestamp.clamp(now.get(), Timestamp(u64::MAX - 1)));
        }
    }
}
