//! An axum `Router`, served through hyper.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::routing::post;
use futures::{AsyncReadExt, AsyncWriteExt};
use handbell::EventLoop;
use handbell::hyper::Executor;
use handbell::task::unblock;
use handbell::time::{sleep, timeout};
use hyper::{StatusCode, Version};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;

use crate::hyper::Client;
use crate::support::{Result, create_tcp_pair, run_test};

async fn serve_router(version: Version, app: Router) -> Result<Client> {
    let (client_io, server_io) = create_tcp_pair().await?;
    let http = auto::Builder::new(Executor);
    handbell::spawn(http.serve_connection(server_io, TowerToHyperService::new(app)).into_owned());
    Client::new(version, client_io).await
}

#[test]
fn router_extracts_paths_bodies_and_state() -> Result {
    async fn add_to_sum(
        State(sum): State<Arc<AtomicU32>>,
        Path(n): Path<u32>,
        unit: String,
    ) -> String {
        format!("{} {unit}", sum.fetch_add(n, Ordering::Relaxed) + n)
    }

    run_test(async |_| {
        for version in [Version::HTTP_11, Version::HTTP_2] {
            let app = Router::new().route("/add/{n}", post(add_to_sum)).with_state(Arc::default());
            let mut client = serve_router(version, app).await?;
            assert_eq!(client.post("/add/2", "items").await?, "2 items");
            assert_eq!(client.post("/add/3", "items").await?, "5 items");
            for (method, path, status) in [
                ("POST", "/add/three", StatusCode::BAD_REQUEST),
                ("GET", "/add/3", StatusCode::METHOD_NOT_ALLOWED),
                ("GET", "/missing", StatusCode::NOT_FOUND),
            ] {
                assert_eq!(client.send(method, path, "").await?.status(), status);
            }
        }
        Ok(())
    })
}

#[test]
fn handlers_which_must_be_send_can_await_timers_and_blocking_work() -> Result {
    async fn handle_request() -> String {
        let result = timeout(Duration::from_millis(1), sleep(Duration::MAX)).await;
        format!("{} {}", result.is_err(), unblock(|| 6 * 7).await)
    }

    run_test(async |_| {
        let mut client =
            serve_router(Version::HTTP_11, Router::new().route("/", post(handle_request))).await?;
        assert_eq!(client.post("/", "").await?, "true 42");
        Ok(())
    })
}

#[test]
fn handler_awaits_a_future_that_is_not_send_through_a_remote() -> Result {
    async fn handle_request() -> String {
        let remote = EventLoop::with_current(EventLoop::remote);
        let task = remote.spawn(async || {
            let (mut client_io, mut server_io) = create_tcp_pair().await.unwrap();
            client_io.write_all(b"ping").await.unwrap();
            drop(client_io);
            let mut received = String::new();
            server_io.read_to_string(&mut received).await.unwrap();
            received
        });
        task.unwrap().await.unwrap()
    }

    run_test(async |_| {
        let mut client =
            serve_router(Version::HTTP_11, Router::new().route("/", post(handle_request))).await?;
        assert_eq!(client.post("/", "").await?, "ping");
        Ok(())
    })
}
