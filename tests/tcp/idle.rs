//! The idle timeout closes only a peer that made no progress while it could.

use futures::future::join_all;

use crate::support::*;

#[test]
#[cfg(target_os = "linux")]
fn slow_download_from_the_kernel_send_queue_is_not_idle() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::with(bind_loopback().idle_timeout(SECOND), echo);
        let ((conn, mut peer), data) = (fixture.connect().await, generate_pattern(2 << 20));
        conn.send(&data)?;
        for (index, chunk) in data.chunks(16 << 10).enumerate() {
            // The kernel's timers run on real time.
            let hold = EventLoop::with_current(EventLoop::hold_clock);
            assert_receives(&peer, chunk).await;
            drop(hold);
            sleep(20 * MS).await;
            if index == 75 {
                peer.write_all(b"ping").await?;
            }
        }
        assert_receives(&peer, "ping").await;
        assert_matches!(conn.wait_for_cause().await, CloseCause::IdleTimeout);
        Ok(())
    });
}

#[test]
fn time_does_not_count_while_reading_is_paused() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::with(bind_loopback().idle_timeout(400 * MS), |conn, input| {
            let (conn, request) = (conn.clone(), input.split());
            conn.pause_reading();
            handbell::spawn(async move {
                sleep(900 * MS).await;
                conn.send(request).map(|()| conn.resume_reading())
            });
            Ok(())
        });
        let (conn, mut peer) = fixture.connect().await;
        for request in ["a", "b", "c"] {
            peer.write_all(request.as_bytes()).await?;
            sleep(100 * MS).await;
        }
        assert_receives(&peer, "abc").await;
        assert_matches!(conn.wait_for_cause().await, CloseCause::IdleTimeout);
        Ok(())
    });
}

#[test]
fn stalled_peer_is_idle_even_while_reading_is_paused() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::with(bind_loopback().idle_timeout(SECOND), ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        conn.pause_reading();
        peer.write_all(b"unread").await?;
        conn.send(generate_pattern(FLOOD_BYTES))?;
        assert_matches!(conn.wait_for_cause().await, CloseCause::IdleTimeout);
        Ok(())
    });
}

#[test]
fn input_that_arrives_while_the_loop_is_blocked_counts_as_progress() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::with(bind_loopback().idle_timeout(SECOND), echo);
        let pairs = Rc::new([fixture.connect().await, fixture.connect().await]);
        let shared = Rc::clone(&pairs);
        pairs[1].0.pause_reading();
        // A channel's callback runs after the poll and before the timers.
        let (reader, mut writer) = io::pipe()?;
        io::Write::write_all(&mut writer, b"x")?;
        EventLoop::with_current(|event_loop| {
            event_loop.watch(reader, handbell::Interest::READABLE, move |event_loop, channel| {
                for (conn, peer) in &*shared {
                    conn.resume_reading();
                    rustix::io::write(peer, b"ping")?;
                }
                event_loop.advance(2 * SECOND);
                channel.close();
                Ok(())
            })
        })?;
        join_all(pairs.iter().map(|(_, peer)| assert_receives(peer, "ping"))).await;
        assert!(pairs.iter().all(|(conn, _)| conn.is_open()));
        Ok(())
    });
}

#[test]
fn stream_is_idle_only_while_its_task_reads() {
    run_on_virtual_time(async {
        let (sender, mut errors) = futures::channel::mpsc::unbounded();
        let server = bind_loopback().idle_timeout(400 * MS).serve_async(move |mut stream| {
            let sender = sender.clone();
            async move {
                stream.read_exact(&mut [0]).await?;
                sleep(900 * MS).await;
                stream.write_all(b"reply").await?;
                sender
                    .unbounded_send(stream.read(&mut [0]).await.unwrap_err().kind())
                    .map_err(io::Error::other)
            }
        })?;
        let mut peer = TcpStream::connect(server.local_addr()).await?;
        peer.write_all(b"?").await?;
        assert_eq!(read_all(&peer).await?, b"reply");
        assert_eq!(futures::StreamExt::next(&mut errors).await, Some(ErrorKind::TimedOut));
        Ok(())
    });
}
