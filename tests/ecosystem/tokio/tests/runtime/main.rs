//! A loop with `tokio(true)`, and the crates that need no external server.

#[path = "../../../../common/mod.rs"]
mod common;
#[path = "../support.rs"]
mod support;

mod budget;
mod coexistence;
mod context;
mod fairness;
mod grpc;
mod http;
mod inspection;
mod limits;
mod nested;
mod parking;
mod shutdown;

use std::time::Duration;

const MILLISECOND: Duration = Duration::from_millis(1);

/// Keeps the loop from ever waiting.
fn spawn_busy_task() {
    handbell::spawn(async {
        loop {
            handbell::task::yield_now().await;
        }
    });
}
