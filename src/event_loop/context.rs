//! The thread-local reference to the thread's loop.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::time::Duration;

use super::{Core, EventLoop};
use crate::reactor::clock::Timestamp;
use crate::util::key::LoopId;

// Without destructors, these stay usable while other thread-locals are destroyed.
thread_local! {
    static CURRENT: ManuallyDrop<RefCell<Option<EventLoop>>> = const { ManuallyDrop::new(RefCell::new(None)) };
    static HAS_TIMER_PRIORITY: Cell<bool> = const { Cell::new(false) };
    static LOOP_ID: Cell<Option<LoopId>> = const { Cell::new(None) };
}

/// The id of this thread's loop.
#[inline]
pub(crate) fn loop_id() -> Option<LoopId> {
    LOOP_ID.get()
}

/// Whether a task that is woken now runs before the others, because timers are firing.
#[inline]
pub(crate) fn has_timer_priority() -> bool {
    HAS_TIMER_PRIORITY.get()
}

pub(super) fn set_timer_priority(has_priority: bool) {
    HAS_TIMER_PRIORITY.set(has_priority);
}

/// The time by this thread's loop, or by the real clock if the thread has none.
#[inline]
pub(crate) fn now() -> Timestamp {
    with_loop(|event_loop| event_loop.clock().virtual_now())
        .flatten()
        .unwrap_or_else(Timestamp::now)
}

/// The time after `delay`, by the same clock as [`now`].
// Not inlined, because other crates access a thread-local through a function call.
#[inline(never)]
pub(crate) fn compute_deadline(delay: Duration) -> Timestamp {
    let virtual_now = with_loop(|event_loop| event_loop.clock().virtual_now()).flatten();
    virtual_now.map_or_else(|| Timestamp::after(delay), |now| now.saturating_add(delay))
}

/// As [`EventLoop::try_with_current`], without the cost of a second handle. `f` must not drop the loop.
#[inline(always)]
#[expect(unsafe_code)]
pub(crate) fn with_loop<R>(f: impl FnOnce(&EventLoop) -> R) -> Option<R> {
    // `f` runs outside `with`, which would not be inlined around a large closure.
    // SAFETY: the thread-local has no destructor, and the reference does not outlive this call.
    let current = unsafe { &*CURRENT.with(|current| &raw const **current) };
    current.borrow().as_ref().map(f)
}

pub(super) fn install(id: LoopId, core: Core) -> EventLoop {
    let core = Rc::new(core);
    CURRENT.with(|current| current.replace(Some(EventLoop { core: Rc::clone(&core) })));
    LOOP_ID.set(Some(id));
    EventLoop { core }
}

pub(super) fn uninstall() {
    LOOP_ID.set(None);
    drop(CURRENT.with(|current| current.take()));
}

impl EventLoop {
    /// Calls `f` with this thread's loop.
    ///
    /// # Panics
    ///
    /// If the thread has no loop.
    #[inline]
    #[track_caller]
    pub fn with_current<R>(f: impl FnOnce(&Self) -> R) -> R {
        f(&Self::expect_current())
    }

    /// Calls `f` with this thread's loop, if there is one. Safe to call from any destructor.
    #[inline]
    pub fn try_with_current<R>(f: impl FnOnce(&Self) -> R) -> Option<R> {
        Self::current().map(|event_loop| f(&event_loop))
    }

    /// A second handle, which must not outlive the calling function.
    #[inline]
    pub(crate) fn current() -> Option<Self> {
        with_loop(|event_loop| Self { core: Rc::clone(&event_loop.core) })
    }

    #[inline]
    #[track_caller]
    pub(crate) fn expect_current() -> Self {
        Self::current().expect(
            "no event loop on this thread: create one with EventLoop::new or handbell::block_on",
        )
    }
}
