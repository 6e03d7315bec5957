//! Connecting, retrying and reconnecting.

use std::os::fd::OwnedFd;

use handbell::net::TcpListener;
use rustix::net::{AddressFamily, SocketType};

use crate::support::*;

/// An address that refuses connections until its socket listens.
pub fn bind_without_listening() -> (SocketAddr, OwnedFd) {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    (rustix::net::getsockname(&socket).unwrap().try_into().unwrap(), socket)
}

/// Checks `delays` against the default backoff, minus its jitter.
fn assert_backs_off(delays: &[Duration]) {
    for (n, &delay) in delays.iter().enumerate() {
        let full = (SECOND / 2 * (1 << n)).min(SECOND * 30);
        assert!(full * 3 / 4 <= delay && delay <= full, "{delays:?}");
    }
}

fn assert_loop_is_clean(channels: usize) {
    let stats = EventLoop::with_current(EventLoop::stats);
    assert_eq!((stats.channels, stats.timers, stats.tasks), (channels, 0, 0));
}

#[test]
fn each_failure_is_reported_and_delays_double_up_to_30_s_with_jitter() {
    run_on_virtual_time(async {
        let ((addr, _socket), start) = (bind_without_listening(), now());
        let delays = Rc::new(RefCell::new(Vec::new()));
        let delivered = Rc::clone(&delays);
        let report = move |attempt: &FailedAttempt| {
            assert_eq!(attempt.number as usize, delivered.borrow().len() + 1);
            assert_eq!(now() - start, delivered.borrow().iter().sum());
            delivered.borrow_mut().extend(attempt.retry_in);
        };
        let client =
            TcpClient::builder(addr).max_attempts(12).on_failed_attempt(report).connect(|| Echo);
        let reported = collect_failures();
        assert_eq!(client.send("early").unwrap_err().kind(), ErrorKind::NotConnected);
        assert_eq!(client.connected().await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let delays = delays.take();
        assert_eq!((delays.len(), reported.borrow().len()), (11, 0));
        assert_backs_off(&delays);
        assert!(delays[7..].iter().any(|&delay| delay != delays[6]));
        Ok(())
    });
}

#[test]
fn client_connects_once_the_server_listens() {
    run_on_virtual_time(async {
        let ((addr, socket), (factory, mut new_connections)) =
            (bind_without_listening(), create_spy_factory(ignore_input));
        let client = TcpClient::connect(addr, factory);
        sleep(SECOND * 100).await;
        rustix::net::listen(&socket, 8)?;
        let _server = TcpServer::from_std(socket.into())?.serve(|| Echo)?;
        client.connected().await?.send("ping")?;
        let conn = new_connections.next().await;
        conn.wait_for_call("message").await;
        assert_eq!(*conn.record.input.borrow(), b"ping");
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn attempt_without_response_times_out() {
    run_on_virtual_time(async {
        // A listener whose queue is full ignores further clients.
        let (addr, socket) = bind_without_listening();
        rustix::net::listen(&socket, 0)?;
        let (_queued, start) = (std::net::TcpStream::connect(addr)?, now());
        let error = Connector::new(addr)
            .connect_timeout(SECOND * 3)
            .max_attempts(1)
            .connect()
            .await
            .unwrap_err();
        assert_eq!((error.kind(), now() - start), (ErrorKind::TimedOut, SECOND * 3));
        Ok(())
    });
}

#[test]
fn malformed_address_is_not_retried_and_is_reported() {
    run_test(async {
        let (reported, client) = (collect_failures(), TcpClient::connect("no port", || Echo));
        assert_eq!(client.connected().await.unwrap_err().kind(), ErrorKind::InvalidInput);
        wait_until(|| reported.borrow().len() == 1).await;
        Ok(())
    });
}

#[test]
fn reconnects_back_off_until_a_connection_lasts() {
    run_on_virtual_time(async {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let _client = TcpClient::builder(listener.local_addr()?).reconnect(true).connect(|| Echo);
        let (mut peer, mut delays) = (listener.accept().await?.0, Vec::new());
        for round in 0..9 {
            if round == 8 {
                sleep(SECOND * 10).await;
            }
            drop(peer);
            let lost = now();
            peer = listener.accept().await?.0;
            delays.push(now() - lost);
        }
        assert_backs_off(&delays[..8]);
        assert_backs_off(&delays[8..]);
        Ok(())
    });
}

#[test]
fn client_does_not_reconnect_by_default() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::new(ignore_input);
        let client = TcpClient::connect(fixture.server.local_addr(), || Echo);
        let conn = client.connected().await?;
        fixture.new_connections.next().await.abort();
        conn.closed().await;
        assert_eq!(client.connected().await.unwrap_err().kind(), ErrorKind::NotConnected);
        assert_loop_is_clean(1);
        Ok(())
    });
}

#[test]
fn client_dropped_while_connecting_or_backing_off_leaves_nothing() {
    run_on_virtual_time(async {
        let (addr, _socket) = bind_without_listening();
        for wait in 0..6 {
            let client = TcpClient::builder(addr).reconnect(true).connect(|| Echo);
            yield_times(wait).await;
            drop(client);
            yield_times(2).await;
            assert_loop_is_clean(0);
        }
        Ok(())
    });
}

#[test]
fn client_dropped_while_connected_or_inside_its_handler_does_not_reconnect() {
    run_on_virtual_time(async {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        for inside in [false, true] {
            let slot = Rc::new(Cell::new(None));
            let held = Rc::clone(&slot);
            let (factory, mut new_connections) = create_spy_factory(move |_, _| {
                drop(held.take());
                Ok(())
            });
            slot.set(Some(
                TcpClient::builder(listener.local_addr()?).reconnect(true).connect(factory),
            ));
            let (mut peer, conn) = (listener.accept().await?.0, new_connections.next().await);
            if inside {
                peer.write_all(b"go").await?
            } else {
                drop(slot.take())
            }
            assert_matches!(conn.wait_for_cause().await, CloseCause::Dropped);
            drop(peer);
            assert!(handbell::time::timeout(LONG_TIMEOUT, listener.accept()).await.is_err());
            assert_loop_is_clean(1);
        }
        Ok(())
    });
}

#[test]
fn client_above_high_water_keeps_reading() {
    run_test(async {
        let (server, received) = (bind_loopback().serve(|| Echo)?, Rc::new(Cell::new(0)));
        let count = Rc::clone(&received);
        let (factory, mut new_connections) = create_spy_factory(move |conn, input| {
            count.set(count.get() + input.split().len());
            if count.get() == 3 * FLOOD_BYTES {
                conn.close();
            }
            Ok(())
        });
        let _client = TcpClient::connect(server.local_addr(), factory);
        let conn = new_connections.next().await;
        conn.send_bytes(vec![0; 3 * FLOOD_BYTES])?;
        assert_matches!(conn.wait_for_cause().await, CloseCause::Closed);
        assert_eq!((received.get(), conn.count_calls("high water")), (3 * FLOOD_BYTES, 1));
        Ok(())
    });
}

#[test]
fn client_shutdown_delivers_its_output() {
    run_test(async {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let client = TcpClient::builder(listener.local_addr()?).reconnect(true).connect(|| Echo);
        let peer = listener.accept().await?.0;
        client.connected().await?.send(generate_pattern(FLOOD_BYTES))?;
        let (result, received) =
            futures::join!(client.shutdown(LONG_TIMEOUT), async move { read_all(&peer).await });
        assert!(result.and(received)? == generate_pattern(FLOOD_BYTES));
        assert_loop_is_clean(1);
        Ok(())
    });
}

#[test]
fn maximum_durations_never_expire() {
    run_on_virtual_time(async {
        let (never, (refusing, _socket)) = (Duration::MAX, bind_without_listening());
        let server = bind_loopback().idle_timeout(never).close_timeout(never).serve(|| Echo)?;
        let _waiting = TcpClient::builder(refusing).backoff(never, never).connect(|| Echo);
        let client = TcpClient::builder(server.local_addr())
            .connect_timeout(never)
            .idle_timeout(never)
            .keepalive(never)
            .connect(|| Echo);
        let conn = client.connected().await?;
        sleep(LONG_TIMEOUT).await;
        assert!(conn.is_open());
        client.shutdown(never).await?;
        server.shutdown(never).await
    });
}

#[test]
#[cfg(target_os = "linux")]
fn connector_retries_after_einval_from_the_kernel() {
    /// Makes every `connect` of this thread fail with `EINVAL`, as under a blackhole route.
    fn make_connect_fail() {
        let op = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut filter = [
            op(libc::BPF_LD | libc::BPF_ABS, 0, 0),
            op(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_connect as u32),
            op(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32),
            op(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: `program` outlives the call, and the filter affects only this thread.
        unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        }
    }
    crate::common::run_in_subprocess(|| {
        run_on_virtual_time(async {
            let ((addr, _socket), attempt_count) =
                (bind_without_listening(), Rc::new(Cell::new(0)));
            let count = Rc::clone(&attempt_count);
            make_connect_fail();
            let mut connector = Connector::new(addr)
                .max_attempts(3)
                .on_failed_attempt(move |attempt| count.set(attempt.number));
            assert_eq!(connector.connect().await.unwrap_err().kind(), ErrorKind::InvalidInput);
            assert_eq!(attempt_count.get(), 3);
            Ok(())
        });
    });
}
