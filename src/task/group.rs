//! A set of tasks that are aborted when it is dropped.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use pin_project_lite::pin_project;

use super::{JoinError, JoinHandle, budget};
use crate::event_loop::EventLoop;
use crate::util::PagedSlab;
use crate::util::Shrink;
use crate::util::key::Key;

/// Owns tasks, and returns their results in order of completion. Dropping it aborts them all.
///
/// ```
/// use handbell::task::TaskGroup;
///
/// handbell::block_on(async {
///     let mut group = TaskGroup::new();
///     for n in 1..=3 {
///         group.spawn(async move { n * n });
///     }
///     let mut sum = 0;
///     while let Some(square) = group.join_next().await {
///         sum += square.expect("no task panics");
///     }
///     assert_eq!(sum, 14);
/// });
/// ```
#[doc(alias = "JoinSet")]
pub struct TaskGroup<T> {
    handles: PagedSlab<JoinHandle<T>>,
    completed: Rc<CompletionQueue>,
}

#[derive(Default)]
struct CompletionQueue {
    keys: RefCell<VecDeque<Key>>,
    waker: Cell<Option<Waker>>,
}

pin_project! {
    struct Member<F> {
        #[pin]
        future: F,
        guard: CompletionGuard,
    }
}

/// Dropped with the future, which covers success, panic and abort alike.
struct CompletionGuard(Rc<CompletionQueue>, Key);

impl<T> TaskGroup<T> {
    /// An empty group.
    pub fn new() -> Self {
        Self { handles: PagedSlab::new(), completed: Rc::default() }
    }

    /// Starts `future` as a task on this thread's loop.
    ///
    /// # Panics
    ///
    /// If the thread has no loop.
    #[track_caller]
    pub fn spawn(&mut self, future: impl Future<Output = T> + 'static)
    where
        T: 'static,
    {
        let event_loop = EventLoop::expect_current();
        let guard = CompletionGuard(Rc::clone(&self.completed), self.handles.vacant_key());
        self.handles.insert(event_loop.spawn(Member { future, guard }));
    }

    /// The number of tasks that have not been joined, whether or not they have finished.
    pub fn len(&self) -> usize {
        self.handles.len()
    }

    /// Whether every task has been joined.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Aborts every task. Each can still be joined.
    pub fn abort_all(&self) {
        self.handles.iter().for_each(|(_, handle)| handle.abort());
    }

    /// Aborts every task, and waits until all their futures have been dropped. Their results,
    /// including panics, are discarded.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the tasks are still aborted, and the remaining ones can be joined.
    pub async fn shutdown(&mut self) {
        self.abort_all();
        while self.join_next().await.is_some() {}
    }

    /// Waits for every task, and returns their outputs in order of completion.
    ///
    /// # Panics
    ///
    /// If a task was cancelled, and resumes a task's panic. The remaining tasks are then aborted.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future aborts the remaining tasks, and drops the outputs so far.
    pub async fn join_all(mut self) -> Vec<T> {
        let mut outputs = Vec::with_capacity(self.len());
        while let Some(result) = self.join_next().await {
            match result.map_err(JoinError::try_into_panic) {
                Ok(output) => outputs.push(output),
                Err(Ok(payload)) => std::panic::resume_unwind(payload),
                Err(Err(error)) => panic!("{error}"),
            }
        }
        outputs
    }

    /// Removes every task from the group, and lets them keep running.
    pub fn detach_all(&mut self) {
        self.completed = Rc::default();
        self.handles = PagedSlab::new();
    }

    /// The result of the next task to finish, or `None` if the group is empty.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no result is lost.
    pub async fn join_next(&mut self) -> Option<Result<T, JoinError>> {
        poll_fn(|cx| self.poll_join_next(cx)).await
    }

    /// The poll form of [`join_next`](Self::join_next).
    pub fn poll_join_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T, JoinError>>> {
        if self.is_empty() {
            return budget::poll_spend(cx, &*self.completed).map(|()| None);
        }
        if self.completed.keys.borrow().is_empty() {
            self.completed.waker.set(Some(cx.waker().clone()));
            return Poll::Pending;
        }
        ready!(budget::poll_spend(cx, &*self.completed));
        let result = self.try_join_next();
        if result.is_none() {
            // The guard is dropped just before the task is marked as finished.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(result)
    }

    /// The result of a task that has finished, if there is one. A loop that spawns indefinitely can
    /// call it to keep the group small.
    pub fn try_join_next(&mut self) -> Option<Result<T, JoinError>> {
        let key = *self.completed.keys.borrow().front()?;
        let result = self.handles[key].0.take_result()?;
        self.completed.keys.borrow_mut().pop_front();
        self.handles.remove(key);
        // No timer shrinks a group, so it shrinks as it drains.
        if self.handles.is_sparse() {
            self.handles.shrink();
            self.completed.keys.borrow_mut().shrink();
        }
        Some(result)
    }
}

impl<F: Future> Future for Member<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().future.poll(cx)
    }
}

impl Drop for CompletionGuard {
    fn drop(&mut self) {
        self.0.keys.borrow_mut().push_back(self.1);
        if let Some(waker) = self.0.waker.take() {
            waker.wake();
        }
    }
}

impl<T> Drop for TaskGroup<T> {
    fn drop(&mut self) {
        self.abort_all();
    }
}

impl<T> Default for TaskGroup<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for TaskGroup<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskGroup").field("len", &self.len()).finish_non_exhaustive()
    }
}
