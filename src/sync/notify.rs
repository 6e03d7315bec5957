//! Wake-ups without data.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem};

use super::NotSend;
use crate::task::budget;
use crate::util::{WaitList, WaiterId};

/// Wakes one waiting task, or all of them.
///
/// ```
/// use std::rc::Rc;
///
/// use handbell::sync::Notify;
///
/// handbell::block_on(async {
///     let notify = Rc::new(Notify::new());
///     let task = handbell::spawn(Rc::clone(&notify).notified_owned());
///     notify.notify_one();
///     task.await.unwrap();
/// });
/// ```
#[derive(Default)]
pub struct Notify {
    state: RefCell<State>,
    not_send: NotSend,
}

#[derive(Default)]
struct State {
    has_permit: bool,
    /// The number of calls to `notify_waiters`.
    generation: u64,
    waiters: WaitList,
    /// Waiters that were selected for a single notification and have not consumed it yet.
    selected: BTreeMap<WaiterId, Selection>,
}

#[derive(Clone, Copy)]
enum Selection {
    Oldest,
    Newest,
}

impl Notify {
    /// Creates a `Notify` with no stored permit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits for a notification, or consumes the stored permit.
    ///
    /// The future observes [`notify_waiters`](Self::notify_waiters) from this call on. It joins the
    /// queue for [`notify_one`](Self::notify_one) when it is first polled or
    /// [enabled](Notified::enable).
    ///
    /// # Cancel safety
    ///
    /// A future that is dropped after `notify_one` or `notify_last` selected it forwards the
    /// notification to the next waiter, or stores it.
    pub fn notified(&self) -> Notified<'_> {
        Notified(Waiter::new(self))
    }

    /// Like [`notified`](Self::notified), but the future is `'static`.
    pub fn notified_owned(self: Rc<Self>) -> OwnedNotified {
        OwnedNotified(Waiter::new(self))
    }

    /// Wakes the oldest waiter. If there is none, stores a permit for the next; at most one permit
    /// is stored.
    pub fn notify_one(&self) {
        self.notify_selected(Selection::Oldest);
    }

    /// Like [`notify_one`](Self::notify_one), but wakes the newest waiter.
    pub fn notify_last(&self) {
        self.notify_selected(Selection::Newest);
    }

    /// Completes every [`Notified`] that exists now. It stores no permit.
    pub fn notify_waiters(&self) {
        let mut state = self.state.borrow_mut();
        state.generation += 1;
        let wakers = state.waiters.take_all();
        drop(state);
        wakers.for_each(Waker::wake);
    }

    fn notify_selected(&self, selection: Selection) {
        let mut state = self.state.borrow_mut();
        let id = match selection {
            Selection::Oldest => state.waiters.front_id(),
            Selection::Newest => state.waiters.back_id(),
        };
        if let Some(id) = id
            && let Some(waker) = state.waiters.remove(id)
        {
            state.selected.insert(id, selection);
            drop(state);
            waker.wake();
        } else {
            state.has_permit = true;
        }
    }
}

impl fmt::Debug for Notify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state.borrow();
        let (has_permit, waiter_count) = (state.has_permit, state.waiters.len());
        drop(state);
        f.debug_struct("Notify")
            .field("has_permit", &has_permit)
            .field("waiter_count", &waiter_count)
            .finish()
    }
}

/// The state machine of both futures. `N` is a reference or an `Rc`.
#[derive(Debug)]
struct Waiter<N: Deref<Target = Notify>> {
    notify: N,
    phase: Phase,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Created { generation: u64 },
    Queued(WaiterId),
    Completed,
}

impl<N: Deref<Target = Notify>> Waiter<N> {
    fn new(notify: N) -> Self {
        let generation = notify.state.borrow().generation;
        Self { notify, phase: Phase::Created { generation } }
    }

    fn is_notified(&self) -> bool {
        let mut state = self.notify.state.borrow_mut();
        match self.phase {
            Phase::Created { generation } => state.has_permit || generation != state.generation,
            Phase::Queued(id) => state.waiters.get_mut(id).is_none(),
            Phase::Completed => true,
        }
    }

    /// Consumes the notification that `is_notified` reported.
    fn complete(&mut self) {
        let mut state = self.notify.state.borrow_mut();
        match mem::replace(&mut self.phase, Phase::Completed) {
            Phase::Created { generation } if generation == state.generation => {
                state.has_permit = false;
            }
            Phase::Queued(id) => _ = state.selected.remove(&id),
            _ => {}
        }
    }

    fn register_waker(&mut self, mut waker: Waker) {
        let mut state = self.notify.state.borrow_mut();
        match self.phase {
            Phase::Created { .. } => self.phase = Phase::Queued(state.waiters.push_back(waker)),
            Phase::Queued(id) if let Some(slot) = state.waiters.get_mut(id) => {
                mem::swap(slot, &mut waker);
            }
            _ => {}
        }
    }

    fn enable(&mut self) -> bool {
        let is_notified = self.is_notified();
        if is_notified {
            self.complete();
        } else if let Phase::Created { .. } = self.phase {
            self.register_waker(Waker::noop().clone());
        }
        is_notified
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_notified() {
            self.register_waker(cx.waker().clone());
            return Poll::Pending;
        }
        ready!(budget::poll_spend(cx, self));
        self.complete();
        Poll::Ready(())
    }
}

impl<N: Deref<Target = Notify>> Drop for Waiter<N> {
    fn drop(&mut self) {
        let Phase::Queued(id) = self.phase else { return };
        let mut state = self.notify.state.borrow_mut();
        let (_waker, selection) = (state.waiters.remove(id), state.selected.remove(&id));
        drop(state);
        if let Some(selection) = selection {
            self.notify.notify_selected(selection);
        }
    }
}

/// The future of [`Notify::notified`].
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct Notified<'a>(Waiter<&'a Notify>);

impl Notified<'_> {
    /// Joins the queue without a poll. Returns `true`, and consumes the notification, if there is
    /// one already.
    pub fn enable(mut self: Pin<&mut Self>) -> bool {
        self.0.enable()
    }
}

impl Future for Notified<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_notified(cx)
    }
}

/// The future of [`Notify::notified_owned`].
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct OwnedNotified(Waiter<Rc<Notify>>);

impl OwnedNotified {
    /// See [`Notified::enable`].
    pub fn enable(mut self: Pin<&mut Self>) -> bool {
        self.0.enable()
    }
}

impl Future for OwnedNotified {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_notified(cx)
    }
}
