//! Blocking calls, on a thread pool that the whole process shares.

use std::fmt;
use std::panic::{Location, resume_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use super::raw::TypedTask;
use super::thread_pool::{Job, submit_blocking};
use super::{JoinHandle, executor};
use crate::event_loop::EventLoop;

/// Runs `job` on another thread, so that it can block without blocking the loop.
///
/// The handle returns the job's result, or its panic as a [`JoinError`](super::JoinError). Dropping
/// the handle detaches the job. [Aborting](JoinHandle::abort) it cancels a job that has not started;
/// one that has started runs to completion. Dropping the loop waits for its jobs, up to
/// [`shutdown_timeout`](crate::Builder::shutdown_timeout).
///
/// The pool grows on demand to 500 threads, or to `BLOCKING_MAX_THREADS` from the environment, and
/// queues further jobs. A failed thread creation is retried for as long as jobs are queued; if the
/// pool has no worker at all, the job fails as if it had panicked with the OS error. For CPU-bound
/// work, use a [`ThreadPool`](super::ThreadPool). Virtual time does not advance automatically until
/// the job has completed.
///
/// ```
/// use handbell::task::spawn_blocking;
///
/// let root = handbell::block_on(async { spawn_blocking(|| std::fs::metadata("/")).await })??;
/// assert!(root.is_dir());
/// # std::io::Result::Ok(())
/// ```
///
/// # Panics
///
/// If this thread has no loop.
#[track_caller]
pub fn spawn_blocking<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    // Without a loop, panic before the job is submitted.
    drop(EventLoop::expect_current());
    let future = BlockingTask(Unblock(submit_blocking(job)));
    let task = TypedTask::with_immediate_abort(future, Location::caller());
    executor::register_task(task.clone());
    JoinHandle(task)
}

/// The future of a [`spawn_blocking`] task. Aborting the task drops it, which cancels the job.
struct BlockingTask<T>(Unblock<T>);

impl<T> Future for BlockingTask<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        Pin::new(&mut self.0).poll(cx)
    }
}

impl<T> Drop for BlockingTask<T> {
    fn drop(&mut self) {
        // The loop's shutdown drops every task, and then waits for their jobs.
        if EventLoop::try_with_current(EventLoop::is_shutting_down) == Some(true) {
            self.0.0.detach();
        }
    }
}

/// Like [`spawn_blocking`], but without a task, and usable without a loop. The future is `Send`, as
/// an axum handler requires, and it resumes the job's panic.
#[track_caller]
pub fn unblock<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> Unblock<T> {
    let mut job = submit_blocking(job);
    job.detach();
    Unblock(job)
}

/// The future of [`unblock`].
///
/// # Cancel safety
///
/// Dropping it discards the result. The job still runs to completion.
pub struct Unblock<T>(Job<T>);

impl<T> Future for Unblock<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        Pin::new(&mut self.0)
            .poll(cx)
            .map(|result| result.unwrap_or_else(|error| resume_unwind(error.into_panic())))
    }
}

impl<T> fmt::Debug for Unblock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unblock").finish_non_exhaustive()
    }
}
