//! The input path: from a socket event, through a read, to the handler.

use std::io::{self, ErrorKind};

use super::input::{Input, READ_BYTES};
use super::memory::MemoryUsage;
use super::state::{Flags, State};
use super::transport::Received;
use super::{CloseCause, Connection};
use crate::{EventLoop, Interest};

/// A reply of this size is written when its handler returns, while it is still in the CPU cache.
const EAGER_FLUSH_BYTES: usize = 2 << 10;

impl Connection {
    /// Stops calling `on_message` and `on_eof`. Input waits in the kernel, which applies
    /// back-pressure to the peer.
    ///
    /// If the connection fails meanwhile, it waits up to the close timeout to deliver that input.
    pub fn pause_reading(&self) {
        self.state().reader.pause();
    }

    /// Undoes [`pause_reading`](Self::pause_reading). At the end of the iteration `on_resume` is
    /// called, and then `on_message` if any input was left unconsumed.
    #[inline]
    pub fn resume_reading(&self) {
        let state = &mut *self.state();
        if state.reader.resume() && !state.is_closed() {
            self.record_progress(state);
            self.schedule();
        }
    }

    /// Whether reading is [paused](Self::pause_reading).
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.state().reader.is_paused()
    }

    /// The channel's callback.
    #[inline]
    pub(super) fn handle_event(&self, event_loop: &EventLoop) {
        let mut state = self.state();
        if !state.writer.is_blocked() && self.can_read_now(&state) {
            drop(state);
            return self.read_and_deliver(event_loop);
        }
        let ready =
            event_loop.channels().with_entry(self.channel(), |e| e.readiness().last_event());
        let ready = ready.unwrap_or_default();
        if ready.is_writable() {
            // Flushing at once keeps `BLOCKED` set for as long as TLS records are pending.
            self.force_flush(&mut state);
        }
        if ready.is_readable() && self.can_read_now(&state) {
            drop(state);
            return self.read_and_deliver(event_loop);
        }
        if ready.is_error()
            && let Some(error) = state.transport().and_then(|transport| transport.take_error())
        {
            self.record_io_error(&mut state, error);
        }
        if !ready.is_readable() {
            return;
        }
        match state.stream().and_then(|stream| stream.record_readable()) {
            Some(waker) => {
                drop(state);
                self.run_wakers(event_loop, || waker.wake());
            }
            None => {
                state.reader.disable_interest();
                self.schedule();
            }
        }
    }

    /// Whether the engine reads the socket, as opposed to the task that owns its `Stream`.
    #[inline]
    pub(super) fn reads_on_event(&self, state: &State) -> bool {
        !state.is_stream() || state.reader.is_discarding()
    }

    /// Whether a readable event would lead to a read.
    #[inline]
    pub(super) fn needs_read_interest(&self, state: &mut State) -> bool {
        let is_discarding = state.reader.is_discarding();
        match state.stream() {
            Some(stream) if !is_discarding => !stream.is_readable(),
            _ => state.reader.accepts_input(self.is_throttled(state)),
        }
    }

    /// Whether the engine may read, with no handler call that must come first.
    #[inline]
    pub(super) fn can_read_now(&self, state: &State) -> bool {
        self.reads_on_event(state)
            && state.reader.accepts_input(self.is_throttled(state))
            && !state.reader.has_calls_due()
            && !self.has_flag(Flags::CONNECT_DUE)
            && !state.is_closed()
    }

    /// Whether back-pressure from the output queue stops reading.
    #[inline]
    pub(super) fn is_throttled(&self, state: &State) -> bool {
        state.output.as_ref().is_some_and(|output| output.is_throttling(self.settings().high_water))
    }

    #[inline]
    pub(super) fn read_and_deliver(&self, event_loop: &EventLoop) {
        let mut state = self.state();
        if state.reader.is_discarding() {
            let mut input = Input::default();
            self.read(event_loop, &mut state, &mut input, READ_BYTES);
            input.bytes.clear();
            self.driver().read_buffers().reclaim(input);
            return;
        }
        if let (Some(output), true) = (&mut state.output, self.settings().throttles) {
            output.record_read(self.settings().high_water);
        }
        let mut input = state.take_input();
        let old_len = input.bytes.len();
        self.read(event_loop, &mut state, &mut input, 0);
        if input.bytes.len() == old_len || self.has_flag(Flags::HANDSHAKING | Flags::CONNECT_DUE) {
            self.store_input(&mut state, input);
            drop(state);
        } else {
            drop(state);
            self.deliver_input(event_loop, input);
        }
        self.deliver_eof(event_loop);
    }

    /// Reads once into `input`, and updates the state. The caller will consume up to `consumed_len`
    /// bytes by copying them at once. Returns true if the read was short.
    #[inline]
    pub(super) fn read(
        &self,
        event_loop: &EventLoop,
        state: &mut State,
        input: &mut Input,
        consumed_len: usize,
    ) -> bool {
        let Some(mut transport) = state.transport() else { return true };
        let result = self.driver().read_buffers().read(&mut transport, input, consumed_len);
        let received = match result {
            Ok(received) => received,
            Err(error) => {
                self.record_read_error(state, error);
                return true;
            }
        };
        let is_drained = event_loop.channels().with_entry(self.channel(), |entry| {
            entry.readiness().record_transfer(Interest::READABLE, received.is_short)
        }) == Some(true);
        if !received.is_eof && state.reader.record_read(is_drained) {
            self.schedule();
        }
        if received.socket_bytes > 0 {
            self.record_input(state);
        }
        if received.is_eof || state.cold.is_some() {
            self.finish_cold_read(event_loop, state, received);
        }
        received.is_short
    }

    /// Handles EOF, TLS and the input allowance after a successful read.
    fn finish_cold_read(&self, event_loop: &EventLoop, state: &mut State, received: Received) {
        // The flush phase writes rustls's records, and charges or releases its buffers.
        if let Some(cold) = &state.cold
            && let Some(tls) = &cold.tls
            && (tls.has_pending_records()
                || tls.buffered_bytes() > 0
                || cold.memory != MemoryUsage::NONE)
        {
            self.schedule();
        }
        if self.has_flag(Flags::HANDSHAKING) && state.tls().is_some_and(|tls| !tls.is_handshaking())
        {
            self.finish_handshake(event_loop, state);
        }
        // A failed socket returns zero once its error has been taken, which is not the peer's EOF.
        if state.writer.is_stopped() && (received.is_eof || received.socket_bytes == 0) {
            state.reader.record_error();
            self.schedule();
        } else if received.is_eof && self.has_flag(Flags::HANDSHAKING) {
            self.record_read_error(state, ErrorKind::UnexpectedEof.into());
        } else if received.is_eof {
            state.reader.record_eof(state.writer.is_open());
            self.schedule();
        }
        if let Some(cold) = state.cold.as_mut().filter(|cold| cold.input_allowance > 0) {
            cold.input_allowance = cold.input_allowance.saturating_sub(received.socket_bytes);
            if cold.input_allowance == 0 {
                state.reader.discard_new_input();
            }
            self.schedule();
        }
    }

    #[cold]
    fn record_read_error(&self, state: &mut State, error: io::Error) {
        if error.kind() != ErrorKind::UnexpectedEof || self.has_flag(Flags::HANDSHAKING) {
            self.record_io_error(state, error);
        } else if !state.reader.is_closing() {
            // TLS input ended without `close_notify`. It may be truncated, but output can continue.
            state.cold().cause.get_or_insert(CloseCause::Io(error));
            if !state.is_stream() {
                self.replace_flag(Flags::CLOSE_AFTER_REPLIES, true);
            }
        }
        state.reader.record_error();
        self.schedule();
    }

    /// Delivers the input and the EOF that were buffered during a pause or a TLS handshake.
    pub(super) fn deliver_buffered_input(&self, event_loop: &EventLoop) {
        let mut state = self.state();
        if state.reader.take_delivery() && state.has_buffered_input() {
            let input = state.take_input();
            drop(state);
            self.deliver_input(event_loop, input);
        } else {
            drop(state);
        }
        self.deliver_eof(event_loop);
    }

    /// Calls `on_message`, and stores the input that it leaves.
    #[inline]
    fn deliver_input(&self, event_loop: &EventLoop, mut input: Input) {
        let offered_len = input.bytes.len();
        let succeeded = self.call_replying_handler(event_loop, |handler| {
            handler.on_message(self, &mut input.bytes)
        });
        let mut state = self.state();
        if state.reader.is_closing() {
            input.bytes.clear();
        }
        let unconsumed_len = input.bytes.len();
        self.store_input(&mut state, input);
        if state.buffered_output_bytes() >= EAGER_FLUSH_BYTES {
            self.flush(&mut state);
        }
        if unconsumed_len == 0 && !state.writer.is_blocked() {
            return;
        }
        if !succeeded && unconsumed_len < offered_len {
            // A refused send made the handler return before it reached the later messages.
            state.reader.request_delivery();
            self.schedule();
        }
        drop(state);
        let limit = self.settings().input_limit;
        if unconsumed_len > limit {
            self.flush_and_terminate(CloseCause::InputLimit(limit));
        }
        self.enforce_memory_limit();
    }

    #[inline]
    fn deliver_eof(&self, event_loop: &EventLoop) {
        let mut state = self.state();
        if state.reader.is_eof_due() && self.reads_on_event(&state) && state.reader.take_eof() {
            let mut input = state.take_input();
            drop(state);
            self.call_handler(event_loop, |handler| handler.on_eof(self, &mut input.bytes));
            self.update_memory_usage(&mut self.state());
        }
    }

    #[inline]
    fn store_input(&self, state: &mut State, input: Input) {
        if let Some(unconsumed) = self.driver().read_buffers().reclaim(input) {
            state.cold().input = Some(unconsumed);
        }
        if state.cold.is_some() {
            self.update_memory_usage(state);
        }
    }

    /// Completes a successful TLS handshake. Input that arrived with it follows `on_connect`.
    fn finish_handshake(&self, event_loop: &EventLoop, state: &mut State) {
        self.replace_flag(Flags::HANDSHAKING, false);
        self.replace_flag(Flags::CONNECT_DUE, true);
        state.reader.request_delivery();
        state.cold().handshake_timer.take().map(|timer| event_loop.cancel(timer));
        self.schedule();
    }

    /// The callback of the handshake timer.
    pub(super) fn expire_handshake(&self, event_loop: &EventLoop) {
        self.state().cold().handshake_timer = None;
        // The peer's last message may have arrived while the loop was stalled.
        if self.can_read_now(&self.state()) {
            self.read_and_deliver(event_loop);
        }
        if self.has_flag(Flags::HANDSHAKING) {
            self.terminate(CloseCause::HandshakeTimeout(self.settings().handshake_timeout));
        }
    }

    /// Waits until `on_connect` has been called.
    ///
    /// # Errors
    ///
    /// The close cause, if the TLS handshake failed.
    pub(crate) async fn wait_for_connect(&self) -> io::Result<()> {
        while self.has_flag(Flags::HANDSHAKING | Flags::CONNECT_DUE) {
            if self.has_flag(Flags::FINALIZED) {
                let cause = self.state().cause().map_or(CloseCause::Dropped, CloseCause::duplicate);
                return Err(cause.into());
            }
            self.wait_for_event(|waiters| &waiters.connected).await;
        }
        Ok(())
    }
}
