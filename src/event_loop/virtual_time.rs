//! Advancing a virtual clock, and preventing that.

use std::fmt;
use std::panic::Location;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use slab::Slab;

use super::{EventLoop, Shared};
use crate::reactor::clock::Timestamp;
use crate::reactor::pending::{self, Phase};
use crate::util::{SourceLocation, lock, report_error};

/// A hold that delays a timer for this long in real time is reported as a possible deadlock.
const REPORT_DELAY: Duration = Duration::from_secs(1);

/// For each live [`ClockHold`], where it was created and when it is to be reported.
#[derive(Default)]
pub(super) struct ClockHolds(Mutex<Slab<(SourceLocation, Timestamp)>>);

impl ClockHolds {
    pub(super) fn is_held(&self) -> bool {
        !lock(&self.0).is_empty()
    }
}

/// Reports each line whose holds have kept a timer from firing for too long. Returns when to check again.
#[inline]
pub(super) fn report_stuck_holds(event_loop: &EventLoop, real_now: Timestamp) -> Timestamp {
    if !event_loop.clock().is_virtual()
        || event_loop.timers().earliest_deadline() == Timestamp::NEVER
    {
        return Timestamp::NEVER;
    }
    let (mut stuck, mut next_check) = (Vec::new(), Timestamp::NEVER);
    for (_, (location, report_at)) in lock(&event_loop.core.shared.clock_holds().0).iter_mut() {
        if *report_at <= real_now {
            if !stuck.contains(location) {
                stuck.push(*location);
            }
            *report_at = Timestamp::NEVER;
        }
        next_check = next_check.min(*report_at);
    }
    for location in stuck {
        report_error(format_args!(
            "possible deadlock: virtual time has been held for over {REPORT_DELAY:?} by the clock \
             hold or blocking job from {location}, and timers cannot fire until that ends"
        ));
    }
    next_check
}

/// Advances virtual time to the next deadline, by at most `max_step`. Returns false if the loop has
/// to wait in real time instead.
pub(super) fn skip_to_next_deadline(event_loop: &EventLoop, max_step: Duration) -> bool {
    let (clock, timers) = (event_loop.clock(), event_loop.timers());
    let limit = clock.now().saturating_add(max_step);
    timers.insert_pending_timers(clock);
    while !timers.collect_due(clock.now()) {
        let deadline = timers.find_next_deadline();
        if max_step.is_zero() || deadline == Timestamp::NEVER {
            return false;
        } else if clock.now() == limit {
            break;
        }
        clock.advance_to(deadline.min(limit));
    }
    true
}

impl EventLoop {
    /// Advances [virtual time](crate::Builder::virtual_time) by `duration`. The timers that expire
    /// fire in the next iteration, as if the loop had been blocked for that long.
    ///
    /// # Panics
    ///
    /// If the loop uses the real clock.
    #[track_caller]
    pub fn advance(&self, duration: Duration) {
        let clock = &self.core.clock;
        assert!(clock.is_virtual(), "advance requires a loop built with virtual_time(true)");
        clock.advance_to(clock.now().saturating_add(duration));
        pending::set(Phase::Timers);
    }

    /// Prevents [virtual time](crate::Builder::virtual_time) from advancing automatically until the
    /// guard is dropped. Pass one to another thread whose result must arrive before any timeout.
    ///
    /// If that result depends on a virtual sleep, the program deadlocks. So a guard that is over a
    /// second old and delays a timer is reported to the logger or stderr, with its source line.
    #[track_caller]
    pub fn hold_clock(&self) -> ClockHold {
        let location = Location::caller();
        ClockHold(self.core.clock.is_virtual().then(|| {
            let hold = (location, Timestamp::now().saturating_add(REPORT_DELAY));
            (Arc::clone(&self.core.shared), lock(&self.core.shared.clock_holds().0).insert(hold))
        }))
    }
}

/// Prevents a loop's virtual clock from advancing automatically. See [`EventLoop::hold_clock`].
#[doc(alias = "ClockGuard")]
#[must_use = "dropping it releases the clock"]
pub struct ClockHold(Option<(Arc<Shared>, usize)>);

impl Drop for ClockHold {
    fn drop(&mut self) {
        let Some((shared, key)) = &self.0 else { return };
        let mut holds = lock(&shared.clock_holds().0);
        holds.remove(*key);
        if holds.is_empty() {
            *holds = Slab::new();
            drop(holds);
            shared.queue().push(|_| {});
        }
    }
}

impl fmt::Debug for ClockHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClockHold").finish_non_exhaustive()
    }
}
