//! Running tokio's tasks and drivers in the loop's poll phase.
//!
//! `LocalRuntime::block_on` runs in rounds: it polls its root future if that was woken, then up to
//! `event_interval` tasks, and then its poller, which blocks only if nothing is ready. The root
//! futures here decide after how many rounds the loop continues.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::mem::DropGuard;
use std::os::fd::RawFd;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Handle, LocalOptions, LocalRuntime, RuntimeMetrics};
use tokio::task::JoinHandle;

use super::nested::WorkListener;
use crate::event_loop::{EventLoop, RuntimeConfig};
use crate::reactor::clock::Timestamp;
use crate::reactor::poller::Poller;

/// How often a busy loop polls tokio's I/O and timers.
const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// tokio's default.
const POLLS_PER_ROUND: u32 = 61;
/// The watchdog cannot time less than a round.
const POLLS_PER_MONITORED_ROUND: u32 = 4;
/// Tasks that the loop wakes enter the global queue. With this interval they get every second poll.
const GLOBAL_QUEUE_INTERVAL: u32 = 2;
/// The polls that one iteration spends on the local queue, to match the loop's own batch of tasks.
const MAX_LOCAL_POLLS: usize = 1024;

pub(super) struct Scheduler {
    /// The loop's poller, registered with tokio's.
    poller_fd: AsyncFd<RawFd>,
    runtime: LocalRuntime,
    metrics: RuntimeMetrics,
    polls_per_round: usize,
    /// When tokio's I/O and timers must next be polled.
    next_poll: Cell<Timestamp>,
    is_poll_requested: Cell<bool>,
    /// The tasks that I/O or timers woke before this time have been polled.
    polled_until: Cell<Timestamp>,
}

impl Scheduler {
    #[expect(unsafe_code)]
    pub(super) fn new(mut builder: Builder, config: RuntimeConfig<'_>) -> io::Result<Self> {
        let fd = expose_poller_fd(config.poller)?;
        let polls_per_round =
            if config.has_watchdog { POLLS_PER_MONITORED_ROUND } else { POLLS_PER_ROUND };
        builder.event_interval(polls_per_round).global_queue_interval(GLOBAL_QUEUE_INTERVAL);
        let runtime = builder.build_local(LocalOptions::default())?;
        let registration = {
            let _context = runtime.enter();
            // SAFETY: the poller keeps `fd` open until after `shutdown`, which drops the `AsyncFd`.
            unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }
        };
        match registration {
            Ok(poller_fd) => Ok(Self {
                poller_fd,
                metrics: runtime.metrics(),
                runtime,
                polls_per_round: polls_per_round as usize,
                next_poll: Cell::default(),
                is_poll_requested: Cell::new(false),
                polled_until: Cell::default(),
            }),
            Err(error) => {
                runtime.shutdown_background();
                Err(error.into())
            }
        }
    }

    pub(super) fn handle(&self) -> &Handle {
        self.runtime.handle()
    }

    /// The time that tokio has spent outside its poller.
    pub(super) fn get_busy_time(&self) -> Duration {
        self.metrics.worker_total_busy_duration(0)
    }

    /// Makes the next [`plan_poll`](Self::plan_poll) return a batch.
    pub(super) fn request_poll(&self) {
        self.is_poll_requested.set(true);
    }

    pub(super) fn is_poll_requested(&self) -> bool {
        self.is_poll_requested.get()
    }

    pub(super) fn has_polled_since(&self, time: Timestamp) -> bool {
        time <= self.polled_until.get()
    }

    /// The batch that a busy loop must run now, if any.
    pub(super) fn plan_poll(&self) -> Option<Batch> {
        // The first round polls I/O and timers, so a marker in the second follows their tasks.
        let batch = self.plan_batch(1);
        (batch.marker_round.is_some() || batch.global_round_count > 0).then_some(batch)
    }

    /// Runs `batch` without blocking.
    pub(super) fn poll(&self, mut batch: Batch, on_round: &dyn Fn()) {
        self.block_on(poll_fn(|cx| {
            on_round();
            batch.poll_complete(cx, &self.metrics)
        }));
        if batch.marker_round.is_some() {
            self.polled_until.set(batch.start);
        }
    }

    /// Runs tokio until the loop may have work. Returns whether the loop's poller became readable.
    pub(super) fn park(
        &self,
        event_loop: &EventLoop,
        work_listener: &WorkListener,
        timeout: Option<Duration>,
        on_round: &dyn Fn(),
    ) -> bool {
        let mut batch = self.plan_batch(0);
        let _guard = DropGuard::new(work_listener, WorkListener::stop);
        self.block_on(async {
            let mut sleep = pin!(timeout.map(tokio::time::sleep));
            poll_fn(|cx| {
                on_round();
                if batch.round == 0 {
                    // Each of these wakes the root future, and any wake ends the wait.
                    work_listener.start(event_loop, cx.waker().clone());
                    if self.poller_fd.poll_read_ready(cx).is_pending()
                        && sleep.as_mut().as_pin_mut().is_none_or(|s| s.poll(cx).is_pending())
                    {
                        batch.start_round();
                        return Poll::Pending;
                    }
                }
                work_listener.stop();
                batch.poll_complete(cx, &self.metrics).map(|()| self.take_readiness(cx))
            })
            .await
        })
    }

    /// Drops every task, without waiting for the blocking pool.
    pub(super) fn shutdown(self) {
        drop(self.poller_fd);
        self.runtime.shutdown_background();
    }

    fn block_on<R>(&self, root: impl Future<Output = R>) -> R {
        let output = self.runtime.block_on(root);
        self.next_poll.set(Timestamp::now().saturating_add(POLL_INTERVAL));
        output
    }

    fn plan_batch(&self, marker_round: usize) -> Batch {
        let global_polls = self.metrics.global_queue_depth() * GLOBAL_QUEUE_INTERVAL as usize;
        let start = Timestamp::now();
        Batch {
            start,
            round: 0,
            global_round_count: global_polls.div_ceil(self.polls_per_round),
            max_local_round_count: MAX_LOCAL_POLLS.div_ceil(self.polls_per_round),
            marker_round: (self.is_poll_requested.take() || self.next_poll.get() <= start)
                .then_some(marker_round),
            marker: None,
        }
    }

    fn take_readiness(&self, cx: &mut Context<'_>) -> bool {
        self.poller_fd.poll_read_ready(cx).map_ok(|mut guard| guard.clear_ready()).is_ready()
    }
}

#[cfg(not(mio_unsupported_force_poll_poll))]
fn expose_poller_fd(poller: &mut Poller) -> io::Result<RawFd> {
    Ok(poller.expose_fd())
}

#[cfg(mio_unsupported_force_poll_poll)]
fn expose_poller_fd(_: &mut Poller) -> io::Result<RawFd> {
    let message = "tokio(true) requires epoll or kqueue: the poll(2) backend has no fd to wait on";
    Err(io::Error::new(io::ErrorKind::Unsupported, message))
}

/// The rounds that tokio gets in one iteration of the loop.
pub(super) struct Batch {
    start: Timestamp,
    /// The number of rounds that the root future has started.
    round: usize,
    /// Enough rounds for the tasks that were in the global queue at the start. With a fixed number,
    /// the loop could add tasks faster than tokio runs them.
    global_round_count: usize,
    max_local_round_count: usize,
    /// The round in which to spawn `marker`, if tokio has not run for `POLL_INTERVAL`.
    marker_round: Option<usize>,
    /// An empty task at the back of the local queue, whose length tokio does not expose.
    marker: Option<JoinHandle<()>>,
}

impl Batch {
    /// Starts another round, which does not block, unless the batch is complete.
    fn poll_complete(&mut self, cx: &mut Context<'_>, metrics: &RuntimeMetrics) -> Poll<()> {
        let has_global_tasks =
            self.round < self.global_round_count && metrics.global_queue_depth() > 0;
        let has_local_tasks = self.marker_round.is_some()
            && self.round <= self.max_local_round_count
            && !self.marker.as_ref().is_some_and(JoinHandle::is_finished);
        // If its first poll completed the root future, tokio would run nothing.
        if self.round > 0 && !has_global_tasks && !has_local_tasks {
            return Poll::Ready(());
        }
        self.start_round();
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn start_round(&mut self) {
        if self.marker_round == Some(self.round) {
            self.marker = Some(tokio::spawn(async {}));
        }
        self.round += 1;
    }
}
