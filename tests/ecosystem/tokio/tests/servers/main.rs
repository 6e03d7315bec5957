//! Clients of a real Redis and a real PostgreSQL. `.ci/servers` starts both and runs these tests.

#[path = "../../../../common/mod.rs"]
mod common;
#[path = "../support.rs"]
mod support;

mod gateway;
mod postgres;
mod redis;

fn read_variable(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run .ci/servers"))
}
