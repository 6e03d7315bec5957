//! An fd's entry in its loop, for as long as this value exists.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::event_loop::{ChannelEntry, EventLoop, context};
use crate::reactor::channels::ChannelId;
use crate::reactor::interest::{Interest, Ready};
use crate::util::SourceLocation;

/// Dropping it removes the channel, which must happen before the fd is closed.
pub(crate) struct Registration {
    id: ChannelId,
    not_send: PhantomData<*const ()>,
}

impl Registration {
    pub(crate) fn new(
        event_loop: &EventLoop,
        fd: BorrowedFd<'_>,
        location: SourceLocation,
    ) -> io::Result<Self> {
        let id = event_loop.channels().insert(fd.as_raw_fd(), location)?;
        Ok(Self { id, not_send: PhantomData })
    }

    #[inline]
    pub(crate) fn id(&self) -> ChannelId {
        self.id
    }

    /// The events of the last poll that reported any.
    pub(crate) fn last_event(&self) -> Ready {
        self.with_entry(|entry| entry.readiness().last_event()).unwrap_or_default()
    }

    /// `NONE` once the channel is closed.
    pub(crate) fn interest(&self) -> Interest {
        self.with_entry(|entry| entry.interest()).unwrap_or(Interest::NONE)
    }

    pub(crate) fn set_interest(&self, interest: Interest) -> io::Result<()> {
        EventLoop::current().ok_or_else(ChannelId::not_found)?.set_interest(self.id, interest)
    }

    /// Records a read or write on a stream. Returns true if it was short because the kernel's buffer
    /// is empty or full, so that the next one would block until an event.
    #[cfg(feature = "net")]
    #[inline]
    pub(crate) fn record_transfer(&self, direction: Interest, is_short: bool) -> bool {
        self.with_entry(|entry| entry.readiness().record_transfer(direction, is_short))
            == Some(true)
    }

    pub(crate) fn close(&self) {
        EventLoop::try_with_current(|event_loop| event_loop.unwatch(self.id));
    }

    /// Calls `f`, which must not run user code, unless the channel is closed.
    #[inline]
    pub(super) fn with_entry<R>(&self, f: impl FnOnce(&mut ChannelEntry) -> R) -> Option<R> {
        context::with_loop(|event_loop| event_loop.channels().with_entry(self.id, f))?
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.close();
    }
}
