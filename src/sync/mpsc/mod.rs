//! Multi-producer, single-consumer queues.
//!
//! A [bounded](channel) channel applies back-pressure: senders wait, in order, for capacity. An
//! [unbounded](unbounded_channel) one never waits, and is limited only by memory. Both allocate as
//! the queue grows, and release memory as it drains.
//!
//! ```
//! use handbell::sync::mpsc;
//!
//! handbell::block_on(async {
//!     let (sender, mut receiver) = mpsc::channel(8);
//!     handbell::spawn(async move {
//!         for number in 1..=100 {
//!             sender.send(number).await.unwrap();
//!         }
//!     });
//!     let mut sum = 0;
//!     while let Some(number) = receiver.recv().await {
//!         sum += number;
//!     }
//!     assert_eq!(sum, 5050);
//! });
//! ```

pub mod error;
mod permit;
mod queue;
mod receiver;
mod sender;
mod unbounded;

use std::rc::Rc;

pub use permit::{OwnedPermit, Permit, PermitIterator};
use queue::Queue;
pub use receiver::Receiver;
pub use sender::{Sender, WeakSender};
pub use unbounded::{UnboundedReceiver, UnboundedSender, WeakUnboundedSender, unbounded_channel};

use super::permit_pool::MAX_PERMITS;

/// Creates a channel that holds up to `capacity` messages.
///
/// # Panics
///
/// If `capacity` is zero, or exceeds [`Semaphore::MAX_PERMITS`](super::Semaphore::MAX_PERMITS).
#[track_caller]
pub fn channel<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    assert!(
        (1..=MAX_PERMITS).contains(&capacity),
        "channel capacity must be between 1 and {MAX_PERMITS}, got {capacity}"
    );
    let queue = Rc::new(Queue::new(capacity));
    (Sender::new(&queue), Receiver::new(queue))
}
