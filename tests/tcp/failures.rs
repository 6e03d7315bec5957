//! Handlers that fail.

use handbell::Kind;

use crate::support::*;

fn fail_on_request(conn: &Connection, input: &mut Buffer) -> io::Result<()> {
    match &input[..] {
        b"error" => conn.send("sorry").and(Err(io::Error::new(ErrorKind::InvalidData, "nonsense"))),
        b"panic" => conn.send(generate_pattern(FLOOD_BYTES)).map(|()| panic!("test panic")),
        _ => echo(conn, input),
    }
}

#[test]
fn error_closes_that_connection_after_its_output_and_is_reported() {
    run_test(async {
        let (mut fixture, reported) = (Fixture::new(fail_on_request), collect_failures());
        let ((conn, mut peer), (_, other)) = (fixture.connect().await, fixture.connect().await);
        peer.write_all(b"error").await?;
        assert_eq!(read_all(&peer).await?, b"sorry");
        drop(peer);
        assert_matches!(conn.wait_for_cause().await, CloseCause::HandlerFailed(error) if error.kind() == ErrorKind::InvalidData);
        assert_echoes(&other).await;
        let [failure] = &reported.take()[..] else { panic!("not one failure") };
        assert_eq!(failure.kind(), Kind::Connection);
        assert!(failure.location().file().ends_with("support.rs"), "{failure}");
        Ok(())
    });
}

#[test]
fn panic_resets_that_connection_after_its_output() {
    run_test(async {
        let mut fixture = Fixture::new(fail_on_request);
        let ((conn, mut peer), (_, other)) = (fixture.connect().await, fixture.connect().await);
        peer.write_all(b"panic").await?;
        peer.close().await?;
        assert_receives(&peer, generate_pattern(FLOOD_BYTES)).await;
        assert_reset(&peer).await;
        assert_matches!(conn.wait_for_cause().await, CloseCause::HandlerPanicked(message) if message.ends_with("test panic"));
        assert_echoes(&other).await;
        Ok(())
    });
}

#[test]
fn reset_after_a_panic_waits_up_to_5_s_for_a_peer_that_is_still_sending() {
    run_on_virtual_time(async {
        let (mut fixture, _reported) =
            (Fixture::new(|_, _| panic!("test panic")), collect_failures());
        let ((conn, mut peer), start) = (fixture.connect().await, now());
        while !conn.is_closed() {
            peer.write_all(b"upload").await?;
            sleep(70 * MS).await;
        }
        assert_eq!((now() - start).as_secs(), 5);
        assert_reset(&peer).await;
        Ok(())
    });
}

#[test]
fn panic_in_any_method_in_the_factory_or_in_drop_leaves_the_server_serving() {
    struct PanicIn(&'static str);
    impl PanicIn {
        fn step(&self, name: &str) -> io::Result<()> {
            assert_ne!(self.0, name);
            Ok(())
        }
    }
    impl Handler for PanicIn {
        fn on_connect(&mut self, _: &Connection) -> io::Result<()> {
            self.step("connect")
        }
        fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
            echo(conn, input)
        }
        fn on_write_complete(&mut self, conn: &Connection) -> io::Result<()> {
            conn.close();
            self.step("write complete")
        }
        fn on_close(&mut self, _: &Connection, _: CloseCause) {
            self.step("close").unwrap();
        }
    }
    impl Drop for PanicIn {
        fn drop(&mut self) {
            self.step("drop").unwrap();
        }
    }
    run_test(async {
        let (reported, sites) =
            (collect_failures(), ["factory", "connect", "write complete", "close", "drop"]);
        let mut next = sites.into_iter();
        let server = bind_loopback().serve(move || {
            let site = next.next().unwrap_or("nowhere");
            assert_ne!(site, "factory");
            PanicIn(site)
        })?;
        for count in 1..=sites.len() {
            let exchange = async {
                let mut peer = TcpStream::connect(server.local_addr()).await?;
                if count > 2 {
                    peer.write_all(b"ping").await?;
                }
                read_all(&peer).await
            };
            assert_eq!(exchange.await.is_ok(), count > 3, "{}", sites[count - 1]);
            wait_until(|| reported.borrow().len() == count && server.connection_count() == 0).await;
        }
        assert_echoes(&TcpStream::connect(server.local_addr()).await?).await;
        server.shutdown(LONG_TIMEOUT).await
    });
}

#[test]
fn send_refused_after_close_is_not_a_handler_failure() {
    struct Stream(Rc<Cell<Option<CloseCause>>>);
    impl Handler for Stream {
        fn on_message(&mut self, conn: &Connection, _: &mut Buffer) -> io::Result<()> {
            self.on_write_complete(conn)
        }
        fn on_write_complete(&mut self, conn: &Connection) -> io::Result<()> {
            conn.send("ping")
        }
        fn on_shutdown(&mut self, conn: &Connection) -> io::Result<()> {
            conn.close();
            Ok(())
        }
        fn on_close(&mut self, _: &Connection, cause: CloseCause) {
            self.0.set(Some(cause));
        }
    }
    run_test(async {
        let (reported, cause) = (collect_failures(), Rc::new(Cell::new(None)));
        let slot = Rc::clone(&cause);
        let server = bind_loopback().serve(move || Stream(Rc::clone(&slot)))?;
        let mut peer = TcpStream::connect(server.local_addr()).await?;
        peer.write_all(b"?").await?;
        assert_receives(&peer, "pingping").await;
        let read = async move { read_all(&peer).await };
        futures::future::try_join(server.shutdown(LONG_TIMEOUT), read).await?;
        assert_matches!(cause.take(), Some(CloseCause::Closed));
        assert!(reported.borrow().is_empty());
        Ok(())
    });
}

#[test]
fn send_refused_after_remote_close_is_not_a_handler_failure() {
    run_test(async {
        let mut fixture = Fixture::new(|conn, input| {
            let remote = conn.remote();
            std::thread::spawn(move || remote.close()).join().unwrap();
            echo(conn, input)
        });
        let (reported, (conn, mut peer)) = (collect_failures(), fixture.connect().await);
        peer.write_all(b"ping").await?;
        assert_eq!(read_all(&peer).await?, b"");
        drop(peer);
        assert_matches!(conn.wait_for_cause().await, CloseCause::Closed);
        assert!(reported.borrow().is_empty());
        Ok(())
    });
}
