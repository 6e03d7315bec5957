//! `Driver`, the one way for a higher layer to attach state and work to a loop.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::panic::Location;
use std::rc::Rc;

use super::{EventLoop, Kind};
use crate::reactor::metrics::Metrics;
use crate::reactor::pending::Phase;

/// Per-loop state of a higher layer. A loop has at most one driver of each type.
pub(crate) trait Driver: Any {
    /// `Tasks` or `Flush`, if it has work to run. Each phase has one driver.
    fn phase(&self) -> Option<Phase> {
        None
    }

    /// Called once in its phase after each `pending::set` for that phase.
    fn run(&self, _: &EventLoop) {}

    fn record_metrics(&self, _: &Metrics) {}

    /// Whether [`shrink`](Self::shrink) has memory to release.
    fn has_excess_capacity(&self) -> bool {
        false
    }

    /// Releases some of its excess memory. It is called again while any remains.
    fn shrink(&self) {}

    /// Called in each pass of the loop's shutdown, to drop or finish what it holds.
    ///
    /// A driver with a phase is called before timers and channels are removed, and gets another pass
    /// if its pending bit is set again. Any other driver is called after that, and is then dropped.
    fn shutdown(&self, _: &EventLoop) {}

    /// Called instead of `shutdown` when a forked child replaces the loop. It must reset its
    /// thread-local state without running user code, and is then leaked.
    fn abandon(&self) {}
}

#[derive(Default)]
pub(crate) struct Drivers {
    tasks: OnceCell<Rc<dyn Driver>>,
    flush: OnceCell<Rc<dyn Driver>>,
    all: RefCell<Vec<Rc<dyn Driver>>>,
}

impl Drivers {
    /// The loop's driver of type `T`, which is created on first use.
    pub(crate) fn get<T: Driver + Default>(&self) -> Rc<T> {
        let downcast = |driver: &Rc<dyn Driver>| (Rc::clone(driver) as Rc<dyn Any>).downcast().ok();
        let existing = self.all.borrow().iter().find_map(downcast);
        existing.unwrap_or_else(|| {
            let driver = Rc::<T>::default();
            if let Some(phase) = driver.phase() {
                self.get_slot(phase).get_or_init(|| driver.clone());
            }
            self.all.borrow_mut().push(driver.clone());
            driver
        })
    }

    #[inline]
    pub(super) fn run(&self, event_loop: &EventLoop, phase: Phase) {
        if let Some(driver) = self.get_slot(phase).get() {
            driver.run(event_loop);
        }
    }

    /// `f` must not run user code.
    pub(super) fn for_each(&self, mut f: impl FnMut(&dyn Driver)) {
        self.all.borrow().iter().for_each(|driver| f(&**driver));
    }

    pub(super) fn shutdown_phase(&self, event_loop: &EventLoop, phase: Phase) {
        if let Some(driver) = self.get_slot(phase).get() {
            driver.shutdown(event_loop);
        }
    }

    /// Shuts down and drops the drivers that have no phase. Returns whether there were any.
    pub(super) fn shutdown_passive(&self, event_loop: &EventLoop) -> bool {
        let passive: Vec<_> =
            self.all.borrow_mut().extract_if(.., |driver| driver.phase().is_none()).collect();
        let had_drivers = !passive.is_empty();
        for driver in passive {
            let shut_down = move || driver.shutdown(event_loop);
            event_loop.supervisor().run_callback(Kind::Hook, Location::caller(), shut_down);
        }
        had_drivers
    }

    #[inline]
    fn get_slot(&self, phase: Phase) -> &OnceCell<Rc<dyn Driver>> {
        if phase == Phase::Tasks { &self.tasks } else { &self.flush }
    }
}
