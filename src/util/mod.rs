//! Containers and helpers that depend on no other module of this crate.

#[macro_use]
mod logging;

#[cfg(any(feature = "net", feature = "process"))]
mod backoff;
mod error;
mod event;
pub(crate) mod key;
mod paged_slab;
mod panic;
mod rng;
mod shrink;
mod shrinking_map;
mod small_fn;
#[cfg(feature = "net")]
mod sync_event;
mod wait_list;

#[cfg(any(feature = "net", feature = "process"))]
pub(crate) use backoff::Backoff;
pub(crate) use error::add_context;
#[cfg(feature = "net")]
pub(crate) use error::wrap_error;
pub(crate) use event::Event;
pub(crate) use logging::report_error;
pub(crate) use paged_slab::PagedSlab;
pub(crate) use panic::{lock, suppress_panic};
pub(crate) use rng::Rng;
pub(crate) use shrink::Shrink;
pub(crate) use shrinking_map::{FixedState, ShrinkingMap};
pub(crate) use small_fn::{SendQueue, SmallFnOnce};
#[cfg(feature = "net")]
pub(crate) use sync_event::SyncEvent;
pub(crate) use wait_list::{WaitList, WaiterId};

/// The line of the user's program that created a task, timer or channel.
pub(crate) type SourceLocation = &'static std::panic::Location<'static>;

/// Synchronization primitives, which loom replaces in its models.
pub(crate) mod sync {
    #[cfg(not(all(test, loom)))]
    pub(crate) use std::sync::*;

    #[cfg(all(test, loom))]
    pub(crate) use loom::sync::*;
}
