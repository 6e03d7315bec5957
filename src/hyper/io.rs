//! hyper's I/O traits, for the crate's sockets and for any other stream.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};
use hyper::rt::{Read, ReadBuf, ReadBufCursor, Write};
use pin_project_lite::pin_project;
use send_wrapper::SendWrapper;

use crate::net::{TcpStream, UnixStream};
use crate::tcp::Stream;

/// `AsyncRead` needs initialized memory, and hyper's buffer can be hundreds of kilobytes that are
/// zeroed again for each poll. This much holds two TLS records.
const MAX_READ_BYTES: usize = 32 << 10;

pin_project! {
    /// Converts a stream between the traits of `futures-io` and those of hyper, in either direction.
    ///
    /// Wrap another crate's stream to pass it to hyper, or hyper's `Upgraded` to pass it to a WebSocket
    /// library. This crate's streams need no wrapper, and are faster without one.
    ///
    /// ```
    /// use futures::{AsyncRead, AsyncWrite};
    /// use handbell::hyper::Io;
    ///
    /// fn as_stream(upgraded: hyper::upgrade::Upgraded) -> impl AsyncRead + AsyncWrite {
    ///     Io::new(upgraded)
    /// }
    /// ```
    #[derive(Debug)]
    pub struct Io<T> {
        #[pin]
        inner: T,
    }
}

impl<T> Io<T> {
    /// Wraps a stream.
    pub fn new(inner: T) -> Self {
        Self { inner }
    }

    /// The wrapped stream.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// The wrapped stream, mutably.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// Unwraps the stream. The wrapper buffers nothing, so nothing is lost.
    pub fn into_inner(self) -> T {
        self.inner
    }

    fn get_pin_mut(self: Pin<&mut Self>) -> Pin<&mut T> {
        self.project().inner
    }
}

/// Forwards the methods of one crate's write trait to the other's. They differ in one name.
macro_rules! forward_writes {
    ($close:ident => $target:ident::$target_close:ident, $stream:path) => {
        #[inline]
        fn poll_write(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buf: &[u8],
        ) -> Poll<io::Result<usize>> {
            $target::poll_write($stream(self), cx, buf)
        }

        #[inline]
        fn poll_write_vectored(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bufs: &[IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            $target::poll_write_vectored($stream(self), cx, bufs)
        }

        #[inline]
        fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            $target::poll_flush($stream(self), cx)
        }

        fn $close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            $target::$target_close($stream(self), cx)
        }
    };
}

macro_rules! impl_hyper_io {
    ($($socket:ty),*) => {$(
        impl Read for $socket {
            #[inline]
            #[expect(unsafe_code)]
            fn poll_read(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                mut buf: ReadBufCursor<'_>,
            ) -> Poll<io::Result<()>> {
                // SAFETY: only the kernel writes to the memory. It leaves no byte uninitialized
                // that was not so before, and fills as many as the call returns.
                unsafe {
                    let read = ready!(self.poll_read_uninit(cx, buf.as_mut()))?;
                    buf.advance(read);
                }
                Poll::Ready(Ok(()))
            }
        }

        impl Write for $socket {
            forward_writes!(poll_shutdown => AsyncWrite::poll_close, std::convert::identity);

            fn is_write_vectored(&self) -> bool {
                true
            }
        }
    )*};
}

impl_hyper_io!(TcpStream, UnixStream);

impl Read for Stream {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().poll_read_with(cx, buf.remaining(), |data| buf.put_slice(data)).map_ok(drop)
    }
}

// Vectored writes spare hyper a copy, since the stream joins the buffers itself.
impl Write for Stream {
    forward_writes!(poll_shutdown => AsyncWrite::poll_close, std::convert::identity);

    fn is_write_vectored(&self) -> bool {
        true
    }
}

/// Makes a stream `Send`, as hyper requires for HTTP/1 upgrades. The stream must still stay on its
/// thread, which it does unless the application sends the `Upgraded` to another.
///
/// # Panics
///
/// If it is used or dropped on another thread.
#[derive(Debug)]
pub struct Upgradable<T>(SendWrapper<T>);

impl<T: Unpin> Upgradable<T> {
    /// Wraps a stream.
    pub fn new(inner: T) -> Self {
        Self(SendWrapper::new(inner))
    }

    /// Unwraps the stream, as after `Upgraded::downcast`.
    pub fn into_inner(self) -> T {
        self.0.take()
    }

    fn get_pin_mut(self: Pin<&mut Self>) -> Pin<&mut T> {
        Pin::new(&mut self.get_mut().0)
    }
}

// `T` is never pinned structurally.
impl<T> Unpin for Upgradable<T> {}

impl<T: Read + Unpin> Read for Upgradable<T> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_pin_mut().poll_read(cx, buf)
    }
}

impl<T: Write + Unpin> Write for Upgradable<T> {
    forward_writes!(poll_shutdown => Write::poll_shutdown, Self::get_pin_mut);

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }
}

impl<T: AsyncRead> Read for Io<T> {
    #[expect(unsafe_code)]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let capacity = buf.remaining().min(MAX_READ_BYTES);
        let read = ready!(self.get_pin_mut().poll_read(cx, buf.initialize_unfilled_to(capacity)))?;
        assert!(read <= capacity, "poll_read returned {read} for a buffer of {capacity} bytes");
        // SAFETY: `capacity` bytes have just been initialized, and `read` is no more.
        unsafe { buf.advance(read) };
        Poll::Ready(Ok(()))
    }
}

// `AsyncWrite` does not report whether it implements vectored writes. Reporting false makes hyper
// join its buffers; a wrong true would send the head and the body in separate packets.
impl<T: AsyncWrite> Write for Io<T> {
    forward_writes!(poll_shutdown => AsyncWrite::poll_close, Self::get_pin_mut);
}

impl<T: Read> AsyncRead for Io<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut buf = ReadBuf::new(buf);
        ready!(self.get_pin_mut().poll_read(cx, buf.unfilled()))?;
        Poll::Ready(Ok(buf.filled().len()))
    }
}

impl<T: Write> AsyncWrite for Io<T> {
    forward_writes!(poll_close => Write::poll_shutdown, Self::get_pin_mut);
}
