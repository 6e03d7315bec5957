//! The constructors of Unix listeners.

use std::io;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;

use super::{add_addr_context, make_addr};
use crate::net::Listener;

/// A Unix stream socket that listens for connections. As in std, dropping it does not remove the
/// socket file.
pub type UnixListener = Listener<net::UnixListener>;

impl UnixListener {
    /// Creates a socket file at `path`, and listens on it with the largest backlog that the system
    /// allows.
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
        Self::from_std(net::UnixListener::bind_addr(addr).map_err(add_addr_context("bind", addr))?)
    }
}
