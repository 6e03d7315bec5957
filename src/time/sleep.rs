//! A future that completes at a deadline.

use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use crate::event_loop::{EventLoop, Timers, context};
use crate::reactor::clock::Timestamp;
use crate::task::budget;
use crate::util::SourceLocation;
use crate::util::key::{GlobalKey, Key, LoopId};

/// Waits for `duration`, measured from this call. Zero means until the next iteration, and
/// `Duration::MAX` forever.
///
/// ```
/// use std::time::{Duration, Instant};
///
/// let start = Instant::now();
/// handbell::block_on(handbell::time::sleep(Duration::from_micros(200)));
/// assert!(start.elapsed() >= Duration::from_micros(200));
/// ```
#[inline]
#[track_caller]
pub fn sleep(duration: Duration) -> Sleep {
    let timer = match duration {
        Duration::ZERO => YIELDING,
        _ if duration.as_secs() > 0 => DISTANT,
        _ => UNARMED,
    };
    Sleep { deadline: context::compute_deadline(duration), timer, location: Location::caller() }
}

/// Waits until `deadline`. If that has passed, the first poll is ready.
#[inline]
#[track_caller]
pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep::new(deadline.into())
}

/// The future of [`sleep`] and [`sleep_until`].
///
/// It is `Send`, `Sync` and `Unpin`, and can be created before there is a loop. It arms a timer on
/// the loop of the thread that polls it.
///
/// # Panics
///
/// If it is polled on a thread that has no loop.
///
/// # Cancel safety
///
/// Cancel-safe. Dropping it frees its timer.
#[must_use = "futures do nothing unless they are awaited"]
pub struct Sleep {
    pub(super) deadline: Timestamp,
    /// Its timer, or one of the sentinels below.
    timer: GlobalKey,
    location: SourceLocation,
}

const UNARMED: GlobalKey = GlobalKey::from_bits(0);
const ELAPSED: GlobalKey = GlobalKey::from_bits(1);
/// Unarmed, and created at least a second before its deadline. The loop's last reading of the clock
/// is recent enough to check that, which saves reading it again.
const DISTANT: GlobalKey = GlobalKey::from_bits(2);
/// Unarmed, and waits for the next iteration although its deadline has passed.
const YIELDING: GlobalKey = GlobalKey::from_bits(3);

impl Sleep {
    #[inline]
    #[track_caller]
    pub(super) fn new(deadline: Timestamp) -> Self {
        Self { deadline, timer: UNARMED, location: Location::caller() }
    }

    /// When it completes.
    pub fn deadline(&self) -> Instant {
        self.deadline.into()
    }

    /// Whether its deadline has passed.
    pub fn is_elapsed(&self) -> bool {
        self.deadline <= context::now()
    }

    /// Changes the deadline, whether or not the sleep has completed. It is cheaper than a new sleep.
    ///
    /// Until its next poll, a sleep that was postponed may still wake its task at the old deadline.
    #[inline]
    pub fn reset(&mut self, deadline: Instant) {
        self.set_deadline(deadline.into());
    }

    #[inline]
    pub(super) fn set_deadline(&mut self, deadline: Timestamp) {
        let previous = mem::replace(&mut self.deadline, deadline);
        // The next poll moves the timer to a later deadline, since it has to look the timer up anyway.
        // If the timer fires before that, the task polls once without a result.
        if deadline < previous || self.timer.loop_id().is_none() {
            self.advance_timer();
        }
    }

    fn advance_timer(&mut self) {
        let Some(key) = self.get_local_key() else { return self.replace_timer(UNARMED) };
        context::with_loop(|event_loop| {
            event_loop.timers().advance_sleep(event_loop.clock(), key, self.deadline)
        });
    }

    /// Arms it now, with a name for [`EventLoop::dump`].
    ///
    /// # Panics
    ///
    /// If the thread has no loop.
    #[track_caller]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        let (event_loop, name) = (EventLoop::expect_current(), name.into());
        if self.poll_elapsed(&Context::from_waker(Waker::noop())).is_pending()
            && let Some(key) = self.get_local_key()
        {
            event_loop.timers().name_sleep(key, name);
        }
        self
    }

    /// Polls it without consuming the task's budget.
    #[inline]
    pub(super) fn poll_elapsed(&mut self, cx: &Context<'_>) -> Poll<()> {
        let keep_waiting = |key| {
            context::with_loop(|event_loop| {
                event_loop.timers().extend_sleep(event_loop.clock(), key, self.deadline, cx.waker())
            })
        };
        if self.get_local_key().and_then(keep_waiting) == Some(true) {
            return Poll::Pending;
        }
        self.update_timer(cx)
    }

    fn update_timer(&mut self, cx: &Context<'_>) -> Poll<()> {
        let poll =
            |loop_id| context::with_loop(|event_loop| self.poll_timer(event_loop, loop_id, cx));
        context::loop_id().and_then(poll).unwrap_or_else(|| {
            panic!("no event loop on this thread to poll the sleep from {}", self.location)
        })
    }

    #[inline(always)]
    fn poll_timer(
        &mut self,
        event_loop: &EventLoop,
        loop_id: LoopId,
        cx: &Context<'_>,
    ) -> Poll<()> {
        let (clock, timers) = (event_loop.clock(), event_loop.timers());
        let is_armed = self.timer.loop_id() == Some(loop_id);
        let is_elapsed = match self.timer {
            _ if is_armed => {
                self.deadline <= clock.last_reading()
                    || !timers.update_sleep(clock, self.timer.key(), self.deadline, cx.waker())
            }
            DISTANT => self.deadline <= clock.last_reading(),
            YIELDING => false,
            ELAPSED => true,
            _ => self.deadline <= clock.now(),
        };
        if is_elapsed {
            self.replace_timer(ELAPSED);
            return Poll::Ready(());
        } else if !is_armed {
            let key = timers.arm_sleep(self.deadline, self.location, cx.waker().clone());
            self.replace_timer(GlobalKey::new(loop_id, key));
        }
        Poll::Pending
    }

    /// The key of its timer, if that is on this thread's loop.
    #[inline]
    fn get_local_key(&self) -> Option<Key> {
        (self.timer.loop_id()? == context::loop_id()?).then(|| self.timer.key())
    }

    #[inline(always)]
    fn replace_timer(&mut self, timer: GlobalKey) {
        let previous = mem::replace(&mut self.timer, timer);
        if previous.loop_id().is_some() {
            Timers::remove_sleep(previous);
        }
    }
}

impl Future for Sleep {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        ready!(self.poll_elapsed(cx));
        budget::poll_spend(cx, &*self)
    }
}

impl Drop for Sleep {
    #[inline]
    fn drop(&mut self) {
        self.replace_timer(UNARMED);
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleep").field("deadline", &self.deadline()).finish_non_exhaustive()
    }
}
