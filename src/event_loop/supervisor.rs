//! Running user code so that the iteration survives it, and delivering its failures.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::panic::{self, AssertUnwindSafe, Location};
use std::task::Waker;

use super::watchdog::Watchdog;
use super::{EventLoop, Failure, Kind};
use crate::reactor::pending::{self, Phase};
use crate::util::{Shrink, SourceLocation, report_error};

type FailureHandler = (SourceLocation, Box<dyn FnMut(&EventLoop, Failure)>);

pub(crate) struct Supervisor {
    failures: RefCell<VecDeque<Failure>>,
    handler: Cell<Option<FailureHandler>>,
    watchdog: Option<Box<Watchdog>>,
}

impl EventLoop {
    /// Passes every failure to `f` at the end of its iteration, and keeps the loop running.
    ///
    /// A callback that fails is always removed. Without a handler, [`run`](Self::run) then returns
    /// its error or resumes its panic; if several fail in one iteration, each later `run` returns
    /// the next. A panic in a task that is never joined is logged, or printed if there is no logger.
    /// If `f` itself panics, it is removed and the default applies again.
    ///
    /// ```
    /// let event_loop = handbell::EventLoop::new()?;
    /// event_loop.on_failure(|event_loop, failure| {
    ///     eprintln!("{failure}");
    ///     event_loop.quit();
    /// });
    /// event_loop.queue_in_loop(|_| panic!("example panic"));
    /// event_loop.run()?;
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn on_failure(&self, f: impl FnMut(&Self, Failure) + 'static) {
        self.core.supervisor.handler.set(Some((Location::caller(), Box::new(f))));
    }
}

impl Supervisor {
    pub(super) fn new(watchdog: Option<Box<Watchdog>>) -> Self {
        Self { failures: RefCell::default(), handler: Cell::new(None), watchdog }
    }

    #[inline]
    pub(crate) fn has_watchdog(&self) -> bool {
        self.watchdog.is_some()
    }

    /// Runs user code under the stall watchdog. `f` must not unwind.
    #[inline(always)]
    pub(crate) fn monitor<R>(
        &self,
        kind: Kind,
        location: SourceLocation,
        f: impl FnOnce() -> R,
    ) -> R {
        self.start_timing(kind, location);
        let result = f();
        self.stop_timing();
        result
    }

    /// The first half of [`monitor`](Self::monitor), for code that is not a closure.
    #[inline(always)]
    pub(crate) fn start_timing(&self, kind: Kind, location: SourceLocation) {
        if let Some(watchdog) = &self.watchdog {
            watchdog.enter(kind, location);
        }
    }

    #[inline(always)]
    pub(crate) fn stop_timing(&self) {
        if let Some(watchdog) = &self.watchdog {
            watchdog.exit();
        }
    }

    /// Runs user code. If it panics, records a failure and returns `None`.
    #[inline(always)]
    pub(crate) fn catch_panic<R>(
        &self,
        kind: Kind,
        location: SourceLocation,
        f: impl FnOnce() -> R,
    ) -> Option<R> {
        let result = panic::catch_unwind(AssertUnwindSafe(f));
        result
            .map_err(|payload| self.record_failure(Failure::from_panic(kind, location, payload)))
            .ok()
    }

    /// Both [`monitor`](Self::monitor) and [`catch_panic`](Self::catch_panic).
    #[inline(always)]
    pub(crate) fn run_callback<R>(
        &self,
        kind: Kind,
        location: SourceLocation,
        f: impl FnOnce() -> R,
    ) -> Option<R> {
        self.monitor(kind, location, || self.catch_panic(kind, location, f))
    }

    pub(crate) fn drop_user_value<T>(&self, kind: Kind, location: SourceLocation, value: T) {
        self.run_callback(kind, location, || drop(value));
    }

    pub(crate) fn wake_all(
        &self,
        kind: Kind,
        location: SourceLocation,
        wakers: impl Iterator<Item = Waker>,
    ) {
        wakers.for_each(|waker| _ = self.catch_panic(kind, location, || waker.wake()));
    }

    #[cold]
    pub(crate) fn record_error(&self, kind: Kind, location: SourceLocation, error: io::Error) {
        self.record_failure(Failure::from_error(kind, location, error));
    }

    #[cold]
    pub(crate) fn record_failure(&self, failure: Failure) {
        self.failures.borrow_mut().push_back(failure);
        pending::set(Phase::Failures);
    }

    /// Delivers the failures that are queued now, and returns the first that must end the run.
    #[cold]
    pub(super) fn deliver_failures(&self, event_loop: &EventLoop) -> Result<(), Failure> {
        let count = self.failures.borrow().len();
        let result = (0..count).try_for_each(|_| {
            let failure = self.failures.borrow_mut().pop_front();
            failure.map_or(Ok(()), |failure| self.deliver(event_loop, failure))
        });
        if !self.failures.borrow().is_empty() {
            pending::set(Phase::Failures);
        }
        result
    }

    fn deliver(&self, event_loop: &EventLoop, failure: Failure) -> Result<(), Failure> {
        let Some((location, mut handler)) = self.handler.take() else {
            return match failure.kind() {
                Kind::Task | Kind::Connection => {
                    report_error(failure);
                    Ok(())
                }
                _ => Err(failure),
            };
        };
        let returned = self.run_callback(Kind::Hook, location, || handler(event_loop, failure));
        match self.handler.take() {
            None if returned.is_some() => self.handler.set(Some((location, handler))),
            replacement => {
                self.handler.set(replacement);
                self.drop_user_value(Kind::Hook, location, handler);
            }
        }
        Ok(())
    }

    /// Delivers or logs the remaining failures, and drops the handler.
    pub(super) fn shutdown(&self, event_loop: &EventLoop) {
        pending::take(Phase::Failures);
        while let Err(failure) = self.deliver_failures(event_loop) {
            report_error(failure);
        }
        self.drop_user_value(Kind::Hook, Location::caller(), self.handler.take());
    }

    pub(super) fn for_each_container(&self, f: &mut impl FnMut(&mut dyn Shrink)) {
        f(&mut *self.failures.borrow_mut());
    }
}
