//! The state machine of a connection's read half. It performs no I/O.

use bitflags::bitflags;

/// Transitions only move down this list.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum ReadPhase {
    #[default]
    Open,
    /// EOF has been read, and the handler or the stream has not observed it.
    EofPending,
    /// EOF has been delivered, or reading has failed.
    Ended,
}

#[derive(Clone, Copy, Debug, Default)]
struct ReadFlags(u8);

bitflags! {
    impl ReadFlags: u8 {
        const PAUSED = 1;
        /// `on_resume` must be called.
        const RESUME_DUE = 1 << 1;
        /// Buffered input must be delivered before the next read.
        const DELIVERY_DUE = 1 << 2;
        /// The kernel may hold input for which no edge-triggered event will come.
        const UNDRAINED = 1 << 3;
        /// Set at the first event that cannot be served, so that a short pause costs no system call.
        const READ_INTEREST_DISABLED = 1 << 4;
        /// Input is read and dropped. What was buffered before can still be delivered.
        const DISCARD_INPUT = 1 << 5;
        /// Nothing more is delivered. Implies `DISCARD_INPUT`.
        const CLOSING = 1 << 6;
        /// EOF arrived while the write half was open.
        const PEER_CLOSED_FIRST = 1 << 7;
    }
}

#[derive(Debug, Default)]
pub(super) struct ReadState {
    phase: ReadPhase,
    flags: ReadFlags,
}

impl ReadState {
    pub(super) fn pause(&mut self) {
        self.flags.insert(ReadFlags::PAUSED);
    }

    /// Returns false if it was not paused.
    #[inline]
    pub(super) fn resume(&mut self) -> bool {
        let was_paused = self.take(ReadFlags::PAUSED);
        if was_paused {
            self.flags.insert(ReadFlags::RESUME_DUE | ReadFlags::DELIVERY_DUE);
        }
        was_paused
    }

    pub(super) fn request_delivery(&mut self) {
        self.flags.insert(ReadFlags::DELIVERY_DUE);
    }

    pub(super) fn discard_new_input(&mut self) {
        self.flags.insert(ReadFlags::DISCARD_INPUT);
    }

    pub(super) fn close(&mut self) {
        self.flags.insert(ReadFlags::DISCARD_INPUT | ReadFlags::CLOSING);
    }

    /// Records whether a read emptied the receive queue. Returns true if the interest must change.
    #[inline]
    pub(super) fn record_read(&mut self, is_drained: bool) -> bool {
        let changed = self.is_undrained() == is_drained;
        self.flags.set(ReadFlags::UNDRAINED, !is_drained);
        changed
    }

    pub(super) fn record_eof(&mut self, is_writer_open: bool) {
        self.phase = ReadPhase::EofPending;
        self.flags.set(ReadFlags::PEER_CLOSED_FIRST, is_writer_open);
    }

    pub(super) fn record_error(&mut self) {
        self.phase = ReadPhase::Ended;
    }

    /// Records a readable event that was not followed by a read.
    pub(super) fn disable_interest(&mut self) {
        self.flags.insert(ReadFlags::READ_INTEREST_DISABLED | ReadFlags::UNDRAINED);
    }

    #[inline]
    pub(super) fn enable_interest(&mut self) {
        self.flags.remove(ReadFlags::READ_INTEREST_DISABLED);
    }

    /// Whether to call `on_resume` now.
    pub(super) fn take_resume(&mut self) -> bool {
        self.take(ReadFlags::RESUME_DUE) && self.can_deliver()
    }

    /// Whether to deliver the buffered input now.
    pub(super) fn take_delivery(&mut self) -> bool {
        self.take(ReadFlags::DELIVERY_DUE) && self.can_deliver()
    }

    /// Whether to deliver EOF now. An EOF that follows discarded input is never delivered.
    #[inline]
    pub(super) fn take_eof(&mut self) -> bool {
        let is_due = self.is_eof_due();
        if is_due {
            self.phase = ReadPhase::Ended;
        }
        is_due && !self.is_discarding()
    }

    #[inline]
    pub(super) fn is_eof_due(&self) -> bool {
        self.phase == ReadPhase::EofPending
            && (self.is_discarding() || !self.is_paused() && !self.has_calls_due())
    }

    #[inline]
    pub(super) fn has_calls_due(&self) -> bool {
        self.flags.intersects(ReadFlags::RESUME_DUE | ReadFlags::DELIVERY_DUE)
    }

    /// Whether the socket should be read when it is readable.
    #[inline]
    pub(super) fn accepts_input(&self, is_throttled: bool) -> bool {
        self.is_open() && (self.is_discarding() || !self.is_paused() && !is_throttled)
    }

    #[inline]
    pub(super) fn needs_events(&self) -> bool {
        self.is_open() && !self.flags.contains(ReadFlags::READ_INTEREST_DISABLED)
    }

    #[inline]
    pub(super) fn can_deliver(&self) -> bool {
        !self.flags.intersects(ReadFlags::PAUSED | ReadFlags::CLOSING)
    }

    /// Whether the socket can yield more input.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.phase == ReadPhase::Open
    }

    #[inline]
    pub(super) fn is_ended(&self) -> bool {
        self.phase == ReadPhase::Ended
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.flags.contains(ReadFlags::PAUSED)
    }

    #[inline]
    pub(super) fn is_undrained(&self) -> bool {
        self.flags.contains(ReadFlags::UNDRAINED)
    }

    #[inline]
    pub(super) fn is_discarding(&self) -> bool {
        self.flags.contains(ReadFlags::DISCARD_INPUT)
    }

    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        self.flags.contains(ReadFlags::CLOSING)
    }

    pub(super) fn has_peer_closed_first(&self) -> bool {
        self.flags.contains(ReadFlags::PEER_CLOSED_FIRST)
    }

    #[inline]
    fn take(&mut self, flag: ReadFlags) -> bool {
        let was_set = self.flags.contains(flag);
        self.flags.remove(flag);
        was_set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eof_is_delivered_once_and_after_the_input_buffered_during_a_pause() {
        let mut reader = ReadState::default();
        reader.pause();
        reader.record_eof(true);
        assert!(!reader.take_eof());
        assert!(reader.resume() && !reader.take_eof());
        assert!(reader.take_resume() && reader.take_delivery() && reader.take_eof());
        assert!(reader.is_ended() && !reader.take_eof());
    }

    #[test]
    fn discarding_overrides_pause_and_throttle_and_hides_eof() {
        let mut reader = ReadState::default();
        reader.pause();
        assert!(!reader.accepts_input(false));
        reader.discard_new_input();
        assert!(reader.accepts_input(true));
        reader.record_eof(true);
        assert!(!reader.take_eof() && reader.is_ended());
        assert!(reader.resume() && reader.take_delivery());
    }
}
