//! A tree of cancellation requests.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};

use crate::task::budget;
use crate::util::{Event, WaitList, WaiterId};

/// A request to stop that any number of tasks can await, and callbacks can check.
///
/// Clones share one state, and compare equal. A [child](Self::child_token) is cancelled with its
/// parent, but not the reverse.
///
/// ```
/// use handbell::sync::CancellationToken;
///
/// handbell::block_on(async {
///     let token = CancellationToken::new();
///     let work = std::future::pending::<()>();
///     let task = handbell::spawn(token.child_token().run_until_cancelled_owned(work));
///     token.cancel();
///     assert_eq!(task.await.unwrap(), None);
/// });
/// ```
#[derive(Clone, Default)]
pub struct CancellationToken(Rc<Node>);

/// Links are weak in both directions: a node lives as long as its tokens, and its drop moves its
/// children to its parent.
#[derive(Default)]
struct Node {
    cancelled: Cell<bool>,
    event: Event,
    /// The parent, and this node's id in its `children`.
    parent: Cell<Option<(Weak<Node>, WaiterId)>>,
    children: RefCell<WaitList<Weak<Node>>>,
}

impl Node {
    fn add_child(self: &Rc<Self>, child: &Rc<Self>) {
        let id = self.children.borrow_mut().push_back(Rc::downgrade(child));
        child.parent.set(Some((Rc::downgrade(self), id)));
    }

    fn take_children(&self) -> impl Iterator<Item = Rc<Self>> + use<> {
        self.children.borrow_mut().take_all().filter_map(|child| child.upgrade())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some((parent, id)) = self.parent.take()
            && let Some(parent) = parent.upgrade()
        {
            parent.children.borrow_mut().remove(id);
            self.take_children().for_each(|child| parent.add_child(&child));
        }
    }
}

impl CancellationToken {
    /// Creates a token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// Creates a token that is cancelled when `self` is, or at once if `self` already is.
    pub fn child_token(&self) -> Self {
        let child = Self::new();
        if self.is_cancelled() {
            child.0.cancelled.set(true);
        } else {
            self.0.add_child(&child.0);
        }
        child
    }

    /// Cancels this token and all its descendants, and then wakes their waiters.
    pub fn cancel(&self) {
        // Breadth-first and iterative, because the depth of the tree is unbounded.
        let mut nodes = vec![Rc::clone(&self.0)];
        let mut index = 0;
        while let Some(node) = nodes.get(index) {
            node.cancelled.set(true);
            nodes.extend(node.take_children());
            index += 1;
        }
        nodes.iter().for_each(|node| node.event.notify_all());
    }

    /// Whether this token or one of its ancestors was cancelled.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.get()
    }

    /// Waits until the token is cancelled.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub fn cancelled(&self) -> WaitForCancellationFuture<'_> {
        WaitForCancellationFuture(self.clone().cancelled_owned(), PhantomData)
    }

    /// Like [`cancelled`](Self::cancelled), but the future is `'static`.
    pub fn cancelled_owned(self) -> WaitForCancellationFutureOwned {
        WaitForCancellationFutureOwned { token: self, id: None }
    }

    /// Returns a guard that cancels the token when it is dropped.
    pub fn drop_guard(self) -> DropGuard {
        DropGuard { token: self, armed: true }
    }

    /// Runs `future` until it completes, or returns `None` once the token is cancelled.
    ///
    /// If the token is already cancelled, `future` is never polled. After that, a result takes
    /// precedence over a cancellation that the same poll observes.
    ///
    /// # Cancel safety
    ///
    /// That of `future`.
    pub async fn run_until_cancelled<F: Future>(&self, future: F) -> Option<F::Output> {
        let mut cancelled = self.cancelled();
        if self.is_cancelled() {
            cancelled.await;
            return None;
        }
        let mut future = pin!(future);
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            // Spends no budget, because `future` may exhaust it on every poll.
            Poll::Pending if self.is_cancelled() => Poll::Ready(None),
            Poll::Pending => Pin::new(&mut cancelled).poll(cx).map(|()| None),
        })
        .await
    }

    /// Like [`run_until_cancelled`](Self::run_until_cancelled), but takes the token by value.
    pub async fn run_until_cancelled_owned<F: Future>(self, future: F) -> Option<F::Output> {
        self.run_until_cancelled(future).await
    }
}

impl PartialEq for CancellationToken {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for CancellationToken {}

impl fmt::Debug for CancellationToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancellationToken").field("cancelled", &self.is_cancelled()).finish()
    }
}

/// The future of [`CancellationToken::cancelled`].
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct WaitForCancellationFuture<'a>(
    WaitForCancellationFutureOwned,
    PhantomData<&'a CancellationToken>,
);

impl Future for WaitForCancellationFuture<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx)
    }
}

/// The future of [`CancellationToken::cancelled_owned`].
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct WaitForCancellationFutureOwned {
    token: CancellationToken,
    id: Option<WaiterId>,
}

impl Future for WaitForCancellationFutureOwned {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { token, id } = self.get_mut();
        if token.is_cancelled() {
            budget::poll_spend(cx, &*token.0)
        } else {
            token.0.event.poll_wait(id, cx)
        }
    }
}

impl Drop for WaitForCancellationFutureOwned {
    fn drop(&mut self) {
        self.token.0.event.cancel_wait(self.id);
    }
}

/// Cancels a token when it is dropped. See [`CancellationToken::drop_guard`].
#[derive(Debug)]
#[must_use = "dropping the guard cancels the token"]
pub struct DropGuard {
    token: CancellationToken,
    armed: bool,
}

impl DropGuard {
    /// The guarded token.
    pub fn token(&self) -> &CancellationToken {
        &self.token
    }

    /// Returns the token without cancelling it.
    pub fn disarm(mut self) -> CancellationToken {
        self.armed = false;
        self.token.clone()
    }
}

impl Drop for DropGuard {
    fn drop(&mut self) {
        if self.armed {
            self.token.cancel();
        }
    }
}
