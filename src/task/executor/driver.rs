//! The executor as a phase of the loop, and its part in shrinking and shutdown.

use std::mem;

use super::{get_executor, list_unfinished_tasks};
use crate::event_loop::{Driver, EventLoop};
use crate::reactor::metrics::Metrics;
use crate::reactor::pending::Phase;
use crate::task::allocator;
use crate::task::raw::{State, Task};
use crate::task::run_queue::RunQueue;

/// Connects the thread's executor to its loop, for as long as the loop exists.
pub(super) struct ExecutorDriver;

impl Default for ExecutorDriver {
    fn default() -> Self {
        get_executor().is_attached.set(true);
        allocator::set_enabled(true);
        Self
    }
}

impl Driver for ExecutorDriver {
    fn phase(&self) -> Option<Phase> {
        Some(Phase::Tasks)
    }

    fn run(&self, event_loop: &EventLoop) {
        let executor = get_executor();
        if let Some(runtime) = event_loop.external_runtime() {
            executor.run_with_external_budget(event_loop, runtime);
        } else {
            executor.run(event_loop, || {});
        }
    }

    fn record_metrics(&self, metrics: &Metrics) {
        let executor = get_executor();
        executor.priority_queue.flush(&executor.table);
        executor.record_metrics(metrics);
    }

    fn has_excess_capacity(&self) -> bool {
        let executor = get_executor();
        allocator::has_excess_capacity()
            || executor.table.has_excess_capacity()
            || executor.queues().iter().any(|queue| queue.has_excess_capacity())
    }

    fn shrink(&self) {
        allocator::shrink();
        let executor = get_executor();
        executor.table.shrink();
        executor.queues().iter().for_each(|queue| queue.shrink());
    }

    fn abandon(&self) {
        let tasks = list_unfinished_tasks();
        tasks.iter().for_each(Task::abandon);
        let executor = get_executor();
        mem::forget((tasks, executor.queues().map(RunQueue::take_all)));
        executor.task_count.set(0);
        executor.detach();
    }

    /// Cancels every task. Those that destructors spawn stay queued for the next pass.
    fn shutdown(&self, event_loop: &EventLoop) {
        let executor = get_executor();
        for task in list_unfinished_tasks() {
            // A destructor may have finished the task already, with an immediate abort.
            if task.poll(None) {
                executor.complete(event_loop, task);
            }
        }
        for queue in executor.queues() {
            let end = queue.tail();
            while let Some(task) = queue.pop_before(end) {
                if task.state() == State::Finished {
                    executor.release_finished_task(event_loop, task);
                } else {
                    executor.enqueue(task);
                }
            }
        }
    }
}

impl Drop for ExecutorDriver {
    fn drop(&mut self) {
        get_executor().detach();
    }
}
