//! A loop's handle for other threads.

use std::error::Error;
use std::panic::Location;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::shared::RemoteBatch;
use super::timers::{TimerCallback, check_period};
use super::{Call, EventLoop, Shared};
use crate::reactor::clock::Timestamp;
use crate::reactor::timer_queue::TimerId;

/// Sends work to an [`EventLoop`] from any thread, and wakes it.
///
/// It does not keep the loop alive, and never waits for it. Once the loop has stopped, methods return
/// [`Stopped`] and drop their arguments. One thread's calls run in the order in which they were sent.
/// A call that was accepted runs even if the loop is dropped first, unless a panic drops it.
///
/// ```
/// let event_loop = handbell::EventLoop::new()?;
/// let remote = event_loop.remote();
/// std::thread::spawn(move || {
///     remote.queue_in_loop(|_| println!("on the loop's thread")).expect("the loop is alive");
///     remote.quit();
/// });
/// event_loop.run()?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Remote {
    shared: Arc<Shared>,
}

/// The loop that a [`Remote`] refers to has been dropped, or its thread is exiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stopped;

impl EventLoop {
    /// A handle to this loop for other threads.
    pub fn remote(&self) -> Remote {
        Remote { shared: Arc::clone(&self.core.shared) }
    }
}

impl Remote {
    /// Whether the loop is alive and belongs to the calling thread.
    pub fn is_in_loop_thread(&self) -> bool {
        self.get_local().is_some()
    }

    /// Whether the loop has stopped accepting work.
    pub fn is_stopped(&self) -> bool {
        self.shared.queue().with_batch(|_| ()).is_none()
    }

    /// Calls `f` immediately on the loop's own thread, and queues it from any other.
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has stopped.
    #[track_caller]
    pub fn run_in_loop(&self, f: impl FnOnce(&EventLoop) + Send + 'static) -> Result<(), Stopped> {
        match self.get_local() {
            Some(event_loop) => f(&event_loop),
            None => self.queue_in_loop(f)?,
        }
        Ok(())
    }

    /// Queues `f`, as [`EventLoop::queue_in_loop`] does. The queue is unbounded. The loop runs
    /// it in batches of 1,024, with timers and I/O between them.
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has stopped.
    #[track_caller]
    pub fn queue_in_loop(
        &self,
        f: impl FnOnce(&EventLoop) + Send + 'static,
    ) -> Result<(), Stopped> {
        let location = Location::caller();
        let Some(event_loop) = self.get_local() else {
            return self.push(|batch| batch.push_call(location, f));
        };
        event_loop.calls().push_accepted(&event_loop, Call::new(location, f));
        Ok(())
    }

    /// Makes [`EventLoop::run`] return, after the calls that were sent earlier. Does nothing if the
    /// loop has stopped.
    pub fn quit(&self) {
        let _ = self.queue_in_loop(EventLoop::quit);
    }

    /// As [`EventLoop::run_at`].
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has stopped.
    #[track_caller]
    pub fn run_at(
        &self,
        deadline: Instant,
        f: impl FnOnce(&EventLoop) + Send + 'static,
    ) -> Result<TimerId, Stopped> {
        self.arm_timer(move |_| (deadline.into(), TimerCallback::once(f)))
    }

    /// As [`EventLoop::run_after`].
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has stopped.
    #[track_caller]
    pub fn run_after(
        &self,
        delay: Duration,
        f: impl FnOnce(&EventLoop) + Send + 'static,
    ) -> Result<TimerId, Stopped> {
        self.arm_timer(move |now| (now.saturating_add(delay), TimerCallback::once(f)))
    }

    /// As [`EventLoop::run_every`].
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has stopped.
    ///
    /// # Panics
    ///
    /// If `period` is zero.
    #[track_caller]
    pub fn run_every(
        &self,
        period: Duration,
        f: impl FnMut(&EventLoop, TimerId) + Send + 'static,
    ) -> Result<TimerId, Stopped> {
        check_period(period);
        self.arm_timer(move |now| (now.saturating_add(period), TimerCallback::periodic(period, f)))
    }

    /// As [`EventLoop::reschedule`]. It has no effect if the timer no longer exists.
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has stopped.
    #[track_caller]
    pub fn reschedule(&self, timer: TimerId, deadline: Instant) -> Result<(), Stopped> {
        self.send_timer_command(move |event_loop| {
            event_loop.timers().reschedule(event_loop.clock(), timer, deadline.into());
        })
    }

    /// Cancels a timer of this loop, whichever thread armed it. It never fires afterwards, unless the
    /// loop is already starting its callback. It has no effect if the timer no longer exists.
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has stopped.
    #[track_caller]
    pub fn cancel(&self, timer: TimerId) -> Result<(), Stopped> {
        self.send_timer_command(move |event_loop| _ = event_loop.timers().cancel(timer))
    }

    /// Arms the timer that `create` returns when given the time of this call.
    #[track_caller]
    fn arm_timer(
        &self,
        create: impl FnOnce(Timestamp) -> (Timestamp, TimerCallback) + Send + 'static,
    ) -> Result<TimerId, Stopped> {
        let (id, sent_at, location) =
            (TimerId::allocate_remote(), Timestamp::now(), Location::caller());
        self.send_timer_command(move |event_loop| {
            let (deadline, callback) = create(event_loop.clock().virtual_now().unwrap_or(sent_at));
            event_loop.timers().arm(deadline, location, callback, Some(id));
        })?;
        Ok(id)
    }

    #[track_caller]
    fn send_timer_command(
        &self,
        f: impl FnOnce(&EventLoop) + Send + 'static,
    ) -> Result<(), Stopped> {
        let location = Location::caller();
        let Some(event_loop) = self.get_local() else {
            return self.push(|batch| batch.push_timer_command(location, f));
        };
        event_loop.calls().drain_remote_queue(&event_loop);
        f(&event_loop);
        Ok(())
    }

    #[inline]
    fn push(&self, update: impl FnOnce(&mut RemoteBatch)) -> Result<(), Stopped> {
        if self.shared.queue().push(update) { Ok(()) } else { Err(Stopped) }
    }

    /// The loop, if it is this thread's and is not shutting down.
    #[inline]
    pub(crate) fn get_local(&self) -> Option<EventLoop> {
        EventLoop::current().filter(|event_loop| {
            Arc::ptr_eq(&event_loop.core.shared, &self.shared)
                && !event_loop.is_shutting_down()
                && !event_loop.is_inherited()
        })
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.shared
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("is_stopped", &self.is_stopped()).finish_non_exhaustive()
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the event loop has stopped")
    }
}

impl Error for Stopped {}

impl From<Stopped> for io::Error {
    fn from(stopped: Stopped) -> Self {
        Self::other(stopped)
    }
}
