//! The std socket types that the generic sockets wrap, and the operations in which they differ.

use std::fmt::Debug;
use std::io;
use std::net::{self as ip, Ipv4Addr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net as unix;

use super::udp::GroState;
use crate::sys::socket::{self, RecvMode};

/// Not exported, which seals the traits below.
pub trait Sealed {}

/// A socket type of `std::net` or `std::os::unix::net`. The trait is sealed.
pub trait StdSocket: Sealed + AsFd + Debug + Sized + 'static {
    /// The address type: [`std::net::SocketAddr`] or [`std::os::unix::net::SocketAddr`].
    type Addr: Clone + Debug;

    #[doc(hidden)]
    fn get_local_addr(&self) -> io::Result<Self::Addr>;
}

/// The std type inside a [`Listener`](super::Listener). The trait is sealed.
pub trait StdListener: StdSocket {
    /// The type of an accepted connection.
    type Stream: StdStream<Addr = Self::Addr>;

    /// Accepts a connection as a non-blocking socket.
    #[doc(hidden)]
    fn accept_nonblocking(&self) -> io::Result<(Self::Stream, Self::Addr)>;
}

/// The std type inside a [`StreamSocket`](super::StreamSocket). The trait is sealed.
pub trait StdStream: StdSocket {
    #[doc(hidden)]
    const IS_TCP: bool;

    #[doc(hidden)]
    fn get_peer_addr(&self) -> io::Result<Self::Addr>;
}

/// The std type inside a [`DatagramSocket`](super::DatagramSocket). The trait is sealed.
pub trait StdDatagram: StdSocket + Into<OwnedFd> {
    #[doc(hidden)]
    fn get_peer_addr(&self) -> io::Result<Self::Addr>;

    /// The source address that is reported at EOF.
    #[doc(hidden)]
    fn make_unspecified_addr() -> io::Result<Self::Addr>;

    #[doc(hidden)]
    fn recv_datagram(
        &self,
        gro: &GroState,
        buf: &mut [u8],
        mode: RecvMode,
    ) -> io::Result<(usize, Self::Addr)>;
}

macro_rules! impl_std_socket {
    ($family:ident: $($name:ident),*) => {$(
        impl Sealed for $family::$name {}

        impl StdSocket for $family::$name {
            type Addr = $family::SocketAddr;

            fn get_local_addr(&self) -> io::Result<Self::Addr> {
                self.local_addr()
            }
        }
    )*};
}

impl_std_socket!(ip: TcpListener, TcpStream, UdpSocket);
impl_std_socket!(unix: UnixListener, UnixStream, UnixDatagram);

impl StdListener for ip::TcpListener {
    type Stream = ip::TcpStream;

    fn accept_nonblocking(&self) -> io::Result<(Self::Stream, Self::Addr)> {
        socket::accept_tcp(self)
    }
}

impl StdListener for unix::UnixListener {
    type Stream = unix::UnixStream;

    fn accept_nonblocking(&self) -> io::Result<(Self::Stream, Self::Addr)> {
        socket::accept_unix(self)
    }
}

impl StdStream for ip::TcpStream {
    const IS_TCP: bool = true;

    fn get_peer_addr(&self) -> io::Result<Self::Addr> {
        self.peer_addr()
    }
}

impl StdStream for unix::UnixStream {
    const IS_TCP: bool = false;

    fn get_peer_addr(&self) -> io::Result<Self::Addr> {
        self.peer_addr()
    }
}

impl StdDatagram for ip::UdpSocket {
    fn get_peer_addr(&self) -> io::Result<Self::Addr> {
        self.peer_addr()
    }

    fn make_unspecified_addr() -> io::Result<Self::Addr> {
        Ok((Ipv4Addr::UNSPECIFIED, 0).into())
    }

    #[inline]
    fn recv_datagram(
        &self,
        gro: &GroState,
        buf: &mut [u8],
        mode: RecvMode,
    ) -> io::Result<(usize, Self::Addr)> {
        if gro.is_enabled() {
            return gro.recv_from(self, buf, mode);
        }
        let (len, source) = socket::recv_from(self, buf, mode)?;
        Ok((len, source.map_or_else(Self::make_unspecified_addr, Ok)?))
    }
}

impl StdDatagram for unix::UnixDatagram {
    fn get_peer_addr(&self) -> io::Result<Self::Addr> {
        self.peer_addr()
    }

    fn make_unspecified_addr() -> io::Result<Self::Addr> {
        unix::SocketAddr::from_pathname("")
    }

    fn recv_datagram(
        &self,
        _: &GroState,
        buf: &mut [u8],
        mode: RecvMode,
    ) -> io::Result<(usize, Self::Addr)> {
        debug_assert_eq!(mode, RecvMode::Consume, "only UdpSocket has peek_from");
        // Only std can construct every address, and it passes no `MSG_DONTWAIT`.
        socket::set_nonblocking(self, true)?;
        self.recv_from(buf)
    }
}
