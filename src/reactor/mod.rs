//! The loop's data structures. None of them calls user code: they return it for the caller to run.

pub(crate) mod channels;
pub(crate) mod clock;
pub(crate) mod coalescer;
mod estimator;
pub(crate) mod interest;
pub(crate) mod metrics;
pub(crate) mod pending;
pub(crate) mod poller;
pub(crate) mod readiness;
pub(crate) mod remote_queue;
pub(crate) mod timer_queue;
mod timer_wheel;
pub(crate) mod waiters;
