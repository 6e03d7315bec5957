//! Waiting for a task's result, and cancelling a task.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use super::raw::{Cancellation, State, Task, TypedTask};
use super::table::SharedKey;
use super::{JoinError, budget, executor};

/// A handle to a task. Await it for the task's result. Dropping it detaches the task.
///
/// # Cancel safety
///
/// Awaiting `&mut JoinHandle` is cancel-safe: the result stays until it is taken.
///
/// # Panics
///
/// If it is polled again after it has returned the result.
pub struct JoinHandle<T>(pub(super) TypedTask<T>);

impl<T> JoinHandle<T> {
    /// Cancels the task, unless it has finished. It is not polled again, and its future is dropped
    /// in the loop's next batch of tasks; the handle then returns a cancelled [`JoinError`].
    pub fn abort(&self) {
        executor::abort(&self.0);
    }

    /// Makes dropping this handle abort the task, instead of detaching it.
    #[must_use = "dropping the handle aborts the task"]
    pub fn abort_on_drop(self) -> Self {
        self.0.cancellation.update(|cancellation| cancellation.max(Cancellation::OnDrop));
        self
    }

    /// A handle that can abort the task, but not join it.
    pub fn abort_handle(&self) -> AbortHandle {
        let share_key = || executor::get_table().share_key(&self.0);
        AbortHandle(if self.is_finished() { SharedKey::default() } else { share_key() })
    }

    /// Whether the task has finished, and its future has been dropped.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.0.state() == State::Finished
    }

    /// Names the task for [`EventLoop::dump`](crate::EventLoop::dump).
    pub fn named(self, name: impl Into<String>) -> Self {
        let name = name.into();
        if !self.is_finished() {
            executor::get_table().set_name(&self.0, name);
        }
        self
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, JoinError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.is_finished() {
            set_join_waker(&self.0, cx.waker());
            return Poll::Pending;
        }
        ready!(budget::poll_spend(cx, &self.0.join_waker));
        Poll::Ready(self.0.take_result().expect("JoinHandle polled after completion"))
    }
}

impl<T> Drop for JoinHandle<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_finished() {
            detach_or_abort(&self.0);
        }
    }
}

// These two are not inlined, so that joining a finished task is.
#[inline(never)]
fn set_join_waker(task: &Task, waker: &Waker) {
    task.join_waker.set(Some(waker.clone()));
}

#[inline(never)]
fn detach_or_abort(task: &Task) {
    task.join_waker.take();
    if task.cancellation.get() == Cancellation::OnDrop {
        executor::abort(task);
    }
}

impl<T> Unpin for JoinHandle<T> {}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle")
            .field("spawned_at", &self.0.location)
            .field("finished", &self.is_finished())
            .finish()
    }
}

/// Aborts a task, from [`JoinHandle::abort_handle`]. It keeps neither the task nor its output alive,
/// and dropping it has no effect.
#[derive(Clone)]
pub struct AbortHandle(SharedKey);

impl AbortHandle {
    /// As [`JoinHandle::abort`].
    pub fn abort(&self) {
        let task = self.0.get().and_then(|key| executor::get_table().get(key));
        task.iter().for_each(executor::abort);
    }

    /// As [`JoinHandle::is_finished`].
    pub fn is_finished(&self) -> bool {
        self.0.get().is_none()
    }
}

impl fmt::Debug for AbortHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").field("finished", &self.is_finished()).finish()
    }
}
