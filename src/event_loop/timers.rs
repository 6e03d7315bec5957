//! Arming, cancelling and firing timers, whether they run a callback or wake a task.

use std::cell::{Cell, RefCell};
use std::mem;
use std::panic::Location;
use std::rc::Rc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Call, EventLoop, Kind, Shared, context};
use crate::reactor::clock::{Clock, Timestamp};
use crate::reactor::timer_queue::{TimerId, TimerInfo, TimerKey, TimerQueue};
use crate::util::key::{GlobalKey, Key};
use crate::util::{Shrink, SourceLocation};

pub(crate) struct Timers {
    queue: RefCell<TimerQueue<TimerCallback>>,
    /// The time of the last timer phase.
    fired_until: Cell<Timestamp>,
    /// From when an iteration has inserted its pending timers until it has fired them.
    is_batch_open: Cell<bool>,
}

pub(super) enum TimerCallback {
    Once(Call),
    /// Reference-counted, so that it can run while it stays in the queue.
    Periodic(Duration, Rc<RefCell<PeriodicFn>>),
}

type PeriodicFn = dyn FnMut(&EventLoop, TimerId);

impl TimerCallback {
    #[inline]
    pub(super) fn once(f: impl FnOnce(&EventLoop) + 'static) -> Self {
        Self::Once(Call::new(Location::caller(), f))
    }

    pub(super) fn periodic(period: Duration, f: impl FnMut(&EventLoop, TimerId) + 'static) -> Self {
        Self::Periodic(period, Rc::new(RefCell::new(f)))
    }

    fn period(&self) -> Option<Duration> {
        if let Self::Periodic(period, _) = self { Some(*period) } else { None }
    }
}

#[track_caller]
pub(crate) fn check_period(period: Duration) {
    assert!(!period.is_zero(), "period must be greater than zero");
}

impl EventLoop {
    /// Calls `f` once, at `deadline` or as soon afterwards as possible. Timers with equal deadlines
    /// fire in the order in which they were armed.
    #[track_caller]
    pub fn run_at(&self, deadline: Instant, f: impl FnOnce(&Self) + 'static) -> TimerId {
        self.core.timers.arm_once(deadline.into(), Location::caller(), f)
    }

    /// Calls `f` once, after `delay`. Zero means in the next iteration, and `Duration::MAX` never.
    #[track_caller]
    pub fn run_after(&self, delay: Duration, f: impl FnOnce(&Self) + 'static) -> TimerId {
        self.core.timers.arm_once(context::compute_deadline(delay), Location::caller(), f)
    }

    /// Calls `f` every `period`, until it is cancelled. Each deadline is relative to the previous
    /// one, so the timer does not drift. Periods that the loop was too busy for are skipped.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let event_loop = handbell::EventLoop::new()?;
    /// let mut remaining = 3;
    /// event_loop.run_every(Duration::from_millis(1), move |event_loop, timer| {
    ///     remaining -= 1;
    ///     if remaining == 0 {
    ///         event_loop.cancel(timer);
    ///         event_loop.quit();
    ///     }
    /// });
    /// event_loop.run()?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `period` is zero.
    #[track_caller]
    pub fn run_every(&self, period: Duration, f: impl FnMut(&Self, TimerId) + 'static) -> TimerId {
        check_period(period);
        let deadline = self.core.clock.now().saturating_add(period);
        self.core.timers.arm(deadline, Location::caller(), TimerCallback::periodic(period, f), None)
    }

    /// Changes a timer's next deadline; a periodic timer continues from there. Returns false if the
    /// timer has fired, was cancelled or belongs to another loop.
    ///
    /// A timer that is already due keeps its position if `deadline` has passed too.
    pub fn reschedule(&self, timer: TimerId, deadline: Instant) -> bool {
        get_timers_for(self, timer).reschedule(&self.core.clock, timer, deadline.into())
    }

    /// Cancels a timer and drops its callback, even if it is due in the current iteration. Returns
    /// false if the timer has fired, was cancelled or belongs to another loop.
    #[inline]
    pub fn cancel(&self, timer: TimerId) -> bool {
        get_timers_for(self, timer).cancel(timer)
    }

    /// Names a timer for [`dump`](Self::dump). Returns false if it has fired or was cancelled.
    pub fn name_timer(&self, timer: TimerId, name: impl Into<String>) -> bool {
        let name = name.into();
        let mut queue = get_timers_for(self, timer).queue.borrow_mut();
        queue.find(timer).map(|key| queue.set_name(TimerKey::Callback(key), name)).is_some()
    }
}

/// The loop's timers, after receiving `timer` if it may still be in the remote queue.
#[inline]
fn get_timers_for(event_loop: &EventLoop, timer: TimerId) -> &Timers {
    if timer.is_remote() {
        event_loop.core.calls.drain_remote_queue(event_loop);
    }
    &event_loop.core.timers
}

impl Timers {
    pub(super) fn new(now: Timestamp, slack: Option<Duration>) -> Self {
        Self {
            queue: RefCell::new(TimerQueue::new(now, slack)),
            fired_until: Cell::new(now),
            is_batch_open: Cell::new(false),
        }
    }

    #[inline]
    pub(crate) fn arm_once(
        &self,
        deadline: Timestamp,
        location: SourceLocation,
        f: impl FnOnce(&EventLoop) + 'static,
    ) -> TimerId {
        self.arm(deadline, location, TimerCallback::once(f), None)
    }

    pub(super) fn arm(
        &self,
        deadline: Timestamp,
        location: SourceLocation,
        callback: TimerCallback,
        remote_id: Option<TimerId>,
    ) -> TimerId {
        let id = self.queue.borrow_mut().insert_callback(deadline, location, callback, remote_id);
        log!(Trace, "timer armed at {location}");
        id
    }

    pub(super) fn reschedule(&self, clock: &Clock, timer: TimerId, deadline: Timestamp) -> bool {
        let key = self.queue.borrow_mut().find(timer);
        key.map(|key| self.set_deadline(clock, TimerKey::Callback(key), deadline)).is_some()
    }

    /// Moves a sleep to an earlier `deadline`.
    pub(crate) fn advance_sleep(&self, clock: &Clock, key: Key, deadline: Timestamp) {
        // The new deadline may have passed, which the next poll detects by the last reading.
        clock.now();
        self.set_deadline(clock, TimerKey::Waker(key), deadline);
    }

    #[inline(never)]
    fn set_deadline(&self, clock: &Clock, timer: TimerKey, deadline: Timestamp) {
        let stays_due = |previous| {
            self.is_batch_open.get() && previous <= clock.last_reading() && deadline <= clock.now()
        };
        self.queue.borrow_mut().reschedule(timer, deadline, stays_due);
    }

    pub(super) fn cancel(&self, timer: TimerId) -> bool {
        let mut queue = self.queue.borrow_mut();
        let Some(key) = queue.find(timer) else { return false };
        let callback = queue.remove_callback(key);
        drop(queue);
        log!(Trace, "timer cancelled");
        drop(callback);
        true
    }

    /// Arms a timer that wakes `waker`. It stays until [`remove_sleep`](Self::remove_sleep).
    #[inline]
    pub(crate) fn arm_sleep(
        &self,
        deadline: Timestamp,
        location: SourceLocation,
        waker: Waker,
    ) -> Key {
        let key = self.queue.borrow_mut().insert_waker(deadline, location, waker);
        log!(Trace, "sleep timer armed at {location}");
        key
    }

    /// The fast path of `update_sleep`: the timer has not expired, holds `waker`, and needs no change to
    /// the wheel. That includes a long idle timeout that was extended. False if it does not apply.
    #[inline]
    pub(crate) fn extend_sleep(
        &self,
        clock: &Clock,
        key: Key,
        deadline: Timestamp,
        waker: &Waker,
    ) -> bool {
        self.queue.borrow_mut().extend_waker(key, clock.last_reading(), deadline, waker)
    }

    /// Makes a sleep's timer wake `waker` at `deadline`. False if it has expired for that deadline.
    pub(crate) fn update_sleep(
        &self,
        clock: &Clock,
        key: Key,
        deadline: Timestamp,
        waker: &Waker,
    ) -> bool {
        let previous = self.queue.borrow().get_waker_deadline(key);
        if previous != deadline {
            // An expired timer is not armed again for a deadline that has passed too. Otherwise a
            // sleep that is reset to the current time before every poll would never complete.
            if previous <= clock.last_reading() && deadline <= clock.now() {
                return false;
            }
            self.set_deadline(clock, TimerKey::Waker(key), deadline);
        }
        let mut waker = waker.clone();
        self.queue.borrow_mut().get_waker(key).map(|old| mem::swap(old, &mut waker)).is_some()
    }

    pub(crate) fn name_sleep(&self, key: Key, name: String) {
        self.queue.borrow_mut().set_name(TimerKey::Waker(key), name);
    }

    /// Removes a sleep's timer, from any thread.
    pub(crate) fn remove_sleep(timer: GlobalKey) {
        if timer.loop_id() == context::loop_id() {
            let waker = context::with_loop(|event_loop| {
                event_loop.core.timers.queue.borrow_mut().remove_waker(timer.key())
            });
            drop(waker);
        } else {
            Self::remove_remote_sleep(timer);
        }
    }

    #[cold]
    fn remove_remote_sleep(timer: GlobalKey) {
        Shared::push_to(timer, |batch| {
            batch.push_timer_command(Location::caller(), move |event_loop| {
                // If the sleep was reset and not dropped, its task has to arm it again.
                event_loop.core.timers.wake_sleep(event_loop, timer.key());
                Self::remove_sleep(timer);
            })
        });
    }

    /// Fires the timers that have expired. `real_now` is the real time, if the caller knows it.
    #[inline]
    pub(super) fn fire_due_timers(&self, event_loop: &EventLoop, real_now: Option<Timestamp>) {
        if self.len() > 0 {
            self.collect_and_fire(event_loop, real_now);
        }
        self.is_batch_open.set(false);
    }

    #[inline(never)]
    fn collect_and_fire(&self, event_loop: &EventLoop, real_now: Option<Timestamp>) {
        let now = event_loop.clock().virtual_now().or(real_now).unwrap_or_else(Timestamp::now);
        self.fired_until.set(now);
        if self.queue.borrow_mut().collect_due(now) {
            // A shuffled schedule orders all tasks at random.
            context::set_timer_priority(event_loop.rng().is_none());
            self.fire_collected(event_loop, now);
            context::set_timer_priority(false);
        }
    }

    fn fire_collected(&self, event_loop: &EventLoop, mut now: Timestamp) {
        let mut fired_count = 0;
        loop {
            // Another thread may have just cancelled the next timer.
            event_loop.core.calls.drain_remote_queue(event_loop);
            let Some((timer, deadline)) = self.queue.borrow_mut().pop_due() else { break };
            event_loop.metrics().record_timer(deadline, now);
            fired_count += 1;
            match timer {
                TimerKey::Waker(key) => self.wake_sleep(event_loop, key),
                TimerKey::Callback(key) => {
                    self.run_callback(event_loop, key, |period| {
                        if fired_count > 1 {
                            // An earlier callback may have blocked for more than a period.
                            now = event_loop.clock().now();
                        }
                        deadline.compute_next_deadline(period, now)
                    });
                }
            }
        }
        self.queue.borrow_mut().record_batch(now);
    }

    fn wake_sleep(&self, event_loop: &EventLoop, key: Key) {
        let Some((location, waker)) = self.queue.borrow_mut().take_waker(key) else { return };
        log!(Trace, "sleep timer from {location} fired");
        event_loop.supervisor().catch_panic(Kind::Timer, location, || waker.wake());
    }

    fn run_callback(
        &self,
        event_loop: &EventLoop,
        key: Key,
        compute_next_deadline: impl FnOnce(Duration) -> Timestamp,
    ) {
        let mut queue = self.queue.borrow_mut();
        let Some((id, location, callback)) = queue.get_callback(key) else { return };
        let callback = match *callback {
            TimerCallback::Once(_) => queue.remove_callback(key),
            TimerCallback::Periodic(period, ref f) => {
                let callback = TimerCallback::Periodic(period, Rc::clone(f));
                queue.reschedule(TimerKey::Callback(key), compute_next_deadline(period), |_| false);
                callback
            }
        };
        drop(queue);
        log!(Trace, "timer from {location} fired");
        let supervisor = event_loop.supervisor();
        match callback {
            TimerCallback::Once(f) => {
                supervisor.run_callback(Kind::Timer, location, || f.call(event_loop));
            }
            TimerCallback::Periodic(_, f) => {
                let call = || f.borrow_mut()(event_loop, id);
                if supervisor.run_callback(Kind::Timer, location, call).is_none() {
                    self.cancel(id);
                }
                supervisor.catch_panic(Kind::Timer, location, || drop(f));
            }
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.queue.borrow().len()
    }

    pub(super) fn has_callbacks(&self) -> bool {
        self.queue.borrow().has_callbacks()
    }

    /// Fixes the timers that the next [`fire_due_timers`](Self::fire_due_timers) can fire.
    #[inline]
    pub(super) fn open_batch(&self, clock: &Clock) {
        self.insert_pending_timers(clock);
        self.is_batch_open.set(true);
    }

    #[inline]
    pub(super) fn insert_pending_timers(&self, clock: &Clock) {
        self.queue.borrow_mut().insert_pending_timers(|| clock.now());
    }

    pub(super) fn has_fired_until(&self, deadline: Timestamp) -> bool {
        deadline < self.earliest_deadline() || deadline <= self.fired_until.get()
    }

    pub(crate) fn earliest_deadline(&self) -> Timestamp {
        self.queue.borrow().earliest_deadline()
    }

    pub(super) fn find_next_deadline(&self) -> Timestamp {
        self.queue.borrow_mut().find_next_deadline()
    }

    /// When the real clock should next wake the loop for timers.
    pub(super) fn compute_wake_time(
        &self,
        event_loop: &EventLoop,
        real_now: Timestamp,
    ) -> Timestamp {
        let mut queue = self.queue.borrow_mut();
        queue.insert_pending_timers(|| real_now);
        if queue.len() == 0 || event_loop.clock().is_virtual() {
            Timestamp::NEVER
        } else {
            queue.compute_wake_time()
        }
    }

    /// Whether any timer has expired at `now`.
    pub(super) fn collect_due(&self, now: Timestamp) -> bool {
        self.queue.borrow_mut().collect_due(now)
    }

    pub(crate) fn list(&self) -> Vec<(TimerKey, TimerInfo)> {
        self.queue.borrow().list(TimerCallback::period)
    }

    /// Drops all callbacks, and wakes all sleeps so that they can move to another loop.
    pub(super) fn remove_all(&self, event_loop: &EventLoop) {
        for (timer, info) in self.list() {
            match timer {
                TimerKey::Waker(key) => self.wake_sleep(event_loop, key),
                TimerKey::Callback(key) if self.queue.borrow().get_callback(key).is_some() => {
                    let callback = self.queue.borrow_mut().remove_callback(key);
                    event_loop.supervisor().drop_user_value(Kind::Timer, info.location, callback);
                }
                TimerKey::Callback(_) => {}
            }
        }
    }

    pub(super) fn for_each_container(&self, f: &mut impl FnMut(&mut dyn Shrink)) {
        f(&mut *self.queue.borrow_mut());
    }
}
