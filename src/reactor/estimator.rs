//! A cheap upper bound of the current time, for bursts of timers.
//!
//! Reading the clock is most of the cost of arming a timer. For a few microseconds after a reading,
//! the time is instead extrapolated from the CPU's counter. Every error is rounded up, so a deadline
//! can be about a microsecond late but is never early. The rate is measured during the bursts
//! themselves, so nothing waits for a calibration.

use std::cell::Cell;
use std::ops::Range;

use super::clock::Timestamp;
use crate::sys::tsc;

/// How long after a reading the time is extrapolated.
const WINDOW_NANOS: u64 = 8000;
/// Covers a read of the counter that the processor executes out of order.
const MARGIN_NANOS: u64 = 100;
/// The rate is measured over this many ticks, which is too short to include a system suspend.
const CALIBRATION_TICKS: Range<u64> = 1 << 18..1 << 22;
/// A thread that arms fewer timers than this never uses the counter.
const MIN_READINGS: u32 = 1024;

#[derive(Clone, Copy)]
struct Sample {
    ticks: u64,
    nanos: u64,
}

struct Estimator {
    /// The last reading. Its ticks were read before its time, which makes an estimate late.
    base: Cell<Sample>,
    /// The start of the calibration. Its ticks were read after its time, which makes the rate high.
    anchor: Cell<Sample>,
    /// Nanoseconds per tick, with 32 fractional bits.
    rate: Cell<u64>,
    /// The window in ticks, or zero until the rate is known.
    window_ticks: Cell<u64>,
    /// Results never decrease, so that equal delays keep their order.
    last_result: Cell<u64>,
    reading_count: Cell<u32>,
}

thread_local! {
    static ESTIMATOR: Estimator = const {
        Estimator {
            base: Cell::new(Sample { ticks: 0, nanos: 0 }),
            anchor: Cell::new(Sample { ticks: 0, nanos: 0 }),
            rate: Cell::new(0),
            window_ticks: Cell::new(0),
            last_result: Cell::new(0),
            reading_count: Cell::new(0),
        }
    };
}

/// A time that is not before the current one.
#[inline]
pub(super) fn estimate_now() -> Timestamp {
    ESTIMATOR.with(|estimator| {
        let nanos = estimator.extrapolate().unwrap_or_else(|| estimator.read_clock());
        estimator.last_result.update(|last| last.max(nanos));
        Timestamp(estimator.last_result.get())
    })
}

impl Estimator {
    #[inline]
    fn extrapolate(&self) -> Option<u64> {
        let window_ticks = Some(self.window_ticks.get()).filter(|&ticks| ticks > 0)?;
        let base = self.base.get();
        let ticks = tsc::read_counter().wrapping_sub(base.ticks);
        (ticks < window_ticks)
            .then(|| base.nanos + MARGIN_NANOS + ((ticks * self.rate.get()) >> 32))
    }

    #[inline(never)]
    fn read_clock(&self) -> u64 {
        if self.reading_count.get() < MIN_READINGS || !tsc::is_reliable() {
            self.reading_count.update(|count| count.saturating_add(1));
            return Timestamp::now().0;
        }
        let sample = Sample { ticks: tsc::read_counter(), nanos: Timestamp::now().0 };
        self.base.set(sample);
        let ticks = sample.ticks.wrapping_sub(self.anchor.get().ticks);
        let nanos = sample.nanos - self.anchor.get().nanos;
        if CALIBRATION_TICKS.contains(&ticks) && (1..1 << 31).contains(&nanos) {
            // NTP can speed the clock up by a tenth.
            let rate = ((nanos + nanos / 8) << 32).div_ceil(ticks);
            self.rate.set(rate);
            self.window_ticks.set((WINDOW_NANOS << 32) / rate);
        }
        if ticks >= CALIBRATION_TICKS.start {
            self.anchor.set(Sample { ticks: tsc::read_counter(), ..sample });
        }
        sample.nanos
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_is_never_early_and_never_decreases() {
        let mut previous = Timestamp::default();
        for _ in 0..200_000 {
            let before = Timestamp::now();
            let estimate = estimate_now();
            assert!(estimate >= before.max(previous));
            assert!(estimate.0 <= Timestamp::now().0 + WINDOW_NANOS + MARGIN_NANOS);
            previous = estimate;
        }
    }
}
