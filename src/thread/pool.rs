//! A pool of loop threads.

use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use super::{EventLoopThread, ThreadBuilder};
use crate::sys::affinity;
use crate::task::budget;
use crate::{Builder, EventLoop, Remote};

type InitFn = Arc<dyn Fn(&EventLoop, usize) -> io::Result<()> + Send + Sync>;

/// A fixed set of [`EventLoopThread`]s. Dropping it quits their loops and joins them.
///
/// ```
/// use handbell::EventLoopPool;
///
/// let pool = EventLoopPool::builder().threads(2).spawn(|_, _| Ok(()))?;
/// for job in 0..4 {
///     pool.next_loop().run_in_loop(move |_| println!("job {job}")).unwrap();
/// }
/// pool.stop()?;
/// # std::io::Result::Ok(())
/// ```
///
/// A loop that fails is not replaced: its `Remote` rejects calls from then on, and the failure
/// reaches the owner as an [`EventLoopThread`'s](EventLoopThread#failures) does.
#[derive(Debug)]
#[must_use = "dropping it stops the threads"]
pub struct EventLoopPool {
    threads: Vec<EventLoopThread>,
    loops: Vec<Remote>,
    next_index: AtomicUsize,
}

impl EventLoopPool {
    /// Starts one loop thread for each core that the process may use.
    ///
    /// # Errors
    ///
    /// If a thread or its loop cannot be created.
    pub fn new() -> io::Result<Self> {
        Self::builder().spawn(|_, _| Ok(()))
    }

    /// Returns a builder, for other settings or an `init` function.
    pub fn builder() -> PoolBuilder {
        PoolBuilder { thread_count: None, pin: false, thread_builder: EventLoopThread::builder() }
    }

    /// Returns the next loop in round-robin order.
    pub fn next_loop(&self) -> &Remote {
        &self.loops[self.next_index.fetch_add(1, Ordering::Relaxed) % self.loops.len()]
    }

    /// Returns a loop that depends only on `hash`.
    pub fn loop_for_hash(&self, hash: u64) -> &Remote {
        &self.loops[(hash % self.loops.len() as u64) as usize]
    }

    /// Returns all loops, in index order. There is at least one.
    pub fn loops(&self) -> &[Remote] {
        &self.loops
    }

    /// Waits, without blocking, until any loop has quit or failed, and returns its index.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn any_finished(&mut self) -> usize {
        budget::consume_budget().await;
        std::future::poll_fn(|cx| {
            let finished =
                self.threads.iter_mut().position(|thread| thread.poll_finished(cx).is_ready());
            finished.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Quits every loop, after the calls that were sent to it before, and joins the threads.
    ///
    /// # Errors
    ///
    /// The error of the first loop that failed, if any did.
    ///
    /// # Panics
    ///
    /// Resumes the panic that ended a loop, if one did.
    pub fn stop(mut self) -> io::Result<()> {
        self.loops.iter().for_each(Remote::quit);
        self.threads.drain(..).try_for_each(EventLoopThread::join)
    }
}

impl Drop for EventLoopPool {
    fn drop(&mut self) {
        // The loops shut down concurrently, before each is joined.
        self.loops.iter().for_each(Remote::quit);
    }
}

/// The settings of an [`EventLoopPool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    thread_count: Option<usize>,
    pin: bool,
    thread_builder: ThreadBuilder,
}

impl PoolBuilder {
    /// Sets the number of loops. The default is the number of cores that the process may use.
    pub fn threads(self, thread_count: usize) -> Self {
        Self { thread_count: Some(thread_count), ..self }
    }

    /// Names the threads `name-0`, `name-1` and so on. The default is `handbell`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { thread_builder: self.thread_builder.name(name), ..self }
    }

    /// Pins the threads, round-robin, to the CPUs that the calling thread may use. See
    /// [`ThreadBuilder::pin_to`].
    pub fn pin(self, pin: bool) -> Self {
        Self { pin, ..self }
    }

    /// Sets the configuration of each loop.
    pub fn event_loop(self, event_loop: Builder) -> Self {
        Self { thread_builder: self.thread_builder.event_loop(event_loop), ..self }
    }

    /// Starts the threads one after another. Each calls `init` with its loop and its index.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for zero threads, and otherwise as for [`ThreadBuilder::spawn`]. The threads
    /// that had started are stopped.
    ///
    /// # Panics
    ///
    /// If `init` panics.
    pub fn spawn(
        self,
        init: impl Fn(&EventLoop, usize) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<EventLoopPool> {
        self.spawn_shared(Arc::new(init))
    }

    fn spawn_shared(self, init: InitFn) -> io::Result<EventLoopPool> {
        let thread_count = self
            .thread_count
            .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        if thread_count == 0 {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "threads must be at least 1, got 0",
            ));
        }
        let cpus = if self.pin { affinity::get_allowed_cpus()? } else { Vec::new() };
        let mut cpus = cpus.into_iter().cycle();
        let mut threads = Vec::new();
        for index in 0..thread_count {
            let mut builder =
                self.thread_builder.clone().name(format!("{}-{index}", self.thread_builder.name));
            if let Some(cpu) = cpus.next() {
                builder = builder.pin_to(cpu);
            }
            let init = Arc::clone(&init);
            threads.push(builder.spawn(move |event_loop| init(event_loop, index))?);
        }
        let loops = threads.iter().map(|thread| thread.remote().clone()).collect();
        Ok(EventLoopPool { threads, loops, next_index: AtomicUsize::new(0) })
    }
}
