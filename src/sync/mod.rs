//! Channels and synchronization primitives for the tasks and callbacks of one loop.
//!
//! | Type | Use |
//! |---|---|
//! | [`mpsc`] | A queue of messages from many senders to one receiver |
//! | [`oneshot`] | A single value, such as a reply |
//! | [`Semaphore`] | A limit on concurrency. With one permit, a lock that is held across awaits |
//! | [`Notify`] | A wake-up without data |
//! | [`CancellationToken`] | A request to stop, for a tree of tasks |
//!
//! The names and behavior are those of `tokio::sync`, but the types use no atomic operations and
//! are not `Send`: share them with `Rc`. Waiters are served in first-in first-out order. Every
//! await spends the task's budget, so a task that is always ready still yields to the loop.
//!
//! A callback cannot await, so it calls the methods that never wait, such as `try_send`:
//!
//! ```
//! use std::time::Duration;
//!
//! use handbell::{EventLoop, sync::mpsc};
//!
//! let event_loop = EventLoop::new()?;
//! let (sender, mut receiver) = mpsc::channel(16);
//! event_loop.run_after(Duration::from_millis(1), move |_| {
//!     sender.try_send("timer expired").expect("the channel has capacity");
//! });
//! let message = event_loop.block_on(receiver.recv());
//! assert_eq!(message, Some("timer expired"));
//! # std::io::Result::Ok(())
//! ```
//!
//! To reach a loop from another thread, use a [`Remote`](crate::Remote).

mod cancellation;
pub mod mpsc;
mod notify;
pub mod oneshot;
mod permit_pool;
mod semaphore;
mod waker_slot;

pub use cancellation::{
    CancellationToken, DropGuard, WaitForCancellationFuture, WaitForCancellationFutureOwned,
};
pub use notify::{Notified, Notify, OwnedNotified};
pub use permit_pool::{AcquireError, TryAcquireError};
pub use semaphore::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

/// Makes a type neither `Send` nor `Sync`.
type NotSend = std::marker::PhantomData<*const ()>;
