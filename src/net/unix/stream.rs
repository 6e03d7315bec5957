//! The constructors of Unix streams.

use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::{self, SocketAddr};
use std::panic::Location;
use std::path::Path;

use super::{add_addr_context, make_addr, retry_while_blocked};
use crate::Channel;
use crate::net::stream::Stream;
use crate::net::{Socket, UCred};
use crate::sys::socket;
use crate::task::budget;
use crate::util::SourceLocation;

/// A connected Unix stream socket. Reading, writing and cancel safety are as for
/// [`TcpStream`](crate::net::TcpStream).
pub type UnixStream = Socket<net::UnixStream, Stream>;

impl UnixStream {
    /// Connects to the listener at `path`. On Linux it waits while the listener's backlog is full.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such file, and `ConnectionRefused` if no socket listens on it.
    ///
    /// # Panics
    ///
    /// If it is polled on a thread that has no loop.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: if the future is dropped, no connection was made.
    #[track_caller]
    pub fn connect(path: impl AsRef<Path>) -> impl Future<Output = io::Result<Self>> {
        let location = Location::caller();
        async move { connect(&make_addr(path.as_ref())?, location).await.map(Self::from_channel) }
    }

    /// Like [`connect`](#method.connect), for any address, such as an abstract one on Linux.
    ///
    /// # Errors
    ///
    /// As for `connect`.
    ///
    /// # Panics
    ///
    /// If it is polled on a thread that has no loop.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    #[track_caller]
    pub fn connect_addr(addr: &SocketAddr) -> impl Future<Output = io::Result<Self>> {
        let location = Location::caller();
        async move { connect(addr, location).await.map(Self::from_channel) }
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
        let (first, second) = net::UnixStream::pair()?;
        Ok((Self::from_std(first)?, Self::from_std(second)?))
    }

    /// Returns the credentials of the peer process.
    ///
    /// # Errors
    ///
    /// `NotConnected` if the socket has no peer.
    pub fn peer_cred(&self) -> io::Result<UCred> {
        socket::get_peer_credentials(self)
    }

    /// Writes like `write`, and passes duplicates of `fds` to the peer (`SCM_RIGHTS`). Returns the
    /// number of bytes written; all of `fds` are sent even if that is less than `buf.len()`.
    ///
    /// ```
    /// use std::os::fd::AsFd;
    /// use handbell::net::{TcpListener, UnixStream};
    ///
    /// handbell::block_on(async {
    ///     let (sender, receiver) = UnixStream::pair()?;
    ///     let listener = TcpListener::bind("127.0.0.1:0")?;
    ///     sender.send_with_fds(b"L", &[listener.as_fd()]).await?;
    ///
    ///     let mut fds = Vec::new();
    ///     receiver.recv_with_fds(&mut [0], &mut fds).await?;
    ///     let duplicate = TcpListener::from_std(fds.remove(0).into())?;
    ///     assert_eq!(duplicate.local_addr()?, listener.local_addr()?);
    ///     std::io::Result::Ok(())
    /// })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `buf` is empty or there are more than 253 `fds`, and those of a write.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: if the future is dropped, nothing was sent.
    pub async fn send_with_fds(&self, buf: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
        require_data(buf).await?;
        self.channel.write_with(|socket| socket::send_with_fds(socket, buf, fds)).await
    }

    /// Reads like `read`, and appends the fds that were sent with the data to `fds`. They are
    /// close-on-exec. A plain `read` closes such fds instead.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `buf` is empty, and those of a read. `InvalidData` if the process cannot
    /// receive all the fds, typically at its fd limit; `fds` is then unchanged. On Linux the data
    /// and its fds stay queued for a retry, whereas macOS and the BSDs discard them.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no data or fd is lost.
    pub async fn recv_with_fds(&self, buf: &mut [u8], fds: &mut Vec<OwnedFd>) -> io::Result<usize> {
        require_data(buf).await?;
        self.channel.read_with(|socket| socket::recv_with_fds(socket, buf, fds)).await
    }
}

/// A stream attaches fds to data, so the kernel silently discards those sent with zero bytes.
async fn require_data(buf: &[u8]) -> io::Result<()> {
    if buf.is_empty() {
        budget::consume_budget().await;
        return Err(io::Error::new(ErrorKind::InvalidInput, "buf must not be empty to pass fds"));
    }
    Ok(())
}

/// Connects to `addr`, and waits while the listener's backlog is full.
pub(crate) async fn connect(
    addr: &SocketAddr,
    location: SourceLocation,
) -> io::Result<Channel<net::UnixStream>> {
    let socket = retry_while_blocked(|| mio::net::UnixStream::connect_addr(addr)).await;
    Channel::register_nonblocking(
        socket.map_err(add_addr_context("connect to", addr))?.into(),
        location,
    )
}
