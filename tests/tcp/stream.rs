//! `serve_async` and `Stream`.

use std::pin::pin;

use futures::channel::mpsc;
use futures::future::{Either, join, select};
use futures::{AsyncBufReadExt, FutureExt, StreamExt};

use crate::support::*;

/// Returns the server, and the two ends of a connection whose task has given its stream away.
async fn connect_stream(builder: ServerBuilder) -> io::Result<(TcpServer, Stream, TcpStream)> {
    let (sender, mut streams) = mpsc::unbounded();
    let server = builder.serve_async(move |stream| {
        std::future::ready(sender.unbounded_send(stream).map_err(|_| ErrorKind::Other.into()))
    })?;
    let peer = TcpStream::connect(server.local_addr()).await?;
    let stream = streams.next().await.unwrap();
    configure_sockets(stream.connection(), &peer)?;
    Ok((server, stream, peer))
}

#[test]
fn half_closed_flood_is_echoed_on_this_loop_and_on_threads() {
    run_test(async {
        let data = generate_pattern(FLOOD_BYTES);
        for server in [
            bind_loopback().serve_async(echo_stream)?,
            bind_loopback().threads(2).serve_async(echo_stream)?,
        ] {
            let peer = TcpStream::connect(server.local_addr()).await?;
            let write = async {
                (&peer).write_all(&data).await?;
                (&peer).close().await
            };
            let (written, echoed) = join(write, read_all(&peer)).await;
            assert!(written.and(echoed)? == data);
            server.shutdown(LONG_TIMEOUT).await?;
        }
        Ok(())
    });
}

#[test]
fn write_waits_above_the_high_water_mark_and_drop_delivers_the_rest() {
    run_test(async {
        let (_server, mut stream, peer) = connect_stream(bind_loopback()).await?;
        let (conn, data) = (stream.connection().clone(), generate_pattern(2 * FLOOD_BYTES));
        let write = async { stream.write_all(&data).await.map(|()| drop(stream)) };
        let read = async {
            wait_until(|| conn.queued_bytes() > 1 << 20).await;
            assert!(count_idle_iterations().await < 50);
            assert!(conn.queued_bytes() <= (1 << 20) + (256 << 10));
            read_all(&peer).await
        };
        let (written, received) = join(write, read).await;
        assert!(written.and(received)? == data);
        Ok(())
    });
}

#[test]
fn stream_that_is_not_read_does_not_spin_or_buffer() {
    run_test(async {
        let (server, mut stream, mut peer) = connect_stream(bind_loopback()).await?;
        for _ in 0..3 {
            peer.write_all(b"line\n").await?;
            assert!(count_idle_iterations().await < 10);
        }
        assert_eq!(server.buffered_bytes(), 0);
        let mut lines = String::new();
        for _ in 0..3 {
            stream.read_line(&mut lines).await?;
        }
        let (read, written) = join(stream.read_line(&mut lines), peer.write_all(b"last\n")).await;
        assert_eq!((written.and(read)?, &*lines), (5, "line\nline\nline\nlast\n"));
        Ok(())
    });
}

#[test]
fn close_shuts_down_only_the_write_half() {
    run_test(async {
        let (_server, mut stream, mut peer) = connect_stream(bind_loopback()).await?;
        stream.write_all(b"a").await?;
        stream.connection().send("b")?;
        stream.close().await?;
        assert_eq!(stream.write(b"c").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(read_all(&peer).await?, b"ab");
        peer.write_all(b"reply").await?;
        drop(peer);
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await?;
        stream.connection().closed().await;
        assert_eq!((&*reply, stream.read(&mut [0]).await?), ("reply", 0));
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn reset_is_an_error_after_the_received_input() {
    run_test(async {
        let (_server, mut stream, mut peer) = connect_stream(bind_loopback()).await?;
        peer.write_all(b"goodbye").await?;
        reset(peer);
        assert!(stream.write_all(&generate_pattern(FLOOD_BYTES)).await.is_err());
        let mut input = Vec::new();
        assert_eq!(
            stream.read_to_end(&mut input).await.unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        assert_eq!(input, b"goodbye");
        Ok(())
    });
}

#[test]
fn error_and_panic_are_reported_but_a_peer_reset_is_not() {
    run_test(async {
        let reported = collect_failures();
        let server = bind_loopback().serve_async(async |mut stream: Stream| {
            stream.write_all(b"hello").await?;
            match stream.fill_buf().await? {
                b"error" => Err(io::Error::other("test error")),
                _ => panic!("test panic"),
            }
        })?;
        for request in ["reset", "error", "panic"] {
            let mut peer = TcpStream::connect(server.local_addr()).await?;
            assert_receives(&peer, "hello").await;
            if request == "reset" {
                reset(peer);
            } else {
                peer.write_all(request.as_bytes()).await?;
                assert_reset(&peer).await;
            }
        }
        server.shutdown(LONG_TIMEOUT).await?;
        let messages = Vec::from_iter(reported.take().iter().map(ToString::to_string));
        assert_matches!(&messages[..], [a, b] if a.ends_with("test error") && b.ends_with("test panic"));
        Ok(())
    });
}

#[test]
fn shutdown_notifies_tasks_and_cancels_those_that_remain() {
    run_on_virtual_time(async {
        let token = Rc::new(());
        let shared = Rc::clone(&token);
        let server = bind_loopback().serve_async(move |mut stream| {
            let token = Rc::clone(&shared);
            async move {
                let (_token, shutdown) = (token, pin!(stream.wait_for_shutdown()));
                match select(shutdown, stream.read(&mut [0])).await {
                    Either::Left(_) => assert!(stream.wait_for_shutdown().now_or_never().is_some()),
                    Either::Right(_) => std::future::pending().await,
                }
                stream.write_all(b"bye").await
            }
        })?;
        let (polite, mut stuck) = (
            TcpStream::connect(server.local_addr()).await?,
            TcpStream::connect(server.local_addr()).await?,
        );
        stuck.write_all(b"?").await?;
        sleep(SECOND).await;
        let error = server.shutdown(SECOND * 2).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::TimedOut && error.to_string().ends_with(": 1"),
            "{error}"
        );
        assert_eq!(read_all(&polite).await?, b"bye");
        assert_eq!(read_all(&stuck).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(Rc::strong_count(&token), 1);
        Ok(())
    });
}

#[test]
fn dropping_the_server_cancels_its_tasks() {
    run_test(async {
        let server = bind_loopback().serve_async(echo_stream)?;
        let peer = TcpStream::connect(server.local_addr()).await?;
        assert_echoes(&peer).await;
        drop(server);
        yield_times(3).await;
        assert_eq!(EventLoop::with_current(EventLoop::stats).tasks, 0);
        assert_eq!(read_all(&peer).await?, b"");
        Ok(())
    });
}

#[test]
fn dropping_the_server_during_a_reply_resets_the_connection() {
    run_test(async {
        let server = bind_loopback().serve_async(async |mut stream: Stream| {
            stream.write_all(b"partial").await?;
            std::future::pending().await
        })?;
        let peer = TcpStream::connect(server.local_addr()).await?;
        assert_receives(&peer, "partial").await;
        drop(server);
        assert_reset(&peer).await;
        Ok(())
    });
}

#[test]
fn dropping_a_threaded_server_resets_only_the_connections_that_are_replying() {
    async fn serve(mut stream: Stream) -> io::Result<()> {
        stream.write_all(b"prompt").await?;
        stream.read_exact(&mut [0]).await?;
        stream.write_all(b"partial").await?;
        std::future::pending().await
    }
    for is_stream_moved in [false, true] {
        run_test(async move {
            let server = bind_loopback().threads(1).serve_async(move |stream| async move {
                if !is_stream_moved {
                    return serve(stream).await;
                }
                handbell::spawn(serve(stream));
                Ok(())
            })?;
            let idle_peer = TcpStream::connect(server.local_addr()).await?;
            let mut peer = TcpStream::connect(server.local_addr()).await?;
            peer.write_all(b"?").await?;
            assert_receives(&idle_peer, "prompt").await;
            assert_receives(&peer, "promptpartial").await;
            drop(server);
            assert_reset(&peer).await;
            assert_eq!(read_all(&idle_peer).await?, b"");
            Ok(())
        });
    }
}

#[test]
fn task_that_writes_endlessly_to_a_fast_reader_yields() {
    run_test(async {
        for len in [1, 20_000] {
            let server = bind_loopback().serve_async(move |mut stream| async move {
                loop {
                    stream.write_all(&vec![0; len]).await?;
                }
            })?;
            let mut peer = std::net::TcpStream::connect(server.local_addr())?;
            let reader = std::thread::spawn(move || drop(io::copy(&mut peer, &mut io::sink())));
            // The watchdog fails the test if the task never yields.
            wait_until(|| server.connection_count() == 1).await;
            yield_times(20).await;
            assert_eq!(server.connection_count(), 1);
            drop(server);
            reader.join().unwrap();
        }
        Ok(())
    });
}

#[test]
fn broken_pipe_from_another_socket_is_a_failure_of_the_task() {
    run_test(async {
        let failures = collect_failures();
        let server = bind_loopback().serve_async(async |mut stream| {
            stream.write_all(b"partial").await?;
            Err(ErrorKind::BrokenPipe.into())
        })?;
        let peer = TcpStream::connect(server.local_addr()).await?;
        assert_receives(&peer, "partial").await;
        assert_reset(&peer).await;
        yield_times(3).await;
        assert_eq!(failures.borrow().len(), 1);
        Ok(())
    });
}

#[test]
fn send_refused_after_an_explicit_close_is_not_a_failure_of_the_task() {
    run_test(async {
        let failures = collect_failures();
        let server = bind_loopback().serve_async(async |mut stream| {
            stream.connection().close();
            stream.write_all(b"late").await
        })?;
        let peer = TcpStream::connect(server.local_addr()).await?;
        assert_eq!(read_all(&peer).await?, b"");
        yield_times(3).await;
        assert_eq!(failures.borrow().len(), 0);
        Ok(())
    });
}

#[test]
fn paused_stream_on_a_closed_unix_socket_does_not_spin_and_keeps_its_input() {
    run_test(async {
        let path = std::env::temp_dir().join(format!("handbell-{}-hup.sock", std::process::id()));
        let (sender, mut streams) = mpsc::unbounded();
        let _server = UnixServer::bind(&path)?.serve_async(move |stream| {
            std::future::ready(sender.unbounded_send(stream).map_err(|_| ErrorKind::Other.into()))
        })?;
        let mut peer = handbell::net::UnixStream::connect(&path).await?;
        let mut stream = streams.next().await.unwrap();
        stream.connection().pause_reading();
        peer.write_all(b"goodbye").await?;
        drop(peer);
        assert!(count_idle_iterations().await < 20);
        stream.connection().resume_reading();
        let mut received = String::new();
        stream.read_to_string(&mut received).await?;
        assert_eq!(received, "goodbye");
        Ok(())
    });
}

#[test]
fn read_after_the_shutdown_notification_does_not_wait_for_an_event() {
    run_test(async {
        let (server, mut stream, mut peer) = connect_stream(bind_loopback()).await?;
        let shutdown = server.shutdown(LONG_TIMEOUT);
        stream.wait_for_shutdown().await;
        peer.write_all(b"request").await?;
        // This blocks the loop, so that it cannot poll.
        let has_input = |fd: std::os::fd::BorrowedFd<'_>| Ok(rustix::io::ioctl_fionread(fd)? > 0);
        while !stream.connection().with_socket(has_input)? {}
        assert_eq!(stream.read(&mut [0; 16]).now_or_never().transpose()?, Some(7));
        drop((stream, peer));
        shutdown.await
    });
}
