//! How many tasks an iteration polls, and when a due timer interrupts them.

use std::cell::Cell;
use std::time::Duration;

use crate::event_loop::EventLoop;
use crate::reactor::clock::Timestamp;

/// A batch continues with tasks that became ready during it, up to this many polls in total, so
/// that a chain of wakes does not cost an iteration for each.
const MIN_BATCH_SIZE: usize = 256;
/// A batch is at most this long, unless tasks are being spawned from outside it.
pub(super) const MAX_BATCH_SIZE: usize = 1024;
/// The clock is read between chunks of polls. Their size adapts, so that one takes about this long.
const CHUNK_DURATION: Duration = Duration::from_micros(20);
const MIN_CHUNK_SIZE: usize = 8;
const MAX_CHUNK_SIZE: usize = 256;
/// Tasks run for at least this long before a timer interrupts them.
const MIN_SLICE: Duration = Duration::from_micros(50);

/// A range of positions in the run queue.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    /// The end of the tasks that were ready when the batch started.
    pub(super) ready_end: usize,
    /// The end of the batch. A yield lowers it to `ready_end`.
    pub(super) end: usize,
}

pub(super) struct BatchPlanner {
    /// The rest of a batch that a timer has interrupted, and when that happened.
    interrupted: Cell<Option<(Batch, Timestamp)>>,
    /// The tasks that callbacks and timers have spawned since the last batch started.
    spawn_count: Cell<usize>,
    chunk_size: Cell<usize>,
}

/// The part of a batch between two interruptions.
pub(super) struct TimeSlice {
    chunk_start: Timestamp,
    earliest_end: Timestamp,
}

impl BatchPlanner {
    pub(super) const fn new() -> Self {
        Self {
            interrupted: Cell::new(None),
            spawn_count: Cell::new(0),
            chunk_size: Cell::new(MIN_CHUNK_SIZE),
        }
    }

    pub(super) fn reset(&self) {
        self.interrupted.set(None);
        self.spawn_count.set(0);
    }

    #[inline]
    pub(super) fn record_spawn(&self) {
        self.spawn_count.update(|count| count + 1);
    }

    /// Starts or resumes a batch on a queue with `len` tasks from position `head`.
    #[inline]
    pub(super) fn start_batch(&self, head: usize, len: usize) -> (Batch, Option<Timestamp>) {
        if let Some((batch, interrupted_at)) = self.interrupted.take() {
            return (batch, Some(interrupted_at));
        }
        // Only a batch of several chunks is timed, so the size must not stay large indefinitely.
        self.chunk_size.update(|size| MIN_CHUNK_SIZE.max(size - size / 8));
        // The batch grows with both the spawn rate and the backlog, so the queue reaches a steady
        // length however many polls each task needs.
        let share = self.spawn_count.take().saturating_mul(len) / MAX_BATCH_SIZE;
        let ready_count = len.min(share.max(MAX_BATCH_SIZE));
        (Batch { ready_end: head + ready_count, end: head + ready_count.max(MIN_BATCH_SIZE) }, None)
    }

    #[inline]
    pub(super) fn chunk_size(&self) -> usize {
        self.chunk_size.get()
    }

    /// Called between chunks. Returns true, and saves `batch`, if timers should fire before the next.
    pub(super) fn interrupt_for_timers(
        &self,
        event_loop: &EventLoop,
        batch: Batch,
        slice: &mut Option<TimeSlice>,
        interrupted_at: Option<Timestamp>,
    ) -> bool {
        let deadline = event_loop.timers().earliest_deadline();
        // Timers that spawn faster than their tasks finish have to wait for the backlog.
        if deadline == Timestamp::NEVER
            || self.spawn_count.get() >= MAX_BATCH_SIZE
            || event_loop.clock().is_virtual()
        {
            self.chunk_size.set(MAX_CHUNK_SIZE.min(self.chunk_size() * 2));
            return false;
        }
        let (last_reading, now) = (Timestamp::last_reading(), Timestamp::now());
        let slice = slice.get_or_insert_with(|| {
            // The batch gets at least as much time as the last interruption took.
            let pause =
                interrupted_at.map_or(Duration::ZERO, |start| last_reading.duration_since(start));
            TimeSlice {
                chunk_start: last_reading,
                earliest_end: now.saturating_add(pause.max(MIN_SLICE)),
            }
        });
        let is_short =
            now.duration_since(std::mem::replace(&mut slice.chunk_start, now)) < CHUNK_DURATION;
        self.chunk_size.set(if is_short {
            MAX_CHUNK_SIZE.min(self.chunk_size() * 2)
        } else {
            MIN_CHUNK_SIZE
        });
        let is_due = deadline.max(slice.earliest_end) <= now;
        self.interrupted.set(is_due.then_some((batch, now)));
        is_due
    }
}
