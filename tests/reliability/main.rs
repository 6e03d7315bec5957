//! Reliability under long runs: a program model, fault injection, wake-up races and scaling.

#[path = "../common/mod.rs"]
mod common;

#[cfg(all(feature = "net", feature = "process"))]
mod faults;
mod growth;
mod program_model;
mod wakes;

#[global_allocator]
static ALLOCATOR: common::CountingAllocator = common::CountingAllocator;
