//! The `Poller`: mio's `Poll` and `Registry`, with a precise deadline and a cross-thread waker.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Poll, Token};

use super::clock::Timestamp;
use super::interest::Interest;
use crate::sys::fallback::FallbackPoller;
use crate::sys::fork::{PollerFd, ProcessId};
use crate::sys::{Backend, DeadlineTimer, Events, INTERNAL_TOKEN, PollWaker};

pub(crate) const MAX_EVENTS_PER_POLL: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) struct Event {
    pub(super) token: Token,
    pub(super) events: Events,
}

pub(crate) struct Poller {
    poll: PollerFd<Poll>,
    fallback: FallbackPoller,
    buffer: mio::Events,
    deadline_timer: DeadlineTimer,
    /// When `deadline_timer` expires.
    deadline: Timestamp,
    waker: Arc<PollWaker>,
    process: ProcessId,
}

/// Interests whose cheapest form depends on the backend.
#[cfg(feature = "net")]
impl Interest {
    /// More input on a stream that has been read until it would block. Edge triggering saves epoll
    /// a second check of the socket after each event. Urgent data shortens a read, so it counts too.
    pub(crate) const NEW_INPUT: Self = if Backend::LEVEL_TRIGGERED {
        Self(Events::READABLE.union(Events::PRIORITY)).edge()
    } else {
        Self::READABLE
    };

    /// Only errors and hang-ups, apart from spurious writable events. poll(2) cannot express this.
    pub(crate) const ERRORS_ONLY: Self =
        if Backend::ONE_SHOT { Self::NONE } else { Self::WRITABLE.edge() };
}

impl Poller {
    pub(crate) fn new() -> io::Result<Self> {
        let poll = Poll::new()?;
        Ok(Self {
            waker: Arc::new(PollWaker::new(poll.registry())?),
            deadline_timer: DeadlineTimer::new(poll.registry())?,
            deadline: Timestamp::NEVER,
            buffer: mio::Events::with_capacity(MAX_EVENTS_PER_POLL),
            process: ProcessId::current()?,
            poll: PollerFd::new(poll)?,
            fallback: FallbackPoller::default(),
        })
    }

    pub(crate) fn waker(&self) -> Arc<PollWaker> {
        Arc::clone(&self.waker)
    }

    /// Whether this process is a fork of the one that created the poller.
    pub(crate) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    /// Fails in a forked child, which shares the poller's kernel state with its parent.
    #[inline]
    pub(crate) fn check_owner(&self) -> io::Result<()> {
        if self.is_inherited() {
            let message =
                "the event loop was inherited through fork: create a new one in the child";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    /// Whether a registration must be renewed after an event to report further ones.
    #[inline]
    pub(super) const fn needs_rearm(interest: Interest) -> bool {
        Backend::ONE_SHOT || !Backend::LEVEL_TRIGGERED && !interest.is_edge()
    }

    /// Changes the registration of `fd` from `old` to `new`. False if `fd` cannot be polled because
    /// it is always ready.
    #[expect(unsafe_code)]
    pub(super) fn update(
        &mut self,
        fd: RawFd,
        token: Token,
        old: Interest,
        new: Interest,
    ) -> io::Result<bool> {
        // SAFETY: a channel keeps its fd open for as long as it is in the registry.
        let (registry, fd) = (self.poll.get().registry(), unsafe { BorrowedFd::borrow_raw(fd) });
        if !new.is_none() {
            self.check_owner()?;
            let is_pollable = Backend::register(registry, fd, token, new.0, !old.is_none())?;
            let has_fallback = FallbackPoller::IS_REQUIRED
                && self.fallback.register(fd, token, new.0, is_pollable);
            return Ok(is_pollable || has_fallback);
        }
        if FallbackPoller::IS_REQUIRED {
            self.fallback.deregister(token);
        }
        // Hang-ups cannot be masked, so an empty interest requires deregistration. A forked child
        // shares the registrations with its parent, and must not change them.
        if !old.is_none() && !self.is_inherited() {
            Backend::deregister(registry, fd)?;
        }
        Ok(true)
    }

    /// Makes a blocking poll return at `deadline`. If no timer fd is available, returns the timeout
    /// to pass to the poll instead.
    pub(crate) fn set_deadline(&mut self, now: Timestamp, deadline: Timestamp) -> Option<Duration> {
        // macOS rejects very long timeouts.
        const MAX_TIMEOUT: Duration = Duration::from_secs(86_400);
        if self.is_inherited() {
            return None;
        }
        if self.deadline <= now {
            self.deadline = Timestamp::NEVER;
        }
        // An earlier expiration is kept: timeouts are extended with every message, and one spurious
        // wake-up is cheaper than a system call for each.
        let expiry = if deadline < self.deadline {
            Some(deadline.into())
        } else if deadline == Timestamp::NEVER && self.deadline != Timestamp::NEVER {
            None
        } else {
            return None;
        };
        match self.deadline_timer.set(self.poll.get().registry(), expiry) {
            Ok(()) => self.deadline = deadline,
            Err(_) => return Some(deadline.duration_since(now).min(MAX_TIMEOUT)),
        }
        None
    }

    /// As [`set_deadline`](Self::set_deadline), for a host that waits on the poller's fd. False if
    /// the host relies on the timer fd, and that could not be set.
    pub(crate) fn set_host_deadline(&mut self, now: Timestamp, deadline: Timestamp) -> bool {
        self.set_deadline(now, deadline).is_none() || !DeadlineTimer::IS_SUPPORTED
    }

    /// Shortens the `timeout` of a wait if there are channels that the kernel cannot poll.
    #[inline]
    pub(crate) fn limit_timeout(&self, timeout: Option<Duration>) -> Option<Duration> {
        if FallbackPoller::IS_REQUIRED {
            self.fallback.limit_timeout(timeout, Instant::now())
        } else {
            timeout
        }
    }

    /// Appends the channels' events to `events`. Returns false if the kernel may have more, because
    /// the buffer was full or a signal interrupted the call.
    pub(super) fn poll(
        &mut self,
        timeout: Option<Duration>,
        events: &mut Vec<Event>,
    ) -> io::Result<bool> {
        self.check_owner()?;
        let timeout = self.limit_timeout(timeout);
        match self.poll.get_mut().poll(&mut self.buffer, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(false),
            result => result?,
        }
        self.waker.reset(self.poll.get().registry(), &self.buffer)?;
        let reported = self.buffer.iter().filter(|event| event.token() != INTERNAL_TOKEN);
        events.extend(reported.map(|event| Event { token: event.token(), events: event.into() }));
        if FallbackPoller::IS_REQUIRED {
            let due = self.fallback.take_due_events(Instant::now());
            events.extend(due.map(|(token, events)| Event { token, events }));
        }
        Ok(self.buffer.iter().count() < MAX_EVENTS_PER_POLL)
    }

    /// The fd that is readable when `poll` has something to report.
    #[cfg(not(mio_unsupported_force_poll_poll))]
    pub(crate) fn expose_fd(&mut self) -> RawFd {
        // A host has no timeout to fall back on, so create the timer fd before fds can run out. If
        // that fails, `set_deadline` retries.
        if self.deadline == Timestamp::NEVER && !self.is_inherited() {
            let _ = self.deadline_timer.set(self.poll.get().registry(), None);
        }
        std::os::fd::AsRawFd::as_raw_fd(self.poll.get().registry())
    }
}
