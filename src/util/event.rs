//! An event that the tasks of one thread can await.

use std::cell::RefCell;
use std::future::poll_fn;
use std::mem::{self, DropGuard};
use std::task::{Context, Poll, Waker};

use super::{WaitList, WaiterId};

/// Wakes all current waiters. It stores no permit, so a caller checks its condition before waiting.
#[derive(Default)]
pub(crate) struct Event(RefCell<WaitList>);

impl Event {
    /// Waits for the next [`notify_all`](Self::notify_all).
    pub(crate) async fn wait(&self) {
        let mut id = DropGuard::new(None, |id| self.cancel_wait(id));
        poll_fn(|cx| self.poll_wait(&mut id, cx)).await;
    }

    /// The poll form of [`wait`](Self::wait). `id` is initially `None`, and the caller passes it to
    /// [`cancel_wait`](Self::cancel_wait) when it stops polling.
    pub(crate) fn poll_wait(&self, id: &mut Option<WaiterId>, cx: &Context<'_>) -> Poll<()> {
        let mut waker = cx.waker().clone();
        let Some(id) = *id else {
            *id = Some(self.0.borrow_mut().push_back(waker));
            return Poll::Pending;
        };
        let waiting = self.0.borrow_mut().get_mut(id).map(|slot| mem::swap(slot, &mut waker));
        if waiting.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub(crate) fn cancel_wait(&self, id: Option<WaiterId>) {
        let waker = id.and_then(|id| self.0.borrow_mut().remove(id));
        drop(waker);
    }

    pub(crate) fn notify_all(&self) {
        let wakers = self.0.borrow_mut().take_all();
        wakers.for_each(Waker::wake);
    }
}
