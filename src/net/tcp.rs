//! The constructors and options of TCP sockets.

use std::io;
use std::panic::Location;
use std::time::Duration;

use super::stream::Stream;
use super::{BindOptions, ConnectOptions, Listener, Socket, ToSocketAddrs, connect};
use crate::sys::socket;

/// A TCP socket that listens for connections.
///
/// This server distributes its connections over a pool of loops:
///
/// ```no_run
/// use handbell::EventLoopPool;
/// use handbell::net::{TcpListener, TcpStream};
///
/// async fn serve() -> std::io::Result<()> {
///     let pool = EventLoopPool::new()?;
///     let listener = TcpListener::bind("127.0.0.1:2007")?;
///     loop {
///         let socket = listener.accept().await?.0.into_std()?;
///         let echo = async move || {
///             let stream = TcpStream::from_std(socket)?;
///             futures::io::copy(&stream, &mut &stream).await
///         };
///         pool.next_loop().spawn(echo).map_err(std::io::Error::other)?;
///     }
/// }
/// ```
pub type TcpListener = Listener<std::net::TcpListener>;

impl TcpListener {
    /// Listens on the first of the addresses that can be bound, with `SO_REUSEADDR` and the largest
    /// backlog that the system allows. Port 0 selects any free port. A host name is resolved on
    /// this thread, which blocks.
    ///
    /// # Errors
    ///
    /// `AddrInUse`, `AddrNotAvailable`, `PermissionDenied` or another OS error; `InvalidInput` for a
    /// malformed address, and `NotFound` for an unknown host.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn bind(addr: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_with(addr, BindOptions::new())
    }

    /// Like [`bind`](#method.bind), with `options`.
    ///
    /// # Errors
    ///
    /// As for `bind`.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn bind_with(addr: impl ToSocketAddrs, options: BindOptions) -> io::Result<Self> {
        let socket = options.listen(addr)?;
        Ok(Self::new(Socket::register_nonblocking(socket, Stream::BYTES, Location::caller())?))
    }
}

/// Socket options. Each method returns the OS error if its system call fails.
impl TcpListener {
    /// Returns the time to live of outgoing packets, `IP_TTL`.
    pub fn ttl(&self) -> io::Result<u32> {
        self.socket.channel.get_ref().ttl()
    }

    /// Sets `IP_TTL`.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.socket.channel.get_ref().set_ttl(ttl)
    }
}

/// A TCP connection. Dropping it closes the socket.
///
/// Both `TcpStream` and `&TcpStream` implement [`AsyncRead`](futures_io::AsyncRead) and
/// [`AsyncWrite`](futures_io::AsyncWrite), so one task can read while another writes, with no
/// splitting. Nothing is buffered, and `close` shuts down the write direction only.
///
/// # Cancel safety
///
/// A single read or write is cancel-safe. Helpers that make several, such as `read_exact` and
/// `write_all`, lose their progress when dropped.
pub type TcpStream = Socket<std::net::TcpStream, Stream>;

impl TcpStream {
    /// Connects to the first of the addresses that accepts the connection.
    ///
    /// A host name is resolved on another thread. The addresses are tried in order, alternating
    /// between IPv6 and IPv4; if an attempt is still pending after 250 ms, the next starts
    /// concurrently. To limit the total time, wrap the call in [`timeout`](crate::time::timeout).
    ///
    /// # Errors
    ///
    /// Those of [`lookup_host`](super::lookup_host), and otherwise
    /// `ConnectionRefused`, `TimedOut` or another OS error, with each address and its failure in the
    /// message. A socket that connects to itself is reported as refused.
    ///
    /// # Panics
    ///
    /// If it is polled on a thread that has no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes its sockets. The server may see a connection that closes immediately.
    #[track_caller]
    pub fn connect(addr: impl ToSocketAddrs) -> impl Future<Output = io::Result<Self>> {
        let (target, location) = (addr.to_target(), Location::caller());
        async move { connect::connect(&target, location).await.map(Self::from_channel) }
    }

    /// Like [`connect`](#method.connect), with a source address or other `options`. Panics and cancel
    /// safety are the same.
    ///
    /// # Errors
    ///
    /// As for `connect`; also `AddrInUse` or `AddrNotAvailable` if the local address cannot be
    /// bound, and `InvalidInput` if no destination is in its address family.
    #[track_caller]
    pub fn connect_with(
        addr: impl ToSocketAddrs,
        options: ConnectOptions,
    ) -> impl Future<Output = io::Result<Self>> {
        let (target, location) = (addr.to_target(), Location::caller());
        async move { connect::connect_with(&target, &options, location).await.map(Self::from_channel) }
    }
}

/// Socket options. Each method returns the OS error if its system call fails.
impl TcpStream {
    /// Returns `TCP_NODELAY`, which disables Nagle's algorithm. It is off by default, as in std.
    pub fn nodelay(&self) -> io::Result<bool> {
        self.channel.get_ref().nodelay()
    }

    /// Sets `TCP_NODELAY`.
    pub fn set_nodelay(&self, enabled: bool) -> io::Result<()> {
        self.channel.get_ref().set_nodelay(enabled)
    }

    /// Returns the idle time before the first keepalive probe, or `None` if keepalive is disabled.
    pub fn keepalive(&self) -> io::Result<Option<Duration>> {
        socket::get_keepalive(self)
    }

    /// Enables keepalive probes after `idle` without traffic; `None` disables them. `idle` is
    /// rounded up to whole seconds, and limited to 32,767 s.
    pub fn set_keepalive(&self, idle: Option<Duration>) -> io::Result<()> {
        socket::set_keepalive(self, idle)
    }

    /// Returns how long closing the socket waits for unsent data, `SO_LINGER`.
    pub fn linger(&self) -> io::Result<Option<Duration>> {
        socket::get_linger(self)
    }

    /// Sets `SO_LINGER`. With a zero `timeout`, dropping the stream resets the connection; with a
    /// longer one, dropping it can block the loop for that long.
    pub fn set_linger(&self, timeout: Option<Duration>) -> io::Result<()> {
        socket::set_linger(self, timeout)
    }

    /// Returns the time to live of outgoing packets, `IP_TTL`.
    pub fn ttl(&self) -> io::Result<u32> {
        self.channel.get_ref().ttl()
    }

    /// Sets `IP_TTL`.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.channel.get_ref().set_ttl(ttl)
    }
}
