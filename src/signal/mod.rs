//! Unix signals, as a callback ([`EventLoop::on_signal`](crate::EventLoop::on_signal)), a stream
//! ([`Signals`]) or a future ([`ctrl_c`]).
//!
//! They work on any loop of a multi-threaded program, and every watcher of a signal receives it. As
//! in the kernel, deliveries in quick succession may be coalesced.
//!
//! - A watcher receives its signal even if the signal was ignored or blocked. It unblocks the signal
//!   on its own thread; no signal is ever blocked to watch it.
//! - Dropping the last watcher restores the previous disposition and mask, which children spawned
//!   from then on inherit. So a second Ctrl-C terminates a slow shutdown.
//! - A handler that other code installed earlier is still called. One that is installed later stays
//!   in place when the last watcher is dropped.
//! - Watchers belong to their process. A forked child behaves as if it had none.

mod callback;
mod number;
mod stream;

pub use number::Signal;
pub use stream::{Signals, ctrl_c};
