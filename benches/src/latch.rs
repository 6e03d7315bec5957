//! A thread-local countdown latch, which tasks and callbacks can use without capturing state.
//!
//! It also verifies event counts: a lost event makes [`wait`] hang, and an extra one panics.

use std::{
    cell::Cell,
    future::poll_fn,
    task::{Poll, Waker},
};

thread_local! {
    static REMAINING: Cell<u64> = const { Cell::new(0) };
    static WAITER: Cell<Option<Waker>> = const { Cell::new(None) };
}

pub fn count_up(count: u64) {
    REMAINING.set(REMAINING.get() + count);
}

#[inline]
pub fn count_down(count: u64) {
    REMAINING.set(REMAINING.get().checked_sub(count).expect("more events than expected"));
    if REMAINING.get() == 0
        && let Some(waiter) = WAITER.take()
    {
        waiter.wake();
    }
}

/// Completes when the count is zero.
pub async fn wait() {
    poll_fn(|cx| {
        if REMAINING.get() == 0 {
            return Poll::Ready(());
        }
        WAITER.set(Some(cx.waker().clone()));
        Poll::Pending
    })
    .await;
}
