//! Queued calls, from this thread and from others.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::Location;

use super::shared::RemoteBatch;
use super::{EventLoop, Kind};
use crate::reactor::clock::Timestamp;
use crate::reactor::pending::{self, Phase};
use crate::util::{Shrink, SmallFnOnce};

/// The number of other threads' calls that run in one iteration.
const MAX_REMOTE_CALLS: usize = 1024;

pub(crate) type Call = SmallFnOnce<EventLoop>;

#[derive(Default)]
pub(crate) struct CallQueue {
    calls: RefCell<VecDeque<Call>>,
    /// Other threads' changes to timers, which must not wait behind ordinary calls.
    timer_commands: RefCell<VecDeque<Call>>,
    /// The number of calls that this thread has queued since the last batch started.
    local_count: Cell<usize>,
    /// The number of calls that have been queued since the last one from a `Remote`.
    trailing_count: Cell<usize>,
    /// The number of calls that earlier batches have run.
    run_count: Cell<u64>,
}

impl EventLoop {
    /// Calls `f` after the timers of this iteration, or of the next if that phase has passed. Calls
    /// run in the order in which they were queued.
    #[track_caller]
    pub fn queue_in_loop(&self, f: impl FnOnce(&Self) + 'static) {
        self.core.calls.push(Call::new(Location::caller(), f));
    }
}

impl CallQueue {
    pub(super) fn len(&self) -> usize {
        self.calls.borrow().len()
    }

    #[inline]
    pub(crate) fn push(&self, call: Call) {
        self.calls.borrow_mut().push_back(call);
        self.local_count.update(|count| count + 1);
        self.trailing_count.update(|count| count + 1);
        pending::set(Phase::Calls);
    }

    /// Queues a call that a `Remote` has accepted on the loop's own thread.
    pub(super) fn push_accepted(&self, event_loop: &EventLoop, call: Call) {
        // Calls that other threads sent earlier run first.
        self.drain_remote_queue(event_loop);
        self.push(call);
        self.trailing_count.set(0);
    }

    /// Runs the calls that are queued now, or the first part of them if other threads sent many.
    pub(super) fn run_batch(&self, event_loop: &EventLoop) {
        let count = self.len().min(self.local_count.take() + MAX_REMOTE_CALLS);
        run_queued(event_loop, &self.calls, count);
        self.run_count.update(|total| total + count as u64);
        if self.len() > 0 {
            pending::set(Phase::Calls);
        }
    }

    /// Runs the calls that are queued now, but not those that they queue.
    pub(super) fn run_all(&self, event_loop: &EventLoop) {
        run_queued(event_loop, &self.calls, self.len());
    }

    /// Runs the queued calls up to the last one that a `Remote` has accepted.
    pub(super) fn run_accepted(&self, event_loop: &EventLoop) {
        run_queued(event_loop, &self.calls, self.len().saturating_sub(self.trailing_count.get()));
    }

    /// The position that follows all the calls that any thread has sent so far.
    pub(crate) fn capture_end(&self, event_loop: &EventLoop) -> u64 {
        self.drain_remote_queue(event_loop);
        self.run_count.get() + self.len() as u64
    }

    pub(crate) fn has_run_until(&self, end: u64) -> bool {
        self.run_count.get() >= end || self.len() == 0
    }

    /// Takes what other threads have sent. Wakes and timer commands take effect now, and calls are
    /// queued.
    #[inline]
    pub(super) fn drain_remote_queue(&self, event_loop: &EventLoop) {
        let queue = event_loop.core.shared.queue();
        if queue.is_notified() {
            queue.drain(|batch| self.receive_batch(event_loop, batch));
        }
        let command_count = self.timer_commands.borrow().len();
        if command_count > 0 {
            run_queued(event_loop, &self.timer_commands, command_count);
        }
    }

    pub(super) fn receive_batch(&self, event_loop: &EventLoop, batch: &mut RemoteBatch) {
        // Large buffers return to the remote queue, where `has_excess_capacity` does not see them.
        if batch.len() > 1024 {
            event_loop.core.shrink_schedule.schedule(Timestamp::now());
        }
        let previous_len = self.len();
        batch.deliver(&mut self.calls.borrow_mut(), &mut self.timer_commands.borrow_mut());
        if self.len() > previous_len {
            self.trailing_count.set(0);
            pending::set(Phase::Calls);
        }
    }

    pub(super) fn drop_all(&self, event_loop: &EventLoop) {
        pending::take(Phase::Calls);
        for call in [self.calls.take(), self.timer_commands.take()].into_iter().flatten() {
            event_loop.supervisor().drop_user_value(Kind::Call, call.location(), call);
        }
    }

    pub(super) fn for_each_container(&self, f: &mut impl FnMut(&mut dyn Shrink)) {
        f(&mut *self.calls.borrow_mut());
        f(&mut *self.timer_commands.borrow_mut());
    }
}

fn run_queued(event_loop: &EventLoop, queue: &RefCell<VecDeque<Call>>, count: usize) {
    for _ in 0..count {
        let Some(call) = queue.borrow_mut().pop_front() else { break };
        event_loop.supervisor().run_callback(Kind::Call, call.location(), || call.call(event_loop));
    }
}
