//! Thread pools: the public [`ThreadPool`], and the process-wide pools that grow on demand.

mod job;
#[cfg(all(test, loom))]
mod loom_tests;
mod queue;
mod scheduler;
mod tracker;

use std::num::NonZero;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, io};

pub use job::Job;
use job::JobCell;
use scheduler::{Config, SPIN_DURATION, START_RETRY_DELAY, Scheduler, spawn_os_thread};
use tracker::JobGuard;

use super::budget;
use crate::sys::process_local::ProcessLocal;
use crate::util::report_error;

/// A fixed number of threads with a bounded queue, for CPU-bound work.
///
/// Jobs start in submission order. Clones share the pool, and any thread can use it, with or
/// without a loop. For calls that block on I/O, use [`spawn_blocking`](super::spawn_blocking).
///
/// ```
/// use handbell::task::ThreadPool;
///
/// let pool = ThreadPool::new(4, 64)?;
/// let sum = handbell::block_on(async { pool.spawn(|| (1..=100).sum::<u32>()).await })?;
/// assert_eq!(sum, 5050);
/// # std::io::Result::Ok(())
/// ```
///
/// Dropping the last clone does not block: the threads run the remaining jobs, and exit. Dropping a
/// loop waits up to its [`shutdown_timeout`](crate::Builder::shutdown_timeout) for the jobs that its
/// thread submitted. In a forked child the pool is empty, and starts new threads on demand.
#[derive(Clone)]
pub struct ThreadPool(Arc<SharedPool>);

struct SharedPool {
    config: Config,
    scheduler: ProcessLocal<Arc<Scheduler>>,
}

impl SharedPool {
    fn get_scheduler(&self) -> &Arc<Scheduler> {
        self.scheduler.get_or_init(|| Scheduler::new(self.config))
    }
}

impl Drop for SharedPool {
    fn drop(&mut self) {
        if let Some(scheduler) = self.scheduler.get() {
            scheduler.close();
        }
    }
}

impl ThreadPool {
    /// Starts `thread_count` threads. While all of them are busy, the queue accepts `queue_capacity`
    /// more jobs; with a capacity of 0, a job is accepted only when a thread is free.
    ///
    /// The threads may run on every CPU that the main thread may, even if the caller is pinned.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `thread_count` is 0, and the OS error if a thread cannot be started.
    pub fn new(thread_count: usize, queue_capacity: usize) -> io::Result<Self> {
        if thread_count == 0 {
            let message = "thread_count must be at least 1, got 0";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let config = Config {
            thread_name: "handbell-pool",
            max_thread_count: thread_count,
            queue_capacity,
            idle_timeout: None,
            spin_duration: SPIN_DURATION,
            start_retry_delay: Some(START_RETRY_DELAY),
            spawn_thread: spawn_os_thread,
        };
        let pool = SharedPool { config, scheduler: ProcessLocal::new() };
        pool.get_scheduler().start_all_workers()?;
        Ok(Self(Arc::new(pool)))
    }

    /// Submits `job`, and returns a future for its result. If the queue is full, the job first waits
    /// for capacity. It makes progress whether or not the future is polled.
    ///
    /// # Errors
    ///
    /// The future returns a [`JoinError`](super::JoinError) if the job panics or is aborted. A panic
    /// does not affect the pool.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels the job, unless it has started.
    #[track_caller]
    pub fn spawn<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Job<T> {
        let location = Location::caller();
        Job::submit(self.0.get_scheduler(), job, JobGuard::tracked(), location)
    }

    /// Submits `job`, and waits only until the queue has accepted it. This limits a producer that
    /// needs no results to the speed of the pool. A panic in the job is logged.
    ///
    /// # Panics
    ///
    /// If the future is inherited by a forked child, and polled there.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels the job, unless it has started.
    #[track_caller]
    #[doc(alias = "run")]
    pub fn execute<F: FnOnce() + Send + 'static>(
        &self,
        job: F,
    ) -> impl Future<Output = ()> + Send + use<F> {
        let mut job = self.spawn(job);
        async move {
            budget::consume_budget().await;
            job.wait_until_queued().await;
            job.detach();
        }
    }

    /// The form of [`execute`](Self::execute) for callbacks, which cannot wait.
    ///
    /// # Errors
    ///
    /// Returns `job` if the queue is full.
    #[track_caller]
    pub fn try_execute<F: FnOnce() + Send + 'static>(&self, job: F) -> Result<(), F> {
        let location = Location::caller();
        let guard = JobGuard::tracked();
        self.0.get_scheduler().try_submit(job, |job| JobCell::detached(job, guard, location))
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPool")
            .field("thread_count", &self.0.config.max_thread_count)
            .field("queue_capacity", &self.0.config.queue_capacity)
            .finish()
    }
}

/// Submits `job` to the process's pool for blocking calls.
#[track_caller]
pub(super) fn submit_blocking<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> Job<T> {
    static POOL: ProcessLocal<Arc<Scheduler>> = ProcessLocal::new();
    let location = Location::caller();
    let scheduler =
        POOL.get_or_init(|| create_elastic_pool("handbell-block", read_max_thread_count()));
    Job::submit(scheduler, job, JobGuard::tracked(), location)
}

/// Submits a name lookup to a separate pool, so that blocking jobs cannot delay it. Dropping a loop
/// does not wait for it.
#[cfg(feature = "net")]
#[track_caller]
pub(crate) fn spawn_lookup<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> Job<T> {
    static POOL: ProcessLocal<Arc<Scheduler>> = ProcessLocal::new();
    let scheduler =
        POOL.get_or_init(|| create_elastic_pool("handbell-lookup", DEFAULT_MAX_THREAD_COUNT));
    Job::submit(scheduler, job, JobGuard::untracked(), Location::caller())
}

const DEFAULT_MAX_THREAD_COUNT: usize = 500;

fn create_elastic_pool(thread_name: &'static str, max_thread_count: usize) -> Arc<Scheduler> {
    Scheduler::new(Config {
        thread_name,
        max_thread_count,
        queue_capacity: usize::MAX,
        idle_timeout: Some(Duration::from_millis(500)),
        spin_duration: SPIN_DURATION,
        start_retry_delay: Some(START_RETRY_DELAY),
        spawn_thread: spawn_os_thread,
    })
}

fn read_max_thread_count() -> usize {
    let Some(value) = env::var_os("BLOCKING_MAX_THREADS") else {
        return DEFAULT_MAX_THREAD_COUNT;
    };
    value.to_string_lossy().parse().map(NonZero::get).unwrap_or_else(|_| {
        report_error(format_args!(
            "BLOCKING_MAX_THREADS must be a positive integer, got {value:?}; \
             using {DEFAULT_MAX_THREAD_COUNT}"
        ));
        DEFAULT_MAX_THREAD_COUNT
    })
}
