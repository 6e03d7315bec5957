//! The `gateway` example, between a client and an upstream in this process.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use reqwest::StatusCode;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Barrier;

use crate::common::ChildProcess;
use crate::read_variable;
use crate::redis::get_redis_url;
use crate::support::{Result, run_test};

#[test]
fn the_gateway_caches_responses_and_finishes_requests_after_sigterm() -> Result {
    let mut command = Command::new(read_variable("HANDBELL_TEST_GATEWAY"));
    run_test(async |_| {
        let (request_count, barrier) = (Arc::new(AtomicUsize::new(0)), Arc::new(Barrier::new(2)));
        let upstream_barrier = Arc::clone(&barrier);
        let count_requests = async move || request_count.fetch_add(1, Relaxed).to_string();
        let reply_after_barrier = async move || {
            upstream_barrier.wait().await;
            upstream_barrier.wait().await;
            "slow"
        };
        let router = Router::new()
            .route("/count", get(count_requests))
            .route("/slow", get(reply_after_barrier));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let upstream_url = format!("http://{}", listener.local_addr()?);
        handbell::spawn(axum::serve(listener, router).into_future());

        command.args(["127.0.0.1:0", &get_redis_url(), &upstream_url]);
        let (mut gateway, addr) = ChildProcess::spawn_server(&mut command);
        let client = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build()?;
        let send_request = |path| client.get(format!("http://{addr}{path}")).send();
        for _ in 0..20 {
            assert_eq!(send_request("/count").await?.text().await?, "0");
        }
        assert_eq!(send_request("/missing").await?.status(), StatusCode::NOT_FOUND);

        let slow_response = handbell::spawn(send_request("/slow"));
        barrier.wait().await;
        gateway.terminate();
        while TcpStream::connect(addr).await.is_ok() {
            handbell::time::sleep(Duration::from_millis(5)).await;
        }
        barrier.wait().await;
        assert_eq!(slow_response.await??.text().await?, "slow");

        let log = gateway.read_after_prefix(" INFO ");
        assert!(log.contains("request{path=/count}") && log.contains("cache miss"), "{log}");
        gateway.read_after_prefix("stopped");
        assert!(gateway.child.wait()?.success());
        Ok(())
    })
}
