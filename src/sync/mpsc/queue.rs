//! The state that the endpoints of a channel share.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::error::{SendError, TryRecvError, TrySendError};
use crate::sync::TryAcquireError;
use crate::sync::permit_pool::{Acquire, PermitPool};
use crate::sync::waker_slot::WakerSlot;
use crate::task::budget;
use crate::util::Event;

/// Each slot of the capacity is available, reserved by a sender, or occupied by a message.
pub(super) struct Queue<T> {
    messages: RefCell<VecDeque<T>>,
    slots: PermitPool,
    max_capacity: usize,
    sender_count: Cell<usize>,
    has_receiver: Cell<bool>,
    receiver_waker: WakerSlot,
    close_event: Event,
}

impl<T> Queue<T> {
    /// The buffer is not shrunk below this many messages: 16 KiB, or what one task can send in a
    /// poll, so that steady traffic does not reallocate.
    const RETAINED_CAPACITY: usize = match (16_usize << 10).checked_div(size_of::<T>()) {
        None => usize::MAX,
        Some(..128) => 128,
        Some(count) => count,
    };

    pub(super) fn new(max_capacity: usize) -> Self {
        Self {
            messages: RefCell::default(),
            slots: PermitPool::new(max_capacity),
            max_capacity,
            sender_count: Cell::new(0),
            has_receiver: Cell::new(true),
            receiver_waker: WakerSlot::default(),
            close_event: Event::default(),
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.messages.borrow().len()
    }

    pub(super) fn capacity(&self) -> usize {
        self.slots.available_permits()
    }

    pub(super) fn max_capacity(&self) -> usize {
        self.max_capacity
    }

    pub(super) fn sender_count(&self) -> usize {
        self.sender_count.get()
    }

    pub(super) fn add_sender(&self) {
        self.sender_count.update(|count| count + 1);
    }

    pub(super) fn remove_sender(&self) {
        self.sender_count.update(|count| count - 1);
        if self.sender_count() == 0 {
            self.receiver_waker.wake();
        }
    }

    /// Waits for `count` slots, each of which the caller passes to `push` or `release_slots`.
    #[inline(always)]
    pub(super) fn reserve_slots(&self, count: usize) -> Reserve<'_, T> {
        Reserve { queue: self, request: self.slots.acquire(count) }
    }

    #[inline]
    pub(super) fn try_reserve_slots(&self, count: usize) -> Result<(), TrySendError<()>> {
        self.slots.try_acquire(count).map_err(|error| match error {
            TryAcquireError::Closed => TrySendError::Closed(()),
            TryAcquireError::NoPermits => TrySendError::Full(()),
        })
    }

    pub(super) fn release_slots(&self, count: usize) {
        self.slots.release(count);
        self.wake_receiver_if_closed();
    }

    #[inline]
    fn wake_receiver_if_closed(&self) {
        if self.is_closed() {
            self.receiver_waker.wake();
        }
    }

    /// Fills a reserved slot.
    #[inline(always)]
    pub(super) fn push(&self, message: T) {
        self.messages.borrow_mut().push_back(message);
        self.receiver_waker.wake();
    }

    /// Fills a slot whose reservation may have outlived the receiver. The message is then dropped,
    /// because it may own a sender of this channel, or a reply channel that a task awaits.
    #[inline]
    pub(super) fn push_or_discard(&self, message: T) {
        if self.has_receiver.get() {
            self.push(message);
        }
    }

    /// Ready when there is a message, or none can arrive any more.
    #[inline(always)]
    pub(super) fn poll_receivable(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.len() > 0 || self.is_disconnected() {
            return budget::poll_spend(cx, self);
        }
        self.receiver_waker.register(cx);
        Poll::Pending
    }

    #[inline(always)]
    pub(super) fn pop(&self) -> Option<T> {
        let mut messages = self.messages.borrow_mut();
        let message = messages.pop_front()?;
        Self::shrink_buffer(&mut messages);
        drop(messages);
        self.slots.release(1);
        Some(message)
    }

    #[inline]
    pub(super) fn try_pop(&self) -> Result<T, TryRecvError> {
        self.pop().ok_or_else(|| {
            if self.is_disconnected() { TryRecvError::Disconnected } else { TryRecvError::Empty }
        })
    }

    /// Appends up to `limit` messages to `buffer`, and returns their number.
    pub(super) fn pop_many(&self, buffer: &mut Vec<T>, limit: usize) -> usize {
        let mut messages = self.messages.borrow_mut();
        let count = limit.min(messages.len());
        buffer.extend(messages.drain(..count));
        Self::shrink_buffer(&mut messages);
        drop(messages);
        self.slots.release(count);
        count
    }

    #[inline]
    fn shrink_buffer(messages: &mut VecDeque<T>) {
        let capacity = messages.capacity();
        if capacity > Self::RETAINED_CAPACITY && capacity / 4 > messages.len() {
            std::hint::cold_path();
            messages.shrink_to(Self::RETAINED_CAPACITY.max(messages.len() * 2));
        }
    }

    /// For an empty queue: whether no message can arrive any more.
    #[inline]
    fn is_disconnected(&self) -> bool {
        self.sender_count() == 0 || (self.is_closed() && self.capacity() == self.max_capacity)
    }

    /// Whether the receiver is closed or dropped.
    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.slots.is_closed()
    }

    pub(super) async fn wait_until_closed(&self) {
        if !self.is_closed() {
            self.close_event.wait().await;
        }
        budget::consume_budget().await;
    }

    pub(super) fn close(&self) {
        self.slots.close();
        self.close_event.notify_all();
    }

    /// Closes the channel, and drops the messages after the borrow has ended.
    pub(super) fn remove_receiver(&self) {
        self.has_receiver.set(false);
        self.close();
        self.receiver_waker.clear();
        let messages = self.messages.take();
        self.slots.release(messages.len());
    }

    pub(super) fn format_endpoint(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("len", &self.len())
            .field("sender_count", &self.sender_count())
            .field("closed", &self.is_closed())
            .finish()
    }
}

/// The future of [`Queue::reserve_slots`].
pub(super) struct Reserve<'a, T> {
    queue: &'a Queue<T>,
    request: Acquire<'a>,
}

impl<'a, T> Reserve<'a, T> {
    #[inline(always)]
    pub(super) fn queue(&self) -> &'a Queue<T> {
        self.queue
    }

    #[inline(always)]
    fn cancel(&mut self) {
        // The request may hold the last slot that a closed receiver waits for.
        if self.request.cancel() {
            self.queue.wake_receiver_if_closed();
        }
    }
}

impl<T> Future for Reserve<'_, T> {
    type Output = Result<(), SendError<()>>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.request.poll_acquire(cx).map_err(|_| {
            self.cancel();
            SendError(())
        })
    }
}

impl<T> Drop for Reserve<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cancel();
    }
}
