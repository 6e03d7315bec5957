//! The output path: from a send, through the queue, to the socket.

use std::cell::RefMut;
use std::fs::File;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytes::Bytes;

use super::cause::{make_lost_output_error, make_send_error};
use super::output::{MAX_FLUSH_BYTES, Output, Segment};
use super::state::State;
use super::{CloseCause, Connection};
use crate::task::budget;

/// An iteration's first send of this size is written directly, which saves a copy.
pub(super) const WRITE_THROUGH_BYTES: usize = 8 << 10;
/// This much output gains nothing from further batching.
const MAX_BATCH_BYTES: usize = 128 << 10;

impl Connection {
    /// Sends a copy of `data`, after all earlier output. It never blocks: what the socket cannot
    /// take is queued.
    ///
    /// Small sends are cheap, because those of one iteration leave in one system call.
    ///
    /// # Errors
    ///
    /// `BrokenPipe` if the connection is not [open](Self::is_open), or if it exceeds the output
    /// limit or the server's memory limit, which resets it.
    #[inline]
    pub fn send(&self, data: impl AsRef<[u8]>) -> io::Result<()> {
        let data = data.as_ref();
        if self.try_extend_batch(data, MAX_BATCH_BYTES) { Ok(()) } else { self.send_slice(data) }
    }

    /// Like [`send`](Self::send), but queues `data` itself, so that many connections can share it.
    ///
    /// A small `data` that has to wait for the peer is copied, once for all connections, so that it
    /// does not retain a large buffer of which it is a slice.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    pub fn send_bytes(&self, data: impl Into<Bytes>) -> io::Result<()> {
        self.send_segment(Segment::External(data.into()))
    }

    /// Sends `range` of a regular file, `..` for all of it, in order with the other output. The
    /// file's position is neither used nor changed, and data that is appended later is not sent.
    ///
    /// A range of up to 16 KiB, or of a file with no reliable size, as in `/proc`, is copied at once.
    /// A larger range is read on the loop's thread as the peer accepts it, by `sendfile` on Linux
    /// without TLS. The socket then refers to the file's pages until the peer has received them,
    /// which can be after [`drained`](Self::drained). So replace such a file by renaming another
    /// over it: the peer can see a modification in place, and truncation can reset the connection.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `file` is not a regular file, or does not contain `range`. `FileTooLarge`
    /// if it has no reliable size and exceeds 16 MiB. The OS error if it cannot be read. The
    /// connection stays open after each of these.
    ///
    /// Otherwise as for [`send`](Self::send). Each queued file counts as 128 KiB of the output limit.
    pub fn send_file(
        &self,
        file: impl Into<Arc<File>>,
        range: impl RangeBounds<u64>,
    ) -> io::Result<()> {
        self.send_segment(Segment::from_file(file.into(), range)?)
    }

    /// The number of accepted bytes that have not been written to the socket, including files.
    #[inline]
    pub fn queued_bytes(&self) -> u64 {
        self.apply_remote_commands();
        self.state().queued_bytes()
    }

    /// Waits until all output has been written to the socket. A task that produces a long stream
    /// awaits this between sends, for back-pressure.
    ///
    /// # Errors
    ///
    /// `BrokenPipe` if the connection has failed or closed with output unsent.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn drained(&self) -> io::Result<()> {
        budget::consume_budget().await;
        if self.queued_bytes() > 0 {
            self.wait_for_event(|waiters| &waiters.drained).await;
        }
        let state = self.state();
        if state.writer.has_lost_output() {
            Err(make_lost_output_error(state.cause()))
        } else {
            Ok(())
        }
    }

    /// Appends a small `data` to this iteration's batch, if there is one and it stays within
    /// `max_batch_bytes`. A queue that is not blocked is always scheduled, so nothing else is needed.
    #[inline]
    pub(super) fn try_extend_batch(&self, data: &[u8], max_batch_bytes: usize) -> bool {
        let state = &mut *self.state();
        let is_batching =
            state.writer.is_open() && !state.writer.is_blocked() && state.mailbox().is_none();
        let max_bytes = max_batch_bytes.min(self.settings().output_limit);
        is_batching
            && state.output.as_mut().is_some_and(|output| output.try_extend(data, max_bytes))
    }

    #[inline(never)]
    fn send_slice(&self, data: &[u8]) -> io::Result<()> {
        let mut state = self.check_sendable()?;
        if data.is_empty() {
            return Ok(());
        }
        self.queue_slice(&mut state, data);
        self.finish_send(state)
    }

    fn send_segment(&self, segment: Segment) -> io::Result<()> {
        let is_blocked = self.state().writer.is_blocked();
        if let Some(data) = segment.as_copyable(is_blocked) {
            return self.send_slice(data);
        }
        let mut state = self.check_sendable()?;
        self.get_output(&mut state).push(segment);
        self.finish_send(state)
    }

    /// Returns the state if a send may proceed.
    #[inline]
    fn check_sendable(&self) -> io::Result<RefMut<'_, State>> {
        let state = self.state();
        if state.writer.is_open() && state.mailbox().is_none() && !self.exceeds_output_limit(&state)
        {
            return Ok(state);
        }
        drop(state);
        self.check_sendable_slow()
    }

    #[inline(never)]
    fn check_sendable_slow(&self) -> io::Result<RefMut<'_, State>> {
        self.apply_remote_commands();
        let mut state = self.state();
        if state.writer.is_open() && self.exceeds_output_limit(&state) {
            // Output that only waits for the end of the iteration is not a backlog.
            self.force_flush(&mut state);
            if self.exceeds_output_limit(&state) {
                drop(state);
                self.terminate(CloseCause::OutputLimit(self.settings().output_limit));
                state = self.state();
            }
        }
        if state.writer.is_open() { Ok(state) } else { Err(make_send_error(state.cause())) }
    }

    #[inline]
    fn exceeds_output_limit(&self, state: &State) -> bool {
        state.output.as_ref().is_some_and(|output| output.backlog() > self.settings().output_limit)
    }

    /// Writes or queues `data`, which must not be empty. `finish_send` must follow.
    #[inline]
    pub(super) fn queue_slice(&self, state: &mut State, mut data: &[u8]) {
        if data.len() >= WRITE_THROUGH_BYTES
            && (!state.writer.is_completion_due() || data.len() >= MAX_BATCH_BYTES)
        {
            data = &data[self.write_through(state, data)..];
            if data.is_empty() || !state.writer.is_open() {
                return;
            }
        }
        self.get_output(state).copy(data);
    }

    #[inline]
    pub(super) fn finish_send<'a>(&'a self, mut state: RefMut<'a, State>) -> io::Result<()> {
        self.schedule();
        if state.writer.is_open() {
            state.writer.record_send();
            if state.buffered_output_bytes() < MAX_BATCH_BYTES && state.mailbox().is_none() {
                return Ok(());
            }
        }
        self.finish_send_slow(state)
    }

    #[inline(never)]
    fn finish_send_slow<'a>(&'a self, mut state: RefMut<'a, State>) -> io::Result<()> {
        if state.buffered_output_bytes() >= MAX_BATCH_BYTES {
            self.flush(&mut state);
            drop(state);
            self.driver().drop_released_segments();
            self.enforce_memory_limit();
            state = self.state();
        }
        state.publish_queue_size();
        if state.writer.is_stopped() { Err(make_send_error(state.cause())) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn get_output<'a>(&self, state: &'a mut State) -> &'a mut Output {
        state.output.get_or_insert_with(|| self.driver().output_pool().take())
    }

    /// Writes the queue and then `data`. Returns the number of bytes of `data` that were accepted.
    fn write_through(&self, state: &mut State, data: &[u8]) -> usize {
        self.flush(state);
        let can_write = state.writer.can_write();
        let Some(mut transport) = state.transport().filter(|_| can_write) else { return 0 };
        let result = transport.send(&data[..data.len().min(MAX_FLUSH_BYTES)]);
        let is_complete = result.as_ref().is_ok_and(|&sent| sent == data.len());
        let is_blocked = !is_complete || transport.has_pending_records();
        self.record_write(state, result, is_blocked)
    }

    /// Writes as much of the queue as the socket takes. The connection must be scheduled.
    #[inline]
    pub(super) fn flush(&self, state: &mut State) {
        if state.writer.can_write()
            && let (Some(mut transport), output) = state.transport_and_output()
        {
            match output {
                Some(output) => {
                    let result =
                        output.write_to(&mut transport, &mut self.driver().released_segments());
                    let is_blocked = output.len() > 0 || transport.has_pending_records();
                    let sent = self.record_write(state, result, is_blocked);
                    if let Some(output) = state.output.take_if(|output| output.len() == 0) {
                        self.driver().output_pool().recycle(output, sent);
                    }
                }
                None if transport.has_pending_records() => {
                    let result = transport.flush_records();
                    let is_blocked = transport.has_pending_records();
                    self.record_write(state, result, is_blocked);
                }
                None => {}
            }
        }
        if state.output.is_some() || state.cold.as_ref().is_some_and(|cold| !cold.is_idle_stream())
        {
            self.account_for_backlog(state);
        }
    }

    /// Accounts for the output that remains after a flush, and for the input beside it.
    #[inline(never)]
    fn account_for_backlog(&self, state: &mut State) {
        if let Some(output) = &mut state.output {
            output.share_segments(
                self.set().shared_buffers(),
                &mut self.driver().released_segments(),
            );
            output.record_flush(self.settings().high_water);
        }
        state.publish_queue_size();
        self.update_memory_usage(state);
    }

    /// Flushes without waiting for a writable event, which requires much free space in the socket.
    pub(super) fn force_flush(&self, state: &mut State) {
        state.writer.set_blocked(false);
        self.flush(state);
        self.schedule();
    }

    /// Returns the number of bytes written.
    #[inline]
    fn record_write(
        &self,
        state: &mut State,
        result: io::Result<usize>,
        is_blocked: bool,
    ) -> usize {
        state.writer.set_blocked(is_blocked);
        match result {
            Ok(0) => 0,
            Ok(sent) => {
                state.writer.set_kernel_may_hold_output(true);
                self.record_progress(state);
                sent
            }
            Err(error) => {
                self.record_io_error(state, error);
                0
            }
        }
    }
}
