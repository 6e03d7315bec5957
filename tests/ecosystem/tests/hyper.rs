//! hyper's servers and clients, through the `hyper` feature.

use std::cell::Cell;
use std::convert::Infallible;
use std::net::Shutdown;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, thread};

use async_tungstenite::WebSocketStream;
use async_tungstenite::tungstenite::handshake::derive_accept_key;
use async_tungstenite::tungstenite::protocol::Role;
use futures::channel::{mpsc, oneshot};
use futures::future::{join, try_join_all};
use futures::{AsyncRead, AsyncReadExt, AsyncWriteExt, StreamExt};
use handbell::hyper::{Executor, Io, Timer};
use handbell::net::{BindOptions, TcpListener, TcpStream, UnixStream};
use handbell::time::{now, sleep};
use handbell::{EventLoop, EventLoopPool, spawn};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::rt::{Read, ReadBuf, Timer as _, Write};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, Version, client, server};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::GracefulShutdown;
use send_wrapper::SendWrapper;
use tokio::sync::Barrier;

use crate::support::{MIB, Result, create_tcp_pair, generate_pattern, run_test, run_test_on};
use crate::{rustls, tungstenite};

const VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];

/// An HTTP/1 or HTTP/2 client whose connection runs in a task.
pub enum Client {
    Http1(client::conn::http1::SendRequest<Full<Bytes>>),
    Http2(client::conn::http2::SendRequest<Full<Bytes>>),
}

impl Client {
    pub async fn new(version: Version, io: impl Read + Write + Unpin + 'static) -> Result<Self> {
        if version == Version::HTTP_2 {
            let (sender, connection) = client::conn::http2::handshake(Executor, io).await?;
            spawn(connection);
            Ok(Self::Http2(sender))
        } else {
            let (sender, connection) = client::conn::http1::handshake(io).await?;
            spawn(connection);
            Ok(Self::Http1(sender))
        }
    }

    pub async fn send(
        &mut self,
        method: &str,
        path: &str,
        body: impl Into<Bytes>,
    ) -> Result<Response<Incoming>> {
        let request = Request::builder().method(method).uri(format!("http://localhost{path}"));
        let request = request.body(Full::new(body.into()))?;
        Ok(match self {
            Self::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Self::Http2(sender) => sender.send_request(request).await?,
        })
    }

    pub async fn post(&mut self, path: &str, body: impl Into<Bytes>) -> Result<Bytes> {
        Ok(self.send("POST", path, body).await?.collect().await?.to_bytes())
    }
}

async fn echo(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    Ok(Response::new(request.collect().await?.to_bytes().into()))
}

fn create_text_response(body: impl ToString) -> std::result::Result<Response<String>, Infallible> {
    Ok(Response::new(body.to_string()))
}

/// Echoes bodies up to a size that exceeds the socket buffers and the HTTP/2 windows.
async fn check_echo(
    version: Version,
    client_io: impl Read + Write + Unpin + 'static,
    server_io: impl Read + Write + Unpin + 'static,
) -> Result {
    let server = spawn(
        auto::Builder::new(Executor).serve_connection(server_io, service_fn(echo)).into_owned(),
    );
    let mut client = Client::new(version, client_io).await?;
    assert_eq!(client.send("GET", "/", "").await?.version(), version);
    for len in [1, 8 * MIB + 1, 0, 100] {
        assert!(
            client.post("/", generate_pattern(7, len)).await? == generate_pattern(7, len),
            "{len} bytes differ"
        );
    }
    drop(client);
    server.await?.map_err(|error| error as _)
}

#[test]
fn both_versions_echo_over_tcp_and_leak_no_task_or_channel() -> Result {
    run_test(async |event_loop| {
        for version in VERSIONS {
            let (client_io, server_io) = create_tcp_pair().await?;
            check_echo(version, client_io, server_io).await?;
        }
        while event_loop.stats().tasks > 0 {
            handbell::task::yield_now().await;
        }
        assert_eq!(event_loop.stats().channels, 0);
        Ok(())
    })
}

#[test]
fn both_versions_echo_over_a_unix_socket() -> Result {
    run_test(async |_| {
        for version in VERSIONS {
            let (client_io, server_io) = UnixStream::pair()?;
            check_echo(version, client_io, server_io).await?;
        }
        Ok(())
    })
}

#[test]
fn both_versions_echo_over_tls() -> Result {
    run_test(async |_| {
        for version in VERSIONS {
            let (client_io, server_io) = rustls::create_tls_pair().await?;
            check_echo(version, Io::new(client_io), Io::new(server_io)).await?;
        }
        Ok(())
    })
}

#[test]
fn service_need_not_be_send() -> Result {
    run_test(async |_| {
        let request_count = Rc::new(Cell::new(0));
        for version in VERSIONS {
            let (client_io, server_io) = create_tcp_pair().await?;
            let shared = Rc::clone(&request_count);
            let service = service_fn(move |_| {
                let request_count = Rc::clone(&shared);
                async move {
                    sleep(Duration::ZERO).await;
                    request_count.set(request_count.get() + 1);
                    create_text_response(request_count.get())
                }
            });
            spawn(auto::Builder::new(Executor).serve_connection(server_io, service).into_owned());
            let expected = (request_count.get() + 1).to_string();
            assert_eq!(Client::new(version, client_io).await?.post("/", "").await?, expected);
        }
        assert_eq!(request_count.get(), 2);
        Ok(())
    })
}

#[test]
fn http2_streams_are_served_concurrently() -> Result {
    run_test(async |_| {
        let (client_io, server_io) = create_tcp_pair().await?;
        let barrier = Rc::new(Barrier::new(50));
        let service = service_fn(move |request| {
            let barrier = Rc::clone(&barrier);
            async move { join(barrier.wait(), echo(request)).await.1 }
        });
        spawn(server::conn::http2::Builder::new(Executor).serve_connection(server_io, service));
        let Client::Http2(sender) = Client::new(Version::HTTP_2, client_io).await? else {
            unreachable!()
        };
        let check_request = async |n| {
            assert!(
                Client::Http2(sender.clone()).post("/", generate_pattern(n, 9999)).await?
                    == generate_pattern(n, 9999)
            );
            Result::Ok(())
        };
        try_join_all((0..50).map(check_request)).await.map(drop)
    })
}

#[test]
fn body_is_streamed_as_a_timer_callback_produces_it() -> Result {
    run_test(async |_| {
        let (client_io, server_io) = create_tcp_pair().await?;
        let service = service_fn(async |_| {
            let (ticks, body) = mpsc::unbounded();
            EventLoop::with_current(|event_loop| {
                event_loop.run_every(Duration::from_millis(1), move |event_loop, timer| {
                    if ticks.unbounded_send(Frame::data(Bytes::from("tick"))).is_err() {
                        event_loop.cancel(timer);
                    }
                })
            });
            Ok::<_, Infallible>(Response::new(StreamBody::new(body.map(Ok::<_, Infallible>))))
        });
        spawn(server::conn::http1::Builder::new().serve_connection(server_io, service));
        let mut client = Client::new(Version::HTTP_11, client_io).await?;
        let mut body = client.send("GET", "/", "").await?.into_data_stream();
        let mut received = Vec::new();
        while received.len() < 12 {
            received.extend(body.next().await.ok_or("the body ended")??);
        }
        assert_eq!(&received[..12], b"tickticktick");
        Ok(())
    })
}

#[test]
fn unfinished_header_times_out_by_the_loops_clock() -> Result {
    let timeout = Duration::from_secs(3600);
    run_test_on(EventLoop::builder().virtual_time(true).build()?, async |_| {
        // A Unix socket delivers during the write, so the clock cannot jump past data in flight.
        let (mut client_io, server_io) = UnixStream::pair()?;
        // Move the virtual clock away from the real clock.
        sleep(24 * timeout).await;
        let start = now();
        let mut http = server::conn::http1::Builder::new();
        http.timer(Timer).header_read_timeout(timeout);
        let server = spawn(http.serve_connection(server_io, service_fn(echo)));

        sleep(timeout / 2).await;
        client_io.write_all(b"GET / HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\nHost: loc").await?;
        assert!(server.await?.unwrap_err().is_timeout());
        // The timeout restarted for the second request.
        assert_eq!(now() - start, timeout / 2 + timeout);
        let mut replies = String::new();
        client_io.read_to_string(&mut replies).await?;
        assert_eq!(replies.matches("200 OK").count(), 1);
        Ok(())
    })
}

#[test]
fn http2_keep_alive_times_out_on_an_unresponsive_peer() -> Result {
    run_test_on(EventLoop::builder().virtual_time(true).build()?, async |_| {
        let ((client_io, _peer), start) = (UnixStream::pair()?, now());
        let (mut sender, connection) = client::conn::http2::Builder::new(Executor)
            .timer(Timer)
            .keep_alive_interval(Duration::from_secs(600))
            .keep_alive_timeout(Duration::from_secs(60))
            .handshake(client_io)
            .await?;
        spawn(connection);
        let request = Request::get("http://localhost/").body(String::new())?;
        assert!(sender.send_request(request).await.unwrap_err().is_timeout());
        assert_eq!(now() - start, Duration::from_secs(660));
        Ok(())
    })
}

#[test]
fn timer_resets_its_own_sleep_in_place_and_replaces_any_other() -> Result {
    struct ForeignSleep;
    impl hyper::rt::Sleep for ForeignSleep {}
    impl Future for ForeignSleep {
        type Output = ();
        fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
            Poll::Pending
        }
    }

    run_test_on(EventLoop::builder().virtual_time(true).build()?, async |_| {
        for (mut sleep, is_native) in
            [(Timer.sleep(Duration::MAX), true), (Box::pin(ForeignSleep), false)]
        {
            let (before, deadline) = (&raw const *sleep, now() + Duration::from_secs(5));
            assert!(futures::poll!(&mut sleep).is_pending());
            Timer.reset(&mut sleep, deadline);
            assert_eq!(std::ptr::addr_eq(before, &raw const *sleep), is_native);
            sleep.await;
            assert_eq!(now(), deadline);
        }
        Ok(())
    })
}

#[test]
fn connection_is_upgraded_to_a_websocket() -> Result {
    run_test(async |_| {
        let (client_io, server_io) = create_tcp_pair().await?;
        let service = service_fn(async |request: Request<Incoming>| {
            let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
            spawn(async {
                let stream = Io::new(hyper::upgrade::on(request).await.unwrap());
                let socket = WebSocketStream::from_raw_socket(stream, Role::Server, None).await;
                tungstenite::echo(socket).await.unwrap();
            });
            Response::builder()
                .status(StatusCode::SWITCHING_PROTOCOLS)
                .header("connection", "upgrade")
                .header("upgrade", "websocket")
                .header("sec-websocket-accept", accept)
                .body(String::new())
        });
        let server_io = Pin::new(SendWrapper::new(server_io));
        spawn(
            server::conn::http1::Builder::new()
                .serve_connection(server_io, service)
                .with_upgrades(),
        );
        tungstenite::check_echo(client_io).await
    })
}

#[test]
fn client_upgrade_keeps_bytes_that_arrived_with_the_response() -> Result {
    run_test(async |_| {
        let (client_io, mut server_io) = create_tcp_pair().await?;
        let (mut sender, connection) =
            client::conn::http1::handshake(Pin::new(SendWrapper::new(client_io))).await?;
        spawn(connection.with_upgrades());
        let response =
            sender.send_request(Request::get("/").header("upgrade", "echo").body(String::new())?);
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(0);
            server_io.read_exact(head.last_chunk_mut::<1>().unwrap()).await?;
        }
        server_io
            .write_all(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: echo\r\n\r\nping")
            .await?;
        server_io.shutdown(Shutdown::Write)?;

        let mut stream = Io::new(hyper::upgrade::on(response.await?).await?);
        let mut received = String::new();
        stream.read_to_string(&mut received).await?;
        stream.write_all(b"pong").await?;
        stream.close().await?;
        server_io.read_to_string(&mut received).await?;
        assert_eq!(received, "pingpong");
        Ok(())
    })
}

#[test]
fn graceful_shutdown_finishes_the_request_in_progress() -> Result {
    run_test(async |_| {
        for version in VERSIONS {
            let (client_io, server_io) = create_tcp_pair().await?;
            let (entered, mut entries) = mpsc::unbounded();
            let service = service_fn(move |_| {
                let (release, released) = oneshot::channel::<&str>();
                entered.unbounded_send(release).unwrap();
                async { create_text_response(released.await.unwrap()) }
            });
            let graceful = GracefulShutdown::new();
            let connection =
                auto::Builder::new(Executor).serve_connection(server_io, service).into_owned();
            let server = spawn(graceful.watch(connection));
            let mut client = Client::new(version, client_io).await?;
            let request_task = spawn(async move { (client.post("/", "").await, client) });

            let release = entries.next().await.unwrap();
            let shutdown = spawn(graceful.shutdown());
            sleep(Duration::from_millis(5)).await;
            assert!(!shutdown.is_finished());
            release.send("finished").unwrap();
            let (reply, mut client) = request_task.await?;
            assert_eq!(reply?, "finished");
            shutdown.await?;
            server.await?.unwrap();
            assert!(client.post("/", "").await.is_err());
        }
        Ok(())
    })
}

#[test]
#[cfg(target_os = "linux")]
fn every_loop_serves_from_its_own_listener_on_one_port() -> Result {
    run_test(async |_| {
        let shared = BindOptions::new().reuse_port(true);
        let first = TcpListener::bind_with("127.0.0.1:0", shared)?;
        let addr = first.local_addr()?;
        let pool =
            EventLoopPool::builder().name("core").threads(3).spawn(move |event_loop, _| {
                let listener = TcpListener::bind_with(addr, shared)?;
                event_loop.spawn(async move {
                    let service = service_fn(async |_| {
                        create_text_response(thread::current().name().unwrap())
                    });
                    while let Ok((stream, _)) = listener.accept().await {
                        spawn(
                            server::conn::http1::Builder::new().serve_connection(stream, service),
                        );
                    }
                });
                Ok(())
            })?;
        // Dropping is not enough: a child that another test is spawning holds it until exec.
        rustix::net::shutdown(&first, rustix::net::Shutdown::Read)?;

        let mut names = std::collections::BTreeSet::new();
        for _ in 0..100 {
            let stream = TcpStream::connect(addr).await?;
            names.insert(Client::new(Version::HTTP_11, stream).await?.post("/", "").await?);
        }
        assert_eq!(Vec::from_iter(names), ["core-0", "core-1", "core-2"]);
        Ok(pool.stop()?)
    })
}

#[test]
#[should_panic(expected = "poll_read returned 32769 for a buffer of 32768 bytes")]
fn stream_that_overstates_a_read_cannot_expose_uninitialised_memory() {
    struct OverreportingReader;
    impl AsyncRead for OverreportingReader {
        fn poll_read(
            self: Pin<&mut Self>,
            _: &mut Context<'_>,
            buf: &mut [u8],
        ) -> Poll<io::Result<usize>> {
            Poll::Ready(Ok(buf.len() + 1))
        }
    }

    let mut memory = Box::new_uninit_slice(MIB);
    let mut cx = Context::from_waker(std::task::Waker::noop());
    let _ = Read::poll_read(
        Pin::new(&mut Io::new(OverreportingReader)),
        &mut cx,
        ReadBuf::uninit(&mut memory).unfilled(),
    );
}
