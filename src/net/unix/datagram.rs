//! The constructors and addressed transfers of Unix datagram sockets.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;

use super::{add_addr_context, make_addr, retry_while_blocked};
use crate::Interest;
use crate::net::Socket;
use crate::net::datagram::Datagram;
use crate::sys::socket;

/// A Unix datagram socket. Any number of tasks may send and receive on it at once.
pub type UnixDatagram = Socket<net::UnixDatagram, Datagram>;

impl UnixDatagram {
    /// Creates a socket file at `path`, and binds to it.
    ///
    /// # Errors
    ///
    /// `AddrInUse` if the file exists, and `InvalidInput` if the path is too long.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::bind_addr(&make_addr(path.as_ref())?)
    }

    /// Like [`bind`](#method.bind), for any address, such as an abstract one on Linux.
    ///
    /// # Errors
    ///
    /// As for `bind`.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn bind_addr(addr: &SocketAddr) -> io::Result<Self> {
        Self::from_std(net::UnixDatagram::bind_addr(addr).map_err(add_addr_context("bind", addr))?)
    }

    /// Creates a socket with no address.
    ///
    /// # Errors
    ///
    /// If the fd limit has been reached.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn unbound() -> io::Result<Self> {
        Self::from_std(net::UnixDatagram::unbound()?)
    }

    /// Creates a pair of connected sockets.
    ///
    /// # Errors
    ///
    /// If the fd limit has been reached.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn pair() -> io::Result<(Self, Self)> {
        let (first, second) = net::UnixDatagram::pair()?;
        Ok((Self::from_std(first)?, Self::from_std(second)?))
    }

    /// Sets the destination of [`send`](Self::send), and restricts receiving to that socket.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such file, and `ConnectionRefused` if no socket is bound to it.
    pub fn connect(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.connect_addr(&make_addr(path.as_ref())?)
    }

    /// Like [`connect`](#method.connect), for any address.
    ///
    /// # Errors
    ///
    /// As for `connect`.
    pub fn connect_addr(&self, addr: &SocketAddr) -> io::Result<()> {
        self.channel.get_ref().connect_addr(addr).map_err(add_addr_context("connect to", addr))
    }

    /// Sends one datagram to the socket at `path`. On Linux it waits while that socket's queue is
    /// full.
    ///
    /// # Errors
    ///
    /// As for [`connect`](#method.connect), or if the datagram is too large.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: if the future is dropped, nothing was sent.
    pub async fn send_to(&self, buf: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        self.send_to_addr(buf, &make_addr(path.as_ref())?).await
    }

    /// Like [`send_to`](#method.send_to), for any address, such as one from
    /// [`recv_from`](Self::recv_from).
    ///
    /// # Errors
    ///
    /// As for `send_to`.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn send_to_addr(&self, buf: &[u8], addr: &SocketAddr) -> io::Result<usize> {
        retry_while_blocked(|| self.send_nonblocking(buf, addr))
            .await
            .map_err(add_addr_context("send to", addr))
    }

    /// Like [`send_to`](#method.send_to), without waiting.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if this socket's send buffer or the destination's queue is full, and as for
    /// `send_to`. [`writable`](Self::writable) does not wait for the queue of a destination that
    /// the socket is not connected to; `send_to` does.
    pub fn try_send_to(&self, buf: &[u8], path: impl AsRef<Path>) -> io::Result<usize> {
        let addr = make_addr(path.as_ref())?;
        match self.channel.try_io(Interest::WRITABLE, |_| self.send_nonblocking(buf, &addr)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                // The cause may be the destination's queue, for which no event arrives. This clears
                // the cached "blocked" state, which would otherwise delay other sends indefinitely.
                self.channel.try_io(Interest::WRITABLE, |_| Ok(()))?;
                Err(error)
            }
            result => result.map_err(add_addr_context("send to", &addr)),
        }
    }

    /// Shuts down one direction, or both. After `Shutdown::Read`, a receive returns 0 bytes once the
    /// queue is empty.
    ///
    /// # Errors
    ///
    /// The OS error, if `shutdown` fails.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.channel.get_ref().shutdown(how)
    }

    fn send_nonblocking(&self, buf: &[u8], addr: &SocketAddr) -> io::Result<usize> {
        // std passes no `MSG_DONTWAIT`.
        socket::set_nonblocking(self, true)?;
        self.channel.get_ref().send_to_addr(buf, addr)
    }
}
