//! Converts a hang into a failure that names the test.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Returns 50 s, or `HANDBELL_TEST_TIMEOUT` seconds, which the slower sanitizer builds set.
fn get_timeout() -> Duration {
    let seconds = std::env::var("HANDBELL_TEST_TIMEOUT").map_or(Ok(50), |text| text.parse());
    Duration::from_secs(seconds.expect("HANDBELL_TEST_TIMEOUT must be a number of seconds"))
}

/// Exits the process unless it is dropped before the test timeout.
#[must_use = "dropping the watchdog cancels it"]
pub struct Watchdog(Option<(mpsc::SyncSender<()>, JoinHandle<()>)>);

/// Starts a watchdog on a separate thread. A timer on the loop could mask a lost wake-up.
pub fn start_watchdog() -> Watchdog {
    let test_name = thread::current().name().unwrap_or("unnamed test").to_owned();
    let timeout = get_timeout();
    let (sender, receiver) = mpsc::sync_channel(1);
    let thread = thread::spawn(move || {
        let mut results = std::iter::repeat_with(|| receiver.recv_timeout(timeout));
        if results.find_map(Result::err) == Some(RecvTimeoutError::Timeout) {
            // The harness would capture `eprintln!`, and the exit would discard the output.
            let _ = writeln!(io::stderr(), "{test_name} timed out after {timeout:?}");
            std::process::exit(101);
        }
    });
    Watchdog(Some((sender, thread)))
}

impl Watchdog {
    /// Restarts the timeout without allocating. A long test calls it whenever it has made progress.
    pub fn restart_timeout(&self) {
        if let Some((sender, _)) = &self.0 {
            // If the channel is full, a restart is already pending.
            let _ = sender.try_send(());
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
