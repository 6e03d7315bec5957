//! The per-poll budget, which keeps a task that is always ready from starving other work.
//!
//! Once the budget is exhausted, operations return `Pending` and wake the task. Each one that was
//! refused is remembered, and proceeds in the task's next poll even if the budget is exhausted again,
//! so one branch of a `join!` or `select!` cannot starve another.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::future::poll_fn;
use std::mem::{self, DropGuard, ManuallyDrop};
use std::pin::Pin;
use std::ptr;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use crate::event_loop::EventLoop;
use crate::util::FixedState;

/// The number of ready operations that a task may complete in one poll.
const BUDGET_PER_POLL: i32 = 128;
/// After this many refusals in one poll the budget is refilled: the caller, such as a nested
/// executor, is never going to yield.
const MAX_FORCED_YIELDS: i32 = 4096;
/// No task is being polled.
const DISABLED: i32 = i32::MIN;

/// The addresses of a waker's data and of the resource that was polled with it.
type OperationId = (usize, usize);

struct Refusals {
    /// Refused in the most recent poll that exhausted its budget.
    latest: Vec<OperationId>,
    /// Refused in an earlier poll, and not retried since.
    earlier: HashSet<OperationId, FixedState>,
}

thread_local! {
    /// The remaining units or, if negative, the number of refusals in this poll.
    static BUDGET: Cell<i32> = const { Cell::new(DISABLED) };
    static REFUSALS: ManuallyDrop<RefCell<Refusals>> = const {
        let earlier = HashSet::with_hasher(FixedState::new());
        ManuallyDrop::new(RefCell::new(Refusals { latest: Vec::new(), earlier }))
    };
}

#[inline]
pub(super) fn refill() {
    BUDGET.set(BUDGET_PER_POLL);
}

/// Ends a batch of tasks, and discards refusals that `ready_task_count` tasks cannot account for.
#[inline]
pub(super) fn disable(ready_task_count: usize) {
    BUDGET.set(DISABLED);
    // `latest` keeps its capacity when its entries move to `earlier`.
    if REFUSALS.with(|refusals| refusals.borrow().latest.capacity() > 0) {
        discard_refusals(ready_task_count);
    }
}

#[cold]
fn discard_refusals(ready_task_count: usize) {
    REFUSALS.with(|refusals| {
        let Refusals { latest, earlier } = &mut *refusals.borrow_mut();
        if ready_task_count == 0 || earlier.len() > 65_536 + 8 * ready_task_count {
            (*latest, *earlier) = Default::default();
        }
    });
}

/// Spends one unit for an operation on `resource` that is ready, or wakes the task and refuses.
#[inline]
pub(crate) fn poll_spend<R: ?Sized>(cx: &mut Context<'_>, resource: &R) -> Poll<()> {
    let budget = BUDGET.get();
    if budget > 0 {
        BUDGET.set(budget - 1);
        Poll::Ready(())
    } else {
        poll_exhausted(cx, ptr::from_ref(resource).addr())
    }
}

#[cold]
fn poll_exhausted(cx: &mut Context<'_>, resource: usize) -> Poll<()> {
    let (budget, operation) = (BUDGET.get(), (cx.waker().data().addr(), resource));
    if budget == DISABLED {
        return EventLoop::with_external_runtime(|runtime| runtime.poll_spend(cx))
            .unwrap_or(Poll::Ready(()));
    }
    let may_proceed = REFUSALS.with(|refusals| {
        let Refusals { latest, earlier } = &mut *refusals.borrow_mut();
        if budget == 0 {
            earlier.extend(latest.drain(..));
        }
        earlier.remove(&operation) || {
            latest.push(operation);
            false
        }
    });
    if may_proceed {
        return Poll::Ready(());
    }
    BUDGET.set(if budget < -MAX_FORCED_YIELDS { BUDGET_PER_POLL } else { budget - 1 });
    cx.waker().wake_by_ref();
    Poll::Pending
}

/// Whether an operation has been refused in the current poll.
#[inline]
pub(crate) fn has_refused() -> bool {
    (DISABLED + 1..0).contains(&BUDGET.get())
}

/// Runs `f` with a full budget of its own, and returns whether that may have refused an operation.
pub(crate) fn with_full_budget<R>(f: impl FnOnce() -> R) -> (R, bool) {
    let previous = DropGuard::new(BUDGET.get(), |budget| BUDGET.set(budget));
    if *previous != DISABLED {
        refill();
    }
    let (output, is_exhausted) = EventLoop::expect_current().run_with_external_budget(f);
    (output, is_exhausted || has_refused())
}

/// Consumes one unit of the task's budget, and yields to the loop if that is exhausted.
///
/// Await it in a long computation. It is much cheaper than [`yield_now`], since it yields only once
/// in 128 calls. Outside a task it does nothing.
///
/// # Cancel safety
///
/// Cancel-safe.
#[inline]
pub fn consume_budget() -> impl Future<Output = ()> {
    cooperative(std::future::ready(()))
}

/// Makes `future` consume one unit of the task's budget when it completes, and yield first if that
/// is exhausted.
///
/// Futures from other crates do not use the budget, so a loop over a channel that is never empty
/// would keep timers, I/O and other tasks from running.
///
/// ```
/// use futures::{StreamExt, channel::mpsc};
/// use handbell::task::cooperative;
///
/// async fn sum(mut receiver: mpsc::Receiver<u64>) -> u64 {
///     let mut total = 0;
///     while let Some(value) = cooperative(receiver.next()).await {
///         total += value;
///     }
///     total
/// }
/// ```
#[inline]
pub fn cooperative<F: IntoFuture>(future: F) -> Cooperative<F::IntoFuture> {
    Cooperative { future: future.into_future() }
}

pin_project! {
    /// The future of [`cooperative`].
    ///
    /// # Cancel safety
    ///
    /// As for the inner future.
    #[derive(Debug)]
    #[must_use = "futures do nothing unless they are awaited"]
    pub struct Cooperative<F> {
        #[pin]
        future: F,
    }
}

impl<F: Future> Future for Cooperative<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // The unit is spent afterwards, so that an inner operation of this crate is not refused.
        if BUDGET.get() > 0 {
            let output = ready!(self.project().future.poll(cx));
            BUDGET.update(|budget| budget - i32::from(budget > 0));
            return Poll::Ready(output);
        }
        ready!(poll_spend(cx, &*self));
        self.project().future.poll(cx)
    }
}

/// Yields to the loop, which runs everything else that is ready: tasks, channels, timers and calls.
///
/// Once 32 iterations in a row have found no I/O and not waited, the loop checks for I/O only every
/// 10 µs, which can span several yields. If very short iterations become long, three more may pass.
///
/// # Cancel safety
///
/// Cancel-safe.
#[inline]
pub fn yield_now() -> impl Future<Output = ()> {
    let mut has_yielded = false;
    poll_fn(move |cx| {
        if mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
}
