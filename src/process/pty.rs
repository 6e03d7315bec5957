//! Running a child under a pseudo-terminal.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::Location;
use std::pin::Pin;
use std::process::Command;
use std::task::{Context, Poll};

use futures_io::{AsyncRead, AsyncWrite};

use super::Child;
use super::pipes::register_fd;
use crate::Channel;
use crate::sys::pty;
use crate::util::add_context;

/// Starts `command` in a new session, with a new pseudo-terminal of 24 rows and 80 columns as its
/// controlling terminal, stdin, stdout and stderr.
///
/// This replaces the standard streams of `command`, and leaves them set to inherit.
///
/// ```
/// use futures::AsyncReadExt;
/// use std::process::Command;
///
/// handbell::block_on(async {
///     let (mut child, mut pty) = handbell::process::spawn_pty(Command::new("stty").arg("size"))?;
///     let mut output = String::new();
///     pty.read_to_string(&mut output).await?;
///     assert_eq!(output, "24 80\r\n");
///     assert!(child.wait().await?.success());
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// As for [`spawn`](super::spawn), and the OS error if no pty can be allocated.
///
/// # Panics
///
/// If this thread has no loop.
#[track_caller]
pub fn spawn_pty(command: &mut Command) -> io::Result<(Child, Pty)> {
    let location = Location::caller();
    let (master, slave) = pty::open_pair()
        .map_err(|error| add_context("open a pty for", command.get_program().display(), error))?;
    let pty = Pty(register_fd(master, location)?);
    pty.resize(24, 80)?;
    let child = Child::start(command, location, |command| pty::spawn_on_terminal(command, slave))?;
    Ok((child, pty))
}

/// The master side of a child's terminal, from [`spawn_pty`].
///
/// Reads return what the child writes, including the echo of its input. Once the child and its
/// descendants have closed the terminal, reads return the remaining output and then EOF, and writes
/// return `BrokenPipe`. A single read or write is cancel-safe. `&Pty` implements the I/O traits too,
/// so that reading and writing can be concurrent.
///
/// A terminal has no half-close, so `close` does nothing: write Ctrl-D (`0x04`) at the start of a
/// line to end the child's input. Dropping the `Pty` hangs up, which sends `SIGHUP` to the child.
#[derive(Debug)]
pub struct Pty(Channel<OwnedFd>);

impl Pty {
    /// Sets the size of the terminal. If it changes, the foreground process group gets `SIGWINCH`.
    ///
    /// # Errors
    ///
    /// The OS error, if the size cannot be set.
    pub fn resize(&self, rows: u16, columns: u16) -> io::Result<()> {
        pty::set_size(self.as_fd(), rows, columns)
    }
}

impl AsFd for Pty {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsyncRead for &Pty {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_read_with(cx, |master| pty::read(master.as_fd(), buf))
    }
}

impl AsyncWrite for &Pty {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_write_with(cx, |master| pty::write(master.as_fd(), buf))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Pty {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_read(cx, buf)
    }
}

impl AsyncWrite for Pty {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut &*self).poll_write(cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
