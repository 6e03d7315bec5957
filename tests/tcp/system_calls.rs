//! Counts of the system calls that a message costs.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use crate::common::{count_system_calls, run_in_subprocess};
use crate::memory::{Pipelined, SteppedServer};
use crate::support::*;

/// The calls of the one iteration that serves a `request` from each peer, by name.
fn count_calls_per_round(
    stepped: &SteppedServer,
    request: &[u8],
    reply: usize,
) -> BTreeMap<String, usize> {
    let run_round = || {
        stepped.peers.iter().for_each(|mut peer| peer.write_all(request).unwrap());
        let calls = count_system_calls(|| stepped.event_loop.turn(Some(Duration::ZERO)).unwrap());
        stepped.peers.iter().for_each(|mut peer| peer.read_exact(&mut vec![0; reply]).unwrap());
        calls
    };
    // The first warms the buffers up.
    run_round();
    run_round()
}

fn expect_one_recv_and_send_each(peers: usize) -> BTreeMap<String, usize> {
    [("poll".into(), 1), ("recv".into(), peers), ("send".into(), peers)].into()
}

#[test]
fn echo_costs_one_recv_and_one_send() {
    run_in_subprocess(|| {
        let stepped = SteppedServer::new(10, || Echo);
        for size in [64, 4000, 16 << 10] {
            assert_eq!(
                count_calls_per_round(&stepped, &generate_pattern(size), size),
                expect_one_recv_and_send_each(10)
            );
        }
    });
}

#[test]
fn pipelined_replies_leave_in_one_send() {
    run_in_subprocess(|| {
        let stepped = SteppedServer::new(10, || Pipelined);
        for size in [16 * 64, 256 * 64] {
            assert_eq!(
                count_calls_per_round(&stepped, &generate_pattern(size), size),
                expect_one_recv_and_send_each(10)
            );
        }
    });
}

#[test]
fn sends_of_all_handlers_and_tasks_in_an_iteration_are_batched() {
    struct Member(Rc<RefCell<Vec<Connection>>>);
    impl Handler for Member {
        fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
            self.0.borrow_mut().push(conn.clone());
            Ok(())
        }
        fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
            let (conn, message) = (conn.clone(), input.split().freeze());
            conn.pause_reading();
            handbell::spawn(async move { conn.send("!").map(|()| conn.resume_reading()) });
            self.0.borrow().iter().try_for_each(|member| member.send_bytes(message.clone()))
        }
    }
    run_in_subprocess(|| {
        let room = Rc::default();
        let stepped = SteppedServer::new(5, move || Member(Rc::clone(&room)));
        assert_eq!(
            count_calls_per_round(&stepped, &[0; 200], 5 * 200 + 1),
            expect_one_recv_and_send_each(5)
        );
    });
}

#[test]
fn stream_echo_costs_one_recv_and_one_send() {
    run_in_subprocess(|| {
        let stepped = SteppedServer::start(10, |builder| builder.serve_async(echo_stream));
        for size in [64, 4000, 16 << 10] {
            assert_eq!(
                count_calls_per_round(&stepped, &generate_pattern(size), size),
                expect_one_recv_and_send_each(10)
            );
        }
    });
}

#[test]
fn pipelined_stream_writes_leave_in_one_send_despite_flushes() {
    run_in_subprocess(|| {
        let stepped = SteppedServer::start(10, |builder| {
            builder.serve_async(crate::memory::reply_to_each_request)
        });
        for size in [16 * 64, 100 * 64] {
            assert_eq!(
                count_calls_per_round(&stepped, &generate_pattern(size), size),
                expect_one_recv_and_send_each(10)
            );
        }
    });
}
