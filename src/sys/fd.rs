//! Non-blocking reads and writes on an fd of any kind.
//!
//! `O_NONBLOCK` belongs to the open file description, which a standard stream shares with the
//! shell. A process that is killed could not restore the flag, and another process can clear it at
//! any time. So on a standard stream it is neither set nor trusted: see [`SharedFile`].

use std::cell::{Cell, OnceCell};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::io::Errno;
#[cfg(target_vendor = "apple")]
use rustix::net;
use rustix::stdio;

use super::fd_calls::{self, get_flags, get_metadata};
use super::shared_file::{FlagsGuard, SharedFile, check_ready};
use super::{Events, query_readiness};

/// Identifies a file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct FileId(u64, u64);

impl FileId {
    pub(crate) fn read(fd: BorrowedFd<'_>) -> io::Result<Self> {
        get_metadata(fd).map(|metadata| Self(metadata.dev(), metadata.ino()))
    }
}

/// How to read and write one fd without blocking.
pub(crate) struct FdAccess {
    /// Whether the flags belong to the fd's owner, and must not change even for one operation.
    is_borrowed: bool,
    /// True until a call returns `ENOTSOCK`. Socket calls are faster, and take flags.
    is_socket: Cell<bool>,
    /// The last read returned EOF, and the fd is not a socket.
    reached_eof: Cell<bool>,
    /// `None` if `O_NONBLOCK` is set and trusted. For a user's non-blocking fd that takes four system
    /// calls to determine, so it is deferred until an operation depends on the flag.
    shared_file: OnceCell<Option<SharedFile>>,
}

impl FdAccess {
    /// For an fd that is already non-blocking, and is not a standard stream.
    pub(crate) fn nonblocking() -> Self {
        Self { shared_file: OnceCell::from(None), ..Self::deferred() }
    }

    /// For an fd that is non-blocking now, but may be a standard stream.
    fn deferred() -> Self {
        Self {
            is_borrowed: false,
            is_socket: Cell::new(true),
            reached_eof: Cell::new(false),
            shared_file: OnceCell::new(),
        }
    }

    /// Makes `fd` non-blocking, unless it is a standard stream.
    pub(crate) fn for_owned_fd(fd: BorrowedFd<'_>) -> io::Result<Self> {
        // std does not set it on a socket pair. It fails with `ENOTSOCK` on other fds.
        #[cfg(target_vendor = "apple")]
        let _ = net::sockopt::set_socket_nosigpipe(fd, true);
        let flags = get_flags(fd)?;
        if flags & libc::O_NONBLOCK != 0 {
            return Ok(Self::deferred());
        }
        if is_standard_stream(fd) {
            return Self::for_standard_stream(fd);
        }
        fd_calls::set_flags(fd, flags | libc::O_NONBLOCK)?;
        Ok(Self::nonblocking())
    }

    /// Leaves the flags of `fd` unchanged.
    pub(crate) fn for_borrowed_fd(fd: BorrowedFd<'_>) -> io::Result<Self> {
        let is_nonblocking = get_flags(fd)? & libc::O_NONBLOCK != 0;
        let access = if is_nonblocking { Self::deferred() } else { Self::for_standard_stream(fd)? };
        Ok(Self { is_borrowed: true, ..access })
    }

    pub(crate) fn for_standard_stream(fd: BorrowedFd<'_>) -> io::Result<Self> {
        let file_type = get_metadata(fd)?.file_type();
        Ok(Self {
            is_socket: Cell::new(file_type.is_socket()),
            shared_file: OnceCell::from(Some(SharedFile::new(fd, file_type))),
            ..Self::deferred()
        })
    }

    /// Whether a read has returned EOF since the last call. Files and terminals have no event for it.
    pub(crate) fn take_eof(&self) -> bool {
        self.reached_eof.take()
    }

    #[inline]
    pub(crate) fn read(&self, fd: BorrowedFd<'_>, buf: &mut [u8]) -> io::Result<usize> {
        self.try_socket_call(|| fd_calls::recv_nonblocking(fd, buf)).unwrap_or_else(|| {
            let len = match self.get_shared_file(fd) {
                Some(file) => file.read(fd, buf),
                None => rustix::io::read(fd, &mut *buf).map_err(Into::into),
            };
            let len = map_pty_eof(fd, len)?;
            self.reached_eof.set(len == 0 && !buf.is_empty());
            Ok(len)
        })
    }

    #[inline]
    pub(crate) fn write(&self, fd: BorrowedFd<'_>, buf: &[u8]) -> io::Result<usize> {
        // XNU ignores `MSG_DONTWAIT` when a blocking socket's send buffer is full.
        #[cfg(target_vendor = "apple")]
        let buf = if self.is_socket.get() && self.get_shared_file(fd).is_some() {
            check_ready(fd, Events::WRITABLE)?;
            let is_stream = net::sockopt::socket_type(fd) == Ok(net::SocketType::STREAM);
            if is_stream { &buf[..buf.len().min(super::shared_file::PIPE_BUF)] } else { buf }
        } else {
            buf
        };
        self.try_socket_call(|| fd_calls::send_nonblocking(fd, buf)).unwrap_or_else(|| {
            match self.get_shared_file(fd) {
                Some(file) => file.write(fd, buf),
                None => Ok(rustix::io::write(fd, buf)?),
            }
        })
    }

    /// Ensures that a user-supplied operation of any size cannot block while the guard is alive.
    #[inline]
    pub(crate) fn prepare_operation<'a>(
        &self,
        fd: BorrowedFd<'a>,
        directions: Events,
    ) -> io::Result<Option<FlagsGuard<'a>>> {
        if self.get_shared_file(fd).is_none() {
            return Ok(None);
        }
        check_ready(fd, directions)?;
        if self.is_borrowed { Ok(None) } else { FlagsGuard::set_nonblocking(fd) }
    }

    #[inline]
    fn get_shared_file(&self, fd: BorrowedFd<'_>) -> Option<&SharedFile> {
        let detect = || {
            let metadata = is_standard_stream(fd).then(|| get_metadata(fd))?.ok()?;
            Some(SharedFile::new(fd, metadata.file_type()))
        };
        self.shared_file.get_or_init(detect).as_ref()
    }

    /// `None` if the fd is not a socket.
    #[inline]
    fn try_socket_call(
        &self,
        call: impl FnOnce() -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        let is_not_socket = |error: &io::Error| error.raw_os_error() == Some(libc::ENOTSOCK);
        let result = self
            .is_socket
            .get()
            .then(call)
            .filter(|result| !result.as_ref().is_err_and(is_not_socket));
        self.is_socket.set(result.is_some());
        result
    }
}

/// Whether `fd` refers to the same file as fd 0, 1 or 2.
fn is_standard_stream(fd: BorrowedFd<'_>) -> bool {
    let streams = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
    let is_shared = |id| streams.into_iter().any(|stream| FileId::read(stream).ok() == Some(id));
    fd.as_raw_fd() <= 2 || FileId::read(fd).is_ok_and(is_shared)
}

/// Linux reports EOF on a pty master as `EIO`, together with a hang-up.
pub(super) fn map_pty_eof(fd: BorrowedFd<'_>, result: io::Result<usize>) -> io::Result<usize> {
    let has_hung_up = || {
        query_readiness(fd, Events::empty()).is_ok_and(|events| events.contains(Events::HANG_UP))
    };
    match result {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) && has_hung_up() => Ok(0),
        result => result,
    }
}

/// Whether unread input is queued on `fd`. False if that cannot be determined.
#[expect(unsafe_code)]
pub(crate) fn has_unread_input(fd: BorrowedFd<'_>) -> bool {
    // SAFETY: this is the POSIX signature, and `BorrowedFd` has the representation of an `int`.
    unsafe extern "C" {
        safe fn sockatmark(fd: BorrowedFd<'_>) -> std::ffi::c_int;
    }
    // `FIONREAD` counts only the input before the urgent mark.
    rustix::io::ioctl_fionread(fd).is_ok_and(|len| len > 0) || sockatmark(fd) == 1
}

/// Clears a socket's pending error. Returns false if `fd` keeps reporting an error.
pub(crate) fn clear_transient_error(fd: BorrowedFd<'_>) -> bool {
    matches!(fd_calls::take_socket_error(fd), Ok(Some(_)))
        || query_readiness(fd, Events::empty()).is_ok_and(|events| events.is_empty())
}
