//! Running the loop's iterations in a tokio task, while the loop waits in `Scheduler::park`.

use std::cell::Cell;
use std::mem::DropGuard;
use std::sync::Arc;
use std::task::{Wake, Waker};

use tokio::runtime::{Handle, RuntimeMetrics};

use super::runtime::{TokioRuntime, with_runtime};
use crate::event_loop::{EventLoop, ExternalRuntime};
use crate::reactor::pending;

/// Decides what happens when a tokio task gives the waiting loop work.
pub(super) struct WorkListener {
    /// Spawns a task that runs a nested iteration.
    spawner: Waker,
    /// Ends the wait. `Some` only while nested iterations may run.
    root_waker: Cell<Option<Waker>>,
}

struct IterationSpawner {
    handle: Handle,
    metrics: RuntimeMetrics,
}

impl WorkListener {
    pub(super) fn new(handle: Handle) -> Self {
        let spawner = IterationSpawner { metrics: handle.metrics(), handle };
        Self { spawner: Arc::new(spawner).into(), root_waker: Cell::new(None) }
    }

    /// Makes new work run in a nested iteration if that is allowed, and otherwise wake `root_waker`.
    pub(super) fn start(&self, event_loop: &EventLoop, root_waker: Waker) {
        if event_loop.allows_nested_iterations() {
            self.root_waker.set(Some(root_waker));
            pending::set_host_waker(Some(self.spawner.clone()));
        } else {
            pending::set_host_waker(Some(root_waker));
        }
    }

    pub(super) fn stop(&self) {
        self.root_waker.set(None);
        pending::set_host_waker(None);
    }

    fn end_wait(&self) {
        if let Some(root_waker) = self.root_waker.take() {
            root_waker.wake();
        }
    }

    fn run_iteration(&self, event_loop: &EventLoop, runtime: &TokioRuntime) {
        // The wait may have ended since this task was spawned.
        let Some(root_waker) = self.root_waker.take() else { return };
        pending::set_host_waker(None);
        let root_waker = DropGuard::new(root_waker, Waker::wake);
        let mut can_continue = false;
        // This task's budget is full, which the first refill requires.
        runtime.refill_budget();
        runtime.isolate_budget(&mut || can_continue = event_loop.run_nested_iteration());
        if can_continue && !runtime.is_poll_requested() {
            self.start(event_loop, DropGuard::dismiss(root_waker));
        }
    }
}

impl Wake for IterationSpawner {
    fn wake(self: Arc<Self>) {
        // Programs wait for `num_alive_tasks` to reach zero, and it counts the iteration's task. So
        // that task is not permanent, and is not spawned when it would be the only one.
        if self.metrics.num_alive_tasks() == 0 {
            with_runtime(|_, runtime| runtime.work_listener().end_wait());
        } else {
            self.handle.spawn(async {
                with_runtime(|event_loop, runtime| {
                    runtime.work_listener().run_iteration(event_loop, runtime);
                });
            });
        }
    }
}
