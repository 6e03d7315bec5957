//! An overdue timeout lets its future catch up with input that arrived before the deadline.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use handbell::task::consume_budget;
use handbell::time::{timeout, timeout_at};
use handbell::{Channel, spawn};

use super::*;
use crate::common::assert_best_at_most;

/// Several times the budget of one poll.
const RECORD_COUNT: usize = 2000;

async fn read_records(socket: &Channel<UnixStream>) {
    for _ in 0..RECORD_COUNT {
        socket.read_with(|mut socket| socket.read_exact(&mut [0])).await.unwrap();
    }
}

#[test]
fn buffered_input_does_not_time_out_when_a_stall_follows_a_budget_refusal() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_socket_pair();
    peer.write_all(&[0; RECORD_COUNT]).unwrap();
    let socket = Channel::new(socket).unwrap();
    let reader = event_loop.spawn(async move { timeout(ms(1000), read_records(&socket)).await });
    event_loop.spawn(async { thread::sleep(ms(1010)) });
    assert_eq!(event_loop.block_on(reader).unwrap(), Ok(()));
}

#[test]
fn second_burst_of_input_does_not_time_out_after_the_first_exhausted_the_budget() {
    let event_loop = create_virtual_loop();
    let (socket, mut peer) = create_socket_pair();
    peer.write_all(&[0; 200]).unwrap();
    let socket = Channel::new(socket).unwrap();
    let reader = event_loop.spawn(async move { timeout(ms(300), read_records(&socket)).await });
    event_loop.run_after(ms(100), move |_| {
        peer.write_all(&[0; RECORD_COUNT - 200]).unwrap();
        stall(ms(500));
    });
    assert_eq!(event_loop.block_on(reader).unwrap(), Ok(()));
}

#[test]
fn future_that_is_always_ready_gets_no_more_extra_time_than_it_lost() {
    // If preemption delays the first poll beyond the deadline, the future gets all its extra polls.
    assert_best_at_most(10 * 128, || {
        let (event_loop, start, late_count) = (create_real_loop(), Instant::now(), leak_cell(0));
        let result = run_as_task(
            &event_loop,
            timeout_at(start + ms(20), async move {
                loop {
                    consume_budget().await;
                    if start.elapsed() >= ms(20) {
                        // 200 of these take the most extra time that a 20 ms timeout can grant.
                        thread::sleep(Duration::from_micros(100));
                        increment(late_count);
                    }
                }
            }),
        );
        assert!(result.is_err());
        late_count.get()
    });
}

#[test]
fn first_wait_that_follows_another_await_does_not_time_out_after_a_stall() {
    for in_other_task in [false, true] {
        let event_loop = create_virtual_loop();
        let (socket, _peer) = create_readable_pair();
        let socket = Channel::new(socket).unwrap();
        let (sender, receiver) = oneshot::channel();
        let (first, mut first_peer) = create_socket_pair();
        let first = Channel::new(first).unwrap();
        let wait = async move {
            first.readable().await.unwrap();
            socket.readable().await.unwrap();
            sender.send(()).unwrap();
        };
        let task = event_loop.spawn(timeout(ms(300), async move {
            if in_other_task {
                drop(spawn(wait))
            } else {
                wait.await
            }
            receiver.await.unwrap();
        }));
        event_loop.run_iterations(3);
        first_peer.write_all(b"x").unwrap();
        event_loop.advance(ms(500));
        assert_eq!(event_loop.block_on(task).unwrap(), Ok(()), "in_other_task={in_other_task}");
    }
}
