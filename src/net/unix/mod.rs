//! Unix domain sockets.

mod datagram;
mod listener;
pub(crate) mod stream;

use std::io::{self, ErrorKind};
use std::os::unix::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

pub use datagram::UnixDatagram;
pub use listener::UnixListener;
pub use stream::UnixStream;

use crate::task::budget;
use crate::time;
use crate::util::{Backoff, add_context};

/// Retries `op` with exponential backoff while it returns `WouldBlock`. An unconnected socket gets
/// no event when the destination's queue has capacity again.
async fn retry_while_blocked<T>(mut op: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    budget::consume_budget().await;
    let mut backoff = Backoff::new(Duration::from_micros(20), Duration::from_millis(50));
    loop {
        match op() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                time::sleep(backoff.next_delay()).await
            }
            result => return result,
        }
    }
}

pub(crate) fn make_addr(path: &Path) -> io::Result<SocketAddr> {
    SocketAddr::from_pathname(path)
        .map_err(|error| add_context("create a socket address from", path.display(), error))
}

/// Returns a function that adds `action` and `addr` to an error's message.
pub(crate) fn add_addr_context(
    action: &str,
    addr: &SocketAddr,
) -> impl FnOnce(io::Error) -> io::Error {
    move |error| match addr.as_pathname() {
        Some(path) => add_context(action, path.display(), error),
        None => add_context(action, format_args!("{addr:?}"), error),
    }
}
