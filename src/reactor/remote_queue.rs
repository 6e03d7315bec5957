//! The queue through which other threads reach a loop, and its parking protocol.
//!
//! Senders add to a batch under a lock, which the loop takes only to swap buffers. Only the sender
//! that finds the loop parked makes a system call to wake it. No wake-up is lost, because parking
//! and notifying are each a single atomic operation on `state`.

use std::sync::PoisonError;

use crate::sys::PollWaker;
use crate::sys::fork::ProcessId;
use crate::util::sync::atomic::{AtomicU8, Ordering::*};
use crate::util::sync::{Mutex, MutexGuard};

#[cfg(all(test, loom))]
mod loom_tests;

const RUNNING: u8 = 0;
const PARKED: u8 = 1;
const NOTIFIED: u8 = 2;

/// Ends the loop's current wait, or its next one.
pub(crate) trait Unpark: Clone {
    fn unpark(&self);
}

impl Unpark for std::sync::Arc<PollWaker> {
    fn unpark(&self) {
        self.wake_poller();
    }
}

/// The loop reads `state` in every iteration, which must not contend for the lock's cache line.
#[repr(align(128))]
struct CachePadded<T>(T);

pub(crate) struct RemoteQueue<B, U> {
    /// Changes to and from `NOTIFIED` only under the lock.
    state: CachePadded<AtomicU8>,
    /// `None` once the queue is closed, so that no sender keeps the waker's fd open.
    inner: Mutex<Option<(B, U)>>,
    owner: ProcessId,
}

impl<B, U: Unpark> RemoteQueue<B, U> {
    pub(crate) fn new(batch: B, unparker: U) -> Self {
        let owner = ProcessId::current().expect("the poller has installed the fork handler");
        let state = CachePadded(AtomicU8::new(RUNNING));
        Self { state, inner: Mutex::new(Some((batch, unparker))), owner }
    }

    /// Calls `update` on the batch, and notifies the loop. Returns false if the queue is closed;
    /// `update` is then dropped after the lock is released.
    #[inline]
    pub(crate) fn push(&self, update: impl FnOnce(&mut B)) -> bool {
        let Some(mut inner) = self.lock() else {
            return false;
        };
        let Some((batch, unparker)) = &mut *inner else {
            return false;
        };
        update(batch);
        if self.state.0.load(Relaxed) != NOTIFIED && self.state.0.swap(NOTIFIED, AcqRel) == PARKED {
            let unparker = unparker.clone();
            // Otherwise the loop would wake up only to wait for the lock.
            drop(inner);
            unparker.unpark();
        }
        true
    }

    #[inline]
    pub(crate) fn is_notified(&self) -> bool {
        self.state.0.load(Acquire) == NOTIFIED
    }

    /// Calls `take`, which must empty the batch, and clears the notification.
    pub(crate) fn drain(&self, take: impl FnOnce(&mut B)) {
        if let Some(Some((batch, _))) = self.lock().as_deref_mut() {
            take(batch);
            self.state.0.swap(RUNNING, AcqRel);
        }
    }

    /// Calls `f` on the batch without changing the notification. `None` if the queue is closed.
    pub(crate) fn with_batch<R>(&self, f: impl FnOnce(&mut B) -> R) -> Option<R> {
        self.lock()?.as_mut().map(|(batch, _)| f(batch))
    }

    /// Makes the next sender wake the loop. False if it is already notified, and must not block.
    pub(crate) fn park(&self) -> bool {
        self.state.0.compare_exchange(RUNNING, PARKED, AcqRel, Acquire) != Err(NOTIFIED)
    }

    pub(crate) fn cancel_park(&self) {
        let _ = self.state.0.compare_exchange(PARKED, RUNNING, AcqRel, Acquire);
    }

    /// Rejects all further pushes, and returns the batch that was not drained.
    pub(crate) fn close(&self) -> Option<B> {
        let mut inner = self.lock()?;
        self.state.0.swap(RUNNING, AcqRel);
        inner.take().map(|(batch, _)| batch)
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }

    /// `None` in a forked child, where the queue counts as closed: its lock may be held by a thread
    /// that does not exist there, and a wake-up would reach the parent.
    #[inline]
    fn lock(&self) -> Option<MutexGuard<'_, Option<(B, U)>>> {
        (!self.is_inherited()).then(|| self.inner.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
