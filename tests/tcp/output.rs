//! Sending, and back-pressure on a sender.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::future::join;

use crate::common::run_in_subprocess;
use crate::support::*;

#[test]
fn half_closed_flood_is_echoed_completely() {
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let ((conn, peer), flood) = (fixture.connect().await, generate_pattern(4 * FLOOD_BYTES));
        let write = async {
            (&peer).write_all(&flood).await?;
            (&peer).close().await
        };
        let (written, echoed) = join(write, read_all(&peer)).await;
        assert!(written.and(echoed)? == flood);
        assert_matches!(conn.wait_for_cause().await, CloseCause::PeerClosed);
        Ok(())
    });
}

#[test]
fn copies_shared_bytes_and_files_are_sent_in_order() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((conn, peer), data) = (fixture.connect().await, generate_pattern(FLOOD_BYTES));
        let file = Arc::new(create_temp_file(&data));
        conn.send("head")?;
        conn.send_file(Arc::clone(&file), ..)?;
        conn.send_bytes(data[..5000].to_vec())?;
        conn.send_file(Arc::clone(&file), 7..=9)?;
        conn.send_file(file, 3..3)?;
        conn.send("tail")?;
        conn.close();
        assert!(
            read_all(&peer).await?
                == [b"head", &data[..], &data[..5000], &data[7..10], b"tail"].concat()
        );
        Ok(())
    });
}

#[test]
fn more_segments_than_iov_max_all_arrive() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((conn, peer), data) =
            (fixture.connect().await, Bytes::from(generate_pattern(FLOOD_BYTES)));
        data.chunks(1000).try_for_each(|chunk| conn.send_bytes(data.slice_ref(chunk)))?;
        assert_receives(&peer, &data).await;
        conn.drained().await?;
        yield_now().await;
        assert!(data.is_unique());
        Ok(())
    });
}

#[test]
fn destructor_of_sent_bytes_may_send() {
    struct Owner(Vec<u8>);
    thread_local!(static CONN: RefCell<Option<ObservedConnection>> = const { RefCell::new(None) });
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            CONN.take().unwrap().send("gone").unwrap();
        }
    }
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, peer) = fixture.connect().await;
        for size in [1, 1000, FLOOD_BYTES] {
            CONN.set(Some(conn.clone()));
            conn.send_bytes(Bytes::from_owner(Owner(generate_pattern(size))))?;
            assert_receives(&peer, [&generate_pattern(size)[..], b"gone"].concat()).await;
        }
        Ok(())
    });
}

#[test]
fn invalid_file_is_rejected_and_the_connection_stays_open() {
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let (conn, peer) = fixture.connect().await;
        for refused in [
            conn.send_file(create_temp_file(b"abc"), 2..4),
            conn.send_file(create_temp_file(b""), ..1),
            conn.send_file(create_temp_file(b""), 1..),
            conn.send_file(File::open("/")?, ..),
            conn.send_file(File::open("/dev/zero")?, ..),
            conn.send_file(File::from(OwnedFd::from(io::pipe()?.0)), ..),
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        let path = std::env::temp_dir().join(format!("handbell-{}-log", std::process::id()));
        let mut write_only = File::create(&path)?;
        std::fs::remove_file(path)?;
        io::Write::write_all(&mut write_only, b"ping")?;
        assert_eq!(conn.send_file(write_only, ..).unwrap_err().raw_os_error(), Some(libc::EBADF));
        assert_echoes(&peer).await;
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn generated_file_is_sent_with_its_real_size() {
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let (conn, peer) = fixture.connect().await;
        // The first claims to be empty, and the second to hold a page.
        for path in ["/proc/version", "/sys/devices/system/cpu/online"] {
            let (file, contents) = (Arc::new(File::open(path)?), std::fs::read(path)?);
            conn.send_file(Arc::clone(&file), ..)?;
            conn.send_file(Arc::clone(&file), 1..2)?;
            let past_the_end = conn.send_file(Arc::clone(&file), ..=contents.len() as u64);
            assert_eq!(past_the_end.unwrap_err().kind(), ErrorKind::InvalidInput);
            conn.remote().send_file(file, 1..)?;
            assert_receives(&peer, [&contents, &contents[1..2], &contents[1..]].concat()).await;
        }
        let endless = conn.send_file(File::open("/proc/self/pagemap")?, ..);
        assert_eq!(endless.unwrap_err().kind(), ErrorKind::FileTooLarge);
        conn.send_file(create_temp_file(b""), ..)?;
        assert_echoes(&peer).await;
        Ok(())
    });
}

#[test]
fn file_that_shrinks_resets_the_connection() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((conn, peer), file) =
            (fixture.connect().await, Arc::new(create_temp_file(&generate_pattern(20_000))));
        conn.send_file(Arc::clone(&file), ..)?;
        file.set_len(4)?;
        assert_matches!(conn.wait_for_cause().await, CloseCause::Io(error) if error.kind() == ErrorKind::UnexpectedEof);
        assert_eq!(read_all(&peer).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
fn drained_applies_back_pressure_and_reports_lost_output() {
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().output_limit(0), ignore_input);
        let ((conn, peer), data) = (fixture.connect().await, generate_pattern(FLOOD_BYTES));
        let produce = async {
            for chunk in data.chunks(1 << 20) {
                conn.send(chunk).unwrap();
                conn.drained().await.unwrap();
                assert_eq!(conn.queued_bytes(), 0);
            }
        };
        join(produce, assert_receives(&peer, &data)).await;

        conn.send(generate_pattern(4 * FLOOD_BYTES))?;
        let (drained, ()) = join(conn.drained(), async { reset(peer) }).await;
        assert_eq!(drained.unwrap_err().kind(), ErrorKind::BrokenPipe);
        Ok(())
    });
}

#[test]
fn file_size_does_not_count_toward_output_limit() {
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().output_limit(100), ignore_input);
        let (conn, peer) = fixture.connect().await;
        conn.send_file(create_temp_file(&generate_pattern(FLOOD_BYTES)), ..)?;
        conn.send("end")?;
        assert_eq!(conn.queued_bytes(), FLOOD_BYTES as u64 + 3);
        assert_receives(&peer, [&generate_pattern(FLOOD_BYTES)[..], b"end"].concat()).await;
        Ok(())
    });
}

#[test]
fn broadcast_closes_the_peer_that_never_reads_and_the_rest_lose_nothing() {
    const LIMIT: usize = 1 << 20;
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().output_limit(LIMIT), ignore_input);
        let (stalled, _stalled_peer) = fixture.connect().await;
        let mut others = Vec::new();
        for _ in 0..8 {
            others.push(fixture.connect().await);
        }
        let data = Bytes::from(generate_pattern(FLOOD_BYTES));
        for chunk in data.chunks(100_000) {
            let _ = stalled.send_bytes(data.slice_ref(chunk));
            assert!(stalled.queued_bytes() as usize <= LIMIT + 2 * 100_000);
            others.iter().try_for_each(|(conn, _)| conn.send_bytes(data.slice_ref(chunk)))?;
            for (_, peer) in &others {
                assert_receives(peer, chunk).await;
            }
        }
        assert_matches!(stalled.wait_for_cause().await, CloseCause::OutputLimit(LIMIT));
        Ok(())
    });
}

#[test]
fn no_kind_of_send_raises_sigpipe() {
    run_in_subprocess(|| {
        // SAFETY: it restores the default action, in a process that runs only this test.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let sends: [fn(&Connection) -> io::Result<()>; 4] = [
            |conn| conn.send("small"),
            |conn| conn.send([0; 20_000]),
            |conn| conn.send("gathered").and(conn.send_bytes(vec![0; 1000])),
            |conn| conn.send_file(create_temp_file(&generate_pattern(20_000)), ..),
        ];
        run_test(async {
            let mut fixture = Fixture::new(ignore_input);
            for send in sends {
                let (conn, peer) = fixture.connect().await;
                conn.pause_reading();
                reset(peer);
                // With the reset itself taken, the next write is the kind that signals.
                conn.with_socket(|fd| {
                    while rustix::net::sockopt::socket_error(fd)?.is_ok() {}
                    Ok(())
                })?;
                let _ = send(&conn);
                assert_matches!(conn.wait_for_cause().await, CloseCause::Io(error) if error.kind() == ErrorKind::BrokenPipe);
            }
            Ok(())
        });
    });
}

#[test]
fn past_drained_waiters_leave_no_state_and_writes_do_not_wake_closed_waiters() {
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let (conn, peer) = fixture.connect().await;
        let poll_count = Rc::new(Cell::new(0));
        let (count, handle) = (Rc::clone(&poll_count), conn.clone());
        handbell::spawn(async move {
            let mut closed = std::pin::pin!(handle.closed());
            std::future::poll_fn(|cx| {
                count.update(|count| count + 1);
                closed.as_mut().poll(cx)
            })
            .await;
        });
        assert_echoes(&peer).await;
        let heap_before = crate::common::get_live_bytes();
        conn.send("x")?;
        let mut waiters = Vec::from_iter((0..100_000).map(|_| Box::pin(conn.drained())));
        let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(waiters.iter_mut().all(|waiter| waiter.as_mut().poll(&mut cx).is_pending()));
        assert_receives(&peer, "x").await;
        drop(waiters);
        // The cost of a write is proportional to the waiter storage that it has to visit.
        assert!(crate::common::get_live_bytes() - heap_before < 10_000);
        for _ in 0..100 {
            assert_echoes(&peer).await;
        }
        assert_eq!(poll_count.get(), 1);
        Ok(())
    });
}
