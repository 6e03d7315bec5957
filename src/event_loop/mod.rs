//! The loop, and the components that run user code on behalf of the `reactor`'s data structures.
//!
//! Two rules hold throughout. No user code runs while a component's state is borrowed; user code
//! includes destructors, wakers and the logger. And all user code that the loop starts runs under
//! the [`Supervisor`], so an iteration always completes.

mod builder;
mod calls;
mod channels;
pub(crate) mod context;
mod driver;
mod embed;
mod external;
mod failure;
mod hooks;
mod nested;
mod parker;
mod remote;
mod run;
mod shared;
mod shrink;
mod shutdown;
mod supervisor;
mod throttle;
mod timers;
mod virtual_time;
mod watchdog;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

pub use builder::Builder;
pub(crate) use calls::{Call, CallQueue};
pub(crate) use channels::{ChannelEntry, Channels};
pub(crate) use driver::{Driver, Drivers};
pub(crate) use external::ExternalRuntime;
#[cfg(feature = "tokio")]
pub(crate) use external::{RuntimeConfig, RuntimeFactory};
pub use failure::{Failure, Kind};
pub use remote::{Remote, Stopped};
pub(crate) use run::RunGuard;
pub(crate) use shared::{Shared, wake_remote_task};
pub(crate) use supervisor::Supervisor;
pub(crate) use timers::{Timers, check_period};
pub use virtual_time::ClockHold;
pub use watchdog::Stall;

use crate::reactor::clock::Clock;
use crate::reactor::metrics::Metrics;
use crate::util::Rng;

/// Runs callbacks, timers and tasks on one thread.
///
/// A thread has at most one loop, and the loop never leaves it. Callbacks receive `&EventLoop`,
/// futures reach it through [`with_current`](Self::with_current), and other threads hold a
/// [`Remote`]. Every method except those that run the loop may be called from any callback, task or
/// destructor. Dropping the loop runs its calls up to the last that a `Remote` accepted, and then
/// drops every task, call, timer and channel on it.
///
/// ```
/// use std::time::Duration;
/// use handbell::EventLoop;
///
/// let event_loop = EventLoop::new()?;
/// event_loop.spawn(async { println!("from a task") });
/// event_loop.run_after(Duration::from_millis(5), |event_loop| event_loop.quit());
/// event_loop.run()?;
/// # std::io::Result::Ok(())
/// ```
pub struct EventLoop {
    core: Rc<Core>,
}

/// The loop's components. Each owns its state, and keeps its fields private.
struct Core {
    clock: Clock,
    channels: Channels,
    timers: Timers,
    calls: CallQueue,
    drivers: Drivers,
    supervisor: Supervisor,
    parker: parker::Parker,
    host: embed::Host,
    external: Option<(external::RuntimeFactory, Box<dyn external::ExternalRuntime>)>,
    shrink_schedule: shrink::ShrinkSchedule,
    shared: Arc<Shared>,
    /// Set by [`Builder::shuffle`].
    rng: Option<Rng>,
    state: Cell<State>,
    quit_requested: Cell<bool>,
    #[cfg(any(feature = "io", feature = "tokio"))]
    shutdown_timeout: std::time::Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Idle,
    Running,
    ShuttingDown,
}

impl EventLoop {
    /// Creates this thread's loop, with default settings.
    ///
    /// # Errors
    ///
    /// As for [`Builder::build`].
    pub fn new() -> io::Result<Self> {
        Self::builder().build()
    }

    /// Returns a builder, for a loop with other settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The current time by the loop's clock: [`Instant::now`], unless time is
    /// [virtual](Builder::virtual_time).
    pub fn now(&self) -> Instant {
        self.core.clock.now().into()
    }

    #[inline]
    pub(crate) fn clock(&self) -> &Clock {
        &self.core.clock
    }

    #[inline]
    pub(crate) fn channels(&self) -> &Channels {
        &self.core.channels
    }

    #[inline]
    pub(crate) fn timers(&self) -> &Timers {
        &self.core.timers
    }

    #[inline]
    pub(crate) fn calls(&self) -> &CallQueue {
        &self.core.calls
    }

    #[inline]
    pub(crate) fn drivers(&self) -> &Drivers {
        &self.core.drivers
    }

    #[inline]
    pub(crate) fn supervisor(&self) -> &Supervisor {
        &self.core.supervisor
    }

    #[inline]
    pub(crate) fn metrics(&self) -> &Metrics {
        self.core.shared.metrics()
    }

    #[inline]
    pub(crate) fn rng(&self) -> Option<&Rng> {
        self.core.rng.as_ref()
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.core.state.get() == State::ShuttingDown
    }
}

impl fmt::Debug for EventLoop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventLoop").field("id", &context::loop_id()).finish_non_exhaustive()
    }
}
