//! The poll phase: the choice between not waiting, spinning, blocking and advancing virtual time.

use std::cell::Cell;
use std::io;
use std::panic::Location;
use std::time::Duration;

use super::external::ExternalRuntime;
use super::hooks::Hooks;
use super::throttle::PollThrottle;
use super::{EventLoop, virtual_time};
use crate::reactor::clock::Timestamp;
use crate::reactor::pending;

pub(super) struct Parker {
    busy_poll: Duration,
    before_sleep: Hooks,
    after_wake: Hooks,
    /// Whether `run`, or a `block_on` whose future is unfinished, is running the loop.
    is_continuous: Cell<bool>,
    throttle: PollThrottle,
}

impl EventLoop {
    /// Calls `f` whenever the loop has no work and is about to wait. If `f` adds work, the wait
    /// returns immediately.
    #[track_caller]
    pub fn before_sleep(&self, f: impl FnMut(&Self) + 'static) {
        self.core.parker.before_sleep.push(Location::caller(), f);
    }

    /// Calls `f` after each wait that [`before_sleep`](Self::before_sleep) precedes, before the
    /// iteration's callbacks.
    #[track_caller]
    pub fn after_wake(&self, f: impl FnMut(&Self) + 'static) {
        self.core.parker.after_wake.push(Location::caller(), f);
    }
}

impl Parker {
    pub(super) fn new(busy_poll: Duration) -> Self {
        Self {
            busy_poll,
            before_sleep: Hooks::default(),
            after_wake: Hooks::default(),
            throttle: PollThrottle::default(),
            is_continuous: Cell::new(false),
        }
    }

    pub(super) fn set_continuous(&self, is_continuous: bool) {
        self.is_continuous.set(is_continuous);
    }

    /// Whether nothing has to happen between one wait and the next.
    pub(super) fn allows_nested_iterations(&self) -> bool {
        self.is_continuous.get()
            && self.busy_poll.is_zero()
            && self.before_sleep.is_empty()
            && self.after_wake.is_empty()
    }

    /// Polls for events, waiting at most `timeout` for work. Returns the real time after the poll,
    /// if it had to be read.
    #[inline]
    pub(super) fn poll(
        &self,
        event_loop: &EventLoop,
        timeout: Option<Duration>,
    ) -> io::Result<Option<Timestamp>> {
        if event_loop.is_inherited() {
            event_loop.channels().poller().check_owner()?;
        }
        if timeout != Some(Duration::ZERO) && !pending::has_work() {
            if !event_loop.core.shared.queue().is_notified() {
                return self.wait(event_loop, timeout.unwrap_or(Duration::MAX));
            }
            // A sender pushed while the last batch ran. Draining item by item would move cache
            // lines back and forth, so pause for under a microsecond to let a batch form.
            (0..32).for_each(|_| std::hint::spin_loop());
        }
        if let Some(runtime) = event_loop.external_runtime() {
            runtime.poll(event_loop, false);
        }
        if has_kernel_sources(event_loop) && !self.throttle.should_skip_poll() {
            let has_events =
                event_loop.channels().poll(event_loop.clock(), Some(Duration::ZERO))?;
            // `busy_poll` asks for the lowest latency, and the test modes for a reproducible order.
            if self.busy_poll.is_zero()
                && !event_loop.clock().is_virtual()
                && event_loop.rng().is_none()
            {
                self.throttle.record_poll(has_events);
            }
        }
        Ok(None)
    }

    /// Makes the next iteration poll the kernel.
    pub(super) fn reset_throttle(&self) {
        self.throttle.reset();
    }

    fn wait(&self, event_loop: &EventLoop, timeout: Duration) -> io::Result<Option<Timestamp>> {
        self.throttle.reset();
        let mut now = Timestamp::now();
        let deadline = now.saturating_add(timeout);
        if event_loop.clock().is_virtual() {
            // Hooks may add work, so they run before the clock advances.
            let max_step = if self.before_sleep.is_empty() { timeout } else { Duration::ZERO };
            if skip_virtual_time(event_loop, max_step)? {
                return Ok(None);
            }
        } else if has_due_timers(event_loop, now) {
            return poll_without_waiting(event_loop).map(|_| None);
        }

        let had_hooks = self.before_sleep.run(event_loop);
        if had_hooks && event_loop.clock().is_virtual() && skip_virtual_time(event_loop, timeout)? {
            self.after_wake.run(event_loop);
            return Ok(None);
        }
        // A poll may have consumed the deadline timer's event, which only a later `now` accounts for.
        if had_hooks || event_loop.clock().is_virtual() {
            now = Timestamp::now();
        }
        event_loop.metrics().toggle_idle(now);
        let result = self.park(event_loop, &mut now, deadline);
        event_loop.metrics().toggle_idle(now);
        self.after_wake.run(event_loop);
        result.map(|()| Some(now))
    }

    /// Waits until there is work, or until `deadline`. Signals, early timer expirations and
    /// shrinking do not end the wait.
    fn park(
        &self,
        event_loop: &EventLoop,
        now: &mut Timestamp,
        deadline: Timestamp,
    ) -> io::Result<()> {
        let core = &*event_loop.core;
        let spin_until = now.saturating_add(self.busy_poll);
        // A hook may have added work.
        let is_busy = has_work(event_loop);
        loop {
            core.shrink_schedule.shrink_if_due(event_loop, *now);
            let wake_time = match core.timers.compute_wake_time(event_loop, *now).min(deadline) {
                Timestamp::NEVER => Timestamp::NEVER,
                wake_time => wake_time.saturating_sub(self.busy_poll),
            };
            let has_events = if is_busy || *now < spin_until || wake_time <= *now {
                poll_all_sources(event_loop, !is_busy)?
            } else {
                let report_at = virtual_time::report_stuck_holds(event_loop, *now);
                block(
                    event_loop,
                    *now,
                    wake_time.min(core.shrink_schedule.deadline()).min(report_at),
                )?
            };
            *now = Timestamp::now();
            if is_busy
                || has_events
                || has_work(event_loop)
                || deadline <= *now
                || has_due_timers(event_loop, *now)
            {
                return Ok(());
            }
        }
    }

    /// Returns whether there were any hooks.
    pub(super) fn drop_hooks(&self, event_loop: &EventLoop) -> bool {
        self.before_sleep.drop_all(event_loop) | self.after_wake.drop_all(event_loop)
    }
}

/// Whether this thread or another has given the loop work that must run without waiting.
pub(super) fn has_work(event_loop: &EventLoop) -> bool {
    pending::has_work() || event_loop.core.shared.queue().is_notified()
}

/// Advances virtual time by at most `max_step`, unless there is work. Returns false if the loop has to
/// wait in real time.
fn skip_virtual_time(event_loop: &EventLoop, max_step: Duration) -> io::Result<bool> {
    // A hold is released after its result is sent, so check holds before the remote queue.
    let max_step =
        if event_loop.core.shared.clock_holds().is_held() { Duration::ZERO } else { max_step };
    Ok(poll_without_waiting(event_loop)?
        || has_work(event_loop)
        || virtual_time::skip_to_next_deadline(event_loop, max_step))
}

fn has_due_timers(event_loop: &EventLoop, now: Timestamp) -> bool {
    let timers = event_loop.timers();
    timers.compute_wake_time(event_loop, now) <= now && timers.collect_due(now)
}

/// Returns whether there are events.
#[inline]
fn poll_without_waiting(event_loop: &EventLoop) -> io::Result<bool> {
    poll_all_sources(event_loop, false)
}

#[inline]
fn poll_all_sources(event_loop: &EventLoop, is_spinning: bool) -> io::Result<bool> {
    if let Some(runtime) = event_loop.external_runtime() {
        runtime.poll(event_loop, is_spinning);
    }
    Ok(has_kernel_sources(event_loop)
        && event_loop.channels().poll(event_loop.clock(), Some(Duration::ZERO))?)
}

/// Timers are found by the clock and remote work by a flag, so only channels need the kernel.
#[inline]
fn has_kernel_sources(event_loop: &EventLoop) -> bool {
    event_loop.channels().len() > 0 || event_loop.core.host.is_attached()
}

/// Blocks until an event, a push from another thread, or `wake_time`. Returns whether there are
/// events.
fn block(event_loop: &EventLoop, now: Timestamp, wake_time: Timestamp) -> io::Result<bool> {
    let timeout = event_loop.channels().poller().set_deadline(now, wake_time);
    let remote_queue = event_loop.core.shared.queue();
    if !remote_queue.park() {
        return Ok(false);
    }
    let result = match event_loop.external_runtime() {
        None => event_loop
            .channels()
            .poll(event_loop.clock(), timeout)
            .inspect(|_| event_loop.metrics().wakeups.add(1)),
        Some(runtime) => block_in_runtime(event_loop, runtime, timeout),
    };
    remote_queue.cancel_park();
    result
}

fn block_in_runtime(
    event_loop: &EventLoop,
    runtime: &dyn ExternalRuntime,
    timeout: Option<Duration>,
) -> io::Result<bool> {
    let channels = event_loop.channels();
    // The runtime sees only edges of the poller's fd. A level-triggered channel that is still ready
    // causes none, and neither do events that did not fit in the last poll.
    if channels.had_events() && channels.poll(event_loop.clock(), Some(Duration::ZERO))? {
        runtime.poll(event_loop, false);
        return Ok(true);
    }
    let timeout = channels.poller().limit_timeout(timeout);
    if runtime.park(event_loop, timeout) || timeout.is_some() {
        return channels.poll(event_loop.clock(), Some(Duration::ZERO));
    }
    Ok(false)
}
