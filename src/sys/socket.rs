//! Socket calls that std lacks, or that can block or raise `SIGPIPE` in std's form.
//!
//! `O_NONBLOCK` belongs to the open file description, so the owner of a duplicate fd can clear it.
//! Transfers therefore pass `MSG_DONTWAIT`, and calls that take no such flag set `O_NONBLOCK` first.

use std::ffi::c_int;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{self as unix, UnixListener, UnixStream};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketType, sockopt,
};

pub use super::socket_unix::UCred;
pub(crate) use super::socket_unix::{get_peer_credentials, recv_with_fds, send_with_fds};

/// `IOV_MAX`: the maximum number of buffers in one vectored call.
pub(crate) const MAX_BUFFERS: usize = 1024;

/// Creates a non-blocking, close-on-exec socket in the address family of `addr`.
pub(crate) fn open(addr: SocketAddr, socket_type: SocketType) -> io::Result<OwnedFd> {
    let family = if addr.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    cfg_select! {
        target_vendor = "apple" => {
            let socket = rustix::net::socket(family, socket_type, None)?;
            rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
            prepare(&socket)?;
            Ok(socket)
        }
        _ => {
            use rustix::net::SocketFlags;
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            Ok(rustix::net::socket_with(family, socket_type, flags, None)?)
        }
    }
}

/// Configures a socket that was created elsewhere as [`open`] would have.
pub(crate) fn prepare(socket: impl AsFd) -> io::Result<()> {
    // std does not set it on a socket pair. It fails only on a socket that is already disconnected.
    #[cfg(target_vendor = "apple")]
    let _ = sockopt::set_socket_nosigpipe(&socket, true);
    set_nonblocking(socket, true)
}

/// Whether `socket` is `SOCK_STREAM`. On other types a read stops at each message boundary.
pub(crate) fn is_byte_stream(socket: impl AsFd) -> io::Result<bool> {
    Ok(sockopt::socket_type(socket)? == SocketType::STREAM)
}

/// Binds the source address of a socket that will connect.
pub(crate) fn bind_source(socket: impl AsFd, addr: SocketAddr) -> io::Result<()> {
    // Defers the choice of an ephemeral port to `connect`, which can reuse one port for several
    // destinations. It is an optimization, so an error is ignored.
    #[cfg(target_os = "linux")]
    let _ = set_option(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
    Ok(rustix::net::bind(socket, &addr)?)
}

/// Starts a non-blocking `connect`.
pub(crate) fn start_connect(socket: impl AsFd, addr: SocketAddr) -> io::Result<()> {
    match rustix::net::connect(socket, &addr) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

pub(crate) fn set_nonblocking(socket: impl AsFd, nonblocking: bool) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(socket, nonblocking)?)
}

/// Accepts a connection as a non-blocking, close-on-exec socket.
pub(crate) fn accept_tcp(listener: &TcpListener) -> io::Result<(TcpStream, SocketAddr)> {
    set_nonblocking(listener, true)?;
    cfg_select! {
        target_vendor = "apple" => {
            let (socket, peer) = listener.accept()?;
            prepare(&socket)?;
            Ok((socket, peer))
        }
        _ => {
            use rustix::net::SocketFlags;
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let (socket, peer) = rustix::net::acceptfrom_with(listener, flags)?;
            // The BSDs return no address for a connection that was reset while queued.
            Ok((socket.into(), peer.ok_or(Errno::CONNABORTED)?.try_into()?))
        }
    }
}

/// As [`accept_tcp`]. It calls std, because no public constructor of `unix::SocketAddr` can
/// represent every address that the kernel returns.
pub(crate) fn accept_unix(listener: &UnixListener) -> io::Result<(UnixStream, unix::SocketAddr)> {
    set_nonblocking(listener, true)?;
    let (socket, peer) = listener.accept()?;
    prepare(&socket)?;
    Ok((socket, peer))
}

/// Whether an `accept` error concerns one queued connection only, so that the next call may succeed.
pub(crate) fn is_aborted_connection(error: &io::Error) -> bool {
    // Linux also returns a new connection's pending network error from `accept`.
    const ERRNOS: &[Errno] = &[
        Errno::CONNABORTED,
        Errno::CONNRESET,
        Errno::INTR,
        Errno::PROTO,
        Errno::NOPROTOOPT,
        Errno::OPNOTSUPP,
        Errno::NETDOWN,
        Errno::NETUNREACH,
        Errno::HOSTDOWN,
        Errno::HOSTUNREACH,
        #[cfg(target_os = "linux")]
        Errno::NONET,
    ];
    Errno::from_io_error(error).is_some_and(|errno| ERRNOS.contains(&errno))
}

/// Returns the flags with which a send on `socket` neither blocks nor raises `SIGPIPE`.
#[inline]
pub(super) fn prepare_send(socket: impl AsFd) -> io::Result<SendFlags> {
    cfg_select! {
        // XNU's `sosend` tests only the socket's own flag when the send buffer is full.
        // `SO_NOSIGPIPE` replaces `MSG_NOSIGNAL`.
        target_vendor = "apple" => set_nonblocking(socket, true).map(|()| SendFlags::DONTWAIT),
        _ => {
            let _ = socket;
            Ok(SendFlags::DONTWAIT | SendFlags::NOSIGNAL)
        }
    }
}

#[inline]
pub(crate) fn send(socket: impl AsFd, buf: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(&socket, buf, prepare_send(&socket)?)?)
}

#[inline]
pub(crate) fn send_to(socket: impl AsFd, buf: &[u8], addr: SocketAddr) -> io::Result<usize> {
    Ok(rustix::net::sendto(&socket, buf, prepare_send(&socket)?, &addr)?)
}

/// Sends from the first [`MAX_BUFFERS`] of `bufs`.
pub(crate) fn send_vectored(socket: impl AsFd, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
    let bufs = &bufs[..bufs.len().min(MAX_BUFFERS)];
    let flags = prepare_send(&socket)?;
    Ok(rustix::net::sendmsg(socket, bufs, &mut SendAncillaryBuffer::default(), flags)?)
}

/// Whether a receive removes its data from the socket's queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecvMode {
    Consume,
    Peek,
}

impl RecvMode {
    #[inline]
    pub(super) fn to_flags(self) -> RecvFlags {
        match self {
            Self::Consume => RecvFlags::DONTWAIT,
            Self::Peek => RecvFlags::DONTWAIT | RecvFlags::PEEK,
        }
    }
}

#[inline]
pub(crate) fn recv(socket: impl AsFd, buf: &mut [u8], mode: RecvMode) -> io::Result<usize> {
    Ok(rustix::net::recv(socket, buf, mode.to_flags())?.0)
}

/// Initializes as many leading bytes of `buf` as it returns.
#[inline]
#[cfg_attr(not(feature = "hyper"), expect(dead_code))]
pub(crate) fn recv_uninit(socket: impl AsFd, buf: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    let ((filled, _), _) = rustix::net::recv(socket, buf, RecvFlags::DONTWAIT)?;
    Ok(filled.len())
}

/// Receives from an IP socket. The source address is `None` at EOF, after `shutdown`.
#[inline]
pub(crate) fn recv_from(
    socket: impl AsFd,
    buf: &mut [u8],
    mode: RecvMode,
) -> io::Result<(usize, Option<SocketAddr>)> {
    let (len, _, source) = rustix::net::recvfrom(socket, buf, mode.to_flags())?;
    Ok((len, source.map(SocketAddr::try_from).transpose()?))
}

/// Returns the byte count, and whether a short read implies an empty receive queue. A read from a
/// Unix socket also stops at ancillary data, which Linux then reports with `MSG_CTRUNC`.
///
/// `rustix::net::recvmsg` also requests the source address, which adds 3% to a small message.
#[inline]
#[expect(unsafe_code)]
pub(crate) fn recv_vectored(
    socket: impl AsFd,
    bufs: &mut [IoSliceMut<'_>],
) -> io::Result<(usize, bool)> {
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: a zeroed `msghdr` is valid, and `IoSliceMut` has the layout of `iovec`.
    let (len, flags) = unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (bufs.as_mut_ptr().cast(), bufs.len() as _);
        (libc::recvmsg(fd, &mut header, libc::MSG_DONTWAIT), header.msg_flags)
    };
    let len = usize::try_from(len).map_err(|_| io::Error::last_os_error())?;
    Ok((len, cfg!(target_os = "linux") && flags & libc::MSG_CTRUNC == 0))
}

/// Shuts down the write direction. It succeeds if the peer has already closed without a reset.
pub(crate) fn shutdown_write(socket: impl AsFd) -> io::Result<()> {
    match rustix::net::shutdown(&socket, Shutdown::Write) {
        // The connection has already ended, and `SO_ERROR` holds the reason.
        Err(Errno::NOTCONN) => match sockopt::socket_error(socket)? {
            // `EPIPE`: the peer closed before the final write, typically TLS `close_notify`.
            Err(Errno::PIPE) => Ok(()),
            pending => Ok(pending?),
        },
        result => Ok(result?),
    }
}

pub(crate) fn shutdown(socket: impl AsFd, how: std::net::Shutdown) -> io::Result<()> {
    let how = match how {
        std::net::Shutdown::Read => Shutdown::Read,
        std::net::Shutdown::Write => Shutdown::Write,
        std::net::Shutdown::Both => Shutdown::Both,
    };
    Ok(rustix::net::shutdown(socket, how)?)
}

/// Reads and clears `SO_ERROR`.
pub(crate) fn take_error(socket: impl AsFd) -> io::Result<Option<io::Error>> {
    Ok(sockopt::socket_error(socket)?.err().map(Into::into))
}

/// Enables keepalive probes after `idle` without traffic; `None` disables them.
pub(crate) fn set_keepalive(socket: impl AsFd, idle: Option<Duration>) -> io::Result<()> {
    if let Some(idle) = idle {
        // Linux accepts whole seconds in this range.
        let idle = idle.clamp(Duration::from_secs(1), Duration::from_secs(i16::MAX as u64));
        sockopt::set_tcp_keepidle(&socket, idle)?;
    }
    Ok(sockopt::set_socket_keepalive(socket, idle.is_some())?)
}

pub(crate) fn get_keepalive(socket: impl AsFd) -> io::Result<Option<Duration>> {
    Ok(sockopt::socket_keepalive(&socket)?.then(|| sockopt::tcp_keepidle(&socket)).transpose()?)
}

/// On Apple systems `SO_LINGER` counts clock ticks.
const SO_LINGER_SECONDS: c_int = cfg_select! {
    target_vendor = "apple" => libc::SO_LINGER_SEC,
    _ => libc::SO_LINGER,
};

/// Sets `SO_LINGER`, with `timeout` rounded up to whole seconds.
pub(crate) fn set_linger(socket: impl AsFd, timeout: Option<Duration>) -> io::Result<()> {
    let seconds = timeout.unwrap_or_default().as_nanos().div_ceil(1_000_000_000);
    let l_linger = seconds.try_into().map_err(|_| {
        let message = format!("the linger timeout must be at most {}s, got {seconds}s", c_int::MAX);
        io::Error::new(ErrorKind::InvalidInput, message)
    })?;
    let linger = libc::linger { l_onoff: timeout.is_some().into(), l_linger };
    set_option(socket, libc::SOL_SOCKET, SO_LINGER_SECONDS, linger)
}

#[expect(unsafe_code)]
pub(crate) fn get_linger(socket: impl AsFd) -> io::Result<Option<Duration>> {
    // SAFETY: `linger` consists of integers.
    let linger: libc::linger = unsafe { get_option(socket, libc::SOL_SOCKET, SO_LINGER_SECONDS)? };
    Ok((linger.l_onoff != 0).then(|| Duration::from_secs(linger.l_linger.unsigned_abs().into())))
}

/// `setsockopt`, for options that rustix lacks.
#[expect(unsafe_code)]
pub(super) fn set_option<T: Copy>(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
    value: T,
) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads at most `len` bytes of `value`.
    match unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// `getsockopt`, for options that rustix lacks.
///
/// # Safety
///
/// Every bit pattern must be a valid `T`.
#[expect(unsafe_code)]
pub(super) unsafe fn get_option<T>(socket: impl AsFd, level: c_int, name: c_int) -> io::Result<T> {
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the kernel writes at most `len` bytes of `value`, and any result is a valid `T`.
    unsafe {
        match libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) {
            0 => Ok(value.assume_init()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Returns the kind for a `getaddrinfo` error, which std reports only as the text of `gai_strerror`.
#[expect(unsafe_code)]
pub(crate) fn classify_resolver_error(error: &io::Error) -> ErrorKind {
    const KINDS: [(c_int, ErrorKind); 3] = [
        (libc::EAI_AGAIN, ErrorKind::ResourceBusy),
        (libc::EAI_FAIL, ErrorKind::Other),
        (libc::EAI_MEMORY, ErrorKind::OutOfMemory),
    ];
    let message = error.to_string();
    let has_code = |code| {
        // SAFETY: `gai_strerror` returns a static C string for each of these codes.
        let description = unsafe { std::ffi::CStr::from_ptr(libc::gai_strerror(code)) };
        message.ends_with(&*description.to_string_lossy())
    };
    KINDS
        .into_iter()
        .find(|&(code, _)| has_code(code))
        .map_or(ErrorKind::NotFound, |(_, kind)| kind)
}
