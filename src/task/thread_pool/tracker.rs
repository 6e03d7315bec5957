//! The jobs that a loop waits for when it is dropped.

use std::cell::RefCell;
use std::convert::Infallible;
use std::panic::Location;
use std::ptr;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};

use crate::event_loop::{ClockHold, Driver, EventLoop};
use crate::util::{SourceLocation, report_error};

/// What an outstanding job holds on the loop whose thread submitted it.
#[derive(Default)]
pub(super) struct JobGuard {
    _clock_hold: Option<ClockHold>,
    _call_site: Option<Arc<CallSite>>,
}

impl JobGuard {
    /// Stops virtual time, and delays the loop's shutdown.
    #[track_caller]
    pub(super) fn tracked() -> Self {
        let Some(event_loop) = EventLoop::current() else {
            return Self::default();
        };
        let call_site = event_loop.drivers().get::<JobTracker>().get_call_site(Location::caller());
        Self { _clock_hold: Some(event_loop.hold_clock()), _call_site: Some(call_site) }
    }

    /// Only stops virtual time.
    #[cfg(feature = "net")]
    #[track_caller]
    pub(super) fn untracked() -> Self {
        let Some(event_loop) = EventLoop::current() else {
            return Self::default();
        };
        Self { _clock_hold: Some(event_loop.hold_clock()), _call_site: None }
    }
}

/// Each outstanding job from one source location holds a reference, so the reference count is the
/// job count, and the channel disconnects when the last job of all has completed.
struct CallSite {
    location: SourceLocation,
    _sender: Sender<Infallible>,
}

#[derive(Default)]
struct JobTracker(RefCell<Option<CallSites>>);

struct CallSites {
    /// One for each line of the program that spawns jobs.
    list: Vec<Arc<CallSite>>,
    sender: Sender<Infallible>,
    receiver: Receiver<Infallible>,
}

impl JobTracker {
    fn get_call_site(&self, location: SourceLocation) -> Arc<CallSite> {
        let mut sites = self.0.borrow_mut();
        let sites = sites.get_or_insert_with(|| {
            let (sender, receiver) = mpsc::channel();
            CallSites { list: Vec::new(), sender, receiver }
        });
        // The address of a location is cheaper to compare than its file name.
        if let Some(site) = sites.list.iter().find(|site| ptr::eq(site.location, location)) {
            return Arc::clone(site);
        }
        let site = Arc::new(CallSite { location, _sender: sites.sender.clone() });
        Arc::clone(sites.list.push_mut(site))
    }
}

impl Driver for JobTracker {
    fn shutdown(&self, event_loop: &EventLoop) {
        let Some(CallSites { list, sender, receiver }) = self.0.take() else {
            return;
        };
        // The jobs of an inherited loop run only in the parent.
        if event_loop.is_inherited() {
            return;
        }
        let call_sites = Vec::from_iter(list.iter().map(Arc::downgrade));
        drop((list, sender));
        let timeout = event_loop.get_shutdown_timeout();
        let Err(_) = receiver.recv_timeout(timeout);
        for call_site in call_sites.iter().filter_map(Weak::upgrade) {
            let (job_count, location) = (Arc::strong_count(&call_site) - 1, call_site.location);
            report_error(format_args!(
                "abandoned {job_count} blocking job(s) spawned at {location}: \
                 shutdown_timeout={timeout:?} elapsed"
            ));
        }
    }
}
