//! One direction of a relay.

use std::io::{self, ErrorKind};
use std::mem;
use std::ops::Range;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_io::{AsyncRead, AsyncWrite};

use super::pool::Pool;
use crate::net::{StdStream, StreamSocket};
use crate::sys::socket;
use crate::sys::splice::SplicePipe;
use crate::sys::stream::get_receive_queue_len;

/// After a read of this size, the next one uses `splice`. Below it, copying takes less time than
/// the additional system calls.
const SPLICE_THRESHOLD: usize = 16 << 10;

/// The maximum number of chunks in one poll, after which the opposite direction and other tasks run.
const MAX_CHUNKS_PER_POLL: usize = 4;

/// Identifies the socket that failed.
pub(super) enum TransferError {
    Source(io::Error),
    Destination(io::Error),
}

/// Data that has been read from the source and not yet written to the destination.
enum Chunk {
    Buffer(Vec<u8>, Range<usize>),
    Pipe(SplicePipe),
}

pub(super) struct Direction<'a, S: StdStream, D: StdStream> {
    source: &'a StreamSocket<S>,
    destination: &'a StreamSocket<D>,
    pool: &'a Pool,
    chunk: Option<Chunk>,
    last_read_len: usize,
    written_bytes: u64,
    /// Whether the source has returned EOF or an error, or the destination an error.
    is_finished: bool,
}

impl<'a, S: StdStream, D: StdStream> Direction<'a, S, D> {
    pub(super) fn new(
        source: &'a StreamSocket<S>,
        destination: &'a StreamSocket<D>,
        pool: &'a Pool,
    ) -> Self {
        Self {
            source,
            destination,
            pool,
            chunk: None,
            last_read_len: 0,
            written_bytes: 0,
            is_finished: false,
        }
    }

    pub(super) fn destination(&self) -> &'a StreamSocket<D> {
        self.destination
    }

    pub(super) fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    pub(super) fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Whether a pending `poll_transfer` waits for the source, and so would detect its reset.
    pub(super) fn is_reading(&self) -> bool {
        !self.is_finished && self.chunk.is_none()
    }

    /// Transfers data until EOF or an error, and returns `Ok` on every later call. At EOF it shuts
    /// down the destination's write direction if `forward_eof` is true.
    pub(super) fn poll_transfer(
        &mut self,
        cx: &mut Context<'_>,
        forward_eof: bool,
    ) -> Poll<Result<(), TransferError>> {
        if self.is_finished {
            return Poll::Ready(Ok(()));
        }
        let result = ready!(self.poll_until_eof(cx));
        self.is_finished = true;
        self.release_chunk();
        result?;
        if forward_eof {
            socket::shutdown_write(self.destination).map_err(TransferError::Destination)?;
        }
        Poll::Ready(Ok(()))
    }

    /// Reads and drops the source's input, after the destination has failed.
    pub(super) fn discard_input(&mut self, cx: &mut Context<'_>) {
        self.release_chunk();
        for _ in 0..MAX_CHUNKS_PER_POLL {
            let result = self.poll_fill_buffer(cx);
            self.release_chunk();
            if !matches!(result, Poll::Ready(Ok(1..))) {
                return;
            }
        }
        cx.waker().wake_by_ref();
    }

    fn poll_until_eof(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransferError>> {
        for _ in 0..MAX_CHUNKS_PER_POLL {
            if self.chunk.is_none() {
                self.last_read_len = ready!(self.poll_fill(cx)).map_err(TransferError::Source)?;
                if self.last_read_len == 0 {
                    return Poll::Ready(Ok(()));
                }
            }
            ready!(self.poll_flush(cx)).map_err(TransferError::Destination)?;
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Reads the next chunk, and returns its length: 0 at EOF.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let can_splice = self.source.kind.is_byte_stream && self.destination.kind.is_byte_stream;
        if self.last_read_len >= SPLICE_THRESHOLD && can_splice {
            let source = self.source;
            let len = ready!(source.channel.poll_read_with(cx, |_| self.fill_pipe()))?;
            if len > 0 {
                return Poll::Ready(Ok(len));
            }
        }
        self.poll_fill_buffer(cx)
    }

    /// Returns 0 if nothing was spliced. Only `recv` can then distinguish EOF from `WouldBlock`.
    fn fill_pipe(&mut self) -> io::Result<usize> {
        let Some(mut pipe) = self.pool.acquire_pipe() else { return Ok(0) };
        let result = pipe.fill_from(self.source);
        match result {
            Ok(1..) => self.chunk = Some(Chunk::Pipe(pipe)),
            _ => self.pool.release_pipe(pipe),
        }
        result
            .or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
    }

    fn poll_fill_buffer(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut min_len = 0;
        if !self.source.kind.is_byte_stream {
            // A read discards the part of a message that does not fit.
            ready!(self.source.poll_peek(cx, &mut [0]))?;
            min_len = get_receive_queue_len(self.source.as_fd());
        }
        let mut buffer = self.pool.acquire_buffer(min_len);
        let result = Pin::new(&mut self.source).poll_read(cx, &mut buffer);
        match result {
            Poll::Ready(Ok(len @ 1..)) => self.chunk = Some(Chunk::Buffer(buffer, 0..len)),
            _ => self.pool.release_buffer(buffer),
        }
        result
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.chunk {
            Some(Chunk::Pipe(pipe)) => {
                let initial_len = pipe.len();
                let result = self.destination.channel.poll_write_with(cx, |fd| pipe.drain_to(fd));
                self.written_bytes += (initial_len - pipe.len()) as u64;
                ready!(result)?;
            }
            Some(Chunk::Buffer(buffer, range)) => {
                while range.start < range.end {
                    let unwritten = &buffer[range.clone()];
                    let Poll::Ready(len) =
                        Pin::new(&mut self.destination).poll_write(cx, unwritten)?
                    else {
                        // A blocked direction keeps only its unwritten bytes.
                        if unwritten.len() < buffer.len() {
                            let remainder = unwritten.to_vec();
                            *range = 0..remainder.len();
                            self.pool.release_buffer(mem::replace(buffer, remainder));
                        }
                        return Poll::Pending;
                    };
                    range.start += len;
                    self.written_bytes += len as u64;
                }
            }
            None => {}
        }
        self.release_chunk();
        Poll::Ready(Ok(()))
    }

    fn release_chunk(&mut self) {
        match self.chunk.take() {
            Some(Chunk::Buffer(buffer, _)) => self.pool.release_buffer(buffer),
            Some(Chunk::Pipe(pipe)) => self.pool.release_pipe(pipe),
            None => {}
        }
    }
}

impl<S: StdStream, D: StdStream> Drop for Direction<'_, S, D> {
    fn drop(&mut self) {
        let has_unread_input = || get_receive_queue_len(self.source.as_fd()) > 0;
        let is_incomplete = !self.is_finished && (self.chunk.is_some() || has_unread_input());
        // A forked child shares the socket's options with its parent.
        if is_incomplete && !self.pool.is_inherited() {
            // Data is undelivered, so closing the destination must not look like a complete stream.
            let _ = socket::set_linger(self.destination, Some(Duration::ZERO));
            self.release_chunk();
        }
    }
}
