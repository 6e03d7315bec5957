//! An HTTP/1.1 server on hyper that responds with `hello`.

use std::convert::Infallible;

use bytes::Bytes;
use handbell::tcp::TcpServer;
use http_body_util::Full;
use hyper::{Response, rt, server::conn::http1, service::service_fn};

use super::{
    LOOPBACK, Server,
    callback::run_server,
    load::{Exchange, connect_tcp, measure_round_trip},
    tasks::serve_tcp,
};
use crate::{
    measure::Sample,
    runtime::{handbell::Defaults, tokio::Tokio},
};

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n";
const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello";

pub fn serve_on_handbell() {
    run_server::<Defaults>(|| {
        TcpServer::bind(LOOPBACK)?.serve_async(async |stream| {
            serve_connection(stream, false).await;
            Ok(())
        })
    });
}

/// `pipeline_flush` is hyper's experimental option to combine the writes of pipelined responses.
pub fn serve_on_tokio(pipeline_flush: bool) {
    serve_tcp::<Tokio, _>(move |stream| {
        serve_connection(hyper_util::rt::TokioIo::new(stream.0), pipeline_flush)
    });
}

async fn serve_connection(io: impl rt::Read + rt::Write + Unpin + 'static, pipeline_flush: bool) {
    let respond =
        async |_| Ok::<_, Infallible>(Response::new(Full::new(Bytes::from_static(b"hello"))));
    http1::Builder::new()
        // Without the date, the load generator can compare responses byte for byte.
        .auto_date_header(false)
        .pipeline_flush(pipeline_flush)
        .serve_connection(io, service_fn(respond))
        .await
        .unwrap();
}

/// Measures the server's CPU time per request, with 100 connections.
pub fn measure_requests(server: Server, pipeline_depth: usize) -> Sample {
    let exchange = Exchange::new(REQUEST.repeat(pipeline_depth), RESPONSE.repeat(pipeline_depth));
    let cost = measure_round_trip(server, connect_tcp, 100, exchange);
    Sample::new(cost.cpu_nanos / pipeline_depth as f64)
}
