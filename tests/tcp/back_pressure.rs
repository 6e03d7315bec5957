//! Back-pressure stops a peer whose requests make the queue grow, and no other.

use futures::future::join;

use crate::support::*;

#[test]
fn peer_that_sends_requests_without_reading_is_throttled_until_it_reads() {
    run_test(async {
        let mut fixture = Fixture::new(echo);
        let ((conn, peer), data) = (fixture.connect().await, generate_pattern(4 * FLOOD_BYTES));
        let read_later = async {
            wait_until(|| conn.queued_bytes() > 2 << 20).await;
            assert!(count_idle_iterations().await < 100);
            assert!(conn.queued_bytes() < (2 << 20) + (256 << 10), "{:?}", *conn);
            assert_receives(&peer, &data).await;
        };
        join((&peer).write_all(&data), read_later).await.0
    });
}

#[test]
fn subscriber_with_a_standing_backlog_is_still_read() {
    run_test(async {
        let mut fixture = Fixture::new(|_, input| {
            input.clear();
            Ok(())
        });
        let (conn, mut peer) = fixture.connect().await;
        for ping_count in 1..=5 {
            while conn.queued_bytes() < 2 << 20 {
                conn.send([0; 1 << 16])?;
            }
            peer.write_all(b"ping").await?;
            wait_until(|| conn.count_calls("message") == ping_count).await;
        }
        Ok(())
    });
}

#[test]
fn two_way_tunnel_does_not_deadlock() {
    const LEN: usize = 40 << 20;
    type Ends = Rc<RefCell<Vec<Connection>>>;
    struct Tunnel(Ends);
    impl Tunnel {
        fn get_other(&self, conn: &Connection) -> Connection {
            self.0.borrow().iter().find(|end| *end != conn).unwrap().clone()
        }
    }
    impl Handler for Tunnel {
        fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
            self.0.borrow_mut().push(conn.clone());
            Ok(())
        }
        fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
            self.get_other(conn).send(input.split())
        }
        fn on_high_water(&mut self, conn: &Connection, _: u64) -> io::Result<()> {
            self.get_other(conn).pause_reading();
            Ok(())
        }
        fn on_write_complete(&mut self, conn: &Connection) -> io::Result<()> {
            self.get_other(conn).resume_reading();
            Ok(())
        }
    }
    run_test(async {
        let (ends, data) = (Ends::default(), generate_pattern(LEN));
        let shared = Rc::clone(&ends);
        let server = bind_loopback().serve(move || Tunnel(Rc::clone(&shared)))?;
        let (a, b) = (
            TcpStream::connect(server.local_addr()).await?,
            TcpStream::connect(server.local_addr()).await?,
        );
        wait_until(|| ends.borrow().len() == 2).await;
        let write_then_read = async {
            (&a).write_all(&data).await.unwrap();
            assert_receives(&a, &data).await;
        };
        let mut writer = &b;
        futures::join!(writer.write_all(&data), assert_receives(&b, &data), write_then_read).0
    });
}

#[test]
fn on_resume_is_called_without_buffered_input_and_before_any() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let (conn, mut peer) = fixture.connect().await;
        for _ in 0..2 {
            conn.pause_reading();
            conn.resume_reading();
            conn.resume_reading();
            yield_times(2).await;
            if conn.count_calls("message") == 0 {
                peer.write_all(b"x").await?;
                conn.wait_for_call("message").await;
            }
        }
        assert_eq!(conn.calls(), ["connect", "resume", "message", "resume", "message"]);
        Ok(())
    });
}
