//! The public handle of a connection, and its socket options.

use std::cell::RefMut;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{self as unix, UnixStream};
use std::panic::Location;
use std::rc::Rc;
use std::time::Duration;

use rustix::net::sockopt;

use super::driver::ConnectionDriver;
use super::state::{Flags, Inner, State, Waiters};
use super::{ConnectionSet, Handler, PeerAddr, Settings, Socket, UNSPECIFIED_ADDR};
use crate::net::UCred;
use crate::sys::socket;
use crate::util::{Event, SourceLocation};
use crate::{ChannelId, EventLoop};

/// A handle to a TCP, Unix or TLS connection, for its handler and for the timers and tasks of its
/// loop. For another thread, use [`remote`](Self::remote).
///
/// Cloning is cheap. Once the connection has closed, sending returns an error.
///
/// # Reply handles
///
/// A handle that is cloned during `on_message`, `on_resume` or `on_write_complete` is a *reply
/// handle*, and so are its clones. While one is alive, the peer's half-close or a server's shutdown
/// does not close the connection: see [`close_after_replies`](Self::close_after_replies). Other
/// handles, such as one that `on_connect` adds to a list of members, delay nothing.
///
/// ```
/// use std::io;
/// use std::time::Duration;
/// use handbell::tcp::{Buffer, Connection, Handler};
///
/// struct DelayedEcho;
///
/// impl Handler for DelayedEcho {
///     fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
///         let (conn, message) = (conn.clone(), input.split());
///         handbell::spawn(async move {
///             handbell::time::sleep(Duration::from_secs(1)).await;
///             conn.send(message)
///         });
///         Ok(())
///     }
/// }
/// ```
pub struct Connection {
    inner: Rc<Inner>,
    is_reply_handle: bool,
}

/// Identifies a connection among all that this process has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(ChannelId);

impl Connection {
    /// Registers a connected socket with this thread's loop, with a client's default settings.
    /// `handler` is first called at the end of the iteration.
    ///
    /// # Errors
    ///
    /// If the socket is not connected, or cannot be registered.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn from_std(socket: TcpStream, handler: impl Handler) -> io::Result<Self> {
        let peer = PeerAddr::Ip(socket.peer_addr()?);
        Self::register(socket.into(), peer, Box::new(handler))
    }

    /// Like [`from_std`](Self::from_std), for a Unix socket.
    ///
    /// # Errors
    ///
    /// If the socket is not connected, or cannot be registered.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn from_std_unix(socket: UnixStream, handler: impl Handler) -> io::Result<Self> {
        let peer = socket.peer_addr()?.into();
        Self::register(socket.into(), peer, Box::new(handler))
    }

    #[track_caller]
    fn register(fd: OwnedFd, peer: PeerAddr, handler: Box<dyn Handler>) -> io::Result<Self> {
        let event_loop = EventLoop::expect_current();
        socket::prepare(&fd)?;
        let set = ConnectionSet::new(&event_loop, Settings::CLIENT, Location::caller(), None);
        set.register(&event_loop, Socket { fd, peer }, handler, None)
    }

    /// A key for this connection in maps, on any thread.
    pub fn id(&self) -> ConnectionId {
        ConnectionId(self.channel())
    }

    /// The peer's address, also after the connection has closed. On a Unix socket it is
    /// `0.0.0.0:0`: see [`unix_peer_addr`](Self::unix_peer_addr) and [`peer_cred`](Self::peer_cred).
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer().to_ip()
    }

    /// Whether the transport is a Unix socket.
    #[inline]
    pub fn is_unix(&self) -> bool {
        self.inner.peer.is_unix()
    }

    /// The address of the peer's Unix socket. `None` on TCP, or if that socket is unnamed, as most
    /// clients' are.
    pub fn unix_peer_addr(&self) -> Option<unix::SocketAddr> {
        if let PeerAddr::Unix(Some(addr)) = self.peer() { Some(*addr) } else { None }
    }

    /// The credentials that the peer of a Unix socket had when it connected.
    ///
    /// # Errors
    ///
    /// `Unsupported` on TCP, and `NotConnected` once the connection has closed.
    pub fn peer_cred(&self) -> io::Result<UCred> {
        if !self.is_unix() {
            return Err(io::Error::new(ErrorKind::Unsupported, "peer_cred requires a Unix socket"));
        }
        self.call_on_socket(|fd| socket::get_peer_credentials(fd))
    }

    /// Whether it accepts sends: it has not been shut down or closed, and has not failed.
    pub fn is_open(&self) -> bool {
        self.apply_remote_commands();
        self.state().writer.is_open()
    }

    /// Whether it has ended, and its fd is closed.
    pub fn is_closed(&self) -> bool {
        self.state().is_closed()
    }

    /// The local address. On a Unix socket it is `0.0.0.0:0`.
    ///
    /// # Errors
    ///
    /// `NotConnected` once the connection has closed, as for all socket options.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.call_on_tcp_socket(
            UNSPECIFIED_ADDR,
            |fd| Ok(rustix::net::getsockname(fd)?.try_into()?),
        )
    }

    /// Whether `TCP_NODELAY` is set. Always true on a Unix socket, which never delays a write.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](Self::local_addr).
    pub fn nodelay(&self) -> io::Result<bool> {
        self.call_on_tcp_socket(true, |fd| Ok(sockopt::tcp_nodelay(fd)?))
    }

    /// Sets `TCP_NODELAY`. It has no effect on a Unix socket.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](Self::local_addr).
    pub fn set_nodelay(&self, enabled: bool) -> io::Result<()> {
        self.call_on_tcp_socket((), |fd| Ok(sockopt::set_tcp_nodelay(fd, enabled)?))
    }

    /// The time without traffic after which keepalive probes start, if they are enabled.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](Self::local_addr).
    pub fn keepalive(&self) -> io::Result<Option<Duration>> {
        self.call_on_tcp_socket(None, |fd| socket::get_keepalive(fd))
    }

    /// Enables keepalive probes after `idle` without traffic; `None` disables them. It has no effect
    /// on a Unix socket.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](Self::local_addr).
    pub fn set_keepalive(&self, idle: Option<Duration>) -> io::Result<()> {
        self.call_on_tcp_socket((), |fd| socket::set_keepalive(fd, idle))
    }

    /// Calls `f` with the socket, for any other option. Reading or writing it bypasses the buffers.
    ///
    /// # Errors
    ///
    /// As for [`local_addr`](Self::local_addr); if the process is out of fds; and those of `f`.
    pub fn with_socket<R>(&self, f: impl FnOnce(BorrowedFd<'_>) -> io::Result<R>) -> io::Result<R> {
        // A duplicate, because `f` may abort the connection.
        f(self.call_on_socket(|fd| fd.try_clone_to_owned())?.as_fd())
    }

    fn call_on_socket<R>(&self, f: impl FnOnce(BorrowedFd<'_>) -> io::Result<R>) -> io::Result<R> {
        let closed = || io::Error::new(ErrorKind::NotConnected, "the connection is closed");
        f(self.state().socket.as_ref().ok_or_else(closed)?.as_fd())
    }

    fn call_on_tcp_socket<R>(
        &self,
        unix_result: R,
        f: impl FnOnce(BorrowedFd<'_>) -> io::Result<R>,
    ) -> io::Result<R> {
        self.call_on_socket(|fd| if self.is_unix() { Ok(unix_result) } else { f(fd) })
    }

    /// Creates a handle that is not a reply handle.
    #[inline]
    pub(super) fn from_inner(inner: Rc<Inner>) -> Self {
        Self { inner, is_reply_handle: false }
    }

    /// Like `clone`, but the result is never a reply handle.
    #[inline]
    pub(crate) fn clone_untracked(&self) -> Self {
        Self::from_inner(Rc::clone(&self.inner))
    }

    /// Whether a handle that is derived from this one now is a reply handle.
    #[inline]
    pub(super) fn derives_reply_handles(&self) -> bool {
        self.is_reply_handle || self.has_flag(Flags::REPLYING)
    }

    #[inline]
    pub(super) fn inner(&self) -> &Rc<Inner> {
        &self.inner
    }

    #[inline]
    pub(super) fn state(&self) -> RefMut<'_, State> {
        self.inner.state.borrow_mut()
    }

    #[inline]
    pub(super) fn set(&self) -> &Rc<ConnectionSet> {
        &self.inner.set
    }

    #[inline]
    pub(super) fn settings(&self) -> &Settings {
        self.set().settings()
    }

    #[inline]
    pub(super) fn driver(&self) -> &ConnectionDriver {
        self.set().driver()
    }

    #[inline]
    pub(super) fn location(&self) -> SourceLocation {
        self.set().location()
    }

    #[inline]
    pub(super) fn channel(&self) -> ChannelId {
        self.inner.channel
    }

    pub(super) fn peer(&self) -> PeerAddr {
        self.driver().peers().get(self.inner.peer)
    }

    /// Whether any of `flags` is set.
    #[inline]
    pub(super) fn has_flag(&self, flags: Flags) -> bool {
        self.inner.flags.get().intersects(flags)
    }

    /// Sets or clears `flag`, and returns its previous value.
    #[inline]
    pub(super) fn replace_flag(&self, flag: Flags, value: bool) -> bool {
        let old = self.inner.flags.get();
        self.inner.flags.set(if value { old | flag } else { old - flag });
        old.intersects(flag)
    }

    /// Waits for the next notification of one of the connection's events.
    pub(super) async fn wait_for_event(&self, select: fn(&Waiters) -> &Event) {
        let waiters = Rc::clone(self.state().cold().waiters.get_or_insert_default());
        select(&waiters).wait().await;
        drop(waiters);
        self.state().release_cold_state();
    }

    fn release_reply_handle(&self) {
        let state = &mut *self.state();
        state.cold().reply_handle_count -= 1;
        if state.cold().reply_handle_count == 0 && self.has_flag(Flags::CLOSE_AFTER_REPLIES) {
            self.schedule();
        }
        state.release_cold_state();
    }
}

impl Clone for Connection {
    #[inline]
    fn clone(&self) -> Self {
        let is_reply_handle = self.derives_reply_handles();
        if is_reply_handle {
            self.state().cold().reply_handle_count += 1;
        }
        Self { inner: Rc::clone(&self.inner), is_reply_handle }
    }
}

impl Drop for Connection {
    #[inline]
    fn drop(&mut self) {
        if self.is_reply_handle {
            self.release_reply_handle();
        }
    }
}

impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.inner, &other.inner)
    }
}

impl Eq for Connection {}

impl Hash for Connection {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id().hash(hasher);
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state();
        let (is_open, is_closed) = (state.writer.is_open(), state.is_closed());
        let queued_bytes = state.queued_bytes();
        drop(state);
        f.debug_struct("Connection")
            .field("peer", &format_args!("{}", self.peer()))
            .field("is_open", &is_open)
            .field("is_closed", &is_closed)
            .field("queued_bytes", &queued_bytes)
            .finish()
    }
}
