//! The connection engine: connections, streams, servers and clients.

#![cfg(all(feature = "net", feature = "process"))]

#[path = "../common/mod.rs"]
mod common;

mod back_pressure;
mod client;
mod closing;
mod examples;
mod failures;
mod half_close;
mod idle;
mod input;
mod lifecycle_model;
mod limits;
mod memory;
mod model;
mod output;
mod remote;
mod server;
mod stream;
mod support;
#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
mod system_calls;
mod unix;

#[test]
fn lifecycle_model_holds_over_tcp_and_unix_sockets() {
    lifecycle_model::check_random_programs(&lifecycle_model::Plaintext, 300);
}

#[global_allocator]
static ALLOCATOR: common::CountingAllocator = common::CountingAllocator;
