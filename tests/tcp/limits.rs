//! Limits count the memory and the fds that are really held.

use std::sync::Arc;

use futures::future::join_all;

use crate::common::{count_open_fds, get_live_bytes, run_in_subprocess};
use crate::support::*;

/// Fills the kernel's buffers, so that further output stays in the queue.
async fn stall(conn: &Connection) -> io::Result<()> {
    set_send_buffer_size(conn, 4096)?;
    conn.send(vec![0; 512 << 10])?;
    yield_times(2).await;
    Ok(())
}

#[test]
fn largest_send_does_not_count_toward_the_output_limit() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((conn, peer), body) = (fixture.connect().await, Bytes::from(vec![1; 80 << 20]));
        conn.send_bytes(body.clone())?;
        conn.send("\r\n")?;
        assert_receives(&peer, &body).await;
        assert_receives(&peer, "\r\n").await;

        conn.send_bytes(body.clone())?;
        conn.send_bytes(body)?;
        let error = conn.send("more").unwrap_err();
        assert!(error.to_string().ends_with("output_limit=67108864 bytes"), "{error}");
        assert_matches!(conn.wait_for_cause().await, CloseCause::OutputLimit(0x400_0000));
        Ok(())
    });
}

#[test]
fn memory_limit_closes_the_largest_holders_and_serves_the_rest() {
    const LIMIT: usize = 16 << 20;
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().memory_limit(LIMIT), ignore_input);
        let (small, mut small_peer) = fixture.connect().await;
        small_peer.write_all(&[0; 100_000]).await?;
        let (data, mut pairs) = (vec![0; 3 << 20], Vec::new());
        let heap_before = get_live_bytes();
        for _ in 0..30 {
            let (conn, mut peer) = fixture.connect().await;
            let _ = peer.write_all(&data).await;
            pairs.push((conn, peer));
            assert!(get_live_bytes() - heap_before < (LIMIT + LIMIT / 4) as isize);
        }
        // The kernel may still hold the input that exceeds the limit.
        wait_until(|| pairs.iter().any(|(conn, _)| conn.is_closed())).await;
        assert!(small.is_open() && pairs.iter().any(|(conn, _)| conn.is_open()));
        let (evicted, _) = pairs.iter().find(|(conn, _)| conn.is_closed()).unwrap();
        let cause = evicted.wait_for_cause().await;
        assert_eq!(cause.to_string(), "the server's buffers exceeded memory_limit=16777216 bytes");
        drop((pairs, small_peer));
        wait_until(|| fixture.server.connection_count() == 0).await;
        assert_eq!(fixture.server.buffered_bytes(), 0);
        Ok(())
    });
}

#[test]
fn memory_limit_evicts_the_largest_holder_on_another_thread() {
    /// Queues as many MiB as the request's byte says.
    struct Generator;
    impl Handler for Generator {
        fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
            set_send_buffer_size(conn, 1 << 20)?;
            conn.send(vec![0; usize::from(input.get_u8()) << 20])
        }
    }
    run_test(async {
        let server = bind_loopback().memory_limit(48 << 20).threads(2).serve(|| Generator)?;
        let (mut large, mut small) = (
            TcpStream::connect(server.local_addr()).await?,
            TcpStream::connect(server.local_addr()).await?,
        );
        large.write_all(&[44]).await?;
        wait_until(|| server.buffered_bytes() > 0).await;
        small.write_all(&[24]).await?;
        wait_until(|| server.connection_count() == 1).await;
        assert_receives(&small, vec![0; 24 << 20]).await;
        assert_eq!(read_all(&large).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
fn bytes_shared_by_many_connections_count_once() {
    run_test(async {
        let mut fixture =
            Fixture::with(bind_loopback().memory_limit(2 * FLOOD_BYTES), ignore_input);
        let (body, mut pairs) = (Bytes::from(generate_pattern(FLOOD_BYTES)), Vec::new());
        for _ in 0..8 {
            let (conn, peer) = fixture.connect().await;
            conn.send_bytes(body.clone())?;
            pairs.push((conn, peer));
        }
        join_all(pairs.iter().map(|(_, peer)| assert_receives(peer, &body))).await;
        // Written buffers are released at the end of the iteration.
        handbell::task::yield_now().await;
        assert_eq!(fixture.server.buffered_bytes(), 0);
        Ok(())
    });
}

#[test]
fn shared_bytes_count_once_across_threads_and_remainders_of_any_length() {
    const MIB: usize = 1 << 20;
    run_test(async {
        let body = Bytes::from(vec![0; 40 * MIB]);
        let (sender, mut sent) = futures::channel::mpsc::unbounded();
        let server = bind_loopback().threads(2).serve_async(move |mut stream| {
            let (body, sender) = (body.clone(), sender.clone());
            async move {
                let mut start = [0];
                stream.read_exact(&mut start).await?;
                let conn = stream.connection();
                set_send_buffer_size(conn, 4096)?;
                conn.send_bytes(body.slice(usize::from(start[0]) * MIB..))?;
                sender.unbounded_send(()).map_err(io::Error::other)
            }
        })?;
        let mut peers = Vec::new();
        for start in (0..6).rev() {
            let mut peer = TcpStream::connect(server.local_addr()).await?;
            peer.write_all(&[start]).await?;
            futures::StreamExt::next(&mut sent).await;
            peers.push(peer);
        }
        assert_matches!(server.buffered_bytes() / MIB, 30..=40);
        drop(peers);
        wait_until(|| server.buffered_bytes() == 0).await;
        Ok(())
    });
}

#[test]
fn queued_slices_do_not_retain_their_read_buffers() {
    const FRAME_BYTES: usize = 200;
    run_test(async {
        let mut sink = Fixture::new(ignore_input);
        let (stalled, _stalled_peer) = sink.connect().await;
        stall(&stalled).await?;
        let frame_count = Rc::new(Cell::new(0));
        let count = Rc::clone(&frame_count);
        let mut source = Fixture::new(move |_, input| {
            while input.len() >= FRAME_BYTES {
                let frame = input.split_to(FRAME_BYTES);
                if count.replace(count.get() + 1) % 300 == 0 {
                    stalled.send_bytes(frame)?;
                }
            }
            Ok(())
        });
        let ((_conn, mut peer), block) = (source.connect().await, vec![0; 300 * FRAME_BYTES]);
        let heap_before = get_live_bytes();
        for _ in 0..500 {
            peer.write_all(&block).await?;
        }
        wait_until(|| frame_count.get() == 500 * 300).await;
        // The read buffers total 30 MB, for 100 KB of frames.
        assert!(get_live_bytes() - heap_before < 1 << 20, "{}", get_live_bytes() - heap_before);
        Ok(())
    });
}

#[test]
fn broadcast_of_small_frames_to_stalled_peers_shares_them() {
    run_test(async {
        let (mut fixture, mut pairs) = (Fixture::new(ignore_input), Vec::new());
        for _ in 0..16 {
            pairs.push(fixture.connect().await);
            stall(&pairs.last().unwrap().0).await?;
        }
        // A tenth of 15 MB, for which the limit is 160 MB.
        let data = generate_pattern(1_500_000);
        let heap_before = get_live_bytes();
        for frame in data.chunks(100).map(Bytes::copy_from_slice) {
            pairs.iter().try_for_each(|(conn, _)| conn.send_bytes(frame.clone()))?;
        }
        assert!(get_live_bytes() - heap_before < 16_000_000, "{}", get_live_bytes() - heap_before);
        set_send_buffer_size(&pairs[0].0, 1 << 20)?;
        assert_receives(&pairs[0].1, [vec![0; 512 << 10], data].concat()).await;
        Ok(())
    });
}

#[test]
fn pipelined_send_file_to_a_stalled_peer_holds_under_1000_fds() {
    run_in_subprocess(|| {
        crate::memory::raise_fd_limit(1000);
        run_test(async {
            for file_len in [200, 100_000] {
                let file = create_temp_file(&generate_pattern(file_len));
                let mut fixture = Fixture::new(move |conn, input| {
                    for index in 0..input.split().len() {
                        conn.send_file(file.try_clone()?, ..)?;
                        assert!(index % 100 != 0 || count_open_fds() < 1000);
                    }
                    Ok(())
                });
                let (conn, mut peer) = fixture.connect().await;
                stall(&conn).await?;
                peer.write_all(&[0; 6000]).await?;
                if file_len == 200 {
                    wait_until(|| conn.queued_bytes() >= 6000 * 200).await;
                } else {
                    assert_matches!(conn.wait_for_cause().await, CloseCause::OutputLimit(_));
                }
                assert!(count_open_fds() < 20);
            }
            Ok(())
        });
    });
}

#[test]
fn ranges_of_one_file_count_as_one_fd() {
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().output_limit(200_000), ignore_input);
        let ((conn, _peer), file) =
            (fixture.connect().await, Arc::new(create_temp_file(&[0; 20_000])));
        stall(&conn).await?;
        (0..1000).try_for_each(|_| conn.send_file(Arc::clone(&file), ..))
    });
}

#[test]
fn small_file_is_intact_after_a_truncation() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((conn, peer), file) =
            (fixture.connect().await, Arc::new(create_temp_file(&generate_pattern(4000))));
        conn.send_file(Arc::clone(&file), ..)?;
        conn.drained().await?;
        file.set_len(1)?;
        conn.close();
        assert_eq!(read_all(&peer).await?, generate_pattern(4000));
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn queued_clients_and_slow_workers_hold_under_1000_fds() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static SERVED_COUNT: AtomicUsize = AtomicUsize::new(0);
    struct Slow;
    impl Handler for Slow {
        fn on_message(&mut self, _: &Connection, _: &mut Buffer) -> io::Result<()> {
            std::thread::sleep(MS);
            SERVED_COUNT.fetch_add(1, Relaxed);
            Ok(())
        }
    }
    run_in_subprocess(|| {
        run_test(async {
            let somaxconn = std::fs::read_to_string("/proc/sys/net/core/somaxconn");
            let client_count = somaxconn.map_or(128, |text| text.trim().parse().unwrap()).min(2000);
            let builder = bind_loopback();
            for _ in 0..client_count {
                io::Write::write_all(
                    &mut std::net::TcpStream::connect(builder.local_addr())?,
                    b"?",
                )?;
            }
            let _server = builder.threads(2).serve(|| Slow)?;
            while SERVED_COUNT.load(Relaxed) < client_count {
                assert!(count_open_fds() < 1000);
                sleep(5 * MS).await;
            }
            Ok(())
        });
    });
}
