//! Accepting, dispatching, limiting and shutting down.

use std::collections::BTreeSet;
use std::sync::mpsc;

use futures::channel::oneshot;
use futures::future::join;

use crate::common::run_in_subprocess;
use crate::support::*;

/// Replies with the name of its thread.
struct ThreadName;

impl Handler for ThreadName {
    fn on_message(&mut self, conn: &Connection, _: &mut Buffer) -> io::Result<()> {
        conn.send(std::thread::current().name().unwrap())?;
        conn.close();
        Ok(())
    }
}

async fn collect_thread_names(server: &TcpServer, calls: usize) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for _ in 0..calls {
        let mut peer = TcpStream::connect(server.local_addr()).await?;
        peer.write_all(b"?").await?;
        names.push(String::from_utf8(read_all(&peer).await?).unwrap());
    }
    Ok(names)
}

#[test]
fn threads_get_connections_round_robin() {
    run_test(async {
        let server = bind_loopback().threads(3).serve(|| ThreadName)?;
        assert_eq!(
            collect_thread_names(&server, 6).await?,
            ["handbell-0", "handbell-1", "handbell-2"].repeat(2)
        );
        server.shutdown(LONG_TIMEOUT).await
    });
}

#[test]
#[cfg(target_os = "linux")]
fn reuse_port_spreads_connections_and_keeps_those_that_came_early() {
    run_test(async {
        let builder = bind_loopback().threads(2).reuse_port(true);
        let mut early = TcpStream::connect(builder.local_addr()).await?;
        let server = builder.serve(|| ThreadName)?;
        early.write_all(b"?").await?;
        assert_receives(&early, "handbell-").await;
        drop(early);
        assert_eq!(BTreeSet::from_iter(collect_thread_names(&server, 64).await?).len(), 2);
        server.shutdown(LONG_TIMEOUT).await
    });
}

#[test]
fn threads_take_the_settings_of_a_pool() {
    run_test(async {
        let pool = handbell::EventLoopPool::builder().threads(2).name("worker");
        let server = bind_loopback().pool(pool).serve(|| ThreadName)?;
        assert_eq!(collect_thread_names(&server, 2).await?, ["worker-0", "worker-1"]);
        server.shutdown(LONG_TIMEOUT).await
    });
}

#[test]
fn socket_dispatched_to_a_stopping_thread_releases_its_permit() {
    run_test(async {
        let server = bind_loopback().max_connections(1).threads(2).serve(|| Echo)?;
        let ((entered, has_entered), (leave, may_leave)) = (oneshot::channel(), mpsc::channel());
        server.loops()[0].queue_in_loop(move |event_loop| {
            entered.send(()).unwrap();
            may_leave.recv().map(|()| event_loop.quit()).unwrap();
        })?;
        has_entered.await.unwrap();
        let lost = TcpStream::connect(server.local_addr()).await?;
        wait_until(|| server.connection_count() == 1).await;
        leave.send(()).unwrap();
        assert_eq!(read_all(&lost).await?, b"");
        wait_until(|| server.connection_count() == 0).await;
        assert_echoes(&TcpStream::connect(server.local_addr()).await?).await;
        Ok(())
    });
}

#[test]
fn zero_threads_and_a_used_port_are_errors() {
    run_test(async {
        assert_eq!(
            bind_loopback().threads(0).serve(|| Echo).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        let taken = bind_loopback();
        assert_eq!(TcpServer::bind(taken.local_addr()).unwrap_err().kind(), ErrorKind::AddrInUse);
        Ok(())
    });
}

#[test]
fn connection_over_the_limit_is_reset_until_a_slot_is_free() {
    run_test(async {
        let local = bind_loopback().max_connections(2).serve(|| Echo)?;
        let dispatched = bind_loopback().threads(2).max_connections(2).serve(|| Echo)?;
        for server in [local, dispatched] {
            let connect = || TcpStream::connect(server.local_addr());
            let (first, second) = (connect().await?, connect().await?);
            let third = async { read_all(&connect().await?).await };
            assert_eq!(third.await.unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert_echoes(&second).await;
            drop(first);
            wait_until(|| server.connection_count() == 1).await;
            assert_echoes(&connect().await?).await;
        }
        Ok(())
    });
}

#[test]
fn idle_timeout_counts_from_the_last_byte_in_either_direction() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::with(bind_loopback().idle_timeout(SECOND * 60), ignore_input);
        let ((silent, silent_peer), (receiving, mut sender), (sending, _receiver)) =
            (fixture.connect().await, fixture.connect().await, fixture.connect().await);
        let start = now();
        sleep(SECOND * 40).await;
        sender.write_all(b"ping").await?;
        receiving.wait_for_call("message").await;
        sleep(SECOND * 10).await;
        sending.send("pong")?;
        for (conn, seconds) in [(silent, 60), (receiving, 100), (sending, 110)] {
            assert_matches!(conn.wait_for_cause().await, CloseCause::IdleTimeout);
            assert_eq!(now() - start, SECOND * seconds);
        }
        assert_eq!(read_all(&silent_peer).await?, b"");
        Ok(())
    });
}

#[test]
fn shutdown_stops_accepting_and_delivers_the_queued_output() {
    struct Flooder;
    impl Handler for Flooder {
        fn on_message(&mut self, conn: &Connection, _: &mut Buffer) -> io::Result<()> {
            conn.send(generate_pattern(FLOOD_BYTES))
        }
    }
    run_test(async {
        let dispatched = bind_loopback().threads(2).serve(|| Flooder)?;
        let shared = bind_loopback().threads(2).reuse_port(true).serve(|| Flooder)?;
        for server in [bind_loopback().serve(|| Flooder)?, dispatched, shared] {
            let mut peer = TcpStream::connect(server.local_addr()).await?;
            peer.write_all(b"?").await?;
            assert_receives(&peer, [0]).await;
            let (result, rest) =
                join(server.shutdown(LONG_TIMEOUT), async move { read_all(&peer).await }).await;
            assert!(result.and(rest)? == generate_pattern(FLOOD_BYTES)[1..]);
        }
        assert_eq!(EventLoop::with_current(|event_loop| event_loop.stats().channels), 0);
        Ok(())
    });
}

#[test]
fn shutdown_answers_a_request_that_has_arrived_and_lets_a_handler_finish() {
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let ((_requested, mut requester), (busy, waiter)) =
            (fixture.connect().await, fixture.connect().await);
        busy.record.stay_open.set(true);
        requester.write_all(b"ping").await?;
        let peers = async move {
            assert_eq!(read_all(&requester).await?, b"ping");
            busy.wait_for_call("shutdown").await;
            assert_echoes(&waiter).await;
            busy.close();
            Ok(())
        };
        let (result, peers): (_, io::Result<()>) =
            join(fixture.server.shutdown(LONG_TIMEOUT), peers).await;
        result.and(peers)
    });
}

#[test]
fn shutdown_interrupts_connections_at_its_timeout() {
    run_on_virtual_time(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((conn, _peer), start) = (fixture.connect().await, now());
        conn.send(generate_pattern(FLOOD_BYTES))?;
        assert_eq!(
            fixture.server.shutdown(SECOND * 5).await.unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        assert_eq!((now() - start, conn.count_calls("close")), (SECOND * 5, 1));
        assert_matches!(conn.wait_for_cause().await, CloseCause::CloseTimeout);
        Ok(())
    });
}

#[test]
fn server_can_be_dropped_inside_its_own_handler() {
    run_test(async {
        let slot = Rc::new(Cell::new(None));
        let held = Rc::clone(&slot);
        let mut fixture =
            Fixture::new(move |conn, input| echo(conn, input).map(|()| drop(held.take())));
        let ((conn, peer), (other, other_peer)) =
            (fixture.connect().await, fixture.connect().await);
        slot.set(Some(fixture.server));
        assert_echoes(&peer).await;
        assert_eq!(read_all(&other_peer).await?, b"");
        assert_matches!(
            (conn.wait_for_cause().await, other.wait_for_cause().await),
            (CloseCause::Dropped, CloseCause::Dropped)
        );
        Ok(())
    });
}

#[test]
fn server_out_of_fds_backs_off_and_then_accepts_queued_clients() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    run_in_subprocess(|| {
        run_on_virtual_time(async {
            let (mut fixture, reported) = (Fixture::new(echo), collect_failures());
            let (_conn, served) = fixture.connect().await;
            let waiting = [(); 3]
                .map(|()| std::net::TcpStream::connect(fixture.server.local_addr()).unwrap());
            setrlimit(
                Resource::Nofile,
                Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) },
            )?;
            let open_files =
                Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));

            // Virtual time moves only while the loop has nothing to do, so spinning would hang here.
            sleep(SECOND * 10).await;
            assert_echoes(&served).await;
            assert_eq!((fixture.server.connection_count(), reported.borrow().len()), (1, 1));
            drop(open_files);
            for peer in waiting {
                assert_echoes(&TcpStream::from_std(peer)?).await;
            }
            Ok(())
        });
    });
}

#[test]
fn acceptor_yields_sockets_unless_paused() {
    run_test(async {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        let count = Rc::new(Cell::new(0));
        let accepted = Rc::clone(&count);
        let acceptor = Acceptor::new(listener, move |_, socket, peer| {
            assert_eq!(Connection::from_std(socket, Echo).unwrap().peer_addr(), peer);
            accepted.set(accepted.get() + 1);
        })?;
        acceptor.pause();
        let peer = TcpStream::connect(acceptor.local_addr()).await?;
        assert!(count_idle_iterations().await < 10 && count.get() == 0);
        acceptor.resume()?;
        assert_echoes(&peer).await;
        Ok(())
    });
}

#[test]
fn threads_keep_serving_after_their_callbacks_panic() {
    struct PanickingTimer;
    impl Handler for PanickingTimer {
        fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
            let (conn, mut message) = (conn.clone(), input.split());
            EventLoop::with_current(|event_loop| {
                event_loop.run_after(MS, |_| panic!("test panic"));
                event_loop.run_after(10 * MS, move |_| echo(&conn, &mut message).unwrap());
            });
            Ok(())
        }
    }
    run_test(async {
        let server = bind_loopback().threads(2).serve(|| PanickingTimer)?;
        for _ in 0..4 {
            assert_echoes(&TcpStream::connect(server.local_addr()).await?).await;
        }
        assert!(futures::FutureExt::now_or_never(server.wait_for_failure()).is_none());
        server.shutdown(LONG_TIMEOUT).await
    });
}

#[test]
fn wait_for_failure_reports_a_stopped_thread_while_the_other_serves() {
    run_test(async {
        let server = bind_loopback().threads(2).serve(|| Echo)?;
        let (error, ()) = join(server.wait_for_failure(), async { server.loops()[0].quit() }).await;
        assert_eq!(error.to_string(), "server thread \"handbell-0\" has stopped");
        for _ in 0..2 {
            assert_echoes(&TcpStream::connect(server.local_addr()).await?).await;
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn wait_for_failure_reports_a_listener_that_was_shut_down() {
    run_test(async {
        let (listener, _reported) =
            (std::net::TcpListener::bind("127.0.0.1:0")?, collect_failures());
        let server = TcpServer::from_std(listener.try_clone()?)?.serve(|| Echo)?;
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Read)?;
        assert!(
            server.wait_for_failure().await.to_string().starts_with("cannot accept on 127.0.0.1")
        );
        Ok(())
    });
}

#[test]
fn dispatcher_skips_a_blocked_thread() {
    run_test(async {
        let server = bind_loopback().threads(2).serve(|| ThreadName)?;
        let (unblock, blocked) = mpsc::channel::<()>();
        server.loops()[0].queue_in_loop(move |_| _ = blocked.recv())?;
        let mut peers = Vec::new();
        for count in 1..=64 {
            peers.push(TcpStream::connect(server.local_addr()).await?);
            wait_until(|| server.connection_count() == count).await;
        }
        assert_eq!(collect_thread_names(&server, 4).await?, ["handbell-1"; 4]);
        drop(unblock);
        Ok(())
    });
}

#[test]
fn reuse_port_keeps_the_options_of_a_listener_from_std() {
    use rustix::net::{AddressFamily, SocketType, sockopt};
    run_test(async {
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
        sockopt::set_socket_oobinline(&socket, true)?;
        rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0)))?;
        rustix::net::listen(&socket, 128)?;
        let server = TcpServer::from_std(socket.into())?.threads(2).reuse_port(true).serve_async(
            async |stream: Stream| {
                let is_inherited =
                    stream.connection().with_socket(|fd| Ok(sockopt::socket_oobinline(fd)?))?;
                stream.connection().send([u8::from(is_inherited)])
            },
        )?;
        for _ in 0..32 {
            assert_eq!(read_all(&TcpStream::connect(server.local_addr()).await?).await?, [1]);
        }
        Ok(())
    });
}

#[test]
fn reuse_port_keeps_a_listener_from_std_ipv6_only() {
    use rustix::net::{AddressFamily, SocketType, sockopt};
    // Not every machine has IPv6.
    let Ok(socket) = rustix::net::socket(AddressFamily::INET6, SocketType::STREAM, None) else {
        return;
    };
    run_test(async {
        // This socket holds the IPv4 port and refuses connections. A dual-stack bind would conflict.
        let (ipv4_addr, _ipv4_socket) = crate::client::bind_without_listening();
        sockopt::set_ipv6_v6only(&socket, true)?;
        rustix::net::bind(&socket, &SocketAddr::from(([0_u16; 8], ipv4_addr.port())))?;
        rustix::net::listen(&socket, 128)?;
        let _server =
            TcpServer::from_std(socket.into())?.threads(2).reuse_port(true).serve(|| Echo)?;
        assert_eq!(
            TcpStream::connect(ipv4_addr).await.unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        Ok(())
    });
}

#[test]
fn from_std_rejects_an_fd_that_is_not_a_listening_stream_socket() {
    use std::os::fd::OwnedFd;
    let fds: [OwnedFd; 3] = [
        std::net::UdpSocket::bind("127.0.0.1:0").unwrap().into(),
        crate::client::bind_without_listening().1,
        io::pipe().unwrap().0.into(),
    ];
    for fd in fds {
        assert_eq!(TcpServer::from_std(fd.into()).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
