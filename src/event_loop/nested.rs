//! Iterations that run inside an external runtime's wait.
//!
//! Returning from that wait costs a system call. A request that goes from a task to the runtime's
//! connection task and back would pay it each time, so the runtime runs the iteration itself.

use super::parker::has_work;
use super::{EventLoop, run};
use crate::reactor::clock::Timestamp;
use crate::reactor::pending::{self, Phase};

impl EventLoop {
    /// Sets whether the caller that runs the loop would only start another iteration after this one.
    #[inline]
    pub(crate) fn set_continuous(&self, is_continuous: bool) {
        self.core.parker.set_continuous(is_continuous);
    }

    /// Whether the current wait can contain iterations.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub(crate) fn allows_nested_iterations(&self) -> bool {
        self.core.parker.allows_nested_iterations()
            && !self.core.quit_requested.get()
            && !self.supervisor().has_watchdog()
            && !self.is_inherited()
    }

    /// Runs an iteration without its poll and its failures, from `ExternalRuntime::park`. Returns
    /// whether that wait can continue.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    pub(crate) fn run_nested_iteration(&self) -> bool {
        if self.allows_nested_iterations() && pending::has_work() {
            if self.may_have_due_timers() {
                // Input that arrived before a deadline precedes its timer, which requires a poll.
                return false;
            }
            self.metrics().iterations.add(1);
            run::run_phases(self, None);
        }
        if !self.allows_nested_iterations() {
            // Makes the enclosing iteration complete, so that its caller sees the change.
            pending::set(Phase::Calls);
        }
        !has_work(self) && self.update_deadline() && self.core.shared.queue().park()
    }

    fn may_have_due_timers(&self) -> bool {
        let timers = &self.core.timers;
        timers.insert_pending_timers(&self.core.clock);
        timers.len() > 0 && timers.earliest_deadline() <= Timestamp::now()
    }

    /// Makes the poller's fd readable at the next deadline. False if that needs a new wait.
    fn update_deadline(&self) -> bool {
        let (core, now) = (&*self.core, Timestamp::now());
        core.shrink_schedule.shrink_if_due(self, now);
        let wake_time =
            core.timers.compute_wake_time(self, now).min(core.shrink_schedule.deadline());
        let mut poller = core.channels.poller();
        now < wake_time
            && poller.set_deadline(now, wake_time).is_none()
            && poller.limit_timeout(None).is_none()
    }
}
