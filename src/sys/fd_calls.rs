//! The few calls that the core would need rustix's `fs` and `net` features for. Those would add
//! over a quarter to the build time without default features, so these use std and libc.

#![expect(unsafe_code)]

use std::ffi::c_int;
use std::fs::{File, Metadata};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::net::UnixStream;

/// On Apple platforms the socket has `SO_NOSIGPIPE` instead, which `accept` inherits.
const NO_SIGPIPE: c_int = cfg_select! {
    target_vendor = "apple" => 0,
    _ => libc::MSG_NOSIGNAL,
};

pub(super) fn get_metadata(fd: BorrowedFd<'_>) -> io::Result<Metadata> {
    call_as(fd, File::metadata)
}

pub(super) fn take_socket_error(fd: BorrowedFd<'_>) -> io::Result<Option<io::Error>> {
    call_as(fd, UnixStream::take_error)
}

/// Calls a `method` of one of std's fd types on `fd`.
fn call_as<T: FromRawFd, R>(fd: BorrowedFd<'_>, method: fn(&T) -> R) -> R {
    // SAFETY: `fd` is open for the whole call, and the `T` is never dropped.
    method(&ManuallyDrop::new(unsafe { T::from_raw_fd(fd.as_raw_fd()) }))
}

/// The access mode and status flags, such as `O_NONBLOCK`.
pub(super) fn get_flags(fd: BorrowedFd<'_>) -> io::Result<c_int> {
    // SAFETY: the command accesses no memory.
    check_status(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_GETFL) })
}

pub(super) fn set_flags(fd: BorrowedFd<'_>, flags: c_int) -> io::Result<()> {
    // SAFETY: the command accesses no memory.
    check_status(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, flags) }).map(drop)
}

#[inline]
pub(super) fn recv_nonblocking(fd: BorrowedFd<'_>, buf: &mut [u8]) -> io::Result<usize> {
    let (data, flags) = (buf.as_mut_ptr().cast(), libc::MSG_DONTWAIT);
    // SAFETY: `data` is valid for writes of `buf.len()` bytes.
    check_status(unsafe { libc::recv(fd.as_raw_fd(), data, buf.len(), flags) })
        .map(isize::cast_unsigned)
}

/// It never raises `SIGPIPE`.
#[inline]
pub(super) fn send_nonblocking(fd: BorrowedFd<'_>, buf: &[u8]) -> io::Result<usize> {
    let flags = libc::MSG_DONTWAIT | NO_SIGPIPE;
    // SAFETY: the pointer is valid for reads of `buf.len()` bytes.
    check_status(unsafe { libc::send(fd.as_raw_fd(), buf.as_ptr().cast(), buf.len(), flags) })
        .map(isize::cast_unsigned)
}

#[inline]
fn check_status<T: From<i8> + PartialEq>(status: T) -> io::Result<T> {
    if status == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(status) }
}
