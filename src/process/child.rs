//! Spawning a child, and its handle.

use std::io;
use std::panic::Location;
use std::pin::Pin;
use std::process::{Command, ExitStatus, Output, Stdio};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures_io::AsyncRead;
use rustix::process::Pid;

use super::exit::Process;
use super::orphans::reap_detached;
use super::{ChildStderr, ChildStdin, ChildStdout};
use crate::EventLoop;
use crate::event_loop::Call;
use crate::signal::Signal;
use crate::task::budget;
use crate::util::{SourceLocation, add_context};

/// Starts `command`. Each stream that it sets to [`Stdio::piped`] becomes an async pipe.
///
/// ```
/// use futures::AsyncWriteExt;
/// use handbell::process;
/// use std::process::{Command, Stdio};
///
/// handbell::block_on(async {
///     let mut command = Command::new("sort");
///     let mut sort = process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
///     sort.stdin.take().unwrap().write_all(b"b\na\n").await?;
///     assert_eq!(sort.output().await?.stdout, b"a\nb\n");
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// `NotFound` for a missing program, `PermissionDenied` for one that cannot be run, and the like.
/// The message names the program.
///
/// # Panics
///
/// If this thread has no loop.
#[track_caller]
pub fn spawn(command: &mut Command) -> io::Result<Child> {
    Child::start(command, Location::caller(), Command::spawn)
}

/// Runs `command` to completion, and collects its output. This sets its stdout and stderr to pipes.
/// Its stdin is as `command` specifies, and is inherited by default.
///
/// # Errors
///
/// As for [`spawn`] and [`Child::output`]. A non-zero exit status is not an error.
///
/// # Panics
///
/// If it is polled on a thread that has no loop.
///
/// # Cancel safety
///
/// Dropping the future kills the child as [`Child::kill_on_drop`] does, so a
/// [`timeout`](crate::time::timeout) leaves no process behind.
#[track_caller]
pub fn output(command: &mut Command) -> impl Future<Output = io::Result<Output>> {
    let location = Location::caller();
    async move {
        budget::consume_budget().await;
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Child::start(command, location, Command::spawn)?.kill_on_drop(true).output().await
    }
}

/// A child process, from [`spawn`].
///
/// Dropping it closes the pipes that it still holds. The child keeps running, unless
/// [`kill_on_drop`](Self::kill_on_drop) is set, and is reaped when it exits.
#[derive(Debug)]
pub struct Child {
    /// The pipe to its standard input, if the command specified one.
    pub stdin: Option<ChildStdin>,
    /// The pipe from its standard output, if the command specified one.
    pub stdout: Option<ChildStdout>,
    /// The pipe from its standard error, if the command specified one.
    pub stderr: Option<ChildStderr>,
    /// `Child` has no `Drop` of its own, so that users can move the pipes out.
    guard: Guard,
}

/// Kills the child if requested, and arranges to reap it, when its handle is dropped.
#[derive(Debug)]
struct Guard {
    process: Rc<Process>,
    kill_on_drop: bool,
    location: SourceLocation,
}

impl Child {
    #[track_caller]
    pub(super) fn start(
        command: &mut Command,
        location: SourceLocation,
        spawn: impl FnOnce(&mut Command) -> io::Result<std::process::Child>,
    ) -> io::Result<Self> {
        // Without a loop, panic before the child is spawned.
        drop(EventLoop::expect_current());
        let child = spawn(command)
            .map_err(|error| add_context("run", command.get_program().display(), error))?;
        // If a pipe cannot be registered, the caller gets no handle, so the child is killed.
        let guard = Guard {
            process: Rc::new(Process::new(Pid::from_child(&child))),
            kill_on_drop: true,
            location,
        };
        let child = Self {
            stdin: child.stdin.map(|pipe| ChildStdin::new(pipe, location)).transpose()?,
            stdout: child.stdout.map(|pipe| ChildStdout::new(pipe, location)).transpose()?,
            stderr: child.stderr.map(|pipe| ChildStderr::new(pipe, location)).transpose()?,
            guard,
        };
        Ok(child.kill_on_drop(false))
    }

    /// Sets whether dropping this handle kills the child. By default it does not, as in std.
    ///
    /// If the child leads a process group, as after `process_group(0)` or [`spawn_pty`](super::spawn_pty),
    /// the whole group is killed. Nothing is killed once the exit status has been collected.
    #[must_use = "this consumes the handle"]
    pub fn kill_on_drop(mut self, kill: bool) -> Self {
        self.guard.kill_on_drop = kill;
        self
    }

    /// Returns the process id, which the OS may reuse once the child has been reaped.
    pub fn id(&self) -> u32 {
        self.guard.process.pid.as_raw_pid().unsigned_abs()
    }

    /// Sends `SIGKILL` to the child, without waiting. Does nothing if it has exited.
    ///
    /// # Errors
    ///
    /// `PermissionDenied` if it now belongs to another user.
    pub fn kill(&self) -> io::Result<()> {
        self.signal(Signal::KILL)
    }

    /// Sends `signal` to the child. Does nothing if it has exited.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for an unknown or real-time signal, and as for [`kill`](Self::kill).
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let named = rustix::process::Signal::from_named_raw(signal.as_raw())
            .ok_or_else(|| add_context("send", signal, io::ErrorKind::InvalidInput.into()))?;
        self.guard.process.signal(named)
    }

    /// Returns the exit status, or `None` if the child is still running.
    ///
    /// # Errors
    ///
    /// If other code has reaped it, or `SIGCHLD` is ignored, so that its status is lost.
    pub fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        self.guard.process.try_wait()
    }

    /// Closes [`stdin`](Self::stdin), in case the child is waiting for input, and waits for it to
    /// exit. It can be called again, with the same result.
    ///
    /// # Errors
    ///
    /// As for [`try_wait`](Self::try_wait).
    ///
    /// # Panics
    ///
    /// If it has to wait on a thread that has no loop.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe, except that `stdin` stays closed. Take it out first to keep it open.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.stdin = None;
        self.guard.process.wait(self.guard.location).await
    }

    /// Closes [`stdin`](Self::stdin), reads [`stdout`](Self::stdout) and [`stderr`](Self::stderr)
    /// concurrently until EOF, and waits for the child. A stream with no pipe yields no bytes.
    ///
    /// # Errors
    ///
    /// If a read fails, and as for [`try_wait`](Self::try_wait).
    ///
    /// # Panics
    ///
    /// As for [`wait`](Self::wait).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the handle, and the output so far.
    #[doc(alias = "wait_with_output")]
    pub async fn output(mut self) -> io::Result<Output> {
        self.stdin = None;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        std::future::poll_fn(|cx| {
            let output = poll_read_to_end(&mut self.stdout, &mut stdout, cx)?;
            ready!(poll_read_to_end(&mut self.stderr, &mut stderr, cx))?;
            output.map(io::Result::Ok)
        })
        .await?;
        Ok(Output { status: self.wait().await?, stdout, stderr })
    }

    /// Calls `f` on the loop when the child exits, even if this handle is dropped first. The result
    /// is the same as that of [`wait`](Self::wait); `stdin` is left open.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn on_exit(&self, f: impl FnOnce(&EventLoop, io::Result<ExitStatus>) + 'static) {
        let (process, location) = (Rc::clone(&self.guard.process), Location::caller());
        let call = async move {
            let result = process.wait(location).await;
            // As a queued call, its panic is treated as a callback's rather than a task's.
            EventLoop::with_current(|event_loop| {
                event_loop
                    .calls()
                    .push(Call::new(location, move |event_loop| f(event_loop, result)))
            });
        };
        crate::task::spawn_at(call, location);
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.kill_on_drop {
            self.process.kill_with_group();
        }
        // An exit callback reaps it, if there is one.
        if Rc::strong_count(&self.process) == 1 && self.process.is_running() {
            reap_detached(Rc::clone(&self.process), self.location);
        }
    }
}

/// Reads from `pipe` into `output`, and closes `pipe` at EOF.
fn poll_read_to_end(
    pipe: &mut Option<impl AsyncRead + Unpin>,
    output: &mut Vec<u8>,
    cx: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    let mut buf = [0; 16 << 10];
    while let Some(reader) = pipe {
        match ready!(Pin::new(reader).poll_read(cx, &mut buf))? {
            0 => *pipe = None,
            byte_count => output.extend_from_slice(&buf[..byte_count]),
        }
    }
    Poll::Ready(Ok(()))
}
