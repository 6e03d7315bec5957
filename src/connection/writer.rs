//! The state machine of a connection's write half. It performs no I/O.

use bitflags::bitflags;

/// Transitions only move down this list.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum WritePhase {
    #[default]
    Open,
    /// Sends are refused, and a FIN follows the queued output.
    FinPending,
    FinSent,
    /// Instead of `FinSent`: all output is written, and a reset follows once the peer has it.
    ResetPending,
    /// The socket has failed or is closed.
    Stopped,
}

#[derive(Clone, Copy, Debug, Default)]
struct WriteFlags(u8);

bitflags! {
    impl WriteFlags: u8 {
        /// Output is waiting for a writable event.
        const BLOCKED = 1;
        /// A send has been accepted since the last `on_write_complete`.
        const COMPLETION_DUE = 1 << 1;
        /// The queue has exceeded the high-water mark since it was last empty.
        const HIGH_WATER_REPORTED = 1 << 2;
        /// Accepted output was dropped.
        const LOST_OUTPUT = 1 << 3;
        /// The kernel's send queue has not been seen empty since the last write.
        const KERNEL_MAY_HOLD_OUTPUT = 1 << 4;
        /// The producer of the output failed, so the output may be incomplete.
        const INCOMPLETE = 1 << 5;
        /// The output ends with a reset instead of a FIN.
        const ENDS_WITH_RESET = 1 << 6;
    }
}

/// A change in the output queue that the handler must be notified of.
#[derive(Debug, PartialEq)]
pub(super) enum WriteProgress {
    Complete,
    HighWater,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WriteState {
    phase: WritePhase,
    flags: WriteFlags,
}

impl WriteState {
    #[inline]
    pub(super) fn record_send(&mut self) {
        self.flags.insert(WriteFlags::COMPLETION_DUE);
    }

    #[inline]
    pub(super) fn set_blocked(&mut self, is_blocked: bool) {
        self.flags.set(WriteFlags::BLOCKED, is_blocked);
    }

    #[inline]
    pub(super) fn set_kernel_may_hold_output(&mut self, may_hold: bool) {
        self.flags.set(WriteFlags::KERNEL_MAY_HOLD_OUTPUT, may_hold);
    }

    pub(super) fn shutdown(&mut self) {
        if self.is_open() {
            self.phase = WritePhase::FinPending;
        }
    }

    pub(super) fn mark_incomplete(&mut self, ends_with_reset: bool) {
        self.flags.insert(WriteFlags::INCOMPLETE);
        if ends_with_reset && !self.is_fin_sent() {
            self.flags.insert(WriteFlags::ENDS_WITH_RESET);
        }
    }

    pub(super) fn ends_with_reset(&self) -> bool {
        self.flags.contains(WriteFlags::ENDS_WITH_RESET)
    }

    pub(super) fn is_incomplete(&self) -> bool {
        self.flags.contains(WriteFlags::INCOMPLETE)
    }

    /// Records that the queue has been written after a shutdown, with the FIN if there is one.
    pub(super) fn record_end_of_output(&mut self) {
        self.phase =
            if self.ends_with_reset() { WritePhase::ResetPending } else { WritePhase::FinSent };
    }

    pub(super) fn stop(&mut self, loses_output: bool) {
        self.phase = WritePhase::Stopped;
        self.flags &= WriteFlags::LOST_OUTPUT;
        if loses_output {
            self.flags.insert(WriteFlags::LOST_OUTPUT);
        }
    }

    /// Returns the notification that is due with `queued` bytes in the queue. Each is returned once.
    #[inline]
    pub(super) fn take_progress(&mut self, queued: u64, high_water: u64) -> Option<WriteProgress> {
        if queued == 0 && self.is_completion_due() {
            self.flags.remove(WriteFlags::COMPLETION_DUE | WriteFlags::HIGH_WATER_REPORTED);
            Some(WriteProgress::Complete)
        } else if queued > high_water && !self.flags.contains(WriteFlags::HIGH_WATER_REPORTED) {
            self.flags.insert(WriteFlags::HIGH_WATER_REPORTED);
            Some(WriteProgress::HighWater)
        } else {
            None
        }
    }

    /// Whether sends are accepted.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.phase == WritePhase::Open
    }

    /// Whether a write may be attempted now.
    #[inline]
    pub(super) fn can_write(&self) -> bool {
        !self.is_blocked() && matches!(self.phase, WritePhase::Open | WritePhase::FinPending)
    }

    pub(super) fn is_fin_pending(&self) -> bool {
        self.phase == WritePhase::FinPending
    }

    pub(super) fn is_fin_sent(&self) -> bool {
        self.phase == WritePhase::FinSent
    }

    pub(super) fn is_reset_pending(&self) -> bool {
        self.phase == WritePhase::ResetPending
    }

    #[inline]
    pub(super) fn is_stopped(&self) -> bool {
        self.phase == WritePhase::Stopped
    }

    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        self.flags.contains(WriteFlags::BLOCKED)
    }

    #[inline]
    pub(super) fn is_completion_due(&self) -> bool {
        self.flags.contains(WriteFlags::COMPLETION_DUE)
    }

    pub(super) fn has_lost_output(&self) -> bool {
        self.flags.contains(WriteFlags::LOST_OUTPUT)
    }

    pub(super) fn kernel_may_hold_output(&self) -> bool {
        self.flags.contains(WriteFlags::KERNEL_MAY_HOLD_OUTPUT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn high_water_is_reported_once_per_completion() {
        let mut writer = WriteState::default();
        for _ in 0..2 {
            writer.record_send();
            assert_eq!(writer.take_progress(10, 10), None);
            assert_eq!(writer.take_progress(11, 10), Some(WriteProgress::HighWater));
            assert_eq!(writer.take_progress(50, 10), None);
            assert_eq!(writer.take_progress(0, 10), Some(WriteProgress::Complete));
            assert_eq!(writer.take_progress(0, 10), None);
        }
    }

    #[test]
    fn stopped_writer_reports_no_completion_and_stays_stopped() {
        let mut writer = WriteState::default();
        writer.record_send();
        writer.stop(true);
        writer.shutdown();
        writer.stop(false);
        assert!(writer.is_stopped() && writer.has_lost_output());
        assert_eq!(writer.take_progress(0, 10), None);
    }
}
