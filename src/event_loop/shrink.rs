//! When the loop releases the memory that a burst has left unused.

use std::cell::Cell;
use std::time::Duration;

use super::EventLoop;
use super::shared::RemoteBatch;
use crate::reactor::clock::Timestamp;
use crate::util::Shrink;

/// How long excess memory is kept for the next burst.
const SHRINK_DELAY: Duration = Duration::from_millis(500);
/// The interval between the steps of a driver that shrinks incrementally.
const STEP_INTERVAL: Duration = Duration::from_millis(1);
/// A loop that never waits checks for excess memory once in this many iterations.
const ITERATIONS_PER_CHECK: u64 = 256;

pub(super) struct ShrinkSchedule {
    /// By the real clock.
    deadline: Cell<Timestamp>,
}

impl ShrinkSchedule {
    pub(super) fn new() -> Self {
        Self { deadline: Cell::new(Timestamp::NEVER) }
    }

    pub(super) fn deadline(&self) -> Timestamp {
        self.deadline.get()
    }

    pub(super) fn schedule(&self, now: Timestamp) {
        self.deadline.update(|deadline| deadline.min(now.saturating_add(SHRINK_DELAY)));
    }

    /// Called at the end of each iteration.
    #[inline]
    pub(super) fn tick(&self, event_loop: &EventLoop) {
        if self.deadline() != Timestamp::NEVER
            || event_loop.metrics().iterations.get().is_multiple_of(ITERATIONS_PER_CHECK)
        {
            self.shrink_if_due(event_loop, Timestamp::now());
        }
    }

    /// Shrinks the containers if the deadline has passed, or sets one if they have excess capacity.
    pub(super) fn shrink_if_due(&self, event_loop: &EventLoop, now: Timestamp) {
        if self.deadline() <= now {
            for_each_container(event_loop, &mut |container| container.shrink());
            event_loop.core.shared.queue().with_batch(RemoteBatch::shrink);
            event_loop.drivers().for_each(|driver| driver.shrink());
            let next_step =
                has_excess_capacity(event_loop).then(|| now.saturating_add(STEP_INTERVAL));
            self.deadline.set(next_step.unwrap_or(Timestamp::NEVER));
        } else if self.deadline() == Timestamp::NEVER && has_excess_capacity(event_loop) {
            self.schedule(now);
        }
    }
}

fn has_excess_capacity(event_loop: &EventLoop) -> bool {
    let mut found = false;
    for_each_container(event_loop, &mut |container| found |= container.has_excess_capacity());
    event_loop.drivers().for_each(|driver| found |= driver.has_excess_capacity());
    found
}

#[inline]
fn for_each_container(event_loop: &EventLoop, f: &mut impl FnMut(&mut dyn Shrink)) {
    event_loop.channels().for_each_container(f);
    event_loop.timers().for_each_container(f);
    event_loop.calls().for_each_container(f);
    event_loop.supervisor().for_each_container(f);
}
