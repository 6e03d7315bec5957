//! Async I/O that is not a socket.
//!
//! Any fd can be awaited through a [`Channel`](crate::Channel).

#[cfg(feature = "io")]
mod stdio;

#[cfg(feature = "io")]
pub use stdio::{Stderr, Stdin, Stdout, stderr, stdin, stdout};
