//! Replies and input survive a half-close, a shutdown and a failed write.

use std::os::fd::OwnedFd;

use futures::future::{join, join_all};

use crate::support::*;

const CHUNK_BYTES: usize = 65_536;

/// Streams 100 chunks after a request.
#[derive(Default)]
struct Download {
    remaining_chunks: usize,
    cause: Rc<Cell<Option<CloseCause>>>,
}

impl Handler for Download {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        input.clear();
        self.remaining_chunks = 100;
        self.on_write_complete(conn)
    }

    fn on_write_complete(&mut self, conn: &Connection) -> io::Result<()> {
        let Some(remaining) = self.remaining_chunks.checked_sub(1) else { return Ok(()) };
        self.remaining_chunks = remaining;
        conn.send([7; CHUNK_BYTES])
    }

    fn on_close(&mut self, _: &Connection, cause: CloseCause) {
        self.cause.set(Some(cause));
    }
}

fn echo_from_task(conn: &Connection, input: &mut Buffer) -> io::Result<()> {
    let (conn, message) = (conn.clone(), input.split());
    handbell::spawn(async move {
        sleep(20 * MS).await;
        conn.send(message)
    });
    Ok(())
}

#[test]
fn stream_from_on_write_complete_survives_half_close_and_shutdown() {
    run_test(async {
        for half_closes in [true, false] {
            let cause = Rc::new(Cell::new(None));
            let slot = Rc::clone(&cause);
            let server = bind_loopback()
                .serve(move || Download { remaining_chunks: 0, cause: Rc::clone(&slot) })?;
            let mut peer = TcpStream::connect(server.local_addr()).await?;
            peer.write_all(b"GET").await?;
            if half_closes {
                peer.close().await?;
                assert_eq!(read_all(&peer).await?.len(), 6_553_600);
                server.shutdown(LONG_TIMEOUT).await?;
            } else {
                let (result, body) =
                    join(server.shutdown(LONG_TIMEOUT), async move { read_all(&peer).await }).await;
                assert_eq!(result.and(body)?.len(), 6_553_600);
            }
            assert_matches!(cause.take(), Some(cause) if cause.is_clean());
        }
        Ok(())
    });
}

#[test]
fn reply_from_a_task_or_a_thread_survives_half_close() {
    let repliers: [fn(&Connection, &mut Buffer) -> io::Result<()>; 3] = [
        echo_from_task,
        |conn, input| {
            let (conn, message) = (conn.remote(), input.split());
            std::thread::spawn(move || {
                std::thread::sleep(20 * MS);
                conn.send(message)
            });
            Ok(())
        },
        |conn, input| {
            let (conn, mut message) = (conn.remote(), input.split());
            std::thread::spawn(move || {
                std::thread::sleep(20 * MS);
                conn.queue_in_loop(move |conn| echo_from_task(conn, &mut message).unwrap())
            });
            Ok(())
        },
    ];
    run_test(async {
        for replier in repliers {
            let mut fixture = Fixture::new(replier);
            let (conn, mut peer) = fixture.connect().await;
            peer.write_all(b"ping").await?;
            peer.close().await?;
            assert_eq!(read_all(&peer).await?, b"ping");
            assert_matches!(conn.wait_for_cause().await, CloseCause::PeerClosed);
        }
        Ok(())
    });
}

#[test]
fn handles_from_on_connect_do_not_delay_the_close() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::new(echo);
        let ((conn, mut peer), start) = (fixture.connect().await, now());
        let _handles = (conn.clone(), conn.remote());
        assert_echoes(&peer).await;
        peer.close().await?;
        assert_matches!(conn.wait_for_cause().await, CloseCause::PeerClosed);
        assert!(now() - start < SECOND);
        Ok(())
    });
}

#[test]
fn reply_that_never_comes_ends_with_a_reset_at_the_close_timeout() {
    run_on_virtual_time(async {
        let handles = Rc::new(RefCell::new(Vec::new()));
        let mut fixture = Fixture::new(move |conn, _| {
            handles.borrow_mut().push(conn.clone());
            Ok(())
        });
        let ((conn, mut peer), start) = (fixture.connect().await, now());
        peer.write_all(b"ping").await?;
        peer.close().await?;
        assert_matches!(conn.wait_for_cause().await, CloseCause::CloseTimeout);
        assert_eq!(now() - start, SECOND * 30);
        assert_eq!(read_all(&peer).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
fn shutdown_delivers_pipelined_requests_to_a_paused_handler() {
    run_test(async {
        let mut fixture = Fixture::new(|conn, input| {
            let (conn, request) = (conn.clone(), input.split_to(1));
            conn.pause_reading();
            handbell::spawn(async move {
                sleep(MS).await;
                conn.send(request).map(|()| conn.resume_reading())
            });
            Ok(())
        });
        let (conn, mut peer) = fixture.connect().await;
        peer.write_all(b"abc").await?;
        conn.wait_for_call("message").await;
        peer.write_all(b"def").await?;
        let (result, replies) =
            join(fixture.server.shutdown(LONG_TIMEOUT), async move { read_all(&peer).await }).await;
        assert_eq!(result.and(replies)?, b"abcdef");
        Ok(())
    });
}

#[test]
fn paused_client_receives_all_jobs_from_a_server_that_has_closed() {
    // With `abort`, the first ack fails, and the jobs are delivered from a failed socket.
    let closers: [fn(&Connection); 2] = [Connection::close, Connection::abort];
    for close in closers {
        run_on_virtual_time(async {
            let (mut fixture, job_count) = (Fixture::new(ignore_input), Rc::new(Cell::new(0)));
            let count = Rc::clone(&job_count);
            let (factory, mut new_connections) = create_spy_factory(move |conn, input| {
                let (conn, _job) = (conn.clone(), input.split_to(4));
                conn.pause_reading();
                let delay = if count.replace(count.get() + 1) == 0 { 600 * MS } else { MS };
                handbell::spawn(async move {
                    sleep(delay).await;
                    let _ = conn.send("ack");
                    conn.resume_reading();
                });
                Ok(())
            });
            let _client = TcpClient::connect(fixture.server.local_addr(), factory);
            let (server_side, client_side) =
                (fixture.new_connections.next().await, new_connections.next().await);
            // The client pauses after the first batch, so the second stays in the kernel.
            for _ in 0..2 {
                server_side.send("job!".repeat(50))?;
                server_side.drained().await?;
            }
            close(&server_side);
            client_side.closed().await;
            assert_eq!(job_count.get(), 100);
            Ok(())
        });
    }
}

#[test]
fn handler_that_propagates_a_refused_send_still_receives_the_remaining_messages() {
    run_test(async {
        let (received, reported) = (Rc::new(RefCell::new(Vec::new())), collect_failures());
        let sink = Rc::clone(&received);
        let mut fixture = Fixture::new(move |conn, input| {
            while !input.is_empty() {
                sink.borrow_mut().push(input.get_u8());
                conn.send([0; 10_000])?;
            }
            Ok(())
        });
        let (conn, mut peer) = fixture.connect().await;
        peer.write_all(b"abcdef").await?;
        reset(peer);
        assert_matches!(conn.wait_for_cause().await, CloseCause::Io(_));
        assert_eq!((&received.take()[..], reported.borrow().len()), (&b"abcdef"[..], 0));
        Ok(())
    });
}

#[test]
fn input_received_during_a_pause_is_delivered_after_a_failed_heartbeat() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::new(ignore_input);
        for resumes in [true, false] {
            let (conn, mut peer) = fixture.connect().await;
            conn.pause_reading();
            peer.write_all(b"goodbye").await?;
            drop(peer);
            while conn.send("heartbeat").is_ok() {
                sleep(100 * MS).await;
            }
            sleep(SECOND).await;
            if resumes {
                conn.resume_reading();
            }
            assert_matches!(conn.wait_for_cause().await, CloseCause::Io(_));
            assert_eq!(*conn.record.input.borrow(), if resumes { &b"goodbye"[..] } else { b"" });
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn reply_to_a_peer_that_has_fully_closed_is_not_a_clean_close() {
    run_test(async {
        let mut fixture = Fixture::new(echo_from_task);
        let (conn, mut peer) = fixture.connect().await;
        peer.write_all(b"x").await?;
        drop(peer);
        assert_matches!(conn.wait_for_cause().await, CloseCause::Io(_));
        Ok(())
    });
}

#[test]
fn close_survives_the_drop_of_its_client() {
    run_test(async {
        let listener = handbell::net::TcpListener::bind("127.0.0.1:0")?;
        let client = TcpClient::connect(listener.local_addr()?, || Echo);
        let (peer, conn) = (listener.accept().await?.0, client.connected().await?);
        conn.send(generate_pattern(FLOOD_BYTES))?;
        conn.close();
        drop((client, conn));
        assert!(read_all(&peer).await? == generate_pattern(FLOOD_BYTES));
        Ok(())
    });
}

#[test]
fn close_lingers_until_the_peer_has_been_silent_for_5_s() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::with(bind_loopback().close_timeout(Duration::MAX), ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        conn.close_within(Duration::MAX);
        for _ in 0..3 {
            sleep(SECOND * 4).await;
            peer.write_all(b"late").await?;
        }
        let last_input_at = now();
        assert_matches!(conn.wait_for_cause().await, CloseCause::Closed);
        assert_eq!(now() - last_input_at, SECOND * 5);
        assert_eq!(read_all(&peer).await?, b"");
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn peer_sees_every_kind_of_close_while_a_duplicate_fd_exists() {
    run_test(async {
        for kind in ["eof", "abort", "drop"] {
            let mut fixture = Fixture::new(ignore_input);
            let (conn, mut peer) = fixture.connect().await;
            let _duplicate: OwnedFd = conn.with_socket(|fd| fd.try_clone_to_owned())?;
            match kind {
                "eof" => peer.close().await?,
                "abort" => conn.abort(),
                _ => drop(fixture.server),
            }
            let expected =
                if kind == "abort" { Err(ErrorKind::ConnectionReset) } else { Ok(vec![]) };
            assert_eq!(read_all(&peer).await.map_err(|error| error.kind()), expected);
        }
        Ok(())
    });
}

#[test]
fn shutdown_serves_the_accept_queue() {
    run_test(async {
        for thread_count in [0, 2] {
            let server = match thread_count {
                0 => bind_loopback().serve(|| Echo)?,
                _ => bind_loopback().threads(thread_count).serve(|| Echo)?,
            };
            // More clients than the workers' backlogs hold. The loop does not run meanwhile.
            let peers = Vec::from_iter((0..100).map(|_| {
                let mut peer = std::net::TcpStream::connect(server.local_addr()).unwrap();
                io::Write::write_all(&mut peer, b"ping").unwrap();
                TcpStream::from_std(peer).unwrap()
            }));
            let shutdown = server.shutdown(LONG_TIMEOUT);
            let replies = join_all(
                peers.into_iter().map(|peer| async move { read_all(&peer).await.unwrap() }),
            );
            let (result, replies) = join(shutdown, replies).await;
            assert_eq!(replies, [b"ping"; 100]);
            result?;
        }
        Ok(())
    });
}

#[test]
fn paused_input_is_delivered_or_reported_after_both_halves_have_closed() {
    run_test(async {
        for resumes in [true, false] {
            let close_timeout = if resumes { LONG_TIMEOUT } else { 100 * MS };
            let mut fixture =
                Fixture::with(bind_loopback().close_timeout(close_timeout), ignore_input);
            let (conn, mut peer) = fixture.connect().await;
            peer.write_all(b"jobs").await?;
            conn.wait_for_call("message").await;
            conn.pause_reading();
            conn.shutdown();
            conn.close_after_replies();
            assert_eq!(read_all(&peer).await?, b"");
            drop(peer);
            if resumes {
                assert!(count_idle_iterations().await < 20);
                conn.resume_reading();
                assert!(conn.wait_for_cause().await.is_clean());
                assert_eq!(conn.count_calls("message"), 2);
            } else {
                assert_matches!(conn.wait_for_cause().await, CloseCause::CloseTimeout);
            }
        }
        Ok(())
    });
}
