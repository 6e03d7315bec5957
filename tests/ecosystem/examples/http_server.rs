//! An axum `Router` served by hyper over HTTP/1 and HTTP/2, with a loop for each core, and with TLS
//! if it is given PEM files. Ctrl-C lets the requests in progress finish.
//!
//! ```text
//! cargo run -p handbell-ecosystem --example http_server -- [ADDRESS [CERTIFICATE KEY]]
//! curl http://127.0.0.1:8080/hello/you
//! curl --http2-prior-knowledge http://127.0.0.1:8080/sleep/3000
//! ```

mod tls;

use std::time::Duration;
use std::{env, io, pin::pin};

use anyhow::Context;
use axum::{Router, extract::Path, routing::get};
use futures::future::{Either, select};
use handbell::hyper::{Executor, Timer};
use handbell::tcp::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use handbell::tcp::{Stream, TcpServer};
use handbell::{EventLoopPool, signal, time::sleep};
use hyper_util::{server::conn::auto, service::TowerToHyperService};

async fn serve(stream: Stream, app: Router) -> io::Result<()> {
    let shutdown = pin!(stream.wait_for_shutdown());
    let mut http = auto::Builder::new(Executor);
    http.http1().timer(Timer).http2().timer(Timer);
    let mut connection = pin!(http.serve_connection(stream, TowerToHyperService::new(app)));
    if let Either::Left((result, _)) = select(connection.as_mut(), shutdown).await {
        return result.map_err(io::Error::other);
    }
    connection.as_mut().graceful_shutdown();
    connection.await.map_err(io::Error::other)
}

fn main() -> anyhow::Result<()> {
    let app = Router::new()
        .route("/", get(async || "Hello, world!\n"))
        .route("/hello/{name}", get(async |Path(name): Path<String>| format!("Hello, {name}!\n")))
        .route("/sleep/{ms}", get(async |Path(ms)| sleep(Duration::from_millis(ms)).await));
    let mut args = env::args().skip(1);
    let mut builder = TcpServer::bind(args.next().unwrap_or("127.0.0.1:8080".into()))?;
    if let Some(path) = args.next() {
        let chain =
            CertificateDer::pem_file_iter(&path).and_then(Iterator::collect).context(path)?;
        let path = args.next().context("usage: http_server [ADDRESS [CERTIFICATE KEY]]")?;
        let key = PrivateKeyDer::from_pem_file(&path).context(path)?;
        let mut config = tls::create_server_config(chain, key)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        builder = builder.tls(config.into());
    }
    handbell::block_on(async {
        let builder = builder.pool(EventLoopPool::builder());
        let server = builder.serve_async(move |stream| serve(stream, app.clone()))?;
        let interrupted = signal::ctrl_c();
        println!("listening on {}", server.local_addr());
        interrupted.await?;
        Ok(server.shutdown(Duration::from_secs(10)).await?)
    })
}
