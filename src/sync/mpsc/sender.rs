//! The sending endpoint of a bounded channel.

use std::fmt;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::error::{SendError, SendTimeoutError, TrySendError};
use super::queue::Reserve;
use super::{OwnedPermit, Permit, PermitIterator, Queue};
use crate::task::budget;
use crate::time;

/// The sending endpoint of a bounded [`channel`](super::channel). Clone it for more producers.
pub struct Sender<T>(Rc<Queue<T>>);

impl<T> Sender<T> {
    pub(super) fn new(queue: &Rc<Queue<T>>) -> Self {
        queue.add_sender();
        Self(Rc::clone(queue))
    }

    pub(super) fn queue(&self) -> &Queue<T> {
        &self.0
    }

    /// Waits for capacity, and queues `message`.
    ///
    /// # Errors
    ///
    /// Returns `message` if the receiver is closed or dropped.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, `message` was not sent and is dropped with it, and its slot goes
    /// to the next sender. To keep the message, use [`reserve`](Self::reserve) or
    /// [`send_timeout`](Self::send_timeout).
    #[inline]
    pub fn send(&self, message: T) -> impl Future<Output = Result<(), SendError<T>>> {
        SendFuture { reserve: self.0.reserve_slots(1), message: Some(message) }
    }

    /// Queues `message` without waiting.
    ///
    /// # Errors
    ///
    /// Returns `message` if the channel is full, or the receiver is closed or dropped.
    #[inline]
    pub fn try_send(&self, message: T) -> Result<(), TrySendError<T>> {
        if let Err(error) = self.0.try_reserve_slots(1) {
            return Err(error.with_value(message));
        }
        self.0.push(message);
        Ok(())
    }

    /// Like [`send`](Self::send), but waits for at most `timeout`.
    ///
    /// # Errors
    ///
    /// Returns `message` if `timeout` elapses, or the receiver is closed or dropped.
    ///
    /// # Panics
    ///
    /// If it has to wait on a thread that has no loop.
    pub async fn send_timeout(
        &self,
        message: T,
        timeout: Duration,
    ) -> Result<(), SendTimeoutError<T>> {
        match time::timeout(timeout, self.reserve()).await {
            Ok(Ok(permit)) => permit.send(message),
            Ok(Err(_)) => return Err(SendTimeoutError::Closed(message)),
            Err(_) => return Err(SendTimeoutError::Timeout(message)),
        }
        Ok(())
    }

    /// Waits for capacity, and reserves it for one message.
    ///
    /// # Errors
    ///
    /// If the receiver is closed or dropped.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: only the position in the queue of senders is lost.
    pub async fn reserve(&self) -> Result<Permit<'_, T>, SendError<()>> {
        self.0.reserve_slots(1).await.map(|()| Permit::new(&self.0))
    }

    /// Like [`reserve`](Self::reserve), for `count` messages.
    ///
    /// # Errors
    ///
    /// If the receiver is closed or dropped, or `count` exceeds
    /// [`max_capacity`](Self::max_capacity).
    pub async fn reserve_many(&self, count: usize) -> Result<PermitIterator<'_, T>, SendError<()>> {
        if count > self.max_capacity() {
            budget::consume_budget().await;
            return Err(SendError(()));
        }
        self.0.reserve_slots(count).await.map(|()| PermitIterator::new(&self.0, count))
    }

    /// Like [`reserve`](Self::reserve), but the permit can move into a task or a callback.
    pub async fn reserve_owned(self) -> Result<OwnedPermit<T>, SendError<()>> {
        self.0.reserve_slots(1).await?;
        Ok(OwnedPermit::new(self))
    }

    /// Reserves capacity for one message without waiting.
    ///
    /// # Errors
    ///
    /// If the channel is full, or the receiver is closed or dropped.
    pub fn try_reserve(&self) -> Result<Permit<'_, T>, TrySendError<()>> {
        self.0.try_reserve_slots(1).map(|()| Permit::new(&self.0))
    }

    /// Like [`try_reserve`](Self::try_reserve), for `count` messages.
    pub fn try_reserve_many(
        &self,
        count: usize,
    ) -> Result<PermitIterator<'_, T>, TrySendError<()>> {
        self.0.try_reserve_slots(count).map(|()| PermitIterator::new(&self.0, count))
    }

    /// Like [`try_reserve`](Self::try_reserve), with an owned permit. An error returns the sender.
    pub fn try_reserve_owned(self) -> Result<OwnedPermit<T>, TrySendError<Self>> {
        match self.0.try_reserve_slots(1) {
            Ok(()) => Ok(OwnedPermit::new(self)),
            Err(error) => Err(error.with_value(self)),
        }
    }

    /// Waits until the receiver is closed or dropped.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn closed(&self) {
        self.0.wait_until_closed().await;
    }

    /// Whether the receiver is closed or dropped.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// The number of slots that are neither occupied nor reserved.
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// The capacity that the channel was created with.
    pub fn max_capacity(&self) -> usize {
        self.0.max_capacity()
    }

    /// Whether both senders belong to one channel.
    pub fn same_channel(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    /// Returns a handle that does not keep the channel open.
    pub fn downgrade(&self) -> WeakSender<T> {
        WeakSender(Rc::downgrade(&self.0))
    }

    /// The number of senders.
    pub fn strong_count(&self) -> usize {
        self.0.sender_count()
    }

    /// The number of weak senders.
    pub fn weak_count(&self) -> usize {
        Rc::weak_count(&self.0)
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.remove_sender();
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.format_endpoint("Sender", f)
    }
}

/// Written by hand so that it inlines into the caller's loop, which an `async fn` does not.
struct SendFuture<'a, T> {
    reserve: Reserve<'a, T>,
    message: Option<T>,
}

impl<T> Unpin for SendFuture<'_, T> {}

impl<T> Future for SendFuture<'_, T> {
    type Output = Result<(), SendError<T>>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.reserve).poll(cx));
        let message = self.message.take().expect("a send future was polled after completion");
        if result.is_err() {
            return Poll::Ready(Err(SendError(message)));
        }
        self.reserve.queue().push(message);
        Poll::Ready(Ok(()))
    }
}

/// A [`Sender`] that does not keep the channel open.
pub struct WeakSender<T>(Weak<Queue<T>>);

impl<T> WeakSender<T> {
    /// Returns a sender, unless all senders were dropped.
    pub fn upgrade(&self) -> Option<Sender<T>> {
        self.0.upgrade().filter(|queue| queue.sender_count() > 0).map(|queue| Sender::new(&queue))
    }

    /// The number of senders.
    pub fn strong_count(&self) -> usize {
        self.0.upgrade().map_or(0, |queue| queue.sender_count())
    }
}

impl<T> Clone for WeakSender<T> {
    fn clone(&self) -> Self {
        Self(Weak::clone(&self.0))
    }
}

impl<T> fmt::Debug for WeakSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakSender").field("sender_count", &self.strong_count()).finish()
    }
}
