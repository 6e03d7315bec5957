//! One event loop per thread, where async fns and classic callbacks coexist.
//!
//! ```
//! use std::io::{self, Write};
//! use std::os::unix::net::UnixStream;
//! use std::time::Duration;
//!
//! use handbell::time::sleep;
//! use handbell::{EventLoop, Interest};
//!
//! fn main() -> io::Result<()> {
//!     let event_loop = EventLoop::new()?;
//!     let (mut writer, reader) = UnixStream::pair()?;
//!
//!     event_loop.watch(reader, Interest::READABLE, |event_loop, reader| {
//!         let mut buf = [0; 64];
//!         match reader.try_read(&mut buf)? {
//!             0 => event_loop.quit(),
//!             n => println!("received {}", buf[..n].escape_ascii()),
//!         }
//!         Ok(())
//!     })?;
//!     event_loop.spawn(async move {
//!         sleep(Duration::from_millis(5)).await;
//!         writer.write_all(b"ping").expect("the reader is open");
//!     });
//!     event_loop.run()
//! }
//! ```
//!
//! Three rules explain the API:
//!
//! 1. **The loop is borrowed, never cloned.** Callbacks receive an [`&EventLoop`](EventLoop), futures
//!    reach it through a thread-local, and other threads hold a [`Remote`]. No handle keeps it alive.
//! 2. **A task awaits a [`Channel`] that it owns. The loop runs callbacks for one that it owns.**
//! 3. **Dropping an id or a handle has no effect** ([`TimerId`], [`ChannelId`], [`task::JoinHandle`]).
//!    **Dropping a resource closes or cancels it** ([`Channel`], [`time::Sleep`],
//!    [`task::TaskGroup`], [`EventLoop`]).
//!
//! # Features
//!
//! | Feature | Provides |
//! |---|---|
//! | always | The loop, channels, timers, tasks, loop threads and inspection |
//! | `io` | `AsyncRead`, `AsyncWrite` and `Stream`; `spawn_blocking`; standard streams |
//! | `net` (default) | `net`, with async sockets, and `tcp`, with callback servers and clients |
//! | `process` (default) | `signal` and `process` |
//! | `fs` (default) | `fs`, with files and path watching |
//! | `rustls` | TLS for the servers and clients of `tcp` |
//! | `hyper` | `hyper`, with that crate's executor, timer and I/O traits |
//! | `tokio` | `tokio` and `Builder::tokio`, which run crates that need tokio's runtime on the loop's thread |

#![deny(unsafe_code)]

#[cfg(not(all(unix, target_pointer_width = "64")))]
compile_error!(
    "handbell needs a 64-bit Unix: a waker packs a loop's id and a task's key into one word"
);

#[macro_use]
mod util;

mod channel;
#[cfg(feature = "net")]
mod connection;
mod event_loop;
#[cfg(feature = "fs")]
pub mod fs;
#[cfg(feature = "hyper")]
pub mod hyper;
pub mod inspect;
pub mod io;
#[cfg(feature = "net")]
pub mod net;
#[cfg(feature = "process")]
pub mod process;
mod reactor;
#[cfg(feature = "process")]
pub mod signal;
pub mod sync;
mod sys;
pub mod task;
#[cfg(feature = "net")]
pub mod tcp;
pub mod thread;
pub mod time;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use channel::{Callbacks, Channel};
pub use event_loop::{Builder, ClockHold, EventLoop, Failure, Kind, Remote, Stopped};
pub use reactor::channels::ChannelId;
pub use reactor::interest::{Interest, Ready};
pub use reactor::timer_queue::TimerId;
pub use task::{block_on, spawn};
pub use thread::{EventLoopPool, EventLoopThread, PoolBuilder, ThreadBuilder};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/debugging.md")]
struct DebuggingPage;
