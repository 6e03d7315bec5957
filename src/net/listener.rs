//! The generic listening socket.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use super::accept::AcceptState;
use super::{StdListener, StreamSocket};
use crate::util::SourceLocation;

/// A listening socket: a [`TcpListener`](super::TcpListener) or a
/// [`UnixListener`](super::UnixListener).
pub struct Listener<T> {
    pub(super) socket: StreamSocket<T>,
    state: AcceptState,
}

/// An accepted connection and its peer's address.
type Accepted<T> = (StreamSocket<<T as StdListener>::Stream>, <T as super::StdSocket>::Addr);

impl<T: StdListener> Listener<T> {
    /// Waits for a connection, and returns it with the peer's address.
    ///
    /// # Errors
    ///
    /// Typically `EMFILE`: the process has reached its fd limit. The listener stays usable and the
    /// client stays queued. The next call first waits 100 ms, so a loop that logs the error and
    /// retries does not spin.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no connection is lost.
    #[track_caller]
    pub fn accept(&self) -> impl Future<Output = io::Result<Accepted<T>>> {
        let location = Location::caller();
        async move {
            let (socket, peer) = self.socket.channel.read_with(|_| self.accept_std()).await?;
            Ok((StreamSocket::register_nonblocking(socket, self.socket.kind, location)?, peer))
        }
    }

    /// The poll form of [`accept`](Self::accept), with the same errors.
    #[track_caller]
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted<T>>> {
        self.poll_accept_at(cx, Location::caller())
    }

    /// Returns the connections as an infinite stream.
    #[track_caller]
    pub fn incoming(&self) -> Incoming<'_, Self> {
        Incoming { listener: self, location: Location::caller() }
    }

    /// Registers a std socket with this thread's loop, and makes it non-blocking.
    ///
    /// # Errors
    ///
    /// If `socket` is not a socket, or cannot be made non-blocking.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn from_std(socket: T) -> io::Result<Self> {
        Ok(Self::new(StreamSocket::from_std(socket)?))
    }

    /// Deregisters the socket, and returns it as a blocking std socket that any thread can use or
    /// pass to [`from_std`](Self::from_std). Queued connections are kept.
    ///
    /// Duplicates of an fd share `O_NONBLOCK`. If a duplicate is still registered with a loop, its
    /// next `accept` sets that flag again, so that the loop never blocks.
    ///
    /// # Errors
    ///
    /// If the socket cannot be made blocking.
    pub fn into_std(self) -> io::Result<T> {
        self.socket.into_blocking()
    }

    #[track_caller]
    pub(super) fn new(socket: StreamSocket<T>) -> Self {
        Self { state: AcceptState::new(socket.channel.id(), Location::caller()), socket }
    }

    fn poll_accept_at(
        &self,
        cx: &mut Context<'_>,
        location: SourceLocation,
    ) -> Poll<io::Result<Accepted<T>>> {
        let (socket, peer) = ready!(self.socket.channel.poll_read_with(cx, |_| self.accept_std()))?;
        Poll::Ready(Ok((
            StreamSocket::register_nonblocking(socket, self.socket.kind, location)?,
            peer,
        )))
    }

    fn accept_std(&self) -> io::Result<(T::Stream, T::Addr)> {
        self.state.accept(|| self.socket.channel.get_ref().accept_nonblocking())
    }
}

/// Addresses and options. Each method returns the OS error if its system call fails.
impl<T: StdListener> Listener<T> {
    /// Returns the address that the socket is bound to.
    pub fn local_addr(&self) -> io::Result<T::Addr> {
        self.socket.local_addr()
    }

    /// Reads and clears the pending error, `SO_ERROR`.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.socket.take_error()
    }
}

impl<T: StdListener> AsFd for Listener<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<T: StdListener> AsRawFd for Listener<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<T: StdListener> fmt::Debug for Listener<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}

/// A listener's connections, as an infinite [`Stream`](futures_core::Stream).
///
/// The stream continues after an error item. Waiting for an item is cancel-safe.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Incoming<'a, L> {
    listener: &'a L,
    location: SourceLocation,
}

impl<T: StdListener> futures_core::Stream for Incoming<'_, Listener<T>> {
    type Item = io::Result<StreamSocket<T::Stream>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.listener.poll_accept_at(cx, self.location).map_ok(|(stream, _)| stream).map(Some)
    }
}
