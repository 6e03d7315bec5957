//! reqwest against `axum::serve`.

use std::time::Duration;

use axum::Router;
use axum::routing::{get, post};
use bytes::Bytes;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::support::run_test_without_threads;

#[test]
fn reqwest_calls_axum_serve() {
    run_test_without_threads(async || {
        let router = Router::new()
            .route("/echo", post(async |body: Bytes| body))
            .route("/never", get(std::future::pending::<()>));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let base_url = format!("http://{}", listener.local_addr()?);
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        let server = axum::serve(listener, router)
            .with_graceful_shutdown(async { shutdown_receiver.await.unwrap() });
        let server = handbell::spawn(server.into_future());

        let client = reqwest::Client::builder().no_proxy().build()?;
        let spawn_requests = |index: u8| {
            let (client, url) = (client.clone(), format!("{base_url}/echo"));
            handbell::spawn(async move {
                for len in [0, 100, 1 << 20] {
                    let body = Bytes::from(vec![index; len]);
                    let response = client.post(&url).body(body.clone()).send().await?;
                    assert!(response.error_for_status()?.bytes().await? == body);
                }
                reqwest::Result::Ok(())
            })
        };
        for task in Vec::from_iter((0..20).map(spawn_requests)) {
            task.await??;
        }

        let request = client.get(format!("{base_url}/never")).timeout(Duration::from_millis(10));
        assert!(request.send().await.unwrap_err().is_timeout());

        drop(client);
        shutdown_sender.send(()).unwrap();
        Ok(server.await??)
    });
}
