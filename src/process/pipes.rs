//! The pipes to and from a child.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, PipeReader, PipeWriter, Read, Write};
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::process::Stdio;
use std::task::{Context, Poll};

use futures_io::{AsyncRead, AsyncWrite};

use crate::Channel;
use crate::util::SourceLocation;

/// The pipe to a child's standard input. After it is closed or dropped, the child reads EOF.
///
/// A single write is cancel-safe. Once the child has closed its end, a write returns `BrokenPipe`,
/// provided that `SIGPIPE` is ignored, as it is in Rust programs by default. Convert it to a
/// [`Stdio`] to connect the output of another child to it.
#[derive(Debug)]
pub struct ChildStdin {
    /// `None` once it is closed.
    channel: Option<Channel<PipeWriter>>,
    /// What `as_fd` returns after the close.
    placeholder: OnceCell<File>,
}

impl ChildStdin {
    pub(super) fn new(pipe: impl Into<OwnedFd>, location: SourceLocation) -> io::Result<Self> {
        Ok(Self {
            channel: Some(register_fd(pipe.into(), location)?),
            placeholder: OnceCell::new(),
        })
    }

    /// Deregisters the pipe from its loop, and restores blocking mode.
    ///
    /// # Errors
    ///
    /// `BrokenPipe` if it has been closed, and the OS error if the mode cannot be changed.
    pub fn into_std(self) -> io::Result<std::process::ChildStdin> {
        deregister_fd(self.channel.ok_or_else(create_closed_error)?).map(Into::into)
    }

    fn get_channel(&self) -> io::Result<&Channel<PipeWriter>> {
        self.channel.as_ref().ok_or_else(create_closed_error)
    }
}

fn create_closed_error() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the child's stdin is closed")
}

impl AsFd for ChildStdin {
    /// After `close`, returns a read-only fd for `/dev/null`, on which a write fails with `EBADF`.
    ///
    /// # Panics
    ///
    /// If the pipe has been closed, and `/dev/null` cannot be opened.
    fn as_fd(&self) -> BorrowedFd<'_> {
        let open_null =
            || File::open("/dev/null").expect("cannot open /dev/null for a closed pipe");
        match &self.channel {
            Some(channel) => channel.as_fd(),
            None => self.placeholder.get_or_init(open_null).as_fd(),
        }
    }
}

impl TryFrom<ChildStdin> for Stdio {
    type Error = io::Error;

    fn try_from(pipe: ChildStdin) -> io::Result<Self> {
        pipe.into_std().map(Self::from)
    }
}

impl AsyncWrite for ChildStdin {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_channel()?.poll_write_with(cx, |mut pipe| pipe.write(buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_channel()?.poll_write_with(cx, |mut pipe| pipe.write_vectored(bufs))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel = None;
        Poll::Ready(Ok(()))
    }
}

/// The pipe from a child's standard output. See [`ChildOutput`].
pub type ChildStdout = ChildOutput<std::process::ChildStdout>;

/// The pipe from a child's standard error. See [`ChildOutput`].
pub type ChildStderr = ChildOutput<std::process::ChildStderr>;

/// A pipe from a child: a [`ChildStdout`] or a [`ChildStderr`]. `T` is the std type.
///
/// A single read is cancel-safe. Convert it to a [`Stdio`] to connect it to another child, or pass
/// the result of [`into_std`](Self::into_std) to [`EventLoop::watch`](crate::EventLoop::watch).
#[derive(Debug)]
pub struct ChildOutput<T>(Channel<PipeReader>, PhantomData<fn() -> T>);

impl<T: From<OwnedFd> + Into<OwnedFd>> ChildOutput<T> {
    pub(super) fn new(pipe: T, location: SourceLocation) -> io::Result<Self> {
        Ok(Self(register_fd(pipe.into(), location)?, PhantomData))
    }

    /// Deregisters the pipe from its loop, and restores blocking mode.
    ///
    /// # Errors
    ///
    /// The OS error, if the mode cannot be changed.
    pub fn into_std(self) -> io::Result<T> {
        deregister_fd(self.0).map(T::from)
    }
}

impl<T> AsyncRead for ChildOutput<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_read_with(cx, |mut pipe| pipe.read(buf))
    }

    fn poll_read_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_read_with(cx, |mut pipe| pipe.read_vectored(bufs))
    }
}

impl<T> AsFd for ChildOutput<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T> TryFrom<ChildOutput<T>> for Stdio {
    type Error = io::Error;

    fn try_from(pipe: ChildOutput<T>) -> io::Result<Self> {
        deregister_fd(pipe.0).map(Self::from)
    }
}

/// Makes `fd` non-blocking, and registers it with this thread's loop.
pub(super) fn register_fd<T: AsFd + From<OwnedFd>>(
    fd: OwnedFd,
    location: SourceLocation,
) -> io::Result<Channel<T>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    Channel::register_nonblocking(fd.into(), location)
}

/// The inverse of [`register_fd`].
fn deregister_fd(channel: Channel<impl Into<OwnedFd>>) -> io::Result<OwnedFd> {
    let fd = channel.into_inner().into();
    rustix::io::ioctl_fionbio(&fd, false)?;
    Ok(fd)
}
