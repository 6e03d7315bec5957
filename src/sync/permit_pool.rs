//! The fair permit counter behind `Semaphore` and the capacity of an `mpsc` channel.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem};

use crate::task::budget;
use crate::util::{WaitList, WaiterId};

pub(super) const MAX_PERMITS: usize = usize::MAX >> 3;

/// Released permits are assigned directly to the oldest waiter, so `available` is zero while an
/// open pool has waiters, and a new request cannot overtake them.
pub(super) struct PermitPool {
    available: Cell<usize>,
    closed: Cell<bool>,
    /// A waiter leaves the list when it has all its permits, or when it is cancelled.
    waiters: RefCell<WaitList<Waiter>>,
}

struct Waiter {
    missing_count: usize,
    waker: Waker,
}

impl PermitPool {
    pub(super) const fn new(permit_count: usize) -> Self {
        Self {
            available: Cell::new(permit_count),
            closed: Cell::new(false),
            waiters: RefCell::new(WaitList::new()),
        }
    }

    #[inline]
    pub(super) fn available_permits(&self) -> usize {
        self.available.get()
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.closed.get()
    }

    #[inline]
    pub(super) fn try_acquire(&self, count: usize) -> Result<(), TryAcquireError> {
        if self.is_closed() {
            return Err(TryAcquireError::Closed);
        }
        let remaining = self.available.get().checked_sub(count);
        self.available.set(remaining.ok_or(TryAcquireError::NoPermits)?);
        Ok(())
    }

    #[inline]
    pub(super) fn acquire(&self, count: usize) -> Acquire<'_> {
        Acquire { pool: self, count, id: None }
    }

    /// Removes up to `limit` available permits, and returns their number.
    #[inline]
    pub(super) fn take_available(&self, limit: usize) -> usize {
        let count = self.available.get().min(limit);
        self.available.update(|available| available - count);
        count
    }

    #[inline]
    pub(super) fn release(&self, count: usize) {
        if self.waiters.borrow().len() == 0 {
            self.available.update(|available| available + count);
        } else {
            self.assign_permits(count);
        }
    }

    /// Wakes the waiters that `count` permits satisfy, after all of the permits are assigned.
    fn assign_permits(&self, mut count: usize) {
        let first_waker = self.assign_to_oldest(&mut count);
        if count > 0 {
            self.assign_remainder(count, first_waker);
        } else if let Some(waker) = first_waker {
            waker.wake();
        }
    }

    #[inline(never)]
    fn assign_remainder(&self, mut count: usize, first_waker: Option<Waker>) {
        let wakers = Vec::from_iter(std::iter::from_fn(|| self.assign_to_oldest(&mut count)));
        self.available.update(|available| available + count);
        first_waker.into_iter().chain(wakers).for_each(Waker::wake);
    }

    /// Moves permits from `count` to the oldest waiter, and returns its waker if it is satisfied.
    #[inline(always)]
    fn assign_to_oldest(&self, count: &mut usize) -> Option<Waker> {
        if self.is_closed() {
            return None;
        }
        let waiter = self.waiters.borrow_mut().pop_front_if(|waiter| {
            let assigned_count = waiter.missing_count.min(*count);
            waiter.missing_count -= assigned_count;
            *count -= assigned_count;
            waiter.missing_count == 0
        });
        Some(waiter?.waker)
    }

    /// Fails all present and future requests.
    pub(super) fn close(&self) {
        self.closed.set(true);
        // The waiters stay in the list, which records the permits that each must return.
        let take_waker =
            |waiter: &mut Waiter| mem::replace(&mut waiter.waker, Waker::noop().clone());
        let wakers: Vec<_> = self.waiters.borrow_mut().iter_mut().map(take_waker).collect();
        wakers.into_iter().for_each(Waker::wake);
    }

    #[inline]
    fn enqueue_waiter(&self, count: usize, cx: &Context<'_>) -> WaiterId {
        let waker = cx.waker().clone();
        let missing_count = count - self.take_available(count);
        self.waiters.borrow_mut().push_back(Waiter { missing_count, waker })
    }

    fn replace_waker(&self, id: WaiterId, cx: &Context<'_>) {
        let mut waker = cx.waker().clone();
        if let Some(waiter) = self.waiters.borrow_mut().get_mut(id) {
            mem::swap(&mut waiter.waker, &mut waker);
        }
    }

    /// Releases the permits that were assigned to a request for `count`.
    #[cold]
    fn cancel_waiter(&self, id: WaiterId, count: usize) {
        let waiter = self.waiters.borrow_mut().remove(id);
        self.release(count - waiter.as_ref().map_or(0, |waiter| waiter.missing_count));
    }
}

/// A request for permits. On success the caller owns them; otherwise the drop releases them.
pub(super) struct Acquire<'a> {
    pool: &'a PermitPool,
    count: usize,
    id: Option<WaiterId>,
}

impl Acquire<'_> {
    #[inline(always)]
    pub(super) fn poll_acquire(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), AcquireError>> {
        let (pool, count) = (self.pool, self.count);
        if pool.is_closed() {
            std::hint::cold_path();
            return budget::poll_spend(cx, pool).map(|()| Err(AcquireError(())));
        }
        match self.id {
            None if pool.available_permits() >= count => {
                ready!(budget::poll_spend(cx, pool));
                pool.available.update(|available| available - count);
            }
            None => {
                self.id = Some(pool.enqueue_waiter(count, cx));
                return Poll::Pending;
            }
            Some(id) if pool.waiters.borrow_mut().get_mut(id).is_some() => {
                pool.replace_waker(id, cx);
                return Poll::Pending;
            }
            Some(_) => {
                ready!(budget::poll_spend(cx, pool));
                self.id = None;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Leaves the queue and releases the assigned permits. Returns whether it was queued.
    #[inline(always)]
    pub(super) fn cancel(&mut self) -> bool {
        self.id.take().map(|id| self.pool.cancel_waiter(id, self.count)).is_some()
    }
}

impl Future for Acquire<'_> {
    type Output = Result<(), AcquireError>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_acquire(cx)
    }
}

impl Drop for Acquire<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cancel();
    }
}

/// The error of [`Semaphore::acquire`](super::Semaphore::acquire): the semaphore is closed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AcquireError(());

impl fmt::Display for AcquireError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        TryAcquireError::Closed.fmt(f)
    }
}

impl Error for AcquireError {}

/// The error of [`Semaphore::try_acquire`](super::Semaphore::try_acquire).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TryAcquireError {
    /// The semaphore is closed.
    Closed,
    /// Fewer permits are available than were requested.
    NoPermits,
}

impl fmt::Display for TryAcquireError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Closed => "cannot acquire permits: the semaphore is closed",
            Self::NoPermits => "cannot acquire permits: too few are available",
        })
    }
}

impl Error for TryAcquireError {}
