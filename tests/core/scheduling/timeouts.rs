//! `Elapsed` means that the result did not arrive before the deadline.

use std::future::pending;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use futures::channel::oneshot;
use futures::{FutureExt, StreamExt, select_biased, stream};
use handbell::task::yield_now;
use handbell::time::{self, sleep, timeout, timeout_at};
use handbell::{Channel, Interest, spawn};

use super::*;

async fn read_byte(socket: UnixStream) -> usize {
    let socket = Channel::new(socket).unwrap();
    socket.read_with(|mut socket| socket.read(&mut [0])).await.unwrap()
}

/// Spends budget in an infinite loop of operations that are always ready.
async fn spend_budget_forever() {
    let file = Channel::new(create_temp_file(b"")).unwrap();
    loop {
        file.read_with(|_| Ok(())).await.unwrap();
    }
}

#[test]
fn buffered_results_do_not_time_out_while_their_consumer_sleeps() {
    let elapsed_count = run_as_task(&create_virtual_loop(), async {
        let requests = stream::iter(0..500).map(|_| timeout(ms(1000), spawn(sleep(ms(50)))));
        let mut results = requests.buffer_unordered(500);
        results.next().await.unwrap().unwrap().unwrap();
        sleep(ms(1500)).await;
        let results: Vec<_> = results.collect().await;
        assert_eq!(results.len(), 499);
        results.iter().filter(|result| result.is_err()).count()
    });
    assert_eq!(elapsed_count, 0);
}

#[test]
fn read_does_not_time_out_when_a_callback_writes_and_then_stalls() {
    for kind in CALLBACK_KINDS {
        let event_loop = create_virtual_loop();
        let (socket, mut peer) = create_socket_pair();
        let task = event_loop.spawn(timeout(ms(300), read_byte(socket)));
        event_loop.run_iterations(2);
        repeat_from(&event_loop, kind, move |_| {
            peer.write_all(b"x").unwrap();
            stall(ms(500));
            false
        });
        assert_eq!(event_loop.block_on(task).unwrap(), Ok(1), "{kind:?}");
    }
}

#[test]
fn read_does_not_time_out_when_a_callback_writes_and_then_blocks_the_thread() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_socket_pair();
    let (deadline, was_in_time) = (Instant::now() + ms(300), leak_cell(false));
    let task = event_loop.spawn(timeout_at(deadline, read_byte(socket)));
    event_loop.run_iterations(2);
    repeat_from(&event_loop, CallbackKind::Channel, move |_| {
        was_in_time.set(peer.write_all(b"x").is_ok() && Instant::now() < deadline);
        thread::sleep(ms(500));
        false
    });
    let result = event_loop.block_on(task).unwrap();
    // If this thread was preempted for 300 ms before the write, `Elapsed` is correct.
    assert!(result == Ok(1) || !was_in_time.get(), "{result:?}");
}

#[test]
fn read_does_not_time_out_when_its_own_task_stalls_after_the_input_arrives() {
    let result = run_as_task(&create_virtual_loop(), async {
        let (socket, mut peer) = create_socket_pair();
        let mut read = Box::pin(timeout(ms(300), read_byte(socket)));
        assert!(futures::poll!(&mut read).is_pending());
        peer.write_all(b"x").unwrap();
        stall(ms(500));
        read.await
    });
    assert_eq!(result, Ok(1));
}

#[test]
fn message_from_another_thread_does_not_time_out_after_a_stall() {
    for kind in CALLBACK_KINDS {
        let event_loop = create_virtual_loop();
        let (sender, receiver) = oneshot::channel();
        let task = event_loop.spawn(timeout(ms(300), receiver));
        event_loop.run_iterations(2);
        let mut sender = Some(sender);
        repeat_from(&event_loop, kind, move |_| {
            run_on_other_thread(|| sender.take().unwrap().send(7)).unwrap();
            stall(ms(500));
            false
        });
        assert_eq!(event_loop.block_on(task).unwrap(), Ok(Ok(7)), "{kind:?}");
    }
}

#[test]
fn inner_timer_with_an_earlier_deadline_wins_after_a_stall() {
    let event_loop = create_virtual_loop();
    let sleeper = event_loop.spawn(timeout(ms(20), sleep(ms(10))));
    let nested = event_loop.spawn(timeout(ms(20), timeout(ms(10), pending::<()>())));
    event_loop.run_iterations(1);
    event_loop.advance(ms(500));
    assert_eq!(event_loop.block_on(sleeper).unwrap(), Ok(()));
    assert!(event_loop.block_on(nested).unwrap().expect("the outer timeout elapsed").is_err());
}

#[test]
fn join_does_not_time_out_while_the_woken_task_waits_in_a_long_run_queue() {
    let event_loop = create_virtual_loop();
    let (socket, mut peer) = create_socket_pair();
    let task = event_loop.spawn(timeout(ms(300), event_loop.spawn(read_byte(socket))));
    event_loop.run_iterations(2);
    (0..5000).for_each(|_| _ = event_loop.spawn(yield_now()));
    peer.write_all(b"x").unwrap();
    event_loop.advance(ms(500));
    assert_eq!(event_loop.block_on(task).unwrap().expect("timed out").unwrap(), 1);
}

#[test]
fn read_does_not_time_out_when_another_branch_exhausts_the_budget() {
    let event_loop = create_virtual_loop();
    let (socket, mut peer) = create_socket_pair();
    let read = timeout(ms(300), read_byte(socket));
    let task = event_loop.spawn(async {
        select_biased! {
            () = spend_budget_forever().fuse() => unreachable!(),
            result = read.fuse() => result,
        }
    });
    event_loop.run_iterations(5);
    peer.write_all(b"x").unwrap();
    event_loop.advance(ms(500));
    event_loop.run_iterations(10);
    assert_eq!(task.now_or_never().expect("the read is starved").unwrap(), Ok(1));
}

#[test]
fn awaiting_more_finished_tasks_than_the_budget_allows_does_not_time_out() {
    let result = run_as_task(&create_virtual_loop(), async {
        let tasks: Vec<_> = (0..500).map(|_| spawn(async { 1 })).collect();
        let total = timeout(ms(300), stream::iter(tasks).then(|task| task).count());
        sleep(ms(500)).await;
        total.await
    });
    assert_eq!(result, Ok(500));
}

#[test]
fn timeout_elapses_within_a_few_iterations_on_a_busy_loop() {
    let event_loop = create_virtual_loop();
    CALLBACK_KINDS.into_iter().for_each(|kind| repeat_from(&event_loop, kind, |_| true));
    let (socket, _peer) = create_socket_pair();
    let reader = event_loop.spawn(timeout(ms(300), read_byte(socket).map(drop)));
    let spender = event_loop.spawn(timeout(ms(300), spend_budget_forever()));
    event_loop.run_iterations(5);
    assert!(!reader.is_finished() && !spender.is_finished());
    event_loop.advance(ms(300));
    event_loop.run_iterations(10);
    for task in [reader, spender] {
        assert!(task.now_or_never().expect("the timeout is pending").unwrap().is_err());
    }
}

#[test]
fn before_sleep_hook_flushes_output_before_the_virtual_clock_jumps() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let ((client, server), buffer) = (create_socket_pair(), leak_cell(None));
    let mut writer = client.try_clone().unwrap();
    event_loop.before_sleep(move |_| {
        if let Some(request) = buffer.take() {
            writer.write_all(request).unwrap();
        }
    });
    let id = event_loop.watch(server, Interest::READABLE, |_, server| {
        server.try_write(b"y")?;
        server.disable_reading()
    });
    id.unwrap();
    let result = run_as_task(&event_loop, async move {
        buffer.set(Some(b"x"));
        timeout(ms(1000), read_byte(client)).await
    });
    assert_eq!((result, time::now()), (Ok(1), start));
}

#[test]
fn first_wait_for_input_does_not_time_out_when_it_starts_after_the_deadline() {
    let event_loop = create_virtual_loop();
    let (socket, _peer) = create_readable_pair();
    let socket = Channel::new(socket).unwrap();
    let task = event_loop.spawn(timeout(ms(3), async move { socket.readable().await }));
    event_loop.advance(ms(5));
    event_loop.block_on(task).unwrap().expect("timed out").unwrap();
}
