//! Reads and writes that do not block on a file description whose `O_NONBLOCK` flag may be clear.

use std::ffi::c_int;
use std::fs::{File, FileType};
use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::io::Errno;

use super::fd_calls::{get_flags, set_flags};
use super::process_local::ProcessLocal;
use super::{Events, query_readiness};
use crate::util::lock;

/// The largest write that cannot block on a pipe that polls writable.
pub(super) const PIPE_BUF: usize = if cfg!(target_os = "linux") { 4096 } else { 512 };

/// The method for each type of file, other than a socket.
pub(super) enum SharedFile {
    /// A regular file or a block device, which never waits for a peer.
    Storage,
    /// Linux has a per-call flag for it, or else reopens it for each call. If neither is possible it
    /// is treated as `Other`.
    Pipe,
    /// A terminal polls writable with space for a single byte, so a write could still block. It is
    /// reopened if possible, which creates a file description that can stay non-blocking.
    Terminal(Option<OwnedFd>),
    /// It is polled before each call, and a write is limited to `PIPE_BUF`.
    Other,
}

impl SharedFile {
    pub(super) fn new(fd: BorrowedFd<'_>, file_type: FileType) -> Self {
        if file_type.is_file() || file_type.is_block_device() {
            Self::Storage
        } else if file_type.is_fifo() {
            Self::Pipe
        } else if file_type.is_char_device() && fd.is_terminal() {
            Self::Terminal(reopen_terminal(fd))
        } else {
            Self::Other
        }
    }

    pub(super) fn read(&self, fd: BorrowedFd<'_>, buf: &mut [u8]) -> io::Result<usize> {
        // The poll also prevents a false EOF, which a read returns on an empty terminal whose `VMIN`
        // is 0, and on a FIFO that has not had a writer yet.
        check_ready(fd, Events::READABLE)?;
        // Another process may take the input first, so the read must not block either.
        match self {
            Self::Pipe if let Some(result) = read_nowait(fd, buf) => Ok(result?),
            Self::Pipe if let Some(pipe) = reopen_pipe(fd) => Ok(rustix::io::read(&pipe, buf)?),
            Self::Terminal(Some(terminal)) => Ok(rustix::io::read(terminal, buf)?),
            Self::Terminal(None) => call_nonblocking(fd, || rustix::io::read(fd, buf)),
            _ => Ok(rustix::io::read(fd, buf)?),
        }
    }

    pub(super) fn write(&self, fd: BorrowedFd<'_>, buf: &[u8]) -> io::Result<usize> {
        match self {
            Self::Storage => Ok(rustix::io::write(fd, buf)?),
            Self::Pipe if let Some(result) = write_nowait(fd, buf) => Ok(result?),
            Self::Pipe if let Some(pipe) = reopen_pipe(fd) => Ok(rustix::io::write(&pipe, buf)?),
            Self::Terminal(Some(terminal)) => Ok(rustix::io::write(terminal, buf)?),
            Self::Terminal(None) => {
                check_ready(fd, Events::WRITABLE)?;
                call_nonblocking(fd, || rustix::io::write(fd, buf))
            }
            Self::Pipe | Self::Other => {
                check_ready(fd, Events::WRITABLE)?;
                Ok(rustix::io::write(fd, &buf[..buf.len().min(PIPE_BUF)])?)
            }
        }
    }
}

/// Returns `WouldBlock` unless `fd` polls ready in one of `directions`.
pub(super) fn check_ready(fd: BorrowedFd<'_>, directions: Events) -> io::Result<()> {
    if query_readiness(fd, directions)?.is_empty() {
        return Err(ErrorKind::WouldBlock.into());
    }
    Ok(())
}

fn reopen_terminal(fd: BorrowedFd<'_>) -> Option<OwnedFd> {
    let (name, path) = cfg_select! {
        target_os = "linux" => get_proc_path(fd).and_then(|path| Some((path.read_link().ok()?, path)))?,
        _ => {{
            let name = rustix::termios::ttyname(fd, Vec::new()).ok()?.into_string().ok()?;
            (PathBuf::from(&name), PathBuf::from(name))
        }}
    };
    // Opening a pty master again would allocate a new pty.
    if name.ends_with("ptmx") { None } else { reopen_nonblocking(fd, &path) }
}

/// It fails on a writer that has no reader.
fn reopen_pipe(fd: BorrowedFd<'_>) -> Option<OwnedFd> {
    reopen_nonblocking(fd, &get_proc_path(fd)?)
}

/// Only Linux can open a new description through an fd.
fn get_proc_path(fd: BorrowedFd<'_>) -> Option<PathBuf> {
    cfg!(target_os = "linux").then(|| format!("/proc/self/fd/{}", fd.as_raw_fd()).into())
}

/// Opens `path`, which names the file of `fd`, with the access mode of `fd`.
fn reopen_nonblocking(fd: BorrowedFd<'_>, path: &Path) -> Option<OwnedFd> {
    let access_mode = get_flags(fd).ok()? & libc::O_ACCMODE;
    let mut options = File::options();
    options.read(access_mode != libc::O_WRONLY).write(access_mode != libc::O_RDONLY);
    options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path).ok().map(Into::into)
}

/// Sets `O_NONBLOCK` for the duration of one system call.
fn call_nonblocking(
    fd: BorrowedFd<'_>,
    call: impl FnOnce() -> Result<usize, Errno>,
) -> io::Result<usize> {
    // The standard streams usually share a file description, so that one thread could otherwise
    // clear the flag just before the call of another.
    static FLAGS_LOCK: ProcessLocal<Mutex<()>> = ProcessLocal::new();
    let _lock = lock(FLAGS_LOCK.get_or_init(Mutex::default));
    let _flags = FlagsGuard::set_nonblocking(fd)?;
    Ok(call()?)
}

// These return `None` where `RWF_NOWAIT` is not supported, as on a named FIFO.
cfg_select! {
    target_os = "linux" => {
        use rustix::io::{ReadWriteFlags, preadv2, pwritev2};

        const CURRENT_OFFSET: u64 = u64::MAX;

        fn read_nowait(fd: BorrowedFd<'_>, buf: &mut [u8]) -> Option<Result<usize, Errno>> {
            let bufs = &mut [io::IoSliceMut::new(buf)];
            Some(preadv2(fd, bufs, CURRENT_OFFSET, ReadWriteFlags::NOWAIT)).filter(is_supported)
        }

        fn write_nowait(fd: BorrowedFd<'_>, buf: &[u8]) -> Option<Result<usize, Errno>> {
            let bufs = &[io::IoSlice::new(buf)];
            Some(pwritev2(fd, bufs, CURRENT_OFFSET, ReadWriteFlags::NOWAIT)).filter(is_supported)
        }

        fn is_supported(result: &Result<usize, Errno>) -> bool {
            !matches!(*result, Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::PERM))
        }
    }
    _ => {
        fn read_nowait(_: BorrowedFd<'_>, _: &mut [u8]) -> Option<Result<usize, Errno>> {
            None
        }

        fn write_nowait(_: BorrowedFd<'_>, _: &[u8]) -> Option<Result<usize, Errno>> {
            None
        }
    }
}

/// Restores an fd's flags when dropped.
pub(crate) struct FlagsGuard<'a>(BorrowedFd<'a>, c_int);

impl<'a> FlagsGuard<'a> {
    /// Returns `None` if `fd` is non-blocking already.
    pub(super) fn set_nonblocking(fd: BorrowedFd<'a>) -> io::Result<Option<Self>> {
        let flags = get_flags(fd)?;
        if flags & libc::O_NONBLOCK != 0 {
            return Ok(None);
        }
        set_flags(fd, flags | libc::O_NONBLOCK)?;
        Ok(Some(Self(fd, flags)))
    }
}

impl Drop for FlagsGuard<'_> {
    fn drop(&mut self) {
        let _ = set_flags(self.0, self.1);
    }
}
