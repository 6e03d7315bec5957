//! The standard streams.
//!
//! Their file descriptions are shared with the shell and with `println!`, so they must stay blocking.
//! A helper thread could block on them, but then a cancelled read would consume input, and a write
//! would be reported before it had completed. So each operation goes through `FdAccess` instead.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use futures_io::{AsyncRead, AsyncWrite};

use crate::sys::fd::{FdAccess, FileId};
use crate::task::budget;
use crate::{Channel, Interest};

/// The process's standard input, as an [`AsyncRead`]. It may be a terminal, a pipe, a socket or a file.
///
/// It does not read ahead, and uses no thread: a read is cancel-safe, and never delays exit. Each
/// read uses the file that fd 0 refers to at that time. It does not see input that
/// [`std::io::stdin`] has buffered already.
///
/// ```no_run
/// use handbell::io::{stdin, stdout};
///
/// handbell::block_on(futures::io::copy(stdin(), &mut stdout()))?;
/// # std::io::Result::Ok(())
/// ```
pub fn stdin() -> Stdin {
    Stdin(StandardStream::new("stdin", rustix::stdio::stdin(), Interest::READABLE))
}

/// The process's standard output, as an [`AsyncWrite`]. It may be a terminal, a pipe, a socket or a file.
///
/// Nothing is buffered, so no flush is needed before exit, and `close` does nothing. A write is
/// cancel-safe, waits for capacity without blocking the loop, and uses the file that fd 1 refers to at
/// that time. A write to a regular file is never split, so concurrent lines do not interleave.
pub fn stdout() -> Stdout {
    Stdout(StandardStream::new("stdout", rustix::stdio::stdout(), Interest::WRITABLE))
}

/// The process's standard error, which behaves as [`stdout`] does.
pub fn stderr() -> Stderr {
    Stderr(StandardStream::new("stderr", rustix::stdio::stderr(), Interest::WRITABLE))
}

/// The handle that [`stdin`] returns.
#[derive(Debug)]
pub struct Stdin(StandardStream);

/// The handle that [`stdout`] returns.
#[derive(Debug)]
pub struct Stdout(StandardStream);

/// The handle that [`stderr`] returns.
#[derive(Debug)]
pub struct Stderr(StandardStream);

impl AsyncRead for Stdin {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.0.poll(cx, |access, fd| access.read(fd, buf))
    }
}

impl AsyncWrite for Stdout {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.poll(cx, |access, fd| access.write(fd, buf))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stderr {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.poll(cx, |access, fd| access.write(fd, buf))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

struct StandardStream {
    name: &'static str,
    fd: BorrowedFd<'static>,
    direction: Interest,
    /// Present only while an operation waits, so that an idle handle keeps no file open.
    pending: Option<PendingOperation>,
}

struct PendingOperation {
    /// On a duplicate fd, since an fd can have only one channel.
    channel: Channel<OwnedFd>,
    access: FdAccess,
    file_id: FileId,
}

impl StandardStream {
    fn new(name: &'static str, fd: BorrowedFd<'static>, direction: Interest) -> Self {
        Self { name, fd, direction, pending: None }
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut operation: impl FnMut(&FdAccess, BorrowedFd<'_>) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        // A channel whose loop has been dropped has no interest.
        self.pending.take_if(|pending| {
            pending.channel.interest().is_none()
                || FileId::read(self.fd).ok() != Some(pending.file_id)
        });
        let pending = match &self.pending {
            Some(pending) => pending,
            None => {
                ready!(budget::poll_spend(cx, self));
                let access = FdAccess::for_standard_stream(self.fd)?;
                match operation(&access, self.fd) {
                    Err(error) if is_transient(&error) => {}
                    result => return Poll::Ready(result),
                }
                let duplicate = self.fd.try_clone_to_owned()?;
                let file_id = FileId::read(duplicate.as_fd())?;
                // `access` keeps the operation from blocking, so the channel does not have to.
                let channel = Channel::register_nonblocking(duplicate, Location::caller())?;
                channel.set_name(self.name);
                self.pending.insert(PendingOperation { channel, access, file_id })
            }
        };
        let retry = |fd: &OwnedFd| operation(&pending.access, fd.as_fd());
        let result = ready!(if self.direction.is_readable() {
            pending.channel.poll_read_with(cx, retry)
        } else {
            pending.channel.poll_write_with(cx, retry)
        });
        self.pending = None;
        Poll::Ready(result)
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

impl fmt::Debug for StandardStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StandardStream").field("fd", &self.fd).finish_non_exhaustive()
    }
}
