//! Child processes, started from a [`std::process::Command`].
//!
//! ```
//! use std::process::Command;
//!
//! let output = handbell::block_on(handbell::process::output(Command::new("echo").arg("hello")))?;
//! assert_eq!(output.stdout, b"hello\n");
//! # std::io::Result::Ok(())
//! ```
//!
//! Every child is reaped, even if its handle or its loop is dropped first. There is no thread per
//! child and no `SIGCHLD` handler, and children that other code spawned are not reaped.

mod child;
mod exit;
mod orphans;
mod pipes;
mod pty;

pub use child::{Child, output, spawn};
pub use pipes::{ChildOutput, ChildStderr, ChildStdin, ChildStdout};
pub use pty::{Pty, spawn_pty};
