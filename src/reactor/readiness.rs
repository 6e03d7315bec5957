//! The cached readiness of one fd, which lets a task skip system calls that would block.

use super::clock::Timestamp;
use super::interest::{Interest, Ready};
use crate::sys::Events;

/// Counts a channel's events, wrapping. A waiter compares two counts to detect a new event.
pub(crate) type EventCount = u16;

/// `poll(2)` calls a socket writable only once much of its buffer is free, although a write succeeds
/// long before that. So a successful write makes this many `poll_ready` calls return true. The limit
/// stops a busy loop in a caller that then fills the buffer by writing to the fd directly.
const CHECKS_PER_WRITE: u8 = 16;

/// Each direction is ready, not ready, or unknown.
#[derive(Default)]
pub(crate) struct Readiness {
    /// These two fields are a `Ready`, without its padding.
    last_events: Events,
    polled_at: Timestamp,
    event_count: EventCount,
    /// The directions with an event that no operation has consumed.
    ready: Events,
    /// The directions in which an operation would block. Only an event or a success clears one.
    blocked: Events,
    /// The directions that a query found not ready. An operation may still succeed.
    not_ready: Events,
    /// See [`CHECKS_PER_WRITE`].
    writable_checks: u8,
    /// After a close, an error or urgent data, a short transfer does not imply `WouldBlock`.
    ignores_short_transfers: bool,
}

impl Readiness {
    #[inline]
    pub(crate) fn last_event(&self) -> Ready {
        Ready { events: self.last_events, polled_at: self.polled_at }
    }

    #[inline]
    pub(crate) fn event_count(&self) -> EventCount {
        self.event_count
    }

    #[inline]
    pub(super) fn record_event(&mut self, events: Events, polled_at: Timestamp) {
        self.event_count = self.event_count.wrapping_add(1);
        self.blocked -= events;
        self.not_ready -= events;
        self.ready |= events;
        self.ignores_short_transfers |= !(events - Events::READ_WRITE).is_empty();
        (self.last_events, self.polled_at) = (events, polled_at);
    }

    /// Records an operation in `directions`, and whether it returned `WouldBlock`.
    #[inline]
    pub(crate) fn record_attempt(&mut self, directions: Interest, would_block: bool) {
        self.ready -= directions.0;
        self.not_ready -= directions.0;
        self.blocked.set(directions.0, would_block);
        if directions.is_writable() {
            self.writable_checks = if would_block { 0 } else { CHECKS_PER_WRITE };
        }
    }

    /// Records that the kernel was asked about `direction`, and did not report it as ready.
    pub(crate) fn record_not_ready(&mut self, direction: Interest) {
        self.not_ready |= direction.0;
    }

    /// Records a read or write on a stream. Returns true if it was short because the kernel's buffer
    /// is empty or full, so that the next one would block until an event.
    #[cfg(feature = "net")]
    #[inline]
    pub(crate) fn record_transfer(&mut self, direction: Interest, is_short: bool) -> bool {
        let would_block = is_short && !self.ignores_short_transfers;
        self.record_attempt(direction, would_block);
        would_block
    }

    /// Records an operation that is expected to succeed. False if it would block.
    #[inline]
    pub(crate) fn begin_attempt(&mut self, direction: Interest) -> bool {
        let may_succeed = !self.blocked.intersects(direction.0);
        if may_succeed {
            self.record_attempt(direction, false);
        }
        may_succeed
    }

    /// Whether only an event can make `direction` ready.
    #[inline]
    pub(super) fn needs_event(&self, direction: Interest) -> bool {
        (self.blocked | self.not_ready).intersects(direction.0)
    }

    /// Consumes a cached event, and returns whether `direction` is ready, or `None` if that is
    /// unknown. An event that followed `waiting_since` counts for every waiter that it woke.
    pub(crate) fn poll_ready(
        &mut self,
        direction: Interest,
        waiting_since: Option<EventCount>,
    ) -> Option<bool> {
        let was_woken = waiting_since.is_some_and(|count| count != self.event_count)
            && self.last_events.intersects(direction.0);
        let follows_write = direction.is_writable() && self.writable_checks > 0;
        self.writable_checks -= u8::from(follows_write);
        let is_ready = was_woken || follows_write || self.ready.intersects(direction.0);
        self.ready -= direction.0;
        (is_ready || self.needs_event(direction)).then_some(is_ready)
    }
}
