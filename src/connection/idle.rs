//! The idle timeout. A connection is idle if the peer made no progress while it could.

use std::time::Duration;

use super::state::{Flags, State};
use super::{CloseCause, Connection};
use crate::EventLoop;
use crate::reactor::clock::Timestamp;
use crate::sys::stream::SendQueue;

impl Connection {
    /// Restarts the idle timeout and the close timeout.
    #[inline]
    pub(super) fn record_progress(&self, state: &mut State) {
        if self.settings().idle_timeout.is_some() || state.close_timer().is_some() {
            let now = get_now();
            state.active_at = now;
            state.close_timer().into_iter().for_each(|timer| timer.record_progress(now));
        }
    }

    /// Like `record_progress`, except that discarded input does not restart the close timeout.
    #[inline]
    pub(super) fn record_input(&self, state: &mut State) {
        if !state.reader.is_discarding() {
            return self.record_progress(state);
        }
        let now = get_now();
        state.active_at = now;
        state.close_timer().into_iter().for_each(|timer| timer.record_discarded_input(now));
    }

    /// Closes the connection if it has been idle for `timeout`. Otherwise returns its deadline.
    pub(super) fn check_idle(&self, now: Timestamp, timeout: Duration) -> Option<Timestamp> {
        let mut state = self.state();
        let get_deadline = |state: &State| state.active_at.saturating_add(timeout);
        if get_deadline(&state) <= now && state.writer.is_blocked() {
            self.force_flush(&mut state);
        }
        let is_draining = self.sample_send_queue(&mut state);
        // If output is waiting, the peer can make progress by reading it.
        let has_output = state.queued_bytes() > 0
            || state.cold.as_ref().is_some_and(|cold| cold.send_queue_sample > 0);
        if is_draining
            || !has_output && self.is_waiting_for_application(&mut state)
            || get_deadline(&state) <= now && self.is_input_pending(&mut state)
        {
            state.active_at = now;
        }
        let deadline = get_deadline(&state);
        drop(state);
        if deadline <= now {
            self.expire(CloseCause::IdleTimeout);
        }
        (deadline > now).then_some(deadline)
    }

    /// Returns true if the kernel's send queue has changed since a sample in which it held data.
    fn sample_send_queue(&self, state: &mut State) -> bool {
        if !state.writer.kernel_may_hold_output() {
            return false;
        }
        let Some(transport) = state.transport() else { return false };
        let unacknowledged = transport.get_send_queue_len(SendQueue::Unacknowledged);
        // A delayed acknowledgement of old output is not progress.
        let len = if self.is_unix() || unacknowledged == 0 {
            unacknowledged
        } else {
            transport.get_send_queue_len(SendQueue::Unsent)
        };
        state.writer.set_kernel_may_hold_output(unacknowledged > 0);
        let previous_len = state.cold.as_ref().map_or(0, |cold| cold.send_queue_sample);
        if len != previous_len {
            state.cold().send_queue_sample = len;
            state.release_cold_state();
        }
        previous_len != 0 && len != previous_len
    }

    /// Whether the application is not reading, so that the peer's input would not be seen.
    fn is_waiting_for_application(&self, state: &mut State) -> bool {
        !state.reader.is_closing()
            && (state.reader.is_paused()
                || self.has_flag(Flags::CLOSE_AFTER_REPLIES)
                || state.stream().is_some_and(|stream| !stream.is_reading()))
    }

    /// Whether input has arrived that the loop has not had time to read.
    fn is_input_pending(&self, state: &mut State) -> bool {
        let is_reading = state.stream().is_some_and(|stream| stream.is_reading());
        let is_accepting = state.reader.accepts_input(self.is_throttled(state));
        (is_reading || is_accepting && self.reads_on_event(state))
            && state.transport().is_some_and(|transport| transport.get_unread_bytes() > 0)
    }
}

fn get_now() -> Timestamp {
    EventLoop::with_current(|event_loop| event_loop.clock().now())
}
