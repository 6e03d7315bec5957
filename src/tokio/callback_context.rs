//! The tokio context in which the loop's own callbacks and tasks run.
//!
//! tokio's budget is a thread-local with no setter. Three of its public items write it:
//! `Handle::block_on` fills it for the duration of a poll, `unconstrained` removes it for the
//! duration of a poll, and dropping the guard from `poll_proceed` restores the value before that call.

use std::cell::UnsafeCell;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use tokio::runtime::Handle;
use tokio::task::LocalSet;
use tokio::task::coop::{self, RestoreOnPending};

pub(super) struct CallbackContext {
    /// It never has a task. Inside it `block_in_place` panics, instead of permitting a nested
    /// `block_on` that would wait forever for this thread.
    local_set: LocalSet,
    /// A guard whose destructor fills the budget, from the first `run_callbacks`. Only
    /// `refill_budget` may drop it.
    full_budget: ManuallyDrop<UnsafeCell<Option<RestoreOnPending>>>,
}

impl CallbackContext {
    pub(super) fn new() -> Self {
        Self { local_set: LocalSet::new(), full_budget: ManuallyDrop::default() }
    }

    /// Calls `f` inside the runtime and without a budget, since a callback cannot yield. Unlike
    /// `LocalRuntime::block_on`, this neither runs tokio's tasks nor makes a system call.
    pub(super) fn run_callbacks(&self, handle: &Handle, f: &mut dyn FnMut()) {
        handle.block_on(self.local_set.run_until(async {
            self.refill_budget();
            run_unconstrained(f);
        }));
    }

    /// Calls `f`, and restores the budget afterwards. Returns whether `f` left it exhausted.
    pub(super) fn isolate_budget(f: &mut dyn FnMut()) -> bool {
        let mut is_exhausted = false;
        run_unconstrained(&mut || {
            f();
            is_exhausted = !coop::has_budget_remaining();
        });
        is_exhausted
    }

    #[inline(always)]
    #[expect(unsafe_code)]
    pub(super) fn refill_budget(&self) {
        // This runs before each poll. Moving the guard through a `Cell` would copy its bytes with
        // wider loads than the stores that wrote them, which stalls the processor.
        // SAFETY: only this method accesses the cell, and the two calls into tokio cannot re-enter it.
        let full_budget = unsafe { &mut *self.full_budget.get() };
        *full_budget = None;
        if let Poll::Ready(guard) = coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
            *full_budget = Some(guard);
        }
    }
}

fn run_unconstrained(f: &mut dyn FnMut()) {
    let call = poll_fn(|_| {
        f();
        Poll::Ready(())
    });
    let _ = pin!(coop::unconstrained(call)).poll(&mut Context::from_waker(Waker::noop()));
}
