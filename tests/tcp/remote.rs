//! `RemoteConnection`.

use std::thread;

use crate::support::*;

#[test]
fn accepted_sends_precede_the_fin_and_later_ones_are_errors() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        for _ in 0..20 {
            let (conn, peer) = fixture.connect().await;
            let remote = conn.remote();
            let sender = thread::spawn(move || {
                let accepted =
                    (0..1_000_000_u32).take_while(|n| remote.send(n.to_be_bytes()).is_ok());
                (accepted.flat_map(u32::to_be_bytes).collect::<Vec<_>>(), remote)
            });
            assert_receives(&peer, [0; 4]).await;
            conn.shutdown();
            let received = read_all(&peer).await?;
            let (accepted, remote) = sender.join().unwrap();
            assert!(received == accepted[4..]);
            assert_eq!(remote.send("late").unwrap_err().kind(), ErrorKind::BrokenPipe);
        }
        Ok(())
    });
}

#[test]
fn sends_through_both_handles_keep_their_order() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, peer) = fixture.connect().await;
        let remote = conn.remote();
        conn.send("1")?;
        thread::scope(|scope| {
            scope.spawn(|| remote.send_file(create_temp_file(b"2"), ..)).join().unwrap()
        })?;
        conn.send("3")?;
        thread::scope(|scope| {
            scope.spawn(|| remote.send_bytes("4").map(|()| remote.close())).join().unwrap()
        })?;
        assert!(conn.send("5").is_err() && !remote.is_open());
        assert_eq!(read_all(&peer).await?, b"1234");
        Ok(())
    });
}

#[test]
fn sends_that_have_not_reached_the_loop_count_towards_the_limit() {
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().output_limit(10_000), ignore_input);
        let (conn, _peer) = fixture.connect().await;
        let remote = conn.remote();
        let flood =
            thread::spawn(move || (0..1000).take_while(|_| remote.send([0; 1000]).is_ok()).count());
        // The largest send does not count.
        assert_eq!(flood.join().unwrap(), 12);
        assert_matches!(conn.wait_for_cause().await, CloseCause::OutputLimit(10_000));
        Ok(())
    });
}

#[test]
fn drained_applies_back_pressure_to_a_thread() {
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().output_limit(0), ignore_input);
        let (conn, peer) = fixture.connect().await;
        let remote = conn.remote();
        let producer = thread::spawn(move || {
            for chunk in generate_pattern(FLOOD_BYTES).chunks(1 << 20) {
                remote.send(chunk)?;
                futures::executor::block_on(remote.drained())?;
                assert_eq!(remote.queued_bytes(), 0);
            }
            Ok(remote.queue_in_loop(Connection::close)?)
        });
        assert!(read_all(&peer).await? == generate_pattern(FLOOD_BYTES));
        producer.join().unwrap()
    });
}

#[test]
fn thread_can_abort() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, _peer) = fixture.connect().await;
        let remote = conn.remote();
        assert_eq!((remote.id(), remote.peer_addr()), (conn.id(), conn.peer_addr()));
        thread::spawn(move || remote.abort());
        assert_matches!(conn.wait_for_cause().await, CloseCause::Aborted);
        Ok(())
    });
}

#[test]
fn calls_sends_and_close_from_one_thread_take_effect_in_order() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, peer) = fixture.connect().await;
        let remote = conn.remote();
        let commands = move || {
            remote.send("1")?;
            remote.queue_in_loop(|conn| conn.send("2").unwrap())?;
            remote.send("3")?;
            remote.queue_in_loop(|conn| conn.send("4").unwrap())?;
            remote.close();
            io::Result::Ok(())
        };
        thread::spawn(commands).join().unwrap()?;
        assert_eq!(read_all(&peer).await?, b"1234");
        Ok(())
    });
}

#[test]
fn cancelled_drained_leaves_nothing_and_succeeds_after_a_clean_close() {
    use futures::FutureExt;
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, peer) = fixture.connect().await;
        let remote = conn.remote();
        conn.send(generate_pattern(FLOOD_BYTES))?;
        yield_now().await;
        let heap_before = crate::common::get_live_bytes();
        for _ in 0..20_000 {
            assert!(remote.drained().now_or_never().is_none());
            yield_now().await;
        }
        assert_eq!(EventLoop::with_current(EventLoop::stats).tasks, 0);
        assert!(crate::common::get_live_bytes() - heap_before < 10_000);
        conn.close();
        read_all(&peer).await.map(|_| drop(peer))?;
        assert!(conn.wait_for_cause().await.is_clean());
        remote.drained().await.and(conn.remote().drained().await)
    });
}

#[test]
fn drained_reports_output_lost_to_a_reset() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, peer) = fixture.connect().await;
        let remote = conn.remote();
        remote.send(generate_pattern(FLOOD_BYTES))?;
        let (drained, ()) = futures::join!(remote.drained(), async { reset(peer) });
        assert_eq!(drained.unwrap_err().kind(), ErrorKind::BrokenPipe);
        Ok(())
    });
}
