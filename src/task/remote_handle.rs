//! Waiting for a result from another thread.

use std::panic::Location;
use std::pin::Pin;
use std::sync::atomic::{AtomicU8, Ordering::*};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem};

use super::error::drop_unjoined_result;
use super::{JoinError, budget};
use crate::util::{SourceLocation, lock};

const FINISHED: u8 = 1;
const ABORTED: u8 = 1 << 1;

/// Like a [`JoinHandle`](super::JoinHandle), but for any thread and any executor.
///
/// # Cancel safety
///
/// Awaiting `&mut RemoteHandle` is cancel-safe.
///
/// # Panics
///
/// If it is polled again after it has returned the result.
pub struct RemoteHandle<T> {
    shared: Arc<Shared<T>>,
    has_join_waker: bool,
    aborts_on_drop: bool,
}

/// The task's end of the channel. Dropping it without a result completes the handle as cancelled.
pub(crate) struct ResultSender<T>(Option<Arc<Shared<T>>>);

struct Shared<T> {
    /// Written under the lock.
    flags: AtomicU8,
    state: Mutex<State<T>>,
}

struct State<T> {
    location: SourceLocation,
    result: Option<Result<T, JoinError>>,
    task_waker: Option<Waker>,
    join_waker: Option<Waker>,
}

#[track_caller]
pub(crate) fn result_channel<T>() -> (ResultSender<T>, RemoteHandle<T>) {
    let state =
        State { location: Location::caller(), result: None, task_waker: None, join_waker: None };
    let shared = Arc::new(Shared { flags: AtomicU8::new(0), state: Mutex::new(state) });
    let sender = ResultSender(Some(Arc::clone(&shared)));
    (sender, RemoteHandle { shared, has_join_waker: false, aborts_on_drop: false })
}

impl<T> Shared<T> {
    fn has_flag(&self, flag: u8) -> bool {
        self.flags.load(Acquire) & flag != 0
    }

    /// Sets `flag`, and wakes the waker that `update` returns.
    fn set_flag(&self, flag: u8, update: impl FnOnce(&mut State<T>) -> Option<Waker>) {
        let mut state = lock(&self.state);
        let waker = update(&mut state);
        self.flags.store(self.flags.load(Relaxed) | flag, Release);
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl<T> ResultSender<T> {
    pub(super) fn send(&mut self, result: Result<T, JoinError>) {
        if let Some(shared) = self.0.take() {
            shared.set_flag(FINISHED, |state| {
                state.result = Some(result);
                state.join_waker.take()
            });
        }
    }

    /// Whether the handle has been dropped without aborting the task.
    pub(super) fn is_detached(&mut self) -> bool {
        self.0.as_mut().and_then(Arc::get_mut).is_some_and(|shared| !shared.has_flag(ABORTED))
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.0.as_ref().is_some_and(|shared| shared.has_flag(ABORTED))
    }

    /// Makes a later `abort` wake the task. The caller then checks `is_aborted` again.
    pub(super) fn register_task(&self, waker: &Waker) {
        self.0.iter().for_each(|shared| lock(&shared.state).task_waker = Some(waker.clone()));
    }
}

impl<T> Drop for ResultSender<T> {
    fn drop(&mut self) {
        self.send(Err(JoinError::CANCELLED));
    }
}

impl<T> Drop for State<T> {
    fn drop(&mut self) {
        if let Some(result) = self.result.take() {
            drop_unjoined_result(result, self.location);
        }
    }
}

impl<T> RemoteHandle<T> {
    /// Cancels the task, as [`JoinHandle::abort`](super::JoinHandle::abort) does.
    pub fn abort(&self) {
        self.shared.set_flag(ABORTED, |state| state.task_waker.take());
    }

    /// Makes dropping this handle abort the task, instead of detaching it.
    #[must_use = "dropping the handle aborts the task"]
    pub fn abort_on_drop(mut self) -> Self {
        self.aborts_on_drop = true;
        self
    }

    /// Whether the task has finished.
    pub fn is_finished(&self) -> bool {
        self.shared.has_flag(FINISHED)
    }
}

impl<T> Future for RemoteHandle<T> {
    type Output = Result<T, JoinError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.is_finished() {
            self.has_join_waker = true;
            // Declared first, so that the waker it holds is dropped after the lock is released.
            let mut waker = Some(cx.waker().clone());
            let mut state = lock(&self.shared.state);
            if !self.is_finished() {
                mem::swap(&mut state.join_waker, &mut waker);
                return Poll::Pending;
            }
        }
        ready!(budget::poll_spend(cx, &*self.shared));
        self.has_join_waker = false;
        let result = lock(&self.shared.state).result.take();
        Poll::Ready(result.expect("RemoteHandle polled after completion"))
    }
}

impl<T> Drop for RemoteHandle<T> {
    fn drop(&mut self) {
        if self.has_join_waker {
            let waker = lock(&self.shared.state).join_waker.take();
            drop(waker);
        }
        if self.aborts_on_drop {
            self.abort();
        }
    }
}

impl<T> fmt::Debug for RemoteHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteHandle").field("finished", &self.is_finished()).finish()
    }
}
