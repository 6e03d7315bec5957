//! What stream and datagram sockets have in common.
//!
//! Each alias and generic `impl` names `Socket` directly. rustdoc does not follow an alias of an
//! alias, and would omit those methods from the page of `TcpStream` or `UdpSocket`.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::panic::Location;
use std::pin::pin;
use std::task::{Context, Poll};

use rustix::net::sockopt;

use super::StdSocket;
use crate::sys::socket;
use crate::util::SourceLocation;
use crate::{Channel, Interest, Ready};

/// A socket that transfers data. `T` is the std type, and `K` is private state for its kind.
///
/// Use it through [`TcpStream`](super::TcpStream), [`UnixStream`](super::UnixStream),
/// [`UdpSocket`](super::UdpSocket) or [`UnixDatagram`](super::UnixDatagram), whose pages list only
/// their own methods.
pub struct Socket<T, K> {
    pub(super) channel: Channel<T>,
    pub(super) kind: K,
}

/// The state of a stream or of a datagram socket. It is not exported.
pub trait SocketKind<T>: Sized {
    /// Returns the state of a socket that was created elsewhere.
    fn detect(socket: &T) -> io::Result<Self>;
}

impl<T: StdSocket, K: SocketKind<T>> Socket<T, K> {
    /// Registers a std socket with this thread's loop, and makes it non-blocking.
    ///
    /// # Errors
    ///
    /// If `socket` cannot be configured, for example made non-blocking.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn from_std(socket: T) -> io::Result<Self> {
        socket::prepare(&socket)?;
        let kind = K::detect(&socket)?;
        Self::register_nonblocking(socket, kind, Location::caller())
    }

    #[track_caller]
    pub(super) fn register_nonblocking(
        socket: T,
        kind: K,
        location: SourceLocation,
    ) -> io::Result<Self> {
        Ok(Self { channel: Channel::register_nonblocking(socket, location)?, kind })
    }

    pub(super) fn into_blocking(self) -> io::Result<T> {
        socket::set_nonblocking(&self, false)?;
        Ok(self.channel.into_inner())
    }
}

/// Readiness. Any number of tasks may wait at once, and every wait is cancel-safe. A wait fails
/// if the loop has been dropped or cannot register the socket.
impl<T: StdSocket, K> Socket<T, K> {
    /// Waits until a read may succeed. The read can still return `WouldBlock`.
    pub async fn readable(&self) -> io::Result<()> {
        self.channel.readable().await
    }

    /// Waits until a write may succeed. The write can still return `WouldBlock`.
    pub async fn writable(&self) -> io::Result<()> {
        self.channel.writable().await
    }

    /// Waits until a direction in `interest` may be ready, and returns the directions that are.
    /// `interest` must be `READABLE`, `WRITABLE` or both; otherwise the error is `InvalidInput`.
    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        if interest.is_none() || interest.is_priority() {
            let message = format!("interest must be READABLE, WRITABLE or both, got {interest:?}");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        let (mut readable, mut writable) =
            (pin!(self.channel.readable()), pin!(self.channel.writable()));
        poll_fn(|cx| {
            let mut directions = Interest::NONE;
            if interest.is_readable() && readable.as_mut().poll(cx)?.is_ready() {
                directions |= Interest::READABLE;
            }
            if interest.is_writable() && writable.as_mut().poll(cx)?.is_ready() {
                directions |= Interest::WRITABLE;
            }
            match directions.is_none() {
                true => Poll::Pending,
                false => Poll::Ready(Ok(self.channel.ready().with_directions(directions))),
            }
        })
        .await
    }

    /// The poll form of [`readable`](Self::readable).
    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel.poll_readable(cx)
    }

    /// The poll form of [`writable`](Self::writable).
    pub fn poll_write_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel.poll_writable(cx)
    }

    /// Runs `op`, a non-blocking system call on this socket, and returns its result. `WouldBlock`
    /// clears the cached readiness for `interest`.
    pub fn try_io<R>(
        &self,
        interest: Interest,
        mut op: impl FnMut() -> io::Result<R>,
    ) -> io::Result<R> {
        self.channel.try_io(interest, |_| op())
    }
}

/// Addresses and options. Each method returns the OS error if its system call fails.
impl<T: StdSocket, K> Socket<T, K> {
    /// Returns the address that the socket is bound to.
    pub fn local_addr(&self) -> io::Result<T::Addr> {
        self.channel.get_ref().get_local_addr()
    }

    /// Reads and clears the pending error, `SO_ERROR`.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        socket::take_error(self)
    }

    /// Returns the size of the kernel's receive buffer, `SO_RCVBUF`.
    pub fn recv_buffer_size(&self) -> io::Result<usize> {
        Ok(sockopt::socket_recv_buffer_size(self)?)
    }

    /// Sets `SO_RCVBUF`, in bytes. The kernel may adjust `size`.
    pub fn set_recv_buffer_size(&self, size: usize) -> io::Result<()> {
        Ok(sockopt::set_socket_recv_buffer_size(self, size)?)
    }

    /// Returns the size of the kernel's send buffer, `SO_SNDBUF`.
    pub fn send_buffer_size(&self) -> io::Result<usize> {
        Ok(sockopt::socket_send_buffer_size(self)?)
    }

    /// Sets `SO_SNDBUF`, in bytes. The kernel may adjust `size`.
    pub fn set_send_buffer_size(&self, size: usize) -> io::Result<()> {
        Ok(sockopt::set_socket_send_buffer_size(self, size)?)
    }
}

impl<T: StdSocket, K> AsFd for Socket<T, K> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl<T: StdSocket, K> AsRawFd for Socket<T, K> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<T: StdSocket, K> fmt::Debug for Socket<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.channel.get_ref().fmt(f)
    }
}
