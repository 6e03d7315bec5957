//! `ExternalRuntime`, through which another async runtime shares the loop's thread.

use std::any::Any;
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use super::EventLoop;
use crate::reactor::clock::Timestamp;
use crate::reactor::poller::Poller;
use crate::util::SourceLocation;

/// Whether the build has an implementation. If not, the compiler removes every branch for one.
const IS_SUPPORTED: bool = cfg!(feature = "tokio");

/// A runtime with its own tasks and poller, which the loop owns and runs in its poll phase.
///
/// A method that takes `f` calls it exactly once.
pub(crate) trait ExternalRuntime: Any {
    /// Called each time the loop starts to run. Panics if the runtime cannot run in this context.
    #[track_caller]
    fn prepare_run(&self);

    /// Runs the runtime's ready tasks without blocking. Unless the loop `is_spinning`, the runtime
    /// may skip a call, to save a system call.
    fn poll(&self, event_loop: &EventLoop, is_spinning: bool);

    /// Whether the tasks that its I/O and timers woke before `time` have been polled.
    fn has_polled_since(&self, time: Timestamp) -> bool;

    /// Prevents the next [`poll`](Self::poll) from being skipped, and makes a `park` call it instead
    /// of blocking.
    fn request_poll(&self);

    /// Runs the runtime until the loop's poller becomes readable, a pending bit is set or `timeout`
    /// expires. It may return earlier. Returns whether the poller may have become readable,
    /// which is edge-triggered. It may handle a pending bit with
    /// [`EventLoop::run_nested_iteration`] instead. It counts its own wake-ups in the loop's metrics.
    fn park(&self, event_loop: &EventLoop, timeout: Option<Duration>) -> bool;

    /// Calls `f` with the runtime as the thread's current one. `f` may run the loop.
    fn enter(&self, f: &mut dyn FnMut());

    /// As [`enter`](Self::enter), for user code in an iteration, which must not block on the runtime.
    fn run_callbacks(&self, f: &mut dyn FnMut());

    /// Calls `f`, which may call `refill_budget`, and then restores the budget that the runtime's
    /// futures spend. Returns whether `f` left it exhausted.
    fn isolate_budget(&self, f: &mut dyn FnMut()) -> bool;

    /// Fills that budget for one poll of a future.
    fn refill_budget(&self);

    /// Spends one unit of the budget of the runtime's current task, if there is one.
    fn poll_spend(&self, cx: &mut Context<'_>) -> Poll<()>;

    /// Drops the runtime's tasks and resources. The loop does not run afterwards.
    fn shutdown(&self, event_loop: &EventLoop);
}

/// Creates an [`ExternalRuntime`] for each loop that is built with it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RuntimeFactory {
    pub(crate) create: fn(RuntimeConfig<'_>) -> io::Result<Box<dyn ExternalRuntime>>,
    /// The call that enables the runtime, for error messages.
    pub(crate) setting: &'static str,
    /// The line of that call.
    pub(crate) location: SourceLocation,
}

#[cfg_attr(not(feature = "tokio"), expect(dead_code))]
pub(crate) struct RuntimeConfig<'a> {
    /// It outlives the runtime's `shutdown`.
    pub(crate) poller: &'a mut Poller,
    pub(crate) has_watchdog: bool,
    pub(crate) location: SourceLocation,
}

impl EventLoop {
    #[inline(always)]
    pub(crate) fn external_runtime(&self) -> Option<&dyn ExternalRuntime> {
        let external = self.core.external.as_ref().filter(|_| IS_SUPPORTED);
        external.map(|(_, runtime)| &**runtime)
    }

    /// Calls `f` with the external runtime of this thread's loop, if there is one.
    #[inline]
    pub(crate) fn with_external_runtime<R>(f: impl FnOnce(&dyn ExternalRuntime) -> R) -> Option<R> {
        let event_loop = IS_SUPPORTED.then(Self::current).flatten()?;
        event_loop.external_runtime().map(f)
    }

    pub(super) fn get_runtime_factory(&self) -> Option<RuntimeFactory> {
        self.core.external.as_ref().map(|&(factory, _)| factory)
    }

    /// Calls `f` through [`ExternalRuntime::enter`], if the loop has an external runtime.
    pub(crate) fn enter_external_runtime<R>(&self, f: impl FnOnce() -> R) -> R {
        match self.external_runtime() {
            Some(runtime) => call_through(|f| runtime.enter(f), f),
            None => f(),
        }
    }

    /// Calls `f` with a full budget for the external runtime's futures, if the loop has that runtime.
    /// Also returns whether `f` exhausted the budget.
    pub(crate) fn run_with_external_budget<R>(&self, f: impl FnOnce() -> R) -> (R, bool) {
        let Some(runtime) = self.external_runtime() else { return (f(), false) };
        let mut is_exhausted = false;
        let refill_and_call = || {
            runtime.refill_budget();
            f()
        };
        (call_through(|f| is_exhausted = runtime.isolate_budget(f), refill_and_call), is_exhausted)
    }

    /// Calls `f` through [`ExternalRuntime::run_callbacks`], if the loop has an external runtime.
    #[inline(always)]
    pub(super) fn run_in_callback_context<R>(&self, f: impl FnOnce() -> R) -> R {
        match self.external_runtime() {
            Some(runtime) => call_through(|f| runtime.run_callbacks(f), f),
            None => f(),
        }
    }
}

/// Passes `f` to a `wrapper` that cannot be generic, and returns its result.
#[cold]
#[inline(never)]
fn call_through<R>(wrapper: impl FnOnce(&mut dyn FnMut()), f: impl FnOnce() -> R) -> R {
    let (mut f, mut result) = (Some(f), None);
    wrapper(&mut || result = f.take().map(|f| f()));
    result.expect("the external runtime calls its argument exactly once")
}
