//! Tests that change process-wide state, count allocations or fds, or start programs. Each
//! runs in a subprocess.

#[path = "../common/mod.rs"]
mod common;
#[path = "../core/support.rs"]
mod support;

mod examples;
mod fds;
mod logging;
mod memory;
mod scheduling;
mod signals;
#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
mod system_calls;

#[global_allocator]
static ALLOCATOR: common::CountingAllocator = common::CountingAllocator;
