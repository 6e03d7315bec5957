//! The close path. Every connection ends in `close_socket`, followed by `finalize_close`.

use std::io;
use std::mem::DropGuard;

use super::state::{Flags, State};
use super::{CloseCause, Connection};
use crate::sys::stream::SendQueue;
use crate::task::budget;
use crate::{EventLoop, Kind};

impl Connection {
    /// Shuts down the write half: the peer receives all queued output, and then EOF. Reading
    /// continues, and the connection closes when the peer has sent EOF too.
    pub fn shutdown(&self) {
        self.shutdown_writer(&mut self.state());
        self.schedule();
    }

    /// Closes gracefully: the peer receives all queued output, and then EOF. Input that has not been
    /// delivered is discarded.
    ///
    /// The fd stays open until the peer closes too, or has received everything and sent nothing for
    /// 5 s. A slow peer gets the time that it needs. If it accepts no output for the close timeout,
    /// 30 s by default, the cause is [`CloseCause::CloseTimeout`].
    pub fn close(&self) {
        self.begin_close(&mut self.state());
        self.schedule();
    }

    /// [Closes](Self::close) once no more replies can come. This is the default at the peer's EOF and
    /// at a server's shutdown.
    ///
    /// Input that has already arrived is still delivered, and later input is discarded. The
    /// connection accepts sends for as long as a [reply handle](Self#reply-handles) is alive or
    /// `on_write_complete` sends more. After the close timeout without output, it is reset with
    /// [`CloseCause::CloseTimeout`].
    pub fn close_after_replies(&self) {
        let state = &mut *self.state();
        if !self.replace_flag(Flags::CLOSE_AFTER_REPLIES, true) && state.reader.is_open() {
            match state.transport().map_or(0, |transport| transport.get_unread_bytes()) {
                0 => state.reader.discard_new_input(),
                unread_bytes => state.cold().input_allowance = unread_bytes,
            }
        }
        self.schedule();
    }

    /// Resets the connection and closes its fd at once, discarding unsent output. `on_close` follows
    /// at the end of the iteration. A Unix socket has no reset, so its peer may see a plain EOF.
    pub fn abort(&self) {
        self.terminate(CloseCause::Aborted);
    }

    /// Waits until the connection has closed.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn closed(&self) {
        budget::consume_budget().await;
        if !self.is_closed() {
            self.wait_for_event(|waiters| &waiters.closed).await;
        }
    }

    fn shutdown_writer(&self, state: &mut State) {
        self.close_mailbox(state);
        state.writer.shutdown();
    }

    fn begin_close(&self, state: &mut State) {
        self.shutdown_writer(state);
        state.reader.close();
        if state.has_buffered_input() {
            state.take_input();
            self.update_memory_usage(state);
        }
    }

    /// Records that the socket can no longer be written. Its remaining input is still delivered.
    #[cold]
    pub(super) fn record_io_error(&self, state: &mut State, error: io::Error) {
        self.close_mailbox(state);
        // A peer that has sent EOF often closes before it receives the FIN or TLS `close_notify`.
        let is_harmless = !state.reader.is_open()
            && !state.writer.is_open()
            && state.output.is_none()
            && self.get_undelivered_bytes(state) == 0;
        if self.has_flag(Flags::HANDSHAKING) {
            state.reader.close();
            state.cold().cause.get_or_insert(CloseCause::HandshakeFailed(error));
        } else if !is_harmless {
            state.cold().cause.get_or_insert(CloseCause::Io(error));
        }
        let loses_output = state.output.is_some() || state.writer.is_blocked();
        state.writer.stop(loses_output && !is_harmless && !self.has_flag(Flags::HANDSHAKING));
        if let Some(output) = state.output.take() {
            self.driver().released_segments().extend(output.into_segments());
        }
        self.schedule();
    }

    /// Takes the next step for a connection that is half-closed, closing, failed or closed.
    #[inline(never)]
    pub(super) fn advance_close(&self, event_loop: &EventLoop) {
        let mut state = self.state();
        if self.has_flag(Flags::CLOSE_AFTER_REPLIES)
            && !state.reader.is_closing()
            && !self.expects_reply(&mut state)
            && !self.has_undelivered_input(&mut state)
        {
            self.begin_close(&mut state);
        }
        if state.writer.is_fin_pending() {
            self.send_eof(&mut state);
        }
        let is_socket_finished = state.writer.is_stopped()
            || state.writer.is_fin_sent()
                && state.reader.is_ended()
                && self.get_undelivered_bytes(&mut state) == 0;
        if is_socket_finished && !self.has_undelivered_input(&mut state) {
            let cause = state.clean_cause();
            drop(state);
            event_loop
                .supervisor()
                .catch_panic(Kind::Connection, self.location(), || self.close_socket(cause));
            return self.finalize_close(event_loop);
        }
        if state.writer.is_stopped() && self.can_read_now(&state)
            || state.reader.is_closing() && state.reader.is_eof_due()
        {
            self.schedule();
        }
        // After `shutdown` alone, the peer may send for as long as it needs.
        if self.has_flag(Flags::CLOSE_AFTER_REPLIES)
            || state.reader.is_closing()
            || state.writer.is_stopped()
            || state.writer.is_fin_sent() && state.reader.is_ended()
        {
            self.arm_close_timer(event_loop, &mut state);
        }
    }

    /// Whether the handler, a task or a thread may still send a reply.
    fn expects_reply(&self, state: &mut State) -> bool {
        state.writer.is_open()
            && (state.writer.is_completion_due()
                || state.reader.has_calls_due()
                || state.cold.as_ref().is_some_and(|cold| cold.reply_handle_count > 0)
                || state.mailbox().is_some_and(|mailbox| mailbox.lock().expects_reply()))
    }

    /// Whether input has arrived that the handler or the stream has yet to receive.
    pub(super) fn has_undelivered_input(&self, state: &mut State) -> bool {
        let reader = &state.reader;
        if reader.is_closing() {
            return false;
        }
        if state.has_buffered_input() && (reader.is_paused() || reader.has_calls_due()) {
            return true;
        }
        if !reader.is_open() || reader.is_discarding() {
            return false;
        }
        let result = state.transport().map_or(Ok(false), |transport| transport.has_unread_input());
        result.map_err(|error| self.record_io_error(state, error)).unwrap_or(false)
    }

    /// Sends EOF if the queue is empty.
    fn send_eof(&self, state: &mut State) {
        // `close_notify` asserts that the output is complete, which a failed handler's may not be.
        let is_complete = !state.writer.is_incomplete();
        let ends_with_reset = state.writer.ends_with_reset();
        if state.output.is_none()
            && !state.writer.is_blocked()
            && let Some(mut transport) = state.transport()
        {
            match if ends_with_reset { Ok(true) } else { transport.send_eof(is_complete) } {
                Ok(true) => state.writer.record_end_of_output(),
                Ok(false) => state.writer.set_blocked(true),
                Err(error) => self.record_io_error(state, error),
            }
        }
    }

    /// Returns the accepted bytes that the peer's kernel lacks. A Unix socket writes to the peer's
    /// queue directly.
    pub(super) fn get_undelivered_bytes(&self, state: &mut State) -> u64 {
        let has_send_queue = state.writer.kernel_may_hold_output() && !self.is_unix();
        let unacknowledged = (state.transport().filter(|_| has_send_queue))
            .map_or(0, |transport| transport.get_send_queue_len(SendQueue::Unacknowledged));
        let close_notify = state.tls().map_or(0, |tls| tls.close_notify_bytes());
        let fin = u64::from(state.writer.is_fin_sent());
        (state.queued_bytes() + unacknowledged).saturating_sub(close_notify + fin)
    }

    /// Ends the connection now, after a last attempt to write the queue.
    pub(super) fn flush_and_terminate(&self, cause: CloseCause) {
        if self.set().is_owned_by_this_process() {
            let state = &mut *self.state();
            self.close_mailbox(state);
            self.force_flush(state);
        }
        self.terminate(cause);
    }

    /// Ends the connection now. An earlier failure takes precedence over `cause`.
    pub(super) fn terminate(&self, cause: CloseCause) {
        self.schedule();
        self.close_socket(cause);
    }

    fn close_socket(&self, cause: CloseCause) {
        let mut state = self.state();
        if state.is_closed() {
            return;
        }
        self.close_mailbox(&mut state);
        // The slot is released before the peer can observe the close, in case it reconnects at once.
        self.set().release_permit();
        let loses_output = !cause.is_clean() && state.queued_bytes() > 0;
        // The socket of an inherited connection still belongs to the parent process.
        if self.set().is_owned_by_this_process() {
            self.disconnect(&mut state, &cause, loses_output);
        }
        state.writer.stop(loses_output);
        state.reader.close();
        state.reader.record_error();
        if !cause.is_clean() {
            state.cold().cause.get_or_insert(cause);
        }
        let (socket, output) = (state.socket.take(), state.output.take());
        state.publish_queue_size();
        let (tls, timers) = state.cold.as_mut().map_or_else(Default::default, |cold| {
            cold.input = None;
            let close_timer = cold.close_timer.take().and_then(|timer| timer.id());
            (cold.tls.take(), [close_timer, cold.handshake_timer.take()])
        });
        drop(state);

        EventLoop::try_with_current(|event_loop| {
            timers.into_iter().flatten().for_each(|timer| _ = event_loop.cancel(timer));
            event_loop.unwatch(self.channel());
        });
        drop(socket);
        // Dropping the output can run user code, which can panic.
        let _guard = DropGuard::new((), |()| self.release_memory());
        drop((tls, output));
    }

    /// Makes the close visible to the peer, even if another fd refers to the socket.
    fn disconnect(&self, state: &mut State, cause: &CloseCause, loses_output: bool) {
        let is_truncated = loses_output
            || state.writer.has_lost_output()
            || state.writer.ends_with_reset()
            || match cause {
                CloseCause::Aborted | CloseCause::InputLimit(_) | CloseCause::MemoryLimit(_) => {
                    true
                }
                CloseCause::OutputLimit(_) | CloseCause::CloseTimeout => state.writer.is_open(),
                // A task that is not waiting for input may be in the middle of a reply.
                _ => {
                    state.writer.is_open()
                        && state.stream().is_some_and(|stream| !stream.is_reading())
                }
            };
        let is_fin_sent = state.writer.is_fin_sent();
        let Some(transport) = state.transport() else { return };
        if is_truncated && !self.is_unix() {
            transport.reset();
        } else if !is_fin_sent {
            transport.disconnect();
        }
    }

    /// Calls `on_close`, and wakes every waiter.
    fn finalize_close(&self, event_loop: &EventLoop) {
        // A connection can be closed before its first iteration ends.
        if self.has_flag(Flags::CONNECT_DUE) || self.replace_flag(Flags::FINALIZED, true) {
            return;
        }
        let mut state = self.state();
        // The handler gets the original, and later errors are made from the duplicate.
        let cause = match state.cold.as_mut().and_then(|cold| cold.cause.as_mut()) {
            Some(cause) => std::mem::replace(cause, cause.duplicate()),
            None => state.clean_cause(),
        };
        let (waiters, stream_wakers) = (state.waiters(), self.take_stream_wakers(&mut state));
        let mailbox = state.cold.as_mut().and_then(|cold| cold.mailbox.take());
        drop(state);
        self.driver().set_addressable(self, false);

        log!(Debug, "the connection to {} has closed: {cause}", self.peer());
        if let Some(mut handler) = self.inner().handler.take() {
            let location = self.location();
            event_loop
                .supervisor()
                .catch_panic(Kind::Connection, location, || handler.on_close(self, cause));
            event_loop.supervisor().catch_panic(Kind::Connection, location, || drop(handler));
        }
        self.run_wakers(event_loop, || self.set().remove_connection(event_loop));
        self.run_wakers(event_loop, || {
            stream_wakers.into_iter().flatten().for_each(std::task::Waker::wake);
            if let Some(waiters) = waiters {
                [&waiters.connected, &waiters.drained, &waiters.shutdown, &waiters.closed]
                    .iter()
                    .for_each(|event| event.notify_all());
            }
            mailbox.inspect(|mailbox| mailbox.detach());
        });
    }
}
