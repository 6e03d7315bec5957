//! A deadline on another future.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, io};

use pin_project_lite::pin_project;

use super::{Sleep, sleep, sleep_until};
use crate::event_loop::{EventLoop, context};
use crate::reactor::clock::Timestamp;
use crate::task::budget;
use crate::task::executor::ReadyTasks;

/// After the deadline, the queued work runs up to this many times, so that a result can pass through
/// as many other tasks.
const MAX_ROUNDS: u8 = 3;
/// The number of budgets that a future may use to catch up with input that arrived in time.
const MAX_EXTRA_POLLS: u8 = 128;
const UNLIMITED_MICROS: u32 = u32::MAX;

/// Limits `future` to `duration`, measured from this call.
///
/// It returns [`Elapsed`] only if the result did not arrive in time. If the loop was blocked or busy
/// at the deadline, it first processes the I/O, timers, calls and tasks that were ready by then.
/// A result may pass through up to three other tasks, and a future that its budget interrupts gets
/// up to 128 more polls.
///
/// ```
/// use std::time::Duration;
/// use handbell::time::timeout;
///
/// let never = std::future::pending::<()>();
/// assert!(handbell::block_on(timeout(Duration::from_millis(1), never)).is_err());
/// ```
#[inline]
#[track_caller]
pub fn timeout<F: IntoFuture>(duration: Duration, future: F) -> Timeout<F::IntoFuture> {
    Timeout::new(sleep(duration), future.into_future())
}

/// As [`timeout`], with a `deadline`.
#[inline]
#[track_caller]
pub fn timeout_at<F: IntoFuture>(deadline: Instant, future: F) -> Timeout<F::IntoFuture> {
    Timeout::new(sleep_until(deadline), future.into_future())
}

pin_project! {
    /// The future of [`timeout`] and [`timeout_at`]. It arms a timer only if it has to wait.
    ///
    /// # Cancel safety
    ///
    /// As for the inner future, which is dropped with it.
    #[derive(Debug)]
    #[must_use = "futures do nothing unless they are awaited"]
    pub struct Timeout<F> {
        #[pin]
        future: F,
        sleep: Sleep,
        // Boxed, because few timeouts have to wait for it.
        backlog: Option<Box<Backlog>>,
        has_spent_budget: bool,
        extra_polls: u8,
        // The time limit for extra polls. The first one adds the time since the deadline to it.
        extra_micros: u32,
    }
}

/// The work that was queued after a deadline, and that may still produce the result.
#[derive(Debug)]
struct Backlog {
    tasks: ReadyTasks,
    calls_end: u64,
    polls_end: u64,
    round: u8,
}

impl<F> Timeout<F> {
    #[inline]
    fn new(sleep: Sleep, future: F) -> Self {
        Self {
            future,
            sleep,
            backlog: None,
            has_spent_budget: false,
            extra_polls: MAX_EXTRA_POLLS,
            extra_micros: UNLIMITED_MICROS,
        }
    }

    /// The inner future.
    pub fn get_ref(&self) -> &F {
        &self.future
    }

    /// The inner future, mutably.
    pub fn get_mut(&mut self) -> &mut F {
        &mut self.future
    }

    /// Removes the deadline, and returns the inner future.
    pub fn into_inner(self) -> F {
        self.future
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Elapsed>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let is_first_poll = !*this.has_spent_budget;
        if is_first_poll {
            ready!(budget::poll_spend(cx, this.sleep));
            *this.has_spent_budget = true;
        }
        let had_refused = budget::has_refused();
        if let Poll::Ready(output) = this.future.as_mut().poll(cx) {
            return Poll::Ready(Ok(output));
        }
        if this.sleep.poll_elapsed(cx).is_pending() {
            // A future that is busy until its deadline may never stop, so it is given only the time
            // that it loses by yielding now.
            *this.extra_micros = if budget::has_refused() && !had_refused {
                compute_remaining_micros(this.sleep.deadline)
            } else {
                UNLIMITED_MICROS
            };
            return Poll::Pending;
        }
        // The first poll may have started work that needs an iteration, such as a zero sleep.
        if is_first_poll || !has_caught_up(this.sleep.deadline, this.backlog) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        match budget::with_full_budget(|| this.future.poll(cx)) {
            (Poll::Ready(output), _) => Poll::Ready(Ok(output)),
            (Poll::Pending, true)
                if take_extra_poll(this.sleep.deadline, this.extra_polls, this.extra_micros) =>
            {
                // An external runtime's budget can be exhausted without a refusal, and its wake.
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            (Poll::Pending, _) => Poll::Ready(Err(Elapsed(()))),
        }
    }
}

/// The real time until `deadline`. Virtual time does not pass while a future runs, so it has none.
#[cold]
fn compute_remaining_micros(deadline: Timestamp) -> u32 {
    if EventLoop::expect_current().clock().is_virtual() {
        return 0;
    }
    to_micros(deadline.duration_since(Timestamp::now()))
}

/// Grants one of the remaining extra polls, unless `extra_micros` have passed since the first.
#[cold]
fn take_extra_poll(deadline: Timestamp, extra_polls: &mut u8, extra_micros: &mut u32) -> bool {
    let overdue_micros = to_micros(context::now().duration_since(deadline));
    if *extra_polls == MAX_EXTRA_POLLS {
        *extra_micros = extra_micros.saturating_add(overdue_micros);
    }
    let has_time = overdue_micros < *extra_micros || *extra_micros == UNLIMITED_MICROS;
    let is_granted = has_time && *extra_polls > 0;
    *extra_polls -= u8::from(is_granted);
    is_granted
}

fn to_micros(duration: Duration) -> u32 {
    duration.as_micros().try_into().unwrap_or(UNLIMITED_MICROS)
}

/// Whether the loop has processed everything that was ready at `deadline`, which has passed.
#[cold]
fn has_caught_up(deadline: Timestamp, backlog: &mut Option<Box<Backlog>>) -> bool {
    let event_loop = EventLoop::expect_current();
    let calls = event_loop.calls();
    let is_done = |backlog: &Backlog| {
        backlog.tasks.have_been_polled()
            && calls.has_run_until(backlog.calls_end)
            && event_loop.has_completed_polls(backlog.polls_end)
    };
    let round = match backlog.as_deref() {
        None if event_loop.has_processed_events_until(deadline) => 0,
        Some(previous) if is_done(previous) => previous.round + 1,
        _ => return false,
    };
    if round >= MAX_ROUNDS {
        return true;
    }
    let calls_end = calls.capture_end(&event_loop);
    let polls_end = event_loop.channels().capture_first_waits_end();
    let next = Backlog { tasks: ReadyTasks::capture(&event_loop), calls_end, polls_end, round };
    is_done(&next) || {
        *backlog = Some(Box::new(next));
        false
    }
}

/// The deadline passed before the future completed. It converts to an [`io::Error`] of kind `TimedOut`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Elapsed(());

impl fmt::Display for Elapsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("timed out")
    }
}

impl Error for Elapsed {}

impl From<Elapsed> for io::Error {
    fn from(elapsed: Elapsed) -> Self {
        Self::new(io::ErrorKind::TimedOut, elapsed)
    }
}
