//! A loop's settings, and its creation.

use std::cell::Cell;
use std::fmt;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use super::external::{RuntimeConfig, RuntimeFactory};
use super::parker::Parker;
use super::shrink::ShrinkSchedule;
use super::watchdog::{StallHandler, Watchdog};
use super::{Channels, Core, EventLoop, Shared, Stall, State, Supervisor, Timers, context};
use crate::reactor::clock::{Clock, Timestamp};
use crate::reactor::poller::Poller;
use crate::util::Rng;
use crate::util::key::LoopId;

/// Settings for an [`EventLoop`].
///
/// ```
/// use std::time::Duration;
/// use handbell::{EventLoop, time};
///
/// let event_loop = EventLoop::builder().virtual_time(true).build()?;
/// let start = event_loop.now();
/// event_loop.block_on(time::sleep(Duration::from_secs(86_400)));
/// assert_eq!(event_loop.now() - start, Duration::from_secs(86_400));
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    busy_poll: Duration,
    timer_slack: Option<Duration>,
    virtual_time: bool,
    seed: Option<u64>,
    shutdown_timeout: Option<Duration>,
    stall_threshold: Option<Duration>,
    on_stall: Option<StallHandler>,
    /// `None` until it is set or inherited.
    external: Option<Option<RuntimeFactory>>,
}

impl Builder {
    /// Spins for `duration` before the loop blocks, and for `duration` before each deadline.
    ///
    /// This trades CPU time for latency: an event that arrives during the spin needs no wake-up.
    /// 100 µs covers a loopback round trip and the kernel's timer jitter. The default is zero.
    pub fn busy_poll(mut self, duration: Duration) -> Self {
        self.busy_poll = duration;
        self
    }

    /// Wakes an idle loop for timers at most once per `slack`, so that timers share wake-ups and may
    /// be delayed by up to `slack`. This trades precision for CPU time, since a wake-up costs more
    /// than a hundred timers. Zero gives every deadline its own wake-up.
    ///
    /// By default, a timer that is close to others is delayed by at most 1% of its own duration, or
    /// 50 µs if that is more, and never by more than 1 ms. A lone timer is not delayed. With
    /// `busy_poll` the default is zero.
    ///
    /// `build` rejects more than one second, and more than zero together with `busy_poll`.
    pub fn timer_slack(mut self, slack: Duration) -> Self {
        self.timer_slack = Some(slack);
        self
    }

    /// Replaces the clock with one that is stopped while the loop has work, and advances to the next
    /// deadline when the loop would otherwise wait for it.
    ///
    /// The clock does not advance while I/O is ready, a blocking job is outstanding or a
    /// [`ClockHold`](crate::ClockHold) exists. It does not account for other threads or processes.
    pub fn virtual_time(mut self, enabled: bool) -> Self {
        self.virtual_time = enabled;
        self
    }

    /// Runs ready tasks and channels in a random order that depends only on `seed`, to expose
    /// ordering bugs. Timers and queued calls keep their documented order.
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Reports each callback or poll that runs for longer than `threshold`: when it returns, and
    /// also earlier if it is still running after twice that time.
    ///
    /// Reports go to [`on_stall`](Self::on_stall), or else to the logger or stderr. This costs one
    /// thread, and two clock reads for each callback and poll. `build` rejects zero.
    pub fn stall_threshold(mut self, threshold: Duration) -> Self {
        self.stall_threshold = Some(threshold);
        self
    }

    /// Passes stall reports to `f`. It is called on the loop's thread for code that has returned, and
    /// on the watchdog thread for code that has not. `build` rejects it without a threshold.
    pub fn on_stall(mut self, f: impl Fn(&Stall) + Send + Sync + 'static) -> Self {
        self.on_stall = Some(Arc::new(f));
        self
    }

    /// Sets how long dropping the loop waits for the blocking and thread pool jobs that its thread
    /// submitted. The default is 5 s. Jobs that take longer are reported to the logger or stderr, and
    /// continue until the process exits. The loop never waits for a name lookup.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown_timeout = Some(timeout);
        self
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn set_external_runtime(self, factory: Option<RuntimeFactory>) -> Self {
        Self { external: Some(factory), ..self }
    }

    /// Adds the external runtime of this thread's loop to the settings for another thread, unless
    /// they select or exclude one.
    pub(crate) fn inherit_external_runtime(mut self) -> Self {
        if self.external.is_none() && !self.virtual_time {
            self.external = EventLoop::try_with_current(EventLoop::get_runtime_factory);
        }
        self
    }

    /// Creates the loop, as this thread's loop.
    ///
    /// In a forked child it replaces an inherited loop that is not running, and leaks that loop's
    /// tasks and callbacks. Running an inherited loop, or changing its channels, returns an error.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the thread has a loop, `InvalidInput` for invalid or conflicting settings,
    /// and the OS error if an fd or the watchdog thread cannot be created.
    pub fn build(self) -> io::Result<EventLoop> {
        if let Some(current) = EventLoop::current() {
            let reject = |message| Err(io::Error::new(ErrorKind::AlreadyExists, message));
            if !current.is_inherited() {
                return reject("this thread already has an event loop");
            } else if current.core.state.get() != State::Idle {
                return reject(
                    "this thread is running an event loop that was inherited through fork: \
                     create the new one on another thread",
                );
            }
            current.abandon();
        }
        self.validate().map_err(|message| io::Error::new(ErrorKind::InvalidInput, message))?;
        let (id, mut poller, now) = (LoopId::allocate()?, Poller::new()?, Timestamp::now());
        let factory = self.external.flatten();
        let heartbeat = factory.map(|_| poller.waker());
        let start_watchdog = |threshold| Watchdog::start(threshold, self.on_stall, heartbeat);
        let watchdog = self.stall_threshold.map(start_watchdog).transpose()?;
        let create_runtime = |factory @ RuntimeFactory { create, location, .. }| {
            let has_watchdog = watchdog.is_some();
            create(RuntimeConfig { poller: &mut poller, has_watchdog, location })
                .map(|runtime| (factory, runtime))
        };
        let external = factory.map(create_runtime).transpose()?;
        let slack = if self.busy_poll.is_zero() { self.timer_slack } else { Some(Duration::ZERO) };
        let core = Core {
            supervisor: Supervisor::new(watchdog),
            shared: Shared::register(id, poller.waker()),
            clock: Clock::new(self.virtual_time, now),
            channels: Channels::new(poller),
            timers: Timers::new(now, slack),
            calls: Default::default(),
            drivers: Default::default(),
            parker: Parker::new(self.busy_poll),
            host: Default::default(),
            external,
            shrink_schedule: ShrinkSchedule::new(),
            rng: self.seed.map(Rng::new),
            state: Cell::new(State::Idle),
            quit_requested: Cell::new(false),
            #[cfg(any(feature = "io", feature = "tokio"))]
            shutdown_timeout: self.shutdown_timeout.unwrap_or(Duration::from_secs(5)),
        };
        Ok(context::install(id, core))
    }

    fn validate(&self) -> Result<(), String> {
        let (spins, slack) = (!self.busy_poll.is_zero(), self.timer_slack.unwrap_or_default());
        if spins && self.virtual_time {
            Err("busy_poll cannot be combined with virtual_time".into())
        } else if self.virtual_time
            && let Some(factory) = self.external.flatten()
        {
            Err(format!("{} cannot be combined with virtual_time", factory.setting))
        } else if spins && !slack.is_zero() {
            Err(format!("busy_poll cannot be combined with a timer_slack of {slack:?}"))
        } else if slack > Duration::from_secs(1) {
            Err(format!("timer_slack must be at most 1s, got {slack:?}"))
        } else if self.stall_threshold.map_or(self.on_stall.is_some(), |limit| limit.is_zero()) {
            Err("stall reports require a stall_threshold greater than zero".into())
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("busy_poll", &self.busy_poll)
            .field("timer_slack", &self.timer_slack)
            .field("virtual_time", &self.virtual_time)
            .field("shutdown_timeout", &self.shutdown_timeout)
            .field("shuffle", &self.seed)
            .field("stall_threshold", &self.stall_threshold)
            .field("external_runtime", &self.external.flatten().map(|factory| factory.setting))
            .finish_non_exhaustive()
    }
}
