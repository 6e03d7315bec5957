//! Embedding the loop in another event loop, the host, which waits on this one's fd.

use std::cell::Cell;
use std::time::Duration;

use super::EventLoop;
use super::parker::has_work;
use crate::reactor::clock::Timestamp;
use crate::reactor::pending;

#[derive(Default)]
pub(super) struct Host {
    is_attached: Cell<bool>,
}

impl Host {
    #[inline]
    pub(super) fn is_attached(&self) -> bool {
        self.is_attached.get()
    }

    /// Stops notifying the host, because the loop is about to run.
    pub(super) fn suspend(&self, event_loop: &EventLoop) {
        if self.is_attached() {
            pending::set_host_waker(None);
            event_loop.core.shared.queue().cancel_park();
        }
    }

    /// Leaves the fd readable if there is work, and otherwise arranges for it to become readable.
    pub(super) fn resume(&self, event_loop: &EventLoop) {
        if !self.is_attached() {
            return;
        }
        let (core, now) = (&*event_loop.core, Timestamp::now());
        let wake_time =
            core.timers.compute_wake_time(event_loop, now).min(core.shrink_schedule.deadline());
        let is_overdue =
            core.clock.is_virtual() && event_loop.next_timeout() == Some(Duration::ZERO);
        let has_deadline = core.channels.poller().set_host_deadline(now, wake_time);
        let waker = core.channels.poller().waker();
        // A level-triggered channel may still be ready, which an edge-triggered host would miss.
        // One more iteration checks that.
        if core.channels.had_events()
            || is_overdue
            || !has_deadline
            || has_work(event_loop)
            || !core.shared.queue().park()
        {
            waker.wake_poller();
        } else {
            pending::set_host_waker(Some(waker.into()));
        }
    }
}

impl EventLoop {
    /// How long a host may wait before the next [`turn`](Self::turn) if no I/O arrives: zero if there
    /// is work, otherwise the time until the next deadline, or `None` if there is none. With many
    /// timers, a cancelled one can make it shorter than necessary.
    ///
    /// # Panics
    ///
    /// If the loop was built with `tokio(true)`.
    #[track_caller]
    pub fn next_timeout(&self) -> Option<Duration> {
        assert_embeddable(self);
        if has_work(self) {
            return Some(Duration::ZERO);
        }
        let deadline = self.core.timers.find_next_deadline();
        (deadline != Timestamp::NEVER).then(|| deadline.duration_since(self.core.clock.now()))
    }
}

/// A host cannot wait for an external runtime, whose poller and deadlines are private.
#[track_caller]
fn assert_embeddable(event_loop: &EventLoop) {
    if let Some(factory) = event_loop.get_runtime_factory() {
        panic!("a loop with {} cannot be embedded in another event loop", factory.setting);
    }
}

/// The fd is readable whenever the loop has work: I/O, a timer, a wake from another thread, or work
/// that was added between iterations. A host waits for that, level- or edge-triggered, and calls
/// `turn(Some(Duration::ZERO))`.
///
/// On kqueue the host must also wake up after [`next_timeout`](EventLoop::next_timeout). The poll(2)
/// backend has no such fd. Panics if the loop was built with `tokio(true)`.
#[cfg(not(mio_unsupported_force_poll_poll))]
impl std::os::fd::AsFd for EventLoop {
    #[expect(unsafe_code)]
    #[track_caller]
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        assert_embeddable(self);
        let fd = self.core.channels.poller().expose_fd();
        if !self.core.host.is_attached.replace(true) && self.core.state.get() == super::State::Idle
        {
            self.core.host.resume(self);
        }
        // SAFETY: the poller keeps this fd open for as long as the loop lives.
        unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) }
    }
}

#[cfg(not(mio_unsupported_force_poll_poll))]
impl std::os::fd::AsRawFd for EventLoop {
    #[track_caller]
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        std::os::fd::AsFd::as_fd(self).as_raw_fd()
    }
}
