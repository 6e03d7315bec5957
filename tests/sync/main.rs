//! `sync` on a running loop. The comparison with tokio's types is in the ecosystem package.

#[path = "../common/mod.rs"]
mod common;

mod contracts;
mod memory;
mod scheduling;

#[global_allocator]
static ALLOCATOR: common::CountingAllocator = common::CountingAllocator;

/// Runs `test` on a loop, under a watchdog.
fn run_test(test: impl Future<Output = ()>) {
    let _watchdog = common::start_watchdog();
    handbell::block_on(test);
}
