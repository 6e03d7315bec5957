//! The receiving endpoint.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use super::Queue;
use super::error::TryRecvError;
use crate::task::budget;

/// The receiving endpoint of a channel. Dropping it closes the channel and drops its messages.
///
/// With the `io` feature it is a `Stream`.
pub struct Receiver<T>(Rc<Queue<T>>);

impl<T> Receiver<T> {
    pub(super) fn new(queue: Rc<Queue<T>>) -> Self {
        Self(queue)
    }

    /// Waits for the next message.
    ///
    /// Returns `None` when the channel is empty and no message can arrive: all senders are dropped,
    /// or the channel is [closed](Self::close) and no permit is outstanding.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: a message is removed only in the poll that returns it.
    #[inline]
    pub fn recv(&mut self) -> impl Future<Output = Option<T>> {
        RecvFuture(&self.0)
    }

    /// Waits for a message, appends up to `limit` messages to `buffer`, and returns their number.
    ///
    /// Returns zero if `limit` is zero, or when [`recv`](Self::recv) would return `None`.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn recv_many(&mut self, buffer: &mut Vec<T>, limit: usize) -> usize {
        poll_fn(|cx| self.poll_recv_many(cx, buffer, limit)).await
    }

    /// Takes the next message without waiting.
    ///
    /// # Errors
    ///
    /// `Disconnected` when [`recv`](Self::recv) would return `None`, and `Empty` when it would wait.
    #[inline]
    pub fn try_recv(&mut self) -> Result<T, TryRecvError> {
        self.0.try_pop()
    }

    /// The poll form of [`recv`](Self::recv). Only the most recent waker is woken.
    #[inline]
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        Pin::new(&mut RecvFuture(&self.0)).poll(cx)
    }

    /// The poll form of [`recv_many`](Self::recv_many).
    pub fn poll_recv_many(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut Vec<T>,
        limit: usize,
    ) -> Poll<usize> {
        if limit == 0 {
            return budget::poll_spend(cx, self).map(|()| 0);
        }
        self.0.poll_receivable(cx).map(|()| self.0.pop_many(buffer, limit))
    }

    /// Makes pending and future sends fail. Queued messages, and those sent through permits that
    /// already exist, can still be received.
    pub fn close(&mut self) {
        self.0.close();
    }

    /// Whether [`close`](Self::close) was called or all senders are dropped.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed() || self.0.sender_count() == 0
    }

    /// The number of queued messages.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether no message is queued.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// See [`Sender::capacity`](super::Sender::capacity).
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// The capacity that the channel was created with.
    pub fn max_capacity(&self) -> usize {
        self.0.max_capacity()
    }

    /// The number of senders.
    pub fn sender_strong_count(&self) -> usize {
        self.0.sender_count()
    }

    /// The number of weak senders.
    pub fn sender_weak_count(&self) -> usize {
        Rc::weak_count(&self.0)
    }
}

/// Written by hand so that it inlines into the caller's loop, which `poll_fn` does not.
struct RecvFuture<'a, T>(&'a Queue<T>);

impl<T> Future for RecvFuture<'_, T> {
    type Output = Option<T>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        ready!(self.0.poll_receivable(cx));
        Poll::Ready(self.0.pop())
    }
}

#[cfg(feature = "io")]
impl<T> futures_core::Stream for Receiver<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.poll_recv(cx)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len(), None)
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.0.remove_receiver();
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.format_endpoint("Receiver", f)
    }
}
