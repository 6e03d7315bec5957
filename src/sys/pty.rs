//! Pseudo-terminals.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rustix::fs::{self, OFlags};
use rustix::io::Errno;
use rustix::process;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

/// Opens a new pty, and returns its master and its slave. Both are close-on-exec.
pub(crate) fn open_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY;
    let master = cfg_select! {
        any(target_os = "linux", target_os = "freebsd", target_os = "netbsd") => {
            pty::openpt(flags | OpenptFlags::CLOEXEC)?
        }
        _ => {{
            let master = pty::openpt(flags)?;
            rustix::io::fcntl_setfd(&master, rustix::io::FdFlags::CLOEXEC)?;
            master
        }}
    };
    pty::grantpt(&master)?;
    pty::unlockpt(&master)?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let slave = fs::open(pty::ptsname(&master, Vec::new())?, flags, fs::Mode::empty())?;
    Ok((master, slave))
}

/// Spawns `command` in a new session, with `slave` as its controlling terminal and its standard
/// streams. Afterwards `command` inherits its standard streams, and can be used again.
#[expect(unsafe_code)]
pub(crate) fn spawn_on_terminal(command: &mut Command, slave: OwnedFd) -> io::Result<Child> {
    let (stdin, stdout) = (slave.try_clone()?, slave.try_clone()?);
    // A `pre_exec` closure cannot be removed, so it is active only while `this_call` is alive.
    let this_call = Arc::new(());
    let is_active = Arc::downgrade(&this_call);
    let attach_terminal = move || {
        if is_active.strong_count() > 0 {
            // `setsid` fails in a group leader, which `Command::process_group(0)` creates.
            if process::setsid().is_err() {
                process::setpgid(None, Some(process::getpgid(process::getppid())?))?;
                process::setsid()?;
            }
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        Ok(())
    };
    // SAFETY: the closure performs an atomic load and system calls, and does not allocate.
    unsafe { command.pre_exec(attach_terminal) };
    let child = command.stdin(stdin).stdout(stdout).stderr(slave).spawn();
    // The master reports EOF only when every slave fd is closed, including those in `command`.
    command.stdin(Stdio::inherit()).stdout(Stdio::inherit()).stderr(Stdio::inherit());
    child
}

pub(crate) fn set_size(terminal: BorrowedFd<'_>, rows: u16, columns: u16) -> io::Result<()> {
    let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(terminal, size)?)
}

/// Reads from a non-blocking master.
pub(crate) fn read(master: BorrowedFd<'_>, buf: &mut [u8]) -> io::Result<usize> {
    super::fd::map_pty_eof(master, rustix::io::read(master, buf).map_err(Into::into))
}

/// Writes to a non-blocking master. With a closed slave, Linux accepts input until the buffer is
/// full and then returns `EAGAIN` indefinitely; the BSDs return `EIO`.
pub(crate) fn write(master: BorrowedFd<'_>, buf: &[u8]) -> io::Result<usize> {
    use super::{Events, query_readiness};

    if query_readiness(master, Events::WRITABLE)?.contains(Events::HANG_UP) {
        return Err(Errno::PIPE.into());
    }
    match rustix::io::write(master, buf) {
        Err(Errno::IO) => Err(Errno::PIPE.into()),
        result => Ok(result?),
    }
}
