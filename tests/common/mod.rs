//! Helpers shared by the test binaries, which include them with
//! `#[path = "../common/mod.rs"] mod common;`.

#![allow(dead_code, unused_imports, reason = "each binary uses a different subset")]

mod alloc;
mod attempts;
mod child_process;
mod example;
mod process;
mod random;
#[cfg(target_os = "linux")]
mod system_calls;
mod watchdog;

pub use alloc::{
    CountingAllocator, count_allocations, get_allocation_count, get_live_bytes, leak_value,
};
pub use attempts::{assert_any_attempt, assert_best_at_most};
pub use child_process::{ChildProcess, read_stdout};
pub use example::{build_example, remove_cargo_variables};
pub use process::{capture_subprocess_output, count_open_fds, count_threads, run_in_subprocess};
pub use random::{Rng, check_random_cases};
#[cfg(target_os = "linux")]
pub use system_calls::count_system_calls;
pub use watchdog::{Watchdog, start_watchdog};
