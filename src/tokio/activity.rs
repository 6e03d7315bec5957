//! Accounting for tokio's tasks in the loop's stats and stall reports.
//!
//! They run in the poll phase, which the loop otherwise counts as idle and does not monitor.

use std::cell::Cell;
use std::time::Duration;

use crate::event_loop::{EventLoop, Kind};
use crate::reactor::clock::Timestamp;
use crate::util::SourceLocation;

pub(super) struct Activity {
    /// Whether the watchdog is timing tokio's scheduler.
    is_monitored: Cell<bool>,
    location: SourceLocation,
}

impl Activity {
    pub(super) fn new(location: SourceLocation) -> Self {
        Self { is_monitored: Cell::new(false), location }
    }

    /// Calls `run_scheduler` as busy time, except between `suspend` and `resume`. It must call its
    /// argument between rounds of tasks.
    ///
    /// Returns `None` after a panic. tokio catches those of its tasks, but not those of the wakers
    /// that its drivers call.
    pub(super) fn record<R>(
        &self,
        event_loop: &EventLoop,
        run_scheduler: impl FnOnce(&dyn Fn()) -> R,
    ) -> Option<R> {
        let was_idle = event_loop.metrics().idle.is_running();
        set_idle(event_loop, false);
        let result = self.monitor(event_loop, run_scheduler);
        set_idle(event_loop, was_idle);
        result
    }

    /// As [`record`](Self::record), for a loop that spins. Most of that time goes to polls that find
    /// nothing, so only the increase of tokio's own `get_busy_time` counts as busy.
    pub(super) fn record_spin(
        &self,
        event_loop: &EventLoop,
        get_busy_time: impl Fn() -> Duration,
        run_scheduler: impl FnOnce(&dyn Fn()),
    ) {
        let (start, busy_time_before) = (Timestamp::now(), get_busy_time());
        event_loop.metrics().toggle_idle(start);
        self.monitor(event_loop, run_scheduler);
        let end = start.saturating_add(get_busy_time().saturating_sub(busy_time_before));
        event_loop.metrics().toggle_idle(end.min(Timestamp::now()));
    }

    /// Called before tokio blocks in its poller.
    pub(super) fn suspend(&self, event_loop: &EventLoop) {
        self.set_monitored(event_loop, false);
        set_idle(event_loop, true);
    }

    /// Called after tokio has blocked in its poller.
    pub(super) fn resume(&self, event_loop: &EventLoop) {
        event_loop.metrics().wakeups.add(1);
        set_idle(event_loop, false);
        self.set_monitored(event_loop, true);
    }

    fn monitor<R>(
        &self,
        event_loop: &EventLoop,
        run_scheduler: impl FnOnce(&dyn Fn()) -> R,
    ) -> Option<R> {
        let restart_timing = || {
            self.set_monitored(event_loop, false);
            self.set_monitored(event_loop, true);
        };
        let run = || run_scheduler(&restart_timing);
        let result = event_loop.supervisor().catch_panic(Kind::TokioTask, self.location, run);
        self.set_monitored(event_loop, false);
        result
    }

    fn set_monitored(&self, event_loop: &EventLoop, is_monitored: bool) {
        match (self.is_monitored.replace(is_monitored), is_monitored) {
            (false, true) => event_loop.supervisor().start_timing(Kind::TokioTask, self.location),
            (true, false) => event_loop.supervisor().stop_timing(),
            _ => {}
        }
    }
}

fn set_idle(event_loop: &EventLoop, is_idle: bool) {
    if event_loop.metrics().idle.is_running() != is_idle {
        event_loop.metrics().toggle_idle(Timestamp::now());
    }
}
