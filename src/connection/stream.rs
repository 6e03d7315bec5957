//! A connection as an async byte stream.
//!
//! The task reads the socket itself, so back-pressure needs no buffer, and the data is still in the
//! CPU cache when it is consumed. Writes use the connection's output queue.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem};

use futures_io::{AsyncBufRead, AsyncRead, AsyncWrite};

use super::cause::{make_lost_output_error, make_send_error};
use super::input::Input;
use super::memory::MemoryUsage;
use super::send::WRITE_THROUGH_BYTES;
use super::state::State;
use super::{CloseCause, Connection};
use crate::EventLoop;
use crate::task::budget;

/// The maximum that one write accepts, which bounds the queue's excess over the high-water mark.
const MAX_WRITE_BYTES: usize = 256 << 10;
/// Writes spend no budget while the queue is shorter than this, so that a yield does not split a
/// batch of small replies.
const UNBUDGETED_BYTES: usize = 16 << 10;

/// A connection of [`serve_async`](crate::tcp::ServerBuilder::serve_async), as a buffered byte
/// stream over TCP, a Unix socket or TLS. It also implements hyper's I/O traits.
///
/// - An idle stream holds no buffer.
/// - The small writes of one iteration leave in one system call at its end, without a flush. A write
///   waits while the queue is above the high-water mark.
/// - `flush` waits only while the socket is full, so that it does not defeat batching. To wait until
///   the socket has every byte, await [`Connection::drained`].
/// - `close` shuts down the write half. Dropping the stream [closes](Connection::close) the
///   connection gracefully.
/// - A read returns zero only after a clean EOF, or after [`Connection::close`]. After a reset, a
///   timeout or a TLS EOF without `close_notify`, it returns the [cause](CloseCause).
///
/// ```
/// use futures::{AsyncBufReadExt, AsyncWriteExt};
/// use handbell::tcp::{Stream, TcpServer};
///
/// async fn echo_lines(mut stream: Stream) -> std::io::Result<()> {
///     let mut line = String::new();
///     while stream.read_line(&mut line).await? > 0 {
///         stream.write_all(line.as_bytes()).await?;
///         line.clear();
///     }
///     Ok(())
/// }
///
/// # let _event_loop = handbell::EventLoop::new()?;
/// let server = TcpServer::bind("127.0.0.1:0")?.serve_async(echo_lines)?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Cancel safety
///
/// A single read or write is cancel-safe.
pub struct Stream {
    conn: Connection,
    input: Input,
    /// The consumed bytes at the start of `input`, which is empty once all are consumed.
    consumed_len: usize,
}

/// The part of a stream that the engine accesses.
#[derive(Default)]
pub(super) struct StreamState {
    read_waker: Option<Waker>,
    write_waker: Option<Waker>,
    /// The size of the stream's input buffer.
    buffer_bytes: u32,
    /// An event has arrived since the last short read.
    is_readable: bool,
    is_shutting_down: bool,
    /// The connection was not closing until the stream was dropped.
    is_closed_by_drop: bool,
}

impl StreamState {
    /// Records a readable event. Returns the reader's waker, unless the previous event is unused.
    #[inline]
    pub(super) fn record_readable(&mut self) -> Option<Waker> {
        let was_readable = mem::replace(&mut self.is_readable, true);
        (!was_readable).then(|| self.read_waker.take().unwrap_or_else(|| Waker::noop().clone()))
    }

    #[inline]
    pub(super) fn is_readable(&self) -> bool {
        self.is_readable
    }

    pub(super) fn is_closed_by_drop(&self) -> bool {
        self.is_closed_by_drop
    }

    /// Whether a task is waiting for input.
    pub(super) fn is_reading(&self) -> bool {
        self.read_waker.is_some()
    }

    #[inline]
    pub(super) fn buffer_bytes(&self) -> usize {
        self.buffer_bytes as usize
    }
}

impl Connection {
    /// Takes the wakers of a stream's reader and writer, if they can proceed.
    #[inline]
    pub(super) fn take_stream_wakers(&self, state: &mut State) -> [Option<Waker>; 2] {
        let (reader, is_failed) = (&state.reader, state.writer.is_stopped());
        let is_ended = reader.is_discarding() || !reader.is_open() && !reader.is_paused();
        let is_paused = reader.is_paused();
        let can_write = state.queued_bytes() <= self.settings().high_water;
        let Some(stream) = state.stream() else { return [None, None] };
        let can_read = is_ended || !is_paused && (stream.is_readable || is_failed);
        [stream.read_waker.take_if(|_| can_read), stream.write_waker.take_if(|_| can_write)]
    }

    /// Completes the futures of `Stream::wait_for_shutdown`.
    pub(super) fn notify_stream_of_shutdown(&self) {
        let mut state = self.state();
        if let Some(stream) = state.stream() {
            // The task must find a request that has arrived, even if no poll has reported it yet.
            (stream.is_shutting_down, stream.is_readable) = (true, true);
        }
        let waiters = state.waiters();
        drop(state);
        waiters.inspect(|waiters| waiters.shutdown.notify_all());
    }

    /// Stores the task's waker in the slot that `select` returns.
    #[inline]
    fn register_waker<T>(
        &self,
        cx: &Context<'_>,
        select: impl FnOnce(&mut StreamState) -> &mut Option<Waker>,
    ) -> Poll<T> {
        // Declared first, so that the previous waker is dropped after the borrow ends.
        let mut waker = Some(cx.waker().clone());
        if let Some(stream) = self.state().stream() {
            mem::swap(select(stream), &mut waker);
        }
        Poll::Pending
    }
}

impl Stream {
    /// Takes over the reading of `conn`, with any input that arrived during its TLS handshake.
    pub(super) fn new(conn: &Connection) -> Self {
        let state = &mut *conn.state();
        state.cold().stream = Some(StreamState::default());
        Self { conn: conn.clone_untracked(), input: state.take_input(), consumed_len: 0 }
    }

    /// The underlying connection, for its addresses and options, `send_bytes`, `send_file`, or a
    /// handle for another task or thread. Its sends are ordered with the stream's writes.
    pub fn connection(&self) -> &Connection {
        &self.conn
    }

    /// Waits until the server begins to [shut down](crate::tcp::TcpServer::shutdown), or the
    /// connection has closed. The task should then finish its current request and return; it is
    /// cancelled when the shutdown's timeout elapses.
    ///
    /// The future does not borrow the stream, so it can be awaited beside a read.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub fn wait_for_shutdown(&self) -> impl Future<Output = ()> + use<> {
        let conn = self.conn.clone_untracked();
        async move {
            let is_shutting_down =
                conn.state().stream().is_some_and(|stream| stream.is_shutting_down);
            if is_shutting_down || conn.is_closed() {
                budget::consume_budget().await;
            } else {
                conn.wait_for_event(|waiters| &waiters.shutdown).await;
            }
        }
    }

    /// Passes up to `max_len` bytes of input to `copy`, and consumes them. Zero bytes is EOF.
    #[inline]
    pub(crate) fn poll_read_with(
        &mut self,
        cx: &mut Context<'_>,
        max_len: usize,
        copy: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<usize>> {
        if self.input.bytes.is_empty() && max_len > 0 {
            ready!(self.poll_receive(cx, max_len))?;
        }
        let len = max_len.min(self.unconsumed().len());
        copy(&self.unconsumed()[..len]);
        self.consume_input(len);
        Poll::Ready(Ok(len))
    }

    /// Refills the empty input buffer, unless the stream is at EOF.
    fn poll_receive(&mut self, cx: &mut Context<'_>, read_len: usize) -> Poll<io::Result<()>> {
        let conn = &self.conn;
        loop {
            let mut state = conn.state();
            let is_ended = state.reader.is_discarding() || !state.reader.is_open();
            let is_readable =
                state.writer.is_stopped() || state.stream().is_some_and(|s| s.is_readable);
            if !(is_ended || is_readable)
                || state.reader.is_paused() && !state.reader.is_discarding()
            {
                drop(state);
                return conn.register_waker(cx, |stream| &mut stream.read_waker);
            }
            drop(state);
            ready!(budget::poll_spend(cx, conn));
            let state = &mut *conn.state();
            if is_ended {
                if state.reader.take_eof() {
                    conn.schedule();
                }
                return Poll::Ready(
                    state.cause().map_or(Ok(()), |cause| Err(cause.duplicate().into())),
                );
            }
            let is_short = EventLoop::with_current(|event_loop| {
                conn.read(event_loop, state, &mut self.input, read_len)
            });
            let is_retained = self.input.bytes.len() > read_len;
            if let Some(stream) = state.stream() {
                stream.is_readable = !is_short;
                stream.buffer_bytes =
                    if is_retained { self.input.allocated_bytes() as u32 } else { 0 };
            }
            // The flush phase charges the buffer, restores the interest, or finishes a failed socket.
            if is_retained || !state.reader.needs_events() || state.writer.is_stopped() {
                conn.schedule();
            }
            if !self.input.bytes.is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }

    #[inline]
    fn unconsumed(&self) -> &[u8] {
        &self.input.bytes[self.consumed_len..]
    }

    #[inline]
    fn consume_input(&mut self, len: usize) {
        if len < self.unconsumed().len() {
            self.consumed_len += len;
        } else if !self.input.bytes.is_empty() {
            self.release_input();
        }
    }

    /// Returns the input buffer to the loop.
    fn release_input(&mut self) {
        self.input.bytes.clear();
        self.consumed_len = 0;
        self.conn.driver().read_buffers().reclaim(mem::take(&mut self.input));
        let state = &mut *self.conn.state();
        if state.stream().is_some_and(|stream| mem::take(&mut stream.buffer_bytes) > 0)
            && state.cold().memory != MemoryUsage::NONE
        {
            self.conn.update_memory_usage(state);
        }
    }

    #[inline]
    fn get_unbudgeted_bytes(&self) -> usize {
        UNBUDGETED_BYTES.min(self.conn.settings().high_water as usize)
    }

    #[inline(never)]
    fn poll_send<'a>(
        &self,
        cx: &mut Context<'_>,
        slices: impl Iterator<Item = &'a [u8]>,
    ) -> Poll<io::Result<usize>> {
        let conn = &self.conn;
        conn.apply_remote_commands();
        let mut state = conn.state();
        let queued = state.queued_bytes();
        if queued > conn.settings().high_water && state.writer.is_open() {
            drop(state);
            return conn.register_waker(cx, |stream| &mut stream.write_waker);
        }
        // A completion that is due with an empty queue means that a write bypassed the queue.
        let has_written = queued == 0 && state.writer.is_completion_due();
        if queued >= UNBUDGETED_BYTES as u64 || has_written || !state.writer.is_open() {
            drop(state);
            ready!(budget::poll_spend(cx, &self.input));
            state = conn.state();
        }
        let mut total = 0;
        for slice in slices {
            let slice = &slice[..slice.len().min(MAX_WRITE_BYTES - total)];
            if !state.writer.is_open() {
                return Poll::Ready(Err(make_send_error(state.cause())));
            }
            if !slice.is_empty() {
                conn.queue_slice(&mut state, slice);
                state.writer.record_send();
                total += slice.len();
            }
        }
        Poll::Ready(conn.finish_send(state).map(|()| total))
    }

    /// Completes when `is_done` holds, or with an error if output has been lost.
    #[inline]
    fn poll_output(
        &self,
        cx: &Context<'_>,
        is_done: impl FnOnce(&State) -> bool,
    ) -> Poll<io::Result<()>> {
        let state = self.conn.state();
        if state.writer.has_lost_output() {
            Poll::Ready(Err(make_lost_output_error(state.cause())))
        } else if is_done(&state) {
            Poll::Ready(Ok(()))
        } else {
            drop(state);
            self.conn.register_waker(cx, |stream| &mut stream.write_waker)
        }
    }
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_read_with(cx, buf.len(), |data| buf[..data.len()].copy_from_slice(data))
    }
}

impl AsyncBufRead for Stream {
    #[inline]
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        if this.input.bytes.is_empty() {
            ready!(this.poll_receive(cx, 0))?;
        }
        Poll::Ready(Ok(this.unconsumed()))
    }

    #[inline]
    fn consume(self: Pin<&mut Self>, len: usize) {
        self.get_mut().consume_input(len);
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.conn.try_extend_batch(buf, self.get_unbudgeted_bytes()) {
            return Poll::Ready(Ok(buf.len()));
        }
        self.poll_send(cx, std::iter::once(buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(cx, bufs.iter().map(|buf| &**buf))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.conn.state();
        // A large reply is written while it is still in the CPU cache.
        if state.buffered_output_bytes() >= WRITE_THROUGH_BYTES && state.writer.can_write() {
            self.conn.force_flush(&mut state);
        }
        drop(state);
        self.poll_output(cx, |state| !state.writer.is_blocked())
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.conn.is_open() {
            self.conn.shutdown();
        }
        self.poll_output(cx, |state| state.queued_bytes() == 0)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.release_input();
        let mut state = self.conn.state();
        if state.reader.is_closing() {
            return;
        }
        state.stream().into_iter().for_each(|stream| stream.is_closed_by_drop = true);
        let is_writable = state.writer.is_open();
        drop(state);
        // The owner need not be the connection's own task, whose panic is caught.
        if std::thread::panicking() {
            let message = "the owner of the stream panicked".into();
            self.conn.close_after_failure(CloseCause::HandlerPanicked(message));
        } else if is_writable
            && EventLoop::try_with_current(EventLoop::is_shutting_down) == Some(true)
        {
            // The loop is cancelling the owner, whose output may be incomplete.
            self.conn.flush_and_terminate(CloseCause::Dropped);
        } else {
            self.conn.close();
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("connection", &self.conn)
            .field("buffered_bytes", &self.unconsumed().len())
            .finish()
    }
}
