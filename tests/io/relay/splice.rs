//! The relay's use of pipes and `splice`.

use super::*;

#[test]
fn pipes_are_bounded_and_closed_with_the_last_relay() {
    const RELAY_COUNT: usize = 24;
    run_in_subprocess(|| {
        run(async {
            let mut relays = Vec::new();
            let initial_fd_count = count_open_fds();
            let count_pipes = || (count_open_fds() - initial_fd_count - 4 * RELAY_COUNT) / 2;
            for _ in 0..RELAY_COUNT {
                relays.push(start_relay().await?);
            }
            assert_eq!(count_pipes(), 0);

            let mut lengths = Vec::new();
            for (client, ..) in &relays {
                lengths.push(fill_until_blocked(client).await?);
            }
            assert!(count_pipes() <= 16, "{} pipes", count_pipes());
            for ((_, server, _), len) in relays.iter_mut().zip(lengths) {
                futures::io::copy(server.take(len as u64), &mut futures::io::sink()).await?;
            }
            assert_eq!(count_pipes(), usize::from(cfg!(target_os = "linux")));

            for (client, server, handle) in relays {
                drop((client, server));
                handle.await.unwrap()?;
            }
            assert_eq!(count_open_fds(), initial_fd_count);
            Ok(())
        });
    });
}

#[test]
fn splice_to_a_closed_socket_raises_no_sigpipe() {
    run_in_subprocess(|| {
        // SAFETY: the default disposition needs no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        run(async {
            let ((client, a), (b, server)) = (connect_tcp_pair().await?, UnixStream::pair()?);
            let handle = handbell::spawn(async move { relay(&a, &b).await });
            fill_until_blocked(&client).await?;
            drop(server);
            assert!(handle.await.unwrap().is_err());
            Ok(())
        });
    });
}

#[test]
fn small_messages_are_copied_and_bulk_data_is_spliced() {
    run_in_subprocess(|| {
        let event_loop = handbell::EventLoop::new().unwrap();
        let (mut client, mut server, _handle) = event_loop.block_on(start_relay()).unwrap();
        let mut count_splice_calls = |len, round_count| {
            let (data, mut buf) = (make_pattern(len), vec![0; len]);
            let calls = crate::common::count_system_calls(|| {
                for _ in 0..round_count {
                    let transfer =
                        async { try_join!(client.write_all(&data), server.read_exact(&mut buf)) };
                    event_loop.block_on(transfer).unwrap();
                }
            });
            calls.get(&format!("call {}", libc::SYS_splice)).copied().unwrap_or(0)
        };
        assert_eq!(count_splice_calls(64, 20), 0);
        assert_ne!(count_splice_calls(2 << 20, 1), 0);
        // The first small message after bulk data may still be spliced.
        count_splice_calls(64, 1);
        assert_eq!(count_splice_calls(64, 20), 0);
    });
}
