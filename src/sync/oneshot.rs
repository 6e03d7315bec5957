//! A channel for a single value.
//!
//! [`Sender::send`] never waits, so a callback can use it to reply to a task.
//!
//! ```
//! use handbell::sync::oneshot;
//!
//! handbell::block_on(async {
//!     let (sender, receiver) = oneshot::channel();
//!     handbell::spawn(async move { sender.send(7) });
//!     assert_eq!(receiver.await, Ok(7));
//! });
//! ```

use std::cell::{Cell, RefCell};
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use self::error::{RecvError, TryRecvError};
use super::waker_slot::WakerSlot;
use crate::task::budget;

/// Creates a channel for a single value.
pub fn channel<T>() -> (Sender<T>, Receiver<T>) {
    let shared = Rc::new(Shared {
        value: RefCell::new(None),
        closed: Cell::new(false),
        receiver_waker: WakerSlot::default(),
        sender_waker: WakerSlot::default(),
    });
    (Sender(Rc::clone(&shared)), Receiver { shared, terminated: false })
}

struct Shared<T> {
    value: RefCell<Option<T>>,
    /// Set by whichever endpoint finishes first. No value can be sent afterwards.
    closed: Cell<bool>,
    receiver_waker: WakerSlot,
    sender_waker: WakerSlot,
}

/// The sending endpoint. Dropping it without a send gives the receiver an error.
pub struct Sender<T>(Rc<Shared<T>>);

impl<T> Sender<T> {
    /// Sends `value` without waiting.
    ///
    /// # Errors
    ///
    /// Returns `value` if the receiver is closed or dropped.
    pub fn send(self, value: T) -> Result<(), T> {
        if self.is_closed() {
            return Err(value);
        }
        self.0.value.replace(Some(value));
        Ok(())
    }

    /// Whether the receiver is closed or dropped.
    pub fn is_closed(&self) -> bool {
        self.0.closed.get()
    }

    /// Waits until the receiver is closed or dropped.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn closed(&mut self) {
        poll_fn(|cx| self.poll_closed(cx)).await;
    }

    /// The poll form of [`closed`](Self::closed). Only the most recent waker is woken.
    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_closed() {
            return budget::poll_spend(cx, self);
        }
        self.0.sender_waker.register(cx);
        Poll::Pending
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.closed.set(true);
        self.0.receiver_waker.wake();
        self.0.sender_waker.clear();
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("closed", &self.is_closed()).finish()
    }
}

/// The receiving endpoint: a future of the value, or of an error if none can be sent any more.
///
/// # Cancel safety
///
/// Awaiting `&mut Receiver` is cancel-safe.
pub struct Receiver<T> {
    shared: Rc<Shared<T>>,
    terminated: bool,
}

impl<T> Receiver<T> {
    /// Takes the value without waiting.
    ///
    /// # Errors
    ///
    /// `Empty` if the value can still be sent, and `Closed` if it cannot or was already received.
    pub fn try_recv(&mut self) -> Result<T, TryRecvError> {
        if !self.shared.closed.get() {
            return Err(TryRecvError::Empty);
        }
        self.terminated = true;
        self.shared.value.take().ok_or(TryRecvError::Closed)
    }

    /// Makes a later send fail. A value that was already sent can still be received.
    pub fn close(&mut self) {
        self.shared.closed.set(true);
        self.shared.sender_waker.wake();
    }

    /// Whether the channel holds no value.
    pub fn is_empty(&self) -> bool {
        self.shared.value.borrow().is_none()
    }

    /// Whether the value, or the final error, was already returned.
    pub fn is_terminated(&self) -> bool {
        self.terminated
    }
}

impl<T> Future for Receiver<T> {
    type Output = Result<T, RecvError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.shared.closed.get() {
            self.shared.receiver_waker.register(cx);
            return Poll::Pending;
        }
        ready!(budget::poll_spend(cx, &*self.shared));
        Poll::Ready(self.try_recv().map_err(|_| RecvError(())))
    }
}

#[cfg(feature = "io")]
impl<T> futures_core::FusedFuture for Receiver<T> {
    fn is_terminated(&self) -> bool {
        self.terminated
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.close();
        self.shared.receiver_waker.clear();
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("empty", &self.is_empty())
            .field("closed", &self.shared.closed.get())
            .finish()
    }
}

/// The errors of a oneshot channel.
pub mod error {
    use std::error::Error;
    use std::fmt;

    /// The channel was closed without a value.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct RecvError(pub(super) ());

    impl fmt::Display for RecvError {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            TryRecvError::Closed.fmt(f)
        }
    }

    impl Error for RecvError {}

    /// The error of [`Receiver::try_recv`](super::Receiver::try_recv).
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum TryRecvError {
        /// The value has not been sent yet.
        Empty,
        /// The channel is closed and holds no value.
        Closed,
    }

    impl fmt::Display for TryRecvError {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(match self {
                Self::Empty => "cannot receive: the oneshot channel is empty",
                Self::Closed => "cannot receive: the oneshot channel is closed and has no value",
            })
        }
    }

    impl Error for TryRecvError {}
}
