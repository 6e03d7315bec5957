//! System calls on connected stream sockets, for the connection engine.

#![expect(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use bytes::BytesMut;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketType, sockopt};

/// Receives into the spare capacity of `buffer`, which must not be zero.
#[inline]
pub(crate) fn recv_appending(socket: BorrowedFd<'_>, buffer: &mut BytesMut) -> io::Result<usize> {
    let ((filled, _), _) =
        rustix::net::recv(socket, buffer.spare_capacity_mut(), RecvFlags::DONTWAIT)?;
    let count = filled.len();
    // SAFETY: `filled` is an initialized prefix of the spare capacity.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

/// Resets a TCP connection, so that the peer cannot mistake a truncated stream for a complete one.
/// Outside Linux, the reset is sent when the socket's last fd is closed.
pub(crate) fn reset_tcp(socket: BorrowedFd<'_>) {
    // This fails only if the connection has been reset already.
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
    // Disconnecting sends the RST even if another fd refers to the socket.
    #[cfg(target_os = "linux")]
    let _ = rustix::net::connect_unspec(socket);
}

/// Sends at most `len` bytes of `file` from `offset` without copying them. `Ok(0)` is the end of
/// the file, and `None` means that the platform or the file system requires a copy.
pub(crate) fn send_file(
    socket: BorrowedFd<'_>,
    file: &File,
    offset: u64,
    len: usize,
) -> Option<io::Result<usize>> {
    cfg_select! {
        target_os = "linux" => {
            let (mut offset, mut sent) = (offset, 0);
            let send = || {
                while sent < len {
                    match rustix::fs::sendfile(socket, file, Some(&mut offset), len - sent)? {
                        0 => break,
                        count => sent += count,
                    }
                }
                Ok(())
            };
            match super::sigpipe::suppress_sigpipe(send) {
                Err(Errno::INVAL | Errno::NOSYS) if sent == 0 => None,
                Err(errno) if sent == 0 || errno != Errno::AGAIN => Some(Err(errno.into())),
                _ => Some(Ok(sent)),
            }
        }
        _ => {
            let _ = (socket, file, offset, len);
            None
        }
    }
}

/// The part of a socket's send queue to measure.
#[derive(Clone, Copy)]
pub(crate) enum SendQueue {
    /// TCP: bytes that the peer has not acknowledged, where on Linux a FIN counts as one. Unix:
    /// memory that holds data which the peer has not read.
    Unacknowledged,
    /// TCP only: bytes that have not been transmitted. Outside Linux, the same as `Unacknowledged`.
    Unsent,
}

/// Returns the length of `queue`, or `None` if the socket does not report it.
pub(crate) fn get_send_queue_len(socket: BorrowedFd<'_>, queue: SendQueue) -> Option<u64> {
    #[cfg(not(target_os = "linux"))]
    let _ = queue;
    let len: libc::c_int = cfg_select! {
        target_vendor = "apple" => {{
            // SAFETY: the option is an integer.
            unsafe { super::socket::get_option(socket, libc::SOL_SOCKET, libc::SO_NWRITE) }.ok()?
        }}
        _ => {{
            use std::os::fd::AsRawFd;
            let request = cfg_select! {
                target_os = "linux" => match queue {
                    SendQueue::Unacknowledged => libc::TIOCOUTQ,
                    SendQueue::Unsent => libc::SIOCOUTQNSD as _,
                },
                any(target_os = "freebsd", target_os = "netbsd") => libc::FIONWRITE,
                _ => libc::TIOCOUTQ,
            };
            let mut len = 0;
            // SAFETY: the socket is open, and each request writes one `int`.
            let status = unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut len) };
            (status == 0).then_some(len)?
        }}
    };
    Some(len as u64)
}

/// Returns the number of bytes in the receive queue, up to any urgent byte.
pub(crate) fn get_receive_queue_len(socket: BorrowedFd<'_>) -> usize {
    rustix::io::ioctl_fionread(socket).map_or(0, |len| len as usize)
}

/// Whether `fd` is a stream socket on which `listen` has been called.
pub(crate) fn is_stream_listener(fd: BorrowedFd<'_>) -> bool {
    let is_listening = cfg_select! {
        // macOS does not implement `SO_ACCEPTCONN`.
        target_vendor = "apple" => rustix::net::getpeername(fd).is_err(),
        _ => sockopt::socket_acceptconn(fd) == Ok(true),
    };
    is_listening && sockopt::socket_type(fd) == Ok(SocketType::STREAM)
}

/// Whether an `accept` error means that the listener can never accept again.
pub(crate) fn is_listener_failure(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::INVAL | Errno::BADF | Errno::NOTSOCK))
}

/// Whether `path` is a socket file to which no socket is bound.
pub(crate) fn is_stale_socket_file(path: &Path) -> bool {
    use std::os::unix::fs::FileTypeExt;
    // A datagram socket gets `EPROTOTYPE` from a live listener, which sees no connection.
    let probe = || std::os::unix::net::UnixDatagram::unbound()?.connect(path);
    path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket())
        && probe().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
