//! The task budget: fairness between the branches of one task, and its public API.

use std::cell::Cell;
use std::io::{Read, Write};
use std::time::Duration;

use futures::channel::mpsc;
use futures::future::{LocalBoxFuture, join_all};
use futures::{FutureExt, StreamExt, join, select_biased};
use handbell::task::{TaskGroup, consume_budget, cooperative, yield_now};
use handbell::time::{self, interval, sleep_until};
use handbell::{Channel, spawn};

use super::*;

const RECORD_COUNT: u32 = 10_000;
/// The records that a few polls read, at a budget of 128 operations per poll.
const MAX_RECORDS_READ_FIRST: u32 = 4 * 128;

/// Reads `RECORD_COUNT` one-byte records that are already in a socket's buffer.
async fn read_buffered_records(read_count: &Cell<u32>) {
    let (socket, mut peer) = create_socket_pair();
    peer.write_all(&[0; RECORD_COUNT as usize]).unwrap();
    let socket = Channel::new(socket).unwrap();
    for _ in 0..RECORD_COUNT {
        socket.read_with(|mut socket| socket.read_exact(&mut [0])).await.unwrap();
        increment(read_count);
    }
}

/// Returns one operation of each kind that spends budget. None of them has to wait.
async fn create_ready_operations() -> Vec<(&'static str, LocalBoxFuture<'static, ()>)> {
    let create_channel = || Channel::new(create_readable_pair().0).unwrap();
    let (readable, reader) = (create_channel(), create_channel());
    let (socket, peer) = create_socket_pair();
    let writable = Channel::new(socket).unwrap();
    let (task, mut group) = (spawn(async {}), TaskGroup::new());
    let remote_task = EventLoop::with_current(EventLoop::remote).spawn(async || {}).unwrap();
    group.spawn(async {});
    while !remote_task.is_finished() {
        yield_now().await;
    }
    vec![
        ("readable", Box::pin(async move { readable.readable().await.unwrap() })),
        (
            "writable",
            Box::pin(async move { writable.writable().await.map(|()| drop(peer)).unwrap() }),
        ),
        ("read_with", Box::pin(async move { reader.read_with(|_| Ok(())).await.unwrap() })),
        ("JoinHandle", Box::pin(task.map(Result::unwrap))),
        ("RemoteHandle", Box::pin(remote_task.map(Result::unwrap))),
        ("join_next", Box::pin(async move { group.join_next().await.unwrap().unwrap() })),
        ("sleep_until", Box::pin(sleep_until(time::now()))),
        ("tick", Box::pin(async { _ = interval(HOUR).tick().await })),
        ("timeout", Box::pin(time::timeout(HOUR, async {}).map(Result::unwrap))),
        ("consume_budget", Box::pin(consume_budget())),
        ("cooperative", Box::pin(cooperative(async {}))),
    ]
}

/// Spends the calling task's remaining budget, and returns the number of units.
fn exhaust_budget() -> usize {
    (0..100_000).take_while(|_| consume_budget().now_or_never().is_some()).count()
}

#[test]
fn busy_branch_of_a_join_does_not_starve_a_ready_operation() {
    run_as_task(&create_virtual_loop(), async {
        for (name, operation) in create_ready_operations().await {
            let read_count = Cell::new(0);
            let operation = operation.map(|()| read_count.get());
            let ((), read_first) = join!(read_buffered_records(&read_count), operation);
            assert!(read_first <= MAX_RECORDS_READ_FIRST, "{name} ran after {read_first} records");
        }
    });
}

#[test]
fn busy_branch_of_a_biased_select_does_not_starve_a_ready_operation() {
    run_as_task(&create_virtual_loop(), async {
        for (name, operation) in create_ready_operations().await {
            let read_count = Cell::new(0);
            select_biased! {
                () = read_buffered_records(&read_count).fuse() => {}
                () = operation.fuse() => {}
            }
            let read_first = read_count.get();
            assert!(read_first <= MAX_RECORDS_READ_FIRST, "{name} ran after {read_first} records");
        }
    });
}

#[test]
fn every_busy_branch_of_a_join_progresses_in_every_other_poll() {
    let event_loop = create_virtual_loop();
    let counts = [(); 20].map(|()| leak_cell(0));
    event_loop.spawn(join_all(counts.map(read_buffered_records)));
    for _ in 0..5 {
        let before = counts.map(Cell::get);
        event_loop.run_iterations(2);
        let after = counts.map(Cell::get);
        assert!(before.iter().zip(after).all(|(&old, new)| old < new), "{before:?}, {after:?}");
    }
}

#[test]
fn task_with_many_busy_branches_still_yields_to_the_loop() {
    let event_loop = create_virtual_loop();
    let read_count = leak_cell(0);
    event_loop.spawn(join_all([read_count; 20].map(read_buffered_records)));
    for _ in 0..10 {
        event_loop.run_iterations(1);
        let count = read_count.take();
        assert!((1..=MAX_RECORDS_READ_FIRST).contains(&count), "{count} reads in one iteration");
    }
}

#[test]
fn consume_budget_spends_one_unit_like_a_ready_read() {
    let event_loop = create_virtual_loop();
    let budget = run_as_task(&event_loop, async { exhaust_budget() });
    assert!((2..100_000).contains(&budget), "{budget}");
    let remaining = run_as_task(&event_loop, async {
        consume_budget().await;
        exhaust_budget()
    });
    assert_eq!(remaining, budget - 1);
    let read_count = leak_cell(0);
    event_loop.spawn(read_buffered_records(read_count));
    event_loop.run_iterations(1);
    assert_eq!(read_count.get() as usize, budget);
}

#[test]
fn budget_does_not_apply_outside_tasks() {
    let assert_unlimited = || assert_eq!(exhaust_budget(), 100_000);
    assert_unlimited();
    let event_loop = create_virtual_loop();
    event_loop.spawn(async {
        loop {
            consume_budget().await;
        }
    });
    event_loop.spawn(async { panic!("spent {} units", exhaust_budget()) });
    event_loop.run_iterations(1);
    assert_unlimited();
    for kind in [CallbackKind::Channel, CallbackKind::Timer, CallbackKind::Call] {
        repeat_from(&event_loop, kind, move |_| {
            assert_unlimited();
            false
        });
    }
    event_loop.run_iterations(1);
    event_loop.block_on(async { exhaust_budget() });
    assert_unlimited();
    catch_panic_message(|| event_loop.block_on(async { panic!("spent {}", exhaust_budget()) }));
    assert_unlimited();
}

#[test]
fn timer_keeps_ticking_while_a_task_drains_a_foreign_channel_cooperatively() {
    const PERIOD: Duration = Duration::from_nanos(1_000_000_000 / 60);
    let event_loop = create_virtual_loop();
    let tick_count = leak_cell(0);
    event_loop.run_every(PERIOD, |_, _| _ = increment(tick_count));
    run_as_task(&event_loop, async {
        // The bounded channel is refilled after each message, so a receive is always ready.
        let (mut sender, mut receiver) = mpsc::channel(16);
        for message in 0..20_000 {
            sender.try_send(message).unwrap();
            assert_eq!(cooperative(receiver.next()).await, Some(message));
            stall(Duration::from_micros(50));
        }
    });
    assert!((59..=60).contains(&tick_count.get()), "{} ticks in 1 s", tick_count.get());
}

#[test]
fn cooperative_future_dropped_after_a_budget_refusal_loses_no_message() {
    run_as_task(&create_virtual_loop(), async {
        let (sender, mut receiver) = mpsc::unbounded();
        sender.unbounded_send(7).unwrap();
        exhaust_budget();
        assert_eq!(cooperative(receiver.next()).now_or_never(), None);
        assert_eq!(cooperative(receiver.next()).await, Some(7));
    });
}

#[test]
fn pending_cooperative_future_lets_the_loop_sleep() {
    let event_loop = create_virtual_loop();
    let (sender, receiver) = futures::channel::oneshot::channel();
    let task = event_loop.spawn(cooperative(receiver));
    assert!(event_loop.run_for(HOUR) <= 3);
    sender.send(7).unwrap();
    assert_eq!(event_loop.block_on(task).unwrap(), Ok(7));
}
