//! One event loop on a dedicated thread.

use std::mem::DropGuard;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::{io, panic, thread};

use crate::sys::affinity;
use crate::sys::fork::ProcessId;
use crate::task::{RemoteHandle, budget, result_channel};
use crate::util::report_error;
use crate::{Builder, EventLoop, Remote};

type InitFn = Box<dyn FnOnce(&EventLoop) -> io::Result<()> + Send>;

/// A thread that runs an [`EventLoop`]. Dropping it quits the loop and joins the thread.
///
/// ```
/// use handbell::EventLoopThread;
///
/// let worker = EventLoopThread::spawn("worker", |_| Ok(()))?;
/// let (tx, rx) = std::sync::mpsc::channel();
/// let send_name = move |_: &_| tx.send(std::thread::current().name().map(String::from)).unwrap();
/// worker.remote().run_in_loop(send_name).unwrap();
/// assert_eq!(rx.recv().unwrap().as_deref(), Some("worker"));
/// worker.stop()?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Failures
///
/// A callback's error or panic ends the thread, unless [`EventLoop::on_failure`] handles it. It is
/// logged immediately, and [`finished`](Self::finished) resolves. Then [`stop`](Self::stop) and
/// [`join`](Self::join) return the error or resume the panic; dropping resumes a panic too.
#[derive(Debug)]
#[must_use = "dropping it stops the thread"]
pub struct EventLoopThread {
    remote: Remote,
    thread: Option<thread::JoinHandle<io::Result<()>>>,
    owner: ProcessId,
    /// Completes when the thread has dropped its loop.
    exit: RemoteHandle<()>,
}

impl EventLoopThread {
    /// Starts a thread, creates a loop on it and calls `init` there. Returns when `init` has
    /// returned; the thread then runs the loop.
    ///
    /// # Errors
    ///
    /// If the thread or its loop cannot be created, or `init` fails.
    ///
    /// # Panics
    ///
    /// If `init` panics.
    pub fn spawn(
        name: impl Into<String>,
        init: impl FnOnce(&EventLoop) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        Self::builder().name(name).spawn(init)
    }

    /// Returns a builder, for a thread with other settings.
    pub fn builder() -> ThreadBuilder {
        ThreadBuilder { name: "handbell".into(), cpu: None, event_loop: EventLoop::builder() }
    }

    /// Returns the loop's handle for other threads, which can be cloned.
    pub fn remote(&self) -> &Remote {
        &self.remote
    }

    /// Whether the loop has quit or failed, and has been dropped.
    pub fn is_finished(&self) -> bool {
        // In a forked child the thread does not exist.
        !self.owner.is_current() || self.exit.is_finished()
    }

    /// Waits, without blocking, until the loop has quit or failed. [`join`](Self::join) returns
    /// the result.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn finished(&mut self) {
        budget::consume_budget().await;
        std::future::poll_fn(|cx| self.poll_finished(cx)).await;
    }

    /// Quits the loop, after the calls that were sent to it before, and joins the thread.
    ///
    /// # Errors
    ///
    /// The error that ended the loop, if one did.
    ///
    /// # Panics
    ///
    /// Resumes the panic that ended the loop, if one did.
    pub fn stop(self) -> io::Result<()> {
        self.remote.quit();
        self.join()
    }

    /// Blocks until something else quits the loop, and joins the thread.
    ///
    /// # Errors
    ///
    /// The error that ended the loop, if one did; `Deadlock` on the loop's own thread.
    ///
    /// # Panics
    ///
    /// Resumes the panic that ended the loop, if one did.
    pub fn join(mut self) -> io::Result<()> {
        self.join_thread()
    }

    pub(super) fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_finished() {
            Poll::Ready(())
        } else {
            Pin::new(&mut self.exit).poll(cx).map(drop)
        }
    }

    fn join_thread(&mut self) -> io::Result<()> {
        let Some(handle) = self.thread.take() else {
            return Ok(());
        };
        if !self.owner.is_current() {
            // Dropping the handle would detach a thread that does not exist in this process.
            std::mem::forget(handle);
            let message = "the loop thread was started before a fork, and runs only in the parent";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        if handle.thread().id() == thread::current().id() {
            return Err(io::Error::new(
                io::ErrorKind::Deadlock,
                "a loop thread cannot join itself",
            ));
        }
        match handle.join() {
            Ok(result) => result,
            Err(_) if thread::panicking() => Err(io::Error::other("the loop's thread panicked")),
            Err(payload) => panic::resume_unwind(payload),
        }
    }
}

impl Drop for EventLoopThread {
    fn drop(&mut self) {
        self.remote.quit();
        // The thread has logged its error already.
        let _ = self.join_thread();
    }
}

/// The settings of an [`EventLoopThread`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ThreadBuilder {
    pub(super) name: String,
    cpu: Option<usize>,
    event_loop: Builder,
}

impl ThreadBuilder {
    /// Names the thread. The default is `handbell`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Pins the thread to one CPU, which the threads and children that it starts inherit. Linux only.
    pub fn pin_to(self, cpu: usize) -> Self {
        Self { cpu: Some(cpu), ..self }
    }

    /// Sets the loop's configuration. Unless that sets `tokio`, the thread inherits it from the loop
    /// of the thread that calls [`spawn`](Self::spawn).
    pub fn event_loop(self, event_loop: Builder) -> Self {
        Self { event_loop, ..self }
    }

    /// Starts the thread, as [`EventLoopThread::spawn`] does.
    ///
    /// # Errors
    ///
    /// If the thread or its loop cannot be created, the thread cannot be pinned, or `init` fails.
    ///
    /// # Panics
    ///
    /// If `init` panics.
    pub fn spawn(
        self,
        init: impl FnOnce(&EventLoop) -> io::Result<()> + Send + 'static,
    ) -> io::Result<EventLoopThread> {
        self.spawn_boxed(Box::new(init))
    }

    fn spawn_boxed(self, init: InitFn) -> io::Result<EventLoopThread> {
        if self.name.contains('\0') {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("thread name must not contain NUL, got {:?}", self.name),
            ));
        }
        let owner = ProcessId::current()?;
        // It is set to `None` if the thread ends before its loop has started.
        let started = Arc::new(OnceLock::new());
        let start_guard = DropGuard::new(Arc::clone(&started), |started| _ = started.set(None));
        let settings = self.event_loop.inherit_external_runtime();
        let (exit_sender, exit) = result_channel();
        let thread = thread::Builder::new().name(self.name.clone()).spawn(move || {
            let _exit_sender = exit_sender;
            self.cpu.map_or(Ok(()), affinity::pin_current_thread)?;
            let event_loop = settings.build()?;
            event_loop.enter_external_runtime(|| init(&event_loop))?;
            start_guard.get_or_init(|| Some(event_loop.remote()));
            let result = event_loop.run();
            event_loop.close_remote_queue();
            result.inspect_err(|error| {
                report_error(format_args!("loop thread {:?} failed: {error}", self.name))
            })
        })?;
        match started.wait().clone() {
            Some(remote) => Ok(EventLoopThread { remote, thread: Some(thread), owner, exit }),
            None => {
                let result = thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
                Err(result.expect_err("only a failure ends the thread before it has started"))
            }
        }
    }
}
