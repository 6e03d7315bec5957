//! Reads, writes and seeks at the file position, one at a time.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use super::handle::{Handle, MAX_INLINE_READ, retry_interrupted};
use crate::sys::file::{self as sys, ReadMode};
use crate::task::{Unblock, budget};

/// The most bytes that one job transfers, which bounds its buffer.
const MAX_JOB_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Cursor {
    /// A running job owns the state, and returns it.
    job: Option<Unblock<State>>,
    state: State,
    /// Whether the last job is a write.
    is_writing: bool,
    /// The handle's `write_count` when the last job started.
    write_count: usize,
    /// The tasks that wait for `job`, by `Direction`. The halves of a split file have one each.
    wakers: [Option<Waker>; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Read,
    Write,
}

struct WakerPair([Waker; 2]);

impl Wake for WakerPair {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(Waker::wake_by_ref);
    }
}

#[derive(Default)]
struct State {
    /// Bytes that a job read and the caller has not received. The kernel's position is past them.
    unread: VecDeque<u8>,
    /// The result of a read or a seek, until it is returned or another operation starts.
    outcome: Option<Outcome>,
    /// The bytes that a job wrote, until the write is repeated or the position moves; or its error,
    /// until a write or a flush returns that.
    written: Option<io::Result<Vec<u8>>>,
}

/// A caller may abandon a pending operation and start another, so a result identifies its request.
enum Outcome {
    /// EOF or an error.
    Read(io::Result<usize>),
    Seek(SeekFrom, io::Result<u64>),
}

impl State {
    /// Moves the kernel's position back to the caller's. If that fails, it keeps the bytes.
    fn rewind_unread(&mut self, mut file: &File) -> io::Result<()> {
        if !self.unread.is_empty() {
            file.seek_relative(-(self.unread.len() as i64))?;
            self.unread = VecDeque::new();
        }
        Ok(())
    }

    /// Once the position has moved, a write of the same bytes is not a retry.
    fn discard_written_bytes(&mut self) {
        self.written.take_if(|result| result.is_ok());
    }

    fn take_write_error(&mut self) -> io::Result<()> {
        self.written.take_if(|result| result.is_err()).transpose().map(drop)
    }

    fn seek_file(&mut self, mut file: &File, position: SeekFrom) -> io::Result<u64> {
        self.discard_written_bytes();
        self.rewind_unread(file)?;
        file.seek(position)
    }
}

impl Cursor {
    pub(super) fn poll_read(
        &mut self,
        handle: &Arc<Handle>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if buf.is_empty() {
            return budget::poll_spend(cx, self).map(|()| Ok(0));
        }
        loop {
            ready!(self.poll_job(cx, Direction::Read));
            if let Some(Outcome::Read(result)) = self.state.outcome.take()
                && !self.is_stale(handle)
            {
                return Poll::Ready(result);
            }
            if !self.state.unread.is_empty() && !self.is_stale(handle) {
                self.state.discard_written_bytes();
                let result = self.state.unread.read(buf);
                if self.state.unread.is_empty() {
                    self.state.unread = VecDeque::new();
                }
                return Poll::Ready(result);
            }
            let len = buf.len().min(MAX_INLINE_READ);
            if self.state.unread.is_empty()
                && let Some(count) =
                    sys::read_cached(handle.file(), handle.mode(), &mut buf[..len], None)
            {
                if count > 0 {
                    self.state.discard_written_bytes();
                }
                return Poll::Ready(Ok(count));
            }
            let len = buf.len().min(MAX_JOB_BYTES);
            self.start_job(handle, Direction::Read, move |state, mut file| {
                if state.rewind_unread(file).is_err() {
                    return;
                }
                let mut bytes = vec![0; len];
                match retry_interrupted(|| file.read(&mut bytes)) {
                    Ok(count @ 1..) => {
                        bytes.truncate(count);
                        state.unread = bytes.into();
                    }
                    result => state.outcome = Some(Outcome::Read(result)),
                }
            });
        }
    }

    pub(super) fn poll_write(
        &mut self,
        handle: &Arc<Handle>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if buf.is_empty() {
            return budget::poll_spend(cx, self).map(|()| Ok(0));
        }
        loop {
            ready!(self.poll_job(cx, Direction::Write));
            self.state.outcome = None;
            match self.state.written.take() {
                Some(Ok(bytes)) if !buf.starts_with(&bytes) => {}
                Some(result) => return Poll::Ready(result.map(|bytes| bytes.len())),
                None => {}
            }
            let mut bytes = buf[..buf.len().min(MAX_JOB_BYTES)].to_vec();
            self.start_job(handle, Direction::Write, move |state, mut file| {
                // A device may report its position and yet refuse to seek.
                let _ = state.rewind_unread(file);
                let result = retry_interrupted(|| file.write(&bytes)).map(|count| {
                    bytes.truncate(count);
                    bytes
                });
                state.written = Some(result);
            });
        }
    }

    /// Waits for a cancelled write, and returns its error.
    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_writing {
            ready!(self.poll_job(cx, Direction::Write));
        }
        Poll::Ready(self.state.take_write_error())
    }

    pub(super) fn poll_seek(
        &mut self,
        handle: &Arc<Handle>,
        cx: &mut Context<'_>,
        position: SeekFrom,
    ) -> Poll<io::Result<u64>> {
        loop {
            ready!(self.poll_job(cx, Direction::Read));
            if let Some(Outcome::Seek(requested, result)) = self.state.outcome.take()
                && requested == position
                && !(matches!(position, SeekFrom::End(_)) && self.is_stale(handle))
            {
                return Poll::Ready(result);
            }
            if handle.mode() != ReadMode::Blocking {
                return Poll::Ready(self.state.seek_file(handle.file(), position));
            }
            self.start_job(handle, Direction::Read, move |state, file| {
                state.outcome = Some(Outcome::Seek(position, state.seek_file(file, position)));
            });
        }
    }

    /// Waits for an abandoned job, and leaves the kernel's position at the caller's.
    pub(super) async fn finish(mut self, handle: &Arc<Handle>) -> io::Result<()> {
        std::future::poll_fn(|cx| self.poll_job(cx, Direction::Write)).await;
        self.state.take_write_error()?;
        if self.state.unread.is_empty() && !handle.has_detached_write() {
            return Ok(());
        }
        handle.start_job(move |file| self.state.rewind_unread(file)).await
    }

    /// Whether `write_at` or `set_len` may have changed what the last job observed.
    fn is_stale(&self, handle: &Handle) -> bool {
        handle.is_seekable() && self.write_count != handle.write_count()
    }

    /// Waits until no job is running, and spends one unit of budget.
    #[inline]
    fn poll_job(&mut self, cx: &mut Context<'_>, direction: Direction) -> Poll<()> {
        let Some(job) = &mut self.job else { return budget::poll_spend(cx, self) };
        self.wakers[direction as usize] = Some(cx.waker().clone());
        let waker = match &self.wakers {
            [Some(reader), Some(writer)] if !reader.will_wake(writer) => {
                &Waker::from(Arc::new(WakerPair([reader.clone(), writer.clone()])))
            }
            _ => cx.waker(),
        };
        self.state = ready!(Pin::new(job).poll(&mut Context::from_waker(waker)));
        self.job = None;
        self.wakers[direction as usize] = None;
        if let Some(other) = self.wakers.iter_mut().find_map(Option::take) {
            other.wake();
            // The writer goes first, or a reader at EOF could start one job after another.
            if direction == Direction::Read {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }

    fn start_job(
        &mut self,
        handle: &Arc<Handle>,
        direction: Direction,
        job: impl FnOnce(&mut State, &File) + Send + 'static,
    ) {
        let mut state = mem::take(&mut self.state);
        let job = move |file: &File| {
            job(&mut state, file);
            state
        };
        self.is_writing = direction == Direction::Write;
        self.job = Some(if self.is_writing {
            // `poll_write` cannot observe its cancellation, so the write is detached at once.
            handle.start_write(job).0
        } else {
            handle.start_job(job)
        });
        self.write_count = handle.write_count();
    }
}
