//! The flush phase of one connection: due handler calls, the write, and progress toward closing.

use super::Connection;
use super::state::{Flags, State};
use super::writer::WriteProgress;
use crate::{EventLoop, Interest, Kind};

impl Connection {
    /// Requests a call to `process_pending` at the end of the iteration.
    #[inline]
    pub(super) fn schedule(&self) {
        if !self.has_flag(Flags::SCHEDULED | Flags::FINALIZED) {
            self.enqueue();
        }
    }

    /// Requests a call to `on_shutdown`.
    pub(super) fn schedule_shutdown_call(&self) {
        self.replace_flag(Flags::SHUTDOWN_DUE, true);
        self.schedule();
    }

    #[inline(never)]
    fn enqueue(&self) {
        self.replace_flag(Flags::SCHEDULED, true);
        self.driver().schedule(self.clone_untracked());
    }

    #[inline]
    pub(super) fn process_pending(&self, event_loop: &EventLoop) {
        // `SCHEDULED` is still set, so output from these calls is written by the flush below.
        if self.has_calls_due(&self.state()) || self.state().writer.is_stopped() {
            self.make_due_calls(event_loop);
        }
        let mut state = self.state();
        self.flush(&mut state);
        self.replace_flag(Flags::SCHEDULED, false);
        if self.has_calls_due(&state) {
            self.schedule();
        }
        let has_cold_state = state.cold.is_some();
        drop(state);

        if has_cold_state {
            self.notify_waiters(event_loop);
        }
        self.notify_write_progress(event_loop);
        if self.has_flag(Flags::CLOSE_AFTER_REPLIES) || !self.state().writer.is_open() {
            self.advance_close(event_loop);
        }
        self.update_interest(event_loop);
    }

    #[inline]
    fn has_calls_due(&self, state: &State) -> bool {
        !self.has_flag(Flags::HANDSHAKING)
            && (self.has_flag(Flags::CONNECT_DUE | Flags::SHUTDOWN_DUE)
                || state.reader.has_calls_due()
                // A stream observes EOF when its task reads.
                || state.reader.is_eof_due() && self.reads_on_event(state))
    }

    #[inline(never)]
    fn make_due_calls(&self, event_loop: &EventLoop) {
        if self.has_flag(Flags::HANDSHAKING) {
            return;
        }
        if self.replace_flag(Flags::CONNECT_DUE, false) {
            self.call_handler(event_loop, |handler| handler.on_connect(self));
            if let Some(waiters) = { self.state().waiters() } {
                self.run_wakers(event_loop, || waiters.connected.notify_all());
            }
        }
        if self.state().reader.take_resume() {
            self.call_replying_handler(event_loop, |handler| handler.on_resume(self));
        }
        self.deliver_buffered_input(event_loop);

        let is_shutdown_due = self.replace_flag(Flags::SHUTDOWN_DUE, false);
        // A request that has arrived before the shutdown gets its reply. A failed socket has no
        // events, but may hold input.
        if (is_shutdown_due || self.state().writer.is_stopped()) && self.can_read_now(&self.state())
        {
            self.read_and_deliver(event_loop);
        }
        if is_shutdown_due && !self.state().reader.is_closing() {
            self.call_handler(event_loop, |handler| handler.on_shutdown(self));
        }
    }

    /// Wakes the tasks and threads whose condition now holds.
    fn notify_waiters(&self, event_loop: &EventLoop) {
        let mut state = self.state();
        let is_drained = state.queued_bytes() == 0;
        let waiters = state.waiters().filter(|_| is_drained);
        let mailbox = state.mailbox().filter(|_| is_drained).cloned();
        let stream_wakers = self.take_stream_wakers(&mut state);
        drop(state);
        if waiters.is_some() || mailbox.is_some() || stream_wakers.iter().any(Option::is_some) {
            self.run_wakers(event_loop, || {
                stream_wakers.into_iter().flatten().for_each(std::task::Waker::wake);
                waiters.inspect(|waiters| waiters.drained.notify_all());
                mailbox.inspect(|mailbox| mailbox.notify_drained());
            });
        }
        self.enforce_memory_limit();
    }

    #[inline]
    fn notify_write_progress(&self, event_loop: &EventLoop) {
        let mut state = self.state();
        let queued = state.queued_bytes();
        let progress = state.writer.take_progress(queued, self.settings().high_water);
        let is_closing = state.reader.is_closing();
        if progress.is_none() || state.is_stream() || is_closing && state.cause().is_some() {
            return;
        }
        drop(state);
        if progress == Some(WriteProgress::Complete) {
            self.call_replying_handler(event_loop, |handler| handler.on_write_complete(self));
        } else if !is_closing {
            self.call_handler(event_loop, |handler| handler.on_high_water(self, queued));
        }
    }

    /// Runs `wake`. A waker is user code, and its panic must not interrupt the caller.
    pub(super) fn run_wakers(&self, event_loop: &EventLoop, wake: impl FnOnce()) {
        event_loop.supervisor().catch_panic(Kind::Connection, self.location(), wake);
    }

    /// Registers for the events that the connection needs next.
    #[inline]
    fn update_interest(&self, event_loop: &EventLoop) {
        let mut state = self.state();
        if self.needs_read_interest(&mut state) {
            state.reader.enable_interest();
        }
        let interest = match (state.reader.needs_events(), state.writer.is_blocked()) {
            _ if state.writer.is_stopped() => Interest::NONE,
            (true, false) => self.get_read_interest(&state),
            (true, true) => Interest::READABLE | Interest::WRITABLE,
            (false, true) => Interest::WRITABLE,
            (false, false) => Interest::ERRORS_ONLY,
        };
        drop(state);
        let current = event_loop.channels().with_entry(self.channel(), |entry| entry.interest());
        if current.is_some_and(|current| current != interest)
            && let Err(error) = event_loop.set_interest(self.channel(), interest)
        {
            self.terminate(super::CloseCause::Io(error));
        }
    }

    /// Edge triggering saves epoll a second poll of the socket after each event. It requires that a
    /// short read empties the queue, but a Unix socket also stops at ancillary data.
    #[inline]
    pub(super) fn get_read_interest(&self, state: &State) -> Interest {
        if state.reader.is_undrained() || self.is_unix() {
            Interest::READABLE
        } else {
            Interest::NEW_INPUT
        }
    }
}
