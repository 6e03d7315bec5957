//! hyper on `serve_async`.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use futures::{AsyncReadExt, AsyncWriteExt, TryFutureExt};
use handbell::hyper::{Io, Upgradable};
use handbell::net::TcpStream;
use handbell::tcp::{Stream, TcpServer};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, body::Incoming};

use crate::support::{Result, run_test};

#[test]
fn upgraded_stream_outlives_its_task_and_closes_when_it_is_dropped() -> Result {
    async fn upgrade(request: Request<Incoming>) -> hyper::http::Result<Response<String>> {
        handbell::spawn(async {
            let (reader, mut writer) = Io::new(hyper::upgrade::on(request).await.unwrap()).split();
            futures::io::copy(reader.take(8), &mut writer).await.unwrap();
        });
        Response::builder().status(101).header("upgrade", "echo").body(String::new())
    }
    run_test(async |_| {
        let server = TcpServer::bind("127.0.0.1:0")?.threads(1).serve_async(|stream| {
            let connection = http1::Builder::new()
                .serve_connection(Upgradable::new(stream), service_fn(upgrade));
            connection.with_upgrades().map_err(io::Error::other)
        })?;
        let (mut peer, mut received) = (TcpStream::connect(server.local_addr()).await?, Vec::new());
        peer.write_all(b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\nping")
            .await?;
        while !received.ends_with(b"\r\n\r\nping") {
            let mut byte = [0];
            peer.read_exact(&mut byte).await?;
            received.extend(byte);
        }
        peer.write_all(b"pong").await?;
        peer.read_to_end(&mut received).await?;
        assert!(received.starts_with(b"HTTP/1.1 101") && received.ends_with(b"pingpong"));
        drop(peer);
        Ok(server.shutdown(Duration::from_secs(3600)).await?)
    })
}

#[test]
#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
fn sixteen_pipelined_responses_leave_in_one_send() {
    use std::io::{Read, Write};
    async fn serve(stream: Stream) -> io::Result<()> {
        let service =
            service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("hello"))));
        http1::Builder::new().serve_connection(stream, service).await.map_err(io::Error::other)
    }
    crate::common::run_in_subprocess(|| {
        let event_loop = handbell::EventLoop::new().unwrap();
        let server = TcpServer::bind("127.0.0.1:0").unwrap().serve_async(serve).unwrap();
        let mut peer = std::net::TcpStream::connect(server.local_addr()).unwrap();
        let run_iterations = || (0..4).for_each(|_| event_loop.turn(Some(Duration::ZERO)).unwrap());
        run_iterations();
        peer.write_all(&b"GET / HTTP/1.1\r\n\r\n".repeat(16)).unwrap();
        let calls = crate::common::count_system_calls(run_iterations);
        assert_eq!(
            (calls["recv"], calls["send"], calls.get("epoll_ctl")),
            (1, 1, None),
            "{calls:?}"
        );
        let mut buf = [0; 8192];
        let count = peer.read(&mut buf).unwrap();
        assert_eq!(String::from_utf8_lossy(&buf[..count]).matches("hello").count(), 16);
    });
}
