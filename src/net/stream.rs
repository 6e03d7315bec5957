//! The generic stream socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::ops::{Deref, Range};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};

use super::socket::SocketKind;
use super::{Socket, StdSocket, StdStream};
use crate::sys::socket::{self, RecvMode};
use crate::task::budget;
use crate::{Channel, Interest};

/// A connected socket: a [`TcpStream`](super::TcpStream) or a [`UnixStream`](super::UnixStream).
pub type StreamSocket<T> = Socket<T, Stream>;

/// The [`SocketKind`] of a [`StreamSocket`], and of the listener that accepts it.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    /// False for `SOCK_SEQPACKET`, where a short read does not imply an empty receive queue.
    pub(super) is_byte_stream: bool,
}

impl Stream {
    /// `SOCK_STREAM`.
    pub(super) const BYTES: Self = Self { is_byte_stream: true };
}

impl<T: StdSocket> SocketKind<T> for Stream {
    fn detect(socket: &T) -> io::Result<Self> {
        Ok(Self { is_byte_stream: socket::is_byte_stream(socket)? })
    }
}

impl<T: StdStream> Socket<T, Stream> {
    /// Reads without waiting.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if there is no input, or the error that ended the connection.
    pub fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.channel.try_read(buf)
    }

    /// Writes without waiting.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if the send buffer is full, or the error that ended the connection.
    pub fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
        self.channel.try_io(Interest::WRITABLE, |socket| socket::send(socket, buf))
    }

    /// Waits for input, and copies it to `buf` without consuming it.
    ///
    /// # Errors
    ///
    /// The error that ended the connection.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.channel.read_with(|socket| socket::recv(socket, buf, RecvMode::Peek)).await
    }

    /// The poll form of [`peek`](#method.peek), with the same errors.
    pub fn poll_peek(&self, cx: &mut Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        self.channel.poll_read_with(cx, |socket| socket::recv(socket, buf, RecvMode::Peek))
    }

    /// Shuts down one direction, or both. After `Shutdown::Write` the peer reads the remaining data
    /// and then EOF, and can still reply.
    ///
    /// # Errors
    ///
    /// `NotConnected` if the connection has ended.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        socket::shutdown(self, how)
    }

    /// Returns the address that the socket is connected to.
    ///
    /// # Errors
    ///
    /// `NotConnected` if it has no peer.
    pub fn peer_addr(&self) -> io::Result<T::Addr> {
        self.channel.get_ref().get_peer_addr()
    }

    /// Deregisters the socket, and returns it as a blocking std socket that any thread can use or
    /// pass to [`from_std`](Self::from_std). No input is lost.
    ///
    /// # Errors
    ///
    /// If the socket cannot be made blocking.
    pub fn into_std(self) -> io::Result<T> {
        self.into_blocking()
    }

    /// Wraps a `SOCK_STREAM` socket.
    pub(super) fn from_channel(channel: Channel<T>) -> Self {
        Self { channel, kind: Stream::BYTES }
    }

    /// Initializes as many leading bytes of `buf` as it returns.
    #[cfg(feature = "hyper")]
    #[inline]
    pub(crate) fn poll_read_uninit(
        &self,
        cx: &mut Context<'_>,
        buf: &mut [std::mem::MaybeUninit<u8>],
    ) -> Poll<io::Result<usize>> {
        self.poll_transfer(cx, Interest::READABLE, buf.len(), |socket| {
            Ok((socket::recv_uninit(socket, buf)?, T::IS_TCP))
        })
    }

    /// Polls `op`, which transfers up to `len` bytes. `op` returns the byte count, and whether a
    /// short count implies that the next call would block, which saves that call.
    #[inline]
    fn poll_transfer(
        &self,
        cx: &mut Context<'_>,
        direction: Interest,
        len: usize,
        op: impl FnMut(&T) -> io::Result<(usize, bool)>,
    ) -> Poll<io::Result<usize>> {
        let (count, short_implies_blocked) = ready!(match len {
            0 => budget::poll_spend(cx, self).map(|()| Ok((0, false))),
            _ if direction.is_readable() => self.channel.poll_read_with(cx, op),
            _ => self.channel.poll_write_with(cx, op),
        })?;
        // The kernel also limits each call to just under 2 GiB.
        if short_implies_blocked
            && self.kind.is_byte_stream
            && 0 < count
            && count < len.min(1 << 30)
        {
            self.channel.record_transfer(direction, true);
        }
        Poll::Ready(Ok(count))
    }
}

impl<T: StdStream> AsyncRead for &Socket<T, Stream> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_transfer(cx, Interest::READABLE, buf.len(), |socket| match T::IS_TCP {
            true => Ok((socket::recv(socket, buf, RecvMode::Consume)?, true)),
            false => socket::recv_vectored(socket, &mut [IoSliceMut::new(buf)]),
        })
    }

    fn poll_read_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        let (range, len) = select_buffers(bufs);
        self.poll_transfer(cx, Interest::READABLE, len, |socket| {
            socket::recv_vectored(socket, &mut bufs[range.clone()])
        })
    }
}

impl<T: StdStream> AsyncWrite for &Socket<T, Stream> {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_transfer(cx, Interest::WRITABLE, buf.len(), |socket| {
            Ok((socket::send(socket, buf)?, T::IS_TCP))
        })
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (range, len) = select_buffers(bufs);
        self.poll_transfer(cx, Interest::WRITABLE, len, |socket| {
            Ok((socket::send_vectored(socket, &bufs[range.clone()])?, T::IS_TCP))
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Shuts down the write direction only.
    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(socket::shutdown_write(*self))
    }
}

impl<T: StdStream> AsyncRead for Socket<T, Stream> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_read(cx, buf)
    }

    fn poll_read_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_read_vectored(cx, bufs)
    }
}

impl<T: StdStream> AsyncWrite for Socket<T, Stream> {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_write_vectored(cx, bufs)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Shuts down the write direction only.
    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut &*self).poll_close(cx)
    }
}

/// Returns the range of `bufs` to pass to one system call, and its length in bytes. Leading empty
/// buffers are skipped, because a result of zero would be mistaken for EOF.
fn select_buffers(bufs: &[impl Deref<Target = [u8]>]) -> (Range<usize>, usize) {
    let start = bufs.iter().take_while(|buf| buf.is_empty()).count();
    let range = start..bufs.len().min(start + socket::MAX_BUFFERS);
    (range.clone(), bufs[range].iter().map(|buf| buf.len()).sum())
}
