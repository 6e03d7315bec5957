//! The contracts of the loop, its channels, timers and tasks, through the public API.

#[path = "../common/mod.rs"]
mod common;
mod support;

mod await_channel;
mod callbacks;
mod channels;
mod coalescing;
mod embedding;
mod failures;
mod fd_kinds;
mod inspect;
mod iterations;
mod reentrancy;
mod remote;
mod scheduling;
mod shuffle;
mod sleep;
mod tasks;
mod timers;
#[cfg(all(feature = "tokio", mio_unsupported_force_poll_poll))]
mod tokio;
mod traits;
mod virtual_time;
