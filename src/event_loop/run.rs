//! One iteration of the loop, and the methods that run iterations.

use std::io;
use std::panic::{self, Location};
use std::time::Duration;

use super::{EventLoop, Failure, Kind, State};
use crate::reactor::clock::Timestamp;
use crate::reactor::pending::{self, Phase};

/// Marks the loop as running, and grants the right to run iterations.
pub(crate) struct RunGuard<'a>(&'a EventLoop);

impl<'a> RunGuard<'a> {
    /// Runs each phase once. If no phase has work, first waits at most `timeout` for some.
    pub(crate) fn run_iteration(&self, timeout: Option<Duration>) -> Result<(), Failure> {
        let (event_loop, core) = (self.0, &*self.0.core);
        event_loop.metrics().iterations.add(1);

        let woken_at = core
            .parker
            .poll(event_loop, timeout)
            .map_err(|error| Failure::from_error(Kind::Channel, Location::caller(), error))?;
        event_loop.run_in_callback_context(
            #[inline(always)]
            || {
                run_phases(event_loop, woken_at);
                if pending::take(Phase::Failures) {
                    core.supervisor.deliver_failures(event_loop)?;
                }
                Ok(())
            },
        )
    }

    #[track_caller]
    pub(crate) fn new(event_loop: &'a EventLoop) -> Self {
        assert!(
            event_loop.core.state.get() == State::Idle,
            "the event loop is already running: it cannot be run from one of its callbacks or tasks"
        );
        if let Some(runtime) = event_loop.external_runtime() {
            runtime.prepare_run();
        }
        event_loop.core.state.set(State::Running);
        event_loop.metrics().busy.toggle(Timestamp::now());
        event_loop.refresh_metrics();
        event_loop.core.host.suspend(event_loop);
        event_loop.core.parker.reset_throttle();
        Self(event_loop)
    }
}

/// The phases between the poll and the failures.
#[inline(always)]
pub(super) fn run_phases(event_loop: &EventLoop, woken_at: Option<Timestamp>) {
    let core = &*event_loop.core;
    pending::take(Phase::Quit);
    core.calls.drain_remote_queue(event_loop);
    // Timers that are armed after this point fire in a later iteration.
    core.timers.open_batch(&core.clock);

    let had_events = core.channels.dispatch_events(event_loop, woken_at);
    core.timers.fire_due_timers(event_loop, woken_at.filter(|_| !had_events));
    if pending::take(Phase::Calls) {
        core.calls.run_batch(event_loop);
    }
    loop {
        if pending::take(Phase::Tasks) {
            core.drivers.run(event_loop, Phase::Tasks);
        }
        if pending::take(Phase::Flush) {
            core.drivers.run(event_loop, Phase::Flush);
        }
        // A long batch of tasks pauses for timers that expire during it.
        if !pending::take(Phase::Resume) {
            break;
        }
        core.timers.open_batch(&core.clock);
        core.timers.fire_due_timers(event_loop, None);
    }

    record_sizes(event_loop);
    core.shrink_schedule.tick(event_loop);
}

impl Drop for RunGuard<'_> {
    fn drop(&mut self) {
        let (event_loop, now) = (self.0, Timestamp::now());
        event_loop.core.state.set(State::Idle);
        event_loop.set_continuous(false);
        event_loop.metrics().busy.toggle(now);
        event_loop.core.shrink_schedule.shrink_if_due(event_loop, now);
        event_loop.core.host.resume(event_loop);
    }
}

impl EventLoop {
    /// Runs the loop until [`quit`](Self::quit) is called or a callback fails. It can be run again.
    ///
    /// # Errors
    ///
    /// The error that a callback returned, unless there is a [failure handler](Self::on_failure),
    /// or the OS error if polling fails.
    ///
    /// # Panics
    ///
    /// If the loop is already running. Resumes a callback's panic, unless there is a handler.
    #[track_caller]
    pub fn run(&self) -> io::Result<()> {
        let guard = RunGuard::new(self);
        self.set_continuous(true);
        if self.core.quit_requested.get() {
            pending::set(Phase::Quit);
        }
        loop {
            let result = guard.run_iteration(None);
            if self.core.quit_requested.take() || result.is_err() {
                pending::take(Phase::Quit);
                return result.map_err(resume_failure);
            }
        }
    }

    /// Runs one iteration: a poll, channel callbacks, due timers, queued calls and a batch of tasks.
    ///
    /// If there is no work, it first waits for some, for at most `timeout`.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    ///
    /// # Panics
    ///
    /// As for [`run`](Self::run).
    #[doc(alias = "run_once", alias = "iterate", alias = "dispatch")]
    #[track_caller]
    pub fn turn(&self, timeout: Option<Duration>) -> io::Result<()> {
        RunGuard::new(self).run_iteration(timeout).map_err(resume_failure)
    }

    /// Makes [`run`](Self::run) return at the end of the current iteration. If `run` is not running,
    /// its next call returns after one iteration.
    pub fn quit(&self) {
        self.core.quit_requested.set(true);
        pending::set(Phase::Quit);
    }

    /// Whether the readiness events and timers from before `time` have all been delivered.
    pub(crate) fn has_processed_events_until(&self, time: Timestamp) -> bool {
        let has_processed = self.core.channels.has_polled_since(time)
            && self.core.timers.has_fired_until(time)
            && self.external_runtime().is_none_or(|runtime| runtime.has_polled_since(time));
        if !has_processed {
            self.request_poll();
        }
        has_processed
    }

    /// Whether the events of `poll_count` complete polls of the kernel have been delivered.
    pub(crate) fn has_completed_polls(&self, poll_count: u64) -> bool {
        let has_completed = self.core.channels.has_completed_polls(poll_count);
        if !has_completed {
            self.request_poll();
        }
        has_completed
    }

    fn request_poll(&self) {
        if let Some(runtime) = self.external_runtime() {
            runtime.request_poll();
            // The caller may be a task of that runtime, whose retries would not end the loop's wait.
            pending::set(Phase::Calls);
        }
    }

    /// Updates the metrics that are otherwise updated by iterations.
    pub(crate) fn refresh_metrics(&self) {
        record_sizes(self);
        self.core.drivers.for_each(|driver| driver.record_metrics(self.metrics()));
    }
}

#[inline]
fn record_sizes(event_loop: &EventLoop) {
    let (core, metrics) = (&*event_loop.core, event_loop.metrics());
    metrics.timers.set(core.timers.len() as u64);
    metrics.channels.set(core.channels.len() as u64);
    metrics.calls.set(core.calls.len() as u64);
}

/// Returns a failure's error, or resumes its panic.
fn resume_failure(failure: Failure) -> io::Error {
    log!(Debug, "{failure}");
    match failure.into_panic() {
        Ok(payload) => panic::resume_unwind(payload),
        Err(error) => error,
    }
}
