//! An event that tasks on any thread can await.

use std::future::poll_fn;
use std::mem::DropGuard;
use std::sync::Mutex;
use std::task::{Poll, Waker};

use super::{WaitList, lock};

/// The thread-safe counterpart of [`Event`](super::Event).
#[derive(Default)]
pub(crate) struct SyncEvent(Mutex<WaitList>);

impl SyncEvent {
    /// Calls `check` now and after each notification, until it returns a value.
    pub(crate) async fn wait_for<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let remove = |id| {
            let waker = Option::and_then(id, |id| lock(&self.0).remove(id));
            drop(waker);
        };
        let mut id = DropGuard::new(None, remove);
        poll_fn(|cx| {
            // Registering before the check means that no notification is missed.
            let waker = cx.waker().clone();
            let new_id = lock(&self.0).push_back(waker);
            remove(id.replace(new_id));
            check().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub(crate) fn notify_all(&self) {
        let wakers = lock(&self.0).take_all();
        wakers.for_each(Waker::wake);
    }
}
