//! Closing, resetting and dropping connections.

use futures::future::join;

use crate::common::{count_open_fds, run_in_subprocess};
use crate::support::*;

#[test]
fn eof_delivers_queued_output_first() {
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().high_water_mark(usize::MAX), ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        conn.send(generate_pattern(FLOOD_BYTES))?;
        peer.close().await?;
        conn.wait_for_call("eof").await;
        assert!(conn.queued_bytes() > 0);
        assert!(read_all(&peer).await? == generate_pattern(FLOOD_BYTES));
        assert_matches!(conn.wait_for_cause().await, CloseCause::PeerClosed);
        Ok(())
    });
}

#[test]
fn handler_can_keep_write_half_open_after_eof() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        conn.record.stay_open.set(true);
        peer.close().await?;
        conn.wait_for_call("eof").await;
        assert!(count_idle_iterations().await < 10);
        conn.send("late")?;
        conn.shutdown();
        assert_eq!(read_all(&peer).await?, b"late");
        assert!(conn.wait_for_cause().await.is_clean());
        assert_eq!(conn.count_calls("eof"), 1);
        Ok(())
    });
}

#[test]
fn shutdown_sends_fin_after_output_and_keeps_reading() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        conn.send(generate_pattern(FLOOD_BYTES))?;
        conn.shutdown();
        assert_eq!(conn.send("late").unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert!(read_all(&peer).await? == generate_pattern(FLOOD_BYTES));
        peer.write_all(b"bye").await?;
        peer.close().await?;
        assert_matches!(conn.wait_for_cause().await, CloseCause::Closed);
        assert_eq!(*conn.record.input.borrow(), b"bye");
        Ok(())
    });
}

#[test]
fn close_delivers_everything_to_a_peer_that_is_still_sending() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, peer) = fixture.connect().await;
        conn.send(generate_pattern(FLOOD_BYTES))?;
        conn.pause_reading();
        conn.close();
        (&peer).write_all(&vec![0; FLOOD_BYTES]).await?;
        let (_, received) = join((&peer).write_all(&vec![0; FLOOD_BYTES]), read_all(&peer)).await;
        assert!(received? == generate_pattern(FLOOD_BYTES));
        drop(peer);
        assert_matches!(conn.wait_for_cause().await, CloseCause::Closed);
        assert_eq!(conn.count_calls("message"), 0);
        Ok(())
    });
}

#[test]
fn close_times_out_on_a_stalled_peer() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((conn, peer), start) = (fixture.connect().await, now());
        conn.send(generate_pattern(FLOOD_BYTES))?;
        conn.close();
        assert_matches!(conn.wait_for_cause().await, CloseCause::CloseTimeout);
        // The kernel may take a little more meanwhile, which restarts the timeout.
        assert!((30..120).contains(&(now() - start).as_secs()), "{:?}", now() - start);
        assert_eq!(read_all(&peer).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn reset_ends_a_close_that_waits_for_an_acknowledgement() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        // More than the peer's receive buffer holds, so the rest stays in the kernel's send queue.
        conn.send(vec![0; 300 << 10])?;
        peer.close().await?;
        conn.wait_for_call("eof").await;
        sleep(SECOND).await;
        reset(peer);
        assert_matches!(conn.wait_for_cause().await, CloseCause::Io(_));
        Ok(())
    });
}

#[test]
fn close_waits_for_a_slow_peer_but_close_within_does_not() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((unlimited, a), (limited, b)) = (fixture.connect().await, fixture.connect().await);
        let data = Bytes::from(generate_pattern(4 * FLOOD_BYTES));
        [&unlimited, &limited].iter().try_for_each(|conn| conn.send_bytes(data.clone()))?;
        unlimited.close();
        limited.close_within(SECOND * 50);
        for (n, chunk) in data.chunks(FLOOD_BYTES / 2).enumerate() {
            assert_eq!(limited.is_closed(), n >= 3);
            let hold = EventLoop::with_current(EventLoop::hold_clock);
            for peer in [&a, &b].into_iter().take(if n < 3 { 2 } else { 1 }) {
                assert_receives(peer, chunk).await;
            }
            drop(hold);
            sleep(SECOND * 20).await;
        }
        drop(a);
        assert_matches!(unlimited.wait_for_cause().await, CloseCause::Closed);
        assert_matches!(limited.wait_for_cause().await, CloseCause::CloseTimeout);
        Ok(())
    });
}

#[test]
fn abort_resets_at_once_and_on_close_comes_after_the_running_handler() {
    run_test(async {
        let mut fixture = Fixture::new(|conn, _| {
            conn.send("never")?;
            conn.abort();
            assert!(conn.is_closed());
            conn.send("nor this")
        });
        let (reported, (conn, mut peer)) = (collect_failures(), fixture.connect().await);
        peer.write_all(b"ping").await?;
        assert_eq!(read_all(&peer).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_matches!(conn.wait_for_cause().await, CloseCause::Aborted);
        assert!(reported.borrow().is_empty());
        Ok(())
    });
}

#[test]
fn peer_reset_calls_on_close_once_and_closes_the_fd() {
    run_in_subprocess(|| {
        run_test(async {
            let mut fixture = Fixture::new(ignore_input);
            let before = count_open_fds();
            for queued in [0, FLOOD_BYTES] {
                let (conn, peer) = fixture.connect().await;
                conn.send(vec![0; queued])?;
                yield_times(3).await;
                reset(peer);
                assert_matches!(conn.wait_for_cause().await, CloseCause::Io(error) if error.kind() == ErrorKind::ConnectionReset);
                assert_eq!(count_open_fds(), before);
                assert_eq!(conn.send("late").unwrap_err().kind(), ErrorKind::BrokenPipe);
            }
            Ok(())
        });
    });
}

#[test]
#[cfg(not(mio_unsupported_force_poll_poll))]
fn reset_is_detected_while_reading_is_paused() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, peer) = fixture.connect().await;
        conn.pause_reading();
        yield_times(5).await;
        reset(peer);
        assert_matches!(conn.wait_for_cause().await, CloseCause::Io(_));
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn received_input_is_delivered_after_a_write_fails() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        peer.write_all(b"too large").await?;
        reset(peer);
        let _ = conn.send(generate_pattern(FLOOD_BYTES));
        assert_matches!(conn.wait_for_cause().await, CloseCause::Io(_));
        assert_eq!(*conn.record.input.borrow(), b"too large");
        Ok(())
    });
}

#[test]
fn quitting_from_on_close_releases_everything() {
    struct QuitOnClose(#[expect(dead_code, reason = "it is only held")] Rc<()>, Option<Connection>);
    impl Handler for QuitOnClose {
        fn on_message(&mut self, conn: &Connection, _: &mut Buffer) -> io::Result<()> {
            self.1.insert(conn.clone()).close();
            Ok(())
        }
        fn on_close(&mut self, _: &Connection, _: CloseCause) {
            EventLoop::with_current(EventLoop::quit);
        }
    }
    run_in_subprocess(|| {
        let (before, token) = (count_open_fds(), Rc::new(()));
        let (event_loop, held) = (EventLoop::new().unwrap(), Rc::clone(&token));
        let server = bind_loopback()
            .idle_timeout(LONG_TIMEOUT)
            .serve(move || QuitOnClose(Rc::clone(&held), None))
            .unwrap();
        io::Write::write_all(&mut std::net::TcpStream::connect(server.local_addr()).unwrap(), b"x")
            .unwrap();
        event_loop.run().unwrap();
        assert_eq!((Rc::strong_count(&token), server.connection_count()), (2, 0));
        drop(server);
        let stats = event_loop.stats();
        assert_eq!((stats.channels, stats.timers), (0, 0));
        drop(event_loop);
        assert_eq!((Rc::strong_count(&token), count_open_fds()), (1, before));
    });
}

#[test]
fn dropping_the_loop_sends_what_was_accepted_and_calls_on_close() {
    let event_loop = EventLoop::new().unwrap();
    let mut fixture = Fixture::new(ignore_input);
    let mut peer = std::net::TcpStream::connect(fixture.server.local_addr()).unwrap();
    let conn = event_loop.block_on(fixture.new_connections.next());
    conn.send("local ").unwrap();
    conn.remote().send("remote").unwrap();
    drop(event_loop);
    assert_eq!(io::read_to_string(&mut peer).unwrap(), "local remote");
    assert!(conn.send("late").is_err() && conn.remote().send("late").is_err());
    conn.close_within(SECOND);
    conn.abort();
    assert_matches!(handbell::block_on(conn.wait_for_cause()), CloseCause::Dropped);
}
