//! The constructors, addressed transfers and options of UDP sockets.

mod batch;
mod gro;
mod segments;

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::panic::Location;
use std::rc::Rc;
use std::task::{Context, Poll};

pub use batch::RecvBatch;
pub use gro::CoalescedDatagramsError;
pub(super) use gro::GroState;
use rustix::net::{SocketType, sockopt};

use super::addr::Target;
use super::datagram::Datagram;
use super::{BindOptions, Socket, ToSocketAddrs};
use crate::sys::socket::{self, RecvMode};
use crate::{Channel, ChannelId, EventLoop, Interest};

/// A UDP socket. Any number of tasks may send and receive on it at once.
///
/// ```
/// use handbell::net::UdpSocket;
///
/// handbell::block_on(async {
///     let sender = UdpSocket::bind("127.0.0.1:0")?;
///     let receiver = UdpSocket::bind("127.0.0.1:0")?;
///     sender.send_to(b"ping", receiver.local_addr()?).await?;
///     let mut buf = [0; 16];
///     assert_eq!(receiver.recv_from(&mut buf).await?, (4, sender.local_addr()?));
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
pub type UdpSocket = Socket<std::net::UdpSocket, Datagram>;

impl UdpSocket {
    /// Binds the first of the addresses that can be bound. Port 0 selects any free port. A host
    /// name is resolved on this thread, which blocks.
    ///
    /// # Errors
    ///
    /// As for [`TcpListener::bind`](super::TcpListener::bind).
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
        Self::register_nonblocking(
            options.bind(&addr.to_target(), SocketType::DGRAM)?.into(),
            Datagram::default(),
            Location::caller(),
        )
    }

    /// Sets the destination of [`send`](Self::send), and restricts receiving to that address.
    ///
    /// # Errors
    ///
    /// If the address cannot be resolved, or there is no route to it.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: if the future is dropped, the socket is unchanged.
    pub async fn connect(&self, addr: impl ToSocketAddrs) -> io::Result<()> {
        let target = addr.to_target();
        target.try_each("connect to", self.resolve(&target).await?, |addr| {
            self.channel.get_ref().connect(addr)
        })
    }

    /// Sends one datagram. Of several addresses, it uses the first in this socket's family. A host
    /// name is resolved again on every call.
    ///
    /// # Errors
    ///
    /// If the address cannot be resolved or reached, or the datagram is too large.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: if the future is dropped, nothing was sent.
    pub async fn send_to(&self, buf: &[u8], addr: impl ToSocketAddrs) -> io::Result<usize> {
        let addr = self.resolve_first(addr).await?;
        self.channel.write_with(|socket| socket::send_to(socket, buf, addr)).await
    }

    /// Like [`send_to`](#method.send_to), without waiting.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if the send buffer is full, and as for `send_to`.
    pub fn try_send_to(&self, buf: &[u8], addr: SocketAddr) -> io::Result<usize> {
        self.channel.try_io(Interest::WRITABLE, |socket| socket::send_to(socket, buf, addr))
    }

    /// The poll form of [`send_to`](#method.send_to).
    ///
    /// # Errors
    ///
    /// As for `send_to`.
    pub fn poll_send_to(
        &self,
        cx: &mut Context<'_>,
        buf: &[u8],
        addr: SocketAddr,
    ) -> Poll<io::Result<usize>> {
        self.channel.poll_write_with(cx, |socket| socket::send_to(socket, buf, addr))
    }

    /// Like [`recv_from`](Self::recv_from), but leaves the datagram queued.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv).
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn peek_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.channel.read_with(|_| self.receive_from(buf, RecvMode::Peek)).await
    }

    /// Like [`peek_from`](Self::peek_from), but returns `WouldBlock` instead of waiting.
    pub fn try_peek_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.channel.try_io(Interest::READABLE, |_| self.receive_from(buf, RecvMode::Peek))
    }

    /// The poll form of [`peek_from`](Self::peek_from), with the same errors.
    pub fn poll_peek_from(
        &self,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        self.channel.poll_read_with(cx, |_| self.receive_from(buf, RecvMode::Peek))
    }

    /// Waits for a datagram, and returns its source address without consuming it. Errors and cancel
    /// safety are as for [`peek_from`](Self::peek_from).
    pub async fn peek_sender(&self) -> io::Result<SocketAddr> {
        Ok(self.peek_from(&mut []).await?.1)
    }

    /// Like [`peek_sender`](Self::peek_sender), but returns `WouldBlock` instead of waiting.
    pub fn try_peek_sender(&self) -> io::Result<SocketAddr> {
        Ok(self.try_peek_from(&mut [])?.1)
    }

    /// The poll form of [`peek_sender`](Self::peek_sender), with the same errors.
    pub fn poll_peek_sender(&self, cx: &mut Context<'_>) -> Poll<io::Result<SocketAddr>> {
        self.poll_peek_from(cx, &mut []).map_ok(|(_, source)| source)
    }

    /// Calls `f` in every iteration of the loop in which a datagram or an error is pending, until
    /// [`EventLoop::unwatch`] or until `f` [fails](EventLoop::on_failure). `WouldBlock` from a `try_`
    /// method is not a failure, nor is an ICMP error such as `ConnectionRefused`, which concerns only
    /// an earlier datagram. Other owners of the socket can still use it, also from tasks.
    ///
    /// ```
    /// use std::rc::Rc;
    /// use handbell::net::{RecvBatch, UdpSocket};
    ///
    /// let event_loop = handbell::EventLoop::new()?;
    /// let socket = Rc::new(UdpSocket::bind("127.0.0.1:0")?);
    /// let mut batch = RecvBatch::new();
    /// socket.watch(move |event_loop, socket| {
    ///     socket.try_recv_batch(&mut batch)?;
    ///     for (datagram, source) in batch.iter() {
    ///         println!("{} bytes from {source}", datagram.len());
    ///     }
    ///     event_loop.quit();
    ///     Ok(())
    /// })?;
    /// socket.try_send_segments_to(&[0; 3000], 1200, socket.local_addr()?)?;
    /// event_loop.run()?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the fd limit has been reached: the watch uses a duplicate of the socket's fd.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn watch(
        self: &Rc<Self>,
        mut f: impl FnMut(&EventLoop, &Self) -> io::Result<()> + 'static,
    ) -> io::Result<ChannelId> {
        let (socket, location) = (Rc::clone(self), Location::caller());
        // The socket's own channel stays edge-triggered for tasks.
        let channel = Channel::register_nonblocking(self.channel.get_ref().try_clone()?, location)?;
        let callback = move |event_loop: &EventLoop, _: &_| match f(event_loop, &socket) {
            Err(error)
                if error.kind() == ErrorKind::WouldBlock && error.raw_os_error().is_none() =>
            {
                Ok(())
            }
            Err(error) if is_icmp_error(&error) => Ok(()),
            result => result,
        };
        channel.register_callback(
            &EventLoop::expect_current(),
            Interest::READABLE,
            location,
            callback,
        )
    }

    #[inline]
    async fn resolve_first(&self, addr: impl ToSocketAddrs) -> io::Result<SocketAddr> {
        match addr.to_target() {
            Target::One(addr) => Ok(addr),
            target => Ok(Box::pin(self.resolve(&target)).await?[0]),
        }
    }

    /// Resolves `target`, and sorts the addresses of this socket's family first.
    async fn resolve(&self, target: &Target) -> io::Result<Vec<SocketAddr>> {
        let (addrs, is_ipv4) = (target.resolve().await?, self.local_addr()?.is_ipv4());
        let (same, other): (Vec<_>, _) = addrs.iter().partition(|addr| addr.is_ipv4() == is_ipv4);
        Ok([same, other].concat())
    }
}

fn is_icmp_error(error: &io::Error) -> bool {
    use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
    error.raw_os_error().is_some()
        && matches!(error.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable)
}

/// Socket options. Each method returns the OS error if its system call fails.
impl UdpSocket {
    /// Returns whether sending to a broadcast address is allowed, `SO_BROADCAST`.
    pub fn broadcast(&self) -> io::Result<bool> {
        self.channel.get_ref().broadcast()
    }

    /// Sets `SO_BROADCAST`.
    pub fn set_broadcast(&self, enabled: bool) -> io::Result<()> {
        self.channel.get_ref().set_broadcast(enabled)
    }

    /// Returns the time to live of outgoing packets, `IP_TTL`.
    pub fn ttl(&self) -> io::Result<u32> {
        self.channel.get_ref().ttl()
    }

    /// Sets `IP_TTL`.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.channel.get_ref().set_ttl(ttl)
    }

    /// Joins `group` on the interface with the address `interface`. With `0.0.0.0`, the kernel
    /// selects the interface.
    pub fn join_multicast_v4(&self, group: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        self.channel.get_ref().join_multicast_v4(group, interface)
    }

    /// Reverses [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        self.channel.get_ref().leave_multicast_v4(group, interface)
    }

    /// Returns whether outgoing multicasts are looped back to this host, `IP_MULTICAST_LOOP`.
    pub fn multicast_loop_v4(&self) -> io::Result<bool> {
        self.channel.get_ref().multicast_loop_v4()
    }

    /// Sets `IP_MULTICAST_LOOP`.
    pub fn set_multicast_loop_v4(&self, enabled: bool) -> io::Result<()> {
        self.channel.get_ref().set_multicast_loop_v4(enabled)
    }

    /// Returns the time to live of outgoing multicasts, `IP_MULTICAST_TTL`.
    pub fn multicast_ttl_v4(&self) -> io::Result<u32> {
        self.channel.get_ref().multicast_ttl_v4()
    }

    /// Sets `IP_MULTICAST_TTL`.
    pub fn set_multicast_ttl_v4(&self, ttl: u32) -> io::Result<()> {
        self.channel.get_ref().set_multicast_ttl_v4(ttl)
    }

    /// Selects the interface for outgoing multicasts, `IP_MULTICAST_IF`.
    pub fn set_multicast_if_v4(&self, interface: &Ipv4Addr) -> io::Result<()> {
        Ok(sockopt::set_ip_multicast_if(self, interface)?)
    }

    /// Joins `group` on the interface with the index `interface`. With 0, the kernel selects the
    /// interface.
    pub fn join_multicast_v6(&self, group: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.channel.get_ref().join_multicast_v6(group, interface)
    }

    /// Reverses [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&self, group: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.channel.get_ref().leave_multicast_v6(group, interface)
    }

    /// Returns whether outgoing multicasts are looped back to this host, `IPV6_MULTICAST_LOOP`.
    pub fn multicast_loop_v6(&self) -> io::Result<bool> {
        self.channel.get_ref().multicast_loop_v6()
    }

    /// Sets `IPV6_MULTICAST_LOOP`.
    pub fn set_multicast_loop_v6(&self, enabled: bool) -> io::Result<()> {
        self.channel.get_ref().set_multicast_loop_v6(enabled)
    }

    /// Selects the interface for outgoing multicasts, `IPV6_MULTICAST_IF`.
    pub fn set_multicast_if_v6(&self, interface: u32) -> io::Result<()> {
        Ok(sockopt::set_ipv6_multicast_if(self, interface)?)
    }
}
