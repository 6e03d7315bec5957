//! Reports of user code that blocks the loop.
//!
//! The loop records what it is running, and times it. A watchdog thread reads that record, so that
//! code which never returns is reported too. The thread is parked while the loop is idle.

use std::cell::Cell;
use std::panic::Location;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io, mem};

use super::Kind;
use crate::reactor::clock::Timestamp;
use crate::sys::PollWaker;
use crate::sys::fork::ProcessId;
use crate::util::{SourceLocation, lock, report_error, suppress_panic};

pub(super) type StallHandler = Arc<dyn Fn(&Stall) + Send + Sync>;

/// A callback, or one poll of a task, that ran for longer than the
/// [threshold](crate::Builder::stall_threshold).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stall {
    /// The kind of code that ran.
    pub kind: Kind,
    /// The line that registered or spawned it.
    pub location: &'static Location<'static>,
    /// How long it has run, by the real clock.
    pub duration: Duration,
    /// Whether it has returned. If not, it is still blocking the loop.
    pub finished: bool,
}

/// The loop's side.
pub(super) struct Watchdog {
    monitor: Arc<Monitor>,
    /// User code can be nested; only the outermost is timed.
    depth: Cell<u32>,
    thread: Option<JoinHandle<()>>,
    process: ProcessId,
}

/// The state that the loop and the watchdog thread share.
struct Monitor {
    threshold: Duration,
    handler: Option<StallHandler>,
    /// Set if the loop has an external runtime, which is timed as a whole and can run any number of
    /// tasks without returning. A wake makes it return, unless one task is blocking it.
    heartbeat: Option<Arc<PollWaker>>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// What is running, and when it started.
    running: Option<(Kind, SourceLocation, Timestamp)>,
    /// The thread needs a notification when user code next starts.
    is_parked: bool,
    is_stopped: bool,
}

impl Watchdog {
    pub(super) fn start(
        threshold: Duration,
        handler: Option<StallHandler>,
        heartbeat: Option<Arc<PollWaker>>,
    ) -> io::Result<Box<Self>> {
        let monitor = Arc::new(Monitor {
            threshold,
            handler,
            heartbeat,
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let process = ProcessId::current()?;
        let thread = thread::Builder::new().name("handbell-watchdog".into()).spawn({
            let monitor = Arc::clone(&monitor);
            move || monitor.run()
        })?;
        Ok(Box::new(Self { monitor, depth: Cell::new(0), thread: Some(thread), process }))
    }

    #[cold]
    pub(super) fn enter(&self, kind: Kind, location: SourceLocation) {
        if self.depth.replace(self.depth.get() + 1) == 0 {
            let mut state = lock(&self.monitor.state);
            state.running = Some((kind, location, Timestamp::now()));
            if mem::take(&mut state.is_parked) {
                self.monitor.changed.notify_one();
            }
        }
    }

    #[cold]
    pub(super) fn exit(&self) {
        if self.depth.replace(self.depth.get() - 1) > 1 {
            return;
        }
        let Some((kind, location, start)) = lock(&self.monitor.state).running.take() else {
            return;
        };
        let duration = Timestamp::now().duration_since(start);
        if duration > self.monitor.threshold {
            self.monitor.report(Stall { kind, location, duration, finished: true });
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.process.is_current() => {
                lock(&self.monitor.state).is_stopped = true;
                self.monitor.changed.notify_one();
                let _ = thread.join();
            }
            // A forked child has the handle, but not the thread.
            inherited => mem::forget(inherited),
        }
    }
}

impl Monitor {
    /// The watchdog thread's main function.
    fn run(&self) {
        let timeout = self.threshold.saturating_mul(2);
        let check_interval = if self.heartbeat.is_some() { self.threshold / 8 } else { timeout };
        let (mut state, mut reported_start) = (lock(&self.state), None);
        while !state.is_stopped {
            let running = state.running.filter(|&(.., start)| Some(start) != reported_start);
            let wait = match running {
                Some((kind, location, start)) => {
                    let duration = Timestamp::now().duration_since(start);
                    if duration >= timeout {
                        reported_start = Some(start);
                        drop(state);
                        self.report(Stall { kind, location, duration, finished: false });
                        state = lock(&self.state);
                        continue;
                    }
                    if duration >= check_interval
                        && let Some(heartbeat) = &self.heartbeat
                    {
                        heartbeat.wake_poller();
                    }
                    check_interval.min(timeout - duration)
                }
                // The code that notified has already returned. Sleep, to avoid a notification for
                // each callback.
                None if !state.is_parked => check_interval.min(self.threshold),
                None => Duration::MAX,
            };
            state.is_parked = wait == Duration::MAX;
            let result;
            (state, result) =
                self.changed.wait_timeout(state, wait).unwrap_or_else(PoisonError::into_inner);
            state.is_parked = result.timed_out();
        }
    }

    fn report(&self, stall: Stall) {
        match &self.handler {
            Some(handler) => suppress_panic(|| handler(&stall)),
            None => report_error(stall),
        }
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, location, duration, finished } = self;
        let verb = if *finished { "blocked" } else { "has been blocking" };
        write!(f, "the {kind} from {location} {verb} the loop for {duration:.1?}")
    }
}
