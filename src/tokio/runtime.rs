//! The loop's [`ExternalRuntime`]: the creation and shutdown of a tokio runtime.

use std::any::Any;
use std::cell::RefCell;
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::{self, Handle};
use tokio::task::coop;

use super::activity::Activity;
use super::blocking_threads::BlockingThreads;
use super::callback_context::CallbackContext;
use super::nested::WorkListener;
use super::scheduler::Scheduler;
use crate::event_loop::{EventLoop, ExternalRuntime, Kind, RuntimeConfig};
use crate::reactor::clock::Timestamp;
use crate::util::SourceLocation;

pub(super) struct TokioRuntime {
    handle: Handle,
    /// `None` after shutdown.
    scheduler: RefCell<Option<Scheduler>>,
    callback_context: CallbackContext,
    work_listener: WorkListener,
    activity: Activity,
    blocking_threads: BlockingThreads,
    location: SourceLocation,
}

impl TokioRuntime {
    pub(super) fn create(config: RuntimeConfig<'_>) -> io::Result<Box<dyn ExternalRuntime>> {
        let mut builder = runtime::Builder::new_current_thread();
        builder.enable_all();
        builder.on_thread_park(|| {
            with_runtime(|event_loop, runtime| runtime.activity.suspend(event_loop))
        });
        builder.on_thread_unpark(|| {
            with_runtime(|event_loop, runtime| runtime.activity.resume(event_loop))
        });
        let blocking_threads = BlockingThreads::track(&mut builder);
        let location = config.location;
        let scheduler = Scheduler::new(builder, config)?;
        Ok(Box::new(Self {
            handle: scheduler.handle().clone(),
            work_listener: WorkListener::new(scheduler.handle().clone()),
            scheduler: RefCell::new(Some(scheduler)),
            callback_context: CallbackContext::new(),
            activity: Activity::new(location),
            blocking_threads,
            location,
        }))
    }

    pub(super) fn find(event_loop: &EventLoop) -> Option<&Self> {
        (event_loop.external_runtime()? as &dyn Any).downcast_ref()
    }

    pub(super) fn handle(&self) -> &Handle {
        &self.handle
    }

    pub(super) fn is_poll_requested(&self) -> bool {
        self.scheduler.borrow().as_ref().is_some_and(Scheduler::is_poll_requested)
    }

    pub(super) fn work_listener(&self) -> &WorkListener {
        &self.work_listener
    }
}

/// Calls `f` with this thread's loop and its tokio runtime, if it has both.
pub(super) fn with_runtime(f: impl FnOnce(&EventLoop, &TokioRuntime)) {
    EventLoop::try_with_current(|event_loop| {
        if let Some(runtime) = TokioRuntime::find(event_loop) {
            f(event_loop, runtime);
        }
    });
}

impl ExternalRuntime for TokioRuntime {
    fn prepare_run(&self) {
        if Handle::try_current().is_ok() {
            // tokio has no query for whether this thread is running a runtime. If it is, this
            // panics at the line that runs the loop.
            self.handle.block_on(async {});
        }
        self.request_poll();
    }

    fn poll(&self, event_loop: &EventLoop, is_spinning: bool) {
        let Some(scheduler) = &*self.scheduler.borrow() else { return };
        if is_spinning {
            scheduler.request_poll();
        }
        if let Some(batch) = scheduler.plan_poll() {
            let poll = |on_round: &dyn Fn()| scheduler.poll(batch, on_round);
            if is_spinning {
                self.activity.record_spin(event_loop, || scheduler.get_busy_time(), poll);
            } else {
                self.activity.record(event_loop, poll);
            }
        }
    }

    fn has_polled_since(&self, time: Timestamp) -> bool {
        self.scheduler.borrow().as_ref().is_none_or(|scheduler| scheduler.has_polled_since(time))
    }

    fn request_poll(&self) {
        if let Some(scheduler) = &*self.scheduler.borrow() {
            scheduler.request_poll();
        }
    }

    fn park(&self, event_loop: &EventLoop, timeout: Option<Duration>) -> bool {
        let Some(scheduler) = &*self.scheduler.borrow() else { return true };
        if scheduler.is_poll_requested() {
            self.poll(event_loop, false);
            return true;
        }
        let park = |on_round: &dyn Fn()| {
            scheduler.park(event_loop, &self.work_listener, timeout, on_round)
        };
        self.activity.record(event_loop, park).unwrap_or(true)
    }

    fn enter(&self, f: &mut dyn FnMut()) {
        // A loop in a thread-local may be dropped after tokio's own, where `enter` would panic.
        let is_destroyed =
            Handle::try_current().is_err_and(|error| error.is_thread_local_destroyed());
        let _context = (!is_destroyed).then(|| self.handle.enter());
        f();
    }

    fn run_callbacks(&self, f: &mut dyn FnMut()) {
        self.callback_context.run_callbacks(&self.handle, f);
    }

    fn isolate_budget(&self, f: &mut dyn FnMut()) -> bool {
        CallbackContext::isolate_budget(f)
    }

    fn refill_budget(&self) {
        self.callback_context.refill_budget();
    }

    fn poll_spend(&self, cx: &mut Context<'_>) -> Poll<()> {
        coop::poll_proceed(cx).map(|unit| unit.made_progress())
    }

    fn shutdown(&self, event_loop: &EventLoop) {
        let Some(scheduler) = self.scheduler.take() else { return };
        let supervisor = event_loop.supervisor();
        supervisor.catch_panic(Kind::TokioTask, self.location, || scheduler.shutdown());
        self.blocking_threads.wait_for_exit(event_loop.get_shutdown_timeout());
    }
}
