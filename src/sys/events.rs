//! Readiness flags, in a form that is the same on every backend.

use std::os::fd::{BorrowedFd, RawFd};
use std::{fmt, io};

use rustix::event::{PollFd, PollFlags, Timespec};

/// The token of the poller's own fds, whose events only end a wait.
pub(crate) const INTERNAL_TOKEN: mio::Token = mio::Token(usize::MAX);

const USES_KQUEUE: bool = super::HAS_KQUEUE && !cfg!(mio_unsupported_force_poll_poll);

bitflags::bitflags! {
    /// Events that are requested for an fd, or reported for it.
    #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
    pub(crate) struct Events: u8 {
        const READABLE = 1;
        const WRITABLE = 1 << 1;
        const PRIORITY = 1 << 2;
        /// The peer has shut down its write half. It may still receive.
        const READ_CLOSED = 1 << 3;
        /// Both directions are closed.
        const HANG_UP = 1 << 4;
        const ERROR = 1 << 5;
        /// In a request: edge-triggered.
        const EDGE = 1 << 6;
    }
}

impl Events {
    pub(crate) const READ_WRITE: Self = Self::READABLE.union(Self::WRITABLE);

    /// Removes the events that mio reports for `fd` but that the kernel did not mean.
    #[inline]
    #[expect(unsafe_code)]
    pub(crate) fn confirm(mut self, fd: RawFd) -> Self {
        // SAFETY: a channel keeps its fd open for as long as it is in the registry.
        let borrow_fd = || unsafe { BorrowedFd::borrow_raw(fd) };
        // A socket that is closed in one direction only has not hung up.
        #[cfg(not(target_os = "linux"))]
        if USES_KQUEUE && self.contains(Self::HANG_UP) {
            self.set(Self::HANG_UP, rustix::net::getpeername(borrow_fd()).is_err());
        }
        // mio counts urgent data as readable, although a read would block.
        if self.contains(Self::PRIORITY)
            && query_readiness(borrow_fd(), Self::READABLE).is_ok_and(|events| events.is_empty())
        {
            self -= Self::READABLE;
        }
        self
    }
}

impl From<&mio::event::Event> for Events {
    #[inline]
    fn from(event: &mio::event::Event) -> Self {
        let mut events = Self::empty();
        events.set(Self::READABLE, event.is_readable() || event.is_read_closed());
        events.set(Self::WRITABLE, event.is_writable());
        events.set(Self::PRIORITY, event.is_priority());
        events.set(Self::READ_CLOSED, event.is_read_closed());
        // mio also reports "write closed" for a plain error. A kqueue event describes one direction
        // only, so there a hang-up is provisional until `confirm`.
        let closed = [event.is_read_closed(), event.is_write_closed()];
        events.set(Self::HANG_UP, closed == [true; 2] || USES_KQUEUE && closed.contains(&true));
        events.set(Self::ERROR, event.is_error());
        events
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() { f.write_str("NONE") } else { bitflags::parser::to_writer(self, f) }
    }
}

/// Calls poll(2) with a zero timeout. A hang-up or an error is reported whatever the `interest`.
pub(crate) fn query_readiness(fd: BorrowedFd<'_>, interest: Events) -> io::Result<Events> {
    const FLAGS: [(Events, PollFlags); 5] = [
        (Events::READABLE, PollFlags::IN),
        (Events::WRITABLE, PollFlags::OUT),
        (Events::PRIORITY, PollFlags::PRI),
        (Events::HANG_UP, PollFlags::HUP),
        (Events::ERROR, PollFlags::ERR.union(PollFlags::NVAL)),
    ];
    let requested = FLAGS.iter().filter(|pair| interest.contains(pair.0)).map(|pair| pair.1);
    let mut fds = [PollFd::from_borrowed_fd(fd, requested.collect())];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&Timespec::default())))?;
    Ok(FLAGS.iter().filter(|pair| fds[0].revents().intersects(pair.1)).map(|pair| pair.0).collect())
}
