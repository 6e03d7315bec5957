//! The accept backoff, shared by async and callback listeners.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use crate::sys::socket::is_aborted_connection;
use crate::util::SourceLocation;
use crate::{ChannelId, EventLoop, Interest, TimerId};

/// The delay after a failed `accept`. On `EMFILE` the connection stays queued, and no event reports
/// that an fd has been closed, so the listener can only retry on a timer.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The maximum number of aborted connections that one [`AcceptState::accept`] skips.
const MAX_SKIPPED_CONNECTIONS: usize = 128;

/// Owns the interest of a listener's channel: `READABLE`, unless the listener is paused or is
/// backing off after an error. Dropping it cancels the retry timer.
#[derive(Debug)]
pub(crate) struct AcceptState(Rc<Shared>);

/// Shared with the retry timer's callback.
#[derive(Debug)]
struct Shared {
    channel: ChannelId,
    location: SourceLocation,
    paused: Cell<bool>,
    retry_timer: Cell<Option<TimerId>>,
}

impl AcceptState {
    pub(crate) fn new(channel: ChannelId, location: SourceLocation) -> Self {
        let (paused, retry_timer) = Default::default();
        Self(Rc::new(Shared { channel, location, paused, retry_timer }))
    }

    /// Calls `accept`, and skips connections that were aborted while queued. Any error other than
    /// `WouldBlock` disables the channel for [`RETRY_DELAY`].
    pub(crate) fn accept<T>(&self, mut accept: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let result = (0..MAX_SKIPPED_CONNECTIONS)
            .map(|_| accept())
            .find(|result| !result.as_ref().is_err_and(is_aborted_connection))
            .unwrap_or_else(accept);
        if result.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
            EventLoop::try_with_current(|event_loop| self.0.start_backoff(event_loop));
        }
        result
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.0.paused.get()
    }

    /// Pauses or resumes the listener. Resuming does not shorten a backoff.
    pub(crate) fn set_paused(&self, paused: bool) -> io::Result<()> {
        self.0.paused.set(paused);
        self.0.update_interest(&EventLoop::current().ok_or_else(ChannelId::not_found)?)
    }
}

impl Shared {
    fn update_interest(&self, event_loop: &EventLoop) -> io::Result<()> {
        let disabled = self.paused.get() || self.retry_timer.get().is_some();
        let interest = if disabled { Interest::NONE } else { Interest::READABLE };
        event_loop.set_interest(self.channel, interest)
    }

    #[cold]
    fn start_backoff(self: &Rc<Self>, event_loop: &EventLoop) {
        if self.retry_timer.get().is_some() {
            return;
        }
        let shared = Rc::clone(self);
        let retry = move |event_loop: &EventLoop| {
            shared.retry_timer.set(None);
            // Registration can fail for lack of memory; `NotFound` means that the channel is closed.
            if shared.update_interest(event_loop).is_err_and(|e| e.kind() != ErrorKind::NotFound) {
                shared.start_backoff(event_loop);
            }
        };
        let deadline = event_loop.clock().now().saturating_add(RETRY_DELAY);
        self.retry_timer.set(Some(event_loop.timers().arm_once(deadline, self.location, retry)));
        // Clearing the interest fails only if the channel is closed.
        let _ = self.update_interest(event_loop);
    }
}

impl Drop for AcceptState {
    fn drop(&mut self) {
        if let Some(timer) = self.0.retry_timer.take() {
            EventLoop::try_with_current(|event_loop| event_loop.cancel(timer));
        }
    }
}
