//! Peer credentials and fd passing on Unix domain sockets.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage,
};

use super::socket::{RecvMode, prepare_send};

/// `SCM_MAX_FD`: the maximum number of fds in one message on Linux.
const MAX_FDS: usize = 253;

/// Holds any `SCM_RIGHTS` message (XNU allows 512 fds). On Linux the remainder holds the messages
/// that `SO_PASSCRED` and `SO_PASSSEC` add.
const CONTROL_BUFFER_SIZE: usize = rustix::cmsg_space!(ScmRights(512));

/// The credentials of a Unix socket's peer, as of its call to `connect`, `listen` or `socketpair`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UCred {
    uid: u32,
    gid: u32,
    pid: Option<i32>,
}

impl UCred {
    /// Returns the effective user id.
    pub fn uid(&self) -> u32 {
        self.uid
    }

    /// Returns the effective group id.
    pub fn gid(&self) -> u32 {
        self.gid
    }

    /// Returns the process id. It is `None` if the peer is outside this PID namespace, and on
    /// systems other than Linux and macOS.
    pub fn pid(&self) -> Option<i32> {
        self.pid
    }
}

#[expect(unsafe_code)]
pub(crate) fn get_peer_credentials(socket: impl AsFd) -> io::Result<UCred> {
    cfg_select! {
        any(target_os = "linux", target_os = "android") => {
            // rustix's `UCred` cannot represent the pid 0 of a peer in another PID namespace.
            // SAFETY: `ucred` consists of integers.
            let libc::ucred { uid, gid, pid } = unsafe {
                super::socket::get_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED)?
            };
            // Linux returns the uid -1 for a socket without a Unix peer.
            if uid == u32::MAX {
                return Err(rustix::io::Errno::NOTCONN.into());
            }
            Ok(UCred { uid, gid, pid: (pid != 0).then_some(pid) })
        }
        _ => {
            let fd = std::os::fd::AsRawFd::as_raw_fd(&socket.as_fd());
            let (mut uid, mut gid) = (0, 0);
            // SAFETY: `fd` is open, and both pointers are valid for writes.
            if unsafe { libc::getpeereid(fd, &mut uid, &mut gid) } != 0 {
                return Err(io::Error::last_os_error());
            }
            #[cfg(target_vendor = "apple")]
            // SAFETY: the option is an integer.
            let pid = unsafe {
                super::socket::get_option(socket, libc::SOL_LOCAL, libc::LOCAL_PEERPID).ok()
            };
            #[cfg(not(target_vendor = "apple"))]
            let pid = None;
            Ok(UCred { uid, gid, pid })
        }
    }
}

/// Sends a prefix of `buf`, with all of `fds` attached to it.
pub(crate) fn send_with_fds(
    socket: impl AsFd,
    buf: &[u8],
    fds: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let fd_count = fds.len();
    if fd_count > MAX_FDS {
        let message = format!("cannot send {fd_count} fds in one message: the limit is {MAX_FDS}");
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    let mut space = [MaybeUninit::uninit(); CONTROL_BUFFER_SIZE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd_count > 0 {
        let pushed = control.push(SendAncillaryMessage::ScmRights(fds));
        assert!(pushed, "the control buffer holds MAX_FDS fds");
    }
    Ok(rustix::net::sendmsg(&socket, &[IoSlice::new(buf)], &mut control, prepare_send(&socket)?)?)
}

/// Receives into `buf`, and appends the attached fds to `fds`, which is unchanged on error.
pub(crate) fn recv_with_fds(
    socket: impl AsFd,
    buf: &mut [u8],
    fds: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    // A receive discards the fds that it cannot install. On Linux a peek installs duplicates, so a
    // failure leaves the message queued; the BSDs do not return valid fds from a peek.
    let peeked = match cfg!(target_os = "linux") {
        true => Some(recv_message(socket.as_fd(), buf, RecvMode::Peek)?.require_all_fds()?),
        false => None,
    };
    // A message that has arrived since the peek is left queued, because its fds may not fit.
    let len = peeked.as_ref().map_or(buf.len(), |peeked| peeked.len);
    let mut message = recv_message(socket.as_fd(), &mut buf[..len], RecvMode::Consume)?;
    // The peek's fds are only a fallback, because it can also return those of the next message.
    if message.is_truncated
        && let Some(peeked) = peeked.filter(|peeked| peeked.fds.len() > message.fds.len())
    {
        (message.fds, message.is_truncated) = (peeked.fds, false);
    }
    let mut message = message.require_all_fds()?;
    fds.append(&mut message.fds);
    Ok(message.len)
}

struct Message {
    len: usize,
    fds: Vec<OwnedFd>,
    /// `MSG_CTRUNC`: `fds` is incomplete.
    is_truncated: bool,
}

impl Message {
    fn require_all_fds(self) -> io::Result<Self> {
        if !self.is_truncated {
            return Ok(self);
        }
        let message = format!(
            "fd message truncated after {} fds, typically at the fd limit (RLIMIT_NOFILE)",
            self.fds.len(),
        );
        Err(io::Error::new(ErrorKind::InvalidData, message))
    }
}

fn recv_message(socket: BorrowedFd<'_>, buf: &mut [u8], mode: RecvMode) -> io::Result<Message> {
    let flags = cfg_select! {
        target_vendor = "apple" => mode.to_flags(),
        _ => mode.to_flags() | rustix::net::RecvFlags::CMSG_CLOEXEC,
    };
    let mut space = [MaybeUninit::uninit(); CONTROL_BUFFER_SIZE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let result = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(buf)], &mut control, flags)?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    #[cfg(target_vendor = "apple")]
    for fd in &fds {
        rustix::io::fcntl_setfd(fd, rustix::io::FdFlags::CLOEXEC)?;
    }
    Ok(Message { len: result.bytes, fds, is_truncated: result.flags.contains(ReturnFlags::CTRUNC) })
}
