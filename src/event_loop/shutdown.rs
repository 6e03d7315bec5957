//! Dropping a loop.

use std::rc::Rc;

use super::{EventLoop, Shared, State, context};
use crate::reactor::pending::{self, Phase};

impl Drop for EventLoop {
    #[inline]
    fn drop(&mut self) {
        // The other reference is the thread's. While `with_current` holds a third, shutdown waits.
        if Rc::strong_count(&self.core) == 2 && context::loop_id().is_some() {
            shut_down(self);
        }
    }
}

impl EventLoop {
    /// Makes every `Remote` return `Stopped`, and runs all the calls that were queued before that,
    /// as the end of an iteration would. The loop cannot run afterwards.
    pub(crate) fn close_remote_queue(&self) {
        stop_accepting_work(self);
        self.run_in_callback_context(|| self.core.calls.run_all(self));
    }
}

fn stop_accepting_work(event_loop: &EventLoop) {
    event_loop.core.state.set(State::ShuttingDown);
    if let Some(mut batch) = event_loop.core.shared.queue().close() {
        event_loop.core.calls.receive_batch(event_loop, &mut batch);
    }
}

impl EventLoop {
    /// Whether this process is a fork of the one that created the loop.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.core.shared.is_inherited()
    }

    #[cfg(any(feature = "io", feature = "tokio"))]
    pub(crate) fn get_shutdown_timeout(&self) -> std::time::Duration {
        self.core.shutdown_timeout
    }

    /// Makes room for a new loop in a forked child. The inherited one is leaked, because the
    /// destructors of its tasks and callbacks could affect the parent.
    pub(super) fn abandon(self) {
        self.core.drivers.for_each(|driver| driver.abandon());
        pending::reset();
        // Two leaked references keep the count above the one at which `drop` shuts down.
        std::mem::forget((Rc::clone(&self.core), self));
        context::uninstall();
    }
}

#[cold]
fn shut_down(event_loop: &EventLoop) {
    if event_loop.is_inherited() && event_loop.external_runtime().is_some() {
        // That runtime's sockets would deregister themselves from a poller that the parent uses.
        return EventLoop::expect_current().abandon();
    }
    stop_accepting_work(event_loop);
    pending::set_host_waker(None);
    if let Some(id) = context::loop_id() {
        Shared::deregister(id);
    }
    event_loop.enter_external_runtime(|| {
        // The parent process runs the calls of an inherited loop.
        if !std::thread::panicking() && !event_loop.is_inherited() {
            event_loop.core.calls.run_accepted(event_loop);
        }
        drop_contents(event_loop);
        if let Some(runtime) = event_loop.external_runtime() {
            runtime.shutdown(event_loop);
            drop_contents(event_loop);
        }
    });
    event_loop.refresh_metrics();
    context::uninstall();
}

/// Drops everything that the loop holds. Destructors can still reach the loop and add to it, so
/// this repeats until a pass adds nothing.
fn drop_contents(event_loop: &EventLoop) {
    let core = &*event_loop.core;
    loop {
        for phase in [Phase::Tasks, Phase::Flush] {
            pending::take(phase);
            core.drivers.shutdown_phase(event_loop, phase);
        }
        core.calls.drop_all(event_loop);
        core.timers.remove_all(event_loop);
        core.channels.remove_all(event_loop);
        let dropped_any =
            core.parker.drop_hooks(event_loop) | core.drivers.shutdown_passive(event_loop);
        core.supervisor.shutdown(event_loop);
        pending::take(Phase::Quit);
        let is_empty = core.channels.len() == 0 && !core.timers.has_callbacks();
        if is_empty && !dropped_any && !pending::has_work() {
            break;
        }
    }
}
