//! Wakers that are used on other threads, or during a thread's exit.

use super::*;

/// Wakes a task from another thread `rounds` times, each after the task's previous response.
fn run_ping_pong(rounds: u32) {
    let event_loop = create_real_loop();
    let (pings, pongs) = (&AtomicU32::new(0), &AtomicU32::new(0));
    thread::scope(|scope| {
        event_loop.block_on(async {
            let waker = get_current_waker().await;
            let other = scope.spawn(move || {
                for round in 1..=rounds {
                    pings.store(round, SeqCst);
                    waker.wake_by_ref();
                    // Spinning first lets the next wake race with the loop entering its wait.
                    for spins in (0..).take_while(|_| pongs.load(SeqCst) != round) {
                        if spins > 100 {
                            thread::park();
                        }
                    }
                }
            });
            let respond = poll_fn(|_| {
                let round = pings.load(SeqCst);
                pongs.store(round, SeqCst);
                other.thread().unpark();
                if round == rounds { Poll::Ready(()) } else { Poll::Pending }
            });
            respond.await;
        });
    });
}

#[test]
fn million_wakes_from_another_thread_are_not_lost() {
    // One watchdog per batch, so that a slow machine does not reach the timeout.
    (0..50).for_each(|_| run_ping_pong(20_000));
}

#[test]
fn tasks_on_two_loops_wake_each_other() {
    use futures::{SinkExt, StreamExt};
    let (mut ping, ping_receiver) = futures::channel::mpsc::channel(0);
    let (pong, mut pong_receiver) = futures::channel::mpsc::channel(0);
    let other = thread::spawn(|| {
        handbell::block_on(async { handbell::spawn(ping_receiver.map(Ok).forward(pong)).await })
    });
    let event_loop = create_real_loop();
    let task = event_loop.spawn(async move {
        for n in 0..2000 {
            ping.send(n).await.unwrap();
            assert_eq!(pong_receiver.next().await, Some(n));
        }
    });
    event_loop.block_on(task).unwrap();
    other.join().unwrap().unwrap().unwrap();
}

#[test]
fn wakes_and_calls_do_not_wait_for_a_busy_loop() {
    let event_loop = create_real_loop();
    let remote = event_loop.remote();
    let task = event_loop.spawn(async move {
        let waker = get_current_waker().await;
        let other = thread::spawn(move || {
            for _ in 0..10_000 {
                waker.wake_by_ref();
                remote.queue_in_loop(|_| {}).unwrap();
            }
            remote.stats()
        });
        other.join().unwrap();
    });
    event_loop.block_on(task).unwrap();
}

#[test]
fn waker_has_no_effect_during_and_after_the_loops_drop() {
    for _ in 0..100 {
        let event_loop = create_real_loop();
        let (dropped, loop_thread_id) = (Log::new(), thread::current().id());
        let wakers = Log::new();
        event_loop.spawn(async move {
            wakers.push(get_current_waker().await);
            hold_forever(run_on_drop(|| dropped.push(thread::current().id()))).await
        });
        event_loop.run_iterations(1);
        let (waker, barrier) = (wakers.take_single(), Barrier::new(2));
        thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                std::iter::repeat_n(waker.clone(), 200).for_each(Waker::wake);
            });
            barrier.wait();
            drop(event_loop);
        });
        assert_eq!(dropped.take_single(), loop_thread_id);
        let next = create_real_loop();
        next.spawn(std::future::pending::<()>());
        next.run_iterations(1);
        let polls = next.stats().polls;
        waker.wake();
        next.run_iterations(1);
        assert_eq!(next.stats().polls, polls);
    }
}

type Destructor = OnDrop<Box<dyn FnOnce()>>;

thread_local!(static AT_EXIT: RefCell<Vec<Destructor>> = RefCell::default());

fn run_at_thread_exit(f: impl FnOnce() + 'static) {
    AT_EXIT.with_borrow_mut(|list| list.push(run_on_drop(Box::new(f))));
}

#[test]
fn waker_and_remote_work_from_a_thread_locals_destructor() {
    let event_loop = create_real_loop();
    let remote = event_loop.remote();
    let (tx, rx) = futures::channel::oneshot::channel::<()>();
    let task = event_loop.spawn(rx);
    event_loop.run_iterations(1);
    let other = thread::spawn(move || {
        run_at_thread_exit(move || tx.send(()).unwrap());
        run_at_thread_exit(move || remote.quit());
        // The crate's own thread-locals are initialized later, so they are destroyed earlier.
        let waker = handbell::block_on(get_current_waker());
        run_at_thread_exit(move || waker.wake());
        run_at_thread_exit(|| assert!(EventLoop::try_with_current(|_| ()).is_none()));
    });
    event_loop.run().unwrap();
    event_loop.block_on(task).unwrap().unwrap();
    other.join().unwrap();
}

#[test]
fn loop_kept_in_a_thread_local_is_dropped_cleanly_at_exit() {
    let _watchdog = crate::common::start_watchdog();
    for test_local_first in [true, false] {
        let token = Arc::new(());
        let token_clone = token.clone();
        let other = thread::spawn(move || {
            if test_local_first {
                run_at_thread_exit(|| {});
            }
            let event_loop = EventLoop::new().unwrap();
            let (socket, peer) = create_socket_pair();
            let socket = handbell::Channel::new(socket).unwrap();
            event_loop.spawn(async move {
                let _captured = (
                    token_clone,
                    peer,
                    run_on_drop(|| _ = EventLoop::try_with_current(|event_loop| event_loop.now())),
                );
                handbell::time::timeout(HOUR, socket.readable()).await
            });
            event_loop.turn(None).unwrap();
            let remote = event_loop.remote();
            run_at_thread_exit(move || drop(event_loop));
            remote
        });
        assert!(other.join().unwrap().queue_in_loop(|_| {}).is_err());
        assert_eq!(Arc::strong_count(&token), 1);
    }
}
