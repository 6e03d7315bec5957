//! The options that must be set before a socket is bound or connected.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{SocketType, sockopt};

use super::addr::{Target, ToSocketAddrs};
use crate::sys::socket;
use crate::util::add_context;

/// Options for [`TcpListener::bind_with`](super::TcpListener::bind_with) and
/// [`UdpSocket::bind_with`](super::UdpSocket::bind_with).
///
/// ```
/// use handbell::net::{BindOptions, TcpListener};
///
/// let _event_loop = handbell::EventLoop::new()?;
/// let shared = BindOptions::new().reuse_port(true);
/// let first = TcpListener::bind_with("127.0.0.1:0", shared)?;
/// let second = TcpListener::bind_with(first.local_addr()?, shared)?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct BindOptions {
    reuse_address: Option<bool>,
    reuse_port: bool,
    only_v6: Option<bool>,
    backlog: Option<u32>,
}

impl BindOptions {
    /// Returns the options that `bind` uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `SO_REUSEADDR`. By default it is on for TCP, so that a restarted server can bind
    /// immediately, and off for UDP, where it would let another socket receive the datagrams.
    pub fn reuse_address(self, enabled: bool) -> Self {
        Self { reuse_address: Some(enabled), ..self }
    }

    /// Sets `SO_REUSEPORT`, which lets several sockets share an address; Linux balances the
    /// load between them. Off by default.
    pub fn reuse_port(self, enabled: bool) -> Self {
        Self { reuse_port: enabled, ..self }
    }

    /// Sets `IPV6_V6ONLY`: whether an IPv6 socket rejects IPv4 peers. The default is the system's.
    pub fn only_v6(self, enabled: bool) -> Self {
        Self { only_v6: Some(enabled), ..self }
    }

    /// Sets the maximum length of the accept queue. The default is the system's limit.
    pub fn backlog(self, length: u32) -> Self {
        Self { backlog: Some(length), ..self }
    }

    /// Creates a non-blocking listener that is not registered with a loop.
    pub(crate) fn listen(self, addr: impl ToSocketAddrs) -> io::Result<std::net::TcpListener> {
        self.bind(&addr.to_target(), SocketType::STREAM).map(Into::into)
    }

    pub(super) fn bind(self, target: &Target, socket_type: SocketType) -> io::Result<OwnedFd> {
        target.try_each("bind", target.resolve_blocking()?, |addr| self.bind_one(addr, socket_type))
    }

    fn bind_one(self, addr: SocketAddr, socket_type: SocketType) -> io::Result<OwnedFd> {
        let is_tcp = socket_type == SocketType::STREAM;
        let socket = socket::open(addr, socket_type)?;
        if self.reuse_address.unwrap_or(is_tcp) {
            sockopt::set_socket_reuseaddr(&socket, true)?;
        }
        if self.reuse_port {
            sockopt::set_socket_reuseport(&socket, true)?;
        }
        if let (Some(enabled), true) = (self.only_v6, addr.is_ipv6()) {
            sockopt::set_ipv6_v6only(&socket, enabled)?;
        }
        rustix::net::bind(&socket, &addr)?;
        if is_tcp {
            // The kernel clamps the backlog to `somaxconn`.
            let backlog = self.backlog.and_then(|n| n.try_into().ok()).unwrap_or(i32::MAX);
            rustix::net::listen(&socket, backlog)?;
        }
        Ok(socket)
    }
}

/// Options for [`TcpStream::connect_with`](super::TcpStream::connect_with), which are applied before
/// the handshake.
///
/// ```
/// use handbell::net::{ConnectOptions, TcpListener, TcpStream};
///
/// handbell::block_on(async {
///     let listener = TcpListener::bind("127.0.0.1:0")?;
///     let options = ConnectOptions::new().local_addr(([127, 0, 0, 1], 0)).nodelay(true);
///     let stream = TcpStream::connect_with(listener.local_addr()?, options).await?;
///     assert!(stream.nodelay()?);
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct ConnectOptions {
    local_addr: Option<SocketAddr>,
    reuse_address: bool,
    reuse_port: bool,
    nodelay: bool,
    keepalive: Option<Duration>,
    recv_buffer_size: Option<usize>,
    send_buffer_size: Option<usize>,
}

impl ConnectOptions {
    /// Returns the options that `connect` uses: the system's defaults.
    pub const fn new() -> Self {
        Self {
            local_addr: None,
            reuse_address: false,
            reuse_port: false,
            nodelay: false,
            keepalive: None,
            recv_buffer_size: None,
            send_buffer_size: None,
        }
    }

    /// Binds the socket to the source address `addr`. Port 0 selects any free port. Destinations in
    /// the other address family are skipped.
    #[doc(alias = "bind")]
    pub fn local_addr(self, addr: impl Into<SocketAddr>) -> Self {
        Self { local_addr: Some(addr.into()), ..self }
    }

    /// Sets `SO_REUSEADDR`, which allows binding a local port that is in `TIME_WAIT`.
    pub fn reuse_address(self, enabled: bool) -> Self {
        Self { reuse_address: enabled, ..self }
    }

    /// Sets `SO_REUSEPORT`, which allows sharing the local address with a listener.
    pub fn reuse_port(self, enabled: bool) -> Self {
        Self { reuse_port: enabled, ..self }
    }

    /// Sets `TCP_NODELAY`.
    pub fn nodelay(self, enabled: bool) -> Self {
        Self { nodelay: enabled, ..self }
    }

    /// Configures keepalive as [`TcpStream::set_keepalive`](super::TcpStream::set_keepalive) does.
    pub fn keepalive(self, idle: Option<Duration>) -> Self {
        Self { keepalive: idle, ..self }
    }

    /// Sets `SO_RCVBUF`, in bytes. It determines the window scale that the handshake negotiates.
    pub fn recv_buffer_size(self, size: usize) -> Self {
        Self { recv_buffer_size: Some(size), ..self }
    }

    /// Sets `SO_SNDBUF`, in bytes.
    pub fn send_buffer_size(self, size: usize) -> Self {
        Self { send_buffer_size: Some(size), ..self }
    }

    /// Creates a configured socket, and starts a non-blocking `connect` to `addr`.
    pub(super) fn start_connect(&self, addr: SocketAddr) -> io::Result<std::net::TcpStream> {
        let socket = socket::open(addr, SocketType::STREAM)?;
        if self.reuse_address {
            sockopt::set_socket_reuseaddr(&socket, true)?;
        }
        if self.reuse_port {
            sockopt::set_socket_reuseport(&socket, true)?;
        }
        if self.nodelay {
            sockopt::set_tcp_nodelay(&socket, true)?;
        }
        if self.keepalive.is_some() {
            socket::set_keepalive(&socket, self.keepalive)?;
        }
        if let Some(size) = self.recv_buffer_size {
            sockopt::set_socket_recv_buffer_size(&socket, size)
                .map_err(|errno| add_context("set recv_buffer_size to", size, errno.into()))?;
        }
        if let Some(size) = self.send_buffer_size {
            sockopt::set_socket_send_buffer_size(&socket, size)
                .map_err(|errno| add_context("set send_buffer_size to", size, errno.into()))?;
        }
        if let Some(local_addr) = self.local_addr {
            if local_addr.is_ipv4() != addr.is_ipv4() {
                let message = format!("local_addr {local_addr} is in another address family");
                return Err(io::Error::new(ErrorKind::InvalidInput, message));
            }
            socket::bind_source(&socket, local_addr)
                .map_err(|error| add_context("bind", local_addr, error))?;
        }
        socket::start_connect(&socket, addr)?;
        Ok(socket.into())
    }
}
