//! A loop's counters.

use std::time::Duration;

use crate::event_loop::{EventLoop, Remote};

/// What a loop has done since it was created, and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Iterations started.
    #[doc(alias = "iterations")]
    pub turns: u64,
    /// Readiness events on channels.
    pub events: u64,
    /// Polls of tasks, and of `block_on`'s futures.
    pub polls: u64,
    /// The number of times that the thread has blocked in the kernel and woken up.
    pub wakeups: u64,
    /// Live tasks.
    pub tasks: usize,
    /// Live timers, including sleeps.
    pub timers: usize,
    /// Live channels, watched or awaited.
    pub channels: usize,
    /// Queued calls and ready tasks, including those from other threads.
    pub queued: usize,
    /// Real time spent running the loop, excluding waits.
    pub busy: Duration,
    /// Real time spent waiting for work, whether blocked or spinning.
    pub idle: Duration,
    /// Timers that have fired.
    pub timers_fired: u64,
    /// The mean time from a deadline until the loop started to fire that batch of timers.
    #[doc(alias = "mean_timer_latency")]
    pub mean_lateness: Duration,
    /// The longest such time.
    #[doc(alias = "max_timer_latency")]
    pub max_lateness: Duration,
}

impl EventLoop {
    /// The loop's counters. They are always enabled.
    ///
    /// ```
    /// let event_loop = handbell::EventLoop::new()?;
    /// event_loop.spawn(async {});
    /// assert_eq!(event_loop.stats().tasks, 1);
    /// # std::io::Result::Ok(())
    /// ```
    pub fn stats(&self) -> Stats {
        self.refresh_metrics();
        self.remote().stats()
    }
}

impl Remote {
    /// The loop's counters, even while it is blocked or after it has been dropped. From another
    /// thread, the counts of live items are those at the end of the last iteration.
    pub fn stats(&self) -> Stats {
        self.get_local().inspect(EventLoop::refresh_metrics);
        let metrics = self.shared().metrics();
        let timers_fired = metrics.timers_fired.get();
        Stats {
            turns: metrics.iterations.get(),
            events: metrics.events.get(),
            polls: metrics.polls.get(),
            wakeups: metrics.wakeups.get(),
            tasks: metrics.tasks.get() as usize,
            timers: metrics.timers.get() as usize,
            channels: metrics.channels.get() as usize,
            queued: (metrics.ready_tasks.get() + metrics.calls.get()) as usize
                + self.shared().queue_len(),
            busy: metrics.busy.total(),
            idle: metrics.idle.total(),
            timers_fired,
            mean_lateness: Duration::from_nanos(metrics.total_latency.get() / timers_fired.max(1)),
            max_lateness: Duration::from_nanos(metrics.max_latency.get()),
        }
    }
}
