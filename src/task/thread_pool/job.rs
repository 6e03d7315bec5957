//! One job: its closure and its result in a single allocation, and the future for that result.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, io, mem};

use super::queue::JobId;
use super::scheduler::{Scheduler, wake};
use super::tracker::JobGuard;
use crate::sys::fork::ProcessId;
use crate::task::{JoinError, budget};
use crate::util::{SourceLocation, lock, suppress_panic};

const INHERITED_JOB_MESSAGE: &str =
    "the job was spawned before a fork, and runs only in the parent";

/// A job, as the scheduler sees it. Exactly one of the methods is called, and neither unwinds.
pub(super) trait Runnable: Send + Sync {
    fn run(self: Arc<Self>) -> Completion;

    /// Drops the closure without calling it. `None` means that the job was cancelled.
    fn fail(self: Arc<Self>, error: Option<&io::Error>) -> Completion;
}

/// Notifies the task and the loop that wait for a job, when it is dropped.
#[derive(Default)]
pub(super) struct Completion {
    waker: Option<Waker>,
    /// Dropped after the wake-up, so that the result precedes any timeout on virtual time.
    _guard: JobGuard,
}

impl Drop for Completion {
    fn drop(&mut self) {
        wake(self.waker.take());
    }
}

enum ResultSlot<T> {
    Pending(Option<Waker>),
    Ready(Result<T, JoinError>),
    /// The result has been taken, or there is no future to take it.
    Closed,
}

pub(super) struct JobCell<F, T> {
    closure: Mutex<Option<(F, JobGuard)>>,
    slot: Mutex<ResultSlot<T>>,
    location: SourceLocation,
}

impl<F: FnOnce() -> T + Send + 'static, T: Send + 'static> JobCell<F, T> {
    /// Creates a job that has no future, and whose result is discarded.
    pub(super) fn detached(closure: F, guard: JobGuard, location: SourceLocation) -> Arc<Self> {
        let closure = Mutex::new(Some((closure, guard)));
        Arc::new(Self { closure, slot: Mutex::new(ResultSlot::Closed), location })
    }

    fn complete(self: Arc<Self>, consume: impl FnOnce(F) -> Result<T, JoinError>) -> Completion {
        let (closure, guard) = lock(&self.closure).take().expect("a job leaves its queue once");
        let result = catch_unwind(AssertUnwindSafe(|| consume(closure)))
            .unwrap_or_else(|payload| Err(JoinError::from_panic(self.location, payload)));
        let mut slot = lock(&self.slot);
        let ResultSlot::Pending(waker) = &mut *slot else {
            drop(slot);
            suppress_panic(|| discard_result(result));
            return Completion { waker: None, _guard: guard };
        };
        let waker = waker.take();
        *slot = ResultSlot::Ready(result);
        Completion { waker, _guard: guard }
    }
}

impl<F: FnOnce() -> T + Send + 'static, T: Send + 'static> Runnable for JobCell<F, T> {
    fn run(self: Arc<Self>) -> Completion {
        self.complete(|closure| Ok(closure()))
    }

    fn fail(self: Arc<Self>, error: Option<&io::Error>) -> Completion {
        let error = error.map_or(JoinError::CANCELLED, |error| {
            JoinError::from_panic(self.location, Box::new(error.to_string()))
        });
        self.complete(|_| Err(error))
    }
}

/// A [`JobCell`] without the type of its closure.
trait ResultCell<T>: Send + Sync {
    fn get_slot(&self) -> &Mutex<ResultSlot<T>>;
    fn get_location(&self) -> SourceLocation;
}

impl<F: Send, T: Send> ResultCell<T> for JobCell<F, T> {
    fn get_slot(&self) -> &Mutex<ResultSlot<T>> {
        &self.slot
    }

    fn get_location(&self) -> SourceLocation {
        self.location
    }
}

fn discard_result<T>(result: Result<T, JoinError>) {
    if let Err(error) = result {
        error.report_unjoined();
    }
}

/// The future of [`ThreadPool::spawn`](super::ThreadPool::spawn). It is `Send`, and works on any
/// executor.
///
/// # Cancel safety
///
/// Awaiting `&mut Job` is cancel-safe. Dropping it cancels the job unless that has started; a job
/// that has started runs to completion, and its result is discarded.
///
/// # Panics
///
/// If it is polled again after it has returned the result.
#[must_use = "dropping it cancels the job; `ThreadPool::execute` runs a job without a future"]
pub struct Job<T> {
    cell: Arc<dyn ResultCell<T>>,
    scheduler: Arc<Scheduler>,
    id: JobId,
    /// In a forked child the job does not exist, and its locks may be held indefinitely.
    owner: ProcessId,
    cancel_on_drop: bool,
    is_consumed: bool,
}

impl<T: Send + 'static> Job<T> {
    pub(super) fn submit(
        scheduler: &Arc<Scheduler>,
        closure: impl FnOnce() -> T + Send + 'static,
        guard: JobGuard,
        location: SourceLocation,
    ) -> Self {
        let cell = Arc::new(JobCell {
            closure: Mutex::new(Some((closure, guard))),
            slot: Mutex::new(ResultSlot::Pending(None)),
            location,
        });
        let owner = ProcessId::current().expect("the pool has installed the fork handler");
        let id = scheduler.submit(Arc::clone(&cell) as _);
        let scheduler = Arc::clone(scheduler);
        Self { cell, scheduler, id, owner, cancel_on_drop: true, is_consumed: false }
    }
}

impl<T> Job<T> {
    /// Cancels the job unless it has started. The future then returns a cancelled [`JoinError`].
    pub fn abort(&self) {
        if self.owner.is_current() {
            self.scheduler.cancel(self.id);
        }
    }

    /// Lets the job run even if this future is dropped.
    pub(in crate::task) fn detach(&mut self) {
        self.cancel_on_drop = false;
    }

    /// Waits until the job no longer waits for capacity in the queue.
    pub(super) async fn wait_until_queued(&self) {
        poll_fn(|cx| {
            assert!(self.owner.is_current(), "{INHERITED_JOB_MESSAGE}");
            self.scheduler.poll_queued(self.id, cx)
        })
        .await;
    }
}

impl<T> Future for Job<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        assert!(!self.is_consumed, "a job's future was polled after it returned its result");
        if !self.owner.is_current() {
            let error =
                JoinError::from_panic(self.cell.get_location(), Box::new(INHERITED_JOB_MESSAGE));
            return Poll::Ready(Err(error));
        }
        // Declared first, so that the replaced waker is dropped after the lock is released.
        let mut waker = Some(cx.waker().clone());
        if let ResultSlot::Pending(stored) = &mut *lock(self.cell.get_slot()) {
            mem::swap(stored, &mut waker);
            return Poll::Pending;
        }
        ready!(budget::poll_spend(cx, &*self.cell));
        self.is_consumed = true;
        match mem::replace(&mut *lock(self.cell.get_slot()), ResultSlot::Closed) {
            ResultSlot::Ready(result) => Poll::Ready(result),
            _ => unreachable!("only the future closes the slot"),
        }
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        if self.is_consumed {
            return;
        }
        if !self.owner.is_current() {
            // The destructors of the closure and of the result belong to the parent.
            return mem::forget((Arc::clone(&self.cell), Arc::clone(&self.scheduler)));
        }
        let slot = mem::replace(&mut *lock(self.cell.get_slot()), ResultSlot::Closed);
        match slot {
            ResultSlot::Ready(result) => discard_result(result),
            _ if self.cancel_on_drop => self.abort(),
            _ => {}
        }
    }
}

impl<T> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("spawned_at", &self.cell.get_location()).finish_non_exhaustive()
    }
}
