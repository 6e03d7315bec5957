//! Helpers shared by both test binaries.

#![allow(dead_code, reason = "each binary uses a different subset")]

use std::error::Error;

use handbell::{Builder, EventLoop};

use crate::common::{count_threads, run_in_subprocess, start_watchdog};

pub type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

pub fn create_builder() -> Builder {
    EventLoop::builder().tokio(true)
}

/// Runs a test on a new loop with tokio, under a watchdog.
pub fn run_test(test: impl AsyncFnOnce(&EventLoop) -> Result) -> Result {
    run_test_on(create_builder(), test)
}

pub fn run_test_on<T>(builder: Builder, test: impl AsyncFnOnce(&EventLoop) -> T) -> T {
    let _watchdog = start_watchdog();
    let event_loop = builder.build().unwrap();
    event_loop.block_on(test(&event_loop))
}

/// As [`run_test`] in a subprocess, and asserts that the test starts no thread. tokio keeps an idle
/// blocking thread for 10 s, so a short-lived job is detected too.
pub fn run_test_without_threads(test: impl AsyncFnOnce() -> Result) {
    run_in_subprocess(|| {
        let get_thread_count = || cfg!(target_os = "linux").then(count_threads);
        let initial_thread_count = get_thread_count();
        handbell::tokio::block_on(async {
            test().await.unwrap();
            assert_eq!(get_thread_count(), initial_thread_count);
        });
    });
}
