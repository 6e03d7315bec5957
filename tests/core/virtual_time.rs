//! Virtual time: the clock jumps to the next deadline when the loop is idle.

use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

use handbell::time::{self, sleep, timeout};
use handbell::{Channel, EventLoop, Interest};

use crate::support::*;

#[test]
fn idle_loop_jumps_to_exactly_its_next_deadline() {
    let event_loop = create_virtual_loop();
    for nanos in [1, 999, 1_001, 49_999, 1_234_567_891, 86_400_000_000_007, 1 << 60] {
        let when = event_loop.now() + Duration::from_nanos(nanos);
        let fired = Log::new();
        event_loop.run_at(when, move |event_loop| fired.push((event_loop.now(), time::now())));
        event_loop.turn(None).unwrap();
        assert_eq!(fired.take_single(), (when, when));
    }
}

#[test]
fn simulated_day_of_backoff_is_deterministic() {
    let simulate_day = || {
        let event_loop = create_virtual_loop();
        let (start, log) = (event_loop.now(), Log::new());
        let (socket, _far) = create_socket_pair();
        let idle_channel = Channel::new(socket).unwrap();
        event_loop
            .run_every(HOUR, move |event_loop, _| log.push(("hour", event_loop.now() - start)));
        event_loop.spawn(async move {
            let mut delay = ms(500);
            while timeout(ms(30_000), idle_channel.readable()).await.is_err() {
                log.push(("retry", time::now() - start));
                sleep(delay).await;
                delay = (delay * 2).min(HOUR / 4);
            }
        });
        event_loop.run_for(HOUR * 24);
        log.take()
    };
    let first = simulate_day();
    assert_eq!(first[..2], [("retry", ms(30_000)), ("retry", ms(60_500))]);
    assert!(first.contains(&("hour", HOUR * 23)));
    assert_eq!(first, simulate_day());
}

#[test]
fn clock_is_constant_unless_it_jumps_or_is_advanced() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let fired = leak_cell(false);
    event_loop.run_after(ms(1), move |_| fired.set(true));
    std::thread::sleep(ms(3));
    event_loop.run_iterations(3);
    assert_eq!((event_loop.now(), fired.get()), (start, false));
    event_loop.advance(ms(1) - Duration::from_nanos(1));
    event_loop.run_iterations(1);
    assert!(!fired.get());
    event_loop.advance(Duration::from_nanos(1));
    event_loop.run_iterations(1);
    assert_eq!((event_loop.now(), fired.get()), (start + ms(1), true));
}

#[test]
fn jump_does_not_exceed_the_timeout_passed_to_turn() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    event_loop.run_after(HOUR, |_| panic!("fired early"));
    event_loop.turn(Some(ms(5))).unwrap();
    assert!(event_loop.now() <= start + ms(5));
}

#[test]
fn clock_does_not_jump_while_io_is_ready() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let (socket, mut peer) = create_socket_pair();
    peer.write_all(&[0; 50]).unwrap();
    let reads = Log::new();
    event_loop
        .watch(socket, Interest::READABLE, move |event_loop, socket| {
            reads.push(event_loop.now());
            socket.try_read(&mut [0]).map(drop)
        })
        .unwrap();
    event_loop.run_for(ms(1));
    assert_eq!(reads.take(), [start; 50]);
}

#[test]
fn clock_does_not_jump_while_tasks_or_calls_are_ready() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    event_loop.run_after(ms(1), |_| panic!("fired early"));
    event_loop.block_on(async {
        for _ in 0..50 {
            handbell::task::yield_now().await;
        }
    });
    let remote = event_loop.remote();
    std::thread::spawn(move || remote.queue_in_loop(|event_loop| event_loop.quit()))
        .join()
        .unwrap()
        .unwrap();
    event_loop.run().unwrap();
    assert_eq!(event_loop.now(), start);
}

#[test]
fn clock_does_not_jump_while_it_is_held() {
    let event_loop = create_virtual_loop();
    let (start, hold) = (event_loop.now(), event_loop.hold_clock());
    let (tx, rx) = futures::channel::oneshot::channel();
    let other = std::thread::spawn(move || {
        std::thread::sleep(ms(10));
        tx.send(()).unwrap();
        std::thread::sleep(ms(10));
        drop(hold);
    });
    event_loop.block_on(timeout(ms(1), rx)).unwrap().unwrap();
    assert_eq!(event_loop.now(), start);
    event_loop.block_on(sleep(HOUR));
    other.join().unwrap();
}

#[test]
fn block_on_a_ready_future_does_not_move_the_clock() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    event_loop.run_after(HOUR, |_| panic!("fired early"));
    event_loop.block_on(async {});
    event_loop.quit();
    event_loop.run().unwrap();
    assert_eq!(event_loop.now(), start);
}

#[test]
fn loop_without_a_deadline_waits_for_other_threads() {
    let event_loop = create_virtual_loop();
    let (start, remote) = (event_loop.now(), event_loop.remote());
    event_loop.run_after(Duration::MAX, |_| panic!("fired"));
    let other = std::thread::spawn(move || {
        std::thread::sleep(ms(20));
        remote.quit();
    });
    event_loop.run().unwrap();
    other.join().unwrap();
    assert_eq!(event_loop.now(), start);
    assert!(event_loop.stats().turns <= 5);
}

#[test]
fn delay_from_another_thread_is_measured_in_virtual_time() {
    let event_loop = create_virtual_loop();
    event_loop.advance(HOUR);
    let (start, remote) = (event_loop.now(), event_loop.remote());
    std::thread::spawn(move || remote.run_after(ms(70), |event_loop| event_loop.quit()))
        .join()
        .unwrap()
        .unwrap();
    event_loop.run().unwrap();
    assert_eq!(event_loop.now(), start + ms(70));
}

#[test]
fn now_is_the_real_clock_without_a_virtual_loop() {
    create_virtual_loop().advance(HOUR);
    let before = Instant::now();
    let readings = [before, time::now(), create_real_loop().now(), Instant::now()];
    assert!(readings.is_sorted());
}

#[test]
fn advance_on_a_real_clock_panics_at_the_callers_line() {
    let event_loop = create_real_loop();
    assert_panics_here("virtual", || event_loop.advance(ms(1)));
}

#[test]
fn busy_poll_with_virtual_time_is_rejected() {
    let error = EventLoop::builder().virtual_time(true).busy_poll(ms(1)).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(EventLoop::new().is_ok());
}
