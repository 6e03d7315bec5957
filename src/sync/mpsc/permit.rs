//! Reserved capacity of a bounded channel.

use std::iter::FusedIterator;
use std::{fmt, mem};

use super::{Queue, Sender};

/// Capacity for one message, from [`Sender::reserve`]. Dropping it releases the capacity.
#[must_use = "dropping a permit releases its capacity"]
pub struct Permit<'a, T>(&'a Queue<T>);

impl<'a, T> Permit<'a, T> {
    pub(super) fn new(queue: &'a Queue<T>) -> Self {
        Self(queue)
    }

    /// Queues `message`, even if the receiver was closed after the reservation. If the receiver
    /// was dropped, so is `message`.
    pub fn send(self, message: T) {
        let queue = self.0;
        mem::forget(self);
        queue.push_or_discard(message);
    }
}

impl<T> Drop for Permit<'_, T> {
    fn drop(&mut self) {
        self.0.release_slots(1);
    }
}

impl<T> fmt::Debug for Permit<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.format_endpoint("Permit", f)
    }
}

/// The permits of [`Sender::reserve_many`]. Dropping it releases those that remain.
#[must_use = "dropping the permits releases their capacity"]
pub struct PermitIterator<'a, T> {
    queue: &'a Queue<T>,
    count: usize,
}

impl<'a, T> PermitIterator<'a, T> {
    pub(super) fn new(queue: &'a Queue<T>, count: usize) -> Self {
        Self { queue, count }
    }
}

impl<'a, T> Iterator for PermitIterator<'a, T> {
    type Item = Permit<'a, T>;

    fn next(&mut self) -> Option<Self::Item> {
        self.count = self.count.checked_sub(1)?;
        Some(Permit(self.queue))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

impl<T> ExactSizeIterator for PermitIterator<'_, T> {}

impl<T> FusedIterator for PermitIterator<'_, T> {}

impl<T> Drop for PermitIterator<'_, T> {
    fn drop(&mut self) {
        self.queue.release_slots(self.count);
    }
}

impl<T> fmt::Debug for PermitIterator<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PermitIterator").field("count", &self.count).finish()
    }
}

/// Capacity for one message, from [`Sender::reserve_owned`]. Dropping it releases the capacity.
#[must_use = "dropping a permit releases its capacity"]
pub struct OwnedPermit<T> {
    sender: Sender<T>,
    used: bool,
}

impl<T> OwnedPermit<T> {
    pub(super) fn new(sender: Sender<T>) -> Self {
        Self { sender, used: false }
    }

    /// Queues `message` as [`Permit::send`] does, and returns the sender.
    pub fn send(mut self, message: T) -> Sender<T> {
        self.used = true;
        self.sender.queue().push_or_discard(message);
        self.sender.clone()
    }

    /// Releases the capacity, and returns the sender.
    pub fn release(self) -> Sender<T> {
        self.sender.clone()
    }
}

impl<T> Drop for OwnedPermit<T> {
    fn drop(&mut self) {
        if !self.used {
            self.sender.queue().release_slots(1);
        }
    }
}

impl<T> fmt::Debug for OwnedPermit<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sender.queue().format_endpoint("OwnedPermit", f)
    }
}
