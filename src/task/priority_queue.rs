//! The queue of tasks that timers have woken.

use std::cell::Cell;

use super::run_queue::RunQueue;
use super::table::TaskTable;
use crate::util::key::Key;

/// The number of keys that are looked up together.
const CHUNK_SIZE: usize = 32;

/// A task that has slept is rarely in the cache. So a wake only records its key, and the tasks are
/// looked up in chunks, which overlaps the cache misses.
pub(super) struct PriorityQueue {
    keys: [Cell<Key>; CHUNK_SIZE],
    key_count: Cell<usize>,
    tasks: RunQueue,
}

impl PriorityQueue {
    pub(super) const fn new() -> Self {
        let keys = [const { Cell::new(0) }; CHUNK_SIZE];
        Self { keys, key_count: Cell::new(0), tasks: RunQueue::new() }
    }

    pub(super) fn push(&self, key: Key, table: &TaskTable) {
        if self.key_count.get() == CHUNK_SIZE {
            self.resolve_keys(table);
        }
        self.keys[self.key_count.get()].set(key);
        self.key_count.update(|count| count + 1);
    }

    /// Queues the tasks whose keys were pushed, unless they are in a queue already.
    #[inline]
    pub(super) fn flush(&self, table: &TaskTable) {
        if self.key_count.get() > 0 {
            self.resolve_keys(table);
        }
    }

    #[inline(never)]
    fn resolve_keys(&self, table: &TaskTable) {
        let keys = self.keys[..self.key_count.take()].iter().map(Cell::get);
        table.prefetch(keys.clone());
        for task in keys.filter_map(|key| table.get_unqueued(key)) {
            task.is_queued.set(true);
            self.tasks.push(task);
        }
    }

    /// The tasks that were pushed before the last `flush`.
    #[inline]
    pub(super) fn tasks(&self) -> &RunQueue {
        &self.tasks
    }
}
