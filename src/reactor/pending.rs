//! Which phases of the next iteration have work.
//!
//! A thread has at most one loop, so the bits are thread-local, and a waker can set one without a
//! reference to the loop. Setting a bit notifies a host or an external runtime that is waiting on
//! the loop's fd.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::task::Waker;

/// The phases of an iteration, in order.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    /// Pending if a channel is always ready.
    Channels,
    /// Pending if a deadline has changed. Unlike the other phases, this does not prevent a wait.
    Timers,
    Calls,
    Tasks,
    Flush,
    /// Pending if a due timer has interrupted the batch of tasks.
    Resume,
    Failures,
    Quit,
}

const HOST_IS_WAITING: u16 = 1 << 15;

thread_local! {
    static BITS: Cell<u16> = const { Cell::new(0) };
    // Without a destructor, this stays usable while other thread-locals are destroyed.
    static HOST_WAKER: ManuallyDrop<Cell<Option<Waker>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

#[inline]
pub(crate) fn set(phase: Phase) {
    if BITS.replace(BITS.get() | 1 << phase as u8) & HOST_IS_WAITING != 0 {
        notify_host();
    }
}

/// Clears the bit for `phase`, and returns whether it was set.
#[inline]
pub(crate) fn take(phase: Phase) -> bool {
    let was_set = BITS.get() & 1 << phase as u8 != 0;
    if was_set {
        BITS.set(BITS.get() & !(1 << phase as u8));
    }
    was_set
}

/// Whether the loop has work that must run without waiting.
#[inline]
pub(crate) fn has_work() -> bool {
    BITS.get() & !(HOST_IS_WAITING | 1 << Phase::Timers as u8) != 0
}

/// Clears every bit, and drops the host's waker.
pub(crate) fn reset() {
    set_host_waker(None);
    BITS.set(0);
}

/// With a `waker`, makes the next [`set`] call it. With `None`, cancels that.
pub(crate) fn set_host_waker(waker: Option<Waker>) -> Option<Waker> {
    BITS.set(BITS.get() & !HOST_IS_WAITING | if waker.is_some() { HOST_IS_WAITING } else { 0 });
    HOST_WAKER.with(|host_waker| host_waker.replace(waker))
}

#[cold]
fn notify_host() {
    if let Some(waker) = set_host_waker(None) {
        waker.wake();
    }
}
