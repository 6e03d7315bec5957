//! The timeouts of a connection that is closing.
//!
//! Closing a socket that has unread input, or that receives more, resets it and can destroy output
//! in transit. So a graceful close sends a FIN and then lingers, discarding input.

use std::time::Duration;

use super::state::State;
use super::writer::WriteState;
use super::{CloseCause, Connection};
use crate::reactor::clock::Timestamp;
use crate::util::Backoff;
use crate::{EventLoop, Interest, TimerId};

/// How long a close waits for more input from a peer that has received everything.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
/// The same wait before a reset, after which some systems discard the input that is still unread. It
/// is short, because the peer has received no EOF.
const RESET_LINGER_TIMEOUT: Duration = Duration::from_millis(200);
/// No event reports an acknowledgement, so the send queue is polled at these intervals.
const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

pub(super) struct CloseTimer {
    id: Option<TimerId>,
    backoff: Backoff,
    /// The limit from `close_within`.
    deadline: Timestamp,
    progress_at: Timestamp,
    input_at: Timestamp,
    /// The output that the peer lacked at the last poll.
    undelivered_bytes: u64,
}

impl CloseTimer {
    pub(super) fn id(&self) -> Option<TimerId> {
        self.id
    }

    /// Restarts the close timeout.
    pub(super) fn record_progress(&mut self, now: Timestamp) {
        self.progress_at = now;
    }

    /// Restarts the linger timeout.
    pub(super) fn record_discarded_input(&mut self, now: Timestamp) {
        self.input_at = now;
    }

    fn compute_expiry(&self, close_timeout: Duration, writer: WriteState) -> Timestamp {
        let expiry = self.deadline.min(self.progress_at.saturating_add(close_timeout));
        let active_at = self.input_at.max(self.progress_at);
        if self.undelivered_bytes == 0 && writer.is_fin_sent() {
            expiry.min(active_at.saturating_add(LINGER_TIMEOUT))
        } else if self.undelivered_bytes == 0 && writer.is_reset_pending() {
            // A peer that never stops sending must also learn of the failure.
            let latest = self.progress_at.saturating_add(LINGER_TIMEOUT);
            expiry.min(latest).min(active_at.saturating_add(RESET_LINGER_TIMEOUT))
        } else {
            expiry
        }
    }
}

impl Connection {
    /// Like [`close`](Self::close), but ends after `timeout` even if the peer is still accepting
    /// output.
    pub fn close_within(&self, timeout: Duration) {
        self.close();
        let state = &mut *self.state();
        if !state.is_closed() {
            let event_loop = EventLoop::expect_current();
            let timer = get_close_timer(&event_loop, state);
            timer.deadline = timer.deadline.min(event_loop.clock().now().saturating_add(timeout));
            // `close` has scheduled the connection, which arms the timer again.
            timer.id.take().map(|id| event_loop.cancel(id));
        }
    }

    /// Ends a connection whose timeout has elapsed, with `cause` unless it had finished closing.
    /// Returns true if it was interrupted.
    pub(super) fn expire(&self, cause: CloseCause) -> bool {
        let mut state = self.state();
        self.force_flush(&mut state);
        let is_socket_finished = state.writer.is_stopped()
            || (state.writer.is_fin_sent() || state.writer.is_reset_pending())
                && (state.reader.is_closing() || state.reader.is_ended())
                && self.get_undelivered_bytes(&mut state) == 0;
        let is_finished = is_socket_finished && !self.has_undelivered_input(&mut state);
        let cause = if is_finished { state.clean_cause() } else { cause };
        drop(state);
        self.terminate(cause);
        !is_finished
    }

    pub(super) fn arm_close_timer(&self, event_loop: &EventLoop, state: &mut State) {
        if get_close_timer(event_loop, state).id.is_some() {
            return;
        }
        let undelivered_bytes = self.get_undelivered_bytes(state);
        let writer = state.writer;
        let timer = get_close_timer(event_loop, state);
        timer.undelivered_bytes = timer.undelivered_bytes.min(undelivered_bytes);
        let mut deadline = timer.compute_expiry(self.settings().close_timeout, writer);
        if !writer.is_fin_sent() || undelivered_bytes > 0 {
            let next_poll = event_loop.clock().now().saturating_add(timer.backoff.next_delay());
            deadline = deadline.min(next_poll);
        }
        let conn = self.clone_untracked();
        let callback = move |event_loop: &EventLoop| conn.check_close_timer(event_loop);
        timer.id = Some(event_loop.timers().arm_once(deadline, self.location(), callback));
    }

    fn check_close_timer(&self, event_loop: &EventLoop) {
        let (mut state, now) = (self.state(), event_loop.clock().now());
        // This also schedules the connection, which arms the timer again.
        self.force_flush(&mut state);
        // poll(2) reports no reset without an interest, and a reset does not empty the send queue.
        if Interest::ERRORS_ONLY.is_none()
            && let Some(error) = state.transport().and_then(|transport| transport.take_error())
        {
            self.record_io_error(&mut state, error);
        }
        let undelivered_bytes = self.get_undelivered_bytes(&mut state);
        let writer = state.writer;
        let timer = get_close_timer(event_loop, &mut state);
        timer.id = None;
        if undelivered_bytes < timer.undelivered_bytes {
            timer.record_progress(now);
        }
        timer.undelivered_bytes = undelivered_bytes;
        if timer.compute_expiry(self.settings().close_timeout, writer) <= now {
            drop(state);
            self.expire(CloseCause::CloseTimeout);
        }
    }
}

fn get_close_timer<'a>(event_loop: &EventLoop, state: &'a mut State) -> &'a mut CloseTimer {
    state.cold().close_timer.get_or_insert_with(|| {
        let now = event_loop.clock().now();
        Box::new(CloseTimer {
            id: None,
            backoff: POLL_BACKOFF,
            deadline: Timestamp::NEVER,
            progress_at: now,
            input_at: now,
            undelivered_bytes: u64::MAX,
        })
    })
}
