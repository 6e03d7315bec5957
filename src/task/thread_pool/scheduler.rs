//! The worker threads of a pool, and the protocol by which they sleep and wake.
//!
//! A worker is running a job, idle, or *searching*: certain to check the queue before it sleeps or
//! runs a job. The invariant is that while a job is queued, a worker is searching, unless no further
//! worker can be woken or started. So a submission wakes a worker only if none is searching, and a
//! worker that takes a job wakes another only if more are queued. A burst of short jobs then costs a
//! few wake-ups instead of one per job, and jobs that wait for each other still get a thread each.
//!
//! If a thread cannot be started while every worker is busy, no thread of the pool would try again.
//! So a pool that starts workers on demand first starts a *monitor* thread, which only retries.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{io, mem};

use super::job::{Completion, Runnable};
use super::queue::{JobId, JobQueue};
use crate::sys::affinity;
use crate::util::sync::{Condvar, Mutex, MutexGuard};
use crate::util::{add_context, suppress_panic};

pub(super) type ThreadBody = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Config {
    pub(super) thread_name: &'static str,
    pub(super) max_thread_count: usize,
    pub(super) queue_capacity: usize,
    /// How long an idle worker waits before it exits; `None` for as long as the pool is open.
    pub(super) idle_timeout: Option<Duration>,
    /// How long the only searching worker may spin before it sleeps.
    pub(super) spin_duration: Duration,
    /// How long the monitor waits before it retries a failed start. `None`, for no monitor, keeps
    /// the loom models small.
    pub(super) start_retry_delay: Option<Duration>,
    /// [`spawn_os_thread`], except in tests.
    pub(super) spawn_thread: fn(&'static str, ThreadBody) -> io::Result<()>,
}

pub(super) fn spawn_os_thread(name: &'static str, body: ThreadBody) -> io::Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(|| {
        affinity::unpin_current_thread();
        body();
    });
    thread.map(drop)
}

/// About the CPU time that it costs to sleep and be woken.
pub(super) const SPIN_DURATION: Duration = Duration::from_micros(10);
pub(super) const START_RETRY_DELAY: Duration = Duration::from_millis(100);
/// After a spin that found no job, a worker sleeps this many times before it spins again.
const SPIN_RETRY_INTERVAL: u32 = 128;

/// The alignment keeps the reference count, which submitters change, off the lock's cache line.
#[repr(align(128))]
pub(super) struct Scheduler {
    config: Config,
    state: Mutex<State>,
    /// Set by each submission. It only ends a spin early, and does not replace a check of the queue.
    was_submitted: AtomicBool,
    /// Notified when `State::needs_retry` is set, and when `State::thread_count` reaches zero.
    monitor_condvar: Condvar,
}

struct State {
    queue: JobQueue,
    /// A stack, so that the worker with the warmest cache is reused and surplus workers time out.
    idle_workers: Vec<Arc<Parker>>,
    thread_count: usize,
    /// Includes the workers that have been woken or spawned, and are not executing yet.
    searching_count: usize,
    is_closed: bool,
    has_monitor: bool,
    /// Whether a start has failed since the monitor last checked.
    needs_retry: bool,
}

/// Each worker sleeps on its own condition variable, so that a specific one can be woken.
#[derive(Default)]
struct Parker {
    condvar: Condvar,
    /// Whether it is in `idle_workers`. Accessed only under the scheduler's lock.
    is_idle: AtomicBool,
}

impl Scheduler {
    pub(super) fn new(config: Config) -> Arc<Self> {
        let state = State {
            queue: JobQueue::new(config.max_thread_count.saturating_add(config.queue_capacity)),
            idle_workers: Vec::new(),
            thread_count: 0,
            searching_count: 0,
            is_closed: false,
            has_monitor: false,
            needs_retry: false,
        };
        Arc::new(Self {
            config,
            state: Mutex::new(state),
            was_submitted: AtomicBool::new(false),
            monitor_condvar: Condvar::new(),
        })
    }

    /// Starts all workers now, instead of on demand.
    pub(super) fn start_all_workers(self: &Arc<Self>) -> io::Result<()> {
        (0..self.config.max_thread_count).try_for_each(|_| self.start_worker(self.lock(), None))
    }

    pub(super) fn submit(self: &Arc<Self>, job: Arc<dyn Runnable>) -> JobId {
        self.push_job(self.lock(), job)
    }

    /// Submits `wrap(job)` if the queue has capacity, and otherwise returns `job`.
    pub(super) fn try_submit<F>(
        self: &Arc<Self>,
        job: F,
        wrap: impl FnOnce(F) -> Arc<dyn Runnable>,
    ) -> Result<(), F> {
        let state = self.lock();
        if state.queue.is_full() {
            return Err(job);
        }
        self.push_job(state, wrap(job));
        Ok(())
    }

    fn push_job(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
        job: Arc<dyn Runnable>,
    ) -> JobId {
        let id = state.queue.push(job);
        self.was_submitted.store(true, Relaxed);
        self.notify_worker(state);
        id
    }

    /// Ready once the job no longer waits for capacity in the queue.
    pub(super) fn poll_queued(&self, id: JobId, cx: &mut Context<'_>) -> Poll<()> {
        // Declared first, so that the replaced waker is dropped after the lock is released.
        let mut waker = Some(cx.waker().clone());
        let mut state = self.lock();
        let Some(slot) = state.queue.get_waker_mut(id) else {
            return Poll::Ready(());
        };
        mem::swap(slot, &mut waker);
        Poll::Pending
    }

    /// Cancels the job, unless it has started.
    pub(super) fn cancel(&self, id: JobId) {
        // A job that takes over the permit also takes over the removed job's searching worker.
        let removed = self.lock().queue.remove(id);
        if let Some((job, waker)) = removed {
            wake(waker);
            drop(job.fail(None));
        }
    }

    /// Makes the workers exit once the queue is empty.
    pub(super) fn close(&self) {
        let mut state = self.lock();
        state.is_closed = true;
        while let Some(parker) = state.pop_idle_worker() {
            parker.condvar.notify_one();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Restores the invariant after the queue has grown or a worker has stopped searching.
    fn notify_worker(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if state.searching_count > 0 || state.queue.len() == 0 {
            return;
        }
        if let Some(parker) = state.pop_idle_worker() {
            drop(state);
            parker.condvar.notify_one();
        } else if state.thread_count < self.config.max_thread_count
            && let Err(error) = self.start_worker(state, self.config.start_retry_delay)
        {
            self.handle_start_failure(&error);
        }
    }

    /// Given a `retry_delay`, this first starts the monitor, unless it is running.
    fn start_worker(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
        retry_delay: Option<Duration>,
    ) -> io::Result<()> {
        state.thread_count += 1;
        state.searching_count += 1;
        let retry_delay = retry_delay.filter(|_| !mem::replace(&mut state.has_monitor, true));
        drop(state);
        let start_threads = || {
            if let Some(delay) = retry_delay {
                self.spawn_thread("handbell-monitor", move |this| this.run_monitor(delay))
                    .inspect_err(|_| self.lock().has_monitor = false)?;
            }
            self.spawn_thread(self.config.thread_name, Self::run_worker)
        };
        start_threads().inspect_err(|_| {
            let mut state = self.lock();
            state.searching_count -= 1;
            self.remove_worker(&mut state);
        })
    }

    fn spawn_thread(
        self: &Arc<Self>,
        name: &'static str,
        body: impl FnOnce(Arc<Self>) + Send + 'static,
    ) -> io::Result<()> {
        let scheduler = Arc::clone(self);
        (self.config.spawn_thread)(name, Box::new(move || body(scheduler)))
            .map_err(|error| add_context("start thread", name, error))
    }

    fn remove_worker(&self, state: &mut State) {
        state.thread_count -= 1;
        if state.thread_count == 0 && state.has_monitor {
            self.monitor_condvar.notify_one();
        }
    }

    /// Retries failed starts, and exits with the last worker.
    fn run_monitor(self: Arc<Self>, retry_delay: Duration) {
        let mut state = self.lock();
        while state.thread_count > 0 {
            if mem::take(&mut state.needs_retry) {
                drop(state);
                std::thread::sleep(retry_delay);
                self.notify_worker(self.lock());
                state = self.lock();
            } else {
                state = self.monitor_condvar.wait(state).unwrap_or_else(PoisonError::into_inner);
            }
        }
        state.has_monitor = false;
    }

    /// Leaves the queued jobs to the existing workers and to the monitor's retry, or fails them if
    /// there is no worker.
    #[cold]
    fn handle_start_failure(self: &Arc<Self>, error: &io::Error) {
        log!(Warn, "{error}");
        let mut state = self.lock();
        while state.thread_count == 0
            && let Some(job) = state.queue.pop()
        {
            let waker = state.queue.release_permit();
            drop(state);
            wake(waker);
            drop(job.fail(Some(error)));
            state = self.lock();
        }
        // A worker may have become idle while the failed thread counted as searching.
        if !state.idle_workers.is_empty() {
            self.notify_worker(state);
        } else if state.has_monitor {
            state.needs_retry = true;
            self.monitor_condvar.notify_one();
        }
    }

    fn run_worker(self: Arc<Self>) {
        let parker = Arc::new(Parker::default());
        // The previous job's wake-ups are deferred until the state reflects its completion. A task
        // that responds with another job then finds the permit free, and this worker searching.
        let mut wakeups: Option<(Completion, Option<Waker>)> = None;
        let deliver = |wakeups: Option<(Completion, Option<Waker>)>| {
            if let Some((completion, waker)) = wakeups {
                wake(waker);
                drop(completion);
            }
        };
        let mut parks_until_spin = 0;
        let mut state = self.lock();
        loop {
            if let Some(job) = state.queue.pop() {
                state.searching_count -= 1;
                self.notify_worker(state);
                deliver(wakeups.take());
                let completion = job.run();
                state = self.lock();
                state.searching_count += 1;
                wakeups = Some((completion, state.queue.release_permit()));
            } else if wakeups.is_some() {
                drop(state);
                deliver(wakeups.take());
                state = self.lock();
            } else if parks_until_spin == 0 && state.searching_count == 1 {
                state = self.spin(state);
                if state.queue.len() == 0 {
                    parks_until_spin = SPIN_RETRY_INTERVAL;
                }
            } else {
                parks_until_spin = parks_until_spin.saturating_sub(1);
                match self.park(state, &parker) {
                    Some(guard) => state = guard,
                    None => return,
                }
            }
        }
    }

    /// Waits briefly for a submission. A task often responds to a result with another job, which
    /// then costs no system call.
    fn spin(&self, state: MutexGuard<'_, State>) -> MutexGuard<'_, State> {
        self.was_submitted.store(false, Relaxed);
        drop(state);
        let deadline = Instant::now() + self.config.spin_duration;
        while !self.was_submitted.load(Relaxed) && Instant::now() < deadline {
            std::hint::spin_loop();
        }
        self.lock()
    }

    /// Makes a searching worker idle until it is woken. `None` if it must exit instead.
    fn park<'a>(
        &self,
        mut state: MutexGuard<'a, State>,
        parker: &Arc<Parker>,
    ) -> Option<MutexGuard<'a, State>> {
        state.searching_count -= 1;
        if state.is_closed {
            self.remove_worker(&mut state);
            return None;
        }
        parker.is_idle.store(true, Relaxed);
        state.idle_workers.push(Arc::clone(parker));
        let deadline = self.config.idle_timeout.map(|timeout| Instant::now() + timeout);
        while parker.is_idle.load(Relaxed) {
            state =
                match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                    None => parker.condvar.wait(state).unwrap_or_else(PoisonError::into_inner),
                    Some(Duration::ZERO) => {
                        state.idle_workers.retain(|other| !Arc::ptr_eq(other, parker));
                        self.remove_worker(&mut state);
                        return None;
                    }
                    Some(timeout) => {
                        let result = parker.condvar.wait_timeout(state, timeout);
                        result.unwrap_or_else(PoisonError::into_inner).0
                    }
                };
        }
        Some(state)
    }
}

impl State {
    /// Counts the most recently idle worker as searching. The caller must notify its `condvar`.
    fn pop_idle_worker(&mut self) -> Option<Arc<Parker>> {
        let parker = self.idle_workers.pop()?;
        parker.is_idle.store(false, Relaxed);
        self.searching_count += 1;
        Some(parker)
    }
}

/// A waker's panic must not end a worker.
pub(super) fn wake(waker: Option<Waker>) {
    if let Some(waker) = waker {
        suppress_panic(|| waker.wake());
    }
}
