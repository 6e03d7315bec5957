//! A listening socket of either address family.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::{self as unix, UnixListener};

use crate::connection::{PeerAddr, Socket, UNSPECIFIED_ADDR};
use crate::sys::{socket, stream};

/// A non-blocking listener with its address.
#[derive(Debug)]
pub(super) enum Listener {
    Tcp(TcpListener, SocketAddr),
    Unix(UnixListener, unix::SocketAddr),
}

impl Listener {
    pub(super) fn from_tcp(listener: TcpListener) -> io::Result<Self> {
        prepare_listener(listener.as_fd())?;
        let addr = listener.local_addr()?;
        Ok(Self::Tcp(listener, addr))
    }

    pub(super) fn from_unix(listener: UnixListener) -> io::Result<Self> {
        prepare_listener(listener.as_fd())?;
        let addr = listener.local_addr()?;
        Ok(Self::Unix(listener, addr))
    }

    pub(super) fn local_addr(&self) -> SocketAddr {
        if let Self::Tcp(_, addr) = self { *addr } else { UNSPECIFIED_ADDR }
    }

    pub(super) fn unix_addr(&self) -> Option<&unix::SocketAddr> {
        if let Self::Unix(_, addr) = self { Some(addr) } else { None }
    }

    pub(super) fn try_clone(&self) -> io::Result<Self> {
        Ok(match self {
            Self::Tcp(listener, addr) => Self::Tcp(listener.try_clone()?, *addr),
            Self::Unix(listener, addr) => Self::Unix(listener.try_clone()?, addr.clone()),
        })
    }

    pub(super) fn accept(&self) -> io::Result<Socket> {
        match self {
            Self::Tcp(listener, _) => socket::accept_tcp(listener)
                .map(|(socket, peer)| Socket { fd: socket.into(), peer: PeerAddr::Ip(peer) }),
            Self::Unix(listener, _) => socket::accept_unix(listener)
                .map(|(socket, peer)| Socket { fd: socket.into(), peer: peer.into() }),
        }
    }
}

fn prepare_listener(fd: BorrowedFd<'_>) -> io::Result<()> {
    if !stream::is_stream_listener(fd) {
        let message = format!("fd {} is not a listening stream socket", fd.as_raw_fd());
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    socket::prepare(fd)
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(listener, _) => listener.as_fd(),
            Self::Unix(listener, _) => listener.as_fd(),
        }
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(_, addr) => addr.fmt(f),
            Self::Unix(_, addr) => write!(f, "{addr:?}"),
        }
    }
}
