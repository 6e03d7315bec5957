//! The events that a channel waits for, and the events that a poll reported.

use std::fmt;
use std::ops::{BitOr, BitOrAssign};
use std::time::Instant;

use super::clock::Timestamp;
use crate::sys::Events;

/// The events that a channel waits for. Combine them with `|`.
///
/// ```
/// use handbell::Interest;
///
/// let both = Interest::READABLE | Interest::WRITABLE;
/// assert!(both.is_writable() && !both.is_edge());
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Interest(pub(crate) Events);

impl Interest {
    /// No events, not even a hang-up or an error: the channel is paused.
    pub const NONE: Self = Self(Events::empty());
    /// Input is available, or the stream is at EOF.
    pub const READABLE: Self = Self(Events::READABLE);
    /// There is buffer space for output.
    pub const WRITABLE: Self = Self(Events::WRITABLE);
    /// Urgent data is available, or there is another exceptional condition. Linux only.
    pub const PRIORITY: Self = Self(Events::PRIORITY);

    /// Makes the interest edge-triggered: an event is reported once, instead of in every iteration
    /// while the condition holds. The callback must then read or write until `WouldBlock`. The
    /// poll(2) backend ignores this.
    #[must_use]
    pub const fn edge(self) -> Self {
        Self(self.0.union(Events::EDGE))
    }

    /// Whether it includes [`READABLE`](Self::READABLE).
    pub const fn is_readable(self) -> bool {
        self.0.contains(Events::READABLE)
    }

    /// Whether it includes [`WRITABLE`](Self::WRITABLE).
    pub const fn is_writable(self) -> bool {
        self.0.contains(Events::WRITABLE)
    }

    /// Whether it includes [`PRIORITY`](Self::PRIORITY).
    pub const fn is_priority(self) -> bool {
        self.0.contains(Events::PRIORITY)
    }

    /// Whether it is [edge-triggered](Self::edge).
    pub const fn is_edge(self) -> bool {
        self.0.contains(Events::EDGE)
    }

    /// Whether it includes no event.
    pub const fn is_none(self) -> bool {
        self.0.difference(Events::EDGE).is_empty()
    }

    #[inline]
    pub(crate) fn intersects(self, other: Self) -> bool {
        self.0.intersects(other.0)
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }

    /// The subset of `events` that applies to this interest. A hang-up or an error applies to both
    /// directions, since the next operation in either will not block.
    #[inline]
    pub(super) fn filter(self, mut events: Events) -> Events {
        const ALWAYS_REPORTED: Events = Events::HANG_UP.union(Events::ERROR);
        if self.is_none() {
            return Events::empty();
        }
        if events.intersects(ALWAYS_REPORTED) {
            events |= Events::READ_WRITE;
        }
        let read_closed = if self.is_readable() { Events::READ_CLOSED } else { Events::empty() };
        events & (self.0 | read_closed | ALWAYS_REPORTED)
    }
}

impl BitOr for Interest {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Interest {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl fmt::Debug for Interest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The events that the last poll reported for a channel.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Ready {
    pub(super) events: Events,
    pub(super) polled_at: Timestamp,
}

impl Ready {
    /// A read will not block: it returns input, EOF or an error.
    pub const fn is_readable(self) -> bool {
        self.events.contains(Events::READABLE)
    }

    /// A write will not block: it succeeds or returns an error.
    pub const fn is_writable(self) -> bool {
        self.events.contains(Events::WRITABLE)
    }

    /// Urgent data is available, or there is another exceptional condition.
    pub const fn is_priority(self) -> bool {
        self.events.contains(Events::PRIORITY)
    }

    /// The peer has hung up, or shut down its write half. Input may still be unread.
    pub const fn is_closed(self) -> bool {
        self.events.intersects(Events::READ_CLOSED.union(Events::HANG_UP))
    }

    /// An error is pending on the fd. Input may still be unread.
    pub const fn is_error(self) -> bool {
        self.events.contains(Events::ERROR)
    }

    #[cfg(feature = "net")]
    pub(crate) fn with_directions(self, directions: Interest) -> Self {
        Self { events: (self.events - Events::READ_WRITE) | directions.0, ..self }
    }

    /// When the poll returned, by the loop's clock.
    pub fn polled_at(self) -> Instant {
        self.polled_at.into()
    }

    pub(crate) fn is_empty(self) -> bool {
        self.events.is_empty()
    }

    /// Both directions are closed.
    pub(crate) fn is_hang_up(self) -> bool {
        self.events.contains(Events::HANG_UP)
    }

    /// The interests that these events satisfy.
    pub(crate) fn directions(self) -> Interest {
        Interest(self.events & (Events::READ_WRITE | Events::PRIORITY))
    }
}

impl fmt::Debug for Ready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.events.fmt(f)
    }
}
