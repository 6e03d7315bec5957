//! The delivery of input to handlers.

use crate::support::*;

#[test]
fn handler_methods_are_called_in_order() {
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let (conn, mut peer) = fixture.connect().await;
        assert_echoes(&peer).await;
        peer.close().await?;
        assert_matches!(conn.wait_for_cause().await, CloseCause::PeerClosed);
        assert_eq!(conn.calls(), ["connect", "message", "write complete", "eof", "close"]);
        Ok(())
    });
}

#[test]
fn unconsumed_input_stays_with_its_own_connection_until_the_end() {
    run_test(async {
        let mut fixture =
            Fixture::new(|conn, input| match input.iter().rposition(|&byte| byte == b'\n') {
                Some(end) => conn.send(input.split_to(end + 1)),
                None => Ok(()),
            });
        let ((a, mut to_a), (_b, mut to_b)) = (fixture.connect().await, fixture.connect().await);
        to_a.write_all(b"one\ntw").await?;
        to_b.write_all(b"uno\ndo").await?;
        assert_receives(&to_a, "one\n").await;
        assert_receives(&to_b, "uno\n").await;
        to_a.write_all(b"o\nthr").await?;
        to_b.write_all(b"s\n").await?;
        assert_receives(&to_a, "two\n").await;
        assert_receives(&to_b, "dos\n").await;
        to_a.close().await?;
        a.wait_for_call("eof").await;
        assert_eq!(*a.record.input.borrow(), b"thr");
        Ok(())
    });
}

#[test]
fn message_of_many_reads_arrives_whole() {
    run_test(async {
        let mut fixture =
            Fixture::new(
                |conn, input| if input.len() < FLOOD_BYTES { Ok(()) } else { echo(conn, input) },
            );
        let (_conn, mut peer) = fixture.connect().await;
        peer.write_all(&generate_pattern(FLOOD_BYTES)).await?;
        assert_receives(&peer, generate_pattern(FLOOD_BYTES)).await;
        Ok(())
    });
}

#[test]
fn handler_may_take_or_grow_the_input_buffer() {
    run_test(async {
        let mut fixture = Fixture::new(|conn, input| {
            input.reserve(if input.len() % 2 == 0 { 1 << 20 } else { 0 });
            conn.send_bytes(std::mem::take(input))
        });
        let (_conn, mut peer) = fixture.connect().await;
        for size in [1, 2, 64, 3000, 3001, 40_000, 5] {
            peer.write_all(&generate_pattern(size)).await?;
            assert_receives(&peer, generate_pattern(size)).await;
        }
        Ok(())
    });
}

#[test]
fn paused_connection_does_not_spin_and_gets_input_and_eof_on_resume() {
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let (conn, mut peer) = fixture.connect().await;
        conn.pause_reading();
        peer.write_all(b"ping").await?;
        peer.close().await?;
        assert!(count_idle_iterations().await < 10);
        assert_eq!(conn.calls(), ["connect"]);
        conn.resume_reading();
        assert_eq!(read_all(&peer).await?, b"ping");
        Ok(())
    });
}

#[test]
fn task_can_answer_pipelined_requests_one_at_a_time_after_a_half_close() {
    run_test(async {
        let mut fixture = Fixture::new(|conn, input| {
            let (conn, request) = (conn.clone(), input.split_to(1));
            conn.pause_reading();
            handbell::spawn(async move {
                yield_times(2).await;
                conn.send(request).unwrap();
                conn.resume_reading();
            });
            Ok(())
        });
        let (_conn, mut peer) = fixture.connect().await;
        peer.write_all(b"abcdef").await?;
        peer.close().await?;
        assert_eq!(read_all(&peer).await?, b"abcdef");
        Ok(())
    });
}

#[test]
fn unconsumed_input_may_reach_but_not_exceed_the_limit() {
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().input_limit(1000), ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        peer.write_all(&[0; 1000]).await?;
        wait_until(|| conn.record.input.borrow().len() == 1000).await;
        assert!(conn.is_open());
        peer.write_all(&[0]).await?;
        let cause = conn.wait_for_cause().await;
        assert_eq!(cause.to_string(), "unconsumed input exceeded input_limit=1000 bytes");
        Ok(())
    });
}

#[test]
fn input_limit_is_64_mib_by_default() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        let block = vec![0; 1 << 20];
        for _ in 0..65 {
            let _ = peer.write_all(&block).await;
        }
        assert_matches!(conn.wait_for_cause().await, CloseCause::InputLimit(0x400_0000));
        Ok(())
    });
}

#[test]
fn connection_reports_addresses_and_options() {
    run_test(async {
        let mut fixture = Fixture::with(bind_loopback().keepalive(SECOND * 7), ignore_input);
        let (conn, peer) = fixture.connect().await;
        assert_eq!((conn.peer_addr(), conn.local_addr()?), (peer.local_addr()?, peer.peer_addr()?));
        assert_eq!((conn.nodelay()?, conn.keepalive()?), (true, Some(SECOND * 7)));
        conn.set_nodelay(false)?;
        assert!(!conn.with_socket(|fd| Ok(rustix::net::sockopt::tcp_nodelay(fd)?))?);
        conn.abort();
        assert_eq!(conn.peer_addr(), peer.local_addr()?);
        assert_eq!(conn.nodelay().unwrap_err().kind(), ErrorKind::NotConnected);
        Ok(())
    });
}

#[test]
fn ipv6_peer_addresses_survive_close() {
    // Not every machine has IPv6.
    let Ok(builder) = TcpServer::bind("[::1]:0") else { return };
    run_test(async {
        let (mut fixture, mut ended) = (Fixture::with(builder, ignore_input), Vec::new());
        for n in 0..6 {
            let (conn, peer) = fixture.connect().await;
            conn.abort();
            conn.wait_for_cause().await;
            if n % 2 == 0 {
                ended.push((conn, peer.local_addr()?));
            }
        }
        ended.iter().for_each(|(conn, addr)| assert_eq!(conn.peer_addr(), *addr));
        Ok(())
    });
}

/// Calls `send` to queue input before the server polls, and waits for as many bytes of echo
/// as it returns.
fn assert_echoes_queued_input(send: impl FnOnce(&std::net::TcpStream, Connection) -> usize) {
    let _watchdog = crate::common::start_watchdog();
    let last = Rc::new(Cell::new(None));
    let observed = Rc::clone(&last);
    let stepped = crate::memory::SteppedServer::new(1, move || ExposingEcho(Rc::clone(&observed)));
    // A new connection's window is no larger than one read.
    (0..8).for_each(|_| stepped.run_round(&generate_pattern(32 << 10)));
    let mut remaining = send(&stepped.peers[0], last.take().unwrap());
    while remaining > 0 {
        stepped.event_loop.turn(Some(Duration::from_millis(1))).unwrap();
        remaining -= std::io::Read::read(&mut &stepped.peers[0], &mut [0; 1 << 16]).unwrap_or(0);
    }
}

/// Echoes, and stores a handle to its connection.
struct ExposingEcho(Rc<Cell<Option<Connection>>>);

impl Handler for ExposingEcho {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        self.0.set(Some(conn.clone()));
        echo(conn, input)
    }
}

#[test]
fn input_in_the_last_iteration_of_a_pause_is_delivered() {
    assert_echoes_queued_input(|mut peer, conn| {
        conn.pause_reading();
        std::io::Write::write_all(&mut peer, b"ping").unwrap();
        EventLoop::with_current(|event_loop| {
            event_loop.queue_in_loop(move |_| conn.resume_reading())
        });
        4
    });
}

#[test]
fn input_after_urgent_data_is_delivered() {
    use rustix::net::{SendFlags, send};
    assert_echoes_queued_input(|peer, _| {
        peer.set_nodelay(true).unwrap();
        for (bytes, flags) in
            [("ping", SendFlags::empty()), ("!", SendFlags::OOB), ("pong", SendFlags::empty())]
        {
            assert_eq!(send(peer, bytes.as_bytes(), flags), Ok(bytes.len()));
        }
        8
    });
}

#[test]
fn input_larger_than_one_read_is_delivered_without_a_new_event() {
    const LEN: usize = 65 << 10;
    assert_echoes_queued_input(|mut peer, _| {
        rustix::net::sockopt::set_socket_send_buffer_size(peer, 4 * LEN).unwrap();
        peer.set_nodelay(true).unwrap();
        std::io::Write::write(&mut peer, &generate_pattern(LEN)).unwrap()
    });
}

#[test]
fn urgent_data_alone_does_not_make_the_loop_spin() {
    use rustix::net::{SendFlags, send};
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let (conn, peer) = fixture.connect().await;
        send(&peer, b"!", SendFlags::OOB)?;
        conn.with_socket(|fd| Ok(send(fd, b"!", SendFlags::OOB)?))?;
        let (mut reader, mut buf) = (&peer, [0]);
        let idle = std::pin::pin!(count_idle_iterations());
        let wait = futures::future::select(reader.read(&mut buf), idle).await;
        assert!(matches!(wait, futures::future::Either::Right((..10, _))));
        assert_echoes(&peer).await;
        Ok(())
    });
}
