//! Waiting for the threads of tokio's blocking pool at shutdown.
//!
//! tokio's `shutdown_timeout` does not fit. It panics inside another runtime, and it waits before
//! it drops the tasks, so a job that waits for a task would take the whole timeout.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use tokio::runtime::Builder;

use crate::util::{lock, report_error};

#[derive(Clone, Default)]
pub(super) struct BlockingThreads(Arc<State>);

#[derive(Default)]
struct State {
    thread_count: Mutex<usize>,
    exited: Condvar,
}

impl BlockingThreads {
    /// Counts the threads of the runtime that `builder` creates.
    pub(super) fn track(builder: &mut Builder) -> Self {
        let threads = Self::default();
        let (on_spawn, on_exit) = (Arc::clone(&threads.0), Arc::clone(&threads.0));
        // This runs before the thread exists. `on_thread_start` could run after the shutdown.
        builder.thread_name_fn(move || {
            *lock(&on_spawn.thread_count) += 1;
            "tokio-blocking".into()
        });
        builder.on_thread_stop(move || {
            *lock(&on_exit.thread_count) -= 1;
            on_exit.exited.notify_one();
        });
        threads
    }

    /// Reports the threads that have not exited after `timeout`.
    pub(super) fn wait_for_exit(&self, timeout: Duration) {
        let State { thread_count, exited } = &*self.0;
        let thread_count = *exited
            .wait_timeout_while(lock(thread_count), timeout, |count| *count > 0)
            .unwrap_or_else(PoisonError::into_inner)
            .0;
        if thread_count > 0 {
            report_error(format_args!(
                "abandoned {thread_count} of tokio's blocking threads after \
                 shutdown_timeout={timeout:?}"
            ));
        }
    }
}
