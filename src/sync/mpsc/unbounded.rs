//! An unbounded channel is a bounded one whose capacity cannot be reached.

use std::fmt;

use super::error::SendError;
use super::{MAX_PERMITS, Receiver, Sender, WeakSender, channel};

/// Creates a channel whose sends never wait. Only memory limits its length.
pub fn unbounded_channel<T>() -> (UnboundedSender<T>, UnboundedReceiver<T>) {
    let (sender, receiver) = channel(MAX_PERMITS);
    (UnboundedSender(sender), receiver)
}

/// The receiving endpoint of an [`unbounded_channel`].
pub type UnboundedReceiver<T> = Receiver<T>;

/// The sending endpoint of an [`unbounded_channel`]. Clone it for more producers.
pub struct UnboundedSender<T>(Sender<T>);

impl<T> UnboundedSender<T> {
    /// Queues `message` without waiting.
    ///
    /// # Errors
    ///
    /// Returns `message` if the receiver is closed or dropped.
    #[inline]
    pub fn send(&self, message: T) -> Result<(), SendError<T>> {
        self.0.try_send(message).map_err(|error| SendError(error.into_inner()))
    }

    /// Waits until the receiver is closed or dropped.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn closed(&self) {
        self.0.closed().await;
    }

    /// Whether the receiver is closed or dropped.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Whether both senders belong to one channel.
    pub fn same_channel(&self, other: &Self) -> bool {
        self.0.same_channel(&other.0)
    }

    /// Returns a handle that does not keep the channel open.
    pub fn downgrade(&self) -> WeakUnboundedSender<T> {
        WeakUnboundedSender(self.0.downgrade())
    }

    /// The number of senders.
    pub fn strong_count(&self) -> usize {
        self.0.strong_count()
    }

    /// The number of weak senders.
    pub fn weak_count(&self) -> usize {
        self.0.weak_count()
    }
}

impl<T> Clone for UnboundedSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for UnboundedSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.queue().format_endpoint("UnboundedSender", f)
    }
}

/// An [`UnboundedSender`] that does not keep the channel open.
pub struct WeakUnboundedSender<T>(WeakSender<T>);

impl<T> WeakUnboundedSender<T> {
    /// Returns a sender, unless all senders were dropped.
    pub fn upgrade(&self) -> Option<UnboundedSender<T>> {
        self.0.upgrade().map(UnboundedSender)
    }

    /// The number of senders.
    pub fn strong_count(&self) -> usize {
        self.0.strong_count()
    }
}

impl<T> Clone for WeakUnboundedSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for WeakUnboundedSender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WeakUnboundedSender").field("sender_count", &self.strong_count()).finish()
    }
}
