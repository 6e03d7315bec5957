//! A caching HTTP gateway on two loops, built from crates that need tokio.
//!
//! ```text
//! cargo run -p handbell-tokio-ecosystem --example gateway -- LISTEN_ADDR REDIS_URL UPSTREAM_URL
//! ```
//!
//! An axum route answers each `GET` from Redis, or else from the upstream through reqwest. Each loop
//! has its own clients, so a request never leaves its thread. `SIGINT` or `SIGTERM` closes the
//! listener, and gives the requests in progress ten seconds to finish.

use std::error::Error;
use std::net::TcpListener;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use bytes::Bytes;
use futures::future::{Either, select};
use handbell::signal::{Signal, Signals};
use handbell::{EventLoopThread, time};
use redis::AsyncCommands;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use tokio::sync::watch;
use tracing::{Instrument, info, info_span, warn};

const CACHE_TTL_SECONDS: u64 = 60;
/// Limits each request to Redis or to the upstream.
const BACKEND_TIMEOUT: Duration = Duration::from_secs(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Clone)]
struct Config {
    redis_url: String,
    upstream_url: String,
}

#[derive(Clone)]
struct Gateway {
    cache: ConnectionManager,
    client: reqwest::Client,
    upstream_url: String,
}

fn main() -> Result {
    let [listen_addr, redis_url, upstream_url] = Vec::from_iter(std::env::args().skip(1))
        .try_into()
        .map_err(|_| "usage: gateway LISTEN_ADDR REDIS_URL UPSTREAM_URL")?;
    let config = Config { redis_url, upstream_url };
    tracing_subscriber::fmt().without_time().with_thread_names(true).init();

    handbell::tokio::block_on(async {
        let mut signals = Signals::new([Signal::INT, Signal::TERM])?;
        let listener = TcpListener::bind(listen_addr)?;
        listener.set_nonblocking(true)?;
        println!("listening on {}", listener.local_addr()?);

        // The second loop inherits `tokio(true)` from this one.
        let worker = EventLoopThread::spawn("worker", |_| Ok(()))?;
        let (shutdown_sender, shutdown) = watch::channel(false);
        let worker_server = serve(listener.try_clone()?, config.clone(), shutdown.clone());
        let worker_task = worker.remote().spawn(|| worker_server)?;
        let main_server = serve(listener, config, shutdown);
        let servers = futures::future::try_join(main_server, async { worker_task.await? });

        match select(Box::pin(signals.recv()), Box::pin(servers)).await {
            Either::Left((signal, servers)) => {
                info!(?signal, "shutting down");
                shutdown_sender.send_replace(true);
                time::timeout(SHUTDOWN_TIMEOUT, servers).await??
            }
            Either::Right((result, _)) => result?,
        };
        worker.stop()?;
        println!("stopped");
        Ok(())
    })
}

/// Serves on the current loop, until `shutdown` is set and every request has finished.
async fn serve(
    listener: TcpListener,
    config: Config,
    mut shutdown: watch::Receiver<bool>,
) -> Result {
    let cache_config = ConnectionManagerConfig::new()
        .set_connection_timeout(Some(BACKEND_TIMEOUT))
        .set_response_timeout(Some(BACKEND_TIMEOUT));
    let gateway = Gateway {
        cache: ConnectionManager::new_with_config(
            redis::Client::open(config.redis_url)?,
            cache_config,
        )
        .await?,
        client: reqwest::Client::builder().no_proxy().timeout(BACKEND_TIMEOUT).build()?,
        upstream_url: config.upstream_url,
    };
    let router = Router::new().route("/{*path}", get(handle_request)).with_state(gateway);
    axum::serve(tokio::net::TcpListener::from_std(listener)?, router)
        .with_graceful_shutdown(async move { _ = shutdown.wait_for(|&is_set| is_set).await })
        .await?;
    Ok(())
}

async fn handle_request(State(mut gateway): State<Gateway>, uri: Uri) -> (StatusCode, Bytes) {
    let path = uri.path_and_query().map_or("/", |path| path.as_str());
    let respond = async {
        gateway.fetch_response(path).await.unwrap_or_else(|error| {
            warn!(%error, "upstream request failed");
            (StatusCode::BAD_GATEWAY, Bytes::new())
        })
    };
    respond.instrument(info_span!("request", %path)).await
}

impl Gateway {
    /// Reads through the cache. A Redis error is logged, and does not fail the request.
    async fn fetch_response(&mut self, path: &str) -> reqwest::Result<(StatusCode, Bytes)> {
        let url = format!("{}{path}", self.upstream_url);
        match self.cache.get::<_, Option<Vec<u8>>>(&url).await {
            Ok(Some(body)) => return Ok((StatusCode::OK, body.into())),
            Ok(None) => info!("cache miss"),
            Err(error) => warn!(%error, "cache read failed"),
        }
        let response = self.client.get(&url).send().await?;
        let (status, body) = (response.status(), response.bytes().await?);
        if status == StatusCode::OK
            && let Err(error) = self.cache.set_ex::<_, _, ()>(&url, &*body, CACHE_TTL_SECONDS).await
        {
            warn!(%error, "cache write failed");
        }
        Ok((status, body))
    }
}
